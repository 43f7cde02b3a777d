//! Threads that no tenant can use up.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use inferry_schemas::{ErrorKind, JobError, Tenant};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// There is one thread more than a tenant may have, so a second tenant waits for none. Further ones
/// take turns, since each has only so many tasks in the common queue.
pub struct Threads {
    for_one: usize,
    all: Arc<Semaphore>,
    own: Mutex<HashMap<Tenant, Weak<Semaphore>>>,
}

impl Threads {
    pub fn new(for_one: usize) -> Self {
        Self { for_one, all: Arc::new(Semaphore::new(for_one + 1)), own: Mutex::default() }
    }

    /// Runs CPU-bound work away from the streams.
    pub async fn run<T: Send + 'static>(
        &self,
        tenant: &Tenant,
        work: impl FnOnce() -> Result<T, JobError> + Send + 'static,
    ) -> Result<T, JobError> {
        let own = self.of(tenant).acquire_owned().await;
        let common = Arc::clone(&self.all).acquire_owned().await;
        // The work goes on if its job times out, and keeps the thread taken.
        let task = tokio::task::spawn_blocking(move || {
            let _thread = (own, common);
            work()
        });
        task.await.map_err(|_| JobError::new(ErrorKind::Internal, "a thread's task failed"))?
    }

    fn of(&self, tenant: &Tenant) -> Arc<Semaphore> {
        let mut own = self.own.lock();
        own.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            if own.len() == own.capacity() {
                own.retain(|_, threads| threads.strong_count() > 0);
            }
            let threads = Arc::new(Semaphore::new(self.for_one));
            own.insert(tenant.clone(), Arc::downgrade(&threads));
            threads
        })
    }
}
