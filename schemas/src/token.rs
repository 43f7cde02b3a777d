use serde::{Deserialize, Serialize};

/// One token of an answer or a prompt, with its log probability.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Logprob {
    /// The token's id.
    pub id: u32,
    /// The lossy UTF-8 of `bytes`, or `token_id:N` with `return_tokens_as_token_ids`.
    #[serde(default)]
    pub token: String,
    /// The token's own bytes, even if they are half a character.
    #[serde(default)]
    pub bytes: Vec<u8>,
    /// Null for a prompt's first token. A value that is not finite is -9999.0.
    pub logprob: Option<f32>,
    /// The likeliest tokens at this position, best first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub top_logprobs: Vec<TopLogprob>,
}

/// A token that the model could have chosen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct TopLogprob {
    /// The token's id.
    pub id: u32,
    /// The lossy UTF-8 of `bytes`, or `token_id:N` with `return_tokens_as_token_ids`.
    #[serde(default)]
    pub token: String,
    /// The token's own bytes.
    #[serde(default)]
    pub bytes: Vec<u8>,
    /// A value that is not finite is -9999.0.
    pub logprob: f32,
}
