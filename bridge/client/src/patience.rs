//! How long a job may still go with no sign of life.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_millis(500);

/// Enough for several outages while a job waits in queues, yet a job that kills its workers ends.
const MAX_REFILLS: u32 = 3;

/// Time in a worker's queue, or between its pings, is free, and makes up for earlier silence.
pub(crate) struct Patience {
    full: Duration,
    left: Duration,
    refill_left: Duration,
    is_hearing: bool,
    since: Instant,
    backoff: Duration,
}

impl Patience {
    pub fn new(left: Duration, now: Instant) -> Self {
        Self {
            full: left,
            left,
            refill_left: left.saturating_mul(MAX_REFILLS),
            is_hearing: false,
            since: now,
            backoff: FIRST_BACKOFF,
        }
    }

    pub fn note_sign_of_life(&mut self, now: Instant) {
        let heard_for = now - std::mem::replace(&mut self.since, now);
        if std::mem::replace(&mut self.is_hearing, true) {
            let refill = heard_for.min(self.full - self.left).min(self.refill_left);
            (self.left, self.refill_left) = (self.left + refill, self.refill_left - refill);
        }
    }

    /// Counts the time since the last sign of life. Returns whether any is left.
    pub fn spend(&mut self) -> bool {
        let now = Instant::now();
        self.is_hearing = false;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_in_a_queue_makes_up_for_silence_but_not_for_ever() {
        let (now, seconds) = (Instant::now(), Duration::from_secs);
        let mut patience = Patience::new(seconds(30), now);
        let left_after_each_outage_and_wait = [(); 6].map(|()| {
            (patience.left, patience.is_hearing) = (patience.left - seconds(20), false);
            patience.note_sign_of_life(now);
            patience.note_sign_of_life(now + seconds(60));
            let left = patience.left.as_secs();
            patience.left = patience.left.max(seconds(20));
            left
        });
        assert_eq!(left_after_each_outage_and_wait, [30, 30, 30, 30, 20, 0]);
    }
}
