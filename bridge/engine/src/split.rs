//! One answer from two servers: prefill reads the prompt, and decode samples.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use futures_util::{Stream, StreamExt, TryFutureExt, TryStreamExt, stream};
use inferry_generation::{Generation, Sampling, Step};

use crate::adapters::{Bootstrap, Part};
use crate::guard::CallGuard;
use crate::{EngineError, Steps};

pub(crate) fn call(prefill: CallGuard, decode: CallGuard, generation: &Generation) -> Steps {
    if prefill.profile().protocol.is_sglang() {
        side_by_side(prefill, decode, generation)
    } else {
        in_turn(prefill, decode, generation.clone()).try_flatten_stream().boxed()
    }
}

/// Reads a call until its answer begins, and returns all that as one step.
pub(crate) async fn beginning(steps: &mut Steps) -> Result<Step, EngineError> {
    let mut first = Step::default();
    while !first.has_begun() {
        first.append(steps.try_next().await?.ok_or_else(EngineError::unfinished)?);
    }
    Ok(first)
}

/// What only prefill knows. Its token and its finish reason are not part of the answer.
fn about_prompt(prefill: Step) -> Step {
    let Step { prompt, cached_tokens, image_tokens, .. } = prefill;
    Step { prompt, cached_tokens, image_tokens, ..Step::default() }
}

fn about_answer(decode: Step) -> Step {
    Step { prompt: None, cached_tokens: 0, ..decode }
}

/// vLLM: prefill runs to its end, and hands over what decode needs to fetch its cache.
async fn in_turn(
    prefill: CallGuard,
    decode: CallGuard,
    generation: Generation,
) -> Result<Steps, EngineError> {
    let with = |sampling| Generation { sampling: Arc::new(sampling), ..generation.clone() };
    let sampling = || Sampling::clone(&generation.sampling);
    // Its one token is dropped, and it keeps its cache only if that token ends it by length.
    let unending =
        Sampling { ignore_eos: true, stop_token_ids: Vec::new(), constraint: None, ..sampling() };
    let one_token = Generation { max_tokens: 1, min_tokens: 0, ..with(unending) };

    let place = Arc::new(OnceLock::new());
    let mut steps = prefill.call(&one_token, Part::HandOver(Arc::clone(&place)));
    let mut whole = Step::default();
    while whole.finish.is_none() {
        whole.append(steps.try_next().await?.ok_or_else(EngineError::unfinished)?);
    }
    let handover = place.get().cloned().ok_or_else(|| {
        let problem = "prefill handed nothing over: start it with a --kv-transfer-config for NIXL";
        EngineError::Nonsense(problem.to_owned())
    })?;

    // If prefill has scored the prompt, decode must too, or for some models it loads a wrong state.
    let answer = decode.call(&generation, Part::TakeOver(handover)).map_ok(about_answer);
    Ok(stream::iter([Ok(about_prompt(whole))]).chain(answer).boxed())
}

/// SGLang: both get the call at once, and meet in a room of prefill's bootstrap server.
fn side_by_side(prefill: CallGuard, decode: CallGuard, generation: &Generation) -> Steps {
    // The low bits of a UUIDv4 are random, and one protocol has only 31 for the room. Decode takes
    // the room's remainder for prefill's rank.
    let (random, count) =
        (uuid::Uuid::new_v4().as_u128() as u32 >> 2, prefill.profile().rank_count);
    let room = (random - random % count + prefill.rank() % count).cast_signed();
    let part = Part::Meet(Bootstrap {
        host: prefill.host().to_owned(),
        port: prefill.profile().bootstrap_port,
        room,
    });
    let mut pair = Pair {
        decode: decode.call(generation, part.clone()),
        prefill: prefill.call(generation, part).fuse().boxed(),
    };
    let begin = async move {
        let Pair { decode, prefill } = &mut pair;
        let (answer, prompt) = tokio::try_join!(beginning(decode), beginning(prefill))?;
        let mut first = about_prompt(prompt);
        first.append(about_answer(answer));
        Ok(stream::iter([Ok(first)]).chain(pair))
    };
    begin.try_flatten_stream().boxed()
}

/// Decode's steps, with whatever more prefill says of the prompt, or its failure.
struct Pair {
    /// First, so that it closes first. Left alone, it would wait minutes for prefill.
    decode: Steps,
    prefill: Steps,
}

impl Stream for Pair {
    type Item = Result<Step, EngineError>;

    fn poll_next(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Self::Item>> {
        match self.prefill.poll_next_unpin(context) {
            Poll::Ready(Some(item)) => Poll::Ready(Some(item.map(about_prompt))),
            _ => self.decode.poll_next_unpin(context).map_ok(about_answer),
        }
    }
}
