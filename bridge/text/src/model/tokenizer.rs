use serde_json::Value;

use super::LoadError;

/// Text to ids. The only user of the `tokenizers` crate.
pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    bos_ids: Vec<u32>,
}

/// A token as `tokenizer.json` spells it.
pub(super) struct Entry {
    pub id: u32,
    pub spelling: String,
    pub added: bool,
    pub special: bool,
}

impl Tokenizer {
    pub(super) fn from_json(json: &[u8]) -> Result<Self, LoadError> {
        Self::parse(json).map_err(|error| LoadError::new("tokenizer.json", error))
    }

    fn parse(json: &[u8]) -> tokenizers::Result<Self> {
        let mut inner = tokenizers::Tokenizer::from_bytes(json)?;
        // Settings left over from training would cut or pad every prompt.
        inner.with_truncation(None)?.with_padding(None);
        // The post-processor decides whether there is a BOS. As in transformers, `add_bos_token`
        // in tokenizer_config.json does not.
        let probe = inner.encode("a", true)?;
        let bos_count = probe.get_special_tokens_mask().iter().take_while(|&&added| added == 1);
        let bos_ids = probe.get_ids().iter().take(bos_count.count()).copied().collect();
        Ok(Self { inner, bos_ids })
    }

    /// The ids of `text` alone, with no token added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, String> {
        let encoding = self.inner.encode_fast(text, false).map_err(|error| error.to_string())?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Puts the tokenizer's BOS first, unless it is there or the tokenizer uses none.
    pub fn ensure_bos(&self, ids: &mut Vec<u32>) {
        if !ids.starts_with(&self.bos_ids) {
            ids.splice(..0, self.bos_ids.iter().copied());
        }
    }

    pub(super) fn id(&self, spelling: &str) -> Option<u32> {
        self.inner.token_to_id(spelling)
    }

    /// Every token, in the order of the ids.
    pub(super) fn entries(&self) -> Vec<Entry> {
        let added = self.inner.get_added_tokens_decoder();
        let mut ids: Vec<u32> = self.inner.get_vocab(false).into_values().collect();
        ids.extend(added.keys());
        ids.sort_unstable();
        ids.dedup();
        ids.into_iter()
            .filter_map(|id| {
                let token = added.get(&id);
                let special = token.filter(|token| token.special);
                let spelling = match special {
                    Some(token) => token.content.clone(),
                    None => self.inner.id_to_token(id)?,
                };
                Some(Entry { id, spelling, added: token.is_some(), special: special.is_some() })
            })
            .collect()
    }

    /// The `decoder` of `tokenizer.json`.
    pub(super) fn decoder(&self) -> Value {
        serde_json::to_value(self.inner.get_decoder()).unwrap_or_default()
    }
}
