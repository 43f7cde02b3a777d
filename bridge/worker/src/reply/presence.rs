//! Whether anyone still wants a job: its caller may cancel it, vanish, or let its lease lapse.

use std::time::Duration;

use inferry_schemas::timing::{ABSENCE, LEASE};
use inferry_schemas::{ErrorKind, JobError};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// Probes are closer together than this, so a longer pause means that one got through.
const PROBE_GAP: Duration = Duration::from_secs(2);
/// How long the server may take to say that nobody got a probe.
const PROBE_WAIT: Duration = Duration::from_millis(200);
/// Longer than the usual lease, which ends the job first.
const RENEWAL_WAIT: Duration = LEASE.saturating_add(Duration::from_secs(1));

#[derive(Default)]
pub(crate) struct Presence {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    cancelled: bool,
    vanished: bool,
    /// The first and the last of a run of frames that nobody got.
    unheard: Option<(Instant, Instant)>,
    lease: Option<Duration>,
    /// `None` until the caller has been told where to renew.
    renewed: Option<Instant>,
    /// A `renew` has come since this was last asked.
    has_renewed: bool,
    /// When the caller last sent a `renew` or a `replay`.
    last_word: Option<Instant>,
}

impl Presence {
    pub fn set_lease(&self, lease: Option<Duration>) {
        self.state.lock().lease = lease;
    }

    /// The caller has been sent the control subject, so the lease runs.
    pub fn announce(&self) {
        self.state.lock().renewed.get_or_insert_with(Instant::now);
    }

    pub fn is_announced(&self) -> bool {
        self.state.lock().renewed.is_some()
    }

    pub fn renew(&self) {
        self.state.lock().renewed = Some(Instant::now());
    }

    /// The caller's own `renew`, which also shows that it is reading.
    pub fn note_renewal(&self) {
        self.renew();
        let mut state = self.state.lock();
        (state.has_renewed, state.last_word) = (true, state.renewed);
    }

    pub fn take_renewal(&self) -> bool {
        std::mem::take(&mut self.state.lock().has_renewed)
    }

    /// The caller has asked for the frames at a new address.
    pub fn come_back(&self) {
        self.renew();
        let mut state = self.state.lock();
        (state.unheard, state.last_word) = (None, state.renewed);
    }

    /// Whether the latest probe found nobody.
    pub fn is_unheard(&self) -> bool {
        self.state.lock().unheard.is_some_and(|(_, last)| last.elapsed() < PROBE_GAP)
    }

    /// Whether the caller has shown that it is there, as far as it can, since a ping at `asked`.
    pub fn has_answered(&self, asked: Instant) -> bool {
        let State { lease, last_word, .. } = *self.state.lock();
        let wait = if lease.is_some() { RENEWAL_WAIT } else { PROBE_WAIT };
        !self.is_unheard() && (last_word >= Some(asked) || asked.elapsed() >= wait)
    }

    pub fn cancel(&self) {
        self.state.lock().cancelled = true;
        self.changed.notify_one();
    }

    pub fn is_cancelled(&self) -> bool {
        self.state.lock().cancelled
    }

    /// The server found nobody to give a frame to.
    pub fn note_unheard(&self) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let first = state.unheard.filter(|(_, last)| now - *last < PROBE_GAP);
        let first = first.map_or(now, |(first, _)| first);
        state.unheard = Some((first, now));
        if now - first >= ABSENCE {
            state.vanished = true;
            self.changed.notify_one();
        }
    }

    /// Resolves at a cancel, or fails if the caller has vanished.
    pub async fn interruption(&self) -> Result<(), JobError> {
        self.changed.notified().await;
        if self.state.lock().vanished {
            let message = "nobody has been listening on the job's reply subject";
            return Err(JobError::new(ErrorKind::CallerGone, message));
        }
        Ok(())
    }

    pub fn lease_end(&self) -> Option<Instant> {
        let state = self.state.lock();
        Some(state.renewed? + state.lease?)
    }
}
