//! The one task that feeds the scheduler and carries out its actions.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_nats::{StatusCode, Subject, SubscribeError, Subscriber};
use futures_util::StreamExt;
use inferry_affinity::{PrefixHashes, TokenHashes};
use inferry_engine::Engine;
use inferry_scheduler::message::{Message, PeerId};
use inferry_scheduler::{Action, Event, Flow, Holdings, JobId, Rules, Scheduler};
use inferry_tenants::{CurrentPolicy, Policy};
use inferry_text::Model;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

use super::evictions::Evictions;
use super::{Verdict, handover, tenant_id};
use crate::Config;
use crate::bus::{Bus, in_time, last_token};

/// An engine does not say when it comes or goes.
const CHECK_ENGINE_EVERY: Duration = Duration::from_millis(100);

pub(super) enum Command {
    /// The verdicts on this job go here.
    Open(JobId, mpsc::UnboundedSender<Verdict>),
    Event(Box<Event>),
    Watch(Box<(PrefixHashes, TokenHashes)>),
}

pub(super) struct Driver {
    scheduler: Scheduler,
    id: PeerId,
    bus: Arc<Bus>,
    engine: Arc<dyn Engine>,
    has_engine: bool,
    pressure: usize,
    evictions: Evictions,
    next_look: Instant,
    jobs: HashMap<JobId, mpsc::UnboundedSender<Verdict>>,
    policy: CurrentPolicy,
    holdings: watch::Sender<Holdings>,
    calls: watch::Sender<BTreeMap<Flow, u32>>,
    all_subject: Subject,
    to_all: Subscriber,
    to_this_worker: Subscriber,
}

impl Driver {
    pub async fn subscribe(
        bus: Arc<Bus>,
        engine: Arc<dyn Engine>,
        model: &Model,
        config: &Config,
    ) -> Result<Self, SubscribeError> {
        let id = handover::own_id(&bus);
        let settings = inferry_scheduler::Config {
            id,
            fingerprint: inferry_affinity::hash(&[model.fingerprint().as_bytes()]),
            site: inferry_affinity::hash(&[config.site.as_bytes()]),
            slots: config.max_concurrency as usize,
            batch_slots: config.batch_slots(),
            max_queue: config.max_queue as usize,
            affinity_wait: config.affinity_wait,
        };
        let all_subject = Subject::from(bus.subjects.peer("all", model.name()));
        Ok(Self {
            to_this_worker: bus.nats.subscribe(format!("{}.*", inbox(&bus, id))).await?,
            to_all: bus.nats.subscribe(all_subject.clone()).await?,
            scheduler: Scheduler::new(settings, Instant::now().into_std()),
            has_engine: true,
            pressure: 0,
            evictions: Evictions::default(),
            next_look: Instant::now(),
            jobs: HashMap::new(),
            policy: config.policy.clone(),
            holdings: watch::Sender::default(),
            calls: watch::Sender::default(),
            all_subject,
            id,
            bus,
            engine,
        })
    }

    pub fn gauges(&self) -> (watch::Receiver<Holdings>, watch::Receiver<BTreeMap<Flow, u32>>) {
        (self.holdings.subscribe(), self.calls.subscribe())
    }

    pub async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        self.adopt(&self.policy.get());
        let mut alarm = pin!(sleep(Duration::ZERO));
        loop {
            tokio::select! {
                // A worker that has had no CPU for a while reads its answers before it misses them.
                biased;
                policy = self.policy.next() => self.adopt(&policy),
                Some(command) = commands.recv() => {
                    // All at once, or a flood of jobs would keep the peers from being heard.
                    let rest = std::iter::from_fn(|| commands.try_recv().ok());
                    std::iter::once(command).chain(rest).for_each(|command| self.obey(command));
                }
                Some(message) = self.to_this_worker.next() => self.read(&message),
                Some(message) = self.to_all.next() => self.read(&message),
                () = &mut alarm => {
                    alarm.as_mut().reset(Instant::now() + CHECK_ENGINE_EVERY);
                    self.look_at_engine();
                    self.handle(Event::Timeout);
                }
            }
            let due = Instant::from_std(self.scheduler.poll_timeout());
            if due < alarm.deadline() {
                alarm.as_mut().reset(due);
            }
        }
    }

    fn look_at_engine(&mut self) {
        if Instant::now() < self.next_look {
            return;
        }
        self.next_look = Instant::now() + CHECK_ENGINE_EVERY / 2;
        let pressure = self.engine.pressure();
        if std::mem::replace(&mut self.pressure, pressure) != pressure {
            self.handle(Event::EnginePressure(pressure));
        }
        self.evictions.look(&*self.engine).into_iter().for_each(|event| self.handle(event));
    }

    fn adopt(&mut self, policy: &Policy) {
        let rules = |it: &inferry_tenants::Rules| Rules {
            weight: it.weight,
            max_concurrency: it.max_concurrency,
            tokens_per_minute: it.tokens_per_minute,
        };
        let listed = policy.listed.iter().map(|(name, it)| (tenant_id(name.as_str()), rules(it)));
        let (listed, unlisted) = (listed.collect(), rules(&policy.unlisted));
        self.handle(Event::Policy(inferry_scheduler::Policy { listed, unlisted }));
        if let Some(gap) = crate::cache_salt_gap(policy, &*self.engine) {
            tracing::warn!("{gap}");
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Open(job, verdicts) => drop(self.jobs.insert(job, verdicts)),
            Command::Watch(prompt) => self.evictions.watch(prompt.0, prompt.1),
            Command::Event(event) => {
                if let Event::Ended(job) = *event {
                    self.jobs.remove(&job);
                }
                self.handle(*event);
            }
        }
    }

    fn read(&mut self, message: &async_nats::Message) {
        let event = match message.status {
            Some(StatusCode::NO_RESPONDERS) => {
                PeerId::parse(last_token(message)).map(Event::Unreachable)
            }
            _ => Message::decode(&message.payload).map(Event::Received),
        };
        event.into_iter().for_each(|event| self.handle(event));
    }

    fn handle(&mut self, event: Event) {
        if self.engine.is_available() != self.has_engine {
            self.has_engine = !self.has_engine;
            self.scheduler.handle(Instant::now().into_std(), Event::EngineHealth(self.has_engine));
        }
        self.scheduler.handle(Instant::now().into_std(), event);
        while let Some(action) = self.scheduler.poll_action() {
            self.act(action);
        }
        let now = self.scheduler.holdings();
        if now.peers > self.holdings.borrow().peers {
            tracing::debug!(peers = now.peers, "met a worker");
        }
        self.holdings.send_if_modified(|held| std::mem::replace(held, now) != now);
        if *self.calls.borrow() != *self.scheduler.calls() {
            self.calls.send_replace(self.scheduler.calls().clone());
        }
    }

    fn act(&self, action: Action) {
        let (job, verdict) = match action {
            Action::Send(peer, message) => {
                // If the peer has gone, the server says so here.
                let reply = format!("{}.{peer}", inbox(&self.bus, self.id));
                let subject = format!("{}.{}", inbox(&self.bus, peer), self.id);
                return self.publish(subject.into(), Some(reply), &message);
            }
            Action::Broadcast(message) => {
                return self.publish(self.all_subject.clone(), None, &message);
            }
            Action::Start(job) => (job, Verdict::Start),
            Action::Pause(job) => (job, Verdict::Pause),
            Action::Refuse(job, refusal) => (job, Verdict::Refuse(refusal)),
            Action::Accept(job) => (job, Verdict::Accept),
            Action::Move(job, peer, message) => (job, Verdict::Move(peer, Box::new(message))),
            Action::Moved(job) => (job, Verdict::Moved),
            Action::Stay(job) => (job, Verdict::Stay),
        };
        if let Some(verdicts) = self.jobs.get(&job) {
            let _ = verdicts.send(verdict);
        }
    }

    /// With no server it would be sent later, when it is no longer true.
    fn publish(&self, subject: Subject, reply: Option<String>, message: &Message) {
        if self.bus.is_connected() {
            let (nats, body) = (self.bus.nats.clone(), message.encode().into());
            self.bus.in_background(async move {
                match reply {
                    Some(reply) => in_time(nats.publish_with_reply(subject, reply, body)).await,
                    None => in_time(nats.publish(subject, body)).await,
                }
            });
        }
    }
}

/// The sender's id follows it.
fn inbox(bus: &Bus, peer: PeerId) -> String {
    bus.subjects.peer("to", &peer.to_string())
}
