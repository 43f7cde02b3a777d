//! Starts a job's choices as slots come free. Each is a task of its own, so a token wakes nothing
//! but the code that handles it.

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{AbortHandle, Fuse, FusedFuture};
use inferry_scheduler::{Class, GivesWay, Ticket};
use inferry_schemas::{ErrorKind, JobError, Usage};
use inferry_text::Plan;
use tokio::task::JoinSet;

use super::call::Call;
use super::{Runner, spare};
use crate::lanes::Aside;
use crate::placement::Place;
use crate::reply::Watch;

/// A choice's counts, and a live one's slot.
type Finished = (Result<Usage, JobError>, Option<Place>);

enum Change {
    Slot(Place),
    Ended(Option<Place>),
}

pub(super) struct Choices<'a> {
    runner: &'a Runner,
    plan: Arc<Plan>,
    aside: Aside,
    /// For a further slot.
    ticket: Ticket,
    /// `None` for a live job.
    gives_way: Option<GivesWay>,
    watch: &'a mut Watch,
    running: JoinSet<Finished>,
    /// One for each choice that has started.
    cancels: Vec<AbortHandle>,
    usage: Usage,
}

impl<'a> Choices<'a> {
    pub fn new(
        runner: &'a Runner,
        plan: Arc<Plan>,
        aside: Aside,
        ticket: Ticket,
        gives_way: Option<GivesWay>,
        watch: &'a mut Watch,
    ) -> Self {
        let (running, cancels, usage) = Default::default();
        Self { runner, plan, aside, ticket, gives_way, watch, running, cancels, usage }
    }

    /// Runs every choice to its end. With no `slot`, the job was cancelled in the queue.
    pub async fn run(mut self, slot: Option<Place>) -> Result<Usage, JobError> {
        let outcome = self.run_all(slot).await;
        // No delta may follow the job's last frame.
        self.running.shutdown().await;
        outcome.map(|()| self.usage)
    }

    async fn run_all(&mut self, slot: Option<Place>) -> Result<(), JobError> {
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

    async fn run_until_cancelled(&mut self, first_slot: Place) -> Result<(), JobError> {
        self.start(first_slot);
        // It outlives each turn of the loop, to keep the job's place in the queue.
        let mut next_slot = pin!(Fuse::terminated());
        while !self.running.is_empty() || self.has_unstarted() {
            if !self.has_unstarted() {
                next_slot.set(Fuse::terminated());
            } else if next_slot.is_terminated() {
                let mut ticket = self.ticket.clone();
                // Spare-capacity work keeps no slot, so it keeps its age.
                if self.gives_way.is_none() {
                    ticket.arrived = std::time::Instant::now();
                }
                next_slot.set(Box::pin(self.runner.placement.slot(ticket)).fuse());
            }
            let change = async {
                let is_running = !self.running.is_empty();
                tokio::select! {
                    biased;
                    slot = &mut next_slot => slot.map(Change::Slot),
                    freed = next_finished(&mut self.running, &mut self.usage), if is_running => {
                        freed.map(Change::Ended)
                    }
                }
            };
            match self.watch.unless_cancelled(change).await? {
                None => break,
                Some(Change::Slot(slot)) => self.start(slot),
                // A live job that has begun goes on before its tenant's others, but no other's.
                // So it queues before it lets its last slot go.
                Some(Change::Ended(Some(_last)))
                    if self.running.is_empty() && self.has_unstarted() =>
                {
                    let class = Class { is_fresh: false, ..self.ticket.class };
                    let slot = self.runner.placement.slot(Ticket { class, ..self.ticket.clone() });
                    next_slot.set(Box::pin(slot).fuse());
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    fn has_unstarted(&self) -> bool {
        self.cancels.len() < self.plan.choice_count()
    }

    fn start(&mut self, slot: Place) {
        let ((cancel, registration), call) =
            (AbortHandle::new_pair(), self.call(self.cancels.len()));
        self.cancels.push(cancel);
        let engine = Arc::clone(&self.runner.engine);
        match self.gives_way {
            None => self.running.spawn(async move {
                let _open = Arc::clone(&call.reply.calls);
                (call.run_on(engine, registration).await, Some(slot))
            }),
            Some(gives_way) => {
                let (placement, ticket) = (self.runner.placement.clone(), self.ticket.clone());
                let slot = spare::Slot { place: slot, gives_way, placement, ticket };
                self.running.spawn(slot.run(call, engine, registration).map(|it| (it, None)))
            }
        };
    }

    fn call(&self, index: usize) -> Call {
        Call {
            plan: Arc::clone(&self.plan),
            reply: Arc::clone(self.watch.reply()),
            aside: self.aside.clone(),
            index,
        }
    }
}

/// Waits for a choice to end, adds its counts to `total`, and returns its slot.
async fn next_finished(
    running: &mut JoinSet<Finished>,
    total: &mut Usage,
) -> Result<Option<Place>, JobError> {
    let Some(Ok((usage, slot))) = running.join_next().await else {
        return Err(JobError::new(ErrorKind::Internal, "a choice's task failed"));
    };
    *total += usage?;
    Ok(slot)
}
