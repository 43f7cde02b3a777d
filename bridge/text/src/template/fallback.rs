//! A system turn with `"fallback_role": "user"` becomes user text where the template would refuse
//! it, drop it, or move it to the prompt's start and so spoil the engine's prefix cache.

use serde_json::{Map, Value, json};

use super::habits::Habits;

type Turn = Map<String, Value>;

pub(super) fn demote_system_turns(turns: Vec<Turn>, habits: &Habits) -> Vec<Turn> {
    let mut kept: Vec<Turn> = Vec::with_capacity(turns.len());
    let mut follows_demoted = false;
    for mut turn in turns {
        let is_taken =
            if kept.is_empty() { habits.keeps_first_system } else { habits.keeps_later_system };
        let may_demote = turn.shift_remove("fallback_role").is_some_and(|role| role == "user");
        let demotes = may_demote && has_role(&turn, "system") && !is_taken;
        if demotes {
            turn.insert("role".to_owned(), "user".into());
        }
        // Such templates also want the roles to alternate.
        let joins = has_role(&turn, "user") && (demotes || follows_demoted);
        match kept.last_mut().filter(|last| joins && has_role(last, "user")) {
            Some(last) => append(last, &turn),
            None => kept.push(turn),
        }
        follows_demoted = demotes;
    }
    kept
}

fn has_role(turn: &Turn, role: &str) -> bool {
    turn.get("role").is_some_and(|own| own == role)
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
