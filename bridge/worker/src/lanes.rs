//! The threads that parse and tokenize, so that the one that moves tokens doesn't.

use std::sync::Arc;

use inferry_schemas::{JobError, Tenant};
use inferry_tenants::{Budget, Share, Threads};

use crate::reply::overloaded;

/// A tenant's bodies that wait outside the queue, as to be parsed, each counted as
/// `QUICKLY_READ_BYTES` at least.
const MAX_UNQUEUED_BYTES: usize = 256 << 20;
/// A job this small takes a few milliseconds to tokenize, and one of that size a tenth of a second.
pub(crate) const SMALL_JOB_BYTES: usize = 16 << 10;
pub(crate) const MEDIUM_JOB_BYTES: usize = 512 << 10;
/// Parsing a body this small costs less than waking another thread for it.
pub(crate) const QUICKLY_READ_BYTES: usize = 64 << 10;
/// On a busy machine a thread waits longer for a core than a short row takes, so several overlap.
const LEAST_ROW_THREADS: usize = 8;

pub(crate) struct Lanes {
    unqueued_bytes: Budget,
    /// By size, so that a job never waits for one that is many times as large.
    bodies: [Threads; 3],
    /// So that no live job waits behind batch rows.
    pub rows: Threads,
    grammars: Arc<Threads>,
}

/// Where one tenant's grammars and schemas are worked on.
#[derive(Clone)]
pub(crate) struct Aside(Arc<Threads>, Tenant);

impl Aside {
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, JobError> + Send + 'static,
    ) -> Result<T, JobError> {
        self.0.run(&self.1, work).await
    }
}

impl Lanes {
    pub fn new() -> Self {
        // One core is left for the streams.
        let threads =
            std::thread::available_parallelism().map_or(1, |cores| cores.get() - 1).max(1);
        Self {
            unqueued_bytes: Budget::new(MAX_UNQUEUED_BYTES),
            bodies: [threads; 3].map(Threads::new),
            rows: Threads::new(threads.max(LEAST_ROW_THREADS)),
            grammars: Arc::new(Threads::new(threads)),
        }
    }

    pub fn aside(&self, tenant: &Tenant) -> Aside {
        Aside(Arc::clone(&self.grammars), tenant.clone())
    }

    pub fn for_body(&self, bytes: usize) -> &Threads {
        &self.bodies[usize::from(bytes > SMALL_JOB_BYTES) + usize::from(bytes > MEDIUM_JOB_BYTES)]
    }

    /// Room for a body that no queue counts.
    pub fn admit(&self, tenant: &Tenant, bytes: usize) -> Result<Share, JobError> {
        let room = self.unqueued_bytes.take(tenant, bytes.max(QUICKLY_READ_BYTES));
        room.ok_or_else(|| overloaded("the worker has too much to read: retry", None))
    }

    /// Runs work whose cost is a pass or two over so many bytes.
    pub async fn read<T: Send + 'static>(
        &self,
        tenant: &Tenant,
        bytes: usize,
        work: impl FnOnce() -> Result<T, JobError> + Send + 'static,
    ) -> Result<T, JobError> {
        match bytes <= QUICKLY_READ_BYTES {
            true => work(),
            false => self.for_body(bytes).run(tenant, work).await,
        }
    }
}
