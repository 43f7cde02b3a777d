//! What must go on while a job waits for anything: pings, its caller's presence and its time limits.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use inferry_schemas::{ErrorKind, JobError};
use tokio::time::{Instant, Sleep};
use tokio_util::sync::CancellationToken;

use crate::Shared;
use crate::reply::Reply;

const PING_AFTER: Duration = Duration::from_secs(1);
/// How long a streaming job runs on, into its history, while the worker has no NATS server.
const MAX_OFFLINE: Duration = Duration::from_secs(10);

pub(crate) struct Watch {
    reply: Arc<Reply>,
    stopping: CancellationToken,
    arrived: Instant,
    timeout: Option<Duration>,
    engine_timeout: Duration,
    offline_since: Option<Instant>,
    next_ping: Instant,
    /// Rings about once a second. Tokens don't move it, which would cost far more.
    alarm: Pin<Box<Sleep>>,
}

impl Watch {
    pub fn new(shared: &Shared, reply: Arc<Reply>, arrived: Instant) -> Self {
        Self {
            reply,
            stopping: shared.stopping.clone(),
            arrived,
            timeout: None,
            engine_timeout: shared.config.engine_timeout,
            offline_since: None,
            next_ping: arrived + PING_AFTER,
            alarm: Box::pin(tokio::time::sleep_until(arrived + PING_AFTER)),
        }
    }

    pub fn reply(&self) -> &Arc<Reply> {
        &self.reply
    }

    pub fn elapsed(&self) -> Duration {
        self.arrived.elapsed()
    }

    /// Limits the job's time, counted from its arrival.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
        self.set_alarm();
    }

    /// Starts the lease, unless a ping has.
    pub fn note_start(&mut self) {
        self.reply.presence.announce();
        self.set_alarm();
    }

    /// Waits for `work`. `None` if the job is cancelled, now or before.
    pub async fn unless_cancelled<T>(
        &mut self,
        work: impl Future<Output = Result<T, JobError>>,
    ) -> Result<Option<T>, JobError> {
        if self.reply.presence.is_cancelled() { Ok(None) } else { self.until_cancel(work).await }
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
                // Work that is always ready must not starve the rest.
                biased;
                cancel = self.reply.presence.interruption() => return cancel.map(|()| None),
                () = self.stopping.cancelled() => {
                    let message = "the worker is stopping: send the job again";
                    return Err(JobError::new(ErrorKind::WorkerUnavailable, message));
                }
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
        self.check_caller()?;
        // From `start` on, a job always has an engine call.
        let (last_event, last_progress) = self.reply.last_event_and_progress();
        if last_progress.is_some_and(|last| last.elapsed() >= self.engine_timeout) {
            let message = format!("the engine sent no token for {:?}", self.engine_timeout);
            return Err(JobError::new(ErrorKind::EngineLost, message));
        }
        self.next_ping = self.next_ping.max(last_event.unwrap_or(self.arrived) + PING_AFTER);
        if Instant::now() >= self.next_ping {
            self.reply.ping().await?;
            self.next_ping = Instant::now() + PING_AFTER;
        }
        self.set_alarm();
        Ok(())
    }

    fn check_caller(&mut self) -> Result<(), JobError> {
        let presence = &self.reply.presence;
        if self.reply.is_connected() || !self.reply.streams() {
            self.offline_since = None;
        } else if self.offline_since.get_or_insert_with(Instant::now).elapsed() < MAX_OFFLINE {
            // No `renew` can get here, and that is not the caller's fault.
            presence.renew();
        } else {
            let message = "the worker has lost its NATS server: send the job again";
            return Err(JobError::new(ErrorKind::WorkerUnavailable, message));
        }
        if presence.lease_end().is_some_and(|end| end <= Instant::now()) {
            let message = "the job's lease ran out: send `renew` more often than lease_ms";
            return Err(JobError::new(ErrorKind::LeaseLapsed, message).with_param("lease_ms"));
        }
        Ok(())
    }

    fn set_alarm(&mut self) {
        let deadline = self.timeout.map(|timeout| self.arrived + timeout);
        let limits = [deadline, self.reply.presence.lease_end()].into_iter().flatten();
        self.alarm.as_mut().reset(limits.fold(self.next_ping, Instant::min));
    }
}
