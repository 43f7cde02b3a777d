//! A message's content as the parts that templates are written for.

use serde_json::{Map, Value, json};

use super::messages::Turn;

/// Where a job has a part: its message's position, and its own.
pub(crate) type Place = (usize, usize);

pub(super) fn text(text: impl Into<Value>) -> Value {
    json!({"type": "text", "text": text.into()})
}

/// A template gets no bytes, since it only writes a placeholder.
pub(super) fn image(place: Place) -> Value {
    json!({"type": "image", "place": place})
}

pub(super) fn is_image(part: &Value) -> bool {
    part["type"] == "image"
}

/// One of a job's parts.
pub(super) fn read(part: &Map<String, Value>, place: Place) -> Result<Value, String> {
    let kind = part.get("type").unwrap_or(&Value::Null);
    match (kind.as_str(), kind.as_str().and_then(|key| part.get(key))) {
        (Some("text" | "refusal"), Some(Value::String(words))) => Ok(text(words.as_str())),
        (Some("image_url"), Some(given)) if given["url"].is_string() => Ok(image(place)),
        _ => Err(format!(
            r#"has a part of type {kind} that is neither {{"type": "text", "text": "…"}} nor {}"#,
            r#"{"type": "image_url", "image_url": {"url": "…"}}"#
        )),
    }
}

pub(super) fn joined(parts: &[Value]) -> String {
    Vec::from_iter(parts.iter().filter_map(|part| part["text"].as_str())).join("\n")
}

/// Makes a text a list of one part.
pub(super) fn wrap(content: &mut Value) {
    if content.is_string() {
        *content = vec![text(content.take())].into();
    }
}

/// The images' places, in the order that the turns have them.
pub(super) fn images_in(turns: &[Turn]) -> Vec<Place> {
    let parts = turns.iter().filter_map(|turn| turn.get("content")?.as_array()).flatten();
    let place = |part: &Value| serde_json::from_value(part["place"].clone()).ok();
    parts.filter(|part| is_image(part)).filter_map(place).collect()
}
