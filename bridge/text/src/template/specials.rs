//! A special token's spelling in a job is text. Only the template can open a turn.
//!
//! A template does as it likes with a job's strings, so where they end up can't be tracked.
//! Instead a spelling gets a [`breaker`] inside it, which the tokenizer takes out again once it has
//! looked for special tokens. A job with no such spelling is left as it is.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use minijinja::Value;
use minijinja::value::Serde;
use serde_json::Value as Json;

use crate::first_bytes::FirstBytes;

/// Digits, which no filter escapes or changes. They are random, so no caller's text has them.
pub(crate) fn breaker() -> &'static str {
    static DIGITS: LazyLock<String> =
        LazyLock::new(|| format!("{:020}", RandomState::new().hash_one(0)));
    &DIGITS
}

/// A job's value for the template, with all its strings and keys broken. It is no deeper than JSON's
/// parser allows, but may be too large to copy first.
pub(super) fn as_text(value: &Json, specials: Option<&Specials>) -> Value {
    let text = |text: &str| {
        specials.and_then(|it| it.broken(text)).map_or_else(|| Value::from(text), Value::from)
    };
    match value {
        Json::String(it) => text(it),
        Json::Array(items) => items.iter().map(|it| as_text(it, specials)).collect(),
        Json::Object(members) => {
            Value::from_pairs(members.iter().map(|(key, it)| (text(key), as_text(it, specials))))
        }
        other => Value::from(Serde(other)),
    }
}

pub(crate) struct Specials {
    finder: AhoCorasick,
    sorted: Vec<String>,
    first_bytes: FirstBytes,
}

impl Specials {
    pub fn new(spellings: impl Iterator<Item = String>) -> Result<Self, String> {
        let mut sorted = Vec::from_iter(spellings.filter(|it| it.trim().chars().count() > 1));
        sorted.sort_unstable();
        let first = sorted.iter().filter_map(|spelling| spelling.bytes().next());
        let first_bytes = first.fold(FirstBytes::default(), FirstBytes::with);
        let finder = AhoCorasick::new(&sorted).map_err(|error| error.to_string())?;
        Ok(Self { finder, sorted, first_bytes })
    }

    /// `None` if the text needs no breaker.
    pub fn broken(&self, text: &str) -> Option<String> {
        let whole = self.finder.find_overlapping_iter(text).map(|found| found.start());
        let mut starts = Vec::from_iter(whole.chain(self.unfinished(text)));
        starts.sort_unstable();
        starts.dedup();
        let (mut broken, mut done) = (String::new(), 0);
        for start in starts {
            let cut = text.ceil_char_boundary(start + 1);
            broken.extend([&text[done..cut], breaker()]);
            done = cut;
        }
        (done > 0).then(|| broken + &text[done..])
    }

    /// Where the text ends in the start of a spelling, which the next part could finish.
    fn unfinished<'a>(&'a self, text: &'a str) -> impl Iterator<Item = usize> + 'a {
        // Templates trim, as Python does.
        let text =
            text.trim_end_matches(|it: char| it.is_whitespace() || ('\x1c'..='\x1f').contains(&it));
        let near_end = text.len().saturating_sub(self.finder.max_pattern_len())..text.len();
        near_end.filter(move |&at| {
            self.first_bytes.may_hold(text.as_bytes()[at])
                && text.get(at..).is_some_and(|start| {
                    let next = self.sorted.partition_point(|it| it.as_str() < start);
                    self.sorted.get(next).is_some_and(|it| it.starts_with(start))
                })
        })
    }
}
