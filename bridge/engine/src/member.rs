//! One server: finding out what it is, and watching its health.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tonic::transport::Endpoint;

use crate::adapters::{Adapter, Profile, Role};
use crate::{EngineError, Protocol, Server};
use inferry_affinity::Seen;

const DETECT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_EVERY: Duration = Duration::from_millis(250);
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// A server that is up and does not fit is asked less often.
const RECONSIDER_EVERY: Duration = Duration::from_secs(2);

pub(crate) struct Member {
    pub url: String,
    /// What the flags take it for.
    pub role: Role,
    pub endpoint: Endpoint,
    /// Set while the server is in service.
    adapter: Mutex<Option<Arc<dyn Adapter>>>,
    went_down: Notify,
    /// A server that hangs or loses power closes no connection, so its calls must be told.
    pub hung: Arc<Notify>,
    /// All that its calls have yielded. One that is only too busy for its health check still streams.
    pub steps: AtomicUsize,
    pub calls: AtomicUsize,
    seen: Mutex<Seen>,
}

impl Member {
    pub fn new(url: &str, role: Role, endpoint: Endpoint) -> Self {
        let (adapter, went_down, hung, steps, calls, seen) = Default::default();
        Self { url: url.to_owned(), role, endpoint, adapter, went_down, hung, steps, calls, seen }
    }

    pub fn adapter(&self) -> Option<Arc<dyn Adapter>> {
        self.slot().clone()
    }

    pub fn describe(&self) -> Server {
        Server {
            url: self.url.clone(),
            role: self.role.name(),
            protocol: self.adapter().map(|adapter| adapter.profile().protocol),
            calls: self.calls.load(Relaxed),
        }
    }

    /// The prompts that its cache is taken to hold.
    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Finds the server's protocol, on a new connection. Only a healthy server is returned.
    pub async fn detect(&self, protocols: &[Protocol]) -> Result<Arc<dyn Adapter>, EngineError> {
        let channel = self.endpoint.connect_lazy();
        for protocol in protocols {
            let reply = timeout(DETECT_TIMEOUT, protocol.connect(channel.clone())).await;
            match reply.map_err(|_| silent())? {
                Err(EngineError::Unimplemented(_)) => {}
                Err(error) => return Err(error),
                Ok(adapter) => return check(&*adapter).await.map(|()| adapter),
            }
        }
        let names: Vec<_> = protocols.iter().map(|protocol| protocol.name()).collect();
        Err(EngineError::Unimplemented(format!("it speaks none of {}", names.join(", "))))
    }

    pub fn put_in_service(&self, adapter: Arc<dyn Adapter>) {
        let protocol = adapter.profile().protocol.name();
        // It may have restarted, with an empty cache.
        *self.seen() = Seen::default();
        *self.slot() = Some(adapter);
        tracing::info!(engine = self.url, protocol, "engine in service");
    }

    /// Takes the server out of service when it fails, and back once `accept` agrees. Never ends.
    pub async fn watch(
        &self,
        protocols: &[Protocol],
        accept: impl Fn(&Profile) -> Result<(), String>,
    ) {
        let mut last_cause = String::new();
        loop {
            if let Some(adapter) = self.adapter() {
                let failure = async {
                    sleep(CHECK_EVERY).await;
                    let steps = self.steps.load(Relaxed);
                    if let Err(error) = check(&*adapter).await {
                        self.take_out(&adapter, &error);
                        if error == silent() && self.steps.load(Relaxed) == steps {
                            self.hung.notify_waiters();
                        }
                    }
                };
                tokio::select! {
                    () = failure => {}
                    () = self.went_down.notified() => {}
                }
                last_cause.clear();
                continue;
            }
            let (cause, pause) = match self.detect(protocols).await {
                Ok(adapter) => match accept(adapter.profile()) {
                    Ok(()) => {
                        self.put_in_service(adapter);
                        continue;
                    }
                    Err(cause) => (cause, RECONSIDER_EVERY),
                },
                Err(error) => (error.to_string(), RETRY_EVERY),
            };
            if cause != last_cause {
                tracing::warn!(engine = self.url, cause, "engine stays out of service");
            }
            last_cause = cause;
            sleep(pause).await;
        }
    }

    /// Does nothing if the server has been detected anew since `adapter` was made.
    pub fn take_out(&self, adapter: &Arc<dyn Adapter>, cause: &EngineError) {
        if self.slot().take_if(|current| Arc::ptr_eq(current, adapter)).is_some() {
            tracing::warn!(engine = self.url, cause = cause.to_string(), "engine out of service");
            self.went_down.notify_one();
        }
    }

    fn slot(&self) -> MutexGuard<'_, Option<Arc<dyn Adapter>>> {
        self.adapter.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) async fn check(adapter: &dyn Adapter) -> Result<(), EngineError> {
    match timeout(adapter.health_timeout(), adapter.is_healthy()).await.map_err(|_| silent())? {
        Ok(true) => Ok(()),
        Ok(false) => Err(EngineError::Lost("it reports that it is not healthy".to_owned())),
        Err(lost @ EngineError::Lost(_)) => Err(lost),
        Err(error) => Err(EngineError::Lost(format!("its health check failed: {error}"))),
    }
}

pub(crate) fn silent() -> EngineError {
    EngineError::Lost("it does not answer".to_owned())
}
