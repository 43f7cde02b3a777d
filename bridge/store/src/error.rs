use async_nats::jetstream::{self, ErrorCode};

use crate::BatchId;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "batches need JetStream, which this NATS server or account does not have: start \
         nats-server with `--jetstream --store_dir DIR`, and enable it for the account. If it is \
         beyond a leaf node or in another account, set --js-domain or --js-api-prefix"
    )]
    NoJetStream,
    #[error(
        "JetStream does not answer: it may be down, or this user may lack permission to use it"
    )]
    Silent,
    #[error("JetStream is unavailable: {0}")]
    Unavailable(String),
    #[error(
        "JetStream's store is full: {0}. Nothing is lost: raise its limit or `inferry batch \
         delete` an old batch, and run the same command again"
    )]
    Full(String),
    #[error(
        "JetStream's store is full: the account may have no more streams, and each batch is one. \
         Raise its limit, or `inferry batch delete` an old batch"
    )]
    NoMoreStreams,
    #[error("the account may have no more consumers, and each model of a batch needs one")]
    NoMoreConsumers,
    #[error("there is no batch {0}: it may have been deleted, or have outlived its --retention")]
    NoBatch(BatchId),
    #[error("batch {0} has format version {1}, which this inferry can't read: upgrade")]
    Newer(BatchId, u32),
    #[error("JetStream refused: {0}")]
    Refused(jetstream::Error),
}

impl Error {
    /// Whether the same call may succeed later with no one's help.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::NoJetStream | Self::Silent | Self::Unavailable(_))
    }

    /// Whether a stream that reserves less may be allowed. A cluster finds no server for a large one.
    pub(crate) fn is_about_size(&self) -> bool {
        matches!(self, Self::Full(_)) || self.is(ErrorCode::CLUSTER_NO_PEERS)
    }

    /// Any replica answers a read, and one may lag.
    pub fn missing() -> Self {
        Self::unavailable("a stored message can't be found")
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
            | ErrorCode::STREAM_MAX_STREAM_BYTES_EXCEEDED => Self::Full(cause),
            ErrorCode::MAXIMUM_STREAMS_LIMIT => Self::NoMoreStreams,
            ErrorCode::MAXIMUM_CONSUMERS_LIMIT => Self::NoMoreConsumers,
            // This code also stands for a store that is closing.
            ErrorCode::STREAM_STORE_FAILED if !cause.contains("closed") => Self::Full(cause),
            ErrorCode::STREAM_OFFLINE
            | ErrorCode::CONSUMER_OFFLINE
            | ErrorCode::CLUSTER_NOT_LEADER => Self::Unavailable(cause),
            _ if matches!(error.code(), 429 | 503) => Self::Unavailable(cause),
            _ => Self::Refused(error),
        }
    }
}
