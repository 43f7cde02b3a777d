//! A constrained answer that goes on with no grammar in the engine. Each token is checked here, and
//! one that fails is sampled again among those that are allowed.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, stream};
use inferry_engine::{Engine, EngineError, Steps};
use inferry_generation::{Constraint, Finish, Generation, Step, Token};
use inferry_text::Guide;

use crate::lanes::Aside;

/// What every engine takes in a `logit_bias`.
const MAX_BIASED: usize = 1024;
/// Enough to outweigh any logit, and it leaves room for the job's own bias.
const FAVOUR: f32 = 70.0;
/// An engine that takes no bias compiles a choice among so many tokens.
const MAX_CHOICES: usize = 128;
/// At one position. After so many tries only the commonest tokens are offered, and then none.
const MAX_WIDE_TRIES: usize = 4;
const MAX_TRIES: usize = 8;

struct Guided {
    engine: Arc<dyn Engine>,
    generation: Generation,
    /// It is away while another thread uses it.
    guide: Option<Guide>,
    aside: Aside,
    sampled: Vec<u32>,
    /// With whether it is for one token alone.
    call: Option<(Steps, bool)>,
    calls: usize,
    /// The model has strayed. It is led token by token, until the grammar leaves it much room.
    is_led: bool,
    /// What it has sampled in vain at this position.
    refused: Vec<u32>,
    /// As vLLM does with speculative decoding.
    refuses_bias: bool,
}

enum Next {
    Free,
    Only(u32),
    Biased(Vec<(u32, f32)>),
    Among(Vec<String>),
}

/// The steps of a call, which `guide` holds to its constraint.
pub(super) fn generate(
    engine: Arc<dyn Engine>,
    generation: Generation,
    guide: Guide,
    aside: Aside,
) -> Steps {
    let ((sampled, call, calls, is_led, refused), guide) = (Default::default(), Some(guide));
    let guided = Guided {
        engine,
        generation,
        guide,
        aside,
        sampled,
        call,
        calls,
        is_led,
        refused,
        refuses_bias: false,
    };
    let next = async |mut guided: Option<Guided>| {
        let step = guided.as_mut()?.next().await;
        let goes_on = step.as_ref().is_ok_and(|step| step.finish.is_none());
        Some((step, guided.filter(|_| goes_on)))
    };
    stream::unfold(Some(guided), next).boxed()
}

/// For a constraint that the job has not asked for: if the engine won't have it, it goes without.
pub(super) fn or_unconstrained(engine: Arc<dyn Engine>, mut generation: Generation) -> Steps {
    let begin = engine.generate(generation.clone()).into_future();
    let go_on = move |(first, rest)| match first {
        Some(Err(EngineError::Rejected(_) | EngineError::FailedUnderConstraint(_))) => {
            Arc::make_mut(&mut generation.sampling).constraint = None;
            engine.generate(generation)
        }
        first => stream::iter(first).chain(rest).boxed(),
    };
    begin.map(go_on).flatten_stream().boxed()
}

impl Guided {
    async fn next(&mut self) -> Result<Step, EngineError> {
        let (mut step, is_single) = loop {
            if let Some((steps, is_single)) = &mut self.call {
                let cut = || EngineError::Aborted("its stream has no finish reason".to_owned());
                match steps.next().await.ok_or_else(cut)? {
                    Err(EngineError::Rejected(_)) if *is_single && !self.refuses_bias => {
                        self.refuses_bias = true
                    }
                    step => break (step?, *is_single),
                }
            }
            match self.plan().await? {
                Next::Only(id) => {
                    let token = Token { id, logprob: Some(0.0), top: vec![(id, 0.0)] };
                    break (Step { tokens: vec![token], ..Step::default() }, true);
                }
                next => self.begin(next),
            }
        };
        let ids = Vec::from_iter(step.tokens.iter().map(|token| token.id));
        let (good, has_ended, is_complete) = self
            .with_guide(move |guide| {
                let good = ids.iter().take_while(|&&id| guide.accept(id)).count();
                (good, ids[..good].iter().any(|&id| guide.ends_answer(id)), guide.is_complete())
            })
            .await?;

        let refused = step.tokens.drain(good..).next().map(|token| token.id);
        // An engine may stop on a token that it does not send.
        let stops = step.finish == Some(Finish::Stop) && refused.is_none();
        let has_strayed = refused.is_some() || (stops && !is_complete);
        self.sampled.extend(step.tokens.iter().map(|token| token.id));
        if good > 0 {
            self.refused.clear();
        }
        if has_strayed {
            self.refused.push(refused.unwrap_or(u32::MAX));
            self.is_led = true;
        }
        let is_full = self.sampled.len() >= self.generation.max_tokens as usize;
        let runs_out = step.finish.is_some() && !has_strayed && !(is_single && good > 0);
        if has_strayed || (is_single && good > 0) {
            self.call = None;
        }
        step.finish = match has_ended || (stops && is_complete) {
            true => Some(Finish::Stop),
            false => (is_full || runs_out).then_some(Finish::Length),
        };
        // What its own calls have left in the cache is no hit.
        step.cached_tokens *= u32::from(self.calls == 1);
        Ok(step)
    }

    async fn plan(&mut self) -> Result<Next, EngineError> {
        if !self.is_led {
            return Ok(Next::Free);
        }
        let (refused, own) = (self.refused.clone(), self.generation.sampling.logit_bias.clone());
        let own = (!self.refuses_bias).then_some(own);
        let next = self.with_guide(move |guide| lead(guide, &refused, own.as_deref())).await?;
        self.is_led = !matches!(next, Some(Next::Free));
        let problem = "it samples no token that the constraint allows";
        next.ok_or_else(|| EngineError::FailedUnderConstraint(problem.to_owned()))
    }

    fn begin(&mut self, next: Next) {
        let mut call = self.generation.after(&self.sampled);
        // Or each call would draw the same random numbers.
        call.seed = call.seed.map(|seed| seed ^ (self.calls % (1 << 30)) as i64);
        let (sampling, is_single) =
            (Arc::make_mut(&mut call.sampling), !matches!(next, Next::Free));
        sampling.constraint = None;
        match next {
            Next::Biased(bias) => sampling.logit_bias = bias,
            Next::Among(texts) => sampling.constraint = Some(Constraint::Choice(texts)),
            Next::Free | Next::Only(_) => {}
        }
        call.max_tokens = if is_single { 1 } else { call.max_tokens };
        (self.call, self.calls) = (Some((self.engine.generate(call), is_single)), self.calls + 1);
    }

    async fn with_guide<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Guide) -> T + Send + 'static,
    ) -> Result<T, EngineError> {
        let mut guide = self.guide.take();
        let outcome = self.aside.run(move || Ok((guide.as_mut().map(work), guide))).await;
        let (value, guide) = outcome.unwrap_or_default();
        self.guide = guide;
        value.ok_or_else(|| EngineError::Failed("the worker lost its grammar".to_owned()))
    }
}

/// How to get a token that is allowed. `own` is the job's bias, if the engine takes any.
fn lead(guide: &mut Guide, refused: &[u32], own: Option<&[(u32, f32)]>) -> Option<Next> {
    let allowed = guide.onward();
    let first = *allowed.first().filter(|_| refused.len() < MAX_TRIES)?;
    let is_allowed = |id: &u32| allowed.binary_search(id).is_ok();
    let is_wide = allowed.len() > MAX_BIASED;
    Some(match guide.biasable_ids().zip(own) {
        _ if allowed.len() == 1 => Next::Only(first),
        _ if is_wide && refused.is_empty() => Next::Free,
        // Low ids are the common tokens, so to bar those is nearly always enough.
        Some((ids, own)) if is_wide && refused.len() < MAX_WIDE_TRIES => {
            let mut bias = Vec::from_iter(own.iter().copied().filter(|(id, _)| is_allowed(id)));
            let (tried, others): (Vec<_>, Vec<_>) = ids
                .filter(|id| !is_allowed(id))
                .partition(|id| refused.contains(id) || guide.ends_answer(*id));
            bias.extend(
                tried
                    .into_iter()
                    .chain(others)
                    .map(|id| (id, -100.0))
                    .take(MAX_BIASED - bias.len()),
            );
            Next::Biased(bias)
        }
        Some((_, own)) => {
            let own = |id| own.iter().find(|it| it.0 == id).map_or(0.0, |it| it.1);
            let favoured = |&id: &u32| (id, (FAVOUR + own(id)).min(100.0));
            Next::Biased(allowed.iter().take(MAX_BIASED).map(favoured).collect())
        }
        None => {
            let texts = allowed.iter().filter_map(|&id| guide.text(id)).take(MAX_CHOICES);
            let texts = Vec::from_iter(texts.map(str::to_owned));
            if texts.iter().all(String::is_empty) { Next::Only(first) } else { Next::Among(texts) }
        }
    })
}
