//! The threads that parse and tokenize, so that the one that moves tokens doesn't.

use std::sync::Arc;

use inferry_schemas::{ErrorKind, JobError};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::reply::overloaded;

/// The bodies that wait outside the queue, as to be parsed, each counted as `QUICKLY_READ_BYTES` at least.
const MAX_UNQUEUED_BYTES: usize = 256 << 20;
/// A job this small takes a few milliseconds to tokenize.
pub(crate) const SMALL_JOB_BYTES: usize = 16 << 10;
/// Parsing a body this small costs less than waking another thread for it.
const QUICKLY_READ_BYTES: usize = 64 << 10;
/// On a busy machine a thread waits longer for a core than a short row takes, so several overlap.
const LEAST_ROW_THREADS: usize = 8;

pub(crate) struct Lanes {
    unqueued_bytes: Semaphore,
    small: Lane,
    large: Lane,
    /// So that no live job waits behind batch rows.
    pub rows: Lane,
}

/// Threads, and a queue for them.
#[derive(Clone)]
pub(crate) struct Lane(Arc<Semaphore>);

impl Lanes {
    pub fn new() -> Self {
        // One core is left for the streams.
        let threads =
            std::thread::available_parallelism().map_or(1, |cores| cores.get() - 1).max(1);
        let [small, large, rows] = [threads, threads, threads.max(LEAST_ROW_THREADS)]
            .map(|threads| Lane(Arc::new(Semaphore::new(threads))));
        Self { unqueued_bytes: Semaphore::new(MAX_UNQUEUED_BYTES), small, large, rows }
    }

    /// Small jobs don't wait for large ones.
    pub fn for_body(&self, bytes: usize) -> &Lane {
        if bytes <= SMALL_JOB_BYTES { &self.small } else { &self.large }
    }

    /// Room for a body that no queue counts.
    pub fn admit(&self, bytes: usize) -> Result<SemaphorePermit<'_>, JobError> {
        let cost = u32::try_from(bytes.max(QUICKLY_READ_BYTES)).unwrap_or(u32::MAX);
        let full = |_| overloaded("the worker has too much to read: retry", None);
        self.unqueued_bytes.try_acquire_many(cost).map_err(full)
    }
}

impl Lane {
    /// Runs work whose cost is a pass or two over so many bytes.
    pub async fn read<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, JobError> + Send + 'static,
    ) -> Result<T, JobError> {
        if bytes <= QUICKLY_READ_BYTES { work() } else { self.run(work).await }
    }

    /// Runs CPU-bound work away from the streams.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, JobError> + Send + 'static,
    ) -> Result<T, JobError> {
        // The work goes on if its job times out, and keeps the thread taken.
        let thread = Arc::clone(&self.0).acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _thread = thread;
            work()
        });
        task.await.map_err(|_| JobError::new(ErrorKind::Internal, "preparing the job failed"))?
    }
}
