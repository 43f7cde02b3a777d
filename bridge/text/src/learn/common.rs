//! What two stretches of text have in common, in whole tags and words. Whitespace does not count.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

/// A tag, or its start up to a value; a word in brackets; a word; any other character.
const ATOM: &str = r#"<\|[^<>\s]*\|>|<[^<>\n="\x01\x02]*[>=]?|\[/?[A-Z_ ]{2,}\]|\w+|\S"#;

pub(super) fn atoms(text: &str) -> Vec<Range<usize>> {
    static PATTERN: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| Regex::new(ATOM));
    PATTERN.iter().flat_map(|pattern| pattern.find_iter(text)).map(|it| it.range()).collect()
}

/// `text`, cut after the start that it shares with `other`.
pub(super) fn split_start<'a>(text: &'a str, other: &str) -> (&'a str, &'a str) {
    let pairs = atoms(text).into_iter().zip(atoms(other));
    let shared = pairs.take_while(|(ours, theirs)| text[ours.clone()] == other[theirs.clone()]);
    text.split_at(shared.last().map_or(0, |(ours, _)| ours.end))
}

/// `text`, cut before the end that it shares with `other`.
pub(super) fn split_end<'a>(text: &'a str, other: &str) -> (&'a str, &'a str) {
    let pairs = atoms(text).into_iter().rev().zip(atoms(other).into_iter().rev());
    let shared = pairs.take_while(|(ours, theirs)| text[ours.clone()] == other[theirs.clone()]);
    text.split_at(shared.last().map_or(text.len(), |(ours, _)| ours.start))
}

/// `text` without any of `markers` at its start.
pub(super) fn after_markers<'a>(mut text: &'a str, markers: &[&str]) -> &'a str {
    let is_first = |text, marker: &str| {
        !marker.trim().is_empty() && split_start(marker, text).1.trim().is_empty()
    };
    while let Some(marker) =
        markers.iter().filter(|it| is_first(text, it)).max_by_key(|it| it.len())
    {
        text = split_start(text, marker).1;
    }
    text.trim_start()
}

pub(super) fn before<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    Some(text.split_once(word)?.0)
}

pub(super) fn after<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    Some(text.split_once(word)?.1)
}

pub(super) fn between<'a>(text: &'a str, first: &str, second: &str) -> Option<&'a str> {
    before(after(text, first)?, second)
}
