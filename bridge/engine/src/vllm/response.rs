use inferry_generation::{Finish, Sampling, Step, Token};
use inferry_proto::vllm::generate_response::Response;
use inferry_proto::vllm::{Chunk, Complete, GenerateResponse, TopLogprobs};

use super::MAX_LIST_LENGTH;
use crate::EngineError;

pub(super) fn step(response: GenerateResponse, asked: &Sampling) -> Result<Step, EngineError> {
    match response.response {
        Some(Response::Chunk(chunk)) => from_chunk(chunk, asked).map_err(EngineError::Nonsense),
        Some(Response::Complete(complete)) => from_complete(complete),
        None => Ok(Step::default()),
    }
}

fn from_complete(complete: Complete) -> Result<Step, EngineError> {
    let Complete { finish_reason, cached_tokens } = complete;
    let finish = match finish_reason.as_str() {
        "stop" => Finish::Stop,
        "length" => Finish::Length,
        "abort" => return Err(EngineError::Aborted("its finish reason is abort".to_owned())),
        reason => return Err(EngineError::Failed(format!("its finish reason is {reason:?}"))),
    };
    Ok(Step { finish: Some(finish), cached_tokens, ..Step::default() })
}

fn from_chunk(chunk: Chunk, asked: &Sampling) -> Result<Step, String> {
    let Chunk { token_ids, cached_tokens, output_logprobs, input_logprobs, index } = chunk;
    if index != 0 {
        return Err(format!("it sent tokens for choice {index} of a call that has one choice"));
    }
    let tokens = match asked.logprobs {
        None => token_ids.into_iter().map(Token::from).collect(),
        Some(count) => {
            let given = output_logprobs.unwrap_or_default();
            if given.token_ids != token_ids {
                return Err("its logprobs are not for the tokens that it sent".to_owned());
            }
            let values = given.token_logprobs.into_iter().map(Some);
            scored(token_ids, values, given.top_logprobs, count)?
        }
    };
    let prompt = (asked.prompt_logprobs.zip(input_logprobs))
        .map(|(count, given)| {
            let values = given.token_logprobs.into_iter().map(|logprob| logprob.value);
            scored(given.token_ids, values, given.top_logprobs, count)
        })
        .transpose()?;
    Ok(Step { prompt, tokens, cached_tokens, ..Step::default() })
}

fn scored(
    ids: Vec<u32>,
    values: impl ExactSizeIterator<Item = Option<f32>>,
    lists: Vec<TopLogprobs>,
    count: u32,
) -> Result<Vec<Token>, String> {
    if values.len() != ids.len() {
        return Err(format!("it sent {} logprobs for {} tokens", values.len(), ids.len()));
    }
    if count > 0 && lists.len() != ids.len() {
        return Err(format!("it sent {} top_logprobs lists for {} tokens", lists.len(), ids.len()));
    }
    let mut lists = lists.into_iter();
    let token = |(id, logprob)| {
        Ok(Token { id, logprob, top: candidates(lists.next().unwrap_or_default(), count)? })
    };
    ids.into_iter().zip(values).map(token).collect()
}

fn candidates(list: TopLogprobs, count: u32) -> Result<Vec<(u32, f32)>, String> {
    let TopLogprobs { values, token_ids } = list;
    if values.len() != token_ids.len() {
        return Err(format!("it sent {} top logprobs for {} ids", values.len(), token_ids.len()));
    }
    // At the cap there is no spare place for the sampled token. If it comes last it may be the
    // 20th or the 2,000th, so it is left out.
    let rank_is_unknown = count == MAX_LIST_LENGTH
        && values.len() == count as usize
        && values.split_first().is_some_and(|(sampled, rest)| rest.iter().all(|v| v > sampled));
    Ok(token_ids.into_iter().zip(values).skip(usize::from(rank_is_unknown)).collect())
}
