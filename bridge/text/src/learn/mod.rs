//! A template that renders an earlier call shows how the model writes one. At load, sample turns
//! are rendered, rows are derived from how they differ, and each is proved by reading them back.
//!
//! A learnt format that equals a named one takes its name, and so also reads its other dialects. If a
//! template renders no earlier reasoning, the first named pair of markers that it mentions is taken. A new
//! way to spell arguments needs a `Body` in `format/row.rs`, and a way to recognise it in `body.rs`.

mod body;
mod common;
mod derive;
mod proof;
mod samples;

use crate::format::named::{CALLS, LEARNT, MENTIONS, NONE, REASONING};
use crate::format::{
    Framing, Parsers, ReasoningFormat, ToolFormat, harmony, reasoning_parser_names,
    tool_parser_names,
};
use crate::model::LoadError;
use crate::template::Templates;
use derive::Derived;
use proof::Proof;
use samples::Samples;

/// What a model's template says of its formats.
#[derive(Default)]
pub(crate) struct Learnt {
    pub parsers: Parsers,
    /// The derived row for calls, if that is proved, with no help from a named one.
    own_calls: Option<ToolFormat>,
    own_reasoning: Option<&'static ReasoningFormat>,
    own_framing: Framing,
    pub renders_calls: bool,
    /// The template writes calls too loosely to prove the format that they look like.
    pub is_loose: bool,
}

impl Learnt {
    /// `turn_ends` spell the tokens at which the engine stops.
    pub fn of(templates: &Templates, turn_ends: &[&str]) -> Self {
        let mentions = |marker: &str| templates.sources().any(|source| source.contains(marker));
        let samples = Samples::of(templates.for_tools());
        let mentioned = REASONING.iter().find(|row| mentions(row.open) || mentions(row.close));
        let mentioned_reasoning = mentioned.filter(|row| row.name != harmony::NAME);
        let derived = Derived::of(&samples, mentioned_reasoning, turn_ends);
        let proof = Proof::new(&samples, &derived);
        let reads = |parsers: &Parsers| proof.holds(parsers);

        let channels = Parsers {
            dialects: named(harmony::NAME),
            reasoning: REASONING.first(),
            ..Parsers::default()
        };
        let told = MENTIONS.iter().find(|(marker, _)| mentions(marker));
        // To print a call's JSON as the API has it, without the tags it asks for, shows no format.
        let only_echoes = |call: &String| {
            call.contains(r#""function": {"#) && told.is_some_and(|(it, _)| !call.contains(it))
        };
        let renders_calls = samples.one_call.as_ref().is_some_and(|call| !only_echoes(call));
        let has_channels = mentions(harmony::FINAL) && (!renders_calls || reads(&channels));

        let Derived { reasoning, framing, .. } = derived;
        let with = |dialects| Parsers { dialects, reasoning, framing };
        let own_calls = derived.calls.filter(|&row| renders_calls && reads(&with(dialects([row]))));
        let mut names = tool_parser_names().into_iter().filter(|name| *name != harmony::NAME);
        let twin = match renders_calls {
            true => names.find(|name| reads(&with(named(name)))),
            false => told.map(|(_, name)| *name),
        };
        let others = CALLS.iter().filter(|row| Some(row.name) == twin).copied();
        // The named rows know what one sample can't show.
        let first = own_calls.map(|own| match others.clone().next() {
            Some(twin) if samples.two_calls.is_none() => ToolFormat {
                name: twin.name,
                separator: twin.separator,
                short_ids: twin.short_ids,
                ..own
            },
            Some(twin) => ToolFormat { name: twin.name, short_ids: twin.short_ids, ..own },
            None => own,
        });
        let is_channels = has_channels || twin == Some(harmony::NAME);
        let parsers =
            if is_channels { channels } else { with(dialects(first.into_iter().chain(others))) };
        let is_loose = renders_calls
            && parsers.tools().is_some()
            && !Proof::of_commas(&samples, &derived).holds(&parsers);
        Self {
            parsers,
            own_calls,
            own_reasoning: reasoning,
            own_framing: framing,
            renders_calls,
            is_loose,
        }
    }

    /// The formats under `--tool-parser` and `--reasoning-parser`.
    pub fn overridden(
        &self,
        tools: Option<&str>,
        reasoning: Option<&str>,
    ) -> Result<Parsers, LoadError> {
        let check = |flag, name: Option<&str>, known: Vec<&str>| match name {
            Some(name) if !known.contains(&name) => {
                Err(LoadError::new(flag, format!("{name:?} is not one of {}", known.join(", "))))
            }
            _ => Ok(()),
        };
        check("--tool-parser", tools, tool_parser_names())?;
        check("--reasoning-parser", reasoning, reasoning_parser_names())?;

        let mut parsers = self.parsers;
        let [found_tools, found_reasoning] = parsers.names();
        // Harmony is one format for both.
        let implied = [tools, reasoning].into_iter().flatten().find(|name| *name == harmony::NAME);
        match tools.or(implied) {
            Some(LEARNT) => {
                (parsers.dialects, parsers.framing) = (dialects(self.own_calls), self.own_framing)
            }
            Some(name) if name != found_tools => parsers.dialects = named(name),
            _ => {}
        }
        match implied.or(reasoning) {
            Some(LEARNT) => parsers.reasoning = self.own_reasoning,
            Some(name) if name != found_reasoning => {
                parsers.reasoning = REASONING.iter().find(|row| row.name == name);
            }
            _ => {}
        }
        if [tools, reasoning] == [Some(NONE); 2] || parsers.has_channels() {
            parsers.framing = Framing::default();
        }
        if parsers.has_channels() && parsers.names() != [harmony::NAME; 2] {
            let [tools, reasoning] = parsers.names();
            let problem = format!(
                "harmony is one format for both, so {tools} and {reasoning} don't go together: to \
                 turn it off, set both flags"
            );
            return Err(LoadError::new("--tool-parser and --reasoning-parser", problem));
        }
        Ok(parsers)
    }
}

fn named(name: &str) -> &'static [ToolFormat] {
    dialects(CALLS.iter().filter(|row| row.name == name).copied())
}

fn dialects(rows: impl IntoIterator<Item = ToolFormat>) -> &'static [ToolFormat] {
    let mut rows = Vec::from_iter(rows);
    rows.extend(rows.clone().into_iter().flat_map(ToolFormat::shortened));
    rows.leak()
}

/// `text` without the tags and words that `other` ends in too.
pub(crate) fn without_end<'a>(text: &'a str, other: &str) -> &'a str {
    common::split_end(text, other).0
}

/// A model is loaded once, so its markers live as long as the named rows do.
fn keep(marker: &str) -> &'static str {
    marker.to_owned().leak()
}
