//! One server: finding out what it is, watching its health, and counting its calls.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use inferry_generation::Generation;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tonic::transport::Endpoint;

use crate::adapters::{Adapter, Part, Profile, Role};
use crate::{EngineError, Protocol, Steps};

const DETECT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_EVERY: Duration = Duration::from_millis(250);
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// SGLang's check waits up to 20 s for the model to take a step.
const CHECK_TIMEOUT: Duration = Duration::from_secs(25);
/// A failed call's caller is waiting, so the check that it sets off is shorter.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Member {
    pub url: String,
    /// What the flags take it for.
    pub role: Role,
    endpoint: Endpoint,
    /// Set while the server is in service.
    adapter: Mutex<Option<Arc<dyn Adapter>>>,
    went_down: Notify,
    calls: AtomicUsize,
}

impl Member {
    pub fn new(url: &str, role: Role, endpoint: Endpoint) -> Self {
        let (adapter, went_down, calls) = Default::default();
        Self { url: url.to_owned(), role, endpoint, adapter, went_down, calls }
    }

    pub fn adapter(&self) -> Option<Arc<dyn Adapter>> {
        self.slot().clone()
    }

    pub fn calls(&self) -> usize {
        self.calls.load(Relaxed)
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
                    check(&*adapter).await.map_err(|error| self.take_out(&adapter, &error))
                };
                tokio::select! {
                    _ = failure => {}
                    () = self.went_down.notified() => {}
                }
                last_cause.clear();
                continue;
            }
            let detected = self.detect(protocols).await.map_err(|error| error.to_string());
            match detected.and_then(|adapter| accept(adapter.profile()).map(|()| adapter)) {
                Ok(adapter) => self.put_in_service(adapter),
                Err(cause) => {
                    if cause != last_cause {
                        tracing::warn!(engine = self.url, cause, "engine stays out of service");
                    }
                    last_cause = cause;
                    sleep(RETRY_EVERY).await;
                }
            }
        }
    }

    /// Does nothing if the server has been detected anew since `adapter` was made.
    fn take_out(&self, adapter: &Arc<dyn Adapter>, cause: &EngineError) {
        if self.slot().take_if(|current| Arc::ptr_eq(current, adapter)).is_some() {
            tracing::warn!(engine = self.url, cause = cause.to_string(), "engine out of service");
            self.went_down.notify_one();
        }
    }

    fn slot(&self) -> MutexGuard<'_, Option<Arc<dyn Adapter>>> {
        self.adapter.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn check(adapter: &dyn Adapter) -> Result<(), EngineError> {
    match timeout(CHECK_TIMEOUT, adapter.is_healthy()).await.map_err(|_| silent())? {
        Ok(true) => Ok(()),
        Ok(false) => Err(EngineError::Lost("it reports that it is not healthy".to_owned())),
        Err(lost @ EngineError::Lost(_)) => Err(lost),
        Err(error) => Err(EngineError::Lost(format!("its health check failed: {error}"))),
    }
}

fn silent() -> EngineError {
    EngineError::Lost("it does not answer".to_owned())
}

/// One call's claim on a server. It counts as load until it is dropped.
pub(crate) struct Lease {
    member: Arc<Member>,
    adapter: Arc<dyn Adapter>,
    /// Set when the call fails.
    pub failed: Arc<AtomicBool>,
}

impl Lease {
    pub fn new(member: Arc<Member>, adapter: Arc<dyn Adapter>) -> Self {
        member.calls.fetch_add(1, Relaxed);
        Self { member, adapter, failed: Arc::default() }
    }

    pub fn profile(&self) -> &Profile {
        self.adapter.profile()
    }

    pub fn host(&self) -> &str {
        self.member.endpoint.uri().host().unwrap_or_default()
    }

    pub fn call(self, generation: &Generation, part: Part) -> Steps {
        // A server that joined late may have a shorter context than the job was planned for.
        let room =
            self.profile().info.context_length.saturating_sub(generation.prompt.len() as u32);
        let generation =
            Generation { max_tokens: generation.max_tokens.min(room), ..generation.clone() };
        let steps = self.adapter.call(&generation, part);
        let lease = Arc::new(self);
        steps.or_else(move |error| Box::pin(Arc::clone(&lease).diagnose(error).map(Err))).boxed()
    }

    /// Tells a failed call from a failed server: a dead vLLM still listens, and fails each call just
    /// as it does one that is at fault.
    async fn diagnose(self: Arc<Self>, error: EngineError) -> EngineError {
        self.failed.store(true, Relaxed);
        let (EngineError::Failed(message) | EngineError::Lost(message)) = &error else {
            return error;
        };
        match timeout(DIAGNOSIS_TIMEOUT, check(&*self.adapter)).await {
            Ok(Ok(())) => error,
            Ok(Err(cause)) => {
                self.member.take_out(&self.adapter, &cause);
                EngineError::Lost(message.clone())
            }
            // With no verdict, the job must not be blamed.
            Err(_) if matches!(error, EngineError::Failed(_)) => {
                EngineError::Aborted(message.clone())
            }
            Err(_) => error,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.member.calls.fetch_sub(1, Relaxed);
    }
}
