//! An answer as one `message`, and the parts of it that a stream shares.

use inferry_schemas::{Answer, FinishReason, JobError, MatchedStop, ToolCallPiece, Usage};
use serde_json::{Map, Value, json};

use crate::{cut_short, only_choice};

pub(super) fn message(answer: &Answer, own_warnings: &[String]) -> Result<Value, JobError> {
    let choice = only_choice(answer)?;
    let mut warnings = [&answer.warnings, own_warnings].concat();

    let mut content = Vec::new();
    if !choice.reasoning.is_empty() {
        let signature = id(&answer.id);
        content.push(
            json!({"type": "thinking", "thinking": choice.reasoning, "signature": signature}),
        );
    }
    if !choice.text.is_empty() {
        content.push(json!({"type": "text", "text": choice.text}));
    }
    for call in &choice.tool_calls {
        let input = serde_json::from_str(&call.function.arguments).unwrap_or_else(|_| {
            let position = call.index;
            warnings
                .push(format!("call {position} has no whole JSON object, so its input is {{}}"));
            Map::new()
        });
        content.push(tool_use(call, input));
    }

    let mut message = empty(&answer.id, &answer.model, answer.usage, warnings);
    message["content"] = content.into();
    let (reason, sequence) = stop(choice.finish_reason, choice.matched_stop.as_ref())?;
    (message["stop_reason"], message["stop_sequence"]) = (reason.into(), sequence.into());
    Ok(message)
}

/// A message that has no content and has not stopped.
pub(super) fn empty(job_id: &str, model: &str, counts: Usage, warnings: Vec<String>) -> Value {
    let mut message = json!({
        "id": id(job_id),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": null,
        "stop_sequence": null,
        "usage": usage(counts),
    });
    if !warnings.is_empty() {
        message["warnings"] = warnings.into();
    }
    message
}

/// It is also the signature of thinking: nothing checks one, but clients drop a block that has none.
pub(super) fn id(job_id: &str) -> String {
    match job_id.strip_prefix("chatcmpl-") {
        Some(unique) => format!("msg_{unique}"),
        None => job_id.to_owned(),
    }
}

pub(super) fn tool_use(call: &ToolCallPiece, input: Map<String, Value>) -> Value {
    json!({"type": "tool_use", "id": call.id, "name": call.function.name, "input": input})
}

/// `stop_reason` and `stop_sequence`. There is none for an answer that someone else cut short.
pub(super) fn stop(
    finish: Option<FinishReason>,
    matched: Option<&MatchedStop>,
) -> Result<(&'static str, Option<&str>), JobError> {
    match (finish, matched) {
        (Some(FinishReason::Stop), Some(MatchedStop::Text(text))) => {
            Ok(("stop_sequence", Some(text)))
        }
        (Some(FinishReason::Stop), _) => Ok(("end_turn", None)),
        (Some(FinishReason::Length), _) => Ok(("max_tokens", None)),
        (Some(FinishReason::ToolCalls), _) => Ok(("tool_use", None)),
        _ => Err(cut_short()),
    }
}

/// Anthropic's `input_tokens` leave out those that were read from the cache.
pub(super) fn usage(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens.saturating_sub(usage.cached_tokens),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    })
}
