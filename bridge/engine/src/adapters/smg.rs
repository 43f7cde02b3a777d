//! What the services of smg-grpc-proto have in common.

use inferry_generation::{Finish, Generation, Sampling, Step};
use inferry_proto::smg::{
    ArchiveChunk, InputLogprobs, OutputLogprobs, TokenizedInput, TopLogprobs,
};
use sha2::{Digest, Sha256};
use tonic::Streaming;

use super::scores::{Candidates, check_same_ids, nonsense, scored, unscored};
use crate::EngineError;

/// Of one batch of cache events. A larger one is a gap.
pub(super) const MAX_EVENT_BYTES: usize = 16 << 20;
const MAX_ARCHIVE_BYTES: usize = 256 << 20;

pub(super) fn tokenized(generation: &Generation) -> Option<TokenizedInput> {
    Some(TokenizedInput { input_ids: generation.prompt.to_vec() })
}

pub(super) fn last_step(finish_reason: &str, cached_tokens: u32) -> Result<Step, EngineError> {
    let unwanted = format!("its finish reason is {finish_reason:?}");
    let finish = match finish_reason {
        "stop" => Finish::Stop,
        "length" => Finish::Length,
        "abort" | "cancelled" => return Err(EngineError::Aborted(unwanted)),
        _ => return Err(EngineError::Failed(unwanted)),
    };
    Ok(Step { finish: Some(finish), cached_tokens, ..Step::default() })
}

/// The tokens of a vLLM or SGLang chunk, with the logprobs that were asked for.
pub(super) fn chunk_step(
    ids: Vec<u32>,
    output: Option<OutputLogprobs>,
    input: Option<InputLogprobs>,
    asked: &Sampling,
) -> Result<Step, EngineError> {
    let tokens = match asked.logprobs {
        None => unscored(ids),
        Some(count) => {
            let OutputLogprobs { token_logprobs, token_ids, top_logprobs } =
                output.unwrap_or_default();
            check_same_ids(&ids, &token_ids)?;
            scored(
                ids,
                token_logprobs.into_iter().map(Some).collect(),
                lists(top_logprobs)?,
                count,
            )?
        }
    };
    let prompt = asked.prompt_logprobs.zip(input).map(|(count, input)| {
        let values = input.token_logprobs.into_iter().map(|logprob| logprob.value).collect();
        scored(input.token_ids, values, lists(input.top_logprobs)?, count)
    });
    Ok(Step { prompt: prompt.transpose()?, tokens, ..Step::default() })
}

fn lists(lists: Vec<TopLogprobs>) -> Result<Vec<Candidates>, EngineError> {
    let pair_up = |TopLogprobs { values, token_ids }| match (values.len(), token_ids.len()) {
        (given, needed) if given == needed => Ok(token_ids.into_iter().zip(values).collect()),
        (given, needed) => Err(nonsense(format!("it sent {given} top logprobs for {needed} ids"))),
    };
    lists.into_iter().map(pair_up).collect()
}

pub(super) async fn archive(mut chunks: Streaming<ArchiveChunk>) -> Result<Vec<u8>, EngineError> {
    let (mut archive, mut claimed_hash) = (Vec::new(), String::new());
    while let Some(chunk) = chunks.message().await? {
        archive.extend(chunk.data);
        claimed_hash = chunk.sha256;
        if archive.len() > MAX_ARCHIVE_BYTES {
            return Err(nonsense(format!("its tokenizer is over {MAX_ARCHIVE_BYTES} bytes")));
        }
    }
    let hash: String = Sha256::digest(&archive).iter().map(|byte| format!("{byte:02x}")).collect();
    if hash.eq_ignore_ascii_case(&claimed_hash) {
        Ok(archive)
    } else {
        Err(nonsense("its tokenizer does not match its hash"))
    }
}
