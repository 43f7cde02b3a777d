//! The pieces of the sample chats that are rendered at load. Their words occur in no template.

use serde_json::{Value, json};

pub(crate) const NAMES: [&str; 2] = ["probe_one", "probe_two"];
/// Nine letters and digits, which every template takes.
pub(crate) const IDS: [&str; 2] = ["probeid7x", "probeid8x"];
pub(crate) const QUESTION: &str = "Probed_question";
pub(crate) const THOUGHT: &str = "Probed_thought";
pub(crate) const TEXT: &str = "Probed_answer";

pub(crate) fn tool(name: &str) -> Value {
    let of = |kind| json!({"type": kind, "description": "A value"});
    let mut properties = json!({
        "probe_a": of("string"),
        "probe_b": of("integer"),
        "probe_c": of("number"),
        "probe_d": of("boolean"),
        "probe_e": of("object"),
        "probe_f": of("array"),
    });
    properties["probe_e"]["additionalProperties"] = true.into();
    properties["probe_f"]["items"] = of("integer");
    let parameters = json!({"type": "object", "properties": properties, "required": []});
    let function = json!({"name": name, "description": "A tool", "parameters": parameters});
    json!({"type": "function", "function": function})
}

pub(super) fn chat_turn(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

pub(crate) fn call(id: &str, name: &str, arguments: Value) -> Value {
    let mut call = json!({"id": id, "type": "function", "function": {"name": name}});
    call["function"]["arguments"] = arguments;
    call
}

pub(crate) fn calling(content: Value, calls: impl IntoIterator<Item = Value>) -> Value {
    let (mut turn, calls) = (chat_turn("assistant", content), Vec::from_iter(calls));
    if !calls.is_empty() {
        turn["tool_calls"] = calls.into();
    }
    turn
}
