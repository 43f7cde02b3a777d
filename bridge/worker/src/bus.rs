//! The worker's connection and its name on it.

use std::sync::Arc;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::{HeaderMap, Message, PublishError};
use futures_util::StreamExt;
use inferry_schemas::{ErrorKind, JobError, Subjects, TraceContext};
use inferry_store::ApiPrefix;
use tokio_util::task::TaskTracker;

use crate::reply::Outbox;

/// A publish waits while the connection's queue is full. A dead server must not hold an engine call.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(10);
/// Answers to control messages, parts and peers that wait to be published. More are dropped.
const MAX_BACKGROUND: usize = 16_384;

pub(crate) struct Bus {
    pub nats: async_nats::Client,
    pub outbox: Arc<Outbox>,
    pub subjects: Subjects,
    pub jetstream: ApiPrefix,
    pub worker: String,
    /// The secret of the subjects on which jobs reach this worker alone.
    pub direct: Arc<str>,
    background: TaskTracker,
}

impl Bus {
    pub fn new(nats: async_nats::Client, subjects: Subjects, jetstream: ApiPrefix) -> Self {
        Self {
            outbox: Outbox::start(nats.clone()),
            nats,
            subjects,
            jetstream,
            worker: new_secret(),
            direct: new_secret().into(),
            background: TaskTracker::new(),
        }
    }

    pub fn is_connected(&self) -> bool {
        self.nats.connection_state() == State::Connected
    }

    /// Publishes without holding up the messages that come in. Whoever asked will ask again if it
    /// fails, as after any loss on the bus.
    pub fn in_background(
        &self,
        publishing: impl Future<Output = Result<(), JobError>> + Send + 'static,
    ) {
        if self.background.len() < MAX_BACKGROUND {
            self.background.spawn(publishing);
        }
    }

    /// Returns once the server has all that was published. A flush reaches only the next socket,
    /// which may be a relay's in this process.
    pub async fn flush(&self) {
        self.background.close();
        self.background.wait().await;
        self.outbox.flush().await;
        let subject = self.subjects.peer("echo", &new_secret());
        if let Ok(mut echo) = self.nats.subscribe(subject.clone()).await
            && self.nats.publish(subject, "".into()).await.is_ok()
        {
            echo.next().await;
        }
    }
}

pub(crate) async fn in_time(
    sending: impl Future<Output = Result<(), PublishError>>,
) -> Result<(), JobError> {
    let cause = match tokio::time::timeout(PUBLISH_TIMEOUT, sending).await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) => error.to_string(),
        Err(elapsed) => elapsed.to_string(),
    };
    Err(JobError::new(ErrorKind::WorkerUnavailable, format!("the worker can't publish: {cause}")))
}

/// A subject token that can't be guessed.
pub(crate) fn new_secret() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

pub(crate) fn last_token(message: &Message) -> &str {
    message.subject.rsplit('.').next().unwrap_or_default()
}

/// The first value of a header, whatever its name's case.
pub(crate) fn header<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    (message.headers.iter().flat_map(HeaderMap::iter))
        .find(|(found, _)| AsRef::<str>::as_ref(found).eq_ignore_ascii_case(name))
        .and_then(|(_, values)| Some(values.first()?.as_str()))
}

pub(crate) fn trace_context(message: &Message) -> Option<TraceContext> {
    TraceContext::new(header(message, TraceContext::PARENT)?, header(message, TraceContext::STATE))
}
