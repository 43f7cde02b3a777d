use std::error::Error as _;

use tonic::{Code, Status};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EngineError {
    #[error("the engine refused the call: {0}")]
    Rejected(String),
    #[error("the engine is overloaded: {0}")]
    Overloaded(String),
    #[error("the engine is unavailable: {0}")]
    Lost(String),
    #[error("the engine failed: {0}")]
    Failed(String),
    #[error("the engine broke off the call: {0}")]
    Aborted(String),
    #[error("the engine's answer makes no sense: {0}")]
    Nonsense(String),
    #[error("the engine does not implement the call: {0}")]
    Unimplemented(String),
}

impl From<Status> for EngineError {
    fn from(status: Status) -> Self {
        // Only a status that this side made up, for a broken connection, has a source.
        if let Some(cause) =
            std::iter::successors(status.source(), |error| (*error).source()).last()
        {
            return Self::Lost(cause.to_string());
        }
        let message = match status.message() {
            "" => status.code().description().to_owned(),
            message => message.to_owned(),
        };
        match status.code() {
            Code::InvalidArgument | Code::FailedPrecondition => Self::Rejected(message),
            Code::ResourceExhausted => Self::Overloaded(message),
            Code::Unavailable | Code::Cancelled | Code::DeadlineExceeded => Self::Lost(message),
            Code::Unimplemented => Self::Unimplemented(message),
            _ => Self::Failed(message),
        }
    }
}
