//! One job, from its place in the queue to its last token.

mod call;
mod choices;
mod spare;
mod turn;

use std::sync::Arc;

use inferry_engine::Engine;
use inferry_scheduler::{GivesWay, Ticket};
use inferry_schemas::{ErrorKind, Event, JobError, Start, Usage};
use inferry_text::{Model, Plan};
use tokio::time::Instant;

use choices::Choices;
pub(crate) use spare::has_given_way;
use turn::Turn;

use crate::intake::Request;
use crate::lanes::Lanes;
use crate::observe::Counts;
use crate::placement::{Place, Placement};
use crate::reply::{Replies, Reply, Watch};

/// What it takes to run a job.
pub(crate) struct Runner {
    pub model: Arc<Model>,
    pub engine: Arc<dyn Engine>,
    pub lanes: Lanes,
    pub placement: Placement,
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
        let (slot, began) = ((turn == Turn::Here).then_some(place), Instant::now());
        let (class, may_restart) = (request.class, request.may_restart);
        // For its further choices, which are bound to this worker.
        let ticket =
            Ticket { deadline: None, movable: None, prefix: None, ..request.ticket(began) };
        let plan = Arc::new(Box::pin(self.start(request, watch)).await?);
        let gives_way = class.is_spare.then(|| match plan.can_continue_exactly() {
            true => GivesWay::Pausing,
            false if may_restart => GivesWay::Restarting,
            false => GivesWay::Never,
        });
        let choices = plan.choice_count().max(1) as u64;
        let outcome = Choices::new(self, plan, ticket, gives_way, watch).run(slot).await;

        if class.is_fresh && !class.is_spare && !watch.reply().presence.is_cancelled() {
            let tokens = outcome.as_ref().map(|usage| usage.completion_tokens / choices);
            if tokens.err().is_none_or(|error| error.is(ErrorKind::Timeout)) {
                self.placement.measured(began.elapsed(), tokens.ok());
            }
        }
        outcome.map(Ending::Done)
    }

    /// Plans the job, and sends its `start`.
    async fn start(&self, request: Box<Request>, watch: &mut Watch) -> Result<Plan, JobError> {
        let (reply, model, id) =
            (Arc::clone(watch.reply()), Arc::clone(&self.model), request.id.clone());
        reply.meter.note_placed();
        let lane = match &request.message {
            Some(message) => self.lanes.for_body(message.payload.len()),
            None => &self.lanes.rows,
        };
        let plan = watch.through_cancel(lane.run(move || request.plan(&model))).await?;
        reply.send(self.start_event(id, &plan, &reply)).await?;
        watch.note_start();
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
