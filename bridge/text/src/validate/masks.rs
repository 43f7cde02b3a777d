//! `allowed_token_ids` and `bad_words`: tokens that the engine must not sample.

use inferry_generation::{BadWord, Capabilities};
use inferry_schemas::{Job, JobError};

use super::check::{invalid, unsupported};
use super::limits::{
    MAX_ALLOWED_TOKEN_IDS, MAX_BAD_WORD_BYTES, MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS,
};
use super::prompts::encode;
use crate::model::Model;

pub(super) fn allowed_token_ids(model: &Model, job: &Job) -> Result<Vec<u32>, JobError> {
    const FIELD: &str = "allowed_token_ids";
    let Some(ids) = &job.allowed_token_ids else { return Ok(Vec::new()) };
    let Capabilities { engine, allowed_token_ids, .. } = &model.engine.capabilities;
    if !allowed_token_ids {
        return Err(unsupported(FIELD, format!("{engine} can't take it")));
    }
    match ids.len() {
        ..=MAX_ALLOWED_TOKEN_IDS => model.vocabulary.check_given(ids).map(|()| ids.clone()),
        count => Err(format!("a job takes at most {MAX_ALLOWED_TOKEN_IDS} of them, not {count}")),
    }
    .map_err(|problem| invalid(FIELD, problem))
}

pub(super) fn bad_words(model: &Model, job: &Job) -> Result<Vec<BadWord>, JobError> {
    const FIELD: &str = "bad_words";
    let Some(words) = &job.bad_words else { return Ok(Vec::new()) };
    let Capabilities { engine, bad_words, .. } = &model.engine.capabilities;
    if !bad_words {
        return Err(unsupported(FIELD, format!("{engine} can't take it")));
    }
    let mut found = Vec::new();
    for word in words {
        found.extend(forms(model, word).map_err(|problem| invalid(FIELD, problem))?);
        let tokens: usize = found.iter().map(|form| form.ids.len()).sum();
        if found.len() > MAX_BAD_WORDS || tokens > MAX_BAD_WORD_TOKENS {
            let problem = format!(
                "a job takes at most {MAX_BAD_WORDS} words and {MAX_BAD_WORD_TOKENS} tokens, \
                 those of each word's form after a space included"
            );
            return Err(invalid(FIELD, problem));
        }
    }
    Ok(found)
}

/// As in vLLM: the word, and its form after a space if that is as many other tokens.
fn forms(model: &Model, word: &str) -> Result<Vec<BadWord>, String> {
    if word.len() > MAX_BAD_WORD_BYTES {
        return Err(format!("each may have {MAX_BAD_WORD_BYTES} bytes, not {}", word.len()));
    }
    let form = |text: String| {
        let ids = encode(model, &text).map_err(|problem| format!("{word:?} {problem}"))?;
        model.vocabulary.check_given(&ids).map(|()| BadWord { ids, text })
    };
    let word = word.trim_start();
    let (bare, spaced) = (form(word.to_owned())?, form(format!(" {word}"))?);
    if bare.ids.is_empty() {
        return Err("each must have more than whitespace".to_owned());
    }
    let is_other = spaced.ids.len() == bare.ids.len() && spaced.ids.first() != bare.ids.first();
    Ok([bare].into_iter().chain(is_other.then_some(spaced)).collect())
}
