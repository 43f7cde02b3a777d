use std::error::Error as _;

use tonic::{Code, ConnectError, Status};

const UNREACHABLE: &str = "it takes no connection: ";
/// What engines write before the limit, when they refuse a prompt as too long.
const BEFORE_CONTEXT_LIMIT: [&str; 6] = [
    "maximum context length is ",
    "maximum model length of ",
    "maximum allowed length (",
    "model's context length (",
    "exceed max_num_tokens (",
    "exceed max_seq_len (",
];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EngineError {
    #[error("the engine refused the call: {0}")]
    Rejected(String),
    #[error("the engine is overloaded: {0}")]
    Overloaded(String),
    /// gRPC's Python servers cancel a burst's calls before the engine has seen them.
    #[error("the engine is overloaded: {0}")]
    Shed(String),
    #[error("the engine is unavailable: {0}")]
    Lost(String),
    #[error("the engine failed: {0}")]
    Failed(String),
    /// A healthy engine failed a call under a constraint. Some report one that they can't compile so.
    #[error("the engine failed: {0}")]
    FailedUnderConstraint(String),
    #[error("the engine broke off the call: {0}")]
    Aborted(String),
    #[error("the engine's answer makes no sense: {0}")]
    Nonsense(String),
    #[error("the engine does not implement the call: {0}")]
    Unimplemented(String),
}

/// A server that can't be used as the flags say. Waiting won't mend it.
#[derive(Debug, thiserror::Error)]
#[error("{url}: {problem}")]
pub struct SetupError {
    pub(crate) url: String,
    pub(crate) problem: String,
}

impl EngineError {
    /// For a protocol that reports a failure with an HTTP status code.
    pub(crate) fn from_http(code: u32, message: String) -> Self {
        match code {
            429 => Self::Overloaded(message),
            503 => Self::unavailable(message),
            400..500 => Self::Rejected(message),
            _ => Self::Failed(message),
        }
    }

    /// SGLang and vLLM give a full queue the code of an outage, so only their words tell.
    fn unavailable(message: String) -> Self {
        let is_full = ["queue is full", "currently busy", "backlog limit"]
            .iter()
            .any(|words| message.contains(words));
        if is_full { Self::Overloaded(message) } else { Self::Lost(message) }
    }

    /// The engine's own limit, if it has refused a prompt as too long.
    pub fn context_limit(&self) -> Option<u32> {
        if let Self::Rejected(message) = self { context_limit(message) } else { None }
    }

    /// Whether the call is sure to have never reached its server.
    pub(crate) fn is_unreachable(&self) -> bool {
        matches!(self, Self::Lost(message) if message.starts_with(UNREACHABLE))
    }

    /// The cause without the engine's message, which may quote a prompt.
    pub(crate) fn word(&self) -> &'static str {
        match self {
            Self::Rejected(_) => "engine_rejected",
            Self::Overloaded(_) | Self::Shed(_) => "overloaded",
            Self::Lost(_) => "engine_lost",
            _ => "engine_failed",
        }
    }

    pub(crate) fn unfinished() -> Self {
        Self::Aborted("its stream ended with no finish reason".to_owned())
    }
}

fn context_limit(message: &str) -> Option<u32> {
    BEFORE_CONTEXT_LIMIT.iter().find_map(|words| {
        message.split_once(words)?.1.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
    })
}

impl From<Status> for EngineError {
    fn from(status: Status) -> Self {
        // Only a status that this side made up, for a broken connection or stream, has a source.
        let causes = || std::iter::successors(status.source(), |error| (*error).source());
        let is_cancel = |it: &h2::Error| it.is_reset() && it.reason() == Some(h2::Reason::CANCEL);
        if causes().filter_map(|cause| cause.downcast_ref()).any(is_cancel) {
            return Self::Shed("it has cancelled the call".to_owned());
        } else if let Some(cause) = causes().last() {
            let is_unreachable = causes().any(|cause| cause.is::<ConnectError>());
            let lead = if is_unreachable { UNREACHABLE } else { "" };
            return Self::Lost(format!("{lead}{cause}"));
        }
        let message = match status.message() {
            "" => status.code().description().to_owned(),
            message => message.to_owned(),
        };
        match status.code() {
            Code::InvalidArgument | Code::FailedPrecondition => Self::Rejected(message),
            Code::ResourceExhausted => Self::Overloaded(message),
            Code::Unavailable => Self::unavailable(message),
            Code::Cancelled => Self::Shed(message),
            Code::DeadlineExceeded => Self::Lost(message),
            Code::Unimplemented => Self::Unimplemented(message),
            // TensorRT-LLM calls that an internal error.
            _ if context_limit(&message).is_some() => Self::Rejected(message),
            _ => Self::Failed(message),
        }
    }
}
