//! The call of a server that embeds: one prompt in, one vector out.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use inferry_generation::{Finish, Generation, Pooling, Sampling, Step};
use tonic::Status;

use super::Profile;
use super::scores::nonsense;
use crate::{EngineError, Steps};

/// Any vocabulary has these ids, and their first, their last and their mean lie far apart.
const SAMPLE_INPUT: [u32; 8] = [101, 103, 100, 250, 103, 200, 100, 102];
/// A vector must fit a frame.
const MAX_DIMENSIONS: usize = 1 << 15;

/// The call as a stream of one step.
pub(super) fn steps(
    profile: &Profile,
    call: impl Future<Output = Result<Vec<f32>, Status>> + Send + 'static,
) -> Steps {
    let expected = profile.info.capabilities.pooling.as_ref().map(|it| it.dimensions);
    let read = move |vector: Result<Vec<f32>, Status>| {
        let vector = vector?;
        let length = vector.len();
        if !(1..=MAX_DIMENSIONS).contains(&length) || expected.is_some_and(|it| it != length) {
            return Err(nonsense(format!("it sent a vector of {length} numbers")));
        } else if !vector.iter().all(|value| value.is_finite()) {
            return Err(nonsense("it sent a vector with NaN or infinity"));
        }
        Ok(Step { embedding: Some(vector.into()), finish: Some(Finish::Stop), ..Step::default() })
    };
    call.map(read).into_stream().boxed()
}

/// For a server that does not say that it generates. `None` if it lacks the call, and so does.
pub(super) async fn pooling(
    profile: &Profile,
    embed: impl FnOnce(&Generation) -> Steps,
) -> Result<Option<Pooling>, EngineError> {
    let (prompt, sampling) = (SAMPLE_INPUT.into(), Arc::new(Sampling::greedy()));
    let call =
        Generation { prompt, max_tokens: 1, min_tokens: 0, seed: None, sampling, trace: None };
    let protocol = profile.protocol.name();
    match embed(&call).try_next().await {
        Ok(step) => Ok(step.and_then(|it| it.embedding).map(|it| Pooling::new(protocol, &it))),
        Err(EngineError::Unimplemented(_)) => Ok(None),
        Err(EngineError::Rejected(cause)) => {
            Err(nonsense(format!("its model neither generates nor embeds: {cause}")))
        }
        Err(error) => Err(error),
    }
}
