//! Calls of one token, for what a server does not say of itself.

use std::sync::Arc;

use futures_util::TryStreamExt;
use inferry_generation::{Constraint, Generation, Sampling};

use super::{Adapter, Part};
use crate::EngineError;

/// Any vocabulary has it.
const PROMPT: [u32; 1] = [100];

/// Whether two patterns with no token in common give different tokens.
pub(super) async fn follows_constraints(adapter: &dyn Adapter) -> Result<bool, EngineError> {
    let under = |pattern: &str| sample(adapter, Some(Constraint::Regex(pattern.to_owned())), 0);
    let (digit, letter) = (under("[0-9]").await?, under("[a-z]").await?);
    Ok(digit.zip(letter).is_some_and(|(digit, letter)| digit != letter))
}

/// Behind an external balancer, vLLM counts ranks that it does not let a call choose.
pub(super) async fn reaches_rank(adapter: &dyn Adapter, rank: usize) -> Result<bool, EngineError> {
    Ok(sample(adapter, None, rank).await?.is_some())
}

/// `None` if the server won't.
async fn sample(
    adapter: &dyn Adapter,
    constraint: Option<Constraint>,
    rank: usize,
) -> Result<Option<Vec<u32>>, EngineError> {
    let sampling = Arc::new(Sampling { constraint, ..Sampling::greedy() });
    let (min_tokens, seed, trace) = Default::default();
    let call =
        Generation { prompt: PROMPT.into(), max_tokens: 1, min_tokens, seed, sampling, trace };
    match adapter.call(&call, Part::Whole, rank).try_collect::<Vec<_>>().await {
        Ok(steps) => Ok(Some(steps.iter().flat_map(|it| &it.tokens).map(|it| it.id).collect())),
        Err(EngineError::Rejected(_) | EngineError::Failed(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
