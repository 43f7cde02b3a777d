//! The fields of a Messages request, rewritten as a chat job's.

use inferry_schemas::{Job, JobError, JsonSchema, Logprobs, Stop};
use serde_json::{Map, Value, json};

use super::{history, tools};
use crate::images::Link;
use crate::{invalid, refuse_set, unsupported};

/// They have no effect on the answer.
const ACCEPTED: [&str; 7] = [
    "anthropic_beta",
    "anthropic_version",
    "betas",
    "cache_control",
    "diagnostics",
    "inference_geo",
    "speed",
];
/// They need tools or state on Anthropic's side.
const REFUSED: [&str; 3] = ["container", "mcp_servers", "thread"];

/// Gives the warnings. Any other field stays, for the worker to use, warn of or refuse.
pub(super) fn rewrite(job: &mut Job, links: &mut Vec<Link>) -> Result<Vec<String>, JobError> {
    job.other.retain(|name, value| !value.is_null() && !ACCEPTED.contains(&name.as_str()));
    for name in REFUSED {
        if job.other.shift_remove(name).is_some_and(|value| value != json!([])) {
            return Err(unsupported(name, "is not supported: leave it out"));
        }
    }
    refuse_what_no_message_holds(job)?;

    let mut warnings = Vec::new();
    *links = history::rewrite(job, &mut warnings)?;
    tools::rewrite(job, &mut warnings)?;
    if let Some(stops) = job.other.shift_remove("stop_sequences") {
        let stops = serde_json::from_value(stops)
            .map_err(|_| invalid("stop_sequences", "expected a list of strings"))?;
        job.stop = Some(Stop::Many(stops));
    }
    thinking(job, &mut warnings)?;
    output_config(job, &mut warnings)?;
    Ok(warnings)
}

fn refuse_what_no_message_holds(job: &Job) -> Result<(), JobError> {
    let fields = [
        ("n", job.n.is_some_and(|n| n != 1)),
        ("logprobs", job.logprobs.is_some_and(|asked| asked != Logprobs::Enabled(false))),
        ("prompt_logprobs", job.prompt_logprobs.is_some()),
        ("return_token_ids", job.return_token_ids == Some(true)),
        ("return_hidden_states", job.return_hidden_states == Some(true)),
        ("stop", job.stop.is_some()),
        ("prompt", job.prompt.is_some()),
    ];
    refuse_set(&fields, "is a field of OpenAI's routes, not of this one")
}

fn thinking(job: &mut Job, warnings: &mut Vec<String>) -> Result<(), JobError> {
    let Some(thinking) = job.other.shift_remove("thinking") else { return Ok(()) };
    let is_on = match thinking["type"].as_str() {
        Some("enabled" | "adaptive" | "between_tools") => true,
        Some("disabled") => false,
        _ => return Err(invalid("thinking.type", "expected enabled, adaptive or disabled")),
    };
    // The names under which templates have this switch.
    for name in ["enable_thinking", "thinking"] {
        job.chat_template_kwargs.get_or_insert_default().entry(name).or_insert(is_on.into());
    }
    if !thinking["budget_tokens"].is_null() {
        warnings.push("`thinking.budget_tokens` is not enforced: `max_tokens` is".to_owned());
    }
    if thinking["display"] == "omitted" {
        warnings.push("`thinking.display` is ignored: thinking is always sent".to_owned());
    }
    Ok(())
}

fn output_config(job: &mut Job, warnings: &mut Vec<String>) -> Result<(), JobError> {
    let mut config = match job.other.shift_remove("output_config") {
        None => Map::new(),
        Some(Value::Object(config)) => config,
        Some(_) => return Err(invalid("output_config", "expected an object")),
    };
    config.retain(|_, value| !value.is_null());
    if let Some(effort) = config.remove("effort") {
        job.reasoning_effort = Some(match effort.as_str() {
            Some(effort @ ("low" | "medium" | "high" | "xhigh" | "max")) => effort.to_owned(),
            _ => {
                let problem = "expected low, medium, high, xhigh or max";
                return Err(invalid("output_config.effort", problem));
            }
        });
    }
    if let Some(mut format) = config.remove("format").or(job.other.shift_remove("output_format")) {
        match format.get_mut("schema").map(Value::take) {
            Some(Value::Object(schema)) if format["type"] == "json_schema" => {
                job.json_schema = Some(JsonSchema::Object(schema));
            }
            _ => {
                let problem = r#"expected {"type": "json_schema", "schema": {…}}"#;
                return Err(invalid("output_config.format", problem));
            }
        }
    }
    if !config.is_empty() {
        warnings.push("`output_config`: only `effort` and `format` have an effect".to_owned());
    }
    Ok(())
}
