use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use inferry_generation::{Generation, Sampling};
use inferry_schemas::{FinishReason, JobError};

use crate::Guide;
use crate::model::Model;
use crate::output::{CallIds, Choice, Rules, StrictTools};
use crate::split::Syntax;
use crate::validate::{prompt_name, too_long};

/// A job that is valid and tokenized: all that its engine calls and its choices need.
pub struct Plan {
    pub(crate) model: Arc<Model>,
    pub(crate) prompts: Vec<Prompt>,
    /// One for each sample of a prompt.
    pub(crate) seeds: Vec<Option<i64>>,
    pub(crate) sampling: Arc<Sampling>,
    pub(crate) rules: Rules,
    /// `None` if all of the output is text.
    pub(crate) syntax: Option<Syntax>,
    pub(crate) strict: StrictTools,
    pub(crate) call_ids: CallIds,
    pub(crate) constraint_field: Option<&'static str>,
    pub(crate) warnings: Vec<String>,
    /// By choice.
    pub(crate) earlier: BTreeMap<usize, Earlier>,
    pub(crate) has_counted_images: AtomicBool,
}

/// What the caller has of a choice, from an earlier attempt.
pub(crate) struct Earlier {
    pub ids: Vec<u32>,
    pub finish: Option<FinishReason>,
    /// What holds the rest of it to the job's constraint.
    pub guide: Option<Guide>,
}

pub(crate) struct Prompt {
    /// The job's field that holds it.
    pub field: &'static str,
    pub ids: Arc<[u32]>,
    /// The caller's own text, if it is to be echoed.
    pub text: Option<String>,
    /// Cut to the room that this prompt leaves.
    pub max_tokens: u32,
}

impl Plan {
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The job's field that holds its constraint.
    pub fn constraint_field(&self) -> Option<&'static str> {
        self.constraint_field
    }

    /// Whether an engine that takes a choice's tokens as part of its prompt samples on as it would
    /// have. It would lose its random state, the counts behind penalties, a grammar's state, or
    /// the start of a bad word.
    pub fn can_continue_exactly(&self) -> bool {
        let sampling = &*self.sampling;
        self.seeds.iter().all(Option::is_none)
            && [sampling.frequency_penalty, sampling.presence_penalty, sampling.repetition_penalty]
                == [0.0, 0.0, 1.0]
            && sampling.constraint.is_none()
            && sampling.bad_words.iter().all(|word| word.ids.len() == 1)
            && !sampling.hidden_states
    }

    pub fn with_cache_salt(mut self, salt: Option<String>) -> Self {
        Arc::make_mut(&mut self.sampling).cache_salt = salt;
        self
    }

    /// Each prompt counts once, however many samples it has.
    pub fn prompt_tokens(&self) -> u64 {
        self.prompts.iter().map(|prompt| prompt.ids.len() as u64).sum()
    }

    /// For an embedding job, whose inputs are paid for one by one.
    pub fn input_tokens(&self, index: usize) -> Option<u64> {
        self.rules.vectors.map(|_| self.prompt(index).ids.len() as u64)
    }

    /// The tokens that earlier attempts have sampled.
    pub fn resumed_tokens(&self) -> u64 {
        self.earlier.values().map(|earlier| earlier.ids.len() as u64).sum()
    }

    /// Every call tells what the images add to the prompt. This is true once, so that they count once.
    pub fn claim_images(&self) -> bool {
        !self.has_counted_images.swap(true, Relaxed)
    }

    /// `None` if an engine makes other tokens of it, for its images.
    pub fn first_prompt(&self) -> Option<Arc<[u32]>> {
        self.sampling.images.is_empty().then(|| Arc::clone(&self.prompt(0).ids))
    }

    pub fn choice_count(&self) -> usize {
        self.prompts.len() * self.seeds.len()
    }

    /// The engine call for a choice. `index` must be below [`Self::choice_count`].
    pub fn generation(&self, index: usize) -> Generation {
        let prompt = self.prompt(index);
        let generation = Generation {
            prompt: Arc::clone(&prompt.ids),
            // To score a prompt, an engine must sample a token. The choice drops it.
            max_tokens: prompt.max_tokens.max(1),
            min_tokens: self.rules.min_tokens,
            seed: self.seeds[index % self.seeds.len()],
            sampling: Arc::clone(&self.sampling),
            trace: None,
        };
        let Some(earlier) = self.earlier.get(&index) else { return generation };
        let mut rest = generation.after(&earlier.ids);
        // An engine would start its grammar anew.
        if !earlier.ids.is_empty() && rest.sampling.constraint.is_some() {
            Arc::make_mut(&mut rest.sampling).constraint = None;
        }
        rest
    }

    /// What earlier attempts have sampled for a choice.
    pub fn resumed_ids(&self, index: usize) -> &[u32] {
        self.earlier.get(&index).map_or(&[], |earlier| &earlier.ids)
    }

    /// For an engine that takes less than it has reported, and so refuses a choice's prompt.
    pub fn too_long(&self, index: usize, limit: u32, cause: &str) -> JobError {
        let prompt = self.prompt(index);
        let name = prompt_name(prompt.field, index / self.seeds.len(), self.prompts.len());
        let length = match self.sampling.images.is_empty() {
            true => prompt.ids.len().to_string(),
            false => format!("over {}", limit.saturating_sub(1)),
        };
        too_long(limit, prompt.field, &name, length, cause)
    }

    /// For a choice that goes on in the middle of its constraint.
    pub fn guide(&self, index: usize) -> Option<Guide> {
        self.earlier.get(&index)?.guide.clone()
    }

    /// The state machine for a choice, whose events aim to encode to at most `max_frame_bytes`.
    /// A resumed one has read its earlier tokens, and may be finished.
    pub fn choice(&self, index: usize, max_frame_bytes: usize) -> Choice<'_> {
        let mut choice = Choice::new(self, index, max_frame_bytes);
        if let Some(earlier) = self.earlier.get(&index) {
            choice.catch_up(earlier);
        }
        choice
    }

    pub(crate) fn is_first_sample(&self, index: usize) -> bool {
        index.is_multiple_of(self.seeds.len())
    }

    pub(crate) fn prompt(&self, index: usize) -> &Prompt {
        &self.prompts[index / self.seeds.len()]
    }
}
