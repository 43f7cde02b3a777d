//! What must go on while a job waits for anything: pings, its caller's presence and its time limits.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use inferry_schemas::timing::PING_AFTER;
use inferry_schemas::{ErrorKind, JobError};
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::CancellationToken;

use super::control::Watched;
use super::link::Link;
use super::{Replies, Reply};

const CHECK_CALLER_EVERY: Duration = Duration::from_millis(100);
/// How long a streaming job runs on, into its history, while the worker has no NATS server.
const MAX_OFFLINE: Duration = Duration::from_secs(10);

pub(crate) struct Watch {
    reply: Arc<Reply>,
    watched: Watched,
    link: Arc<Link>,
    stopping: CancellationToken,
    /// When the caller was last known to wait.
    confirmed: Option<Instant>,
    arrived: Instant,
    timeout: Option<Duration>,
    engine_timeout: Duration,
    offline_since: Option<Instant>,
    next_ping: Instant,
    /// Rings about once a second. Tokens don't move it, which would cost far more.
    alarm: Pin<Box<Sleep>>,
}

impl Watch {
    pub(super) fn new(replies: &Replies, reply: Arc<Reply>, arrived: Instant) -> Self {
        replies.watched.lock().insert(Arc::as_ptr(&reply).addr(), Arc::clone(&reply));
        Self {
            reply,
            watched: Arc::clone(&replies.watched),
            link: Arc::clone(&replies.link),
            stopping: replies.stopping.clone(),
            confirmed: Some(Instant::now()),
            arrived,
            timeout: None,
            engine_timeout: replies.engine_timeout,
            offline_since: None,
            next_ping: arrived + PING_AFTER,
            alarm: Box::pin(tokio::time::sleep_until(arrived + PING_AFTER)),
        }
    }

    pub fn reply(&self) -> &Arc<Reply> {
        &self.reply
    }

    pub fn arrived(&self) -> Instant {
        self.arrived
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

    /// Whether the caller may have given this attempt up, and be getting its answer elsewhere.
    pub fn doubts_caller(&self) -> bool {
        self.reply.streams()
            && (self.confirmed.is_none_or(|confirmed| self.link.has_lapsed_since(confirmed))
                || self.reply.presence.is_unheard())
    }

    /// Waits for a sign of the caller. `None` if that is a cancel.
    pub async fn confirm_caller(&mut self) -> Result<Option<()>, JobError> {
        let (reply, link) = (Arc::clone(&self.reply), Arc::clone(&self.link));
        let confirming = async {
            let began = Instant::now();
            while link.is_lapsed() {
                if began.elapsed() >= MAX_OFFLINE {
                    return Err(offline());
                }
                sleep(CHECK_CALLER_EVERY).await;
            }
            let asked = Instant::now();
            reply.ping().await?;
            while !reply.presence.has_answered(asked) {
                sleep(CHECK_CALLER_EVERY).await;
            }
            Ok(asked)
        };
        self.confirmed = self.unless_cancelled(confirming).await?;
        Ok(self.confirmed.map(drop))
    }

    /// Waits for `work` with no ping and no limit, while another worker may be answering the caller.
    pub async fn in_silence<T>(&mut self, work: impl Future<Output = T>) -> Result<T, JobError> {
        let began = Instant::now();
        let value = self.stopping.run_until_cancelled(work).await.ok_or_else(stopping)?;
        self.confirmed.take_if(|_| began.elapsed() > PING_AFTER);
        Ok(value)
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
                () = self.stopping.cancelled() => return Err(stopping()),
                () = &mut self.alarm => self.on_alarm().await?,
                value = &mut work => return value.map(Some),
            }
        }
    }

    async fn on_alarm(&mut self) -> Result<(), JobError> {
        if let Some(timeout) =
            self.timeout.filter(|_| self.deadline().is_some_and(|it| it <= Instant::now()))
        {
            let message = format!("the job did not finish within {} ms", timeout.as_millis());
            return Err(JobError::new(ErrorKind::Timeout, message).with_param("timeout_ms"));
        }
        self.check_caller()?;
        let (last_event, last_progress) = self.reply.last_event_and_progress();
        if self.reply.has_call()
            && last_progress.is_some_and(|last| last.elapsed() >= self.engine_timeout)
        {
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
        if self.link.is_connected() || !self.reply.streams() {
            self.offline_since = None;
        } else if self.offline_since.get_or_insert_with(Instant::now).elapsed() >= MAX_OFFLINE {
            return Err(offline());
        }
        // A `renew` may be held up, and that is not the caller's fault.
        if presence.is_announced() && (self.offline_since.is_some() || self.link.is_lapsed()) {
            presence.renew();
        }
        if presence.lease_end().is_some_and(|end| end <= Instant::now()) {
            let message = "the job's lease ran out: send `renew` more often than lease_ms";
            return Err(JobError::new(ErrorKind::LeaseLapsed, message).with_param("lease_ms"));
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        let from = self.arrived + *self.reply.excused.lock();
        let is_paused = self.reply.is_row && !self.reply.has_call();
        Some(if is_paused { from.max(Instant::now()) } else { from } + self.timeout?)
    }

    fn set_alarm(&mut self) {
        let limits = [self.deadline(), self.reply.presence.lease_end()].into_iter().flatten();
        self.alarm.as_mut().reset(limits.fold(self.next_ping, Instant::min));
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.watched.lock().remove(&Arc::as_ptr(&self.reply).addr());
    }
}

fn offline() -> JobError {
    JobError::new(
        ErrorKind::WorkerUnavailable,
        "the worker has lost its NATS server: send the job again",
    )
}

fn stopping() -> JobError {
    JobError::new(ErrorKind::WorkerUnavailable, "the worker is stopping: send the job again")
}
