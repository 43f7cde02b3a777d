//! One server: finding out what it is, and watching its health.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::adapters::{Adapter, Profile, Role, Target};
use crate::rank::{self, Rank};
use crate::{EngineError, Protocol, Server};

const DETECT_TIMEOUT: Duration = Duration::from_secs(10);
const PROBE_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_EVERY: Duration = Duration::from_millis(250);
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// A server that is up and does not fit is asked less often.
const RECONSIDER_EVERY: Duration = Duration::from_secs(2);

pub(crate) struct Member {
    pub url: String,
    /// What the flags take it for.
    pub role: Role,
    pub target: Target,
    /// Set while the server is in service.
    service: Mutex<Option<Arc<Service>>>,
    went_down: Notify,
    /// A server that hangs or loses power closes no connection, so its calls must be told.
    pub hung: Arc<Notify>,
    /// All that its calls have yielded. One that is only too busy for its health check still streams.
    pub steps: AtomicUsize,
    pub calls: AtomicUsize,
    /// It is well, and out of service only for that.
    pub has_other_weights: AtomicBool,
}

/// A server from one detection to its next fault. It may have restarted then, with an empty cache.
pub(crate) struct Service {
    pub adapter: Arc<dyn Adapter>,
    pub ranks: Vec<Rank>,
}

/// Why a healthy server gets no calls.
pub(crate) enum Misfit {
    Weights(String),
    Other(String),
}

impl Member {
    pub fn new(url: &str, role: Role, target: Target) -> Self {
        let (service, went_down, hung, steps, calls, has_other_weights) = Default::default();
        Self {
            url: url.to_owned(),
            role,
            target,
            service,
            went_down,
            hung,
            steps,
            calls,
            has_other_weights,
        }
    }

    pub fn service(&self) -> Option<Arc<Service>> {
        self.service.lock().clone()
    }

    pub fn describe(&self) -> Server {
        Server {
            url: self.url.clone(),
            role: self.role.name(),
            protocol: self.service().map(|it| it.adapter.profile().protocol),
            calls: self.calls.load(Relaxed),
        }
    }

    /// Finds the server's protocol, on a new connection. Only a healthy server is returned.
    pub async fn detect(&self, protocols: &[Protocol]) -> Result<Arc<dyn Adapter>, EngineError> {
        let channel = self.target.channel(&self.url).map_err(EngineError::Nonsense)?;
        let connect = async |protocol: Protocol| {
            let reply = timeout(DETECT_TIMEOUT, protocol.connect(channel.clone(), &self.target));
            reply.await.map_err(|_| silent())?
        };
        for &protocol in protocols {
            let when_healthy = async {
                check(&*connect(protocol).await?).await?;
                // What it said first may have come from a server that this one has replaced.
                connect(protocol).await
            };
            match when_healthy.await {
                Err(EngineError::Unimplemented(_)) => {}
                Err(error) => return Err(error),
                Ok(mut adapter) => {
                    timeout(PROBE_TIMEOUT, adapter.probe()).await.map_err(|_| silent())??;
                    return Ok(adapter.into());
                }
            }
        }
        let names: Vec<_> = protocols.iter().map(|protocol| protocol.name()).collect();
        Err(EngineError::Unimplemented(format!("it speaks none of {}", names.join(", "))))
    }

    pub fn put_in_service(&self, adapter: Arc<dyn Adapter>) {
        let protocol = adapter.profile().protocol.name();
        let ranks = adapter.profile().ranks.iter().map(|_| Rank::default()).collect();
        *self.service.lock() = Some(Arc::new(Service { adapter, ranks }));
        tracing::info!(engine = self.url, protocol, "engine in service");
    }

    /// Takes the server out of service when it fails, and back once `accept` agrees. Never ends.
    pub async fn watch(
        &self,
        protocols: &[Protocol],
        accept: impl Fn(&Profile) -> Result<(), Misfit>,
    ) {
        let mut last_cause = String::new();
        loop {
            if let Some(service) = self.service() {
                let events = async {
                    rank::follow(&*service.adapter, &service.ranks).await;
                    std::future::pending().await
                };
                tokio::select! {
                    () = self.until_fault(&service) => {}
                    () = self.went_down.notified() => {}
                    () = events => {}
                }
                last_cause.clear();
                continue;
            }
            let found = self.detect(protocols).await.map(|it| accept(it.profile()).map(|()| it));
            self.has_other_weights.store(matches!(found, Ok(Err(Misfit::Weights(_)))), Relaxed);
            let (cause, pause) = match found {
                Ok(Ok(adapter)) => {
                    self.put_in_service(adapter);
                    continue;
                }
                Ok(Err(Misfit::Weights(cause) | Misfit::Other(cause))) => {
                    // A call that was frozen meanwhile would go on under the new weights.
                    self.hung.notify_waiters();
                    (cause, RECONSIDER_EVERY)
                }
                Err(error) => (error.to_string(), RETRY_EVERY),
            };
            if cause != last_cause {
                tracing::warn!(engine = self.url, cause, "engine stays out of service");
            }
            last_cause = cause;
            sleep(pause).await;
        }
    }

    async fn until_fault(&self, service: &Arc<Service>) {
        loop {
            sleep(CHECK_EVERY).await;
            let steps = self.steps.load(Relaxed);
            let Err(error) = check(&*service.adapter).await else { continue };
            if error == silent() && self.steps.load(Relaxed) == steps {
                self.hung.notify_waiters();
            }
            return self.take_out(service, &error);
        }
    }

    /// Does nothing if the server has been detected anew since `service` was made.
    pub fn take_out(&self, service: &Arc<Service>, cause: &EngineError) {
        if self.service.lock().take_if(|current| Arc::ptr_eq(current, service)).is_some() {
            tracing::warn!(engine = self.url, cause = cause.to_string(), "engine out of service");
            self.went_down.notify_one();
        }
    }
}

pub(crate) async fn check(adapter: &dyn Adapter) -> Result<(), EngineError> {
    let asking = async { tokio::try_join!(adapter.is_healthy(), adapter.weights()) };
    match timeout(adapter.health_timeout(), asking).await.map_err(|_| silent())? {
        Ok((false, _)) => Err(EngineError::Lost("it reports that it is not healthy".to_owned())),
        Ok((_, weights)) if weights != adapter.profile().info.weights => {
            Err(EngineError::Lost("it has other weights now".to_owned()))
        }
        // A burst can hit this call too.
        Ok(_) | Err(EngineError::Shed(_) | EngineError::Overloaded(_)) => Ok(()),
        Err(lost @ EngineError::Lost(_)) => Err(lost),
        Err(error) => Err(EngineError::Lost(format!("its health check failed: {error}"))),
    }
}

pub(crate) fn silent() -> EngineError {
    EngineError::Lost("it does not answer".to_owned())
}
