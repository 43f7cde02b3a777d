//! One sending of a job: reads its frames in order, fills gaps by `replay`, and renews its lease.

use std::pin::pin;
use std::time::Duration;

use async_nats::StatusCode;
use futures_util::FutureExt;
use inferry_schemas::timing::MAX_SILENCE;
use inferry_schemas::{Control, ErrorKind, Event, Ping, Start, Subjects};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::Error;
use crate::inbox::{Delivery, Inbox};
use crate::publish::is_receipt;
use crate::recovery::Recovery;

/// It doubles each time that it runs out, so a worker that is only slow is not given up again and again.
const REPLAY_WAIT: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 3;
/// A caller whose alarm rings this late has had no CPU, and may not have read what has come.
const LATE: Duration = Duration::from_millis(500);
/// A worker slows a stream that has sent 15 MiB since the last `renew`.
const RENEW_AFTER_BYTES: usize = 4 << 20;
/// Replays in a row that may meet the same gap.
const MAX_FRUITLESS_REPLAYS: u32 = 3;
const RECONNECT_RETRY: Duration = Duration::from_millis(200);
/// How long frames may pile up in the inbox, behind a full backlog.
const STALL: Duration = Duration::from_millis(250);

pub(crate) struct Attempt<'a> {
    job: &'a mut Recovery,
    next_seq: u64,
    /// Whether the current inbox has had anything from the worker.
    is_answered: bool,
    /// It brought more than the reader could take.
    pub has_stalled: bool,
    /// Its worker fell silent but is still on the bus, so it is paused or cut off, and not dead.
    pub is_unanswered: bool,
}

/// Why reading stopped before `done`.
enum Break {
    /// A replay may mend this.
    Lost(Error),
    /// The reader is far behind.
    Stalled,
    Failed(Error),
}

enum Taken {
    Last,
    Other,
    PingBeforeStart,
    /// The reader's backlog is full.
    WithNoRoomLeft,
}

impl<'a> Attempt<'a> {
    pub fn new(job: &'a mut Recovery) -> Self {
        Self { job, next_seq: 0, is_answered: false, has_stalled: false, is_unanswered: false }
    }

    pub fn has_started(&self) -> bool {
        self.next_seq > 0
    }

    /// Gives the reader the frames up to `done`.
    pub async fn follow(&mut self, inbox: Inbox) -> Result<(), Error> {
        let outcome = self.read_with_replays(inbox).await;
        if outcome.is_err() {
            self.job.send_control(Control::Cancel).await;
        }
        outcome
    }

    async fn read_with_replays(&mut self, inbox: Inbox) -> Result<(), Error> {
        let (mut outcome, mut fruitless) = (self.read(inbox, MAX_SILENCE).await, 0);
        loop {
            let loss = match outcome {
                Ok(()) => return Ok(()),
                Err(Break::Failed(error)) => return Err(error),
                Err(Break::Lost(loss)) => loss,
                Err(Break::Stalled) => {
                    self.has_stalled = true;
                    self.job.reader.room().await;
                    self.job.retries.note_sign_of_life(Instant::now());
                    Error::Gap { seq: self.next_seq }
                }
            };
            if fruitless == MAX_FRUITLESS_REPLAYS || self.job.reader.is_gone() {
                return Err(loss);
            }
            let from = self.next_seq;
            let Some(replayed) = Box::pin(self.replay()).await? else { return Err(loss) };
            let is_same_gap =
                matches!(replayed, Err(Break::Lost(Error::Gap { seq })) if seq == from);
            (outcome, fruitless) = (replayed, if is_same_gap { fruitless + 1 } else { 0 });
        }
    }

    /// Reads on from a fresh inbox. `None` if the worker is gone, or no longer has the frames.
    async fn replay(&mut self) -> Result<Option<Result<(), Break>>, Error> {
        let Some(control) = self.job.control.clone() else { return Ok(None) };
        // Only a job that runs has work to lose, and a caller with little time must not wait long.
        let doublings = if self.has_started() { self.job.workers_given_up } else { 0 };
        let longer = REPLAY_WAIT * (1 << doublings.min(MAX_DOUBLINGS));
        let mut wait = longer.min(self.job.retries.left() / 4).max(REPLAY_WAIT);
        loop {
            self.job.connected().await?;
            let ask = encode(Control::Replay { from: self.next_seq });
            let inbox = self.job.client.request_frames(control.clone(), ask).await?;
            let outcome = self.read(inbox, wait).await;
            if matches!(outcome, Err(Break::Lost(_))) && !self.is_answered {
                self.job.retries.excuse(wait - REPLAY_WAIT);
            }
            match outcome {
                Err(Break::Failed(Error::Job(error))) if error.is(ErrorKind::ReplayGone) => {
                    return Ok(None);
                }
                outcome if self.is_answered => return Ok(Some(outcome)),
                _ if self.job.client.is_unsettled() && self.job.retries.wait_out_outage() => {
                    wait = REPLAY_WAIT;
                    sleep(RECONNECT_RETRY).await;
                }
                outcome => {
                    self.is_unanswered = matches!(outcome, Err(Break::Lost(_)));
                    self.job.workers_given_up +=
                        u32::from(self.is_unanswered && self.has_started());
                    return Ok(None);
                }
            }
        }
    }

    /// Drops the inbox when it returns, so that the worker sees that nobody listens there.
    async fn read(&mut self, mut inbox: Inbox, first_wait: Duration) -> Result<(), Break> {
        self.is_answered = false;
        let mut cancel = pin!(self.job.reader.cancel().clone().cancelled_owned().fuse());
        let (mut now, renew_every) = (Instant::now(), self.job.renew_every());
        let (mut silence_end, mut next_renewal) = (now + first_wait, now + renew_every);
        // Frames don't move it, which would cost far more than its ringing now and then.
        let mut alarm = pin!(sleep_until(silence_end.min(next_renewal)));
        let (mut wants_cancel, mut cancelled_at) = (false, None);
        let (mut unrenewed_bytes, mut was_late) = (0, false);
        loop {
            tokio::select! {
                biased;
                () = &mut cancel => wants_cancel = true,
                delivery = inbox.next() => {
                    let delivery = delivery.ok_or_else(|| Break::Failed(Error::closed()))?;
                    now = Instant::now();
                    (silence_end, was_late) = (now + MAX_SILENCE, false);
                    unrenewed_bytes += delivery.body().len();
                    match self.take(delivery, now)? {
                        Taken::Last => return Ok(()),
                        Taken::Other => {}
                        // A worker that doubts whether the caller is still there waits for this.
                        Taken::PingBeforeStart => next_renewal = now,
                        Taken::WithNoRoomLeft => {
                            let room = Box::pin(timeout(STALL, self.job.reader.room()));
                            room.await.map_err(|_| Break::Stalled)?;
                        }
                    }
                }
                () = &mut alarm => {
                    now = Instant::now();
                    if now - alarm.deadline() >= LATE && !std::mem::replace(&mut was_late, true) {
                        silence_end = silence_end.max(now + LATE);
                    }
                    if now >= silence_end {
                        return Err(Break::Lost(Error::Silent(MAX_SILENCE)));
                    }
                    let next = if now < next_renewal { next_renewal } else { now + renew_every };
                    alarm.as_mut().reset(silence_end.min(next));
                }
            }
            if now >= next_renewal || unrenewed_bytes >= RENEW_AFTER_BYTES {
                (next_renewal, unrenewed_bytes) = (now + renew_every, 0);
                self.job.client.reconnects.notice();
                // A cancel may have been lost.
                self.job
                    .send_control(if wants_cancel { Control::Cancel } else { Control::Renew })
                    .await;
            }
            // A queued job names its control subject in its first ping, and a new one if it moves.
            if wants_cancel && cancelled_at != self.job.control {
                cancelled_at.clone_from(&self.job.control);
                self.job.send_control(Control::Cancel).await;
            }
            if cancelled_at.is_some() && self.job.reader.is_gone() {
                return Ok(());
            }
        }
    }

    /// Not `async`: each stream would keep room for a frame, which is cold when the next one comes.
    fn take(&mut self, delivery: Delivery, now: Instant) -> Result<Taken, Break> {
        let (body, message) = (delivery.body(), delivery.message());
        if message.is_some_and(|it| it.status == Some(StatusCode::NO_RESPONDERS)) {
            return Err(Break::Failed(Error::no_responders()));
        }
        if is_receipt(body) {
            self.job.is_recorded = true;
            return Ok(Taken::Other);
        }
        self.is_answered = true;
        let gap = Break::Lost(Error::Gap { seq: self.next_seq });
        // The empty message comes after the last frame, so that one is lost.
        if body.is_empty() {
            return Err(gap);
        }
        let frame = (self.job.client.encoding.decode(body))
            .map_err(|error| Break::Failed(Error::protocol(error)))?;
        if let Event::Start(start) = &frame.event
            && let Some(secret) =
                message.and_then(|it| it.headers.as_ref()?.get(Subjects::DIRECT_HEADER))
        {
            self.job.note_worker(start, secret.as_str());
        }
        match &frame.event {
            Event::Start(Start { control, .. }) | Event::Ping(Ping { control, .. })
                if !control.is_empty() =>
            {
                self.job.control = Some(control.clone());
            }
            Event::Error(error) if frame.seq <= self.next_seq => {
                return Err(Break::Failed(error.clone().into()));
            }
            _ => {}
        }
        if frame.seq > self.next_seq {
            return Err(gap);
        }
        self.job.retries.note_sign_of_life(now);
        if frame.seq < self.next_seq || matches!(frame.event, Event::Ping(_)) {
            return Ok(if self.has_started() { Taken::Other } else { Taken::PingBeforeStart });
        }
        self.next_seq += 1;
        let is_done = matches!(frame.event, Event::Done(_));
        Ok(match self.job.pass_on(frame.event, body.len(), now) {
            _ if is_done => Taken::Last,
            true => Taken::Other,
            false => Taken::WithNoRoomLeft,
        })
    }
}

pub(crate) fn encode(control: Control) -> bytes::Bytes {
    serde_json::to_vec(&control).unwrap_or_default().into()
}
