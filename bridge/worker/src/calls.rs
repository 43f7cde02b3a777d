//! A job's engine calls: one for each choice, started as slots come free.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Fuse, FusedFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use inferry_engine::{EngineError, Steps};
use inferry_generation::Step;
use inferry_schemas::{ErrorKind, JobError, Usage};
use inferry_text::{Choice, Plan};
use tokio::time::Instant;

use crate::Shared;
use crate::admission::Slot;
use crate::watch::Watch;

/// How long a call may take to close by itself once its choice has its last token. Its closing
/// message may hold the cached count, and an engine logs every call that is cut off.
const CLOSING_TIME: Duration = Duration::from_millis(200);

/// Dropping it aborts the call and frees the slot.
struct Call<'a> {
    choice: usize,
    steps: Steps,
    slot: Slot<'a>,
    close_by: Option<Instant>,
}

type Heard = Option<Result<Step, EngineError>>;

impl Call<'_> {
    async fn listen(mut self) -> (Self, Heard) {
        let heard = match self.close_by {
            None => self.steps.next().await,
            Some(limit) if Instant::now() >= limit => None,
            // Boxed, so that the timer does not swell the future that every token allocates.
            Some(limit) => {
                Box::pin(tokio::time::timeout_at(limit, self.steps.next())).await.unwrap_or(None)
            }
        };
        (self, heard)
    }
}

enum Wake<'a> {
    Slot(Slot<'a>),
    Call(Call<'a>, Heard),
}

/// Runs every choice to its end. With no `slot`, the job was cancelled in the queue.
pub(crate) async fn run<'a>(
    shared: &'a Shared,
    plan: &Plan,
    slot: Option<Slot<'a>>,
    watch: &mut Watch,
) -> Result<Usage, JobError> {
    let mut choices = Vec::new();
    if let Some(slot) = slot {
        drive(shared, plan, slot, &mut choices, watch).await?;
    }
    // Only a cancel leaves choices open or unstarted.
    let frame_bytes = watch.reply.max_frame_bytes();
    choices
        .extend((choices.len()..plan.choice_count()).map(|index| plan.choice(index, frame_bytes)));
    for choice in choices.iter_mut().filter(|choice| !choice.is_finished()) {
        choice.cancel();
        send_events(choice, watch).await?;
    }
    Ok(plan.usage(&choices))
}

/// Returns when every choice has finished, or the job is cancelled.
async fn drive<'a, 'p>(
    shared: &'a Shared,
    plan: &'p Plan,
    first_slot: Slot<'a>,
    choices: &mut Vec<Choice<'p>>,
    watch: &mut Watch,
) -> Result<(), JobError> {
    let mut calls = FuturesUnordered::new();
    let mut next_slot = pin!(Fuse::terminated());
    let mut spare_slot = Some(first_slot);
    loop {
        while let Some(slot) = spare_slot.take().filter(|_| choices.len() < plan.choice_count()) {
            let index = choices.len();
            let mut choice = plan.choice(index, watch.reply.max_frame_bytes());
            send_events(&mut choice, watch).await?;
            if choice.is_finished() {
                spare_slot = Some(slot);
            } else {
                let steps = shared.engine.generate(&plan.generation(index));
                calls.push(Call { choice: index, steps, slot, close_by: None }.listen());
                watch.note_engine_progress();
            }
            choices.push(choice);
        }
        if choices.len() == plan.choice_count() {
            next_slot.set(Fuse::terminated());
        } else if next_slot.is_terminated() {
            next_slot.set(shared.admission.slot().fuse());
        }
        if calls.is_empty() {
            return Ok(());
        }

        let wake = async {
            tokio::select! {
                biased;
                slot = &mut next_slot => slot.map(Wake::Slot),
                Some((call, heard)) = calls.next() => Ok(Wake::Call(call, heard)),
            }
        };
        match watch.unless_cancelled(wake).await? {
            None => return Ok(()),
            Some(Wake::Slot(slot)) => spare_slot = Some(slot),
            Some(Wake::Call(mut call, heard)) => {
                let choice = &mut choices[call.choice];
                if read(heard, choice, plan, watch).await? {
                    if choice.is_finished() {
                        call.close_by.get_or_insert_with(|| Instant::now() + CLOSING_TIME);
                    }
                    calls.push(call.listen());
                } else if calls.is_empty() {
                    // The job keeps the slot that it was admitted with. It queues for any other.
                    spare_slot = Some(call.slot);
                }
            }
        }
    }
}

/// Passes what a call said on to its choice. Returns whether the call is still worth listening to.
async fn read(
    heard: Heard,
    choice: &mut Choice<'_>,
    plan: &Plan,
    watch: &mut Watch,
) -> Result<bool, JobError> {
    let step = match heard {
        Some(Ok(step)) if step.tokens.is_empty() || !choice.is_finished() => step,
        _ if choice.is_finished() => return Ok(false),
        Some(Err(error)) => return Err(job_error(&error, choice, plan)),
        _ => {
            let message = "the engine's stream ended with no finish reason";
            return Err(JobError::new(ErrorKind::EngineFailed, message));
        }
    };
    if !step.tokens.is_empty() {
        watch.note_engine_progress();
    }
    choice.accept(step)?;
    send_events(choice, watch).await?;
    Ok(!choice.hit_stop_string())
}

async fn send_events(choice: &mut Choice<'_>, watch: &mut Watch) -> Result<(), JobError> {
    let mut sent = 0;
    while let Some(event) = choice.next_event()? {
        watch.reply.send(event).await?;
        sent += 1;
        if sent > 1 {
            // A long run of full frames must let other streams in between.
            tokio::task::yield_now().await;
        }
    }
    Ok(())
}

fn job_error(error: &EngineError, choice: &Choice, plan: &Plan) -> JobError {
    let kind = match error {
        EngineError::Rejected(_) => ErrorKind::EngineRejected,
        EngineError::Overloaded(_) => ErrorKind::Overloaded,
        EngineError::Lost(_) => ErrorKind::EngineLost,
        EngineError::Failed(_) | EngineError::Nonsense(_) | EngineError::Unimplemented(_) => {
            ErrorKind::EngineFailed
        }
    };
    let job_error = JobError::new(kind, error.to_string());
    match (error, plan.constraint_field()) {
        // Some engines report a constraint that they can't compile as a failure of their own.
        (EngineError::Rejected(_) | EngineError::Failed(_), Some(field))
            if choice.token_count() == 0 =>
        {
            job_error.caused_by(field)
        }
        _ => job_error,
    }
}
