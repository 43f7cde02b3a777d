//! Earlier calls and their results, in the form and the order that a template takes.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::features::TemplateFeatures;
use super::messages::{Turn, has_role, turn_of};
use crate::format::harmony::NAMESPACE;
use crate::output::short_id;
use crate::split::MAX_NAME_BYTES;
use crate::validate::Warnings;

/// OpenAI sends an earlier call's arguments as JSON text, and most templates want the object.
pub(super) fn fit_arguments(
    calls: &mut [Value],
    message: usize,
    features: &TemplateFeatures,
    warnings: &mut Warnings,
) -> Result<(), String> {
    for (at, call) in calls.iter_mut().enumerate() {
        if let Some(call) = call.as_object_mut() {
            call.entry("type").or_insert("function".into());
        }
        let function = call.get_mut("function").and_then(Value::as_object_mut);
        let function = (function.filter(|it| it.get("name").is_some_and(Value::is_string)))
            .ok_or_else(|| format!("has no `function` with a `name` in its call {at}"))?;
        let arguments = function.entry("arguments").or_insert(Value::Null);
        let (object, text) = match arguments.take() {
            Value::Object(object) => (Some(object), None),
            Value::Null => (Some(Map::new()), None),
            Value::String(text) if text.trim().is_empty() => (Some(Map::new()), None),
            Value::String(text) => (serde_json::from_str(&text).ok(), Some(text)),
            _ => (None, None),
        };
        if object.is_none() {
            warnings.add(format!(
                "message {message} has a call whose arguments are no JSON object; they are \
                 rendered as {{}}"
            ));
        }
        let text = text.filter(|_| object.is_some());
        *arguments = object.unwrap_or_default().into();
        if features.needs_text_arguments {
            *arguments = text.unwrap_or_else(|| super::tojson::plain(arguments)).into();
        }
    }
    Ok(())
}

pub(super) fn fit(turns: Vec<Turn>, features: &TemplateFeatures) -> Vec<Turn> {
    let (mut fitted, mut position) = (Vec::with_capacity(turns.len()), 0);
    let mut turns = turns.into_iter().peekable();
    while let Some(mut turn) = turns.next() {
        let calls = turn.get_mut("tool_calls").filter(|_| features.renders_calls);
        let Some(Value::Array(mut calls)) = calls.map(Value::take) else {
            fitted.push(turn);
            continue;
        };
        let results = std::iter::from_fn(|| turns.next_if(|next| has_role(next, "tool")));
        let mut results = paired(&calls, results);
        for call in &mut calls {
            fit_id(call, position, features);
            position += 1;
        }
        for (at, result) in &mut results {
            let Some(call) = calls.get(*at) else { continue };
            let is_rewritten = features.refuses_short_ids || features.refuses_long_ids;
            if is_rewritten || features.needs_named_ids {
                result.insert("tool_call_id".to_owned(), call["id"].clone());
            }
            if features.needs_result_names {
                result.entry("name").or_insert_with(|| name_of(call).into());
            }
        }
        if features.ignores_result_ids || !features.takes_several_calls {
            results.sort_by_key(|(at, _)| *at);
        }

        if features.needs_null_content {
            let text = turn.insert("content".to_owned(), Value::Null).filter(|text| text != "");
            fitted.extend(text.map(said));
        }
        // A template that takes one call a turn gets each with its result, before the next.
        let size = if features.takes_several_calls { calls.len() } else { 1 };
        let (mut results, mut first) = (results.into_iter().peekable(), Some(turn));
        for (start, calls) in (0..).step_by(size).zip(calls.chunks(size)) {
            let empty = || if features.needs_null_content { Value::Null } else { "".into() };
            let mut turn = first.take().unwrap_or_else(|| said(empty()));
            turn.insert("tool_calls".to_owned(), calls.into());
            fitted.push(turn);
            let own = std::iter::from_fn(|| results.next_if(|(at, _)| *at < start + size));
            fitted.extend(own.map(|(_, result)| result));
        }
        fitted.extend(results.map(|(_, result)| result));
    }
    fitted
}

/// Each result with its call's position: by its id, else its own position.
fn paired(calls: &[Value], results: impl Iterator<Item = Turn>) -> Vec<(usize, Turn)> {
    let mut places: HashMap<_, Vec<_>> = HashMap::new();
    for (at, call) in calls.iter().enumerate().rev() {
        places.entry(call["id"].as_str().unwrap_or_default()).or_default().push(at);
    }
    let pair = |(at, result): (usize, Turn)| {
        let id = result.get("tool_call_id").and_then(Value::as_str);
        (id.and_then(|id| places.get_mut(id)?.pop()).unwrap_or(at), result)
    };
    results.enumerate().map(pair).collect()
}

/// Nine letters and digits, or Kimi's `functions.NAME:POSITION`, if the template needs that.
fn fit_id(call: &mut Value, position: usize, features: &TemplateFeatures) {
    let id = call["id"].as_str().unwrap_or_default();
    if features.needs_named_ids && !id.starts_with(NAMESPACE) {
        call["id"] = format!("{NAMESPACE}{}:{position}", name_of(call)).into();
    } else if (features.refuses_short_ids && id.len() < 9)
        || (features.refuses_long_ids && id.len() > 9)
    {
        call["id"] = short_id(&format!("{position} {id}")).into();
    }
}

fn name_of(call: &Value) -> &str {
    let name = call["function"]["name"].as_str().unwrap_or_default();
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

fn said(content: Value) -> Turn {
    turn_of("assistant", content)
}
