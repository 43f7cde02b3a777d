//! Turns that a template would refuse or drop for their role, joined to others or made user text.

use serde_json::{Value, json};

use super::features::TemplateFeatures;
use super::messages::{Turn, has_role};

pub(super) fn fit(turns: Vec<Turn>, features: &TemplateFeatures) -> Vec<Turn> {
    let mut kept: Vec<Turn> = Vec::with_capacity(turns.len());
    let (mut follows_demoted, mut is_leading) = (false, true);
    for mut turn in turns {
        // With this, a turn may not move to the prompt's start, and spoil the engine's cache.
        let must_stay = turn.shift_remove("fallback_role").is_some_and(|role| role == "user");
        let places = if must_stay { features.keeps_system } else { features.shows_system };
        let is_system = has_role(&turn, "system") || has_role(&turn, "developer");
        is_leading &= is_system && places.first;
        let demotes = is_system && !is_leading && !(places.later && places.first);
        if demotes {
            turn.insert("role".to_owned(), "user".into());
        }
        let joins = |last: &&mut Turn| match turn["role"].as_str() {
            _ if is_leading => !places.second,
            _ if last["role"] != turn["role"] => false,
            Some("user") => demotes || follows_demoted || features.alternates,
            Some("assistant") => {
                features.alternates && [&**last, &turn].iter().all(|it| it.len() == 2)
            }
            _ => false,
        };
        match kept.last_mut().filter(joins) {
            Some(last) => append(last, &turn),
            None => kept.push(turn),
        }
        follows_demoted = demotes;
    }
    kept
}

fn append(turn: &mut Turn, next: &Turn) {
    let more = match next.get("content") {
        Some(Value::Array(parts)) => {
            parts.iter().filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n")
        }
        text => text.and_then(Value::as_str).unwrap_or_default().to_owned(),
    };
    match turn.get_mut("content") {
        Some(Value::String(text)) => text.extend(["\n\n", &more]),
        Some(Value::Array(parts)) => parts.push(json!({"type": "text", "text": more})),
        _ => {}
    }
}
