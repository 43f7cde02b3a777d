//! Text to ids and back, with no engine. It takes the same way as a job's prompt.

use inferry_schemas::{
    Detokenize, Detokenized, ErrorKind, Job, JobError, JobKind, Prompt, PromptItem, Tokenize,
    TokenizerInfo, Tokens,
};

use super::check::{Warnings, invalid};
use super::limits::MAX_LIBRARY_BYTES;
use super::{chat, check_identity, check_name, images, prompts, tools, unused};
use crate::model::Model;
use crate::output::decode;

/// The spellings of more tokens can't fit a reply, at `0,` and `"a",` for each.
const MAX_SPELLINGS: usize = Job::MAX_BYTES / 6;

impl Model {
    /// Unlike a job's, the text may be empty, or longer than the context.
    pub fn tokenize(&self, request: Tokenize) -> Result<Tokens, JobError> {
        let Tokenize { mut job, add_special_tokens, add_generation_prompt, .. } = request;
        let (kind, mut warnings) = (job.kind(), Warnings::default());
        check_identity(self, &job)?;
        unused::check(&job, kind, &mut warnings)?;
        let (field, text) = match job.prompt.take() {
            Some(Prompt::One(PromptItem::Text(text))) => ("prompt", text),
            None if job.messages.is_some() => {
                tools::tools(&job)?;
                let opens_turn = add_generation_prompt.unwrap_or(true);
                images::check(self, &job)?;
                let prompt = chat::render(self, &job, opens_turn, &mut warnings)?;
                if !prompt.images.is_empty() {
                    warnings.add("an image counts as its placeholder: only the engine expands it");
                }
                ("messages", prompt.text)
            }
            _ => return Err(invalid("prompt", "expected a string, or else a chat's `messages`")),
        };
        if !self.tokenizer.is_fast()
            && text.len() > MAX_LIBRARY_BYTES
            && (self.pooling().is_some()
                || self.tokenizer.is_far_over(&text, self.context_length() as usize))
        {
            let problem = format!(
                "beyond its context, this model's tokenizer takes {MAX_LIBRARY_BYTES} bytes at most"
            );
            return Err(too_large(field, &problem));
        }
        let mut ids = prompts::encode(self, &text).map_err(|problem| invalid(field, problem))?;
        if add_special_tokens.unwrap_or(kind == JobKind::Completion) {
            self.add_special_tokens(&mut ids);
        }

        let mut tokens = Tokens::default();
        (tokens.count, tokens.max_model_len) = (ids.len() as u64, self.context_length());
        tokens.warnings = warnings.into_list();
        if request.count_only != Some(true) {
            let spells = request.return_token_strs == Some(true);
            if spells && ids.len() > MAX_SPELLINGS {
                let problem = format!("it is for {MAX_SPELLINGS} tokens at most");
                return Err(too_large("return_token_strs", &problem));
            }
            let spellings =
                || ids.iter().map(|&id| self.tokenizer.spelling(id).to_owned()).collect();
            tokens.token_strs = spells.then(spellings);
            tokens.tokens = ids;
        }
        Ok(tokens)
    }

    pub fn detokenize(&self, request: &Detokenize) -> Result<Detokenized, JobError> {
        let (ids, vocabulary) = (&request.tokens, &self.vocabulary);
        check_name(self, request.model.as_deref())?;
        vocabulary.check_given(ids).map_err(|problem| invalid("tokens", problem))?;
        let pieces = ids.iter().filter_map(|&id| vocabulary.sampled(id).ok());
        if pieces.map(|piece| piece.bytes.len()).sum::<usize>() > Job::MAX_BYTES {
            let problem = format!("their text may have {} bytes at most", Job::MAX_BYTES);
            return Err(too_large("tokens", &problem));
        }
        let mut text = Detokenized::default();
        text.prompt = decode(ids, vocabulary, request.skip_special_tokens == Some(true));
        Ok(text)
    }

    pub fn tokenizer_info(&self) -> &TokenizerInfo {
        &self.tokenizer_info
    }
}

fn too_large(field: &str, problem: &str) -> JobError {
    JobError::new(ErrorKind::TooLarge, format!("{field}: {problem}")).with_param(field)
}
