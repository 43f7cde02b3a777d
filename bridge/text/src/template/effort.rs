//! `reasoning_effort`, in the terms that a template has for it.

use std::collections::HashSet;

use minijinja::Value;

use super::Context;

/// The words that templates have for it, by rank.
const LEVELS: [(&str, u8); 9] = [
    ("none", 0),
    ("no_think", 0),
    ("off", 0),
    ("minimal", 1),
    ("low", 2),
    ("medium", 3),
    ("high", 4),
    ("xhigh", 5),
    ("max", 6),
];
const SWITCHES: [&str; 3] = ["enable_thinking", "thinking", "reasoning"];
const VARIABLE: &str = "reasoning_effort";

#[derive(Default)]
pub(super) struct Efforts {
    reads_levels: bool,
    /// Empty if it takes any word.
    levels: Vec<(&'static str, u8)>,
    /// The variables that turn thinking on and off.
    switches: Vec<&'static str>,
}

impl Efforts {
    /// `render` gives a chat's prompt with one more variable.
    pub fn of(
        source: &str,
        variables: &HashSet<String>,
        render: impl Fn(&'static str, Value) -> Option<String>,
    ) -> Self {
        let is_switch = |name: &&'static str| {
            variables.contains(*name) && render(name, true.into()) != render(name, false.into())
        };
        let switches = SWITCHES.into_iter().filter(is_switch).collect();
        let reads_levels = variables.contains(VARIABLE);
        let takes_any = || {
            let prompt = render(VARIABLE, "probed_effort".into()).unwrap_or_default();
            prompt.to_lowercase().contains("probed_effort")
        };
        let is_known = |(level, _): &(&str, u8)| {
            ["'", "\""].iter().any(|quote| source.contains(&[quote, *level, quote].concat()))
                && render(VARIABLE, (*level).into()).is_some()
        };
        let has_levels = reads_levels && !takes_any();
        let levels = LEVELS.into_iter().filter(|level| has_levels && is_known(level)).collect();
        Self { reads_levels, levels, switches }
    }

    /// Variables that the job has set stay as they are.
    pub fn switch(&self, thinks: bool, context: &mut Context) {
        if !self.switches.iter().any(|name| context.contains_key(name)) {
            context.extend(self.switches.iter().map(|name| (*name, thinks.into())));
        }
    }

    /// Returns whether the template can tell this effort from others.
    pub fn apply(&self, effort: &str, context: &mut Context) -> bool {
        let rank = LEVELS.iter().find(|(level, _)| *level == effort).map(|(_, rank)| *rank);
        let turns_off = rank == Some(0) && !self.switches.is_empty();
        if turns_off || !self.reads_levels {
            self.switch(!turns_off, context);
        }
        // Only "none" may turn thinking off. Of two levels as near, the higher is taken.
        let nearest = rank.and_then(|rank| {
            let levels = self.levels.iter().filter(|(_, own)| *own > 0 || rank == 0);
            levels.min_by_key(|(level, own)| (own.abs_diff(rank), *own < rank, *level != effort))
        });
        if !turns_off || nearest.is_some_and(|(_, rank)| *rank == 0) {
            context.insert(VARIABLE, nearest.map_or(effort, |(level, _)| level).into());
        }
        self.reads_levels || turns_off
    }
}
