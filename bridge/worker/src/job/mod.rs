//! One job, from its place in the queue to its last token.

mod bad_words;
mod call;
mod choices;
mod guided;
mod spare;
mod turn;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use inferry_engine::Engine;
use inferry_scheduler::{GivesWay, Ticket};
use inferry_schemas::{ErrorKind, Event, JobError, Start, Usage};
use inferry_tenants::CurrentPolicy;
use inferry_text::{Model, Plan};
use tokio::time::{Instant, sleep};

use choices::Choices;
pub(crate) use spare::has_given_way;
use turn::Turn;

use crate::intake::Request;
use crate::lanes::{Lanes, SMALL_JOB_BYTES};
use crate::observe::Counts;
use crate::placement::{Place, Placement};
use crate::reply::{Replies, Reply, Watch};

/// How long a large prompt may keep a slot from the engine while it is tokenized.
const MAX_IDLE_SLOT: Duration = Duration::from_millis(250);

/// What it takes to run a job.
pub(crate) struct Runner {
    pub model: Arc<Model>,
    pub engine: Arc<dyn Engine>,
    pub lanes: Lanes,
    pub placement: Placement,
    pub policy: CurrentPolicy,
    pub replies: Replies,
    pub counts: Arc<Counts>,
}

pub(crate) enum Ending {
    Done(Usage),
    /// Another worker answers it.
    Moved,
}

impl Runner {
    pub async fn run(
        &self,
        request: Box<Request>,
        mut place: Place,
        watch: &mut Watch,
    ) -> Result<Ending, JobError> {
        // Boxed, so that a running job does not keep the room that this needed.
        let turn = Box::pin(self.wait(&request, &mut place, watch)).await?;
        self.take_turn(request, turn, place, watch).await
    }

    /// Tokenizes the job and runs its choices, unless it has moved.
    pub async fn take_turn(
        &self,
        request: Box<Request>,
        turn: Turn,
        place: Place,
        watch: &mut Watch,
    ) -> Result<Ending, JobError> {
        if turn == Turn::Moved {
            return Ok(Ending::Moved);
        }
        let (reply, id) = (Arc::clone(watch.reply()), request.id.clone());
        let (class, may_restart) = (request.class, request.may_restart);
        let aside = self.lanes.aside(&request.owner.tenant);
        let prefix = request.prefix.clone();
        // From here on the job is bound to this worker.
        let ticket = request.bound_ticket(watch.arrived());
        let mut slot = (turn == Turn::Here).then_some(place);
        let plan = Arc::new(Box::pin(self.plan(request, &ticket, &mut slot, watch)).await?);
        reply.excuse(watch.arrived().elapsed());
        reply.send(self.start_event(id, &plan, &reply)).await?;
        watch.note_start();

        let gives_way = class.is_spare.then(|| match plan.can_continue_exactly() {
            true => GivesWay::Pausing,
            false if may_restart => GivesWay::Restarting,
            false => GivesWay::Never,
        });
        let (began, choices) = (Instant::now(), plan.choice_count().max(1) as u64);
        let prompt = prefix.zip(plan.first_prompt()).map(Box::new);
        let outcome = Choices::new(self, plan, aside, ticket, gives_way, watch).run(slot).await;

        prompt.into_iter().for_each(|it| self.placement.watch_cached(it.0, &it.1));
        if class.is_fresh && !class.is_spare && !reply.presence.is_cancelled() {
            let tokens = outcome.as_ref().map(|usage| usage.completion_tokens / choices);
            if tokens.err().is_none_or(|error| error.is(ErrorKind::Timeout)) {
                self.placement.measured(began.elapsed(), tokens.ok());
            }
        }
        outcome.map(Ending::Done)
    }

    /// Renders and tokenizes. A job that is slow at it, or must give way, lets its slot go meanwhile
    /// and then waits for the next. It has none at the end if it is cancelled.
    async fn plan(
        &self,
        request: Box<Request>,
        ticket: &Ticket,
        slot: &mut Option<Place>,
        watch: &mut Watch,
    ) -> Result<Plan, JobError> {
        watch.reply().meter.note_placed();
        if request.is_quickly_planned() {
            let outcome = catch_unwind(AssertUnwindSafe(|| request.plan(&self.model)));
            return outcome.map_err(|_| JobError::new(ErrorKind::Internal, "planning failed"))?;
        }
        let bytes = request.message.as_ref().map(|message| message.payload.len());
        let lane = bytes.map_or(&self.lanes.rows, |bytes| self.lanes.for_body(bytes));
        let (model, is_large) =
            (Arc::clone(&self.model), bytes.is_some_and(|it| it > SMALL_JOB_BYTES));
        let tenant = request.owner.tenant.clone();
        let mut planning = pin!(lane.run(&tenant, move || request.plan(&model)));
        let Some(place) = slot else { return watch.through_cancel(planning).await };
        let with_slot = async {
            tokio::select! {
                biased;
                () = place.until_wanted() => Ok(None),
                plan = &mut planning => plan.map(Some),
                () = sleep(MAX_IDLE_SLOT), if is_large => Ok(None),
            }
        };
        if let Some(plan) = watch.through_cancel(with_slot).await? {
            return Ok(plan);
        }
        *slot = None;
        // No queue counts it now.
        let _room = bytes.map(|bytes| self.lanes.admit(&tenant, bytes)).transpose()?;
        let plan = watch.through_cancel(planning).await?;
        *slot = watch.unless_cancelled(self.placement.slot(ticket.clone())).await?;
        Ok(plan)
    }

    fn start_event(&self, id: String, plan: &Plan, reply: &Reply) -> Event {
        let (bus, mut start) = (&self.replies.bus, Start::default());
        start.id = id;
        start.model = self.model.name().to_owned();
        start.fingerprint = self.model.fingerprint().to_owned();
        start.worker.clone_from(&bus.worker);
        start
            .control
            .extend(reply.secret().map(|secret| bus.subjects.control(&bus.worker, secret)));
        start.warnings = plan.warnings().to_vec();
        Event::Start(start)
    }
}
