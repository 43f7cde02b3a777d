//! The scheduler, as a job sees it: it asks for a [`Place`], and is told what becomes of that.

mod driver;
pub mod handover;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_nats::SubscribeError;
use inferry_engine::Engine;
use inferry_scheduler::message::{Message, PeerId};
use inferry_scheduler::{Event, GivesWay, Holdings, JobId, Refusal, Ticket};
use inferry_schemas::{ErrorKind, JobError};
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
        let ((commands, received), holdings) = (mpsc::unbounded_channel(), driver.holdings());
        let task = AbortOnDropHandle::new(tokio::spawn(driver.run(received)));
        Ok((Self { commands, holdings, last_id: Arc::default() }, task))
    }

    pub fn open(&self) -> Place {
        let (id, (sender, verdicts)) =
            (JobId(self.last_id.fetch_add(1, Relaxed)), mpsc::unbounded_channel());
        let _ = self.commands.send(Command::Open(id, sender));
        Place { id, commands: self.commands.clone(), verdicts }
    }

    /// Waits for a slot, for work that can't move.
    pub async fn slot(&self, ticket: Ticket) -> Result<Place, JobError> {
        let mut place = self.open();
        place.enter(ticket);
        place.next().await.map(|_| place)
    }

    /// How long a live job had its slot, and its tokens, unless it ran out of time.
    pub fn measured(&self, time: Duration, tokens: Option<u64>) {
        tell(&self.commands, Event::Measured { time, tokens });
    }

    pub fn drain(&self) {
        tell(&self.commands, Event::Drain);
    }

    pub fn holdings(&self) -> Holdings {
        *self.holdings.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<Holdings> {
        self.holdings.clone()
    }
}

impl Place {
    /// For a job that a peer has sent with this message. Returns whether it is this worker's now.
    pub async fn offer(&mut self, message: Message) -> bool {
        tell(&self.commands, Event::Offered(self.id, message));
        matches!(self.verdicts.recv().await, Some(Verdict::Accept))
    }

    pub fn enter(&self, ticket: Ticket) {
        tell(&self.commands, Event::Arrived(self.id, ticket));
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
        tell(&self.commands, Event::Began(self.id, gives_way));
    }

    /// Resolves when a live job wants this slot, or the worker has stopped.
    pub async fn until_wanted(&mut self) {
        self.verdicts.recv().await;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        tell(&self.commands, Event::Ended(self.id));
    }
}

fn tell(commands: &mpsc::UnboundedSender<Command>, event: Event) {
    let _ = commands.send(Command::Tell(Box::new(event)));
}

fn refused(refusal: Refusal) -> JobError {
    let (kind, message) = match refusal {
        Refusal::QueueFull { retry_after } => {
            return overloaded("the worker's queue is full: retry", Some(retry_after));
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
