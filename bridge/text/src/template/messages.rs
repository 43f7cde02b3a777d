//! OpenAI's messages, in the shape that chat templates are written for.

use inferry_schemas::{Content, JobError, Message};
use serde_json::{Map, Value};

use super::features::{REASONING_KEYS, TemplateFeatures};
use super::{calls, parts, roles};
use crate::validate::{Warnings, invalid};

pub(super) const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub(super) type Turn = Map<String, Value>;

pub(super) fn has_role(turn: &Turn, role: &str) -> bool {
    turn.get("role").is_some_and(|own| own == role)
}

pub(super) fn turn_of(role: &str, content: Value) -> Turn {
    Turn::from_iter([("role".to_owned(), role.into()), ("content".to_owned(), content)])
}

pub(super) fn fit(
    messages: &[Message],
    features: &TemplateFeatures,
    warnings: &mut Warnings,
) -> Result<Vec<Turn>, JobError> {
    if messages.is_empty() {
        return Err(invalid("messages", "a chat needs a list of at least one message"));
    }
    let (mut turns, mut moved) = (Vec::with_capacity(messages.len()), Vec::new());
    for (at, message) in messages.iter().enumerate() {
        let refuse = |problem: String| invalid("messages", format!("message {at} {problem}"));
        let role = match message.role.as_str() {
            "developer" if !features.knows_developer_role => "system",
            role if ROLES.contains(&role) => role,
            role => return Err(refuse(format!("has the role {role:?}: use one of {ROLES:?}"))),
        };
        let (mut turn, content) = (Map::new(), content(message, at, role, features, &mut moved));
        turn.insert("role".to_owned(), role.into());
        turn.insert("content".to_owned(), content.map_err(refuse)?);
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
        if !moved.is_empty() && messages.get(at + 1).is_none_or(|next| next.role != "tool") {
            turns.push(turn_of("user", std::mem::take(&mut moved).into()));
        }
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

/// A result's images go to `moved`, for a user's turn, unless the template places them itself.
fn content(
    message: &Message,
    at: usize,
    role: &str,
    features: &TemplateFeatures,
    moved: &mut Vec<Value>,
) -> Result<Value, String> {
    match &message.content {
        Some(Content::Text(text)) => Ok(text.as_str().into()),
        Some(Content::Parts(given)) => {
            let read = |(own, part)| parts::read(part, (at, own));
            let mut all = given.iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?;
            if all.iter().any(parts::is_image) {
                match role {
                    _ if features.roles_with_images.contains(&role) => return Ok(all.into()),
                    "tool" => moved.extend(all.extract_if(.., |part| parts::is_image(part))),
                    _ => {
                        return Err(format!(
                            "has an image, which the template shows in no {role} turn"
                        ));
                    }
                }
            }
            let is_list = all.len() > 1 && features.roles_with_parts.contains(&role);
            Ok(if is_list { all.into() } else { parts::joined(&all).into() })
        }
        None if message.role == "assistant" => {
            Ok(message.other.get("refusal").and_then(Value::as_str).unwrap_or_default().into())
        }
        _ => Err("needs content: a string or a list of parts".to_owned()),
    }
}
