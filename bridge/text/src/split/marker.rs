use super::{MAX_NAME_BYTES, MAX_PADDING_BYTES, is_name_character};
use crate::format::{NAME, WORD};

/// As a part of a marker: the parts after it must follow, and are left to be read.
pub(super) const AHEAD: &str = "\u{3}";
const MAX_PARTS: usize = 6;

pub(super) enum Match {
    No,
    /// The text ends before it tells.
    Maybe,
    /// The marker takes the first count of bytes, and has looked at the second.
    Yes(usize, usize),
}

/// Text that means something to the scanner: one marker, or several that count only together.
#[derive(Clone, Copy)]
pub(super) struct Marker([&'static str; MAX_PARTS]);

impl Marker {
    pub fn new<'a>(parts: impl IntoIterator<Item = &'a &'static str>) -> Self {
        let mut parts = parts.into_iter();
        Self(std::array::from_fn(|_| parts.next().copied().unwrap_or_default()))
    }

    pub fn first_byte(&self) -> Option<u8> {
        self.0.iter().filter(|part| **part != AHEAD).find_map(|it| it.trim_start().bytes().next())
    }

    pub fn contains(&self, piece: &[u8]) -> bool {
        str::from_utf8(piece).is_ok_and(|piece| self.0.iter().any(|part| part.contains(piece)))
    }

    pub fn at_start_of(&self, text: &str) -> Match {
        let (mut rest, mut taken, mut last) = (text, None, None::<char>);
        for part in self.0 {
            let mut has_gap = true;
            for expected in part.chars() {
                if AHEAD.starts_with(expected) {
                    taken = Some(text.len() - rest.len());
                } else if expected.is_whitespace() {
                    // Whitespace may be left out, but not so that a word goes on.
                    match rest.chars().next().filter(|_| last.is_some_and(is_word_character)) {
                        Some(next) if is_word_character(next) => return Match::No,
                        None if rest.is_empty() && last.is_some_and(is_word_character) => {
                            return Match::Maybe;
                        }
                        _ => has_gap = true,
                    }
                } else {
                    let at_tag = matches!(last, Some('>' | ']')) || matches!(expected, '<' | '[');
                    if last.is_some() && (has_gap || at_tag) {
                        rest = skip(rest, MAX_PADDING_BYTES, char::is_whitespace);
                    }
                    let after = match expected {
                        _ if NAME.starts_with(expected) => word(rest, is_name_character),
                        _ if WORD.starts_with(expected) => word(rest, is_word_character),
                        _ if rest.is_empty() => None,
                        _ if rest.starts_with(expected) => Some(&rest[expected.len_utf8()..]),
                        _ => return Match::No,
                    };
                    let Some(after) = after else { return Match::Maybe };
                    (rest, last, has_gap) = (after, Some(expected), false);
                }
            }
        }
        let length = text.len() - rest.len();
        Match::Yes(taken.unwrap_or(length), length)
    }
}

/// What follows the word, or `None` if that may go on.
fn word(text: &str, is_part: fn(char) -> bool) -> Option<&str> {
    Some(skip(text, MAX_NAME_BYTES, is_part)).filter(|rest| !rest.is_empty())
}

fn skip(text: &str, most: usize, is_part: fn(char) -> bool) -> &str {
    let end = text.char_indices().find(|&(at, character)| at >= most || !is_part(character));
    end.map_or("", |(at, _)| &text[at..])
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '_' | '-')
}
