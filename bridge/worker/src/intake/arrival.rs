//! A job that came over NATS, from its message to its last frame.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Message;
use inferry_scheduler::message::Message as PeerMessage;
use inferry_schemas::{Job, JobError, JobKind, Tenant, TraceContext};
use tokio::time::Instant;
use tracing::Instrument;
use tracing::field::Empty;

use super::{Owner, Request};
use crate::bus::{last_token, new_secret, trace_context};
use crate::job::{Ending, Runner};
use crate::observe::Meter;
use crate::reply::{Caller, Watch};

/// Nothing can cancel a job without `stream`, so it must end by itself.
const WHOLE_ANSWER_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Arrival {
    pub kind: JobKind,
    pub message: Message,
    pub tenant: Result<Tenant, JobError>,
    /// If a peer has sent it.
    pub offer: Option<Box<PeerMessage>>,
}

impl Arrival {
    /// The task that serves the job, which takes control messages from now on. `None` if there is
    /// nowhere to answer, or a peer has sent it twice.
    pub fn accept(self, runner: Arc<Runner>) -> Option<impl Future<Output = ()>> {
        let Self { kind, message, tenant, offer } = self;
        let Some(caller) = Caller::of(&message, &runner.replies.bus) else {
            tracing::warn!("dropped a job whose reply subject is missing or not allowed");
            return None;
        };
        // The sender chose it, and passes on to it what the caller sends to the old control subject.
        let secret = if offer.is_some() { last_token(&message).to_owned() } else { new_secret() };
        let now = Instant::now();
        let arrived = offer.as_ref().map_or(now, |offer| offer.job_arrived(now.into_std()).into());
        let name = tenant.clone().unwrap_or_default();
        let meter = Meter::new(&runner.counts, kind, &name, arrived, trace_context(&message));
        let trace = meter.trace();
        let trace_id = trace.as_ref().map(TraceContext::trace_id);
        // Of the highest level, so that a line has the job's id under any filter.
        let span = tracing::error_span!(
            "job",
            kind = kind.as_str(),
            tenant = name.as_str(),
            trace_id,
            id = Empty
        );
        let streams = Job::asks_to_stream(&message.payload);
        let reply = runner.replies.open(caller, streams.then_some(secret), meter)?;
        let mut watch = runner.replies.watch(Arc::clone(&reply), arrived);

        let task = async move {
            let mut place = runner.placement.open();
            if let Some(offer) = offer
                && !place.offer(*offer).await
            {
                return runner.replies.forget(&reply);
            }
            // Boxed, so that a running job does not keep the room that this needed.
            let outcome = match Box::pin(read(&runner, kind, message, tenant, &mut watch)).await {
                Ok(request) => runner.run(request, place, &mut watch).await,
                Err(error) => Err(error),
            };
            match outcome {
                Ok(Ending::Moved) => reply.meter.note_moved(),
                Ok(Ending::Done(usage)) => drop(reply.close(Ok(usage)).await),
                Err(error) => drop(reply.close(Err(error)).await),
            }
            runner.replies.close(&reply);
        };
        Some(task.instrument(span))
    }
}

async fn read(
    runner: &Runner,
    kind: JobKind,
    message: Message,
    tenant: Result<Tenant, JobError>,
    watch: &mut Watch,
) -> Result<Box<Request>, JobError> {
    let (model, streams, bytes) =
        (Arc::clone(&runner.model), watch.reply().streams(), message.payload.len());
    let tenant = tenant?;
    let owner = Owner::admit(runner, tenant.clone())?;
    let _room = runner.lanes.admit(&tenant, bytes)?;
    let has_peers = runner.placement.holdings().peers > 0;
    let parse = move || Request::of_message(&model, (kind, owner), message, streams, has_peers);
    let mut request = watch.through_cancel(runner.lanes.read(&tenant, bytes, parse)).await?;
    request.timeout = request.timeout.or((!streams).then_some(WHOLE_ANSWER_TIMEOUT));
    Ok(request)
}
