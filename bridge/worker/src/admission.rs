//! The bounds on what a worker holds and runs at once.

use std::sync::Arc;

use bytes::Bytes;
use inferry_schemas::{ErrorKind, JobError};
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use crate::Config;

/// The bodies of all jobs that have not started yet.
const MAX_WAITING_BYTES: usize = 256 << 20;
/// Jobs that found the queue full, and are looking for another worker.
const MAX_OVERFLOW_JOBS: usize = 1024;
const MAX_OVERFLOW_BYTES: usize = 64 << 20;
/// A job this small takes a few milliseconds to tokenize.
const SMALL_JOB_BYTES: usize = 16 << 10;
/// Parsing a body this small costs less than waking another thread for it.
const QUICKLY_READ_BYTES: usize = 64 << 10;

/// On a busy machine a thread waits longer for a core than a short row takes, so several overlap.
const LEAST_ROW_THREADS: usize = 8;

/// The right to run one engine call.
pub(crate) struct Slot {
    _slot: OwnedSemaphorePermit,
    /// For a batch row, its part of the batches' share.
    _share: Option<OwnedSemaphorePermit>,
}

pub(crate) struct Admission {
    slots: Arc<Semaphore>,
    batch_share: Arc<Semaphore>,
    /// Has a clone for each live job that waits for a slot.
    waiters: Arc<()>,
    jobs: Semaphore,
    overflow_bytes: Semaphore,
    waiting_bytes: Semaphore,
    small_job_threads: Arc<Semaphore>,
    large_job_threads: Arc<Semaphore>,
    row_threads: Arc<Semaphore>,
}

/// A job's place in the worker.
pub(crate) struct Ticket<'a> {
    _job: SemaphorePermit<'a>,
    waiting_bytes: Option<SemaphorePermit<'a>>,
}

impl Ticket<'_> {
    pub fn leave_queue(&mut self) {
        self.waiting_bytes = None;
    }
}

impl Admission {
    pub fn new(config: &Config) -> Self {
        let slots = config.max_concurrency as usize;
        // One core is left for the streams.
        let threads =
            std::thread::available_parallelism().map_or(1, |cores| cores.get() - 1).max(1);
        Self {
            slots: Arc::new(Semaphore::new(slots)),
            batch_share: Arc::new(Semaphore::new(config.batch_slots())),
            waiters: Arc::default(),
            overflow_bytes: Semaphore::new(MAX_OVERFLOW_BYTES),
            jobs: Semaphore::new(slots + config.max_queue as usize),
            waiting_bytes: Semaphore::new(MAX_WAITING_BYTES),
            small_job_threads: Arc::new(Semaphore::new(threads)),
            large_job_threads: Arc::new(Semaphore::new(threads)),
            row_threads: Arc::new(Semaphore::new(threads.max(LEAST_ROW_THREADS))),
        }
    }

    /// `None` if the queue is full.
    pub fn enter(&self, job_bytes: usize) -> Option<Ticket<'_>> {
        let bytes = self.waiting_bytes.try_acquire_many(job_bytes.try_into().ok()?).ok()?;
        Some(Ticket { _job: self.jobs.try_acquire().ok()?, waiting_bytes: Some(bytes) })
    }

    /// Room for a job with no ticket, while it looks for another worker.
    pub fn hold_overflow(&self, job_bytes: usize) -> Option<SemaphorePermit<'_>> {
        let cost = job_bytes.max(MAX_OVERFLOW_BYTES / MAX_OVERFLOW_JOBS);
        self.overflow_bytes.try_acquire_many(cost.try_into().ok()?).ok()
    }

    /// Waits for a free slot, first come first served.
    pub async fn slot(&self) -> Result<Slot, JobError> {
        let _waiting = Arc::clone(&self.waiters);
        let slot = Arc::clone(&self.slots).acquire_owned().await.map_err(closed)?;
        Ok(Slot { _slot: slot, _share: None })
    }

    /// Waits for a slot in the batches' share that no live job wants, here or at a peer.
    pub async fn spare_slot(&self) -> Result<Slot, JobError> {
        let share = Arc::clone(&self.batch_share).acquire_owned().await.map_err(closed)?;
        loop {
            let slot = Arc::clone(&self.slots).acquire_owned().await.map_err(closed)?;
            if Arc::strong_count(&self.waiters) == 1 {
                return Ok(Slot { _slot: slot, _share: Some(share) });
            }
            drop(slot);
            tokio::task::yield_now().await;
        }
    }

    pub fn try_slot(&self) -> Option<Slot> {
        Some(Slot { _slot: Arc::clone(&self.slots).try_acquire_owned().ok()?, _share: None })
    }

    pub fn spare_slots(&self) -> usize {
        self.free_slots().min(self.batch_share.available_permits())
    }

    pub fn free_slots(&self) -> usize {
        self.slots.available_permits()
    }

    /// Waits for a thread to prepare a job on. Small jobs don't wait for large ones.
    pub async fn lane(&self, job_bytes: usize) -> Result<Lane, JobError> {
        let threads = match job_bytes {
            ..=SMALL_JOB_BYTES => &self.small_job_threads,
            _ => &self.large_job_threads,
        };
        Ok(Lane(Arc::new(Arc::clone(threads).acquire_owned().await.map_err(closed)?)))
    }

    /// Batch rows have a line of their own, so no live job waits behind them.
    pub async fn row_lane(&self) -> Result<Lane, JobError> {
        Ok(Lane(Arc::new(Arc::clone(&self.row_threads).acquire_owned().await.map_err(closed)?)))
    }
}

/// The right to one thread. A job holds it from parsing to planning, since a parsed body can be
/// many times its size.
pub(crate) struct Lane(Arc<OwnedSemaphorePermit>);

impl Lane {
    /// Runs work whose cost is a pass or two over `body`.
    pub async fn read<T: Send + 'static>(
        &self,
        body: Bytes,
        work: fn(&[u8]) -> Result<T, JobError>,
    ) -> Result<T, JobError> {
        match body.len() {
            ..=QUICKLY_READ_BYTES => work(&body),
            _ => self.run(move || work(&body)).await,
        }
    }

    /// Runs CPU-bound work away from the streams.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, JobError> + Send + 'static,
    ) -> Result<T, JobError> {
        // The work goes on if its job times out, and keeps the thread taken.
        let taken = Arc::clone(&self.0);
        let task = tokio::task::spawn_blocking(move || {
            let _taken = taken;
            work()
        });
        task.await.map_err(|_| JobError::new(ErrorKind::Internal, "preparing the job failed"))?
    }
}

fn closed(error: AcquireError) -> JobError {
    JobError::new(ErrorKind::Internal, error.to_string())
}
