//! Text to ids. The `tokenizers` crate reads the file and defines what is right. For the usual
//! kinds of BPE, [`Fast`] gives the same ids without tracking each character's origin.

mod added;
mod bpe;
mod fast;
mod frequent;
mod length;
mod merges;
mod pairs;
mod recent;
mod words;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde_json::Value;
use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, OffsetType, PostProcessorWrapper,
    PreTokenizer, PreTokenizerWrapper, TokenizerImpl,
};

use super::LoadError;
use crate::template::breaker;
use fast::Fast;

type Pipeline<M> =
    TokenizerImpl<M, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

pub(crate) struct Tokenizer {
    encoder: Encoder,
    /// What its post-processor puts before a text, and after it.
    pub(super) enclosure: [Vec<u32>; 2],
    /// Made when first asked for, which on most workers is never.
    spellings: OnceLock<BTreeMap<u32, String>>,
}

enum Encoder {
    Fast(Box<Fast>),
    Library(Box<Pipeline<ModelWrapper>>),
}

/// What decoding needs of `tokenizer.json`.
pub(super) struct Listing<'a> {
    /// Every token, in the order of the ids.
    pub entries: Vec<Entry<'a>>,
    pub decoder: Value,
}

/// A token as `tokenizer.json` spells it.
pub(super) struct Entry<'a> {
    pub id: u32,
    pub spelling: Cow<'a, str>,
    pub added: bool,
    pub special: bool,
}

impl Tokenizer {
    pub(super) fn from_json(json: &[u8]) -> Result<Self, LoadError> {
        Self::parse(json).map_err(|error| LoadError::new("tokenizer.json", error))
    }

    fn parse(json: &[u8]) -> tokenizers::Result<Self> {
        let fast = serde_json::from_slice(json).ok().and_then(Fast::new);
        let (enclosure, encoder) = match fast {
            Some(mut fast) => (enclosure(&mut fast.pipeline)?, Encoder::Fast(Box::new(fast))),
            None => {
                let mut pipeline = serde_json::from_slice(json)?;
                (enclosure(&mut pipeline)?, Encoder::Library(Box::new(pipeline)))
            }
        };
        Ok(Self { encoder, enclosure, spellings: OnceLock::new() })
    }

    pub(super) fn listing(&self) -> Listing<'_> {
        match &self.encoder {
            Encoder::Fast(fast) => list(&fast.pipeline, fast.pipeline.get_model().vocabulary()),
            Encoder::Library(pipeline) => list(pipeline, pipeline.get_model().get_vocab()),
        }
    }

    pub fn is_fast(&self) -> bool {
        matches!(self.encoder, Encoder::Fast(_))
    }

    /// The ids of `text` alone, with no token added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, String> {
        match &self.encoder {
            Encoder::Fast(fast) => fast.encode(text).map_err(|error| error.to_string()),
            Encoder::Library(pipeline) => encode(pipeline, text).map_err(|it| it.to_string()),
        }
    }

    /// Puts the tokenizer's BOS first, unless it is there or the tokenizer uses none.
    pub fn ensure_bos(&self, ids: &mut Vec<u32>) {
        let [bos, _] = &self.enclosure;
        if !ids.starts_with(bos) {
            ids.splice(..0, bos.iter().copied());
        }
    }

    /// Adds such tokens as `[CLS]` and `[SEP]`, whatever the text holds, as transformers does.
    pub(super) fn enclose(&self, ids: &mut Vec<u32>) {
        let [before, after] = &self.enclosure;
        *ids = [before.as_slice(), ids, after].concat();
    }

    pub fn spelling(&self, id: u32) -> &str {
        let spellings = self.spellings.get_or_init(|| {
            let vocabulary = match &self.encoder {
                Encoder::Fast(fast) => fast.pipeline.get_vocab(true),
                Encoder::Library(pipeline) => pipeline.get_vocab(true),
            };
            vocabulary.into_iter().map(|(spelling, id)| (id, spelling)).collect()
        });
        spellings.get(&id).map_or("", String::as_str)
    }

    pub(super) fn id(&self, spelling: &str) -> Option<u32> {
        match &self.encoder {
            Encoder::Fast(fast) => fast.pipeline.token_to_id(spelling),
            Encoder::Library(pipeline) => pipeline.token_to_id(spelling),
        }
    }
}

/// The library's own steps, with the breakers taken out once it has found the added tokens.
fn encode(pipeline: &Pipeline<ModelWrapper>, text: &str) -> tokenizers::Result<Vec<u32>> {
    let added = pipeline.get_added_vocabulary();
    let mut words = added.extract_and_normalize(pipeline.get_normalizer(), text);
    let is_broken = text.contains(breaker());
    if is_broken {
        words.normalize(|passage| passage.replace(breaker(), ""))?;
    }
    pipeline.get_pre_tokenizer().map_or(Ok(()), |step| step.pre_tokenize(&mut words))?;
    let model = pipeline.get_model();
    words.tokenize(|word| {
        let (word, mut tokens) = (word.get(), Vec::new());
        for token in model.tokenize(word)? {
            // A vocabulary may have a special token as a piece of its own, too.
            let is_spelt = word.get(token.offsets.0..token.offsets.1) == Some(&token.value);
            if is_broken && is_spelt && added.is_special_token(&token.value) {
                for character in token.value.chars() {
                    tokens.extend(model.tokenize(character.encode_utf8(&mut [0; 4]))?);
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    })?;
    Ok(words.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
}

/// The ids that the tokenizer puts before and after a text.
fn enclosure<M: Model>(pipeline: &mut Pipeline<M>) -> tokenizers::Result<[Vec<u32>; 2]> {
    // Settings left over from training would cut or pad every prompt.
    pipeline.with_truncation(None)?.with_padding(None);
    // The post-processor decides whether there is a BOS. As in transformers, `add_bos_token`
    // in tokenizer_config.json does not.
    let probe = pipeline.encode("a", true)?;
    let mut marked = probe.get_ids().iter().zip(probe.get_special_tokens_mask());
    let if_added = |(&id, &is_added): (&u32, &u32)| (is_added == 1).then_some(id);
    Ok([marked.by_ref().map_while(if_added).collect(), marked.filter_map(if_added).collect()])
}

fn list<'a, M: Model, S: Into<Cow<'a, str>>>(
    pipeline: &Pipeline<M>,
    vocabulary: impl IntoIterator<Item = (S, u32)>,
) -> Listing<'a> {
    let added = pipeline.get_added_tokens_decoder().into_iter().map(|(id, token)| {
        let special = token.special;
        let spelling = pipeline.id_to_token(id).filter(|_| !special).unwrap_or(token.content);
        Entry { id, spelling: spelling.into(), added: true, special }
    });
    let plain = |(spelling, id): (S, _)| Entry {
        id,
        spelling: spelling.into(),
        added: false,
        special: false,
    };
    let mut entries = Vec::from_iter(added.chain(vocabulary.into_iter().map(plain)));
    entries.sort_unstable_by_key(|entry| (entry.id, !entry.added));
    entries.dedup_by_key(|entry| entry.id);
    let decoder = serde_json::to_value(pipeline.get_decoder()).unwrap_or_default();
    Listing { entries, decoder }
}
