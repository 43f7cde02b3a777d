//! Takes batch rows from JetStream for the slots that live jobs leave free.

mod row;
mod run;
mod sources;
mod taker;

use std::collections::HashSet;
use std::sync::Arc;

use inferry_schemas::Tenant;
use inferry_store::Store;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use sources::Sources;

use crate::job::Runner;

/// The lines of rows that came in parts, while they are held. One tenant's may take half of it.
const MAX_HELD_BYTES: usize = 512 << 20;

/// What the rows of a worker share.
pub(crate) struct Rows {
    runner: Arc<Runner>,
    store: Store,
    /// The batches' share of the slots.
    slots: usize,
    /// Each row is one of the jobs that a drain waits for.
    jobs: TaskTracker,
    pub sources: Arc<Sources>,
    draining: CancellationToken,
    held_bytes: Semaphore,
    /// The tenants that have a task which takes their rows.
    takers: Mutex<HashSet<Tenant>>,
}

impl Rows {
    pub fn new(
        runner: Arc<Runner>,
        slots: usize,
        jobs: &TaskTracker,
        draining: &CancellationToken,
    ) -> Arc<Self> {
        let bus = &runner.replies.bus;
        Arc::new(Self {
            store: Store::new(bus.nats.clone(), bus.subjects.clone(), bus.jetstream.clone()),
            runner,
            slots,
            jobs: jobs.clone(),
            sources: Arc::default(),
            draining: draining.clone(),
            held_bytes: Semaphore::new(MAX_HELD_BYTES),
            takers: Mutex::default(),
        })
    }

    /// Takes rows until the worker drains.
    pub fn start(self: &Arc<Self>) {
        if self.slots == 0 {
            return self.sources.set_obstacle(Some("its --batch-share is 0"));
        }
        let watch = sources::watch(Arc::clone(self));
        tokio::spawn(self.draining.clone().run_until_cancelled_owned(watch));
    }

    /// One of the tenant's batches has rows.
    fn wake(self: &Arc<Self>, tenant: &Tenant) {
        if self.takers.lock().insert(tenant.clone()) {
            tokio::spawn(taker::take_rows(Arc::clone(self), tenant.clone()));
        }
    }

    /// Returns whether none has, so that the tenant's task may end.
    fn retire(&self, tenant: &Tenant) -> bool {
        let mut takers = self.takers.lock();
        !self.sources.any_awake(tenant) && takers.remove(tenant)
    }
}
