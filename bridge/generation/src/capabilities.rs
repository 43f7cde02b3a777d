use std::ops::RangeInclusive;

/// What an engine says about the model that it serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EngineInfo {
    pub model: Option<String>,
    /// A hub id, or a path on the engine's machine.
    pub tokenizer: Option<String>,
    /// The most tokens that a prompt and its answer may have together.
    pub context_length: u32,
    /// The model's, which is often padded past the tokenizer's. Unset unless it is the true one.
    pub vocab_size: Option<u32>,
    pub eos_token_ids: Vec<u32>,
    pub weight_version: Option<String>,
    pub capabilities: Capabilities,
}

/// What an engine can take. A job that asks for more is refused before the engine sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// The engine's name in error messages.
    pub engine: String,
    pub constraints: bool,
    pub min_tokens: bool,
    pub hidden_states: bool,
    /// Whether a seed has any effect.
    pub seeded: bool,
    pub seeds: RangeInclusive<i64>,
    /// The seed that this engine reads as no seed at all.
    pub unset_seed: Option<i64>,
    pub max_repetition_penalty: u8,
    pub max_top_logprobs: u32,
    pub max_logit_bias: usize,
    /// How many ending tokens the engine can hold back for `min_tokens`.
    pub max_masked_tokens: usize,
}

impl Capabilities {
    /// An engine that takes every valid job. The limits are the tightest that an engine has, so
    /// that the same job is valid on all of them.
    pub fn full(engine: &str) -> Self {
        Self {
            engine: engine.to_owned(),
            constraints: true,
            min_tokens: true,
            hidden_states: true,
            seeded: true,
            seeds: i64::MIN..=i64::MAX,
            unset_seed: None,
            max_repetition_penalty: 100,
            max_top_logprobs: 20,
            // Past these two, vLLM's GPU runner raises an exception inside the engine's own loop.
            max_logit_bias: 1024,
            max_masked_tokens: 128,
        }
    }
}
