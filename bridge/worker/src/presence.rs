//! Whether anyone still wants a job: its caller may cancel it, vanish, or let its lease lapse.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use inferry_schemas::{ErrorKind, JobError};
use tokio::sync::Notify;
use tokio::time::Instant;

/// A caller has this long to come back, from the first frame that nobody got.
const ABSENCE: Duration = Duration::from_millis(3900);
/// Probes are closer together than this, so a longer pause means that one got through.
const PROBE_GAP: Duration = Duration::from_secs(2);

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
}

impl Presence {
    pub fn set_lease(&self, lease: Option<Duration>) {
        self.state().lease = lease;
    }

    /// The caller has been sent the control subject, so the lease runs.
    pub fn announce(&self) {
        self.state().renewed.get_or_insert_with(Instant::now);
    }

    pub fn is_announced(&self) -> bool {
        self.state().renewed.is_some()
    }

    pub fn renew(&self) {
        self.state().renewed = Some(Instant::now());
    }

    /// The caller's own `renew`, which also shows that it is reading.
    pub fn note_renewal(&self) {
        self.renew();
        self.state().has_renewed = true;
    }

    pub fn take_renewal(&self) -> bool {
        std::mem::take(&mut self.state().has_renewed)
    }

    /// The caller has asked for the frames at a new address.
    pub fn come_back(&self) {
        self.renew();
        self.state().unheard = None;
    }

    pub fn cancel(&self) {
        self.state().cancelled = true;
        self.changed.notify_one();
    }

    pub fn is_cancelled(&self) -> bool {
        self.state().cancelled
    }

    /// The server found nobody to give a frame to.
    pub fn note_unheard(&self) {
        let (mut state, now) = (self.state(), Instant::now());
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
        if self.state().vanished {
            let message = "nobody has been listening on the job's reply subject";
            return Err(JobError::new(ErrorKind::CallerGone, message));
        }
        Ok(())
    }

    pub fn lease_end(&self) -> Option<Instant> {
        let state = self.state();
        Some(state.renewed? + state.lease?)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }
}
