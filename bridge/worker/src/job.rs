//! One job, from its message to its log line.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Message;
use inferry_schemas::{ErrorKind, Event, Job, JobError, JobKind, Start, Usage};
use inferry_text::{invalid, whole_in};
use tracing::{Instrument, Span};

use crate::reply::{self, Reply};
use crate::watch::Watch;
use crate::{Shared, choices};

/// Nothing can cancel a job without `stream`, so it must end by itself.
const WHOLE_ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_JOB_ID_BYTES: usize = 256;

/// The task that serves a message. `None` if there is nowhere to answer.
pub(crate) fn accept(
    shared: &Arc<Shared>,
    kind: JobKind,
    message: Message,
) -> Option<impl Future<Output = ()> + use<>> {
    let subjects = &shared.config.subjects;
    let Some(address) = reply::address(&message, subjects) else {
        tracing::warn!("dropped a job whose reply subject is missing or not allowed");
        return None;
    };
    let mailbox = shared.controls.open_mailbox(subjects, &shared.id);
    let reply = Reply::new(shared.nats.clone(), address, &message);
    let mut watch = Watch::new(reply, mailbox, shared.config.engine_timeout);
    let shared = Arc::clone(shared);
    let span = tracing::info_span!("job", kind = kind.as_str(), id = tracing::field::Empty);
    let task = async move {
        let outcome = run(&shared, kind, message, &mut watch).await;
        let elapsed = watch.elapsed();
        let outcome = watch.reply().close(outcome).await;
        shared.discovery.record(kind, elapsed, outcome.as_ref().err());
        log(&outcome, elapsed);
    };
    Some(task.instrument(span))
}

async fn run(
    shared: &Shared,
    kind: JobKind,
    message: Message,
    watch: &mut Watch,
) -> Result<Usage, JobError> {
    let (admission, body) = (&shared.admission, message.payload);
    let mut ticket = admission.enter(body.len())?;
    let lane = watch.through_cancel(admission.lane(body.len())).await?;
    let mut job = watch.through_cancel(lane.run(move || Job::from_json(&body))).await?;
    let id = id(&job, kind)?;
    job.job_id = Some(id.clone());
    Span::current().record("id", id.as_str());
    watch.set_timeout(timeout(&job, watch.reply().streams())?);

    let model = Arc::clone(&shared.model);
    let plan = watch.through_cancel(lane.run(move || model.plan(kind, &job))).await?;
    drop(lane);
    if !shared.engine.is_available() {
        return Err(JobError::new(ErrorKind::EngineLost, "the worker has no healthy engine"));
    }
    let slot = watch.unless_cancelled(admission.slot()).await?;
    ticket.leave_queue();

    let mut start = Start::default();
    start.id = id;
    start.model = shared.model.name().to_owned();
    start.fingerprint = shared.model.fingerprint().to_owned();
    start.worker.clone_from(&shared.id);
    start.control = watch.control_subject().to_owned();
    start.warnings = plan.warnings().to_vec();
    watch.reply().send(Event::Start(start)).await?;
    choices::run(shared, plan, slot, watch).await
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

fn timeout(job: &Job, streams: bool) -> Result<Option<Duration>, JobError> {
    let asked = whole_in("timeout_ms", job.timeout_ms, 1..=u32::MAX)?;
    let default = (!streams).then_some(WHOLE_ANSWER_TIMEOUT);
    Ok(asked.map(|ms| Duration::from_millis(ms.into())).or(default))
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
