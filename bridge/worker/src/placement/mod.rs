//! The scheduler, as a job sees it: it asks for a [`Place`], and is told what becomes of that.

mod driver;
mod evictions;
pub mod handover;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_nats::SubscribeError;
use inferry_affinity::{PrefixHashes, TokenHashes};
use inferry_engine::Engine;
use inferry_scheduler::message::{Message, PeerId};
use inferry_scheduler::{Event, Flow, GivesWay, Holdings, JobId, Refusal, TenantId, Ticket};
use inferry_schemas::{ErrorKind, JobError, Tenant};
use inferry_text::Model;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

use driver::{Command, Driver};
pub(crate) use handover::FromPeer;

use crate::Config;
use crate::bus::Bus;
use crate::reply::overloaded;

#[derive(Clone)]
pub(crate) struct Placement {
    /// Each job sends only a few.
    commands: mpsc::UnboundedSender<Command>,
    holdings: watch::Receiver<Holdings>,
    calls: watch::Receiver<BTreeMap<Flow, u32>>,
    last_id: Arc<AtomicU64>,
}

/// A place in the queue, and then a slot. Dropping it gives up either.
pub(crate) struct Place {
    id: JobId,
    commands: mpsc::UnboundedSender<Command>,
    verdicts: mpsc::UnboundedReceiver<Verdict>,
}

/// The scheduler's actions, for the job that they are about.
pub(crate) enum Verdict {
    Start,
    Pause,
    Refuse(Refusal),
    Accept,
    Move(PeerId, Box<Message>),
    Moved,
    Stay,
}

impl Placement {
    /// The scheduler runs until the handle is dropped.
    pub async fn start(
        bus: &Arc<Bus>,
        engine: &Arc<dyn Engine>,
        model: &Model,
        config: &Config,
    ) -> Result<(Self, AbortOnDropHandle<()>), SubscribeError> {
        let driver = Driver::subscribe(Arc::clone(bus), Arc::clone(engine), model, config).await?;
        let ((commands, received), (holdings, calls)) =
            (mpsc::unbounded_channel(), driver.gauges());
        let task = AbortOnDropHandle::new(tokio::spawn(driver.run(received)));
        Ok((Self { commands, holdings, calls, last_id: Arc::default() }, task))
    }

    pub fn open(&self) -> Place {
        let (id, (sender, verdicts)) =
            (JobId(self.last_id.fetch_add(1, Relaxed)), mpsc::unbounded_channel());
        let _ = self.commands.send(Command::Open(id, sender));
        Place { id, commands: self.commands.clone(), verdicts }
    }

    /// Queues work that can't move, at once, and waits for its slot.
    pub fn slot(&self, ticket: Ticket) -> impl Future<Output = Result<Place, JobError>> + use<> {
        let place = self.open();
        place.enter(ticket);
        place.into_slot()
    }

    /// Waits for a slot for a row that is still to be fetched, and then enters it.
    pub async fn slot_for_row(&self, tenant: &Tenant) -> Result<Place, JobError> {
        let place = self.open();
        send_event(&self.commands, Event::RowWaits(place.id, tenant_id(tenant.as_str())));
        place.into_slot().await
    }

    /// An engine has read this prompt.
    pub fn watch_cached(&self, prefix: PrefixHashes, ids: &[u32]) {
        let _ = self.commands.send(Command::Watch(Box::new((prefix, TokenHashes::of(ids)))));
    }

    pub fn spent(&self, tenant: &Tenant, tokens: u64) {
        send_event(&self.commands, Event::Spent(tenant_id(tenant.as_str()), tokens));
    }

    /// How long a live job had its slot, and its tokens, unless it ran out of time.
    pub fn measured(&self, time: Duration, tokens: Option<u64>) {
        send_event(&self.commands, Event::Measured { time, tokens });
    }

    pub fn drain(&self) {
        send_event(&self.commands, Event::Drain);
    }

    pub fn holdings(&self) -> Holdings {
        *self.holdings.borrow()
    }

    pub fn calls_by_tenant(&self) -> BTreeMap<TenantId, i64> {
        let mut by_tenant = BTreeMap::new();
        for (flow, &calls) in &*self.calls.borrow() {
            *by_tenant.entry(flow.tenant).or_default() += i64::from(calls);
        }
        by_tenant
    }
}

impl Place {
    /// For a job that a peer has sent with this message. Returns whether it is this worker's now.
    pub async fn offer(&mut self, message: Message) -> bool {
        send_event(&self.commands, Event::Offered(self.id, message));
        matches!(self.verdicts.recv().await, Some(Verdict::Accept))
    }

    pub fn enter(&self, ticket: Ticket) {
        send_event(&self.commands, Event::Arrived(self.id, ticket));
    }

    /// A refusal is an error.
    pub async fn next(&mut self) -> Result<Verdict, JobError> {
        match self.verdicts.recv().await {
            Some(Verdict::Refuse(refusal)) => Err(refused(refusal)),
            Some(verdict) => Ok(verdict),
            None => Err(JobError::new(ErrorKind::WorkerUnavailable, "the worker has stopped")),
        }
    }

    /// For a spare-capacity call that can't just pause.
    pub fn set_gives_way(&self, gives_way: GivesWay) {
        send_event(&self.commands, Event::Began(self.id, gives_way));
    }

    /// Resolves when a live job wants this slot, or the worker has stopped.
    pub async fn until_wanted(&mut self) {
        self.verdicts.recv().await;
    }

    async fn into_slot(mut self) -> Result<Self, JobError> {
        self.next().await.map(|_| self)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        send_event(&self.commands, Event::Ended(self.id));
    }
}

pub(crate) fn tenant_id(name: &str) -> TenantId {
    TenantId(inferry_affinity::hash(&[name.as_bytes()]))
}

fn send_event(commands: &mpsc::UnboundedSender<Command>, event: Event) {
    let _ = commands.send(Command::Event(Box::new(event)));
}

fn refused(refusal: Refusal) -> JobError {
    let (kind, message) = match refusal {
        Refusal::QueueFull { retry_after } => {
            return overloaded("the worker's queue is full: retry", Some(retry_after));
        }
        Refusal::OverQuota { retry_after } => {
            let message = "the tenant has used up its tokens_per_minute for this model";
            return JobError::new(ErrorKind::QuotaExceeded, message).with_retry_after(retry_after);
        }
        Refusal::TooLate => {
            let message = "the fleet is busy, and the job has waited too long to finish in time";
            return JobError::new(ErrorKind::Timeout, message).with_param("timeout_ms");
        }
        Refusal::NoEngine => (
            ErrorKind::EngineLost,
            "the worker has no healthy engine, and knows of no worker that has and could run the job",
        ),
        Refusal::PeerSilent | Refusal::NotGranted => (
            ErrorKind::WorkerUnavailable,
            "the job went to another worker, which does not answer: send it again",
        ),
    };
    JobError::new(kind, message)
}
