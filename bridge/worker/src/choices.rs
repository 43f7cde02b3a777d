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
    running: JoinSet<(Result<Usage, JobError>, Slot)>,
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
        self.cancels.iter().for_each(AbortHandle::abort);
        while !self.running.is_empty() {
            let next = next_finished(&mut self.running, &mut self.usage);
            drop(self.watch.through_cancel(next).await?);
        }
        for index in self.cancels.len()..self.plan.choice_count() {
            let skip = self.call(index).skip();
            self.usage += self.watch.through_cancel(skip).await?;
        }
        Ok(())
    }

    async fn run_until_cancelled(&mut self, first_slot: Slot) -> Result<(), JobError> {
        self.start(first_slot);
        // It outlives each turn of the loop, to keep the job's place in the queue.
        let mut next_slot = pin!(Fuse::terminated());
        while !self.running.is_empty() {
            if !self.has_unstarted() {
                next_slot.set(Fuse::terminated());
            } else if next_slot.is_terminated() {
                next_slot.set(further_slot(self.shared, self.watch.reply().is_row()).fuse());
            }
            let usable_slot = async {
                tokio::select! {
                    biased;
                    slot = &mut next_slot => slot.map(Some),
                    freed = next_finished(&mut self.running, &mut self.usage) => {
                        // The job keeps the slot that it was admitted with. It queues for any other.
                        Ok(Some(freed?).filter(|_| self.running.is_empty()))
                    }
                }
            };
            match self.watch.unless_cancelled(usable_slot).await? {
                None => break,
                Some(Some(slot)) if self.has_unstarted() => self.start(slot),
                Some(_) => {}
            }
        }
        Ok(())
    }

    fn has_unstarted(&self) -> bool {
        self.cancels.len() < self.plan.choice_count()
    }

    fn start(&mut self, slot: Slot) {
        let (cancel, registration) = AbortHandle::new_pair();
        let call = self.call(self.cancels.len());
        self.cancels.push(cancel);
        self.running.spawn(call.run(registration).map(|outcome| (outcome, slot)));
    }

    fn call(&self, index: usize) -> Call {
        Call {
            engine: Arc::clone(&self.shared.engine),
            plan: Arc::clone(&self.plan),
            reply: Arc::clone(self.watch.reply()),
            index,
        }
    }
}

async fn further_slot(shared: &Shared, is_row: bool) -> Result<Slot, JobError> {
    if is_row { shared.admission.spare_slot().await } else { shared.admission.slot().await }
}

/// Waits for a choice to end, adds its counts to `total`, and returns its slot.
async fn next_finished(
    running: &mut JoinSet<(Result<Usage, JobError>, Slot)>,
    total: &mut Usage,
) -> Result<Slot, JobError> {
    let Some(Ok((usage, slot))) = running.join_next().await else {
        return Err(JobError::new(ErrorKind::Internal, "a choice's task failed"));
    };
    *total += usage?;
    Ok(slot)
}
