//! Whether a job is sent again, and when.

use std::time::Duration;

use inferry_schemas::ErrorKind;
use tokio::time::Instant;

use crate::Error;

const DEFAULT_LIMIT: Duration = Duration::from_secs(30);
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_millis(500);
/// Enough for several outages while a job waits in queues, yet a job that kills its workers ends.
const MAX_REFILLS: u32 = 3;

/// How long a job is sent again, by what stands in its way. Each but `unserved` is 30 s by default, and a job's
/// `timeout_ms` ends all of them.
///
/// Before `start`, each limit holds for a run of failures of its kind, and the longest for all
/// together. Time in a worker's queue does not count, and starts the limits again, up to three
/// times their length in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RetryPolicy {
    /// Workers refuse the job: the fleet is full, or has no engine.
    pub refusals: Duration,
    /// The workers that get the job say nothing, or hand it back as `worker_unavailable`.
    pub silence: Duration,
    /// NATS is away, or has only just come back.
    pub outage: Duration,
    /// Nobody serves the model, or its workers have no engine, as in a fleet that scales from zero.
    /// By default that is not waited for, unless the model was served a moment ago.
    pub unserved: Duration,
    /// After `start`, whatever the cause. Each token resets it.
    pub continuation: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        let [refusals, silence, outage, continuation] = [DEFAULT_LIMIT; 4];
        Self { refusals, silence, outage, unserved: Duration::ZERO, continuation }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    Refusal,
    Silence,
    Outage,
    Unserved,
}

/// What is left of a policy, for one job.
pub(crate) struct Retries {
    /// By cause.
    limits: [Duration; 4],
    left: Duration,
    refill_left: Duration,
    /// The latest cause, and the time that it has taken.
    run: (Cause, Duration),
    since: Instant,
    backoff: Duration,
}

impl Retries {
    pub fn before_start(policy: &RetryPolicy, now: Instant) -> Self {
        Self::new([policy.refusals, policy.silence, policy.outage, policy.unserved], now)
    }

    pub fn after_start(policy: &RetryPolicy, now: Instant) -> Self {
        Self::new([policy.continuation; 4], now)
    }

    fn new(limits: [Duration; 4], since: Instant) -> Self {
        let (left, run) = (longest(limits), (Cause::Refusal, Duration::ZERO));
        let refill_left = left.saturating_mul(MAX_REFILLS);
        Self { limits, left, refill_left, run, since, backoff: FIRST_BACKOFF }
    }

    /// A worker has the job, so the failures before it are over.
    pub fn note_sign_of_life(&mut self, now: Instant) {
        let refill = (longest(self.limits) - self.left).min(self.refill_left);
        (self.left, self.refill_left) = (self.left + refill, self.refill_left - refill);
        (self.since, self.run.1) = (now, Duration::ZERO);
    }

    /// A wait of the client's own choosing does not count.
    pub fn excuse(&mut self, wait: Duration) {
        self.since = Instant::now().min(self.since + wait);
    }

    pub fn left(&self) -> Duration {
        self.left
    }

    /// Counts a wait for NATS. Returns whether it may go on.
    pub fn wait_out_outage(&mut self) -> bool {
        !self.spend(Cause::Outage).is_zero()
    }

    /// The pause before the next attempt, or `None` if there is to be none. It is random, since the
    /// callers of a lost worker all start at once.
    pub fn pause_after(&mut self, error: &Error, may_return: bool) -> Option<Duration> {
        let waits_for_worker = !self.limits[Cause::Unserved as usize].is_zero();
        let left = self.spend(match error {
            Error::NoWorker { .. } if waits_for_worker => Cause::Unserved,
            Error::Job(error) if waits_for_worker && error.is(ErrorKind::EngineLost) => {
                Cause::Unserved
            }
            Error::Silent(_) | Error::Gap { .. } => Cause::Silence,
            // It may come after seconds spent on a frozen peer, and says nothing of the fleet's room.
            Error::Job(error) if error.is(ErrorKind::WorkerUnavailable) => Cause::Silence,
            Error::Nats(_) => Cause::Outage,
            Error::NoWorker { .. } if may_return => Cause::Outage,
            _ => Cause::Refusal,
        });
        let asked = if let Error::Job(error) = error { error.retry_after_ms } else { None };
        let asked = Duration::from_millis(asked.unwrap_or(0));
        let backoff = self.backoff.mul_f32(rand::random_range(0.5..=1.0));
        self.backoff = MAX_BACKOFF.min(2 * self.backoff);
        (error.is_transient() && asked < left).then(|| asked.saturating_add(backoff).min(left))
    }

    /// Counts the time since the last sign of life, and returns what is left for this cause.
    fn spend(&mut self, cause: Cause) -> Duration {
        let now = Instant::now();
        let spent = now - std::mem::replace(&mut self.since, now);
        self.left = self.left.saturating_sub(spent);
        self.run = (cause, spent + if self.run.0 == cause { self.run.1 } else { Duration::ZERO });
        self.left.min(self.limits[cause as usize].saturating_sub(self.run.1))
    }
}

fn longest(limits: [Duration; 4]) -> Duration {
    limits.into_iter().fold(Duration::ZERO, Duration::max)
}

#[cfg(test)]
mod tests {
    use inferry_schemas::JobError;

    use super::*;

    #[test]
    fn a_job_that_a_lost_worker_has_held_up_is_not_taken_for_refused() {
        let policy = RetryPolicy { refusals: Duration::from_secs(1), ..Default::default() };
        let is_sent_again = |kind| {
            let mut retries = Retries::before_start(&policy, Instant::now() - 3 * policy.refusals);
            retries.pause_after(&JobError::new(kind, "").into(), false).is_some()
        };
        assert!(is_sent_again(ErrorKind::WorkerUnavailable));
        assert!(!is_sent_again(ErrorKind::Overloaded));
    }

    #[test]
    fn a_wait_in_a_queue_makes_up_for_silence_but_not_for_ever() {
        let (now, seconds) = (Instant::now(), Duration::from_secs);
        let mut retries = Retries::after_start(&RetryPolicy::default(), now);
        let left_after_each_outage_and_wait = [(); 6].map(|()| {
            retries.left -= seconds(20);
            retries.note_sign_of_life(now);
            let left = retries.left.as_secs();
            retries.left = retries.left.max(seconds(20));
            left
        });
        assert_eq!(left_after_each_outage_and_wait, [30, 30, 30, 30, 20, 0]);
    }

    #[test]
    fn a_job_comes_back_no_sooner_than_it_was_asked_to_or_not_at_all() {
        let policy = RetryPolicy { refusals: Duration::from_secs(20), ..RetryPolicy::default() };
        let pauses = [2, 25, u64::MAX].map(|seconds| {
            let full = JobError::new(ErrorKind::Overloaded, "");
            let full = full.with_retry_after(Duration::from_secs(seconds)).into();
            Retries::before_start(&policy, Instant::now()).pause_after(&full, false)
        });
        assert_eq!(pauses.map(|pause| Some(pause?.as_secs())), [Some(2), None, None]);
    }
}
