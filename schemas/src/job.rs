use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use crate::parse::{unless_off, whole, whole_unless_off};
use crate::{EncodingFormat, FinishReason, JsonSchema, Message, ResponseFormat, StructuredOutputs};

/// Which of a model's subjects a job goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
pub enum JobKind {
    /// `messages`, rendered by the model's chat template.
    Chat,
    /// A `prompt`, continued as it is.
    Completion,
    /// An `input`, each item of which becomes a vector.
    Embedding,
}

impl JobKind {
    /// Every kind that this version knows.
    pub const ALL: &[Self] = &[Self::Chat, Self::Completion, Self::Embedding];

    /// The kind's token in a subject.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::Completion => "completion",
            Self::Embedding => "embedding",
        }
    }
}

/// An OpenAI chat, completion or embedding request, with a few more fields. `null` means unset.
// Whole numbers are all `i64`, so that -1 is answered with the field's range and not a type's.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(expecting = "a JSON object")]
#[schemars(transform = describe_other_fields)]
#[non_exhaustive]
pub struct Job {
    /// If set, it must be the model that the subject names.
    pub model: Option<String>,
    /// Answer with a stream of frames, not one `result`.
    pub stream: Option<bool>,

    /// Chat: the conversation.
    pub messages: Option<Vec<Message>>,
    /// Chat: the tools that the model may call, in OpenAI's form.
    pub tools: Option<Vec<Value>>,
    /// Chat: which tool to call, in OpenAI's form.
    pub tool_choice: Option<Value>,
    /// Chat: whether an answer may hold several calls.
    pub parallel_tool_calls: Option<bool>,
    /// Chat: passed to the template under this name.
    pub reasoning_effort: Option<String>,
    /// Chat: send the model's reasoning. True unless set. The model reasons either way.
    pub include_reasoning: Option<bool>,
    /// Chat: more variables for the template.
    pub chat_template_kwargs: Option<Map<String, Value>>,
    /// Chat: go on with the last message, and do not open a new one.
    pub continue_final_message: Option<bool>,
    /// Chat: open the assistant's turn after the last message. True unless set.
    pub add_generation_prompt: Option<bool>,
    /// Chat: read a special token's spelling in a message or a tool as that token, and not as text.
    pub trust_special_tokens: Option<bool>,
    /// Chat: how many alternatives to report for each token.
    #[serde(default, deserialize_with = "whole")]
    pub top_logprobs: Option<i64>,

    /// Completion: what to continue.
    pub prompt: Option<Prompt>,
    /// Completion: send the prompt back first, with its logprobs if those are asked for.
    pub echo: Option<bool>,

    /// Embedding: a text or token ids, or a list of up to 2,048 of either.
    pub input: Option<Prompt>,
    /// Embedding: keep only so many of a vector's first numbers, scaled to length 1.
    #[serde(default, deserialize_with = "whole")]
    pub dimensions: Option<i64>,
    /// Embedding: how vectors are written. `float` unless set.
    pub encoding_format: Option<EncodingFormat>,

    /// A bool for a chat; the number of alternatives for a completion.
    pub logprobs: Option<Logprobs>,
    /// Send the prompt's logprobs in a `prompt` frame, each with this many alternatives.
    #[serde(default, deserialize_with = "whole_unless_off")]
    pub prompt_logprobs: Option<i64>,
    /// Cut a longer prompt to this many tokens. -1 is the most that leave room for an answer.
    #[serde(default, deserialize_with = "whole_unless_off")]
    pub truncate_prompt_tokens: Option<i64>,
    /// The end of the prompt that is cut off. Unset, it is `left`, or `right` for an embedding job.
    pub truncation_side: Option<String>,
    /// Only a tenant's jobs with the same salt share an engine's cache.
    #[serde(default, deserialize_with = "unless_off")]
    pub cache_salt: Option<String>,
    /// The most tokens in a choice. Unset: the rest of the context for a chat, 16 for a completion.
    #[serde(default, deserialize_with = "whole")]
    pub max_tokens: Option<i64>,
    /// Another name for `max_tokens`.
    #[serde(default, deserialize_with = "whole")]
    pub max_completion_tokens: Option<i64>,
    /// Nothing but the token limit ends a choice within this many tokens.
    #[serde(default, deserialize_with = "whole")]
    pub min_tokens: Option<i64>,
    /// Choices for each prompt.
    #[serde(default, deserialize_with = "whole")]
    pub n: Option<i64>,
    /// Sample `i` of each prompt is seeded with `seed + i`.
    #[serde(default, deserialize_with = "whole")]
    pub seed: Option<i64>,
    /// 0 to 2; 0 is greedy.
    pub temperature: Option<f64>,
    /// 0 to 1; 0 leaves only the likeliest token.
    pub top_p: Option<f64>,
    /// 0 and -1 turn it off.
    #[serde(default, deserialize_with = "whole")]
    pub top_k: Option<i64>,
    /// 0 to 1.
    pub min_p: Option<f64>,
    /// -2 to 2.
    pub frequency_penalty: Option<f64>,
    /// -2 to 2.
    pub presence_penalty: Option<f64>,
    /// 0.01 to 100; 1 turns it off.
    pub repetition_penalty: Option<f64>,
    /// From token id, in decimal, to a bias of -100 to 100.
    pub logit_bias: Option<BTreeMap<String, f64>>,
    /// The only tokens that may be sampled.
    #[serde(default, deserialize_with = "unless_off")]
    pub allowed_token_ids: Option<Vec<u32>>,
    /// Words whose last token is never sampled after their others.
    #[serde(default, deserialize_with = "unless_off")]
    pub bad_words: Option<Vec<String>>,
    /// Text that ends a choice.
    pub stop: Option<Stop>,
    /// Tokens that end a choice.
    pub stop_token_ids: Option<Vec<u32>>,
    /// Go on past the model's end-of-sequence tokens.
    pub ignore_eos: Option<bool>,
    /// Keep the stop string, or the stop token's text, in the answer.
    pub no_stop_trim: Option<bool>,
    /// Another name for `no_stop_trim`.
    pub include_stop_str_in_output: Option<bool>,
    /// Leave special tokens out of the text. True unless set.
    pub skip_special_tokens: Option<bool>,
    /// Send the prompt's ids in a `prompt` frame.
    pub return_token_ids: Option<bool>,
    /// Write each logprob's `token` as `token_id:N`.
    pub return_tokens_as_token_ids: Option<bool>,
    /// Report the model's hidden states.
    pub return_hidden_states: Option<bool>,

    /// A constraint, in OpenAI's form. A job takes at most one constraint.
    pub response_format: Option<ResponseFormat>,
    /// A constraint: JSON that fits this schema.
    pub json_schema: Option<JsonSchema>,
    /// A constraint: text that matches this regular expression.
    pub regex: Option<String>,
    /// A constraint: text that fits this grammar.
    pub ebnf: Option<String>,
    /// A constraint, in vLLM's form.
    pub structured_outputs: Option<StructuredOutputs>,

    /// Ends the job with a 504 after this long. Without `stream`, ten minutes unless set.
    #[serde(default, deserialize_with = "whole")]
    pub timeout_ms: Option<i64>,
    /// Among waiting jobs, the lowest goes first. 0 unless set.
    #[serde(default, deserialize_with = "whole")]
    pub priority: Option<i64>,
    /// The `id` of the answer.
    pub job_id: Option<String>,
    /// A worker with another fingerprint refuses the job with a 409.
    pub fingerprint: Option<String>,
    /// Aborts the job with a 408 unless a `renew` comes this often.
    #[serde(default, deserialize_with = "whole")]
    pub lease_ms: Option<i64>,
    /// What the caller has from an earlier attempt. The worker sends only the rest.
    pub resume: Option<Vec<Resumed>>,

    /// Every other field. A worker accepts it, warns of it or refuses it.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// These two stay in `Job::other`, where programs already put them.
fn describe_other_fields(schema: &mut schemars::Schema) {
    let Some(Value::Object(fields)) = schema.get_mut("properties") else { return };
    for (name, description) in [
        ("prompt_cache_key", "Jobs that share one go to the same engine, as load allows."),
        ("service_tier", "`flex` runs the job on spare capacity, where it gives way to others."),
    ] {
        fields.insert(name.into(), serde_json::json!({"description": description}));
    }
}

/// What a caller already has of one choice. Its `prompt` frames are not sent again.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(expecting = "an object with `index` and `token_ids`")]
#[non_exhaustive]
pub struct Resumed {
    /// The choice, or an input whose vector has come.
    pub index: i64,
    /// The ids of all its deltas so far.
    #[serde(default)]
    pub token_ids: Vec<u32>,
    /// Set if it has finished. The ids alone tell that too, unless the engine ended it early.
    pub finish_reason: Option<FinishReason>,
}

impl Job {
    /// The most bytes that a job's body may have.
    pub const MAX_BYTES: usize = 32 << 20;

    /// A chat job.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { messages: Some(messages.into_iter().collect()), ..Self::default() }
    }

    /// A completion job.
    pub fn completion(prompt: impl Into<Prompt>) -> Self {
        Self { prompt: Some(prompt.into()), ..Self::default() }
    }

    /// An embedding job. Each input is a text, or token ids.
    pub fn embedding(inputs: impl IntoIterator<Item = impl Into<PromptItem>>) -> Self {
        let input = Prompt::Many(inputs.into_iter().map(Into::into).collect());
        Self { input: Some(input), ..Self::default() }
    }

    /// OpenAI's `prompt_cache_key`. Jobs that share one go to the same engine, as load allows.
    pub fn cache_key(&self) -> Option<&str> {
        self.other.get("prompt_cache_key")?.as_str().filter(|key| !key.is_empty())
    }

    /// Whether its `service_tier` is `flex`: it runs on spare capacity, and gives way to other jobs.
    pub fn is_flex(&self) -> bool {
        self.other.get("service_tier").is_some_and(|tier| tier == "flex")
    }

    /// Without `messages`, a completion if the job has a `prompt`, or else an embedding if it has an
    /// `input`. Any other job is a chat.
    pub fn kind(&self) -> JobKind {
        match (&self.messages, &self.prompt, &self.input) {
            (None, Some(_), _) => JobKind::Completion,
            (None, None, Some(_)) => JobKind::Embedding,
            _ => JobKind::Chat,
        }
    }
}

/// One prompt or several, as text or as token ids.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Prompt {
    /// One prompt.
    One(PromptItem),
    /// Several, each with `n` choices.
    Many(Vec<PromptItem>),
}

impl Prompt {
    /// The prompts, however they were written.
    pub fn as_slice(&self) -> &[PromptItem] {
        match self {
            Self::One(item) => std::slice::from_ref(item),
            Self::Many(items) => items,
        }
    }
}

/// One prompt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum PromptItem {
    /// Text, which the worker tokenizes.
    Text(String),
    /// Ids, which reach the engine as they are.
    TokenIds(Vec<u32>),
}

impl From<&str> for PromptItem {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<String> for PromptItem {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Vec<u32>> for PromptItem {
    fn from(ids: Vec<u32>) -> Self {
        Self::TokenIds(ids)
    }
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::One(PromptItem::Text(text))
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self::One(PromptItem::TokenIds(ids))
    }
}

/// The `logprobs` field, whose type depends on the job's kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "expected a bool for a chat, or a whole number for a completion")]
#[non_exhaustive]
pub enum Logprobs {
    /// For a chat.
    Enabled(bool),
    /// For a completion. 0 gives the sampled token's logprob alone.
    Top(i64),
}

/// One stop string or several.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
#[non_exhaustive]
pub enum Stop {
    /// One.
    One(String),
    /// Several.
    Many(Vec<String>),
}

impl Stop {
    /// The strings, however they were written.
    pub fn as_slice(&self) -> &[String] {
        match self {
            Self::One(stop) => std::slice::from_ref(stop),
            Self::Many(stops) => stops,
        }
    }
}
