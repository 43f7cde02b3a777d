//! A call on spare capacity, which gives its slot up to a live job.

use std::sync::Arc;

use futures_util::stream::AbortRegistration;
use futures_util::{StreamExt, stream};
use inferry_engine::{Engine, EngineError, Steps};
use inferry_generation::{Generation, Step};
use inferry_scheduler::{Class, GivesWay, Ticket};
use inferry_schemas::{ErrorKind, JobError, Usage};
use tokio::time::Instant;

use super::call::Call;
use crate::placement::{Place, Placement};
use crate::reply::Reply;

/// The kind of an error that no caller sees: the row starts again.
const GAVE_WAY: &str = "gave_way";

pub(crate) fn has_given_way(error: &JobError) -> bool {
    error.kind == GAVE_WAY
}

pub(super) struct Slot {
    pub place: Place,
    pub gives_way: GivesWay,
    pub placement: Placement,
    /// For the next slot, after a pause.
    pub ticket: Ticket,
}

/// One stream of steps, out of as many engine calls as its pauses take.
struct Pausable {
    slot: Slot,
    engine: Arc<dyn Engine>,
    reply: Arc<Reply>,
    generation: Generation,
    /// `None` until it is first polled, and during a pause.
    call: Option<(Steps, Arc<()>)>,
    sampled: Vec<u32>,
    is_resumed: bool,
}

impl Slot {
    pub async fn run(
        mut self,
        call: Call,
        engine: Arc<dyn Engine>,
        cancel: AbortRegistration,
    ) -> Result<Usage, JobError> {
        let reply = Arc::clone(&call.reply);
        if self.gives_way == GivesWay::Pausing {
            let generate = |generation| {
                let (call, sampled, is_resumed) = Default::default();
                let steps =
                    Pausable { slot: self, engine, reply, generation, call, sampled, is_resumed };
                stream::unfold(steps, async |mut it| Some((it.next().await?, it))).boxed()
            };
            return call.run(generate, cancel).await;
        }
        self.place.set_gives_way(self.gives_way);
        let _open = Arc::clone(&reply.calls);
        reply.note_progress().await;
        tokio::select! {
            biased;
            () = self.place.until_wanted(), if self.gives_way == GivesWay::Restarting => {
                let mut error = JobError::new(ErrorKind::Overloaded, "a live job has taken the slot");
                error.kind = GAVE_WAY.to_owned();
                Err(error)
            }
            outcome = call.run_on(engine, cancel) => outcome,
        }
    }
}

impl Pausable {
    async fn next(&mut self) -> Option<Result<Step, EngineError>> {
        loop {
            let Some((steps, _)) = &mut self.call else {
                self.call = Some((self.begin(), Arc::clone(&self.reply.calls)));
                self.reply.note_progress().await;
                continue;
            };
            tokio::select! {
                biased;
                () = self.slot.place.until_wanted() => {}
                step = steps.next() => return Some(step?.map(|step| self.note(step))),
            }
            if self.sampled.len() >= self.generation.max_tokens as usize {
                return None;
            } else if let Err(error) = self.pause().await {
                return Some(Err(EngineError::Lost(error.message)));
            }
        }
    }

    fn begin(&mut self) -> Steps {
        self.is_resumed = !self.sampled.is_empty();
        self.engine.generate(match self.is_resumed {
            true => self.generation.after(&self.sampled),
            false => self.generation.clone(),
        })
    }

    fn note(&mut self, mut step: Step) -> Step {
        self.sampled.extend(step.tokens.iter().map(|token| token.id));
        // What its own first call left in the cache is no hit.
        step.cached_tokens *= u32::from(!self.is_resumed);
        step
    }

    /// Ends the engine's call before the slot goes to another, and waits for the next.
    async fn pause(&mut self) -> Result<(), JobError> {
        let Slot { place, placement, ticket, .. } = &mut self.slot;
        self.call = None;
        *place = placement.open();
        place.enter(Ticket { class: Class { is_fresh: false, ..ticket.class }, ..ticket.clone() });
        let began = Instant::now();
        place.next().await?;
        self.reply.excuse(began.elapsed());
        Ok(())
    }
}
