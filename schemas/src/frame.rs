use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{Answer, Embedding, JobError, Logprob};

/// One message of a reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Frame {
    /// What the frame says.
    #[serde(flatten)]
    pub event: Event,
    /// Counts from 0 with no gap. A `ping` is not counted, and has the next frame's.
    pub seq: u64,
}

impl Frame {
    /// The frame that carries `event` at position `seq`.
    pub fn new(seq: u64, event: Event) -> Self {
        Self { event, seq }
    }
}

/// A frame's `type`, and the fields that go with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// First, once the job is valid and admitted.
    Start(Start),
    /// A choice's prompt, before its deltas.
    Prompt(PromptEcho),
    /// The next tokens of a choice.
    Delta(Delta),
    /// A sign of life after a second of silence.
    Ping(Ping),
    /// Last, when every choice has finished.
    Done(Done),
    /// Last, in place of `done`.
    Error(JobError),
    /// The whole answer, to a job without `stream`.
    Result(Answer),
    /// One input's vector. They come in any order.
    Embedding(Embedding),
    /// A type from a newer worker. It counts in `seq`.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

/// The `start` frame.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Start {
    /// The job's `job_id`, else `chatcmpl-`, `cmpl-` or `embd-` and a UUIDv7.
    pub id: String,
    /// The model's name.
    pub model: String,
    /// A hash of the tokenizer, the chat template and the weights.
    pub fingerprint: String,
    /// The worker's id, as in service discovery.
    pub worker: String,
    /// The subject that takes this job's control messages.
    pub control: String,
    /// What the worker did not use as it was sent.
    pub warnings: Vec<String>,
}

/// The `prompt` frame.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct PromptEcho {
    /// The choice.
    pub index: u32,
    /// With `echo`, the prompt's text.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub text: String,
    /// The prompt's ids.
    #[serde(default)]
    pub token_ids: Vec<u32>,
    /// With `prompt_logprobs`, or with `echo` and `logprobs`, one for each id.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<Logprob>,
    /// True on all but the last piece of a prompt that was split to fit the server's limit.
    #[serde(default)]
    pub more: bool,
}

/// The `delta` frame.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Delta {
    /// The choice: prompt × `n` + sample.
    pub index: u32,
    /// The answer's text that these ids release.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub text: String,
    /// The reasoning that these ids release.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    /// The pieces of tool calls that these ids release.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCallPiece>,
    /// The sampled tokens, up to and including the one that ends the choice.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub token_ids: Vec<u32>,
    /// If asked for, one for each id.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<Logprob>,
    /// Set on the choice's last delta.
    pub finish_reason: Option<FinishReason>,
    /// The stop string or stop token that ended the choice.
    pub matched_stop: Option<MatchedStop>,
    /// A vector for each position that the engine reports.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hidden_states: Vec<Vec<f32>>,
}

/// A tool call, or a piece of one, in OpenAI's form.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct ToolCallPiece {
    /// The call's position in its choice.
    pub index: u32,
    /// Set on the call's first piece.
    pub id: Option<String>,
    /// The function's name and arguments.
    #[serde(default)]
    pub function: FunctionPiece,
}

/// The `function` of a tool call.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct FunctionPiece {
    /// Set on the call's first piece.
    pub name: Option<String>,
    /// The pieces join to the arguments' JSON.
    #[serde(default)]
    pub arguments: String,
}

/// Why a choice ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// An end-of-sequence token, a stop token or a stop string.
    Stop,
    /// The token limit.
    Length,
    /// The model called tools.
    ToolCalls,
    /// The caller cancelled the job.
    Cancelled,
    /// A reason from a newer worker.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

/// The job's own stop that ended a choice. An end-of-sequence token is not one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum MatchedStop {
    /// One of `stop`.
    Text(String),
    /// One of `stop_token_ids`.
    TokenId(u32),
}

/// The `ping` frame.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Ping {
    /// The subject that takes this job's control messages.
    pub control: String,
}

/// The `done` frame.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Done {
    /// The whole job's token counts.
    pub usage: Usage,
}

/// A job's token counts.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// Each prompt counts once, whatever `n`.
    pub prompt_tokens: u64,
    /// The number of ids in all deltas.
    pub completion_tokens: u64,
    /// The prompt tokens that the engine had cached.
    pub cached_tokens: u64,
    /// The completion tokens that were reasoning.
    pub reasoning_tokens: u64,
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        let Self { prompt_tokens, completion_tokens, cached_tokens, reasoning_tokens } = other;
        self.prompt_tokens += prompt_tokens;
        self.completion_tokens += completion_tokens;
        self.cached_tokens += cached_tokens;
        self.reasoning_tokens += reasoning_tokens;
    }
}
