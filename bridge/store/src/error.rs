use async_nats::jetstream::{self, ErrorCode};

use crate::{BatchId, VERSION};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "batches need JetStream, which this NATS server or account does not have: start \
         nats-server with `--jetstream --store_dir DIR`, and enable it for the account"
    )]
    NoJetStream,
    #[error("JetStream does not answer: it may be down, or this user may lack leave to use it")]
    Silent,
    #[error("JetStream is unavailable: {0}")]
    Unavailable(String),
    #[error(
        "JetStream's store is full: {0}. Nothing is lost: raise its limit or `inferry batch \
         delete` an old batch, and run the same command again"
    )]
    Full(String),
    #[error("there is no batch {0}: it may have been deleted, or have outlived its --retention")]
    NoBatch(BatchId),
    #[error("batch {0} has format version {1}, and this inferry reads version {VERSION}: upgrade")]
    Newer(BatchId, u32),
    #[error("JetStream refused: {0}")]
    Refused(jetstream::Error),
}

impl Error {
    /// Whether the same call may succeed later with no one's help.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::NoJetStream | Self::Silent | Self::Unavailable(_))
    }

    pub(crate) fn is(&self, code: ErrorCode) -> bool {
        matches!(self, Self::Refused(error) if error.error_code() == code)
    }

    pub(crate) fn unavailable(cause: impl ToString) -> Self {
        Self::Unavailable(cause.to_string())
    }
}

impl From<jetstream::Error> for Error {
    fn from(error: jetstream::Error) -> Self {
        let cause = error.to_string();
        match error.error_code() {
            ErrorCode::JETSTREAM_NOT_ENABLED | ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT => {
                Self::NoJetStream
            }
            ErrorCode::ACCOUNT_RESOURCES_EXCEEDED
            | ErrorCode::INSUFFICIENT_RESOURCES
            | ErrorCode::STORAGE_RESOURCES_EXCEEDED
            | ErrorCode::MAXIMUM_STREAMS_LIMIT
            | ErrorCode::MAXIMUM_CONSUMERS_LIMIT => Self::Full(cause),
            // This code also stands for a store that is closing.
            ErrorCode::STREAM_STORE_FAILED if !cause.contains("closed") => Self::Full(cause),
            ErrorCode::STREAM_OFFLINE
            | ErrorCode::CONSUMER_OFFLINE
            | ErrorCode::CLUSTER_NOT_LEADER
            | ErrorCode::CONSUMER_NOT_FOUND => Self::Unavailable(cause),
            _ if matches!(error.code(), 429 | 503) => Self::Unavailable(cause),
            _ => Self::Refused(error),
        }
    }
}
