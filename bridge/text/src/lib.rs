//! Prompts in, frames out, with no I/O.
//!
//! A [`Model`] checks a job once and lowers it to a [`Plan`]. The plan gives each choice a
//! [`Generation`](inferry_generation::Generation) for the engine, and a [`Choice`] that turns the
//! engine's steps into events.

mod deep;
mod first_bytes;
mod format;
mod guide;
mod learn;
mod model;
mod output;
mod plan;
mod split;
mod template;
mod validate;

pub use format::{reasoning_parser_names, tool_parser_names};
pub use guide::Guide;
pub use model::{FILE_NAMES, Files, LoadError, Model, ModelOptions, TOKENIZER_FILES};
pub use output::Choice;
pub use output::StrictCalls;
pub use plan::Plan;
pub use validate::{Checked, check_values, invalid, limits, whole_in};
