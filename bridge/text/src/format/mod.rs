//! How model families write their reasoning and their tool calls, as rows of data.

mod bare_call;
mod grammar;
mod reasoning;
mod shapes;
mod tools;

use crate::model::LoadError;
pub(crate) use bare_call::bare_call;
pub(crate) use grammar::{Grammar, schema_of};
pub(crate) use reasoning::{ReasoningFormat, harmony};
pub(crate) use shapes::PADDING;
pub(crate) use tools::{Body, Ids, Tags, ToolFormat};

/// The value of a flag that turns its parser off.
const NONE: &str = "none";

/// What `--tool-parser` takes.
pub fn tool_parser_names() -> Vec<&'static str> {
    names(tools::FORMATS.iter().map(|format| format.name))
}

/// What `--reasoning-parser` takes.
pub fn reasoning_parser_names() -> Vec<&'static str> {
    names(reasoning::FORMATS.iter().map(|format| format.name))
}

fn names(rows: impl Iterator<Item = &'static str>) -> Vec<&'static str> {
    let mut names: Vec<_> = rows.collect();
    names.sort_unstable();
    names.dedup();
    names.push(NONE);
    names
}

/// The formats that a model writes.
#[derive(Clone, Copy)]
pub(crate) struct Parsers {
    pub tools: Option<&'static ToolFormat>,
    pub reasoning: Option<&'static ReasoningFormat>,
}

impl Parsers {
    /// `evidence` is a chat template's source, and what it renders for a sample call.
    pub fn detect(evidence: &str) -> Self {
        let shows = |sign: &&str| evidence.contains(sign);
        Self {
            tools: tools::FORMATS.iter().find(|format| format.signs.iter().any(shows)),
            reasoning: reasoning::FORMATS.iter().find(|format| format.signs.iter().any(shows)),
        }
    }

    pub fn overridden(
        mut self,
        tools: Option<&str>,
        reasoning: Option<&str>,
    ) -> Result<Self, LoadError> {
        let check = |flag, name: Option<&str>, known: Vec<&str>| match name {
            Some(name) if !known.contains(&name) => {
                Err(LoadError::new(flag, format!("{name:?} is not one of {}", known.join(", "))))
            }
            _ => Ok(()),
        };
        check("--tool-parser", tools, tool_parser_names())?;
        check("--reasoning-parser", reasoning, reasoning_parser_names())?;

        // Harmony is one format for both.
        let implied = [tools, reasoning].into_iter().flatten().find(|name| *name == harmony::NAME);
        if let Some(name) = tools.or(implied) {
            let detected = self.tools.filter(|format| format.name == name);
            self.tools = detected.or(tools::FORMATS.iter().find(|format| format.name == name));
        }
        if let Some(name) = implied.or(reasoning) {
            self.reasoning = reasoning::FORMATS.iter().find(|format| format.name == name);
        }
        if self.has_channels() && self.names() != [harmony::NAME; 2] {
            let [tools, reasoning] = self.names();
            let problem = format!(
                "harmony is one format for both, so {tools} and {reasoning} don't go together: to \
                 turn it off, set both flags"
            );
            return Err(LoadError::new("--tool-parser and --reasoning-parser", problem));
        }
        Ok(self)
    }

    pub fn names(&self) -> [&'static str; 2] {
        [self.tools.map_or(NONE, |row| row.name), self.reasoning.map_or(NONE, |row| row.name)]
    }

    /// Whether the answer comes in Harmony's messages.
    pub fn has_channels(&self) -> bool {
        self.names().contains(&harmony::NAME)
    }
}
