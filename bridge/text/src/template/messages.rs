//! OpenAI's messages, in the shape that chat templates are written for.

use inferry_schemas::{Content, JobError, Message};
use serde_json::{Map, Value, json};

use super::features::{REASONING_KEYS, TemplateFeatures};
use super::{calls, roles};
use crate::validate::{Warnings, invalid};

pub(super) const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub(super) type Turn = Map<String, Value>;

pub(super) fn has_role(turn: &Turn, role: &str) -> bool {
    turn.get("role").is_some_and(|own| own == role)
}

pub(super) fn fit(
    messages: &[Message],
    features: &TemplateFeatures,
    warnings: &mut Warnings,
) -> Result<Vec<Turn>, JobError> {
    if messages.is_empty() {
        return Err(invalid("messages", "a chat needs a list of at least one message"));
    }
    let mut turns = Vec::with_capacity(messages.len());
    for (at, message) in messages.iter().enumerate() {
        let refuse = |problem: String| invalid("messages", format!("message {at} {problem}"));
        let role = match message.role.as_str() {
            "developer" if !features.knows_developer_role => "system",
            role if ROLES.contains(&role) => role,
            role => return Err(refuse(format!("has the role {role:?}: use one of {ROLES:?}"))),
        };
        let mut turn = Map::new();
        turn.insert("role".to_owned(), role.into());
        turn.insert("content".to_owned(), content(message, role, features).map_err(refuse)?);
        // Templates test `'tool_calls' in message`, so a null must be absent.
        turn.extend(message.other.clone().into_iter().filter(|(_, value)| !value.is_null()));
        match turn.get_mut("tool_calls").map(Value::as_array_mut) {
            Some(Some(calls)) if calls.is_empty() => drop(turn.shift_remove("tool_calls")),
            Some(Some(calls)) => {
                calls::fit_arguments(calls, at, features, warnings).map_err(refuse)?
            }
            Some(None) => return Err(refuse("must have a list as its tool_calls".to_owned())),
            None => {}
        }
        turns.push(turn);
    }
    let mut turns = calls::fit(roles::fit(turns, features), features);
    turns.iter_mut().for_each(|turn| name_reasoning(turn, features));
    Ok(turns)
}

/// Clients and templates each have their own name for reasoning.
fn name_reasoning(turn: &mut Turn, features: &TemplateFeatures) {
    let has_text = turn.get("content").is_some_and(|content| content != "" && !content.is_null());
    if features.refuses_full_message && has_text && turn.contains_key("tool_calls") {
        return;
    }
    let given = REASONING_KEYS.iter().find_map(|key| turn.get(*key).filter(|it| it.is_string()));
    let is_needed = features.needs_reasoning && has_role(turn, "assistant");
    if let Some(reasoning) = given.cloned().or(is_needed.then(|| "".into())) {
        for &key in &features.reasoning_keys {
            turn.entry(key).or_insert_with(|| reasoning.clone());
        }
    }
}

fn content(message: &Message, role: &str, features: &TemplateFeatures) -> Result<Value, String> {
    match &message.content {
        Some(Content::Text(text)) => Ok(text.as_str().into()),
        Some(Content::Parts(parts)) => {
            let texts = parts.iter().map(part_text).collect::<Result<Vec<_>, _>>()?;
            Ok(if texts.len() > 1 && features.roles_with_parts.contains(&role) {
                texts.iter().map(|text| json!({"type": "text", "text": text})).collect()
            } else {
                texts.join("\n").into()
            })
        }
        None if message.role == "assistant" => {
            Ok(message.other.get("refusal").and_then(Value::as_str).unwrap_or_default().into())
        }
        _ => Err("needs content: a string or a list of text parts".to_owned()),
    }
}

fn part_text(part: &Map<String, Value>) -> Result<&str, String> {
    let kind = part.get("type").unwrap_or(&Value::Null);
    match (kind, kind.as_str().and_then(|key| part.get(key))) {
        (kind, Some(Value::String(text))) if kind == "text" || kind == "refusal" => Ok(text),
        (kind, _) => Err(format!(
            r#"has a part of type {kind} that is not {{"type": "text", "text": "…"}}: only text is supported"#
        )),
    }
}
