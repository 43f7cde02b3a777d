//! The objects that whole answers and chunks share. They borrow, since one is built for each token.

use std::borrow::Cow;
use std::num::NonZeroUsize;

use inferry_schemas::{FinishReason, FunctionPiece, MatchedStop, ToolCallPiece, Usage};
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::Form;
use super::custom::CustomCall;
use super::logprobs::Logprobs;
use super::prompt_logprobs::PromptLogprobs;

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
    pub prompt_logprobs: Option<PromptLogprobs<'a>>,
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
    pub finish_reason: Option<Finish>,
    /// vLLM's name for `matched_stop`, which is SGLang's.
    pub stop_reason: Option<&'a MatchedStop>,
    pub matched_stop: Option<&'a MatchedStop>,
    pub prompt_token_ids: Option<&'a [u32]>,
    pub prompt_logprobs: Option<PromptLogprobs<'a>>,
    pub token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub hidden_states: &'a [Vec<f32>],
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Finish {
    FunctionCall,
    #[serde(untagged)]
    Same(FinishReason),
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
    /// vLLM's name for the same.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub reasoning: &'a str,
    pub function_call: Option<&'a FunctionPiece>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall<'a>>,
}

#[skip_serializing_none]
#[derive(Serialize)]
pub(super) struct ToolCall<'a> {
    index: Option<u32>,
    id: Option<&'a str>,
    r#type: Option<&'static str>,
    function: Option<&'a FunctionPiece>,
    custom: Option<CustomCall<'a>>,
}

impl<'a> Message<'a> {
    /// A delta's reasoning and calls.
    pub fn piece(form: &Form, reasoning: &'a str, calls: &'a [ToolCallPiece]) -> Self {
        let mut message = Self { reasoning_content: reasoning, reasoning, ..Self::default() };
        if form.function_call {
            message.function_call = calls.first().map(|call| &call.function);
        } else {
            message.tool_calls = calls.iter().map(|call| ToolCall::new(form, call)).collect();
        }
        message
    }

    pub fn whole(form: &Form, reasoning: &'a str, calls: &'a [ToolCallPiece]) -> Self {
        let mut message = Self::piece(form, reasoning, calls);
        message.tool_calls.iter_mut().for_each(|call| call.index = None);
        Self { role: Some("assistant"), refusal: Some(()), ..message }
    }
}

impl<'a> ToolCall<'a> {
    fn new(form: &Form, piece: &'a ToolCallPiece) -> Self {
        let (id, custom) = (piece.id.as_deref(), form.custom_tools.call(piece));
        Self {
            index: Some(piece.index),
            id,
            r#type: id.and(Some(if custom.is_some() { "custom" } else { "function" })),
            function: custom.is_none().then_some(&piece.function),
            custom,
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
    pub(super) fn finish(&self, reason: Option<FinishReason>) -> Option<Finish> {
        reason.map(|reason| match reason {
            FinishReason::ToolCalls if self.function_call => Finish::FunctionCall,
            reason => Finish::Same(reason),
        })
    }

    /// The worker's warnings, then the mapping's own.
    pub(super) fn all_warnings<'a>(&'a self, workers: &'a [String]) -> Vec<&'a String> {
        workers.iter().chain(&self.warnings).collect()
    }
}
