//! A job that came over NATS, from its message to its last frame.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Message;
use futures_util::future::OptionFuture;
use inferry_scheduler::message::Message as PeerMessage;
use inferry_schemas::{Job, JobError, JobKind, Tenant, TraceContext};
use inferry_tenants::Share;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tracing::Instrument;
use tracing::field::Empty;

use super::{Owner, Request};
use crate::bus::{last_token, new_secret, trace_context};
use crate::job::{Ending, Runner};
use crate::lanes::QUICKLY_READ_BYTES;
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
    pub fn spawn(self, runner: Arc<Runner>, jobs: &TaskTracker) {
        let (now, body) = (Instant::now(), self.message.payload.clone());
        let tenant = self.tenant.clone().unwrap_or_default();
        let room = runner.lanes.admit(&tenant, body.len());
        if body.len() <= QUICKLY_READ_BYTES || room.is_err() {
            // One that is refused unread ends as a stream, which does a plain request no harm.
            let streams = body.len() > QUICKLY_READ_BYTES || Job::asks_to_stream(&body);
            return drop(self.accept(runner, now, streams, room).map(|task| jobs.spawn(task)));
        }
        jobs.spawn(async move {
            let (lane, scan) =
                (runner.lanes.for_body(body.len()), move || Ok(Job::asks_to_stream(&body)));
            let streams = lane.run(&tenant, scan).await.unwrap_or(true);
            OptionFuture::from(self.accept(runner, now, streams, room)).await;
        });
    }

    /// The task that serves the job, which takes control messages from now on. `None` if there is
    /// nowhere to answer, or a peer has sent it twice.
    fn accept(
        self,
        runner: Arc<Runner>,
        now: Instant,
        streams: bool,
        room: Result<Share, JobError>,
    ) -> Option<impl Future<Output = ()>> {
        let Self { kind, message, tenant, offer } = self;
        let Some(caller) = Caller::of(&message, &runner.replies.bus) else {
            tracing::warn!("dropped a job whose reply subject is missing or not allowed");
            return None;
        };
        // The sender chose it, and passes on to it what the caller sends to the old control subject.
        let secret = if offer.is_some() { last_token(&message).to_owned() } else { new_secret() };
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
        let reply = runner.replies.open(caller, name, streams.then_some(secret), meter)?;
        let mut watch = runner.replies.watch(Arc::clone(&reply), arrived);

        let task = async move {
            let mut place = runner.placement.open();
            if let Some(offer) = offer
                && !place.offer(*offer).await
            {
                return runner.replies.forget(&reply);
            }
            // Boxed, so that a running job does not keep the room that this needed.
            let outcome =
                match Box::pin(read(&runner, kind, message, (tenant, room), &mut watch)).await {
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
    (tenant, room): (Result<Tenant, JobError>, Result<Share, JobError>),
    watch: &mut Watch,
) -> Result<Box<Request>, JobError> {
    let (model, streams, bytes) =
        (Arc::clone(&runner.model), watch.reply().streams(), message.payload.len());
    let tenant = tenant?;
    let owner = Owner::admit(runner, tenant.clone())?;
    let _room = room?;
    let has_peers = runner.placement.holdings().peers > 0;
    let parse = move || Request::of_message(&model, (kind, owner), message, streams, has_peers);
    let mut request = watch.through_cancel(runner.lanes.read(&tenant, bytes, parse)).await?;
    request.timeout = request.timeout.or((!streams).then_some(WHOLE_ANSWER_TIMEOUT));
    Ok(request)
}
