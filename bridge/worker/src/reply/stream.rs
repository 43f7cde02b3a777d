//! A streaming job's frames: numbered, kept for `replay`, and published.

use std::time::Duration;

use std::sync::Arc;

use async_nats::Subject;
use bytes::Bytes;
use inferry_schemas::{ErrorKind, Event, JobError, Ping};
use tokio::time::Instant;

use super::history::History;
use super::pace::Pace;
use super::presence::Presence;
use super::{Caller, max_frame_bytes, too_large};

/// How often a frame has a reply subject, which shows a caller that has vanished.
const PROBE_EVERY: Duration = Duration::from_millis(500);

pub(crate) struct Stream {
    pub caller: Caller,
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
    pub fn new(caller: Caller, control: Subject, direct: Arc<str>, history: History) -> Self {
        Self {
            caller,
            control,
            direct,
            history,
            pace: Pace::default(),
            next_probe: Instant::now(),
            ended: false,
            error: None,
        }
    }

    pub async fn send(
        &mut self,
        event: Event,
        now: Instant,
        presence: &Presence,
    ) -> Result<(), JobError> {
        let is_start = matches!(event, Event::Start(_));
        let body = self.caller.encode(self.history.next_seq(), event)?;
        if body.len() > max_frame_bytes(&self.caller.nats) {
            return Err(too_large(&self.caller.nats, "one token's frame", "raise it"));
        }
        keep(&mut self.pace, body.len(), presence).await;
        let probes = now >= self.next_probe;
        if probes {
            self.next_probe = now + PROBE_EVERY;
        }
        let probe = probes.then_some(&self.control);
        match is_start {
            true => Box::pin(self.caller.publish_start(&self.direct, body.clone(), probe)).await?,
            false => self.caller.publish(body.clone(), probe).await?,
        }
        // Only now: a choice that is aborted in the wait above must not use up a `seq`.
        self.history.push(&body);
        Ok(())
    }

    pub async fn ping(&self) -> Result<(), JobError> {
        let mut ping = Ping::default();
        ping.control = self.control.to_string();
        let body = self.caller.encode(self.history.next_seq(), Event::Ping(ping))?;
        self.caller.publish(body, Some(&self.control)).await
    }

    /// Ends the stream, after its `done` or with an error.
    pub async fn end(&mut self, error: Option<&JobError>) -> Result<(), JobError> {
        (self.ended, self.error) = (true, error.cloned().map(Box::new));
        self.send_end(self.history.next_seq()).await
    }

    /// Moves the stream to `address`, if its frames from `from` on are kept.
    pub fn redirect(&mut self, from: u64, address: &Subject) -> Result<(), JobError> {
        let first = self.history.first_seq();
        let next = self.history.next_seq() + u64::from(self.error.is_some());
        if from < first {
            let message = format!("frames before seq {first} are no longer kept: use `resume`");
            Err(JobError::new(ErrorKind::ReplayGone, message))
        } else if from > next {
            let message = format!("from: must be at most {next}, the next frame's seq, not {from}");
            Err(JobError::new(ErrorKind::InvalidJob, message).with_param("from"))
        } else {
            self.caller.address = address.clone();
            Ok(())
        }
    }

    pub async fn replay(&mut self, from: u64, presence: &Presence) -> Result<(), JobError> {
        for frame in self.history.since(from) {
            keep(&mut self.pace, frame.len(), presence).await;
            self.caller.publish(Bytes::copy_from_slice(frame), None).await?;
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

async fn keep(pace: &mut Pace, bytes: usize, presence: &Presence) {
    if let Some(turn) = pace.delay(bytes, || presence.take_renewal()) {
        Box::pin(tokio::time::sleep_until(turn)).await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use inferry_schemas::Delta;

    use super::*;
    use crate::reply::Budget;

    #[tokio::test]
    async fn a_frame_that_is_dropped_before_it_is_published_uses_no_seq() {
        let mute_server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let options =
            async_nats::ConnectOptions::new().retry_on_initial_connect().client_capacity(1);
        let nats = options.connect(mute_server.local_addr().unwrap().to_string()).await.unwrap();
        let caller = Caller { nats, address: "inbox".into(), encoding: Default::default() };
        let history = History::new(Arc::new(Budget::new(1 << 20, 1 << 20)));
        let mut stream = Stream::new(caller, "control".into(), "d".into(), history);

        let presence = Presence::default();
        let mut send = || {
            stream.send(Event::Delta(Delta::default()), Instant::now(), &presence).now_or_never()
        };
        assert_eq!([send(), send()], [Some(Ok(())), None]);
        assert_eq!(stream.history.next_seq(), 1);
    }
}
