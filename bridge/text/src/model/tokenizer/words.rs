//! Splits a passage into the words that BPE takes one at a time.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input, PatternID};
use regex_syntax::ast::{self, Ast};
use serde_json::Value;

const GPT2_PATTERN: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
/// How nearly all patterns end: a run of whitespace leaves its last character to the next word.
/// Its look-ahead is all that keeps them from running as a finite automaton.
const WHITESPACE_RULE: &str = r"|\s+(?!\S)|\s+";

pub(super) enum Splitter {
    Pattern { regex: Regex, keeps_gaps: bool },
    Digits { one_by_one: bool },
    Before(char),
}

impl Splitter {
    pub fn new(step: &Value) -> Option<Self> {
        let pattern = step["pattern"]["Regex"].as_str();
        match (step["type"].as_str()?, step["behavior"].as_str()) {
            ("Digits", _) => Some(Self::Digits { one_by_one: step["individual_digits"] == true }),
            ("Split", Some("Isolated")) => Self::pattern(pattern?, true),
            ("Split", Some("Removed")) if step["invert"] == true => Self::pattern(pattern?, false),
            _ => None,
        }
    }

    pub fn gpt2() -> Option<Self> {
        Self::pattern(GPT2_PATTERN, true)
    }

    fn pattern(pattern: &str, keeps_gaps: bool) -> Option<Self> {
        let patterns = match pattern.strip_suffix(WHITESPACE_RULE) {
            Some(others) => vec![others, r"\s+"],
            None => vec![pattern],
        };
        let never_empty = regex_syntax::parse(patterns[0]).ok()?.properties().minimum_len()? > 0;
        let syntax = ast::parse::Parser::new().parse(patterns[0]).ok()?;
        let regex = Regex::new_many(&patterns).ok()?;
        (never_empty && is_plain(&syntax)).then_some(Self::Pattern { regex, keeps_gaps })
    }

    /// Each splitter splits the pieces of the one before it.
    pub fn apply_all(splitters: &[Self], text: &str, take: &mut dyn FnMut(&str)) {
        match splitters {
            _ if text.is_empty() => {}
            [] => take(text),
            [first, rest @ ..] => first.apply(text, |piece| Self::apply_all(rest, piece, take)),
        }
    }

    fn apply(&self, text: &str, mut take: impl FnMut(&str)) {
        let mut at = 0;
        match self {
            Self::Pattern { regex, keeps_gaps } => {
                while let Some((start, end)) = find(regex, text, at) {
                    if *keeps_gaps && at < start {
                        take(&text[at..start]);
                    }
                    take(&text[start..end]);
                    at = end;
                }
                if !keeps_gaps {
                    return;
                }
            }
            Self::Digits { one_by_one } => {
                let mut was_digit = false;
                for (start, character) in text.char_indices() {
                    let is_digit = character.is_numeric();
                    if is_digit != was_digit || (is_digit && *one_by_one) {
                        take(&text[std::mem::replace(&mut at, start)..start]);
                    }
                    was_digit = is_digit;
                }
            }
            Self::Before(space) => {
                for (start, _) in text.match_indices(*space) {
                    take(&text[std::mem::replace(&mut at, start)..start]);
                }
            }
        }
        take(&text[at..]);
    }
}

/// The next match. It mostly starts right `at`, and then a search needs no second pass backwards.
fn find(regex: &Regex, text: &str, at: usize) -> Option<(usize, usize)> {
    let input = Input::new(text).range(at..);
    let (start, end, pattern) = match regex.search_half(&input.clone().anchored(Anchored::Yes)) {
        Some(found) => (at, found.offset(), found.pattern()),
        None => regex.search(&input).map(|found| (found.start(), found.end(), found.pattern()))?,
    };
    let last_character = text.floor_char_boundary(end - 1);
    let leaves_one = pattern != PatternID::ZERO && end < text.len() && last_character > start;
    Some((start, if leaves_one { last_character } else { end }))
}

/// Whether the library's backtracking engine reads a pattern as ours does. There `a++` is
/// possessive, and assertions and most flags differ.
fn is_plain(syntax: &Ast) -> bool {
    let ignores_case =
        |item: &ast::FlagsItem| item.kind == ast::FlagsItemKind::Flag(ast::Flag::CaseInsensitive);
    match syntax {
        Ast::Literal(_) | Ast::ClassUnicode(_) | Ast::ClassPerl(_) | Ast::ClassBracketed(_) => true,
        Ast::Repetition(inner) => !matches!(*inner.ast, Ast::Repetition(_)) && is_plain(&inner.ast),
        Ast::Group(group) => {
            group.flags().is_none_or(|flags| flags.items.iter().all(ignores_case))
                && is_plain(&group.ast)
        }
        Ast::Alternation(inner) => inner.asts.iter().all(is_plain),
        Ast::Concat(inner) => inner.asts.iter().all(is_plain),
        _ => false,
    }
}
