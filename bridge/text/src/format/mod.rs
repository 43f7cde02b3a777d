//! How a model writes its reasoning and its tool calls, as rows of data for the scanner.

mod arguments;
mod bare_call;
mod grammar;
pub(crate) mod named;
mod row;
mod shapes;

pub(crate) use bare_call::bare_call;
pub(crate) use grammar::{Grammar, schema_of};
pub(crate) use named::harmony;
pub use named::{reasoning_parser_names, tool_parser_names};
pub(crate) use row::{
    Body, Framing, Literal, NAME, Object, ReasoningFormat, Tags, ToolFormat, WORD, has_tag, pieces,
};
pub(crate) use shapes::PADDING;

/// The formats that a model writes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Parsers {
    /// Its own way to write calls, then others that the scanner reads too. Empty if it is unknown.
    pub dialects: &'static [ToolFormat],
    pub reasoning: Option<&'static ReasoningFormat>,
    pub framing: Framing,
}

impl Parsers {
    pub fn tools(&self) -> Option<&'static ToolFormat> {
        self.dialects.first()
    }

    pub fn names(&self) -> [&'static str; 2] {
        [self.tools().map(|row| row.name), self.reasoning.map(|row| row.name)]
            .map(|name| name.unwrap_or(named::NONE))
    }

    /// Whether the answer comes in Harmony's messages.
    pub fn has_channels(&self) -> bool {
        self.names().contains(&harmony::NAME)
    }
}
