//! The BPE model of a `tokenizer.json`: a word's spelling to its ids.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::fast::RandomState;
use serde::{Deserialize, Deserializer};
use tokenizers::models::bpe::BpeTrainer;

use super::merges::{Merges, Symbols};
use super::pairs::Pairs;

/// How SentencePiece spells a space.
pub(super) const SPACE: char = '▁';
/// Past the last character of a byte-level vocabulary.
const COMMON_CHARACTERS_END: char = '\u{144}';

/// Merging a word takes over thirty times its size.
const MAX_WORD_BYTES: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
#[error("it has a run of over {MAX_WORD_BYTES} bytes with no break between words")]
pub(super) struct EndlessWord;

pub(super) type WordEnds = HashSet<char, RandomState>;

pub(super) struct Bpe {
    tokens: HashMap<Box<str>, Token, RandomState>,
    merges: Merges,
    /// The ids of the commonest characters, by code point.
    character_ids: Vec<Option<u32>>,
    /// The ids of `<0x00>` and on, for characters that have no token.
    byte_ids: [Option<u32>; 256],
    unknown_id: Option<u32>,
    fuses_unknown: bool,
    ignores_merges: bool,
    /// SentencePiece takes a whole passage as one word. It may be cut between one of these and a
    /// space, since no merge joins them.
    pub word_ends: WordEnds,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Token {
    id: u32,
    /// Its own spelling was seen to merge into it. Most words are such a token.
    #[serde(skip)]
    is_word: AtomicBool,
}

#[derive(Deserialize)]
struct File {
    r#type: Option<String>,
    vocab: HashMap<Box<str>, Token, RandomState>,
    merges: Pairs,
    dropout: Option<f32>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

impl<'de> Deserialize<'de> for Bpe {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(File::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("not a plain BPE model"))
    }
}

impl Bpe {
    fn new(file: File) -> Option<Self> {
        let affixes = [&file.continuing_subword_prefix, &file.end_of_word_suffix];
        if file.r#type.is_some_and(|kind| kind != "BPE")
            || file.dropout.is_some_and(|chance| chance != 0.0)
            || affixes.into_iter().flatten().any(|affix| !affix.is_empty())
        {
            return None;
        }
        let (tokens, ignores_merges) = (file.vocab, file.ignore_merges == Some(true));
        let id = |spelling: &str| tokens.get(spelling).map(|token| token.id);
        let mut word_ends = HashSet::default();
        if !ignores_merges && id(&SPACE.to_string()).is_some() {
            word_ends.extend(tokens.keys().filter_map(|spelling| spelling.parse::<char>().ok()));
        }
        let mut merges =
            Merges::with_capacity_and_hasher(file.merges.count(), RandomState::default());
        for ((both, cut), rank) in file.merges.iter().zip(0..) {
            let (left, right) = both.split_at(cut);
            merges.insert((id(left)?, id(right)?), (rank, id(both)?));
            if right.starts_with(SPACE) {
                word_ends.remove(&left.chars().next_back()?);
            }
        }
        let byte_id =
            |byte| id(&format!("<0x{byte:02X}>")).filter(|_| file.byte_fallback == Some(true));
        Some(Self {
            merges,
            character_ids: ('\0'..COMMON_CHARACTERS_END).map(|it| id(&it.to_string())).collect(),
            byte_ids: std::array::from_fn(byte_id),
            unknown_id: match &file.unk_token {
                Some(spelling) => Some(id(spelling)?),
                None => None,
            },
            fuses_unknown: file.fuse_unk == Some(true),
            ignores_merges,
            word_ends,
            tokens,
        })
    }

    pub fn vocabulary(&self) -> impl Iterator<Item = (&str, u32)> {
        self.tokens.iter().map(|(spelling, token)| (&**spelling, token.id))
    }

    pub fn encode(
        &self,
        word: &str,
        symbols: &mut Symbols,
        ids: &mut Vec<u32>,
    ) -> Result<(), EndlessWord> {
        if word.len() > MAX_WORD_BYTES {
            return Err(EndlessWord);
        }
        let whole = self.tokens.get(word);
        if let Some(token) = whole.filter(|it| self.ignores_merges || it.is_word.load(Relaxed)) {
            ids.push(token.id);
            return Ok(());
        }
        let start = ids.len();
        self.spell_out(word, symbols);
        symbols.merge_into(&self.merges, ids);
        if let Some(token) = whole.filter(|token| ids[start..] == [token.id]) {
            token.is_word.store(true, Relaxed);
        }
        Ok(())
    }

    fn spell_out(&self, word: &str, symbols: &mut Symbols) {
        // As in the library, an unknown character waits for the next known one.
        let mut unknown = None;
        for (at, code) in word.char_indices() {
            let character = &word[at..at + code.len_utf8()];
            let common = self.character_ids.get(code as usize).copied();
            let byte_ids = || character.bytes().map(|byte| self.byte_ids[usize::from(byte)]);
            if let Some(id) = common.unwrap_or_else(|| Some(self.tokens.get(character)?.id)) {
                unknown.take().into_iter().chain([id]).for_each(|id| symbols.push(id));
            } else if byte_ids().all(|id| id.is_some()) {
                byte_ids().flatten().for_each(|id| symbols.push(id));
            } else if let Some(earlier) = std::mem::replace(&mut unknown, self.unknown_id)
                && !self.fuses_unknown
            {
                symbols.push(earlier);
            }
        }
        unknown.into_iter().for_each(|id| symbols.push(id));
    }
}

/// So that the library can read the rest of the file around it. It asks only while loading.
impl tokenizers::Model for Bpe {
    type Trainer = BpeTrainer;

    fn tokenize(&self, spelling: &str) -> tokenizers::Result<Vec<tokenizers::Token>> {
        let mut ids = Vec::new();
        self.encode(spelling, &mut Symbols::default(), &mut ids)?;
        Ok(ids.into_iter().map(|id| tokenizers::Token::new(id, String::new(), (0, 0))).collect())
    }

    fn token_to_id(&self, spelling: &str) -> Option<u32> {
        self.tokens.get(spelling).map(|token| token.id)
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.tokens.iter().find(|(_, token)| token.id == id).map(|(text, _)| text.to_string())
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        self.vocabulary().map(|(spelling, id)| (spelling.to_owned(), id)).collect()
    }

    fn get_vocab_size(&self) -> usize {
        self.tokens.len()
    }

    fn save(&self, _: &Path, _: Option<&str>) -> tokenizers::Result<Vec<PathBuf>> {
        Err("this model is only read".into())
    }

    fn get_trainer(&self) -> BpeTrainer {
        BpeTrainer::default()
    }
}
