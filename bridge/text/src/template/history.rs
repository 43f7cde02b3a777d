//! What earlier turns of the assistant carry besides their text.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::habits::{Habits, REASONING_KEYS};
use crate::format::Ids;
use crate::split::MAX_NAME_BYTES;
use crate::validate::Warnings;

type Turn = Map<String, Value>;

/// OpenAI sends an earlier call's arguments as JSON text, and templates want the object.
pub(super) fn parse_arguments(
    calls: &mut [Value],
    message: usize,
    warnings: &mut Warnings,
) -> Result<(), String> {
    for (at, call) in calls.iter_mut().enumerate() {
        let function = call.get_mut("function").and_then(Value::as_object_mut);
        let function = (function.filter(|it| it.get("name").is_some_and(Value::is_string)))
            .ok_or_else(|| format!("has no `function` with a `name` in its call {at}"))?;
        let arguments = function.entry("arguments").or_insert(Value::Null);
        let object = match arguments.take() {
            Value::Object(object) => Some(object),
            Value::Null => Some(Map::new()),
            Value::String(text) if text.trim().is_empty() => Some(Map::new()),
            Value::String(text) => serde_json::from_str(&text).ok(),
            _ => None,
        };
        if object.is_none() {
            warnings.add(format!(
                "message {message} has a call whose arguments are no JSON object; they are \
                 rendered as {{}}"
            ));
        }
        *arguments = object.unwrap_or_default().into();
    }
    Ok(())
}

/// Clients and templates each have their own name for reasoning.
pub(super) fn name_reasoning(turn: &mut Turn, habits: &Habits) {
    let has_text = turn.get("content").is_some_and(|content| content != "" && !content.is_null());
    if habits.refuses_full_message && has_text && turn.contains_key("tool_calls") {
        return;
    }
    let given = REASONING_KEYS.iter().find_map(|key| turn.get(*key).filter(|it| it.is_string()));
    if let Some(reasoning) = given.cloned() {
        for &key in &habits.reasoning_keys {
            turn.entry(key).or_insert_with(|| reasoning.clone());
        }
    }
}

/// Kimi's template writes a call's id where the model expects its name, in the model's own form.
pub(super) fn number_calls(turns: &mut [Turn]) {
    let (mut new_ids, mut position) = (HashMap::new(), 0);
    for turn in turns {
        let calls = turn.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        for call in calls {
            let old = call["id"].as_str().unwrap_or_default().to_owned();
            if !old.starts_with(Ids::NAMESPACE) {
                let name = call["function"]["name"].as_str().unwrap_or_default();
                // Any number of results may repeat the id.
                let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
                let new = Value::from(format!("{}{name}:{position}", Ids::NAMESPACE));
                call["id"] = new.clone();
                new_ids.insert(old, new);
            }
            position += 1;
        }
        if let Some(id) = turn.get_mut("tool_call_id")
            && let Some(new) = id.as_str().and_then(|old| new_ids.get(old))
        {
            id.clone_from(new);
        }
    }
}
