//! Takes batch rows from JetStream for the slots that live jobs leave free.

mod row;
mod run;
mod sources;

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use inferry_store::{BatchId, Row, Store};
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use sources::Sources;

use crate::job::Runner;
use crate::lock;

/// The lines of rows that came in parts, while they are held.
const MAX_HELD_BYTES: usize = 256 << 20;
const CHECK_EVERY: Duration = Duration::from_millis(100);

/// What the rows of a worker share.
pub(crate) struct Rows {
    runner: Arc<Runner>,
    /// The batches' share of the slots.
    slots: usize,
    /// Each row is one of the jobs that a drain waits for.
    jobs: TaskTracker,
    pub sources: Arc<Sources>,
    draining: CancellationToken,
    /// Every row that this worker has taken and not yet finished or handed back.
    held: Mutex<HashSet<(BatchId, Row)>>,
    held_bytes: Semaphore,
    /// Rows that have been taken for a free slot, and are not on it yet.
    claims: AtomicUsize,
    /// There may be a row to take, or room for one.
    changed: Notify,
}

impl Rows {
    pub fn new(
        runner: Arc<Runner>,
        slots: usize,
        jobs: &TaskTracker,
        draining: &CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            runner,
            slots,
            jobs: jobs.clone(),
            sources: Arc::default(),
            draining: draining.clone(),
            held: Mutex::default(),
            held_bytes: Semaphore::new(MAX_HELD_BYTES),
            claims: AtomicUsize::new(0),
            changed: Notify::new(),
        })
    }

    /// Takes rows until the worker drains.
    pub fn start(self: &Arc<Self>) {
        if self.slots > 0 {
            let bus = &self.runner.replies.bus;
            let watch = sources::watch(
                Arc::clone(self),
                Store::new(bus.nats.clone(), bus.subjects.clone()),
            );
            tokio::spawn(self.draining.clone().run_until_cancelled_owned(watch));
            tokio::spawn(Arc::clone(self).take_all());
        }
    }

    async fn take_all(self: Arc<Self>) {
        while let Some((source, count)) = self.draining.run_until_cancelled(self.turn()).await {
            // A drain waits for these rows too, and hands them back.
            let _taking = self.jobs.token();
            let taken = source.queue.take(count).await;
            source.note_taken(taken.as_ref().map_or(0, Vec::len));
            if taken.is_err() {
                self.sources.set_aside(&source);
            }
            for delivery in taken.unwrap_or_default() {
                // After a restart the server sends again what is still running here.
                if let Some(task) = row::Held::accept(&self, &source, delivery) {
                    self.jobs.spawn(task);
                }
            }
        }
    }

    /// Waits until a batch may have rows and there is room for some. No slot is held meanwhile, or
    /// while they are fetched, so a slow JetStream never keeps a live job waiting.
    async fn turn(&self) -> (Arc<sources::Source>, usize) {
        let mut holdings = self.runner.placement.subscribe();
        loop {
            if !self.sources.any_awake() {
                self.changed.notified().await;
                continue;
            }
            let free = holdings.borrow_and_update().room_for_rows;
            let unclaimed = free.saturating_sub(self.claims.load(Ordering::Relaxed));
            // Rows whose results are not stored yet have left their slots, but can't pile up.
            let room = (2 * self.slots).saturating_sub(lock(&self.held).len());
            if let Some(turn) = self.sources.next(unclaimed.min(room)) {
                return turn;
            }
            tokio::select! {
                Ok(()) = holdings.changed() => {}
                _ = timeout(CHECK_EVERY, self.changed.notified()) => {}
            }
        }
    }
}
