use inferry_generation::Token;
use inferry_schemas::{JobError, Logprob, TopLogprob};

use super::{JSON_BYTES_PER_BYTE, Rules};
use crate::model::Vocabulary;

/// JSON has no infinity, and OpenAI's clients expect this in its place.
const NOT_FINITE: f32 = -9999.0;

/// A token's logprob entry, with its own bytes and its best `count` alternatives.
pub(super) fn entry(
    token: &Token,
    count: u32,
    vocabulary: &Vocabulary,
    rules: &Rules,
) -> Result<Logprob, JobError> {
    let spell = |id: u32| {
        let bytes = &vocabulary.sampled(id)?.bytes;
        let name = match rules.tokens_as_ids {
            true => format!("token_id:{id}"),
            false => String::from_utf8_lossy(bytes).into_owned(),
        };
        Ok::<_, JobError>((name, bytes.to_vec()))
    };
    let mut entry = Logprob::default();
    entry.id = token.id;
    (entry.token, entry.bytes) = spell(token.id)?;
    entry.logprob = token.logprob.map(finite);

    let mut candidates: Vec<_> = token.top.iter().map(|&(id, value)| (id, finite(value))).collect();
    candidates.sort_by(|a, b| b.1.total_cmp(&a.1));
    entry.top_logprobs.reserve_exact(candidates.len());
    for (id, logprob) in candidates {
        if entry.top_logprobs.len() == count as usize {
            break;
        }
        if entry.top_logprobs.iter().all(|top| top.id != id) {
            let mut top = TopLogprob::default();
            (top.id, top.logprob) = (id, logprob);
            (top.token, top.bytes) = spell(id)?;
            entry.top_logprobs.push(top);
        }
    }
    Ok(entry)
}

/// At least as many bytes as the entry takes in a frame.
pub(super) fn encoded_size(entry: &Logprob) -> usize {
    const KEYS_AND_NUMBERS: usize = 96;
    let size = |token: &str, bytes: &[u8]| {
        KEYS_AND_NUMBERS + token.len() * JSON_BYTES_PER_BYTE + bytes.len() * "255,".len()
    };
    let tops = entry.top_logprobs.iter().map(|top| size(&top.token, &top.bytes));
    size(&entry.token, &entry.bytes) + tops.sum::<usize>()
}

fn finite(logprob: f32) -> f32 {
    if logprob.is_finite() { logprob } else { NOT_FINITE }
}
