use std::sync::Arc;

use inferry_schemas::TraceContext;

use crate::Image;

/// One engine call: one sample of one prompt. Every value is valid and none is left to a default.
/// An engine that embeds reads only the prompt.
#[derive(Clone, Debug, PartialEq)]
pub struct Generation {
    pub prompt: Arc<[u32]>,
    /// At least 1, and within the context.
    pub max_tokens: u32,
    pub min_tokens: u32,
    pub seed: Option<i64>,
    pub sampling: Arc<Sampling>,
    /// It goes in the call's gRPC metadata.
    pub trace: Option<TraceContext>,
}

impl Generation {
    /// Gives the tokens that images have added to the prompt, from the engine's count of it.
    pub fn expansion(&self) -> impl Fn(u32) -> u32 + Copy + use<> {
        let sent =
            if self.sampling.images.is_empty() { u32::MAX } else { self.prompt.len() as u32 };
        move |counted| counted.saturating_sub(sent)
    }

    /// The call that goes on from these sampled ids.
    pub fn after(&self, ids: &[u32]) -> Self {
        let mut next = Self {
            prompt: self.prompt.iter().chain(ids).copied().collect(),
            max_tokens: self.max_tokens.saturating_sub(ids.len() as u32).max(1),
            min_tokens: self.min_tokens.saturating_sub(ids.len() as u32),
            ..self.clone()
        };
        if next.sampling.prompt_logprobs.is_some() {
            Arc::make_mut(&mut next.sampling).prompt_logprobs = None;
        }
        next
    }
}

/// What all the calls of a job have in common.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    pub top_p: f32,
    pub top_k: Option<u32>,
    pub min_p: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub repetition_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    /// Unless it is empty, no other token may be sampled.
    pub allowed_token_ids: Vec<u32>,
    pub bad_words: Vec<BadWord>,
    /// The length of the model's logits, if its files or the engine tell.
    pub vocab_size: Option<u32>,
    pub stop_token_ids: Vec<u32>,
    /// All of the model's. An engine may know only some.
    pub eos_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub constraint: Option<Constraint>,
    /// How many alternatives to report beside each sampled token's logprob.
    pub logprobs: Option<u32>,
    /// The same, for the prompt's tokens.
    pub prompt_logprobs: Option<u32>,
    pub hidden_states: bool,
    /// Calls with the same key go to the same engine, as far as its load allows.
    pub cache_key: Option<String>,
    /// Only calls with the same salt share an engine's cache, where its protocol can say so.
    pub cache_salt: Option<String>,
    /// In the order of their placeholders.
    pub images: Vec<Image>,
}

impl Sampling {
    /// The likeliest token, with nothing else asked for.
    pub fn greedy() -> Self {
        Self { top_p: 1.0, repetition_penalty: 1.0, ..Self::default() }
    }

    /// The stop ids for an engine that knows these EOS ids. It must know every ending token, to
    /// hold it back for `min_tokens`.
    pub fn stop_ids_beyond(&self, known_eos: &[u32]) -> Vec<u32> {
        let eos =
            self.eos_token_ids.iter().filter(|id| !self.ignore_eos && !known_eos.contains(id));
        let eos = eos.filter(|id| !self.stop_token_ids.contains(id));
        self.stop_token_ids.iter().chain(eos).copied().collect()
    }
}

/// Tokens of which the last may not be sampled after the others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadWord {
    pub ids: Vec<u32>,
    /// For a protocol that takes several tokens only as text.
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Constraint {
    JsonSchema(String),
    JsonObject,
    Regex(String),
    Grammar(String),
    Choice(Vec<String>),
    /// XGrammar's format, in JSON: free text in which tags hold constrained parts.
    StructuralTag(String),
}
