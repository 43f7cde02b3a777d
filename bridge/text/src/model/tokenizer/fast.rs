//! The steps of `tokenizers`, in its order, on plain strings.
//!
//! It knows BPE without dropout or affixes; added tokens other than `single_word` ones; the normalizers
//! NFC, `Prepend` and `Replace` of a string; and the pre-tokenizers `ByteLevel`, `Metaspace`, `Digits`
//! and `Split`.

use std::borrow::Cow;
use std::collections::HashSet;

use parking_lot::Mutex;
use serde_json::Value;
use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::Pipeline;
use super::added::{AddedTokens, Part};
use super::bpe::{Bpe, EndlessWord};
use super::frequent::FrequentWords;
use super::merges::Symbols;
use super::recent::Recent;
use super::words::Splitter;
use crate::model::spelling::byte_level_alphabet;
use crate::template::breaker;

pub(super) struct Fast {
    pub pipeline: Pipeline<Bpe>,
    /// Found before the text is normalized.
    raw_tokens: AddedTokens,
    normalizers: Vec<Normalizer>,
    normalized_tokens: AddedTokens,
    /// What stands for a space, if the pre-tokenizer replaces those.
    metaspace: Option<char>,
    /// What a passage gets in front, if it lacks it.
    padding: Option<Padding>,
    splitters: Vec<Splitter>,
    /// The character for each byte, in a byte-level vocabulary.
    alphabet: Option<[char; 256]>,
    recent: Recent,
    /// As many as there have been passages in work at once.
    idle: Mutex<Vec<Caches>>,
}

/// What one thread at a time uses and fills, so that a word takes no lock.
struct Caches {
    splitters: Vec<Splitter>,
    words: FrequentWords,
}

enum Normalizer {
    /// To Unicode's NFC.
    Compose,
    Prepend(String),
    Replace(String, String),
}

struct Padding {
    space: char,
    only_at_start: bool,
}

impl Fast {
    /// `None` if the tokenizer has any step that this does not do exactly as the library does.
    pub fn new(pipeline: Pipeline<Bpe>) -> Option<Self> {
        let normalizer = serde_json::to_value(pipeline.get_normalizer()).ok()?;
        let normalizers = steps(&normalizer, "normalizers").into_iter().map(Normalizer::new);
        let pre_tokenizer = serde_json::to_value(pipeline.get_pre_tokenizer()).ok()?;
        let mut fast = Self {
            raw_tokens: AddedTokens::new(pipeline.get_added_vocabulary(), false)?,
            normalizers: normalizers.collect::<Option<_>>()?,
            normalized_tokens: AddedTokens::new(pipeline.get_added_vocabulary(), true)?,
            metaspace: None,
            padding: None,
            splitters: Vec::new(),
            alphabet: None,
            recent: Recent::default(),
            idle: Mutex::default(),
            pipeline,
        };
        let steps = steps(&pre_tokenizer, "pretokenizers");
        steps.iter().try_for_each(|step| fast.add_pre_tokenizer(step, steps.len() == 1))?;
        let word_ends = &fast.pipeline.get_model().word_ends;
        if fast.alphabet.is_none() && !word_ends.is_empty() {
            fast.splitters.push(Splitter::After(word_ends.clone()));
        }
        Some(fast)
    }

    fn add_pre_tokenizer(&mut self, step: &Value, is_alone: bool) -> Option<()> {
        match step["type"].as_str()? {
            // A later step would split the spelling of the bytes, and not the text.
            _ if self.alphabet.is_some() => return None,
            "ByteLevel" if is_alone || step["add_prefix_space"] == false => {
                let padding = Padding { space: ' ', only_at_start: false };
                self.padding = (step["add_prefix_space"] == true).then_some(padding);
                if step["use_regex"] == true {
                    self.splitters.push(Splitter::gpt2()?);
                }
                self.alphabet = Some(byte_level_alphabet());
            }
            // After a normalizer, which passage counts as the first is a matter of offsets.
            "Metaspace" if is_alone && self.normalizers.is_empty() => {
                let space = step["replacement"].as_str()?.chars().next()?;
                let only_at_start = step["prepend_scheme"] == "first";
                let padding = Padding { space, only_at_start };
                self.padding = (step["prepend_scheme"] != "never").then_some(padding);
                self.metaspace = Some(space);
                self.splitters.extend((step["split"] == true).then_some(Splitter::Before(space)));
            }
            // Gemma splits at spaces when none is left.
            "Split" if step["pattern"]["String"] == " " && step["invert"] == false => {
                let Normalizer::Replace(from, to) = self.normalizers.last()? else { return None };
                return (from == " " && !to.contains(' ')).then_some(());
            }
            _ => self.splitters.push(Splitter::new(step)?),
        }
        Some(())
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>, EndlessWord> {
        let (mut ids, mut is_whole) = (Vec::new(), true);
        self.raw_tokens.split(text, |part| match part {
            Part::Token(id) => ids.push(id),
            Part::Text { at: outer, text } => {
                let normal = self.normalizers.iter().fold(text.into(), |text, it| it.apply(text));
                self.normalized_tokens.split(&normal, |part| match part {
                    Part::Token(id) => ids.push(id),
                    Part::Text { at, text } => {
                        is_whole &= self.encode_passage(text, outer + at == 0, &mut ids).is_ok();
                    }
                });
            }
        });
        is_whole.then_some(ids).ok_or(EndlessWord)
    }

    /// A passage lies between added tokens, so its ids don't depend on what is around it.
    fn encode_passage(
        &self,
        passage: &str,
        is_first: bool,
        ids: &mut Vec<u32>,
    ) -> Result<(), EndlessWord> {
        let is_broken = passage.contains(breaker());
        let mut passage: Cow<_> =
            if is_broken { passage.replace(breaker(), "").into() } else { passage.into() };
        if let Some(space) = self.metaspace {
            passage = passage.replace(' ', space.encode_utf8(&mut [0; 4])).into();
        }
        if let Some(Padding { space, only_at_start }) = self.padding
            && (is_first || !only_at_start)
            && !passage.starts_with(space)
        {
            passage.to_mut().insert(0, space);
        }
        if !is_broken && self.recent.recall(&passage, ids) {
            return Ok(());
        }
        let (start, bpe) = (ids.len(), self.pipeline.get_model());
        let is_whole = self.encode_words(&passage, ids);
        if is_broken {
            // Merges may lead to a special token, too.
            let mut symbols = Symbols::default();
            let added = self.pipeline.get_added_vocabulary().get_added_tokens_decoder();
            let spelt: HashSet<_> = (HashSet::<&u32>::from_iter(&ids[start..]).into_iter())
                .filter(|id| {
                    added.get(id).is_some_and(|it| it.special && passage.contains(&it.content))
                })
                .copied()
                .collect();
            for id in ids.split_off(start) {
                let Some(token) = added.get(&id).filter(|_| spelt.contains(&id)) else {
                    ids.push(id);
                    continue;
                };
                for character in token.content.chars() {
                    bpe.encode(character.encode_utf8(&mut [0; 4]), &mut symbols, ids)?;
                }
            }
        } else if is_whole {
            self.recent.keep(&passage, &ids[start..]);
        }
        is_whole.then_some(()).ok_or(EndlessWord)
    }

    /// False if a word is endless.
    fn encode_words(&self, passage: &str, ids: &mut Vec<u32>) -> bool {
        let caches = self.idle.lock().pop();
        let mut caches = caches.unwrap_or_else(|| Caches {
            splitters: self.splitters.clone(),
            words: FrequentWords::new(),
        });
        let (mut spelling, mut symbols) = (String::new(), Symbols::default());
        let mut encode = |word: &str, ids: &mut Vec<u32>| {
            let word = match &self.alphabet {
                Some(alphabet) => {
                    spelling.clear();
                    spelling.extend(word.bytes().map(|byte| alphabet[usize::from(byte)]));
                    &spelling
                }
                None => word,
            };
            self.pipeline.get_model().encode(word, &mut symbols, ids)
        };
        let mut is_whole = true;
        Splitter::apply_all(&mut caches.splitters, passage, &mut |word| {
            is_whole &= caches.words.recall_or(word, ids, |ids| encode(word, ids)).is_ok();
        });
        self.idle.lock().push(caches);
        is_whole
    }
}

impl Normalizer {
    fn new(step: &Value) -> Option<Self> {
        let text = |value: &Value| value.as_str().filter(|it| !it.is_empty()).map(str::to_owned);
        Some(match step["type"].as_str()? {
            "NFC" => Self::Compose,
            "Prepend" => Self::Prepend(text(&step["prepend"])?),
            "Replace" => Self::Replace(text(&step["pattern"]["String"])?, text(&step["content"])?),
            _ => return None,
        })
    }

    fn apply<'a>(&self, text: Cow<'a, str>) -> Cow<'a, str> {
        match self {
            Self::Compose if text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes => {
                text
            }
            Self::Compose => text.nfc().map(|(character, _)| character).collect(),
            Self::Prepend(start) => [start, &*text].concat().into(),
            Self::Replace(from, to) => text.replace(from, to).into(),
        }
    }
}

/// A step, or those of a `Sequence`, which lists them under `key`.
fn steps<'a>(step: &'a Value, key: &str) -> Vec<&'a Value> {
    match step[key].as_array() {
        Some(sequence) => sequence.iter().flat_map(|step| steps(step, key)).collect(),
        None => Vec::from_iter((!step.is_null()).then_some(step)),
    }
}
