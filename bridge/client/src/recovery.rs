//! The task behind a [`Frames`](crate::Frames): sends the job until its answer is whole.

use std::time::Duration;

use async_nats::Subscriber;
use inferry_schemas::{ErrorKind, Event, Job, JobError, JobKind};
use tokio::time::{Instant, sleep};

use crate::attempt::Attempt;
use crate::body::Body;
use crate::frames::Reader;
use crate::patience::Patience;
use crate::seen::Seen;
use crate::{Client, Error};

/// Attempts in a row that may start and bring nothing. The job may be what kills them.
const MAX_STRIKES: u32 = 3;
const MAX_RENEW_EVERY: Duration = Duration::from_millis(1500);
const CHECK_CONNECTION_EVERY: Duration = Duration::from_millis(50);

pub(crate) struct Recovery {
    pub client: Client,
    pub reader: Reader,
    pub patience: Patience,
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
    pub fn new(client: &Client, model: &str, job: &Job, reader: Reader) -> Result<Self, Error> {
        let (body, now) = (Body::new(job)?, Instant::now());
        client.reconnects.notice();
        let timeout = body.attempt.timeout_ms.and_then(|ms| u32::try_from(ms).ok());
        Ok(Self {
            client: client.clone(),
            reader,
            patience: Patience::new(client.admission_patience, now),
            kind: job.kind(),
            model: model.to_owned(),
            seen: Seen::new(body.attempt.resume.clone().unwrap_or_default()),
            body,
            deadline: timeout.filter(|&ms| ms > 0).map(|ms| now + Duration::from_millis(ms.into())),
            strikes: 0,
            met_bad_token: false,
            loss: None,
            is_fresh: true,
        })
    }

    /// Sends the job now, unless that would mean waiting for a server or a worker.
    pub async fn send_at_once(&mut self) -> Result<Option<Subscriber>, Error> {
        let body = self.body.to_bytes()?;
        if !self.client.is_connected() || body.len() > self.client.part_size() {
            return Ok(None);
        }
        match self.client.request(self.subject(), body).await {
            Err(error) if error.is_passing() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub async fn run(mut self, mut inbox: Option<Subscriber>) {
        while let Err(error) = self.attempt(inbox.take()).await {
            if let Err(mut error) = Box::pin(self.prepare_retry(error)).await {
                if let Error::NoWorker { model } = &mut error {
                    model.clone_from(&self.model);
                    // The model exists, so what became of its worker says more.
                    error = self.loss.filter(|_| self.seen.has_start()).unwrap_or(error);
                }
                return self.reader.fail(error);
            }
        }
    }

    /// Gives the reader an event that it has not had. Returns whether it has room for more.
    pub fn pass_on(&mut self, event: Event, encoded_bytes: usize, now: Instant) -> bool {
        let (had_start, best) = (self.seen.has_start(), self.seen.best);
        let Some(frame) = self.seen.add(event) else { return true };
        if let Event::Start(start) = &frame.event {
            self.body.attempt.job_id = Some(start.id.clone());
            self.body.attempt.fingerprint = Some(start.fingerprint.clone());
        }
        if !had_start || self.seen.best > best {
            self.patience = Patience::new(self.client.patience, now);
        }
        self.reader.give(frame, encoded_bytes)
    }

    pub fn renew_every(&self) -> Duration {
        let lease_ms = self.body.attempt.lease_ms.unwrap_or_default().unsigned_abs();
        Duration::from_millis(lease_ms.div_ceil(3).max(1)).min(MAX_RENEW_EVERY)
    }

    /// Waits out a NATS outage. What was published meanwhile would be sent when nobody wants it.
    pub async fn connected(&mut self) -> Result<(), Error> {
        while !self.client.is_connected() {
            self.time_left()?;
            if !self.patience.spend() || self.reader.cancel().is_cancelled() {
                return Err(Error::away());
            }
            sleep(CHECK_CONNECTION_EVERY).await;
        }
        Ok(())
    }

    async fn attempt(&mut self, inbox: Option<Subscriber>) -> Result<(), Error> {
        let inbox = match inbox {
            Some(inbox) => inbox,
            None => Box::pin(self.send()).await?,
        };
        let best = self.seen.best;
        let mut attempt = Attempt::new(self);
        let outcome = attempt.follow(inbox).await;
        let (has_started, was_heard) = (attempt.has_started(), attempt.was_heard());
        let has_stalled = attempt.has_stalled;
        self.is_fresh &= !was_heard;
        let is_busy = matches!(&outcome, Err(Error::Job(error)) if error.code == 429);
        if self.seen.best > best || has_stalled {
            self.strikes = 0;
        } else if has_started && !is_busy {
            self.strikes += 1;
        }
        if has_started {
            self.loss = None;
        }
        outcome
    }

    async fn send(&mut self) -> Result<Subscriber, Error> {
        self.connected().await?;
        if let Some(left) = self.time_left()? {
            self.body.attempt.timeout_ms = Some(left.as_millis().max(1) as i64);
        }
        let body = self.body.to_bytes()?;
        let is_in_parts = body.len() > self.client.part_size();
        let inbox = self.client.request(self.subject(), body).await?;
        self.is_fresh &= !is_in_parts;
        Ok(inbox)
    }

    /// Readies the next attempt, or returns the error that the reader gets.
    async fn prepare_retry(&mut self, mut error: Error) -> Result<(), Error> {
        if self.is_fresh && !self.client.is_unsettled() {
            self.is_fresh = false;
            match &error {
                Error::NoWorker { .. } => return Err(error),
                Error::Silent(_) if self.client.hides_absence_of(&self.model).await => {
                    return Err(Error::NoWorker { model: String::new() });
                }
                _ => {}
            }
        }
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
        if !error.is_passing() || self.strikes == MAX_STRIKES || !self.patience.spend() {
            return Err(error);
        }
        if self.seen.has_start() {
            if !self.body.can_continue && self.seen.has_tokens() {
                if !self.reader.restart() {
                    return Err(error);
                }
                self.seen.forget_choices();
            }
            self.body.attempt.resume = self.seen.next_attempt();
        }
        let pause = sleep(self.patience.backoff());
        if self.reader.cancel().run_until_cancelled(pause).await.is_none() {
            return Err(error);
        }
        self.patience.spend();
        self.loss.get_or_insert(error);
        Ok(())
    }

    fn subject(&self) -> String {
        self.client.subjects.job(self.kind, &self.model)
    }

    fn time_left(&self) -> Result<Option<Duration>, Error> {
        match self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => {
                let error = JobError::new(ErrorKind::Timeout, "the job did not finish in time");
                Err(error.with_param("timeout_ms").into())
            }
            left => Ok(left),
        }
    }
}
