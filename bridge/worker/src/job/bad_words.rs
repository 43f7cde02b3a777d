//! Holds an answer to its `bad_words`. An engine looks for them only in what it has sampled in one
//! call, so a continuation goes token by token for as long as it may be inside one.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use inferry_engine::{EngineError, Steps};
use inferry_generation::{BadWord, Finish, Generation, Step};

struct Watched<F> {
    call: F,
    generation: Generation,
    /// The whole answer so far, and how much of it is from earlier attempts.
    ids: Vec<u32>,
    resumed: usize,
    /// A call for one token alone comes with that token's position in `ids`.
    open: Option<(Steps, Option<usize>)>,
}

/// `generation` goes on from the `resumed` ids.
pub(super) fn generate(
    call: impl Fn(Generation) -> Steps + Send + 'static,
    generation: Generation,
    resumed: &[u32],
) -> Steps {
    if generation.sampling.bad_words.is_empty() {
        return call(generation);
    }
    let watched =
        Watched { call, generation, ids: resumed.to_vec(), resumed: resumed.len(), open: None };
    stream::unfold(watched, |mut it| async move { Some((it.next().await?, it)) }).boxed()
}

impl<F: Fn(Generation) -> Steps> Watched<F> {
    async fn next(&mut self) -> Option<Result<Step, EngineError>> {
        let (mut steps, single) = self.open.take().unwrap_or_else(|| self.begin());
        let step = steps.next().await?;
        self.open = Some((steps, single));
        Some(step.and_then(|step| self.check(step, single)))
    }

    fn begin(&self) -> (Steps, Option<usize>) {
        let mut generation = match self.ids.get(self.resumed..).unwrap_or_default() {
            [] => self.generation.clone(),
            sampled => self.generation.after(sampled),
        };
        let words = &self.generation.sampling.bad_words;
        let is_begun =
            |word: &BadWord| (1..word.ids.len()).any(|n| self.ids.ends_with(&word.ids[..n]));
        let is_single = words.iter().any(is_begun);
        if is_single {
            let last_tokens = words.iter().filter_map(|word| {
                let (&last, before) = word.ids.split_last()?;
                self.ids.ends_with(before).then(|| BadWord { ids: vec![last], text: String::new() })
            });
            Arc::make_mut(&mut generation.sampling).bad_words = last_tokens.collect();
            (generation.max_tokens, generation.min_tokens) = (1, generation.min_tokens.min(1));
        }
        ((self.call)(generation), is_single.then_some(self.ids.len()))
    }

    fn check(&mut self, mut step: Step, single: Option<usize>) -> Result<Step, EngineError> {
        for token in &step.tokens {
            self.ids.push(token.id);
            // Some versions of TensorRT-LLM take the field, and ignore it.
            if self.generation.sampling.bad_words.iter().any(|word| self.ids.ends_with(&word.ids)) {
                return Err(EngineError::Nonsense("it sampled one of the `bad_words`".to_owned()));
            }
        }
        let has_room = self.ids.len() - self.resumed < self.generation.max_tokens as usize;
        let has_single = single.is_some_and(|position| position < self.ids.len());
        if has_single && has_room && step.finish == Some(Finish::Length) {
            (step.finish, self.open) = (None, None);
        }
        Ok(step)
    }
}
