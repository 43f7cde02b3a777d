//! What must go on while a job waits for anything: pings, control messages and its time limits.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use inferry_schemas::{Control, ErrorKind, JobError};
use tokio::time::{Instant, Sleep};

use crate::control::Mailbox;
use crate::reply::Reply;

const PING_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Watch {
    reply: Arc<Reply>,
    mailbox: Mailbox,
    arrived: Instant,
    timeout: Option<Duration>,
    engine_timeout: Duration,
    cancelled: bool,
    next_ping: Instant,
    /// Rings about once a second. Tokens don't move it, which would cost far more.
    alarm: Pin<Box<Sleep>>,
}

impl Watch {
    pub fn new(reply: Reply, mailbox: Mailbox, engine_timeout: Duration) -> Self {
        let arrived = Instant::now();
        Self {
            reply: Arc::new(reply),
            mailbox,
            arrived,
            timeout: None,
            engine_timeout,
            cancelled: false,
            next_ping: arrived + PING_AFTER,
            alarm: Box::pin(tokio::time::sleep_until(arrived + PING_AFTER)),
        }
    }

    pub fn reply(&self) -> &Arc<Reply> {
        &self.reply
    }

    pub fn control_subject(&self) -> &str {
        self.mailbox.subject()
    }

    pub fn elapsed(&self) -> Duration {
        self.arrived.elapsed()
    }

    /// Limits the job's time, counted from its arrival.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
        self.set_alarm();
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
        // From `start` on, a job always has an engine call.
        let (last_event, last_progress) = self.reply.last_event_and_progress();
        if last_progress.is_some_and(|last| last.elapsed() >= self.engine_timeout) {
            let message = format!("the engine sent no token for {:?}", self.engine_timeout);
            return Err(JobError::new(ErrorKind::EngineLost, message));
        }
        self.next_ping = self.next_ping.max(last_event.unwrap_or(self.arrived) + PING_AFTER);
        if Instant::now() >= self.next_ping {
            self.reply.ping(self.mailbox.subject()).await?;
            self.next_ping = Instant::now() + PING_AFTER;
        }
        self.set_alarm();
        Ok(())
    }

    fn set_alarm(&mut self) {
        let deadline = self.timeout.map_or(self.next_ping, |timeout| self.arrived + timeout);
        self.alarm.as_mut().reset(self.next_ping.min(deadline));
    }
}
