//! Fields that the worker does not act on: each is accepted, warned of or refused.

use inferry_schemas::{Job, JobError, JobKind};
use serde_json::{Value, json};

use super::check::{Warnings, invalid, unsupported};
use super::kinds;

/// They have no effect on the answer.
const ACCEPTED: [&str; 12] = [
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "rid",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "user",
];

/// They change the answer in OpenAI, vLLM or SGLang, unless they are false or empty.
const REFUSED: [&str; 43] = [
    "audio",
    "audio_data",
    "chat_template",
    "custom_logit_processor",
    "custom_params",
    "documents",
    "ec_transfer_params",
    "extra_key",
    "functions",
    "guided_choice",
    "guided_decoding_backend",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "guided_whitespace_pattern",
    "image_data",
    "input_ids",
    "kv_transfer_params",
    "logits_processors",
    "logprob_token_ids",
    "lora_path",
    "lora_request",
    "max_new_tokens",
    "media_io_kwargs",
    "min_new_tokens",
    "mm_processor_kwargs",
    "prompt_embeds",
    "reasoning",
    "repetition_detection",
    "return_prompt_text",
    "return_routed_experts",
    "return_token_offsets",
    "sampling_seed",
    "session_params",
    "stop_regex",
    "structural_tag",
    "suffix",
    "thinking_token_budget",
    "use_beam_search",
    "video_data",
    "vllm_xargs",
    "watermarking",
    "web_search_options",
];

/// For other fields of that sort, the one value that says what the worker does anyway.
fn only_value(name: &str, job: &Job, kind: JobKind) -> Option<Value> {
    Some(match name {
        "add_special_tokens" => json!(kind != JobKind::Chat),
        "embed_dtype" if kind == JobKind::Embedding => json!("float32"),
        "endianness" if kind == JobKind::Embedding => json!("little"),
        "normalize" | "use_activation" if kind == JobKind::Embedding => json!(true),
        "best_of" => json!(job.n.unwrap_or(1)),
        "function_call" => json!("none"),
        "separate_reasoning" | "stream_reasoning" => json!(true),
        "length_penalty" => json!(1),
        "modalities" => json!(["text"]),
        _ => return None,
    })
}

pub(super) fn check(job: &Job, kind: JobKind, warnings: &mut Warnings) -> Result<(), JobError> {
    kinds::check_fields(job, kind, warnings)?;
    for (name, value) in job.other.iter().filter(|(_, value)| !value.is_null()) {
        if let Some(only) = only_value(name, job, kind) {
            if *value != only && (only.as_f64().is_none() || only.as_f64() != value.as_f64()) {
                return Err(unsupported(name, format!("only {only} is supported here")));
            }
        } else if REFUSED.contains(&name.as_str()) {
            if !is_off(name, value) {
                let problem = "it would change the answer, and is not supported: leave it out";
                return Err(unsupported(name, problem));
            }
        } else if name == "verbosity" {
            check_verbosity(value, warnings)?;
        } else if !ACCEPTED.contains(&name.as_str()) {
            warnings.add_unknown(name);
        }
    }
    let nested = job.response_format.iter().flat_map(|format| &format.other);
    for (name, _) in nested.filter(|(_, value)| !value.is_null()) {
        warnings.add_unknown(&format!("response_format.{name}"));
    }
    Ok(())
}

/// It is a hint, which only OpenAI's models were trained to follow.
fn check_verbosity(value: &Value, warnings: &mut Warnings) -> Result<(), JobError> {
    match value.as_str() {
        Some("medium") => {}
        Some("low" | "high") => warnings.add("`verbosity` has no effect on this model"),
        _ => return Err(invalid("verbosity", "must be low, medium or high")),
    }
    Ok(())
}

fn is_off(name: &str, value: &Value) -> bool {
    // For these two, an empty object asks for any JSON, and for a search.
    let needs_keys = !matches!(name, "guided_json" | "web_search_options");
    *value == false || *value == "" || *value == json!([]) || (needs_keys && *value == json!({}))
}
