//! Lines up ids, logprobs and lists of alternatives, which every protocol sends side by side.

use inferry_generation::Token;

use crate::EngineError;

pub(super) type Candidates = Vec<(u32, f32)>;

pub(super) fn nonsense(problem: impl Into<String>) -> EngineError {
    EngineError::Nonsense(problem.into())
}

pub(super) fn unscored(ids: Vec<u32>) -> Vec<Token> {
    ids.into_iter().map(Token::from).collect()
}

/// `count` is how many alternatives were asked for.
pub(super) fn scored(
    ids: Vec<u32>,
    values: Vec<Option<f32>>,
    mut lists: Vec<Candidates>,
    count: u32,
) -> Result<Vec<Token>, EngineError> {
    let tokens = ids.len();
    if count == 0 {
        lists = vec![Vec::new(); tokens];
    }
    if (values.len(), lists.len()) != (tokens, tokens) {
        let (values, lists) = (values.len(), lists.len());
        return Err(nonsense(format!(
            "it sent {values} logprobs and {lists} lists of alternatives for {tokens} tokens"
        )));
    }
    let tokens = ids.into_iter().zip(values).zip(lists);
    Ok(tokens.map(|((id, logprob), top)| Token { id, logprob, top }).collect())
}

/// For a protocol that names the tokens again beside their logprobs.
pub(super) fn check_same_ids(sampled: &[u32], scored: &[u32]) -> Result<(), EngineError> {
    if sampled == scored {
        Ok(())
    } else {
        Err(nonsense("its logprobs are not for the tokens that it sent"))
    }
}

pub(super) fn check_first_choice(index: u32) -> Result<(), EngineError> {
    if index == 0 {
        Ok(())
    } else {
        Err(nonsense(format!("it sent choice {index} of a call that has one")))
    }
}
