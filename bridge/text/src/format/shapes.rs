//! The pieces of which XGrammar's structural tags are built.

use serde::Serialize;
use serde_json::{Value, json};

use super::{NAME, WORD};

pub(crate) const PADDING: &str = r"[ \n]{0,2}";
const ANY_WORD: &str = "[0-9A-Za-z_]{1,32}";

/// JSON text. As a tree it would take twenty times the room, for each copy of a caller's schema.
#[derive(Clone, PartialEq)]
pub(crate) struct Shape(String);

impl Shape {
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub(super) fn into_tag(self) -> String {
        format!(r#"{{"type":"structural_tag","format":{}}}"#, self.0)
    }
}

impl From<Value> for Shape {
    fn from(shape: Value) -> Self {
        Self(shape.to_string())
    }
}

pub(super) fn any_object() -> Value {
    json!({"type": "object", "additionalProperties": true})
}

pub(super) fn text(value: &str) -> Shape {
    json!({"type": "const_string", "value": value}).into()
}

/// A format's marker, in a call to `name` or an argument of that name.
pub(super) fn marker(spelling: &str, name: &str) -> Shape {
    let mut parts = Vec::new();
    for part in spelling.split(WORD) {
        parts.extend([regex(ANY_WORD), text(&part.replace(NAME, name))]);
    }
    sequence(parts.into_iter().skip(1))
}

pub(super) fn regex(pattern: &str) -> Shape {
    json!({"type": "regex", "pattern": pattern}).into()
}

pub(super) fn padding() -> Shape {
    regex(PADDING)
}

pub(super) fn json_value(schema: &impl Serialize) -> Shape {
    Shape(format!(r#"{{"type":"json_schema","json_schema":{}}}"#, to_json(schema)))
}

pub(super) fn any_text(excludes: &[&str]) -> Shape {
    json!({"type": "any_text", "excludes": excludes}).into()
}

/// Text that fits `content`, which is [`any_text`] or a [`regex`], up to the first `end`.
pub(super) fn until(begin: &str, content: Shape, end: &str) -> Shape {
    let (begin, end) = (to_json(&begin), to_json(&end));
    Shape(format!(r#"{{"type":"tag","begin":{begin},"content":{},"end":{end}}}"#, content.0))
}

/// Free text, in which each `trigger` must be followed by `content` and `end`.
pub(super) fn triggered(trigger: &str, content: Shape, end: &str) -> Shape {
    let (Shape(tag), trigger) = (until(trigger, content, end), to_json(&trigger));
    Shape(format!(r#"{{"type":"triggered_tags","triggers":[{trigger}],"tags":[{tag}]}}"#))
}

pub(super) fn optional(content: Shape) -> Shape {
    Shape(format!(r#"{{"type":"optional","content":{}}}"#, content.0))
}

pub(super) fn repeated(content: Shape) -> Shape {
    Shape(format!(r#"{{"type":"star","content":{}}}"#, content.0))
}

pub(super) fn sequence(elements: impl IntoIterator<Item = Shape>) -> Shape {
    let empty = text("");
    group("sequence", elements.into_iter().filter(|element| *element != empty))
}

pub(super) fn any_of(elements: impl IntoIterator<Item = Shape>) -> Shape {
    group("or", elements.into_iter())
}

fn group(kind: &str, elements: impl Iterator<Item = Shape>) -> Shape {
    let mut elements: Vec<_> = elements.map(|element| element.0).collect();
    match elements.len() {
        0 => text(""),
        1 => Shape(elements.swap_remove(0)),
        _ => Shape(format!(r#"{{"type":"{kind}","elements":[{}]}}"#, elements.join(","))),
    }
}

/// Schemas have only string keys, so this can't fail.
fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}
