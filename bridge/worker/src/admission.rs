//! The bounds on what a worker holds and runs at once.

use std::sync::Arc;

use inferry_schemas::{ErrorKind, JobError};
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use crate::Config;

const MAX_JOB_BYTES: usize = 32 << 20;
/// The bodies of all jobs that have not started yet.
const MAX_WAITING_BYTES: usize = 256 << 20;
/// A job this small takes a few milliseconds to tokenize.
const SMALL_JOB_BYTES: usize = 16 << 10;

/// The right to run one engine call.
pub(crate) type Slot = OwnedSemaphorePermit;

pub(crate) struct Admission {
    slots: Arc<Semaphore>,
    jobs: Semaphore,
    waiting_bytes: Semaphore,
    small_job_threads: Arc<Semaphore>,
    large_job_threads: Arc<Semaphore>,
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
            jobs: Semaphore::new(slots + config.max_queue as usize),
            waiting_bytes: Semaphore::new(MAX_WAITING_BYTES),
            small_job_threads: Arc::new(Semaphore::new(threads)),
            large_job_threads: Arc::new(Semaphore::new(threads)),
        }
    }

    pub fn enter(&self, job_bytes: usize) -> Result<Ticket<'_>, JobError> {
        if job_bytes > MAX_JOB_BYTES {
            let message = format!("a job may have {MAX_JOB_BYTES} bytes at most, not {job_bytes}");
            return Err(JobError::new(ErrorKind::TooLarge, message));
        }
        match (self.jobs.try_acquire(), self.waiting_bytes.try_acquire_many(job_bytes as u32)) {
            (Ok(job), Ok(bytes)) => Ok(Ticket { _job: job, waiting_bytes: Some(bytes) }),
            _ => Err(JobError::new(ErrorKind::Overloaded, "the worker's queue is full: retry")),
        }
    }

    /// Waits for a free slot, first come first served.
    pub async fn slot(&self) -> Result<Slot, JobError> {
        Arc::clone(&self.slots).acquire_owned().await.map_err(closed)
    }

    /// Waits for a thread to prepare a job on. Small jobs don't wait for large ones.
    pub async fn lane(&self, job_bytes: usize) -> Result<Lane, JobError> {
        let threads = match job_bytes {
            ..=SMALL_JOB_BYTES => &self.small_job_threads,
            _ => &self.large_job_threads,
        };
        Ok(Lane(Arc::new(Arc::clone(threads).acquire_owned().await.map_err(closed)?)))
    }
}

/// The right to one thread. A job holds it from parsing to planning, since a parsed body can be
/// many times its size.
pub(crate) struct Lane(Arc<OwnedSemaphorePermit>);

impl Lane {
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
