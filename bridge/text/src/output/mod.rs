//! Token ids to events: decoding, splitting, stops and logprobs.

mod answer;
mod call_ids;
mod choice;
mod decoder;
mod echo;
mod hidden;
mod logprobs;
mod stops;
mod strict;
mod vectors;

use std::collections::BTreeSet;

pub(crate) use call_ids::{CallIds, short_id};
pub use choice::Choice;
pub(crate) use echo::decode;
pub(crate) use stops::StopString;
pub use strict::StrictCalls;
pub(crate) use strict::StrictTools;
pub(crate) use vectors::VectorForm;

/// The longest that one byte of text gets in JSON: `\u0000`.
const JSON_BYTES_PER_BYTE: usize = 6;
/// The longest that an id gets in a JSON list.
const JSON_BYTES_PER_ID: usize = 11;
/// The keys, index and id of a tool call's piece.
const JSON_BYTES_PER_CALL: usize = 128;
/// The longest that a float gets in a JSON list.
const JSON_BYTES_PER_FLOAT: usize = 17;

/// How a job wants its tokens turned into an answer.
pub(crate) struct Rules {
    pub stops: Vec<StopString>,
    pub stop_token_ids: BTreeSet<u32>,
    /// The stop string, or the stop token's text, stays in the answer.
    pub keep_stop: bool,
    pub ignore_eos: bool,
    pub min_tokens: u32,
    pub skip_special_tokens: bool,
    /// The answer is a text of its own, and does not carry on from the prompt's last word.
    pub opens_text: bool,
    /// How many alternatives go with each token's logprob.
    pub logprobs: Option<u32>,
    /// The same, for the prompt's tokens.
    pub prompt_logprobs: Option<u32>,
    pub tokens_as_ids: bool,
    pub echo: bool,
    pub return_prompt_ids: bool,
    pub hidden_states: bool,
    pub include_reasoning: bool,
    pub parallel_calls: bool,
    /// Set for an embedding job, each of whose inputs is a choice with a vector and no tokens.
    pub vectors: Option<VectorForm>,
}
