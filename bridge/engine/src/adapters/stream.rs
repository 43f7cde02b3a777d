use futures_util::{StreamExt, TryFutureExt, TryStreamExt, future};
use inferry_generation::{Generation, Step};
use tonic::{Request, Response, Status, Streaming};

use crate::{EngineError, Steps};

/// The request, with the call's trace context as its metadata.
pub(super) fn traced<T>(message: T, generation: &Generation) -> Request<T> {
    let mut request = Request::new(message);
    for (name, value) in generation.trace.iter().flat_map(|trace| trace.headers()) {
        if let Ok(value) = value.parse() {
            request.metadata_mut().insert(name, value);
        }
    }
    request
}

/// A gRPC call's messages, each read as a step.
pub(super) fn steps<T: Send + 'static>(
    call: impl Future<Output = Result<Response<Streaming<T>>, Status>> + Send + 'static,
    mut read: impl FnMut(T) -> Result<Step, EngineError> + Send + 'static,
) -> Steps {
    call.map_ok(Response::into_inner)
        .try_flatten_stream()
        .map(move |message| read(message?))
        .boxed()
}

/// For a protocol whose last message holds something that must go out before its tokens.
pub(super) fn all_in_last_step(steps: Steps) -> Steps {
    let mut held = Step::default();
    let hold = move |step: Step| {
        let (is_last, withheld_tokens) = (step.finish.is_some(), step.tokens.len());
        held.append(step);
        let placeholder = Step { withheld_tokens, ..Step::default() };
        future::ok(if is_last { std::mem::take(&mut held) } else { placeholder })
    };
    steps.and_then(hold).boxed()
}
