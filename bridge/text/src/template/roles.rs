//! Turns that a template would refuse or drop for their role, joined to others or made user text.

use serde_json::Value;

use super::features::TemplateFeatures;
use super::messages::{Turn, has_role};
use super::parts;

pub(super) fn fit(turns: Vec<Turn>, features: &TemplateFeatures) -> Vec<Turn> {
    let mut kept: Vec<Turn> = Vec::with_capacity(turns.len());
    let (mut follows_demoted, mut is_leading) = (false, true);
    for mut turn in turns {
        // With this, a turn may not move to the prompt's start, and spoil the engine's cache.
        let must_stay = turn.shift_remove("fallback_role").is_some_and(|role| role == "user");
        let places = if must_stay { features.keeps_system } else { features.shows_system };
        let is_system = has_role(&turn, "system") || has_role(&turn, "developer");
        is_leading &= is_system && places.first;
        let follows_answer =
            kept.last().is_some_and(|last| has_role(last, "assistant") || has_role(last, "tool"));
        let has_place = if follows_answer { places.after_answer } else { places.later };
        let demotes = is_system && !is_leading && !(has_place && places.first);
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
            Some(last) => append(last, turn),
            None => kept.push(turn),
        }
        follows_demoted = demotes;
    }
    kept
}

fn append(turn: &mut Turn, mut next: Turn) {
    let Some((content, more)) = turn.get_mut("content").zip(next.shift_remove("content")) else {
        return;
    };
    let more = match more {
        Value::Array(more) if more.iter().any(parts::is_image) => {
            if let Value::String(text) = content {
                text.push_str("\n\n");
            }
            parts::wrap(content);
            return content.as_array_mut().into_iter().for_each(|own| own.extend_from_slice(&more));
        }
        Value::Array(more) => parts::joined(&more),
        text => text.as_str().unwrap_or_default().to_owned(),
    };
    match content {
        Value::String(text) => text.extend(["\n\n", &more]),
        Value::Array(own) => own.push(parts::text(more)),
        _ => {}
    }
}
