use std::borrow::Cow;

use inferry_generation::Token;
use inferry_schemas::{ErrorKind, JobError, PromptEcho};

use super::decoder::Decoder;
use super::{JSON_BYTES_PER_BYTE, JSON_BYTES_PER_ID, Rules, logprobs};
use crate::model::Vocabulary;
use crate::plan::Prompt;

/// What is left to send of a choice's `prompt` frames. Pieces are built one at a time, since a
/// long prompt's logprobs take hundreds of megabytes.
pub(super) struct Echo<'a> {
    vocabulary: &'a Vocabulary,
    rules: &'a Rules,
    text: Cow<'a, str>,
    text_sent: usize,
    ids: &'a [u32],
    /// `None` while the engine still owes the prompt's logprobs.
    scores: Option<std::vec::IntoIter<Token>>,
}

impl<'a> Echo<'a> {
    /// `None` if the job does not want its prompt back.
    pub fn new(vocabulary: &'a Vocabulary, rules: &'a Rules, prompt: &'a Prompt) -> Option<Self> {
        let text = match &prompt.text {
            Some(text) => Cow::Borrowed(text.as_str()),
            None if rules.echo => {
                Cow::Owned(decode(&prompt.ids, vocabulary, rules.skip_special_tokens))
            }
            None if rules.return_prompt_ids || rules.prompt_logprobs.is_some() => Cow::Borrowed(""),
            None => return None,
        };
        let scores = rules.prompt_logprobs.is_none().then(Default::default);
        Some(Self { vocabulary, rules, text, text_sent: 0, ids: &prompt.ids, scores })
    }

    pub fn awaits_scores(&self) -> bool {
        self.scores.is_none()
    }

    /// Takes what the engine had to say about the prompt by the time that it began to sample.
    pub fn score(&mut self, tokens: Option<Vec<Token>>) -> Result<(), JobError> {
        let mut tokens = tokens.ok_or_else(|| {
            let field = if self.rules.echo { "echo" } else { "prompt_logprobs" };
            let message =
                format!("the engine sent no logprobs for the prompt, which `{field}` needs");
            JobError::new(ErrorKind::EngineFailed, message).caused_by(field)
        })?;
        let is_the_prompt = tokens.iter().map(|token| &token.id).eq(self.ids);
        if !is_the_prompt || tokens.iter().skip(1).any(|token| token.logprob.is_none()) {
            let message = "the engine's prompt logprobs don't match the prompt's tokens";
            return Err(JobError::new(ErrorKind::EngineFailed, message));
        }
        // Nothing predicts the first token, whatever an engine puts there.
        if let Some(first) = tokens.first_mut() {
            *first = Token::from(first.id);
        }
        self.scores = Some(tokens.into_iter());
        Ok(())
    }

    /// The next piece, which is closed once it has `size` bytes.
    pub fn next_piece(&mut self, index: u32, size: usize) -> Result<PromptEcho, JobError> {
        let mut piece = PromptEcho::default();
        piece.index = index;
        let text = &self.text[self.text_sent..];
        piece.text = text[..text.ceil_char_boundary(size / JSON_BYTES_PER_BYTE + 1)].to_owned();
        self.text_sent += piece.text.len();

        let mut used = piece.text.len() * JSON_BYTES_PER_BYTE;
        while used < size
            && let Some(id) = self.ids.split_off_first()
        {
            piece.token_ids.push(*id);
            used += JSON_BYTES_PER_ID;
            if let Some(token) = self.scores.as_mut().and_then(Iterator::next) {
                let count = self.rules.prompt_logprobs.unwrap_or(0);
                let entry = logprobs::entry(&token, count, self.vocabulary, self.rules)?;
                used += logprobs::encoded_size(&entry);
                piece.logprobs.push(entry);
            }
        }
        piece.more = !self.ids.is_empty() || self.text_sent < self.text.len();
        Ok(piece)
    }
}

pub(crate) fn decode(ids: &[u32], vocabulary: &Vocabulary, skip_special_tokens: bool) -> String {
    let mut decoder = Decoder::new(vocabulary.pads_first_word);
    let mut text = String::new();
    for piece in ids.iter().filter_map(|&id| vocabulary.sampled(id).ok()) {
        if !(piece.special && skip_special_tokens) {
            decoder.push(&piece.bytes, &mut text);
        }
    }
    decoder.finish(&mut text);
    text
}
