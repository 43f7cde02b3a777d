use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use crate::{ErrorKind, Job, JobError, parse};

/// What a worker's tokenizer can be asked. Each has a subject of its own, and needs no engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TokenizerQuery {
    /// A [`Tokenize`], answered with [`Tokens`].
    Tokenize,
    /// A [`Detokenize`], answered with [`Detokenized`].
    Detokenize,
    /// Any body, answered with [`TokenizerInfo`].
    Info,
}

impl TokenizerQuery {
    /// The query's token in a subject.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Tokenize => "tokenize",
            Self::Detokenize => "detokenize",
            Self::Info => "tokenizer_info",
        }
    }
}

/// The body of vLLM's `/tokenize`.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Tokenize {
    /// One text as its `prompt`, or a chat's `messages` with whatever else the template reads.
    #[serde(flatten)]
    pub job: Job,
    /// Put the tokenizer's BOS first. Unless set, true for a `prompt` and false for a chat.
    pub add_special_tokens: Option<bool>,
    /// Open the assistant's turn after a chat. True unless set.
    pub add_generation_prompt: Option<bool>,
    /// Send each token's spelling too.
    pub return_token_strs: Option<bool>,
    /// Send the `count` without the `tokens`.
    pub count_only: Option<bool>,
}

impl Tokenize {
    /// Reads a request's body.
    ///
    /// # Errors
    /// A 400 that names the field at fault, if there is one.
    pub fn from_json(body: &[u8]) -> Result<Self, JobError> {
        let mut job = Job::from_json(body)?;
        let mut switch = |name| match job.other.shift_remove(name) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::Bool(is_on)) => Ok(Some(is_on)),
            Some(_) => {
                let message = format!("{name}: expected a bool");
                Err(JobError::new(ErrorKind::InvalidJob, message).with_param(name))
            }
        };
        Ok(Self {
            add_special_tokens: switch("add_special_tokens")?,
            add_generation_prompt: job.add_generation_prompt.take(),
            return_token_strs: switch("return_token_strs")?,
            count_only: switch("count_only")?,
            job,
        })
    }
}

/// Asks for the ids that this job would send to the engine.
impl From<Job> for Tokenize {
    fn from(job: Job) -> Self {
        Self { job, ..Self::default() }
    }
}

/// The answer to a [`Tokenize`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Tokens {
    /// How many tokens the text has. It may be more than the context holds.
    pub count: u64,
    /// The model's context length.
    pub max_model_len: u32,
    /// The ids.
    pub tokens: Vec<u32>,
    /// If asked for, each token as `tokenizer.json` spells it.
    pub token_strs: Option<Vec<String>>,
    /// What the worker did not use as it was sent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// The body of vLLM's `/detokenize`.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(expecting = "a JSON object")]
#[non_exhaustive]
pub struct Detokenize {
    /// If set, it must be the model that the subject names.
    pub model: Option<String>,
    /// The ids.
    pub tokens: Vec<u32>,
    /// Leave special tokens out of the text. False unless set.
    pub skip_special_tokens: Option<bool>,
}

impl Detokenize {
    /// Reads a request's body.
    ///
    /// # Errors
    /// A 400 that names the field at fault, if there is one.
    pub fn from_json(body: &[u8]) -> Result<Self, JobError> {
        parse::from_json(body)
    }
}

impl From<Vec<u32>> for Detokenize {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, ..Self::default() }
    }
}

/// The answer to a [`Detokenize`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Detokenized {
    /// The text. Bytes that are no UTF-8 become U+FFFD.
    pub prompt: String,
}

/// What vLLM's `/tokenizer_info` tells an evaluation harness.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenizerInfo {
    /// The Jinja source of the chat template.
    pub chat_template: Option<String>,
    /// Those of `bos_token`, `eos_token`, `pad_token` and their like that the model names.
    #[serde(flatten, deserialize_with = "strings")]
    pub special_tokens: BTreeMap<String, String>,
}

/// Skips what a newer worker may add.
fn strings<'de, D: serde::Deserializer<'de>>(
    fields: D,
) -> Result<BTreeMap<String, String>, D::Error> {
    let fields = BTreeMap::<String, Value>::deserialize(fields)?.into_iter();
    let tokens = fields.filter(|(name, _)| name.ends_with("_token"));
    Ok(tokens.filter_map(|(name, text)| Some((name, text.as_str()?.to_owned()))).collect())
}
