//! A job's events on their way to its caller: as frames, or folded into one `result`.

mod caller;
mod control;
mod folded;
mod history;
mod link;
mod outbox;
mod pace;
mod presence;
mod stream;
mod watch;
mod whole;

use std::sync::Arc;
use std::time::Duration;

use async_nats::Subject;
use inferry_schemas::{Done, ErrorKind, Event, JobError, Usage};
use tokio::sync::{Mutex, MutexGuard, Semaphore};
use tokio::time::Instant;

pub(crate) use caller::{Caller, OTHER_ACCOUNT, internal};
pub(crate) use control::Replies;
pub(crate) use folded::Folded;
pub(crate) use history::Budget;
pub(crate) use outbox::Outbox;
use presence::Presence;
use stream::Stream;
pub(crate) use watch::Watch;
use whole::Whole;

use crate::observe::Meter;

/// `replay` messages that may wait for one job. More are dropped.
const MAX_REPLAYS: usize = 8;
/// Where nothing tells when there will be room.
const USUAL_RETRY_AFTER: Duration = Duration::from_millis(250);

pub(crate) fn max_frame_bytes(nats: &async_nats::Client) -> usize {
    inferry_schemas::max_body_bytes(nats.max_payload())
}

pub(crate) fn max_part_bytes(nats: &async_nats::Client) -> usize {
    inferry_schemas::max_part_bytes(nats.max_payload())
}

pub(crate) fn too_large(nats: &async_nats::Client, what: &str, advice: &str) -> JobError {
    let limit = nats.max_payload();
    let message =
        format!("{what} does not fit the NATS server's max_payload of {limit} bytes: {advice}");
    JobError::new(ErrorKind::TooLarge, message)
}

/// A 429.
pub(crate) fn overloaded(message: &str, retry_after: Option<Duration>) -> JobError {
    let retry_after = retry_after.unwrap_or(USUAL_RETRY_AFTER);
    JobError::new(ErrorKind::Overloaded, message).with_retry_after(retry_after)
}

enum Outlet {
    Stream(Stream),
    Whole(Whole),
    Row(Folded),
}

pub(crate) struct Reply {
    nats: async_nats::Client,
    /// The last token of its control subject. Only a stream has one.
    secret: Option<String>,
    is_row: bool,
    /// Held by a [`Sender`], and through a replay.
    progress: Mutex<Progress>,
    replays: Semaphore,
    pub presence: Presence,
    /// Each open engine call has a clone.
    pub calls: Arc<()>,
    /// The time that does not count against `timeout_ms`.
    excused: parking_lot::Mutex<Duration>,
    pub meter: Meter,
}

struct Progress {
    outlet: Outlet,
    last_event: Option<Instant>,
    last_progress: Option<Instant>,
}

/// A turn to send one event.
pub(crate) struct Sender<'a> {
    reply: &'a Reply,
    progress: MutexGuard<'a, Progress>,
}

impl Sender<'_> {
    pub fn send(&mut self, event: Event) -> Result<(), JobError> {
        let now = Instant::now();
        self.progress.last_event = Some(now);
        self.reply.meter.note(&event, now);
        match &mut self.progress.outlet {
            Outlet::Stream(stream) => stream.send(event, now, &self.reply.presence),
            Outlet::Whole(whole) => whole.send(event),
            Outlet::Row(folded) => folded.send(event),
        }
    }
}

impl Reply {
    fn new(nats: async_nats::Client, outlet: Outlet, secret: Option<String>, meter: Meter) -> Self {
        Self {
            nats,
            secret,
            is_row: matches!(outlet, Outlet::Row(_)),
            progress: Mutex::new(Progress { outlet, last_event: None, last_progress: None }),
            replays: Semaphore::new(MAX_REPLAYS),
            presence: Presence::default(),
            calls: Arc::default(),
            excused: Default::default(),
            meter,
        }
    }

    pub fn streams(&self) -> bool {
        self.secret.is_some()
    }

    pub fn secret(&self) -> Option<&str> {
        self.secret.as_deref()
    }

    /// A row must not fail for having waited while live jobs ran. Any other job has a caller waiting.
    pub fn excuse(&self, wait: Duration) {
        if self.is_row {
            *self.excused.lock() += wait;
        }
    }

    fn has_call(&self) -> bool {
        Arc::strong_count(&self.calls) > 1
    }

    /// What a choice cuts its events to.
    pub fn max_event_bytes(&self) -> usize {
        // A row's frames are never sent.
        inferry_schemas::max_part_bytes(if self.is_row {
            usize::MAX
        } else {
            self.nats.max_payload()
        })
    }

    /// Where the next frame would go.
    pub async fn address(&self) -> Subject {
        match &self.progress.lock().await.outlet {
            Outlet::Stream(stream) => stream.caller.address.clone(),
            Outlet::Whole(whole) => whole.caller.address.clone(),
            Outlet::Row(_) => Subject::from_static(""),
        }
    }

    /// When the last event was sent or folded, and when the engine last got on with the job. Both
    /// are now if an event is on its way. A ping is not an event.
    pub fn last_event_and_progress(&self) -> (Option<Instant>, Option<Instant>) {
        match self.progress.try_lock() {
            Ok(progress) => (progress.last_event, progress.last_event.max(progress.last_progress)),
            Err(_) => (Some(Instant::now()), Some(Instant::now())),
        }
    }

    /// For a call that has just begun, or whose tokens can't be sent yet.
    pub async fn note_progress(&self) {
        self.progress.lock().await.last_progress = Some(Instant::now());
    }

    pub async fn ping(&self) -> Result<(), JobError> {
        if let Ok(progress) = self.progress.try_lock()
            && let Outlet::Stream(stream) = &progress.outlet
        {
            stream.ping().await?;
            self.presence.announce();
        }
        Ok(())
    }

    /// Waits until an event can go at once, so that no task has to keep room for one.
    pub async fn sender(&self) -> Result<Sender<'_>, JobError> {
        let mut progress = self.progress.lock().await;
        if let Outlet::Stream(stream) = &mut progress.outlet {
            stream.ready().await?;
        }
        Ok(Sender { reply: self, progress })
    }

    pub async fn send(&self, event: Event) -> Result<(), JobError> {
        let mut sender = self.sender().await?;
        // Until then it publishes nothing, and so goes on while NATS is away.
        if let (Outlet::Whole(whole), Event::Done(_)) = (&sender.progress.outlet, &event) {
            whole.caller.outbox.room().await?;
        }
        sender.send(event)
    }

    /// Sends the last frame, counts and logs the job, and returns the job's outcome as the caller will see it.
    pub async fn close(&self, outcome: Result<Usage, JobError>) -> Result<Usage, JobError> {
        let outcome = match outcome {
            Ok(usage) => {
                let mut done = Done::default();
                done.usage = usage;
                self.send(Event::Done(done)).await.map(|()| usage)
            }
            failure => failure,
        };
        let ending = match (&mut self.progress.lock().await.outlet, outcome.as_ref().err()) {
            (Outlet::Stream(stream), error) => stream.end(error).await,
            (Outlet::Whole(whole), Some(error)) => whole.caller.publish_error(0, error).await,
            (Outlet::Whole(_), None) | (Outlet::Row(_), _) => Ok(()),
        };
        let outcome = outcome.and_then(|usage| ending.map(|()| usage));
        self.meter.close(&outcome);
        outcome
    }

    /// A replay that is refused leaves the stream where it is.
    pub async fn replay(&self, from: u64, mut asker: Caller) -> Result<(), JobError> {
        let Ok(_turn) = self.replays.try_acquire() else { return Ok(()) };
        let mut progress = self.progress.lock().await;
        let Outlet::Stream(stream) = &mut progress.outlet else { return Ok(()) };
        asker.encoding = stream.caller.encoding;
        let redirected = stream.redirect(from, &asker);
        self.meter.note_replay(redirected.is_ok());
        match redirected {
            Ok(()) => {
                self.presence.come_back();
                stream.replay(from, &self.presence).await
            }
            Err(error) => asker.refuse(from, &error).await,
        }
    }
}
