//! One job, from its message to its log line.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{Message, Subject};
use bytes::Bytes;
use inferry_schemas::{Event, Job, JobError, JobKind, Start, TraceContext, Usage};
use inferry_text::{Plan, invalid, whole_in};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::admission::Slot;
use crate::caller::{Caller, trace_context};
use crate::control::Route;
use crate::history::History;
use crate::meter::Meter;
use crate::queue::{self, Turn};
use crate::reply::{Outlet, Reply};
use crate::stream::Stream;
use crate::watch::Watch;
use crate::whole::Whole;
use crate::{Shared, affinity, choices};

/// Nothing can cancel a job without `stream`, so it must end by itself.
const WHOLE_ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_JOB_ID_BYTES: usize = 256;

/// A job as it came, which is kept until it starts in case it has to move.
pub(crate) struct Arrival {
    pub kind: JobKind,
    pub message: Message,
    /// The last token of its control subject.
    pub secret: String,
    /// At the first worker that had it.
    pub arrived: Instant,
}

enum Ending {
    Done(Usage),
    /// To this slot of another worker.
    Moved(Subject),
}

impl Arrival {
    pub fn new(kind: JobKind, message: Message) -> Self {
        Self { kind, message, secret: crate::new_secret(), arrived: Instant::now() }
    }
}

/// Starts the task that serves a job. One that a peer has sent brings its `slot`.
pub(crate) fn accept(shared: &Arc<Shared>, job: Arrival, slot: Option<Slot>) {
    let Some(caller) = Caller::of(&job.message, &shared.nats, &shared.config.subjects) else {
        return tracing::warn!("dropped a job whose reply subject is missing or not allowed");
    };
    let (kind, secret) = (job.kind, job.secret.clone());
    let outlet = if Job::asks_to_stream(&job.message.payload) {
        let control = shared.config.subjects.control(&shared.id, &secret).into();
        let history = History::new(Arc::clone(&shared.controls.budget));
        Outlet::Stream(Stream::new(caller, control, history))
    } else {
        Outlet::Whole(Whole::new(caller))
    };
    let meter = Meter::new(shared, kind, job.arrived, trace_context(&job.message));
    let span = log_span(kind, &meter);
    let reply = Arc::new(Reply::new(shared.nats.clone(), outlet, meter));
    if reply.streams() {
        shared.controls.open(&secret, &reply);
    }
    let mut watch = Watch::new(shared, Arc::clone(&reply), job.arrived);
    let task = |shared: Arc<Shared>| async move {
        let mut route = Route::Here(Arc::clone(&reply));
        match run(&shared, job, slot, &mut watch).await {
            Ok(Ending::Moved(slot)) => {
                tracing::debug!("moved to another worker");
                reply.meter.note_moved();
                route = Route::Moved(slot);
            }
            Ok(Ending::Done(usage)) => drop(close(&shared, kind, &watch, Ok(usage)).await),
            Err(error) => drop(close(&shared, kind, &watch, Err(error)).await),
        }
        shared.controls.close(secret, reply.presence.is_announced().then_some(route));
    };
    shared.jobs.spawn(task(Arc::clone(shared)).instrument(span));
}

async fn run(
    shared: &Shared,
    job: Arrival,
    slot: Option<Slot>,
    watch: &mut Watch,
) -> Result<Ending, JobError> {
    let reply = Arc::clone(watch.reply());
    let Some(mut ticket) = shared.admission.enter(job.message.length) else {
        drop(slot);
        let moving = Box::pin(queue::overflow(shared, &job, &reply));
        return watch.through_cancel(moving).await.map(Ending::Moved);
    };
    // Boxed, so that a running job does not keep the room that these needed.
    let slot = match slot {
        Some(slot) => Some(slot),
        None => {
            match watch.through_cancel(Box::pin(affinity::place(shared, &job, &reply))).await? {
                Some(Turn::Moved(slot)) => return Ok(Ending::Moved(slot)),
                Some(Turn::Here(slot)) => Some(slot),
                None => None,
            }
        }
    };
    let (id, plan) =
        Box::pin(prepare(shared, job.kind, job.message.payload.clone(), watch)).await?;
    reply.meter.note_queued();
    let slot = match slot {
        Some(slot) => Some(slot),
        None => match watch
            .unless_cancelled(Box::pin(queue::turn(shared, &job, &reply, plan.is_pinned())))
            .await?
        {
            Some(Turn::Moved(slot)) => return Ok(Ending::Moved(slot)),
            Some(Turn::Here(slot)) => Some(slot),
            None => None,
        },
    };
    ticket.leave_queue();

    let control = shared.config.subjects.control(&shared.id, &job.secret);
    drop(job);
    reply.send(start(shared, id, &plan, control)).await?;
    watch.note_start();
    choices::run(shared, plan, slot, watch).await.map(Ending::Done)
}

pub(crate) fn start(shared: &Shared, id: String, plan: &Plan, control: String) -> Event {
    let mut start = Start::default();
    start.id = id;
    start.model = shared.model.name().to_owned();
    start.fingerprint = shared.model.fingerprint().to_owned();
    start.worker.clone_from(&shared.id);
    start.control = control;
    start.warnings = plan.warnings().to_vec();
    Event::Start(start)
}

/// Parses, checks and tokenizes the job, and sets its time limits. Returns its id too.
pub(crate) async fn prepare(
    shared: &Shared,
    kind: JobKind,
    body: Bytes,
    watch: &mut Watch,
) -> Result<(String, Plan), JobError> {
    let lane = match watch.reply().is_row() {
        true => watch.through_cancel(shared.admission.row_lane()).await?,
        false => watch.through_cancel(shared.admission.lane(body.len())).await?,
    };
    let mut job = watch.through_cancel(lane.read(body, Job::from_json)).await?;
    let id = id(&job, kind)?;
    job.job_id = Some(id.clone());
    Span::current().record("id", id.as_str());
    watch.reply().meter.note_parsed(&job, &id);
    watch.reply().presence.set_lease(duration("lease_ms", job.lease_ms)?);
    let can_be_cancelled = watch.reply().streams() || watch.reply().is_row();
    let default = (!can_be_cancelled).then_some(WHOLE_ANSWER_TIMEOUT);
    watch.set_timeout(duration("timeout_ms", job.timeout_ms)?.or(default));

    let model = Arc::clone(&shared.model);
    Ok((id, watch.through_cancel(lane.run(move || model.plan(kind, &job))).await?))
}

/// Sends the last frame, and counts and logs the job.
pub(crate) async fn close(
    shared: &Shared,
    kind: JobKind,
    watch: &Watch,
    outcome: Result<Usage, JobError>,
) -> Result<Usage, JobError> {
    let elapsed = watch.elapsed();
    let outcome = watch.reply().close(outcome).await;
    shared.discovery.record(kind, elapsed, outcome.as_ref().err());
    watch.reply().meter.close(&outcome);
    log(&outcome, elapsed);
    outcome
}

fn id(job: &Job, kind: JobKind) -> Result<String, JobError> {
    match &job.job_id {
        Some(id) if (1..=MAX_JOB_ID_BYTES).contains(&id.len()) => Ok(id.clone()),
        Some(id) => Err(invalid(
            "job_id",
            format!("must have 1 to {MAX_JOB_ID_BYTES} bytes, not {}", id.len()),
        )),
        None if kind == JobKind::Chat => Ok(format!("chatcmpl-{}", uuid::Uuid::now_v7())),
        None => Ok(format!("cmpl-{}", uuid::Uuid::now_v7())),
    }
}

fn duration(field: &str, ms: Option<i64>) -> Result<Option<Duration>, JobError> {
    Ok(whole_in(field, ms, 1..=u32::MAX)?.map(|ms| Duration::from_millis(ms.into())))
}

/// Of the highest level, so that a line has the job's id under any filter.
fn log_span(kind: JobKind, meter: &Meter) -> Span {
    let trace = meter.trace();
    let trace_id = trace.as_ref().map(TraceContext::trace_id);
    tracing::error_span!("job", kind = kind.as_str(), trace_id, id = tracing::field::Empty)
}

fn log(outcome: &Result<Usage, JobError>, elapsed: Duration) {
    let ms = elapsed.as_millis() as u64;
    match outcome {
        Ok(Usage { prompt_tokens, completion_tokens, .. }) => {
            tracing::info!(prompt_tokens, completion_tokens, ms, "done");
        }
        Err(JobError { code: code @ 500.., kind, message, param: None, .. }) => {
            tracing::warn!(code, kind, cause = message, ms, "failed");
        }
        // Where the job is at fault, the message may quote it.
        Err(JobError { code, kind, param, .. }) => tracing::info!(code, kind, param, ms, "failed"),
    }
}
