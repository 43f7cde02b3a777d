//! `truncate_prompt_tokens`: one end of a prompt, found without tokenizing all of it.

use std::ops::Range;

use inferry_schemas::{Job, JobError};

use super::check::invalid;
use super::prompts::{Source, ids};
use crate::model::Model;

/// How much of a text is read at first: so much for each token that is kept, and no less in all.
const BYTES_PER_TOKEN: usize = 8;
const MIN_BYTES: usize = 16 << 10;
/// More than a cut changes, by going through a word or an added token.
const TOKENS_AT_CUT: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Truncation {
    keep: usize,
    keeps_start: bool,
}

impl Truncation {
    pub fn of(model: &Model, job: &Job) -> Result<Option<Self>, JobError> {
        let keeps_start = match job.truncation_side.as_deref() {
            // As in vLLM: a document's start says most about it, and a prompt's end.
            None => model.pooling().is_some(),
            Some("left") => false,
            Some("right") => true,
            Some(_) => return Err(invalid("truncation_side", "must be left or right")),
        };
        let context = i64::from(model.context_length());
        let keep = match job.truncate_prompt_tokens {
            None => return Ok(None),
            Some(-1) => context,
            Some(count) if (1..=context).contains(&count) => count,
            Some(count) => {
                let problem = format!("must be from 1 to {context}, or -1, not {count}");
                return Err(invalid("truncate_prompt_tokens", problem));
            }
        };
        Ok(Some(Self { keep: keep.min(model.longest_prompt().into()) as usize, keeps_start }))
    }

    /// The ids that are kept, and whether there were more.
    pub fn ids(self, model: &Model, source: &Source) -> Result<(Vec<u32>, bool), String> {
        let mut size = MIN_BYTES.max(self.keep * BYTES_PER_TOKEN);
        let mut ids = loop {
            let ids = ids(model, &source.part(self.end_of(source.len(), size)))?;
            if size >= source.len() || ids.len() > self.keep + TOKENS_AT_CUT {
                break ids;
            }
            size *= 2;
        };
        // The tokens that the tokenizer adds stay, and count.
        let (before, after) = Some(model.special_token_counts())
            .filter(|(before, after)| {
                matches!(source, Source::Text(_)) && before + after < self.keep
            })
            .unwrap_or_default();
        let excess = ids.len().saturating_sub(self.keep);
        let start =
            if self.keeps_start { ids.len().saturating_sub(after + excess) } else { before };
        ids.drain(start..start + excess);
        Ok((ids, excess > 0))
    }

    fn end_of(self, length: usize, size: usize) -> Range<usize> {
        if self.keeps_start { 0..size.min(length) } else { length.saturating_sub(size)..length }
    }
}
