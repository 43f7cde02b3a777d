//! `resume`: what the caller already has of each choice.

use std::collections::BTreeMap;

use inferry_schemas::{JobError, Resumed};

use super::check::{invalid, unsupported};
use crate::output::Choice;
use crate::plan::{Earlier, Plan};

const FIELD: &str = "resume";

pub(super) fn earlier(
    plan: &Plan,
    entries: &[Resumed],
) -> Result<BTreeMap<usize, Earlier>, JobError> {
    let mut found = BTreeMap::new();
    for entry in entries {
        let count = plan.choice_count();
        let index = usize::try_from(entry.index).ok().filter(|&index| index < count);
        let index = index.ok_or_else(|| {
            invalid(FIELD, format!("index must be from 0 to {}, not {}", count - 1, entry.index))
        })?;
        check_continuable(plan, entry)?;
        let earlier = check_ids(plan, index, entry)
            .map_err(|problem| invalid(FIELD, format!("choice {index}: {problem}")))?;
        if found.insert(index, earlier).is_some() {
            return Err(invalid(FIELD, format!("choice {index} is listed twice")));
        }
    }
    Ok(found)
}

fn check_continuable(plan: &Plan, entry: &Resumed) -> Result<(), JobError> {
    let problem = match plan.constraint_field {
        Some(field) if !entry.token_ids.is_empty() => {
            format!("the engine's state under {field} is lost")
        }
        _ if plan.rules.hidden_states && !entry.token_ids.is_empty() => {
            "the engine would send the earlier hidden states again".to_owned()
        }
        _ => return Ok(()),
    };
    Err(unsupported(FIELD, format!("{problem}, so the job can only start again")))
}

fn check_ids(plan: &Plan, index: usize, entry: &Resumed) -> Result<Earlier, String> {
    let (ids, most) = (&entry.token_ids, plan.prompt(index).max_tokens as usize);
    if ids.len() > most {
        return Err(format!("the job allows {most} tokens, not {}", ids.len()));
    }
    plan.model.vocabulary.check_resumed(ids)?;
    let earlier = Earlier { ids: ids.clone(), finish: entry.finish_reason };
    match Choice::new(plan, index, usize::MAX).catch_up(&earlier) {
        read if read < ids.len() => {
            Err(format!("it ends at token {read}, yet has {} tokens", ids.len()))
        }
        _ => Ok(earlier),
    }
}
