//! The objects that whole answers and chunks share. They borrow, since one is built for each token.

use std::borrow::Cow;
use std::num::NonZeroUsize;

use inferry_schemas::{FinishReason, MatchedStop, ToolCallPiece, Usage};
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::Form;
use super::logprobs::Logprobs;

/// The fields that are the same in every chunk of a stream.
#[derive(Serialize)]
pub(super) struct Head<'a> {
    pub id: &'a str,
    pub object: &'static str,
    pub created: u64,
    pub model: &'a str,
    pub system_fingerprint: &'a str,
}

#[skip_serializing_none]
#[derive(Serialize)]
pub(super) struct Body<'a> {
    #[serde(flatten)]
    pub head: Head<'a>,
    pub choices: Vec<Choice<'a>>,
    /// `Some(None)` is written as null.
    pub usage: Option<Option<TokenCounts>>,
    pub prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<&'a String>,
    pub continuations: Option<NonZeroUsize>,
}

#[skip_serializing_none]
#[derive(Default, Serialize)]
pub(super) struct Choice<'a> {
    pub index: u32,
    pub text: Option<Cow<'a, str>>,
    pub message: Option<Message<'a>>,
    pub delta: Option<Message<'a>>,
    #[serialize_always]
    pub logprobs: Option<Logprobs<'a>>,
    #[serialize_always]
    pub finish_reason: Option<FinishReason>,
    /// vLLM's name for `matched_stop`, which is SGLang's.
    pub stop_reason: Option<&'a MatchedStop>,
    pub matched_stop: Option<&'a MatchedStop>,
    pub prompt_token_ids: Option<&'a [u32]>,
    pub token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub hidden_states: &'a [Vec<f32>],
}

#[skip_serializing_none]
#[derive(Default, Serialize)]
pub(super) struct Message<'a> {
    pub role: Option<&'static str>,
    /// `Some(None)` is written as null.
    pub content: Option<Option<&'a str>>,
    pub refusal: Option<()>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall<'a>>,
}

#[skip_serializing_none]
#[derive(Serialize)]
pub(super) struct ToolCall<'a> {
    index: Option<u32>,
    id: Option<&'a str>,
    r#type: Option<&'static str>,
    function: &'a inferry_schemas::FunctionPiece,
}

impl<'a> ToolCall<'a> {
    pub fn whole(call: &'a ToolCallPiece) -> Self {
        Self { index: None, ..Self::piece(call) }
    }

    pub fn piece(piece: &'a ToolCallPiece) -> Self {
        let id = piece.id.as_deref();
        Self {
            index: Some(piece.index),
            id,
            r#type: id.and(Some("function")),
            function: &piece.function,
        }
    }
}

#[derive(Serialize)]
pub(super) struct TokenCounts {
    prompt_tokens: u64,
    completion_tokens: u64,
    total_tokens: u64,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: u64,
}

#[derive(Serialize)]
struct CompletionDetails {
    reasoning_tokens: u64,
}

impl From<Usage> for TokenCounts {
    fn from(usage: Usage) -> Self {
        let Usage { prompt_tokens, completion_tokens, cached_tokens, reasoning_tokens, .. } = usage;
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens.saturating_add(completion_tokens),
            prompt_tokens_details: PromptDetails { cached_tokens },
            completion_tokens_details: CompletionDetails { reasoning_tokens },
        }
    }
}

impl Form {
    /// The worker's warnings, then the mapping's own.
    pub(super) fn all_warnings<'a>(&'a self, workers: &'a [String]) -> Vec<&'a String> {
        workers.iter().chain(&self.warnings).collect()
    }
}
