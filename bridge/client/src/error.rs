use std::time::Duration;

use inferry_schemas::JobError;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a job has no whole answer. After failed attempts to recover, it is the last one's cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The worker's `error` frame.
    #[error(transparent)]
    Job(#[from] JobError),
    /// No worker is subscribed for the model.
    #[error("no worker serves the model {model:?}{}", others(served))]
    #[non_exhaustive]
    NoWorker {
        /// The model that was asked for.
        model: String,
        /// Those that nearby workers serve, if they were asked.
        served: Vec<String>,
    },
    /// The job is too large to send.
    #[error("the job has {size} bytes, and may have {limit} at most (413 too_large)")]
    #[non_exhaustive]
    TooLarge {
        /// The job's size in bytes.
        size: usize,
        /// The most that can be sent.
        limit: usize,
    },
    /// Not even a ping came for this long.
    #[error("the worker has been silent for {0:?}")]
    Silent(Duration),
    /// NATS lost part of the answer, as it may in a reconnect or for a slow reader.
    #[error("the answer's frames are lost from seq {seq}")]
    #[non_exhaustive]
    Gap {
        /// The first frame that is missing.
        seq: u64,
    },
    /// A message that the protocol does not allow.
    #[error("protocol error: {0}")]
    Protocol(Cause),
    /// The connection to NATS failed.
    #[error("NATS: {0}")]
    Nats(Cause),
}

fn others(served: &[String]) -> String {
    const SHOWN: usize = 20;
    match served.len() {
        0 => String::new(),
        count => format!("; the fleet serves {:?}", &served[..count.min(SHOWN)]),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("no server can be reached")]
struct Away;

impl Error {
    /// Whether sending the job again may help.
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Job(error) => error.retryable,
            Self::NoWorker { .. } | Self::Silent(_) | Self::Gap { .. } => true,
            Self::Nats(cause) => cause.is::<Away>(),
            Self::TooLarge { .. } | Self::Protocol(_) => false,
        }
    }

    /// Where "no responders" is read, the model is not known.
    pub(crate) fn about(self, model: &str) -> Self {
        match self {
            Self::NoWorker { served, .. } => Self::NoWorker { model: model.to_owned(), served },
            other => other,
        }
    }

    pub(crate) fn no_responders() -> Self {
        Self::NoWorker { model: String::new(), served: Vec::new() }
    }

    pub(crate) fn away() -> Self {
        Self::nats(Away)
    }

    pub(crate) fn closed() -> Self {
        Self::nats("the connection is closed")
    }

    pub(crate) fn protocol(cause: impl Into<Cause>) -> Self {
        Self::Protocol(cause.into())
    }

    pub(crate) fn nats(cause: impl Into<Cause>) -> Self {
        Self::Nats(cause.into())
    }
}
