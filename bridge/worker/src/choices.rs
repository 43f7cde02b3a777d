//! Starts a job's choices as slots come free. Each is a task of its own, so a token wakes nothing
//! but the code that handles it.

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{AbortHandle, Fuse, FusedFuture};
use inferry_schemas::{ErrorKind, JobError, Usage};
use inferry_text::Plan;
use tokio::task::JoinSet;

use crate::Shared;
use crate::admission::Slot;
use crate::call::Call;
use crate::watch::Watch;

struct Choices<'a> {
    shared: &'a Shared,
    plan: Arc<Plan>,
    watch: &'a mut Watch,
    running: JoinSet<(Result<Usage, JobError>, Option<Slot>)>,
    /// One for each choice that has started.
    cancels: Vec<AbortHandle>,
    usage: Usage,
}

/// Runs every choice to its end. With no `slot`, the job was cancelled in the queue.
pub(crate) async fn run(
    shared: &Shared,
    plan: Plan,
    slot: Option<Slot>,
    watch: &mut Watch,
) -> Result<Usage, JobError> {
    let mut choices = Choices {
        shared,
        plan: Arc::new(plan),
        watch,
        running: JoinSet::new(),
        cancels: Vec::new(),
        usage: Usage::default(),
    };
    let outcome = choices.run(slot).await;
    // No delta may follow the job's last frame.
    choices.running.shutdown().await;
    outcome.map(|()| choices.usage)
}

impl Choices<'_> {
    async fn run(&mut self, slot: Option<Slot>) -> Result<(), JobError> {
        if let Some(slot) = slot {
            self.run_until_cancelled(slot).await?;
        }
        // Only a cancel leaves choices open or unstarted.
        while self.has_unstarted() {
            self.start(None);
        }
        self.cancels.iter().for_each(AbortHandle::abort);
        while !self.running.is_empty() {
            self.watch.through_cancel(next_finished(&mut self.running, &mut self.usage)).await?;
        }
        Ok(())
    }

    async fn run_until_cancelled(&mut self, first_slot: Slot) -> Result<(), JobError> {
        self.start(Some(first_slot));
        // It outlives each turn of the loop, to keep the job's place in the queue.
        let mut next_slot = pin!(Fuse::terminated());
        while !self.running.is_empty() {
            if !self.has_unstarted() {
                next_slot.set(Fuse::terminated());
            } else if next_slot.is_terminated() {
                next_slot.set(self.shared.admission.slot().fuse());
            }
            let usable_slot = async {
                tokio::select! {
                    biased;
                    slot = &mut next_slot => slot.map(Some),
                    freed = next_finished(&mut self.running, &mut self.usage) => {
                        // The job keeps the slot that it was admitted with. It queues for any other.
                        Ok(freed?.filter(|_| self.running.is_empty()))
                    }
                }
            };
            match self.watch.unless_cancelled(usable_slot).await? {
                None => break,
                Some(Some(slot)) if self.has_unstarted() => self.start(Some(slot)),
                Some(_) => {}
            }
        }
        Ok(())
    }

    fn has_unstarted(&self) -> bool {
        self.cancels.len() < self.plan.choice_count()
    }

    /// A choice with no slot is cancelled from the start, and never reaches the engine.
    fn start(&mut self, slot: Option<Slot>) {
        let call = Call {
            engine: Arc::clone(&self.shared.engine),
            plan: Arc::clone(&self.plan),
            reply: Arc::clone(self.watch.reply()),
            index: self.cancels.len(),
        };
        let (cancel, registration) = AbortHandle::new_pair();
        if slot.is_none() {
            cancel.abort();
        }
        self.cancels.push(cancel);
        self.running.spawn(call.run(registration).map(|outcome| (outcome, slot)));
    }
}

/// Waits for a choice to end, adds its counts to `total`, and returns its slot.
async fn next_finished(
    running: &mut JoinSet<(Result<Usage, JobError>, Option<Slot>)>,
    total: &mut Usage,
) -> Result<Option<Slot>, JobError> {
    let Some(Ok((usage, slot))) = running.join_next().await else {
        return Err(JobError::new(ErrorKind::Internal, "a choice's task failed"));
    };
    *total += usage?;
    Ok(slot)
}
