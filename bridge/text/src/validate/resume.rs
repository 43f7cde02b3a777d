//! `resume`: what the caller already has of each choice.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use inferry_generation::Sampling;
use inferry_schemas::{FinishReason, JobError, Resumed};

use super::check::{invalid, unsupported};
use crate::Guide;
use crate::output::Choice;
use crate::plan::{Earlier, Plan};

const FIELD: &str = "resume";

pub(super) fn earlier(
    plan: &Plan,
    entries: &[Resumed],
) -> Result<BTreeMap<usize, Earlier>, JobError> {
    let mut found = BTreeMap::new();
    let Sampling { constraint, allowed_token_ids, bad_words, .. } = &*plan.sampling;
    let start = LazyCell::new(|| {
        constraint.as_ref().map(|it| match allowed_token_ids.is_empty() && bad_words.is_empty() {
            true => plan.model.guide(it),
            // The worker picks some tokens by itself, and knows only the grammar.
            false => Err("it comes with allowed_token_ids or bad_words".to_owned()),
        })
    });
    for entry in entries {
        let count = plan.choice_count();
        let index = usize::try_from(entry.index).ok().filter(|&index| index < count);
        let index = index.ok_or_else(|| {
            invalid(FIELD, format!("index must be from 0 to {}, not {}", count - 1, entry.index))
        })?;
        if plan.rules.hidden_states && !entry.token_ids.is_empty() {
            return Err(cannot_go_on("the engine would send the earlier hidden states again"));
        }
        let (mut earlier, is_finished) = check_ids(plan, index, entry)
            .map_err(|problem| invalid(FIELD, format!("choice {index}: {problem}")))?;
        if !is_finished
            && !earlier.ids.is_empty()
            && let Some(start) = &*start
        {
            earlier.guide =
                match (guide(start, &earlier.ids), plan.constraint_field.unwrap_or_default()) {
                    (Ok(guide), _) => Some(guide),
                    // Strict calls are checked at their end all the same.
                    (Err(_), "tools") => None,
                    (Err(cause), field) => {
                        return Err(cannot_go_on(&format!(
                            "the worker can't follow {field} ({cause})"
                        )));
                    }
                };
        }
        if found.insert(index, earlier).is_some() {
            return Err(invalid(FIELD, format!("choice {index} is listed twice")));
        }
    }
    Ok(found)
}

fn cannot_go_on(problem: &str) -> JobError {
    unsupported(FIELD, format!("{problem}, so the job can only start again"))
}

/// The constraint's state after `ids`. `start` is its state before any.
fn guide(start: &Result<Guide, String>, ids: &[u32]) -> Result<Guide, String> {
    let mut guide = start.clone()?;
    match ids.iter().position(|&id| !guide.accept(id)) {
        Some(at) => Err(format!("token {at} does not fit it")),
        None => Ok(guide),
    }
}

/// Also returns whether the choice is finished.
fn check_ids(plan: &Plan, index: usize, entry: &Resumed) -> Result<(Earlier, bool), String> {
    let (ids, most) = (&entry.token_ids, plan.prompt(index).max_tokens as usize);
    if plan.rules.vectors.is_some() {
        let has_come = Earlier { ids: Vec::new(), finish: Some(FinishReason::Stop), guide: None };
        return ids
            .is_empty()
            .then_some((has_come, true))
            .ok_or("an input has no token_ids".into());
    } else if ids.len() > most {
        return Err(format!("the job allows {most} tokens, not {}", ids.len()));
    }
    plan.model.vocabulary.check_resumed(ids)?;
    let earlier = Earlier { ids: ids.clone(), finish: entry.finish_reason, guide: None };
    let mut choice = Choice::new(plan, index, usize::MAX);
    match choice.catch_up(&earlier) {
        read if read < ids.len() => {
            Err(format!("it ends at token {read}, yet has {} tokens", ids.len()))
        }
        _ => Ok((earlier, choice.is_finished())),
    }
}
