use serde::{Deserialize, Serialize};

use crate::JobKind;

/// A message to a running job's `control` subject, in JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(tag = "op", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Control {
    /// Aborts the engine's calls. Open choices finish as `cancelled`, and `done` follows.
    Cancel,
    /// Sends the frames from `seq` `from` to this message's reply subject, and all later ones there
    /// alone. If they are no longer kept, the answer is an `error` 410.
    Replay {
        /// The first frame that is wanted.
        from: u64,
    },
    /// Starts the job's `lease_ms` again.
    Renew,
    /// Nobody reads the reply subject at which a frame with this control subject came. A caller that
    /// listens through a wildcard says so, since the server can't.
    Unheard,
}

impl Control {
    /// Reads a control message. `None` if it is malformed, newer than this version, or over 4 KiB.
    pub fn from_json(body: &[u8]) -> Option<Self> {
        // serde would also take a list of the fields.
        let is_object = body.trim_ascii_start().starts_with(b"{");
        (is_object && body.len() <= 4096).then(|| serde_json::from_slice(body).ok())?
    }
}

/// One worker's reply on the `models` subject, in JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ServedModel {
    /// The model's name.
    pub model: String,
    /// The worker's id.
    pub worker: String,
    /// A hash of the tokenizer, the chat template and the weights.
    pub fingerprint: String,
    /// The most tokens that a prompt and its answer may have together.
    pub context_length: u32,
    /// The kinds of job that it serves, as in their subjects. An older worker lists none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kinds: Vec<String>,
    /// The model's own name, if `model` is an alias.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias_of: Option<String>,
    /// The newest format of batches that it reads. An older worker names none, and reads version 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch_format: Option<u32>,
    /// Why it takes no batch rows, if it can't.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch_obstacle: Option<String>,
}

impl ServedModel {
    /// The model's own name, even if this entry is for an alias.
    pub fn own_name(&self) -> &str {
        self.alias_of.as_deref().unwrap_or(&self.model)
    }

    /// The entry of the one model that all of `served` are for, under whatever names.
    pub fn only(served: &[Self]) -> Option<&Self> {
        served.first().filter(|first| served.iter().all(|it| it.own_name() == first.own_name()))
    }

    /// Whether the worker serves jobs of this kind.
    pub fn serves(&self, kind: JobKind) -> bool {
        match self.kinds.as_slice() {
            [] => matches!(kind, JobKind::Chat | JobKind::Completion),
            kinds => kinds.iter().any(|name| name == kind.as_str()),
        }
    }
}
