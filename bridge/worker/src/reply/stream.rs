//! A streaming job's frames: numbered, kept for `replay`, and published.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use async_nats::{HeaderMap, Subject};
use inferry_schemas::{Encoding, ErrorKind, Event, Frame, JobError, Ping, Subjects, Tenant};
use tokio::time::Instant;

use super::history::History;
use super::pace::Pace;
use super::presence::Presence;
use super::{Caller, internal, max_frame_bytes, too_large};

/// How often a frame has a reply subject, which shows a caller that has vanished.
const PROBE_EVERY: Duration = Duration::from_millis(500);

/// A quarter of the size of JSON, and a replay is rare.
const KEPT_AS: Encoding = Encoding::Bincode;

thread_local! {
    /// All streams write here. Their own memory has left the CPU's cache since their last token.
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Stream {
    pub caller: Caller,
    tenant: Tenant,
    control: Subject,
    /// The worker's secret, for the header of `start`.
    direct: Arc<str>,
    history: History,
    pace: Pace,
    next_probe: Instant,
    ended: bool,
    /// The last frame, which is not in `history` since it has headers.
    error: Option<Box<JobError>>,
}

impl Stream {
    pub fn new(
        caller: Caller,
        tenant: Tenant,
        control: Subject,
        direct: Arc<str>,
        history: History,
    ) -> Self {
        Self {
            caller: caller.of_tenant(&tenant),
            tenant,
            control,
            direct,
            history,
            pace: Pace::default(),
            next_probe: Instant::now(),
            ended: false,
            error: None,
        }
    }

    /// Waits until the caller may be sent another frame.
    pub async fn ready(&mut self) -> Result<(), JobError> {
        self.pace.wait().await;
        self.caller.outbox.room().await
    }

    /// Only once it is [ready](Self::ready).
    pub fn send(
        &mut self,
        event: Event,
        now: Instant,
        presence: &Presence,
    ) -> Result<(), JobError> {
        let headers = matches!(event, Event::Start(_)).then(|| {
            let mut headers = HeaderMap::new();
            headers.insert(Subjects::DIRECT_HEADER, &*self.direct);
            headers
        });
        let frame = Frame::new(self.history.next_seq(), event);
        SCRATCH.with_borrow_mut(|body| {
            body.clear();
            self.caller.encoding.encode_into(&frame, body).map_err(internal)?;
            if body.len() > max_frame_bytes(self.caller.nats()) {
                return Err(too_large(self.caller.nats(), "one token's frame", "raise it"));
            }
            if headers.is_some() || now >= self.next_probe {
                self.next_probe = now + PROBE_EVERY;
                self.caller.push(body, headers, Some(&self.control));
            } else {
                self.caller.push_frame(body);
            }
            self.pace.note_sent(body.len(), || presence.take_renewal());
            if self.caller.encoding != KEPT_AS {
                body.clear();
                KEPT_AS.encode_into(&frame, body).map_err(internal)?;
            }
            self.history.push(body);
            Ok(())
        })
    }

    pub async fn ping(&self) -> Result<(), JobError> {
        let mut ping = Ping::default();
        ping.control = self.control.to_string();
        let body = self.caller.encode(self.history.next_seq(), Event::Ping(ping))?;
        self.caller.outbox.room().await.map(|()| self.caller.push(&body, None, Some(&self.control)))
    }

    /// Ends the stream, after its `done` or with an error.
    pub async fn end(&mut self, error: Option<&JobError>) -> Result<(), JobError> {
        (self.ended, self.error) = (true, error.cloned().map(Box::new));
        self.send_end(self.history.next_seq()).await
    }

    /// Moves the stream to the `asker`, if its frames from `from` on are kept.
    pub fn redirect(&mut self, from: u64, asker: &Caller) -> Result<(), JobError> {
        let first = self.history.first_seq();
        let next = self.history.next_seq() + u64::from(self.error.is_some());
        if from < first {
            let message = format!("frames before seq {first} are no longer kept: use `resume`");
            Err(JobError::new(ErrorKind::ReplayGone, message))
        } else if from > next {
            let message = format!("from: must be at most {next}, the next frame's seq, not {from}");
            Err(JobError::new(ErrorKind::InvalidJob, message).with_param("from"))
        } else {
            self.caller = asker.clone().of_tenant(&self.tenant);
            Ok(())
        }
    }

    pub async fn replay(&mut self, from: u64, presence: &Presence) -> Result<(), JobError> {
        for kept in self.history.since(from) {
            tokio::task::consume_budget().await;
            self.pace.wait().await;
            self.caller.outbox.room().await?;
            let frame = KEPT_AS.decode(kept).map_err(internal)?;
            let frame = self.caller.encoding.encode(&frame).map_err(internal)?;
            self.caller.push_frame(&frame);
            self.pace.note_sent(frame.len(), || presence.take_renewal());
        }
        match self.ended {
            true => self.send_end(from).await,
            // The caller has missed nothing, but must hear that the job lives.
            false if from == self.history.next_seq() => self.ping().await,
            false => Ok(()),
        }
    }

    async fn send_end(&self, from: u64) -> Result<(), JobError> {
        let seq = self.history.next_seq();
        match self.error.as_deref().filter(|_| from <= seq) {
            Some(error) => self.caller.refuse(seq, error).await,
            None => self.caller.end_stream().await,
        }
    }
}
