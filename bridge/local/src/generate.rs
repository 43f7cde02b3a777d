//! One call, from its prompt to its finish reason.

use inferry_proto::smg::{InputLogprob, InputLogprobs, OutputLogprobs, TopLogprobs};
use inferry_proto::vllm_smg::generate_response::Response;
use inferry_proto::vllm_smg::{Chunk, Complete, GenerateResponse, SamplingParams};
use inferry_text::Guide;
use tokio::sync::mpsc;
use tonic::Status;

use crate::llama::{Cache, Llama};
use crate::sampler::{Sampler, score};

/// A prompt is read in pieces of this many tokens, to bound memory and to notice an abort.
const PROMPT_PIECE: usize = 64;

pub(crate) type Caller = mpsc::Sender<Result<GenerateResponse, Status>>;

/// Blocks until the answer ends or the caller hangs up. The prompt's ids must be the model's.
pub(crate) fn generate(
    model: &Llama,
    prompt: &[u32],
    params: &SamplingParams,
    mut guide: Option<Guide>,
    max_tokens: u32,
    caller: &Caller,
) -> candle_core::Result<()> {
    let delivers =
        |response| caller.blocking_send(Ok(GenerateResponse { response: Some(response) })).is_ok();
    let mut cache = Cache::default();
    let mut input_logprobs = params.prompt_logprobs.map(|_| InputLogprobs {
        token_ids: prompt.to_vec(),
        token_logprobs: vec![InputLogprob::default()],
        top_logprobs: vec![TopLogprobs::default()],
    });
    let mut logits = Vec::new();
    for piece in prompt.chunks(PROMPT_PIECE) {
        if caller.is_closed() {
            return Ok(());
        }
        let wanted = if input_logprobs.is_some() { piece.len() } else { 1 };
        for row in model.read(piece, wanted, &mut cache)? {
            if let Some(scores) = &mut input_logprobs
                && let Some(&next) = prompt.get(scores.token_logprobs.len())
            {
                let (value, top) = score(&row, next, list_length(params.prompt_logprobs));
                scores.token_logprobs.push(InputLogprob { value: Some(value) });
                scores.top_logprobs.push(top);
            }
            logits = row;
        }
    }

    let mut sampler = Sampler::new(params, prompt, model.config.eos_token_id);
    for count in 1..=max_tokens {
        if let Some(guide) = &mut guide {
            let mut masked = vec![f32::NEG_INFINITY; logits.len()];
            let allowed = guide.onward().into_iter().map(|id| id as usize);
            allowed.filter(|&id| id < logits.len()).for_each(|id| masked[id] = logits[id]);
            logits = masked;
        }
        let id = sampler.sample(&logits);
        if guide.as_mut().is_some_and(|guide| !guide.accept(id)) {
            candle_core::bail!("the constraint allows no token");
        }
        let output_logprobs = params.logprobs.map(|_| {
            let (value, top) = score(&logits, id, list_length(params.logprobs));
            OutputLogprobs {
                token_logprobs: vec![value],
                token_ids: vec![id],
                top_logprobs: vec![top],
            }
        });
        let input_logprobs = input_logprobs.take();
        let chunk =
            Chunk { token_ids: vec![id], output_logprobs, input_logprobs, ..Chunk::default() };
        if !delivers(Response::Chunk(chunk)) {
            break;
        }
        if sampler.ends_answer(id) || count == max_tokens {
            let finish_reason = if sampler.ends_answer(id) { "stop" } else { "length" }.to_owned();
            delivers(Response::Complete(Complete { finish_reason, ..Complete::default() }));
            break;
        }
        logits = model.read(&[id], 1, &mut cache)?.concat();
    }
    Ok(())
}

fn list_length(asked: Option<i32>) -> usize {
    asked.and_then(|length| usize::try_from(length).ok()).unwrap_or(0)
}
