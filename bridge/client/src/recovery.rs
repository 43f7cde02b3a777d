//! The task behind a [`Frames`](crate::Frames): sends the job until its answer is whole.

use std::time::Duration;

use bytes::Buf;
use inferry_schemas::timing::RENEW_EVERY;
use inferry_schemas::{Control, ErrorKind, Event, JobError, JobKind, Start};
use tokio::time::{Instant, sleep, timeout_at};

use crate::attempt::{Attempt, encode};
use crate::body::{Body, PreparedJob};
use crate::frames::Reader;
use crate::inbox::Inbox;
use crate::retry::Retries;
use crate::seen::Seen;
use crate::{Client, Error};

/// Attempts in a row that may start and bring nothing. The job may be what kills them.
const MAX_STRIKES: u32 = 3;
/// At the deadline the worker's own error, or its last frame, may be on its way.
const DEADLINE_GRACE: Duration = Duration::from_millis(100);
const CHECK_CONNECTION_EVERY: Duration = Duration::from_millis(50);

pub(crate) struct Recovery {
    pub client: Client,
    pub reader: Reader,
    pub retries: Retries,
    /// The control subject of the current attempt, once a worker has shown that it has the job.
    pub control: Option<String>,
    /// How often a worker that ran the job was taken for dead, on its silence alone.
    pub workers_given_up: u32,
    /// A JetStream stream has acknowledged the job.
    pub is_recorded: bool,
    /// The current attempt went to one worker's own subject.
    is_detour: bool,
    kind: JobKind,
    model: String,
    body: Body,
    seen: Seen,
    /// From the job's `timeout_ms`, which covers all attempts.
    deadline: Option<Instant>,
    strikes: u32,
    met_bad_token: bool,
    /// What ended the last attempt that had started.
    loss: Option<Error>,
    /// No sign of a worker for the model has been seen yet.
    is_fresh: bool,
}

impl Recovery {
    pub fn new(client: &Client, model: &str, job: PreparedJob, reader: Reader) -> Self {
        let (PreparedJob { kind, body, seen }, now) = (job, Instant::now());
        client.reconnects.notice();
        let timeout = body.attempt.timeout_ms.and_then(|ms| u32::try_from(ms).ok());
        Self {
            client: client.clone(),
            reader,
            retries: Retries::before_start(&client.retry, now),
            control: None,
            workers_given_up: 0,
            is_recorded: false,
            is_detour: false,
            kind,
            model: model.to_owned(),
            seen,
            body,
            deadline: timeout.filter(|&ms| ms > 0).map(|ms| now + Duration::from_millis(ms.into())),
            strikes: 0,
            met_bad_token: false,
            loss: None,
            is_fresh: true,
        }
    }

    /// Sends the job now, unless that would mean waiting for a server or a worker.
    pub async fn send_at_once(&mut self) -> Result<Option<Inbox>, Error> {
        let body = self.body.to_json()?;
        if !self.client.is_connected()
            || body.remaining() > self.client.part_size()
            || self.client.fleet.needs_detour(&self.model)
        {
            return Ok(None);
        }
        match self.client.request_frames(self.subject(), body).await {
            Err(error) if error.is_transient() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub async fn run(mut self, inbox: Option<Inbox>) {
        let outcome = match self.deadline {
            None => self.attempts(inbox).await,
            Some(deadline) => {
                let attempts =
                    Box::pin(timeout_at(deadline + DEADLINE_GRACE, self.attempts(inbox)));
                attempts.await.unwrap_or_else(|_| Err(too_late()))
            }
        };
        if let Err(error) = outcome {
            self.reader.fail(error);
            // A worker that got the job late counts its time from then.
            self.send_control(Control::Cancel).await;
        }
    }

    /// Whatever is lost here is made up for by the next one, or by the lease.
    pub async fn send_control(&self, control: Control) {
        if let Some(subject) = self.control.clone().filter(|_| self.client.is_connected()) {
            let _ = Box::pin(self.client.send_control(subject, encode(control))).await;
        }
    }

    async fn attempts(&mut self, mut inbox: Option<Inbox>) -> Result<(), Error> {
        while let Err(error) = self.attempt(inbox.take()).await {
            let error = error.about(&self.model);
            if let Err(error) = Box::pin(self.prepare_retry(error)).await {
                // The model exists, so what became of its worker says more.
                let says_more = matches!(error, Error::NoWorker { .. }) && self.seen.has_start();
                return Err(self.loss.take().filter(|_| says_more).unwrap_or(error));
            }
        }
        Ok(())
    }

    /// Gives the reader an event that it has not had. Returns whether it has room for more.
    pub fn pass_on(&mut self, event: Event, encoded_bytes: usize, now: Instant) -> bool {
        let (had_start, best) = (self.seen.has_start(), self.seen.best);
        if had_start && matches!(event, Event::Start(_)) {
            self.reader.note_continuation();
        }
        let Some(frame) = self.seen.add(event) else { return true };
        if let Event::Start(start) = &frame.event {
            self.body.note_start(start);
            // Behind an alias there may be several models, and only this one can go on with the answer.
            if !start.model.is_empty() && start.model != self.model {
                self.client
                    .fleet
                    .note_served(&std::mem::replace(&mut self.model, start.model.clone()));
            }
        }
        if matches!(frame.event, Event::Start(_) | Event::Done(_)) {
            self.client.fleet.note_served(&self.model);
        }
        if !had_start || self.seen.best > best {
            self.retries = Retries::after_start(&self.client.retry, now);
        }
        self.reader.give(frame, encoded_bytes)
    }

    pub fn note_worker(&self, start: &Start, secret: &str) {
        if !self.is_detour {
            self.client.fleet.note_start(&self.model, start, secret);
        }
    }

    pub fn renew_every(&self) -> Duration {
        let lease_ms = self.body.attempt.lease_ms.unwrap_or_default().unsigned_abs();
        Duration::from_millis(lease_ms.div_ceil(3).max(1)).min(RENEW_EVERY)
    }

    /// Waits out a NATS outage. What was published meanwhile would be sent when nobody wants it.
    pub async fn connected(&mut self) -> Result<(), Error> {
        while !self.client.is_connected() {
            if !self.retries.wait_out_outage() || self.reader.cancel().is_cancelled() {
                return Err(Error::away());
            }
            sleep(CHECK_CONNECTION_EVERY).await;
        }
        Ok(())
    }

    async fn attempt(&mut self, inbox: Option<Inbox>) -> Result<(), Error> {
        let inbox = match inbox {
            Some(inbox) => inbox,
            None => {
                Box::pin(self.send()).await.inspect_err(|error| self.note_failure(error, false))?
            }
        };
        let best = self.seen.best;
        let mut attempt = Attempt::new(self);
        let outcome = attempt.follow(inbox).await;
        let (has_started, Attempt { has_stalled, is_unanswered, .. }) =
            (attempt.has_started(), attempt);
        let was_taken = self.control.take().is_some();
        self.is_fresh &= !was_taken;
        if let Err(error) = &outcome
            && (!was_taken || is_unanswered)
        {
            self.note_failure(error, was_taken);
        }
        if matches!(&outcome, Err(Error::Job(error)) if error.is(ErrorKind::LeaseLapsed))
            && !has_stalled
        {
            self.body.lengthen_lease();
        }
        let is_busy = matches!(&outcome, Err(Error::Job(error)) if error.code == 429);
        if self.seen.best > best || has_stalled {
            self.strikes = 0;
        } else if has_started && !is_busy && !is_unanswered {
            self.strikes += 1;
        }
        if has_started {
            self.loss = None;
        }
        outcome
    }

    /// A worker that falls silent with a job may have frozen with its whole site, as may one that never
    /// answers. A detour on which nobody answers is given up.
    fn note_failure(&self, error: &Error, was_taken: bool) {
        let is_dead_end = self.is_detour && matches!(error, Error::NoWorker { .. });
        if (is_dead_end || matches!(error, Error::Silent(_))) && !self.client.is_unsettled() {
            self.client.fleet.note_silence(&self.model, self.is_detour && !was_taken);
        }
    }

    async fn send(&mut self) -> Result<Inbox, Error> {
        self.connected().await?;
        if let Some(left) = self.time_left()? {
            self.body.attempt.timeout_ms = Some(left.as_millis().max(1) as i64);
        }
        let detour = self.client.detour(self.kind, &self.model).await;
        self.is_detour = detour.is_some();
        let body = self.body.to_json()?;
        let is_in_parts = body.remaining() > self.client.part_size();
        let inbox =
            self.client.request_frames(detour.unwrap_or_else(|| self.subject()), body).await?;
        self.is_fresh &= !is_in_parts;
        Ok(inbox)
    }

    /// Readies the next attempt, or returns the error that the reader gets.
    async fn prepare_retry(&mut self, mut error: Error) -> Result<(), Error> {
        if matches!(error, Error::Silent(_))
            && !self.seen.has_start()
            && self.client.awaits_worker(&self.model).await
        {
            error = Error::no_responders().about(&self.model);
        }
        self.client.check_served(&self.model, &error, self.is_recorded, &mut self.is_fresh).await?;
        if self.seen.has_tokens()
            && matches!(&error, Error::Job(refusal) if refusal.param.as_deref() == Some("resume")
                && refusal.is(ErrorKind::Unsupported))
            && let Some(loss) = self.loss.take()
        {
            (self.body.can_continue, error) = (false, loss);
        }
        // A second one is no accident, and sampling past each would hide a wrong tokenizer.
        if matches!(&error, Error::Job(error) if error.is(ErrorKind::UndecodableToken))
            && std::mem::replace(&mut self.met_bad_token, true)
        {
            return Err(error);
        }
        let may_return = self.client.is_unsettled() || self.client.has_served(&self.model);
        let pause = self.retries.pause_after(&error, may_return);
        let is_of_use = |pause: &Duration| {
            let is_asked = matches!(&error, Error::Job(error) if error.retry_after_ms.is_some());
            !is_asked || self.deadline.is_none_or(|deadline| *pause < deadline - Instant::now())
        };
        let Some(pause) = pause.filter(is_of_use).filter(|_| self.strikes < MAX_STRIKES) else {
            return Err(error);
        };
        if self.seen.has_start() {
            if !self.body.can_continue && self.seen.has_tokens() {
                if !self.reader.restart() {
                    return Err(error);
                }
                self.seen.forget_choices();
            }
            self.body.attempt.resume = self.seen.next_attempt();
        }
        if self.reader.cancel().run_until_cancelled(sleep(pause)).await.is_none() {
            return Err(error);
        }
        self.loss.get_or_insert(error);
        Ok(())
    }

    fn subject(&self) -> String {
        self.client.subjects.job(self.kind, &self.model)
    }

    fn time_left(&self) -> Result<Option<Duration>, Error> {
        match self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => Err(too_late()),
            left => Ok(left),
        }
    }
}

fn too_late() -> Error {
    let error = JobError::new(ErrorKind::Timeout, "the job did not finish in time");
    error.with_param("timeout_ms").into()
}
