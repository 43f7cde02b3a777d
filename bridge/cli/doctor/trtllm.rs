//! TensorRT-LLM's settings, which only calls can show.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use inferry_engine::{Engine, Protocol};
use inferry_generation::{Generation, Sampling};
use inferry_text::Model;

use super::{Report, within};

const TIMEOUT: Duration = Duration::from_secs(60);
/// Several of its cache's blocks.
const SCORED_TOKENS: u32 = 200;
/// The most of a prompt that it reads in one step, by default.
const MAX_NUM_TOKENS: u32 = 8192;

pub async fn check(engine: &dyn Engine, model: &Model, report: &Report) {
    if !engine.servers().iter().any(|server| server.protocol == Some(Protocol::Trtllm)) {
        return;
    }
    let longest = model.context_length() - 1;
    let scoring = async {
        // The second finds the first in the cache.
        call(engine, SCORED_TOKENS.min(longest), Some(1)).await?;
        call(engine, SCORED_TOKENS.min(longest), Some(1)).await
    };
    let chunked = "set `enable_chunked_prefill: true`, or long prompts fail";
    let long = async || call(engine, (MAX_NUM_TOKENS + 1).min(longest), None).await;
    let ignored = "constraints are refused: set `guided_decoding_backend: xgrammar`";
    let faults = [
        (!model.takes_constraints()).then(|| ignored.to_owned()),
        scoring.await.err().map(|error| format!("`echo` with `logprobs` fails: {error}")),
        long().await.err().map(|error| format!("{chunked}: {error}")),
    ];
    faults.iter().flatten().for_each(|fault| report.warn("settings", fault));
    if faults.iter().all(Option::is_none) {
        report.pass("settings", "constraints, prompt logprobs and long prompts work");
    }
}

async fn call(
    engine: &dyn Engine,
    length: u32,
    prompt_logprobs: Option<u32>,
) -> anyhow::Result<()> {
    let steps = engine.generate(Generation {
        prompt: (0..length).map(|at| 100 + (at + length) % 100).collect(),
        max_tokens: 1,
        min_tokens: 0,
        seed: None,
        sampling: Arc::new(Sampling { prompt_logprobs, ..Sampling::greedy() }),
        trace: None,
    });
    let reading = async { Ok(steps.try_for_each(async |_| Ok(())).await?) };
    within(TIMEOUT, "see the engine's log", reading).await
}
