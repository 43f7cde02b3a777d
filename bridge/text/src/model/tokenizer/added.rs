//! Finds added tokens, such as `<|im_start|>`, which no merge crosses.

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::{AddedToken, AddedVocabulary};

pub(super) struct AddedTokens {
    finder: AhoCorasick,
    /// In the order of the finder's patterns.
    tokens: Vec<(u32, AddedToken)>,
}

pub(super) enum Part<'a> {
    Token(u32),
    /// Never empty.
    Text {
        at: usize,
        text: &'a str,
    },
}

impl AddedTokens {
    /// Those that are looked for in normalized text, or the others.
    pub fn new(all: &AddedVocabulary, normalized: bool) -> Option<Self> {
        let tokens: Vec<_> = (all.get_added_tokens_decoder().iter())
            .filter(|(_, token)| token.normalized == normalized)
            .map(|(&id, token)| (id, token.clone()))
            .collect();
        let spelling = |(id, token): &(u32, AddedToken)| match normalized {
            _ if token.single_word => None,
            true => all.simple_id_to_token(*id),
            false => Some(token.content.clone()),
        };
        let spellings: Vec<_> = tokens.iter().map(spelling).collect::<Option<_>>()?;
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
        Some(Self { finder: finder.ok()?, tokens })
    }

    pub fn split<'a>(&self, text: &'a str, mut take: impl FnMut(Part<'a>)) {
        let mut at = 0;
        // With no patterns the finder would still read every byte.
        let searched = if self.tokens.is_empty() { "" } else { text };
        for found in self.finder.find_iter(searched) {
            let (id, token) = &self.tokens[found.pattern()];
            let before = text.get(at..found.start()).unwrap_or_default();
            let before = if token.lstrip { before.trim_end() } else { before };
            if !before.is_empty() {
                take(Part::Text { at, text: before });
            }
            take(Part::Token(*id));
            let after = &text[found.end()..];
            at = text.len() - if token.rstrip { after.trim_start() } else { after }.len();
        }
        if at < text.len() {
            take(Part::Text { at, text: &text[at..] });
        }
    }
}
