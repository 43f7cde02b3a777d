//! The pieces of which XGrammar's structural tags are built.

use serde_json::{Value, json};

pub(super) fn any_object() -> Value {
    json!({"type": "object", "additionalProperties": true})
}

pub(super) fn text(value: &str) -> Value {
    json!({"type": "const_string", "value": value})
}

/// A format's marker, with its unusual whitespace allowed.
pub(super) fn marker(spelling: &str) -> Value {
    match spelling.split_once('\t') {
        Some((head, tail)) => sequence([text(head), padding(), text(tail)]),
        None => text(spelling),
    }
}

pub(super) fn regex(pattern: &str) -> Value {
    json!({"type": "regex", "pattern": pattern})
}

pub(super) fn padding() -> Value {
    regex(r"[ \n]{0,2}")
}

pub(super) fn json_value(schema: Value) -> Value {
    json!({"type": "json_schema", "json_schema": schema})
}

pub(super) fn optional(content: Value) -> Value {
    json!({"type": "optional", "content": content})
}

pub(super) fn repeated(content: Value) -> Value {
    json!({"type": "star", "content": content})
}

pub(super) fn sequence(elements: impl IntoIterator<Item = Value>) -> Value {
    group("sequence", elements.into_iter().filter(|element| element["value"] != "").collect())
}

pub(super) fn any_of(elements: impl IntoIterator<Item = Value>) -> Value {
    group("or", elements.into_iter().collect())
}

fn group(kind: &str, mut elements: Vec<Value>) -> Value {
    match elements.len() {
        0 => text(""),
        1 => elements.swap_remove(0),
        _ => json!({"type": kind, "elements": elements}),
    }
}
