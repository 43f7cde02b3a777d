//! What the worker listens to, and where each message goes. Nothing here waits.

use std::sync::Arc;

use async_nats::{Message, SubscribeError, Subscriber};
use futures_util::StreamExt;
use futures_util::stream::SelectAll;
use inferry_schemas::JobKind;

use crate::job::Arrival;
use crate::{
    QUEUE_GROUP, Shared, affinity, control, discovery, job, moving, peers, tokenizer, uploads,
};

pub(crate) struct Inboxes {
    /// What brings new work. A drain ends these.
    pub work: SelectAll<Subscriber>,
    pub control: Subscriber,
    pub inquiries: SelectAll<Subscriber>,
    /// The later parts of uploads, and what peers send to this worker.
    pub direct: SelectAll<Subscriber>,
}

impl Inboxes {
    pub async fn subscribe(shared: &Shared) -> Result<Self, SubscribeError> {
        let Shared { nats, id, peers, .. } = shared;
        let subjects = &shared.config.subjects;
        let control = nats.subscribe(subjects.control(id, "*")).await?;
        let mut direct = SelectAll::new();
        direct.push(nats.subscribe(subjects.upload(id, "*")).await?);
        direct.push(nats.subscribe(format!("{}>", peers.inbox)).await?);
        let mut work = SelectAll::new();
        for subject in [&peers.healthy, &shared.affinity.questions, &shared.affinity.hello] {
            work.push(nats.subscribe(subject.clone()).await?);
        }
        for (_, subject) in shared.discovery.job_subjects() {
            work.push(nats.queue_subscribe(subject.to_owned(), QUEUE_GROUP.into()).await?);
        }
        for (_, subject) in tokenizer::subjects(shared) {
            work.push(nats.queue_subscribe(subject, QUEUE_GROUP.into()).await?);
        }
        // Last, so that a worker that can be found can also be reached.
        let mut inquiries = SelectAll::new();
        for subject in shared.discovery.subjects() {
            inquiries.push(nats.subscribe(subject).await?);
        }
        Ok(Self { work, control, inquiries, direct })
    }

    /// Handles messages for ever.
    pub async fn listen(&mut self, shared: &Arc<Shared>) {
        loop {
            tokio::select! {
                Some(message) = self.work.next() => dispatch(shared, message),
                Some(message) = self.direct.next() => dispatch(shared, message),
                Some(message) = self.control.next() => control::deliver(shared, message),
                Some(message) = self.inquiries.next() => discovery::answer(shared, &message),
                else => std::future::pending().await,
            }
        }
    }
}

fn dispatch(shared: &Arc<Shared>, message: Message) {
    let Some(message) = uploads::join(shared, message) else { return };
    if let Some(kind) = job_kind(shared, &message.subject) {
        return job::accept(shared, Arrival::new(kind, message), None);
    }
    let Some(message) = affinity::receive(shared, message) else { return };
    match message.subject.strip_prefix(&shared.peers.inbox) {
        Some("grant") => peers::on_grant(shared, &message),
        Some("healthy") => peers::on_health_answer(shared, &message),
        Some(_) => moving::receive(shared, message),
        None if message.subject == shared.peers.healthy => {
            peers::on_health_question(shared, &message);
        }
        None => tokenizer::accept(shared, message),
    }
}

fn job_kind(shared: &Shared, subject: &str) -> Option<JobKind> {
    shared.discovery.job_subjects().find(|(_, own)| *own == subject).map(|(kind, _)| kind)
}
