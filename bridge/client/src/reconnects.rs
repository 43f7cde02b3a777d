//! After a server's restart, workers may be later to reconnect than their callers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::Statistics;
use parking_lot::Mutex;
use tokio::time::Instant;

const LAG: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(crate) struct Reconnects {
    statistics: Arc<Statistics>,
    /// How often the connection has been made, and when that was noticed to have changed.
    known: Mutex<(u64, Option<Instant>)>,
}

impl Reconnects {
    pub fn new(nats: &async_nats::Client) -> Self {
        let statistics = nats.statistics();
        let connects = statistics.connects.load(Relaxed).max(1);
        Self { statistics, known: Mutex::new((connects, None)) }
    }

    /// Whether "no responders" may only mean that a worker is not back yet.
    pub fn is_recent(&self) -> bool {
        self.notice().is_some_and(|noticed| noticed.elapsed() < LAG)
    }

    /// When the last reconnect was first noticed. Jobs call this now and then, or one of long ago
    /// would count as recent at the next failure.
    pub fn notice(&self) -> Option<Instant> {
        let mut known = self.known.lock();
        let connects = self.statistics.connects.load(Relaxed);
        if connects > known.0 {
            *known = (connects, Some(Instant::now()));
        }
        known.1
    }
}
