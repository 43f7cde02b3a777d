//! Whether what the worker reads is current.
//!
//! After a pause of the worker, its server or its network, it reads jobs whose callers have long
//! sent them elsewhere. So it sends itself an echo every second: all that comes after one was
//! published later.

use std::sync::Arc;
use std::time::Duration;

use inferry_schemas::timing::{MAX_SILENCE, PING_AFTER};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::bus::{Bus, in_time};

const ECHO_EVERY: Duration = PING_AFTER;
/// A little less than any caller waits.
const LAPSE: Duration = MAX_SILENCE.saturating_sub(Duration::from_millis(500));

pub(crate) struct Link {
    bus: Arc<Bus>,
    pub subject: String,
    epoch: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_sent: Option<Instant>,
    /// When the latest echo that has come back was sent.
    current_as_of: Option<Instant>,
    last_lapse_end: Option<Instant>,
}

impl Link {
    pub fn new(bus: Arc<Bus>) -> Self {
        let subject = bus.subjects.peer("echo", &bus.worker);
        Self { bus, subject, epoch: Instant::now(), state: Mutex::default() }
    }

    pub fn is_connected(&self) -> bool {
        self.bus.is_connected()
    }

    pub fn is_lapsed(&self) -> bool {
        self.state.lock().current_as_of.is_some_and(|then| then.elapsed() > LAPSE)
    }

    pub fn has_lapsed_since(&self, then: Instant) -> bool {
        self.is_lapsed() || self.state.lock().last_lapse_end > Some(then)
    }

    pub fn send_echo(&self) {
        let mut state = self.state.lock();
        if state.last_sent.is_none_or(|last| last.elapsed() >= ECHO_EVERY) && self.is_connected() {
            state.last_sent = Some(Instant::now());
            let (nats, subject) = (self.bus.nats.clone(), self.subject.clone());
            let body = self.epoch.elapsed().as_millis().to_string();
            self.bus
                .in_background(async move { in_time(nats.publish(subject, body.into())).await });
        }
    }

    pub fn note_echo(&self, body: &[u8]) {
        let millis = str::from_utf8(body).ok().and_then(|text| text.parse().ok());
        let age = millis.and_then(|it| self.epoch.elapsed().checked_sub(Duration::from_millis(it)));
        let Some(age) = age else { return };
        let (was_lapsed, now, mut state) = (self.is_lapsed(), Instant::now(), self.state.lock());
        state.last_lapse_end = was_lapsed.then_some(now).or(state.last_lapse_end);
        state.current_as_of = state.current_as_of.max(Some(now - age));
    }
}
