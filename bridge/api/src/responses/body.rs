//! The `response` object, which is a whole answer and also opens and ends a stream.

use inferry_schemas::{ErrorKind, FinishReason, JobError, Usage};
use serde::Serialize;
use serde_json::{Value, json};

use super::Form;
use super::item::{Item, Status};
use crate::{cut_short, sse};

pub(super) struct Body<'a> {
    pub job_id: &'a str,
    pub model: &'a str,
    pub warnings: &'a [String],
    pub status: Status,
    pub output: &'a [Item],
    pub usage: Option<Usage>,
    pub error: Option<&'a JobError>,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "response")]
struct Fields<'a> {
    id: String,
    model: &'a str,
    status: Status,
    error: Option<Value>,
    incomplete_details: Option<Value>,
    output: &'a [Item],
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<&'a String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    continuations: Option<std::num::NonZeroUsize>,
}

impl Body<'_> {
    pub fn write(self, form: &Form, out: &mut Vec<u8>) {
        let Self { job_id, model, warnings, status, output, usage, error } = self;
        let own_id = job_id.strip_prefix("chatcmpl-").map(|unique| format!("resp_{unique}"));
        let fields = Fields {
            id: own_id.unwrap_or_else(|| job_id.to_owned()),
            model,
            status,
            error: error.map(failure),
            incomplete_details: (status == Status::Incomplete)
                .then(|| json!({"reason": "max_output_tokens"})),
            output,
            usage: usage.map(token_counts),
            warnings: warnings.iter().chain(&form.warnings).collect(),
            continuations: form.continuations.try_into().ok(),
        };
        sse::json(out, &fields);
        sse::merge(out, |out| out.extend_from_slice(&form.echo));
    }
}

/// Of a response that has ended, and of its last item.
pub(super) fn status(finish: Option<FinishReason>) -> Result<Status, JobError> {
    match finish {
        Some(FinishReason::Stop | FinishReason::ToolCalls) => Ok(Status::Completed),
        Some(FinishReason::Length) => Ok(Status::Incomplete),
        _ => Err(cut_short()),
    }
}

/// The SDK's type allows only a few codes. Codex also knows the first one, and then compacts.
fn failure(error: &JobError) -> Value {
    let code = match error.code {
        _ if error.is(ErrorKind::ContextExceeded) => "context_length_exceeded",
        429 => "rate_limit_exceeded",
        400 | 413 => "invalid_prompt",
        _ => "server_error",
    };
    json!({"code": code, "message": super::error(error)["error"]["message"]})
}

fn token_counts(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens.saturating_add(usage.completion_tokens),
    })
}
