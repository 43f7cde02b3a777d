use std::ops::RangeInclusive;

/// What an engine says about the model that it serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EngineInfo {
    pub model: Option<String>,
    /// A hub id, or a path on the engine's machine.
    pub tokenizer: Option<String>,
    /// The most tokens that a prompt and its answer may have together.
    pub context_length: u32,
    /// The model's, which is often padded past the tokenizer's.
    pub vocab_size: Option<u32>,
    pub eos_token_ids: Vec<u32>,
    pub capabilities: Capabilities,
}

/// What an engine can take. A job that asks for more is refused before the engine sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// The engine's name in error messages.
    pub engine: &'static str,
    pub constraints: bool,
    pub seeds: RangeInclusive<i64>,
    /// The seed that this engine reads as no seed at all.
    pub unset_seed: Option<i64>,
    pub max_top_logprobs: u32,
    pub max_logit_bias: usize,
    /// How many ending tokens the engine can hold back for `min_tokens`.
    pub max_masked_tokens: usize,
}
