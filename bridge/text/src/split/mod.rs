//! Splits decoded text into reasoning, answer and tool calls, with one scanner for all formats.

mod calls;
mod draft;
mod edges;
mod header;
mod json;
mod marker;
mod near_misses;
mod object;
mod parts;
mod python;
mod reader;
mod scanner;
mod tags;
mod types;

use std::collections::BTreeMap;

use crate::format::{Framing, Parsers, ReasoningFormat, ToolFormat, harmony};
use header::Destination;
pub(crate) use parts::Part;
pub(crate) use scanner::Scanner;
pub(crate) use types::Types;

/// The most bytes in a tool's name, or in an argument's between tags.
pub(crate) const MAX_NAME_BYTES: usize = 256;
/// The most that waits to be understood: a call without its name yet, or a value without its type.
const MAX_HELD_BYTES: usize = 128 << 10;
/// More whitespace than this is not padding.
const MAX_PADDING_BYTES: usize = 256;

/// The types of a tool's arguments.
pub(crate) type Keys = BTreeMap<String, Types>;

/// What one job's answers may hold.
pub(crate) struct Syntax {
    pub reasoning: Option<&'static ReasoningFormat>,
    /// The answer comes in Harmony's messages.
    pub channels: bool,
    /// A Harmony message with a recipient is a call, and not text.
    pub recipients: bool,
    /// Empty if no marker opens a call.
    pub dialects: &'static [ToolFormat],
    pub framing: Framing,
    /// The prompt ends in the lead of the framing.
    pub is_led: bool,
    /// The types of each tool's arguments.
    pub tools: BTreeMap<String, Keys>,
    pub opening: Opening,
    /// A structural tag holds, under which no thought starts with a bracket.
    pub constrained: bool,
    /// The tag is for the job's own constraint on its answer, and not for a forced call.
    pub constrains_answer: bool,
}

impl Syntax {
    /// For a new turn with no constraint.
    pub fn new(parsers: &Parsers, tools: BTreeMap<String, Keys>) -> Self {
        let channels = parsers.has_channels();
        Self {
            reasoning: parsers.reasoning,
            channels,
            recipients: channels,
            dialects: if channels { &[] } else { parsers.dialects },
            framing: parsers.framing,
            is_led: false,
            tools,
            opening: Opening::Fresh,
            constrained: false,
            constrains_answer: false,
        }
    }
}

/// Where the prompt leaves the model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Opening {
    Fresh,
    /// The template has opened the reasoning.
    Thinking,
    /// The template has closed it.
    Answering,
    MidThought,
    MidAnswer,
}

impl Opening {
    /// `continued` is the text of the message that the prompt leaves unfinished.
    pub fn of(prompt: &str, continued: Option<&str>, format: Option<&ReasoningFormat>) -> Self {
        let continued = continued.unwrap_or_default().trim();
        let Some(ReasoningFormat { open, close, .. }) = format else {
            return if continued.is_empty() { Self::Fresh } else { Self::MidAnswer };
        };
        let prompt = prompt.trim_end();
        let before = prompt.strip_suffix(continued).unwrap_or(prompt).trim_end();
        let opened = before.ends_with(open) || continued.starts_with(open);
        if opened && !continued.contains(close) {
            if prompt.ends_with(open) { Self::Thinking } else { Self::MidThought }
        } else if prompt.ends_with(close) {
            Self::Answering
        } else if continued.is_empty() {
            Self::Fresh
        } else {
            Self::MidAnswer
        }
    }

    pub fn of_channels(prompt: &str) -> Self {
        let message = prompt.rsplit(harmony::START).next().unwrap_or_default();
        match message.split_once(harmony::MESSAGE) {
            Some((header, body)) if !body.contains(harmony::END) => match Destination::of(header) {
                Destination::Reasoning => Self::MidThought,
                _ => Self::MidAnswer,
            },
            _ => Self::Fresh,
        }
    }
}

pub(crate) fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '_' | '-' | '.' | ':' | '/')
}
