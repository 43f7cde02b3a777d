use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Messages quote callers and engines, so their length is cut to this many characters.
const MAX_MESSAGE_CHARS: usize = 600;
const MAX_PARAM_CHARS: usize = 100;

/// The `error` frame: why a job was refused or could not be finished.
#[derive(
    Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema, thiserror::Error,
)]
#[error("{message} ({code} {kind})")]
#[non_exhaustive]
pub struct JobError {
    /// A status code, as in HTTP.
    pub code: u16,
    /// A stable snake_case word for the cause.
    pub kind: String,
    /// What went wrong, for a person.
    #[serde(default)]
    pub message: String,
    /// The job's field at fault.
    pub param: Option<String>,
    /// Whether the same job may succeed if it is sent again.
    #[serde(default)]
    pub retryable: bool,
    /// With a 429: how long to wait before sending the job again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after_ms: Option<u64>,
}

/// The causes that this version knows. A newer worker may send others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The body is not JSON.
    InvalidJson,
    /// A field has a wrong type or value.
    InvalidJob,
    /// A field is valid, but this worker or its engine can't honour it.
    Unsupported,
    /// The prompt leaves no room for an answer.
    ContextExceeded,
    /// The engine refused the call, as it does a constraint that it can't compile.
    EngineRejected,
    /// The job's `fingerprint` is not the worker's.
    FingerprintMismatch,
    /// The job or its reply is over a size limit.
    TooLarge,
    /// The worker or its engine can take no more.
    Overloaded,
    /// A fault in the worker.
    Internal,
    /// The engine failed, or sent something that makes no sense.
    EngineFailed,
    /// The engine can't be reached, is dead, or has gone silent.
    EngineLost,
    /// The worker is stopping, or has lost its NATS server.
    WorkerUnavailable,
    /// `timeout_ms` ran out.
    Timeout,
    /// `lease_ms` ran out with no `renew`.
    LeaseLapsed,
    /// Nobody has listened on the reply subject for several seconds.
    CallerGone,
    /// The frames that a `replay` asks for are no longer kept.
    ReplayGone,
    /// The engine sampled an id that the tokenizer does not have.
    UndecodableToken,
    /// The tenant has used up its `tokens_per_minute`.
    QuotaExceeded,
    /// The model is not among the tenant's `models`.
    ModelNotAllowed,
}

impl ErrorKind {
    fn code_and_word(self) -> (u16, &'static str) {
        match self {
            Self::InvalidJson => (400, "invalid_json"),
            Self::InvalidJob => (400, "invalid_job"),
            Self::Unsupported => (400, "unsupported"),
            Self::ContextExceeded => (400, "context_exceeded"),
            Self::EngineRejected => (400, "engine_rejected"),
            Self::FingerprintMismatch => (409, "fingerprint_mismatch"),
            Self::TooLarge => (413, "too_large"),
            Self::Overloaded => (429, "overloaded"),
            Self::Internal => (500, "internal"),
            Self::EngineFailed => (502, "engine_failed"),
            Self::EngineLost => (503, "engine_lost"),
            Self::WorkerUnavailable => (503, "worker_unavailable"),
            Self::Timeout => (504, "timeout"),
            Self::LeaseLapsed => (408, "lease_lapsed"),
            Self::CallerGone => (408, "caller_gone"),
            Self::ReplayGone => (410, "replay_gone"),
            Self::UndecodableToken => (502, "undecodable_token"),
            Self::QuotaExceeded => (429, "quota_exceeded"),
            Self::ModelNotAllowed => (403, "model_not_allowed"),
        }
    }
}

impl JobError {
    /// An error with its kind's code. A long message loses its middle.
    pub fn new(kind: ErrorKind, message: impl AsRef<str>) -> Self {
        let (code, word) = kind.code_and_word();
        Self {
            code,
            kind: word.to_owned(),
            message: shorten(message.as_ref(), MAX_MESSAGE_CHARS),
            param: None,
            retryable: matches!(code, 408 | 409 | 429 | 502 | 503),
            retry_after_ms: None,
        }
    }

    /// Says when to send the job again.
    #[must_use]
    pub fn with_retry_after(mut self, wait: Duration) -> Self {
        self.retry_after_ms = Some(wait.as_millis().try_into().unwrap_or(u64::MAX));
        self
    }

    /// Names the job's field at fault.
    #[must_use]
    pub fn with_param(mut self, param: &str) -> Self {
        self.param = Some(shorten(param, MAX_PARAM_CHARS));
        self
    }

    /// Names the job's field that made an engine fail, and would again.
    #[must_use]
    pub fn caused_by(mut self, param: &str) -> Self {
        self.retryable = false;
        self.with_param(param)
    }

    /// Whether the error is of this kind.
    pub fn is(&self, kind: ErrorKind) -> bool {
        self.kind == kind.code_and_word().1
    }
}

/// Keeps both ends: the start names the field, and the end says what is allowed.
fn shorten(text: &str, max_chars: usize) -> String {
    let head_end = text.char_indices().nth(max_chars / 2).map(|(at, _)| at);
    let tail_start = text.char_indices().nth_back(max_chars / 2 - 1).map(|(at, _)| at);
    match (head_end, tail_start) {
        (Some(head), Some(tail)) if head < tail => format!("{}…{}", &text[..head], &text[tail..]),
        _ => text.to_owned(),
    }
}
