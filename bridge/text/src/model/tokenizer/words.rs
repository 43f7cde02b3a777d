//! Splits a passage into the words that BPE takes one at a time.

use std::sync::Arc;

use regex_automata::hybrid::dfa::DFA;
use regex_automata::hybrid::regex::{Cache, Regex};
use regex_automata::nfa::thompson;
use regex_automata::util::start;
use regex_automata::{Anchored, Input, PatternID};
use regex_syntax::ast::{self, Ast};
use serde_json::Value;

use super::bpe::{SPACE, WordEnds};

const GPT2_PATTERN: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
/// How nearly all patterns end: a run of whitespace leaves its last character to the next word.
/// Its look-ahead is all that keeps them from running as a finite automaton.
const WHITESPACE_RULE: &str = r"|\s+(?!\S)|\s+";

const MAX_AUTOMATON_BYTES: usize = 10 << 20;

#[derive(Clone)]
pub(super) enum Splitter {
    Pattern {
        pattern: Box<Pattern>,
        keeps_gaps: bool,
    },
    Digits {
        one_by_one: bool,
    },
    Before(char),
    /// Between one of these and SentencePiece's space.
    After(WordEnds),
}

/// A lazy DFA, and the states that it has built so far. It is set never to give up or fail.
#[derive(Clone)]
pub(super) struct Pattern {
    regex: Arc<Regex>,
    cache: Cache,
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
        let regex = Regex::builder()
            .thompson(thompson::Config::new().nfa_size_limit(Some(MAX_AUTOMATON_BYTES)))
            .dfa(DFA::config().skip_cache_capacity_check(true))
            .build_many(&patterns)
            .ok()?;
        let pattern = Box::new(Pattern { cache: regex.create_cache(), regex: regex.into() });
        (never_empty && is_plain(&syntax)).then_some(Self::Pattern { pattern, keeps_gaps })
    }

    /// Each splitter splits the pieces of the one before it.
    pub fn apply_all(splitters: &mut [Self], text: &str, take: &mut dyn FnMut(&str)) {
        match splitters {
            _ if text.is_empty() => {}
            [] => take(text),
            [last] => last.apply(text, |word| {
                if !word.is_empty() {
                    take(word)
                }
            }),
            [first, rest @ ..] => first.apply(text, |piece| Self::apply_all(rest, piece, take)),
        }
    }

    fn apply(&mut self, text: &str, mut take: impl FnMut(&str)) {
        let mut at = 0;
        match self {
            Self::Pattern { pattern, keeps_gaps } => {
                while let Some((start, end)) = pattern.find(text, at) {
                    if *keeps_gaps && at < start {
                        take(&text[at..start]);
                    }
                    take(&text[start..end]);
                    at = end;
                }
                if !*keeps_gaps {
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
            Self::After(word_ends) => {
                for (start, _) in text.match_indices(SPACE) {
                    if text[..start].chars().next_back().is_some_and(|it| word_ends.contains(&it)) {
                        take(&text[std::mem::replace(&mut at, start)..start]);
                    }
                }
            }
        }
        take(&text[at..]);
    }
}

impl Pattern {
    /// The next match. It mostly starts right `at`, and then needs no second pass backwards.
    fn find(&mut self, text: &str, at: usize) -> Option<(usize, usize)> {
        let (start, (end, pattern)) = match self.match_start(&text.as_bytes()[at..]) {
            Some((length, pattern)) => (at, (at + length, pattern)),
            None => {
                let found = self.regex.find(&mut self.cache, Input::new(text).range(at..))?;
                (found.start(), (found.end(), found.pattern()))
            }
        };
        if pattern == PatternID::ZERO || end == text.len() {
            return Some((start, end));
        }
        let last_character = text.floor_char_boundary(end - 1);
        Some((start, if last_character > start { last_character } else { end }))
    }

    /// The length of the match that `text` starts with, if that is quickly told. For one word, the
    /// crate's own search takes longer to set up than to run.
    fn match_start(&mut self, text: &[u8]) -> Option<(usize, PatternID)> {
        let (dfa, cache) = (self.regex.forward(), self.cache.forward_mut());
        let mut state =
            dfa.start_state(cache, &start::Config::new().anchored(Anchored::Yes)).ok()?;
        let (clear_count, mut found) = (cache.clear_count(), None);
        for at in 0..=text.len() {
            state = match text.get(at) {
                Some(&byte) => dfa.next_state(cache, state, byte).ok()?,
                None => dfa.next_eoi_state(cache, state).ok()?,
            };
            // A match shows one byte after its end.
            if state.is_match() {
                found = Some((at, state));
            } else if state.is_dead() {
                break;
            }
        }
        // A cache that filled up on the way has forgotten that state.
        let (length, state) = found.filter(|_| cache.clear_count() == clear_count)?;
        Some((length, dfa.match_pattern(cache, state, 0)))
    }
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

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_pattern_with_more_states_than_its_cache_holds_splits_alike() {
        // The match is the first letter, which only the end of a long word can tell.
        let others = "[ab]*a[ab]{20}c|a|b";
        let mut splitter = Splitter::pattern(&format!("{others}{WHITESPACE_RULE}"), true).unwrap();
        let Splitter::Pattern { pattern, .. } = &mut splitter else { unreachable!() };
        let mut random = SmallRng::seed_from_u64(1);
        while pattern.cache.forward().clear_count() < 3 {
            let word = String::from_iter((0..500).map(|_| random.random_range('a'..='b')));
            assert_eq!(pattern.find(&word, 0), Some((0, 1)));
            assert_eq!(pattern.find("   a", 0), Some((0, 2)));
        }
    }
}
