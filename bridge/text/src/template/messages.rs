//! OpenAI's messages, in the shape that chat templates are written for.

use inferry_schemas::{Content, JobError, Message};
use serde_json::{Map, Value, json};

use super::habits::Habits;
use super::{fallback, history};
use crate::validate::{Warnings, invalid};

pub(super) const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub(super) fn normalize(
    messages: &[Message],
    habits: &Habits,
    warnings: &mut Warnings,
) -> Result<Vec<Map<String, Value>>, JobError> {
    if messages.is_empty() {
        return Err(invalid("messages", "a chat needs a list of at least one message"));
    }
    let mut turns = Vec::with_capacity(messages.len());
    for (at, message) in messages.iter().enumerate() {
        let refuse = |problem: String| invalid("messages", format!("message {at} {problem}"));
        let role = match message.role.as_str() {
            "developer" if !habits.knows_developer_role => "system",
            role if ROLES.contains(&role) => role,
            role => return Err(refuse(format!("has the role {role:?}: use one of {ROLES:?}"))),
        };
        let mut turn = Map::new();
        turn.insert("role".to_owned(), role.into());
        turn.insert("content".to_owned(), content(message, role, habits).map_err(refuse)?);
        // Templates test `'tool_calls' in message`, so a null must be absent.
        turn.extend(message.other.clone().into_iter().filter(|(_, value)| !value.is_null()));
        match turn.get_mut("tool_calls").map(Value::as_array_mut) {
            Some(Some(calls)) if calls.is_empty() => drop(turn.shift_remove("tool_calls")),
            Some(Some(calls)) => history::parse_arguments(calls, at, warnings).map_err(refuse)?,
            Some(None) => return Err(refuse("must have a list as its tool_calls".to_owned())),
            None => {}
        }
        if habits.needs_null_content && turn.contains_key("tool_calls") && message.content.is_none()
        {
            turn.insert("content".to_owned(), Value::Null);
        }
        history::name_reasoning(&mut turn, habits);
        turns.push(turn);
    }
    Ok(fallback::demote_system_turns(turns, habits))
}

fn content(message: &Message, role: &str, habits: &Habits) -> Result<Value, String> {
    match &message.content {
        Some(Content::Text(text)) => Ok(text.as_str().into()),
        Some(Content::Parts(parts)) => {
            let texts = parts.iter().map(part_text).collect::<Result<Vec<_>, _>>()?;
            Ok(if texts.len() > 1 && habits.roles_with_parts.contains(&role) {
                texts.iter().map(|text| json!({"type": "text", "text": text})).collect()
            } else {
                texts.join("\n").into()
            })
        }
        None if message.role == "assistant" => Ok("".into()),
        _ => Err("needs content: a string or a list of text parts".to_owned()),
    }
}

fn part_text(part: &Map<String, Value>) -> Result<&str, String> {
    match (part.get("type").unwrap_or(&Value::Null), part.get("text")) {
        (kind, Some(Value::String(text))) if kind == "text" => Ok(text),
        (kind, _) => Err(format!(
            r#"has a part of type {kind} that is not {{"type": "text", "text": "…"}}: only text is supported"#
        )),
    }
}
