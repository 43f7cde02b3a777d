//! Keeps one stream from filling the server's buffer for a caller that has stopped reading.
//!
//! From 32 MiB in that buffer, the server stalls this worker's connection, and so all its streams.
//! It cuts such a caller off after 10 s, and the burst and 10 s of the rate stay below that size.

use std::time::Duration;

use tokio::time::Instant;

const BYTES_PER_SECOND: f64 = 1.5 * (1 << 20) as f64;
/// 15 MiB may go at once.
const BURST: Duration = Duration::from_secs(10);
/// Bytes are settled in lots, so that a token costs one addition.
const LOT_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Pace {
    unsettled: usize,
    /// When all that was sent would have gone, at the rate.
    paid_until: Option<Instant>,
    next_turn: Option<Instant>,
}

impl Pace {
    /// Waits until the next frame may go.
    pub async fn wait(&mut self) {
        if let Some(turn) = self.next_turn {
            Box::pin(tokio::time::sleep_until(turn)).await;
            self.next_turn = None;
        }
    }

    /// A caller that `has_renewed` is reading, and owes nothing.
    pub fn note_sent(&mut self, bytes: usize, has_renewed: impl FnOnce() -> bool) {
        self.unsettled += bytes;
        if self.unsettled < LOT_BYTES {
            return;
        }
        let (now, is_reading) = (Instant::now(), has_renewed());
        let from = self.paid_until.filter(|&until| until > now && !is_reading).unwrap_or(now);
        let cost = std::mem::take(&mut self.unsettled) as f64 / BYTES_PER_SECOND;
        let until = *self.paid_until.insert(from + Duration::from_secs_f64(cost));
        self.next_turn = (until > now + BURST).then(|| until - BURST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The MiB that a stream may send within 10 s, of 64.
    fn sent_in_time(renews: bool) -> usize {
        let (mut pace, end) = (Pace::default(), Instant::now() + Duration::from_secs(10));
        let may_go = |_: &usize| {
            let turn = pace.next_turn;
            pace.note_sent(1 << 20, || renews);
            turn.is_none_or(|at| at <= end)
        };
        (0..64).take_while(may_go).count()
    }

    #[test]
    fn a_silent_caller_gets_less_than_stalls_a_server_and_a_reading_one_gets_all() {
        assert!((28..32).contains(&sent_in_time(false)));
        assert_eq!(sent_in_time(true), 64);
    }
}
