//! What must go on while a job waits for anything: pings, control messages and its time limits.

use std::pin::{Pin, pin};
use std::time::Duration;

use inferry_schemas::{Control, ErrorKind, JobError};
use tokio::time::{Instant, Sleep};

use crate::control::Mailbox;
use crate::reply::Reply;

pub(crate) struct Watch {
    pub reply: Reply,
    mailbox: Mailbox,
    arrived: Instant,
    timeout: Option<Duration>,
    engine_timeout: Duration,
    /// Unset until the job has an engine call.
    engine_heard: Option<Instant>,
    cancelled: bool,
    /// Wakes about once a second. Tokens only move the instants above, which is far cheaper.
    alarm: Pin<Box<Sleep>>,
}

impl Watch {
    pub fn new(reply: Reply, mailbox: Mailbox, engine_timeout: Duration) -> Self {
        Self {
            alarm: Box::pin(tokio::time::sleep_until(reply.next_ping())),
            reply,
            mailbox,
            arrived: Instant::now(),
            timeout: None,
            engine_timeout,
            engine_heard: None,
            cancelled: false,
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.arrived.elapsed()
    }

    /// Limits the job's time, counted from its arrival.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
        self.set_alarm();
    }

    /// Gives the engine its full time again: a call has started, or has brought a token.
    pub fn note_engine_progress(&mut self) {
        self.engine_heard = Some(Instant::now());
    }

    /// Waits for `work`. `None` if the job is cancelled, now or before.
    pub async fn unless_cancelled<T>(
        &mut self,
        work: impl Future<Output = Result<T, JobError>>,
    ) -> Result<Option<T>, JobError> {
        if self.cancelled { Ok(None) } else { self.until_cancel(work).await }
    }

    /// Waits for `work` that even a cancelled job needs.
    pub async fn through_cancel<T>(
        &mut self,
        work: impl Future<Output = Result<T, JobError>>,
    ) -> Result<T, JobError> {
        let mut work = pin!(work);
        loop {
            if let Some(value) = self.until_cancel(&mut work).await? {
                return Ok(value);
            }
        }
    }

    async fn until_cancel<T>(
        &mut self,
        work: impl Future<Output = Result<T, JobError>>,
    ) -> Result<Option<T>, JobError> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                // Work that is always ready must not starve the other two.
                biased;
                control = self.mailbox.next() => match control {
                    Some(Control::Cancel) => {
                        self.cancelled = true;
                        return Ok(None);
                    }
                    Some(_) => {}
                    None => {
                        let message = "the worker is stopping: send the job again";
                        return Err(JobError::new(ErrorKind::WorkerUnavailable, message));
                    }
                },
                () = &mut self.alarm => self.on_alarm().await?,
                value = &mut work => return value.map(Some),
            }
        }
    }

    async fn on_alarm(&mut self) -> Result<(), JobError> {
        if let Some(timeout) = self.timeout.filter(|&timeout| self.elapsed() >= timeout) {
            let message = format!("the job did not finish within {} ms", timeout.as_millis());
            return Err(JobError::new(ErrorKind::Timeout, message).with_param("timeout_ms"));
        }
        if self.engine_heard.is_some_and(|heard| heard.elapsed() >= self.engine_timeout) {
            let message = format!("the engine sent no token for {:?}", self.engine_timeout);
            return Err(JobError::new(ErrorKind::EngineLost, message));
        }
        if Instant::now() >= self.reply.next_ping() {
            self.reply.ping().await?;
        }
        self.set_alarm();
        Ok(())
    }

    fn set_alarm(&mut self) {
        let ping = self.reply.next_ping();
        let deadline = self.timeout.map_or(ping, |timeout| self.arrived + timeout);
        self.alarm.as_mut().reset(ping.min(deadline));
    }
}
