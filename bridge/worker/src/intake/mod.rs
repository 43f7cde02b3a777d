//! What the worker listens to, and where each message goes. Nothing here waits.

mod arrival;
mod owner;
mod prefix;
mod request;
mod tokenizer;
mod uploads;

use std::sync::Arc;
use std::time::Duration;

use async_nats::{Message, SubscribeError, Subscriber};
use futures_util::StreamExt;
use futures_util::stream::SelectAll;
use inferry_schemas::{JobKind, TokenizerQuery};
use tokio::time::{Interval, MissedTickBehavior, interval};
use tokio_util::task::TaskTracker;

use arrival::Arrival;
pub(crate) use owner::{Owner, is_from_other_account, tenant};
pub(crate) use request::Request;
pub(crate) use uploads::Uploads;

use crate::QUEUE_GROUP;
use crate::bus::Bus;
use crate::job::Runner;
use crate::observe::Discovery;
use crate::operator::Operator;
use crate::placement::{FromPeer, handover};

const TICK: Duration = Duration::from_millis(250);

pub(crate) struct Intake {
    bus: Arc<Bus>,
    runner: Arc<Runner>,
    uploads: Arc<Uploads>,
    discovery: Discovery,
    operator: Operator,
    jobs: TaskTracker,
    /// The subjects that bring new work.
    services: Vec<(String, Service)>,
    /// What brings new work. A drain ends these.
    work: SelectAll<Subscriber>,
    /// The later parts of uploads, and the jobs of peers.
    direct: SelectAll<Subscriber>,
    control: Subscriber,
    echoes: Subscriber,
    orders: Subscriber,
    inquiries: SelectAll<Subscriber>,
    ticks: Interval,
}

#[derive(Clone, Copy)]
enum Service {
    Job(JobKind),
    Tokenizer(TokenizerQuery),
}

impl Intake {
    pub async fn subscribe(
        runner: Arc<Runner>,
        uploads: Arc<Uploads>,
        discovery: Discovery,
        operator: Operator,
        jobs: TaskTracker,
    ) -> Result<Self, SubscribeError> {
        let (bus, model) = (Arc::clone(&runner.replies.bus), runner.model.name());
        let Bus { nats, subjects, worker, .. } = &*bus;
        let control = nats.subscribe(subjects.control(worker, "*")).await?;
        let echoes = nats.subscribe(runner.replies.link.subject.clone()).await?;
        let mut direct = SelectAll::new();
        for subject in [subjects.upload(worker, "*"), handover::own_subject(&bus)] {
            direct.push(nats.subscribe(subject).await?);
        }
        // Every kind, so that one which the engine lacks is told so.
        let kinds = JobKind::ALL.iter();
        let queries = [TokenizerQuery::Tokenize, TokenizerQuery::Detokenize, TokenizerQuery::Info];
        let mut services = Vec::new();
        for name in runner.model.names() {
            services.extend(kinds.clone().map(|&it| (subjects.job(it, name), Service::Job(it))));
            services
                .extend(queries.map(|it| (subjects.tokenizer(it, name), Service::Tokenizer(it))));
        }
        services
            .extend(kinds.map(|&it| (subjects.direct(it, model, &bus.direct), Service::Job(it))));
        let mut work = SelectAll::new();
        for (subject, _) in &services {
            work.push(nats.queue_subscribe(subject.clone(), QUEUE_GROUP.into()).await?);
        }
        let orders = nats.subscribe(subjects.operator("*")).await?;
        // Last, so that a worker that can be found can also be reached.
        let mut inquiries = SelectAll::new();
        for subject in discovery.subjects() {
            inquiries.push(nats.subscribe(subject).await?);
        }
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            bus,
            runner,
            uploads,
            discovery,
            operator,
            orders,
            jobs,
            services,
            work,
            direct,
            control,
            echoes,
            inquiries,
            ticks,
        })
    }

    pub async fn listen_until(&mut self, end: impl Future<Output = ()>) {
        let mut end = std::pin::pin!(end);
        loop {
            let replies = &self.runner.replies;
            tokio::select! {
                // An echo vouches for the jobs that come after it, so none may be left from before.
                biased;
                () = &mut end => return,
                _ = self.ticks.tick() => {
                    replies.tick();
                    self.uploads.expire();
                }
                Some(message) = self.control.next() => replies.deliver(message, &self.runner.counts),
                Some(message) = self.inquiries.next() => self.discovery.answer(&message),
                Some(message) = self.orders.next() => self.operator.obey(&message),
                Some(message) = self.direct.next() => self.route(message),
                Some(message) = self.work.next() => self.route(message),
                Some(message) = self.echoes.next() => replies.link.note_echo(&message.payload),
            }
        }
    }

    /// Leaves the queue group, and still takes what is on its way.
    pub async fn unsubscribe(&mut self) {
        for subscription in &mut self.work {
            // The server reads this count as none and unsubscribes at once, while the client still
            // takes what is on its way. `Subscriber::drain` would drop that.
            let _ = subscription.unsubscribe_after(u64::MAX).await;
        }
    }

    /// Takes no more new work.
    pub fn close(&mut self) {
        self.work.clear();
    }

    fn route(&self, message: Message) {
        let Some(mut message) = self.uploads.join(&self.bus, message) else { return };
        let (runner, tenant) = (Arc::clone(&self.runner), tenant(&message));
        let service = self.services.iter().find(|(subject, _)| **subject == *message.subject);
        let arrival = match service.map(|(_, service)| *service) {
            Some(Service::Job(kind)) => Arrival { kind, message, tenant, offer: None },
            Some(Service::Tokenizer(query)) => {
                return drop(self.jobs.spawn(tokenizer::serve(runner, query, message, tenant)));
            }
            None => match handover::read(&self.bus, &mut message) {
                Some(FromPeer::Job(kind, offer)) => {
                    Arrival { kind, message, tenant, offer: Some(offer) }
                }
                Some(FromPeer::Control) => return runner.replies.deliver(message, &runner.counts),
                None => return,
            },
        };
        arrival.spawn(runner, &self.jobs);
    }
}
