//! How long a job may still go with no sign of life.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_millis(500);

/// Time in a worker's queue, or between its pings, is free.
pub(crate) struct Patience {
    left: Duration,
    since: Instant,
    backoff: Duration,
}

impl Patience {
    pub fn new(left: Duration, now: Instant) -> Self {
        Self { left, since: now, backoff: FIRST_BACKOFF }
    }

    pub fn note_sign_of_life(&mut self, now: Instant) {
        self.since = now;
    }

    /// Counts the time since the last sign of life. Returns whether any is left.
    pub fn spend(&mut self) -> bool {
        let now = Instant::now();
        self.left = self.left.saturating_sub(now - std::mem::replace(&mut self.since, now));
        !self.left.is_zero()
    }

    /// The next pause. It is random, since the callers of a lost worker all start at once.
    pub fn backoff(&mut self) -> Duration {
        let pause = self.backoff.mul_f32(rand::random_range(0.5..=1.0));
        self.backoff = MAX_BACKOFF.min(2 * self.backoff);
        pause.min(self.left)
    }
}
