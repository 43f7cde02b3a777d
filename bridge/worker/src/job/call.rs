//! One choice's task: its engine call in, its events out.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use futures_util::stream::{AbortRegistration, Abortable};
use futures_util::{Stream, StreamExt};
use inferry_engine::{Engine, EngineError, Steps};
use inferry_generation::{Generation, Step};
use inferry_schemas::{ErrorKind, Event, JobError, Usage};
use inferry_text::{Choice, Plan, StrictCalls};

use super::{bad_words, guided};
use crate::lanes::Aside;
use crate::reply::{Reply, overloaded};

/// How long a call may take to close by itself once its choice has its last token. Its closing
/// message may hold the cached count, and an engine logs every call that is cut off.
const CLOSING_TIME: Duration = Duration::from_millis(200);

pub(crate) struct Call {
    pub plan: Arc<Plan>,
    pub reply: Arc<Reply>,
    pub aside: Aside,
    pub index: usize,
}

impl Call {
    pub async fn run_on(
        self,
        engine: Arc<dyn Engine>,
        cancel: AbortRegistration,
    ) -> Result<Usage, JobError> {
        let (plan, aside, index) = (Arc::clone(&self.plan), self.aside.clone(), self.index);
        let generate = move |generation| match plan.guide(index) {
            Some(guide) => guided::generate(engine, generation, guide, aside),
            None => {
                let is_optional = plan.constraint_field() == Some("tools");
                let call = move |generation| match is_optional {
                    true => guided::or_unconstrained(Arc::clone(&engine), generation),
                    false => engine.generate(generation),
                };
                bad_words::generate(call, generation, plan.resumed_ids(index))
            }
        };
        self.run(generate, cancel).await
    }

    /// Runs the choice to its end, or until `cancel` fires. Dropping the future aborts the call.
    pub async fn run(
        self,
        generate: impl FnOnce(Generation) -> Steps,
        cancel: AbortRegistration,
    ) -> Result<Usage, JobError> {
        let mut choice = self.choice();
        if choice.is_finished() {
            // It ended in an earlier attempt.
            return Ok(choice.usage());
        }
        let (meter, mut cached, mut image_tokens) = (&self.reply.meter, 0, 0);
        meter.note_call(&self.plan, self.index);
        let trace = meter.trace();
        let steps = generate(Generation { trace, ..self.plan.generation(self.index) });
        let mut steps = Abortable::new(steps, cancel);
        let mut note_cached = |choice: &Choice| {
            if let more @ 1.. = choice.usage().cached_tokens - cached {
                cached += more;
                meter.note_cached(more);
            }
        };
        loop {
            self.send_events(&mut choice).await?;
            if choice.is_finished() {
                break;
            }
            match steps.next().await {
                Some(Ok(mut step)) => {
                    if let Some(server) = step.server.take() {
                        meter.note_engine(server);
                    }
                    if step.withheld_tokens > 0 {
                        meter.note_withheld(step.withheld_tokens);
                        self.reply.note_progress().await;
                    }
                    if step.image_tokens > 0 && self.plan.claim_images() {
                        meter.note_images(step.image_tokens.into());
                        image_tokens = step.image_tokens;
                    }
                    choice.accept(step)?;
                    note_cached(&choice);
                }
                Some(Err(error)) => return Err(self.job_error(&error, &choice)),
                None if steps.is_aborted() => choice.cancel(),
                None => {
                    let message = "the engine's stream ended with no finish reason";
                    return Err(JobError::new(ErrorKind::EngineFailed, message));
                }
            }
        }
        if let Some(tokens) = self.plan.input_tokens(self.index) {
            meter.note_embedded(tokens);
        }
        if choice.engine_ends_too() {
            let _ = tokio::time::timeout(CLOSING_TIME, read_closing(steps, &mut choice)).await;
            note_cached(&choice);
        }
        let mut usage = choice.usage();
        usage.prompt_tokens += u64::from(image_tokens);
        Ok(usage)
    }

    /// Ends a choice whose job was cancelled before it had a slot.
    pub async fn skip(self) -> Result<Usage, JobError> {
        let mut choice = self.choice();
        choice.cancel();
        self.send_events(&mut choice).await?;
        Ok(choice.usage())
    }

    fn choice(&self) -> Choice<'_> {
        self.plan.choice(self.index, self.reply.max_event_bytes())
    }

    async fn send_events(&self, choice: &mut Choice<'_>) -> Result<(), JobError> {
        loop {
            let mut sender = self.reply.sender().await?;
            let is_large = choice.has_backlog();
            let checking = {
                let Some(event) = choice.next_event()? else { return Ok(()) };
                match choice.take_strict_calls() {
                    Some(calls) => Some(Box::pin(self.send_checked(event, calls))),
                    None => sender.send(event).map(|()| None)?,
                }
            };
            // A job's large frames are built one at a time, with other streams' tokens in between.
            if is_large {
                tokio::task::yield_now().await;
            }
            drop(sender);
            OptionFuture::from(checking).await.transpose()?;
        }
    }

    async fn send_checked(&self, event: Event, calls: StrictCalls) -> Result<(), JobError> {
        self.aside.run(move || calls.check()).await?;
        self.reply.send(event).await
    }

    fn job_error(&self, error: &EngineError, choice: &Choice) -> JobError {
        let has_sampled = choice.usage().completion_tokens > 0;
        if let Some(limit) = error.context_limit().filter(|_| !has_sampled) {
            return self.plan.too_long(self.index, limit, &error.to_string());
        }
        let kind = match error {
            EngineError::Rejected(_) if !has_sampled => ErrorKind::EngineRejected,
            EngineError::Overloaded(_) => return overloaded(&error.to_string(), None),
            EngineError::Lost(_) | EngineError::Shed(_) => ErrorKind::EngineLost,
            _ => ErrorKind::EngineFailed,
        };
        let job_error = JobError::new(kind, error.to_string());
        match (error, self.plan.constraint_field()) {
            (EngineError::Rejected(_) | EngineError::FailedUnderConstraint(_), Some(field))
                if !has_sampled =>
            {
                job_error.caused_by(field)
            }
            _ => job_error,
        }
    }
}

/// The answer is whole, so nothing here can fail it. One more token ends the wait.
async fn read_closing(
    mut steps: impl Stream<Item = Result<Step, EngineError>> + Unpin,
    choice: &mut Choice<'_>,
) {
    while let Some(Ok(step)) = steps.next().await
        && step.tokens.is_empty()
        && choice.accept(step).is_ok()
    {}
}
