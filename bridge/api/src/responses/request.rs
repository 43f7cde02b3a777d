//! The fields of a Responses request, rewritten as a chat job's.

use inferry_schemas::{Job, JobError, JsonSchema, Logprobs, ResponseFormat};
use serde_json::{Value, json};

use super::tools::ToolReader;
use super::{Form, input};
use crate::fields::{object, optional_string, take};
use crate::images::Link;
use crate::{invalid, refuse_set, sse, unsupported};

/// They have no effect on the answer. Codex sends the first.
const ACCEPTED: [&str; 4] =
    ["client_metadata", "access_programs", "max_tool_calls", "storage_routing"];
const SEND_HISTORY: &str = "no responses are stored: send the whole conversation as `input`, \
                            with each earlier response's `output` items";
/// They need state on the server.
const REFUSED: [(&str, &str); 3] = [
    ("previous_response_id", SEND_HISTORY),
    ("conversation", SEND_HISTORY),
    ("background", "no responses are stored: wait for this one, or use `stream`"),
];
const ECHOED: [&str; 7] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "prompt_cache_key",
    "safety_identifier",
    "text",
    "user",
];
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Any other field stays, for the worker to use, warn of or refuse.
pub(super) fn rewrite(
    job: &mut Job,
    input: Value,
    created: u64,
    links: &mut Vec<Link>,
) -> Result<Form, JobError> {
    job.other.retain(|name, value| !value.is_null() && !ACCEPTED.contains(&name.as_str()));
    refuse_what_no_response_holds(job)?;
    let (mut echo, mut warnings) = (echo(job, created), Vec::new());

    let mut tools = ToolReader::default();
    tools.add(job.tools.take().unwrap_or_default().into(), "tools")?;
    let instructions = take(&mut job.other, "instructions");
    job.messages = Some(input::messages(instructions, input, &mut tools, links, &mut warnings)?);
    echo["tools"] = std::mem::take(&mut tools.kept).into();
    let tools = tools.finish(job, &mut warnings)?;

    token_limit(job)?;
    text(job)?;
    reasoning(job, &mut warnings)?;
    echo["reasoning"] = json!({"effort": job.reasoning_effort, "summary": null});
    unused(job, &mut warnings)?;
    logprobs(job)?;
    Ok(Form { echo: sse::to_json(&echo), tools, warnings, continuations: 0 })
}

fn refuse_what_no_response_holds(job: &mut Job) -> Result<(), JobError> {
    for (name, advice) in REFUSED {
        if job.other.shift_remove(name).is_some_and(|value| value != false) {
            return Err(unsupported(name, advice));
        }
    }
    if job.messages.is_some() {
        return Err(unsupported("input", "holds the chat: `messages` is for /v1/chat/completions"));
    }
    let fields = [
        ("n", job.n.is_some_and(|n| n != 1)),
        ("prompt_logprobs", job.prompt_logprobs.is_some()),
        ("return_token_ids", job.return_token_ids == Some(true)),
        ("return_hidden_states", job.return_hidden_states == Some(true)),
    ];
    refuse_set(&fields, "is a field of /v1/chat/completions, not of this route")
}

fn echo(job: &Job, created: u64) -> Value {
    let mut echo = json!({
        "created_at": created,
        "background": false,
        "store": false,
        "previous_response_id": null,
        "truncation": "disabled",
        "parallel_tool_calls": job.parallel_tool_calls != Some(false),
        "tool_choice": job.tool_choice.clone().unwrap_or_else(|| "auto".into()),
        "temperature": job.temperature,
        "top_p": job.top_p,
        "top_logprobs": job.top_logprobs.unwrap_or(0),
    });
    for name in ECHOED {
        echo[name] = job.other.get(name).cloned().unwrap_or_default();
    }
    if echo["text"].is_null() {
        echo["text"] = json!({"format": {"type": "text"}});
    }
    echo
}

fn token_limit(job: &mut Job) -> Result<(), JobError> {
    let Some(limit) = job.other.shift_remove("max_output_tokens") else { return Ok(()) };
    let wrong = || invalid("max_output_tokens", "expected a whole number of at least 1");
    job.max_tokens = Some(limit.as_i64().filter(|limit| *limit > 0).ok_or_else(wrong)?);
    Ok(())
}

fn text(job: &mut Job) -> Result<(), JobError> {
    let mut text = object(take(&mut job.other, "text"), "text")?;
    if let Some(verbosity) = optional_string(&mut text, "verbosity", "text")? {
        job.other.insert("verbosity".to_owned(), verbosity.into());
    }
    let mut format = object(take(&mut text, "format"), "text.format")?;
    let kind = optional_string(&mut format, "type", "text.format")?;
    job.response_format = Some(match (kind.as_deref(), take(&mut format, "schema")) {
        (None | Some("text"), Value::Null) if kind.is_some() || format.is_empty() => return Ok(()),
        (Some("json_object"), Value::Null) => ResponseFormat::json_object(),
        (Some("json_schema"), Value::Object(schema)) => {
            ResponseFormat::json_schema(JsonSchema::Object(schema))
        }
        _ => {
            let problem = "expected the type text, json_object, or json_schema with a `schema`";
            return Err(invalid("text.format", problem));
        }
    });
    Ok(())
}

fn reasoning(job: &mut Job, warnings: &mut Vec<String>) -> Result<(), JobError> {
    let mut reasoning = object(take(&mut job.other, "reasoning"), "reasoning")?;
    if let Some(effort) = optional_string(&mut reasoning, "effort", "reasoning")? {
        if !EFFORTS.contains(&effort.as_str()) {
            return Err(invalid("reasoning.effort", format!("expected one of {EFFORTS:?}")));
        }
        job.reasoning_effort = Some(effort);
    }
    if reasoning.values().any(|value| !value.is_null() && value != "auto") {
        let warning = "`reasoning`: only `effort` has an effect. Reasoning is sent in full, as \
                       `content`, with no summary";
        warnings.push(warning.to_owned());
    }
    Ok(())
}

fn unused(job: &mut Job, warnings: &mut Vec<String>) -> Result<(), JobError> {
    if take(&mut job.other, "store") == true {
        warnings.push("`store`: no responses are stored".to_owned());
    }
    match job.other.shift_remove("truncation") {
        Some(mode) if mode == "auto" => {
            warnings.push("`truncation`: an input that is too long is refused".to_owned());
        }
        Some(mode) if mode != "disabled" => {
            return Err(invalid("truncation", "expected auto or disabled"));
        }
        _ => {}
    }
    Ok(())
}

/// The rest of `include` is about items that are never made.
fn logprobs(job: &mut Job) -> Result<(), JobError> {
    let include: Option<Vec<String>> = serde_json::from_value(take(&mut job.other, "include"))
        .map_err(|_| invalid("include", "expected a list of strings"))?;
    if include.iter().flatten().any(|name| name == "message.output_text.logprobs")
        || job.top_logprobs.is_some_and(|count| count != 0)
    {
        job.logprobs = Some(Logprobs::Enabled(true));
    }
    Ok(())
}
