//! The header of a Harmony message, such as `<|channel|>commentary to=functions.f json`.

use super::is_name_character;
use crate::format::{Ids, harmony};

const MAX_HEADER_BYTES: usize = 512;
const RECIPIENT: &str = "to=";
/// What a header can start with. The prompt has the first one's role.
const STARTS: [&str; 3] = [harmony::START, harmony::CHANNEL, RECIPIENT];

pub(super) enum Destination<'a> {
    Reasoning,
    Text,
    Tool(&'a str),
}

impl<'a> Destination<'a> {
    pub fn of(header: &'a str) -> Self {
        let word_after = |key| {
            let (_, rest) = header.split_once(key)?;
            rest.trim_start().split(|character| !is_name_character(character)).next()
        };
        let name = word_after(RECIPIENT).map(|to| to.strip_prefix(Ids::NAMESPACE).unwrap_or(to));
        match (name, word_after(harmony::CHANNEL)) {
            (Some(name), _) if !name.is_empty() => Self::Tool(name),
            (_, Some("analysis")) => Self::Reasoning,
            _ => Self::Text,
        }
    }
}

pub(super) fn may_be_one(text: &str) -> bool {
    let start = text.trim_start();
    text.len() <= MAX_HEADER_BYTES
        && STARTS.iter().any(|known| start.starts_with(known) || known.starts_with(start))
}

/// Whether an unfinished header is framing, which is no part of any answer.
pub(super) fn has_marker(text: &str) -> bool {
    text.contains('<') || text.trim().is_empty() || text.contains(RECIPIENT)
}
