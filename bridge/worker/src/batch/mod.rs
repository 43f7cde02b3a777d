//! Takes batch rows from JetStream for the slots that live jobs leave free.

mod fold;
mod row;
mod run;
mod sources;

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use inferry_store::{BatchId, Row, Store};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

pub(crate) use fold::Folded;
pub(crate) use sources::Sources;

use crate::{Shared, lock};

/// The lines of rows that came in parts, while they are held.
const MAX_HELD_BYTES: usize = 256 << 20;
const CHECK_EVERY: Duration = Duration::from_millis(100);

/// What the rows of a worker share.
struct Rows {
    shared: Arc<Shared>,
    sources: Arc<Sources>,
    draining: CancellationToken,
    /// Every row that this worker has taken and not yet finished or handed back.
    held: Mutex<HashSet<(BatchId, Row)>>,
    held_bytes: Semaphore,
    /// Rows that have been taken for a free slot, and are not on it yet.
    claims: AtomicUsize,
    /// There may be a row to take, or room for one.
    changed: Notify,
}

/// Takes rows until the guard is dropped. Each is then one of the jobs that a drain waits for.
pub(crate) fn start(shared: &Arc<Shared>) -> DropGuard {
    let draining = CancellationToken::new();
    if shared.config.batch_slots() > 0 {
        let rows = Arc::new(Rows {
            shared: Arc::clone(shared),
            sources: Arc::clone(&shared.batches),
            draining: draining.clone(),
            held: Mutex::default(),
            held_bytes: Semaphore::new(MAX_HELD_BYTES),
            claims: AtomicUsize::new(0),
            changed: Notify::new(),
        });
        let store = Store::new(shared.nats.clone(), shared.config.subjects.clone());
        let watch = sources::watch(Arc::clone(&rows), store);
        tokio::spawn(draining.clone().run_until_cancelled_owned(watch));
        tokio::spawn(rows.take_all());
    }
    draining.drop_guard()
}

impl Rows {
    async fn take_all(self: Arc<Self>) {
        while let Some((source, count)) = self.draining.run_until_cancelled(self.turn()).await {
            // A drain waits for these rows too, and hands them back.
            let _taking = self.shared.jobs.token();
            let taken = source.queue.take(count).await;
            source.note_taken(taken.as_ref().map_or(0, Vec::len));
            if taken.is_err() {
                self.sources.set_aside(&source);
            }
            for delivery in taken.unwrap_or_default() {
                // After a restart the server sends again what is still running here.
                if let Some(task) = row::Held::accept(&self, &source, delivery) {
                    self.shared.jobs.spawn(task);
                }
            }
        }
    }

    /// Waits until a batch may have rows and there is room for some. No slot is held meanwhile, or
    /// while they are fetched, so a slow JetStream never keeps a live job waiting.
    async fn turn(&self) -> (Arc<sources::Source>, usize) {
        let Shared { admission, engine, config, .. } = &*self.shared;
        loop {
            if !self.sources.any_awake() {
                self.changed.notified().await;
                continue;
            }
            if admission.spare_slots() == 0 {
                drop(admission.spare_slot().await);
            }
            let unclaimed =
                admission.spare_slots().saturating_sub(self.claims.load(Ordering::Relaxed));
            // Rows whose results are not stored yet have left their slots, but can't pile up.
            let room = (2 * config.batch_slots()).saturating_sub(lock(&self.held).len());
            match self.sources.next(unclaimed.min(room)) {
                Some(turn) if engine.is_available() => return turn,
                Some(_) => sleep(CHECK_EVERY).await,
                None if admission.spare_slots() == 0 => tokio::task::yield_now().await,
                None => drop(timeout(CHECK_EVERY, self.changed.notified()).await),
            }
        }
    }
}
