use std::ops::RangeInclusive;

use crate::Pooling;

/// What an engine says about the model that it serves.
#[derive(Clone, Debug, PartialEq)]
pub struct EngineInfo {
    pub model: Option<String>,
    /// A hub id, or a path on the engine's machine.
    pub tokenizer: Option<String>,
    /// The most tokens that a prompt and its answer may have together.
    pub context_length: u32,
    /// The model's, which is often padded past the tokenizer's. Unset unless it is the true one.
    pub vocab_size: Option<u32>,
    pub eos_token_ids: Vec<u32>,
    pub weights: Weights,
    pub capabilities: Capabilities,
}

/// What an engine says that it has loaded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Weights {
    /// A hub id, or a path on the engine's machine.
    pub checkpoint: Option<String>,
    pub version: Option<String>,
    /// The LoRA adapter that calls select: its name and its path.
    pub adapter: Option<(String, String)>,
}

/// What an engine can take. A job that asks for more is refused before the engine sees it.
#[derive(Clone, Debug, PartialEq)]
pub struct Capabilities {
    /// The engine's name in error messages.
    pub engine: String,
    /// Set for an engine that embeds, and so samples nothing.
    pub pooling: Option<Pooling>,
    pub constraints: bool,
    /// Whether its grammar engine reads XGrammar's structural tags.
    pub structural_tags: bool,
    pub min_tokens: bool,
    pub hidden_states: bool,
    pub allowed_token_ids: bool,
    pub bad_words: bool,
    pub cache_salt: bool,
    pub images: bool,
    /// Logprobs are the model's own, from before temperature and `logit_bias`.
    pub raw_logprobs: bool,
    /// Whether a seed has any effect.
    pub seeded: bool,
    pub seeds: RangeInclusive<i64>,
    /// The seed that this engine reads as no seed at all.
    pub unset_seed: Option<i64>,
    pub max_repetition_penalty: u8,
    pub max_top_logprobs: u32,
    pub max_logit_bias: usize,
    /// Only ids below this one can have a `logit_bias`.
    pub biasable_ids: u32,
    /// A bias goes as that many values, and fails every running call unless the model has as many.
    pub dense_bias: bool,
    /// How many ending tokens the engine can hold back for `min_tokens`.
    pub max_masked_tokens: usize,
}

impl EngineInfo {
    /// What holds for a job that either engine may get.
    pub fn and(mut self, other: &Self) -> Self {
        self.model = self.model.or(other.model.clone());
        self.tokenizer = self.tokenizer.or(other.tokenizer.clone());
        self.weights.checkpoint = self.weights.checkpoint.or(other.weights.checkpoint.clone());
        self.context_length = self.context_length.min(other.context_length);
        self.vocab_size = self.vocab_size.into_iter().chain(other.vocab_size).min();
        self.eos_token_ids.extend(&other.eos_token_ids);
        self.capabilities = self.capabilities.and(&other.capabilities);
        self
    }
}

impl Capabilities {
    /// An engine that takes every valid job. The limits are the tightest that an engine has, so
    /// that the same job is valid on all of them.
    pub fn full(engine: &str) -> Self {
        Self {
            engine: engine.to_owned(),
            pooling: None,
            constraints: true,
            structural_tags: true,
            min_tokens: true,
            hidden_states: true,
            allowed_token_ids: true,
            bad_words: true,
            cache_salt: true,
            images: true,
            raw_logprobs: true,
            seeded: true,
            seeds: i64::MIN..=i64::MAX,
            unset_seed: None,
            max_repetition_penalty: 100,
            max_top_logprobs: 20,
            biasable_ids: u32::MAX,
            dense_bias: false,
            // Past these two, vLLM's GPU runner raises an exception inside the engine's own loop.
            max_logit_bias: 1024,
            max_masked_tokens: 128,
        }
    }

    /// Whether a `logit_bias` is safe for a model with so many logits.
    pub fn takes_bias(&self, logits: Option<u32>) -> bool {
        !self.dense_bias || logits == Some(self.biasable_ids)
    }

    fn and(self, other: &Self) -> Self {
        let is_named = self.engine.split(" or ").any(|name| name == other.engine);
        let (ours, theirs) = (&self.seeds, &other.seeds);
        Self {
            // One that pools another way gets no calls.
            pooling: self.pooling,
            constraints: self.constraints && other.constraints,
            structural_tags: self.structural_tags && other.structural_tags,
            min_tokens: self.min_tokens && other.min_tokens,
            hidden_states: self.hidden_states && other.hidden_states,
            allowed_token_ids: self.allowed_token_ids && other.allowed_token_ids,
            bad_words: self.bad_words && other.bad_words,
            cache_salt: self.cache_salt && other.cache_salt,
            images: self.images && other.images,
            raw_logprobs: self.raw_logprobs && other.raw_logprobs,
            seeded: self.seeded && other.seeded,
            seeds: *ours.start().max(theirs.start())..=*ours.end().min(theirs.end()),
            unset_seed: self.unset_seed.or(other.unset_seed),
            max_repetition_penalty: self.max_repetition_penalty.min(other.max_repetition_penalty),
            max_top_logprobs: self.max_top_logprobs.min(other.max_top_logprobs),
            max_logit_bias: self.max_logit_bias.min(other.max_logit_bias),
            biasable_ids: self.biasable_ids.min(other.biasable_ids),
            dense_bias: self.dense_bias || other.dense_bias,
            max_masked_tokens: self.max_masked_tokens.min(other.max_masked_tokens),
            engine: if is_named {
                self.engine
            } else {
                format!("{} or {}", self.engine, other.engine)
            },
        }
    }
}
