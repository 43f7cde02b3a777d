//! `continue_final_message`: the prompt ends where the last message does.

use inferry_schemas::JobError;
use serde_json::Value;

use crate::validate::invalid;

/// Marks where a continued message ends, to find that place in the rendered prompt.
const END_OF_MESSAGE: &str = "\u{e000}inferry-end-of-message\u{e000}";

pub(super) fn mark_end_of_message(content: &mut Value) {
    match content {
        Value::String(text) => text.extend([END_OF_MESSAGE, " "]),
        Value::Array(parts) => {
            parts.last_mut().and_then(|part| part.get_mut("text")).map(mark_end_of_message);
        }
        _ => {}
    }
}

pub(super) fn cut_at_end_of_message(prompt: &str) -> Result<String, JobError> {
    let (before, after) = prompt.rsplit_once(END_OF_MESSAGE).ok_or_else(|| {
        invalid("continue_final_message", "the model's chat template leaves the last message out")
    })?;
    // A template that trimmed the space after the mark would have trimmed the message's too.
    Ok(if after.starts_with(' ') { before } else { before.trim_end() }.to_owned())
}
