//! OpenAI's messages, in the shape that chat templates are written for.

use inferry_schemas::{Content, JobError, Message};
use serde_json::{Map, Value};

use crate::validate::{Warnings, invalid};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub(super) fn normalize(
    messages: &[Message],
    knows_developer_role: bool,
    warnings: &mut Warnings,
) -> Result<Vec<Map<String, Value>>, JobError> {
    if messages.is_empty() {
        return Err(invalid("messages", "a chat needs a list of at least one message"));
    }
    let mut turns = Vec::with_capacity(messages.len());
    for (at, message) in messages.iter().enumerate() {
        let refuse = |problem: String| invalid("messages", format!("message {at} {problem}"));
        let role = match message.role.as_str() {
            "developer" if !knows_developer_role => "system",
            role if ROLES.contains(&role) => role,
            role => return Err(refuse(format!("has the role {role:?}: use one of {ROLES:?}"))),
        };
        let mut turn = Map::new();
        turn.insert("role".to_owned(), role.into());
        turn.insert("content".to_owned(), text(message).map_err(refuse)?.into());
        // Templates test `'tool_calls' in message`, so a null must be absent.
        turn.extend(message.other.clone().into_iter().filter(|(_, value)| !value.is_null()));
        match turn.get_mut("tool_calls").map(Value::as_array_mut) {
            Some(Some(calls)) if calls.is_empty() => drop(turn.shift_remove("tool_calls")),
            Some(Some(calls)) => parse_arguments(calls, at, warnings),
            Some(None) => return Err(refuse("must have a list as its tool_calls".to_owned())),
            None => {}
        }
        turns.push(turn);
    }
    Ok(turns)
}

fn text(message: &Message) -> Result<String, String> {
    match &message.content {
        Some(Content::Text(text)) => Ok(text.clone()),
        Some(Content::Parts(parts)) => {
            let texts: Option<Vec<&str>> = parts.iter().map(part_text).collect();
            let problem =
                r#"has a part that is not {"type": "text", "text": "…"}: only text is supported"#;
            Ok(texts.ok_or(problem)?.join("\n"))
        }
        None if message.role == "assistant" => Ok(String::new()),
        _ => Err("needs content: a string or a list of text parts".to_owned()),
    }
}

fn part_text(part: &Map<String, Value>) -> Option<&str> {
    part.get("type").filter(|kind| *kind == "text").and(part.get("text")?.as_str())
}

/// OpenAI sends an earlier call's arguments as JSON text, and templates want the object.
fn parse_arguments(calls: &mut [Value], message: usize, warnings: &mut Warnings) {
    for arguments in calls.iter_mut().filter_map(|call| call.pointer_mut("/function/arguments")) {
        let Some(text) = arguments.as_str() else { continue };
        let object = serde_json::from_str::<Map<String, Value>>(text).ok();
        if object.is_none() && !text.trim().is_empty() {
            warnings.add(format!(
                "message {message} has a call whose arguments are no JSON object; they are \
                 rendered as {{}}"
            ));
        }
        *arguments = object.unwrap_or_default().into();
    }
}
