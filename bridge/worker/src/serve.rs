//! A worker's life: it serves, drains, and hands back what is left.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::SubscribeError;
use inferry_engine::Engine;
use inferry_telemetry::Watched;
use inferry_text::Model;
use tokio::time::{sleep, timeout};

use crate::dispatch::Inboxes;
use crate::{Config, Shared, affinity, batch, peers};

const EXPIRE_EVERY: Duration = Duration::from_millis(250);
/// How long jobs may still come, from servers that have not yet heard that the worker has left.
const STRAGGLERS: Duration = Duration::from_millis(200);
/// How long a stopping worker tries to get its last frames out.
const FAREWELL: Duration = Duration::from_secs(3);

pub struct Worker {
    shared: Arc<Shared>,
    inboxes: Inboxes,
}

impl Worker {
    pub async fn subscribe(
        nats: async_nats::Client,
        engine: Arc<dyn Engine>,
        model: Model,
        config: Config,
    ) -> Result<Self, SubscribeError> {
        let shared = Arc::new(Shared::new(nats, engine, model, config));
        Ok(Self { inboxes: Inboxes::subscribe(&shared).await?, shared })
    }

    /// For the `--metrics` port.
    pub fn watched(&self) -> Arc<dyn Watched> {
        self.shared.clone()
    }

    /// Serves until a `signal`, then finishes its jobs. At the next one, or after the drain timeout,
    /// it ends them with a retryable error.
    pub async fn serve(mut self, mut signal: impl AsyncFnMut()) {
        let shared = &Arc::clone(&self.shared);
        let (model, fingerprint) = (shared.model.name(), shared.model.fingerprint());
        tracing::info!(model, fingerprint, worker = shared.id, "ready");
        let taking_rows = batch::start(shared);
        self.listen_until(async {
            tokio::select! {
                () = signal() => {}
                () = peers::lend_slots(shared) => {}
                () = affinity::announce(shared) => {}
            }
        })
        .await;

        drop(taking_rows);
        shared.is_draining.store(true, Relaxed);
        tracing::info!(jobs = shared.jobs.len(), "draining");
        tokio::select! {
            _ = timeout(shared.config.drain_timeout, self.drain()) => {}
            () = signal() => {}
        }

        tracing::info!(jobs = shared.jobs.len(), "stopping");
        self.inboxes.work.clear();
        shared.stopping.cancel();
        let farewell = async {
            for tasks in [&shared.jobs, &shared.errands] {
                tasks.close();
                tasks.wait().await;
            }
            shared.nats.flush().await
        };
        let _ = timeout(FAREWELL, farewell).await;
    }

    async fn drain(&mut self) {
        let shared = Arc::clone(&self.shared);
        for subscription in &mut self.inboxes.work {
            // The server reads this count as none and unsubscribes at once, while the client still
            // takes what is on its way. `Subscriber::drain` would drop that.
            let _ = subscription.unsubscribe_after(u64::MAX).await;
        }
        self.listen_until(sleep(STRAGGLERS)).await;
        self.inboxes.work.clear();

        let has_work = || {
            !shared.jobs.is_empty()
                || shared.peers.has_reserved()
                || shared.uploads.held_bytes() > 0
        };
        while has_work() {
            self.listen_until(sleep(EXPIRE_EVERY / 5)).await;
        }
    }

    async fn listen_until(&mut self, end: impl Future<Output = ()>) {
        let shared = &self.shared;
        let expire = async {
            loop {
                shared.controls.expire();
                shared.uploads.expire();
                shared.peers.expire();
                sleep(EXPIRE_EVERY).await;
            }
        };
        tokio::select! {
            () = end => {}
            () = self.inboxes.listen(shared) => {}
            () = peers::borrow_slots(shared) => {}
            () = expire => {}
        }
    }
}
