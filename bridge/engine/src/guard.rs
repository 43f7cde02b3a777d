use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use inferry_generation::Generation;
use inferry_telemetry::{Span, SpanKind};
use tokio::time::timeout;

use crate::adapters::{Part, Profile};
use crate::member::{Member, Service, check, silent};
use crate::{EngineError, Steps};

/// A failed call's caller is waiting, so the check that it sets off is shorter.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(1);

/// One call's claim on a server. It counts as load until it is dropped.
pub(crate) struct CallGuard {
    member: Arc<Member>,
    service: Arc<Service>,
    rank: usize,
    /// Set when the call fails.
    pub fault: Arc<OnceLock<Fault>>,
}

/// What a failed call says of its server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    /// It is well, or was gone before the call.
    OfCall,
    /// It got the call and then died or hung, so the job may have killed it.
    ServerLost,
}

impl CallGuard {
    pub fn new(member: Arc<Member>, service: Arc<Service>, rank: usize) -> Self {
        member.calls.fetch_add(1, Relaxed);
        service.ranks[rank].calls.fetch_add(1, Relaxed);
        Self { member, service, rank, fault: Arc::default() }
    }

    /// Its rank's number in the whole engine.
    pub fn rank(&self) -> u32 {
        self.profile().ranks[self.rank]
    }

    pub fn profile(&self) -> &Profile {
        self.service.adapter.profile()
    }

    pub fn host(&self) -> &str {
        self.member.target.uri.host().unwrap_or_default()
    }

    pub fn call(self, generation: &Generation, part: Part) -> Steps {
        // A server that joined late may have a shorter context than the job was planned for.
        let room =
            self.profile().info.context_length.saturating_sub(generation.prompt.len() as u32);
        let mut span = self.span(generation);
        let (max_tokens, trace) = (generation.max_tokens.min(room), span.context().cloned());
        let generation = Generation { max_tokens, trace, ..generation.clone() };
        // Either side of SGLang's pair fails that way when their transfer does.
        let suspects_constraint =
            generation.sampling.constraint.is_some() && !matches!(part, Part::Meet(_));
        let steps = self.service.adapter.call(&generation, part, self.rank);
        let (member, fault) = (Arc::clone(&self.member), Arc::clone(&self.fault));
        let guard = Arc::new(self);
        let mut steps = steps.or_else(move |error| {
            Box::pin(Arc::clone(&guard).diagnose(error, suspects_constraint).map(Err))
        });
        let mut hang = Box::pin(Arc::clone(&member.hung).notified_owned());
        Box::pin(stream::poll_fn(move |context| match steps.poll_next_unpin(context) {
            Poll::Pending => hang.poll_unpin(context).map(|()| {
                let _ = fault.set(Fault::ServerLost);
                span.fail(silent().word());
                Some(Err(silent()))
            }),
            step => {
                member.steps.fetch_add(1, Relaxed);
                if let Poll::Ready(Some(Err(error))) = &step {
                    span.fail(error.word());
                }
                step
            }
        }))
    }

    fn span(&self, generation: &Generation) -> Span {
        let name = || if self.profile().embeds() { "embed" } else { "generate" };
        let mut span = Span::start(SpanKind::Client, generation.trace.as_ref(), name);
        span.set_text("server.address", self.host());
        span.set_some("server.port", self.member.target.uri.port_u16().map(i64::from));
        span.set("inferry.engine.protocol", self.profile().protocol.name());
        span.set("inferry.engine.role", self.member.role.name());
        span
    }

    /// Tells a failed call from a failed server: a dead vLLM still listens, and fails each call just
    /// as it does one that is at fault.
    async fn diagnose(
        self: Arc<Self>,
        error: EngineError,
        suspects_constraint: bool,
    ) -> EngineError {
        let may_be_lost = matches!(error, EngineError::Failed(_) | EngineError::Lost(_));
        let verdict = match &error {
            // Another server has taken its address.
            EngineError::Unimplemented(_) => Ok(Err(error.clone())),
            _ if may_be_lost => timeout(DIAGNOSIS_TIMEOUT, check(&*self.service.adapter)).await,
            _ => Ok(Ok(())),
        };
        let is_lost = may_be_lost && !error.is_unreachable() && !matches!(verdict, Ok(Ok(())));
        let _ = self.fault.set(if is_lost { Fault::ServerLost } else { Fault::OfCall });
        if let Ok(Err(cause)) = &verdict {
            self.member.take_out(&self.service, cause);
        }
        match (error, verdict) {
            (EngineError::Failed(message), Ok(Err(_))) => EngineError::Lost(message),
            (EngineError::Failed(message), Ok(Ok(()))) if suspects_constraint => {
                EngineError::FailedUnderConstraint(message)
            }
            (error, _) => error,
        }
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        self.member.calls.fetch_sub(1, Relaxed);
        self.service.ranks[self.rank].calls.fetch_sub(1, Relaxed);
    }
}
