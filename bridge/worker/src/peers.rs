//! How the workers of a model lend each other slots.
//!
//! A worker tells the `spare` queue group how many jobs wait there. A member reserves free slots
//! for them, and grants each with its fingerprint. A grant's reply subject takes a job, or an empty
//! message to free the slot. A full member declines, and leaves the group until it has had a slot
//! to give.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use async_nats::{Message, Subject};
use bytes::Bytes;
use futures_util::StreamExt;
use inferry_schemas::Subjects;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::admission::Slot;
use crate::caller::in_time;
use crate::line::Line;
use crate::{QUEUE_GROUP, Shared, lock};

/// An ask finds nobody while all are full, and is lost on a member that is paused.
const ASK_EVERY: Duration = Duration::from_millis(25);
const ASK_HEALTH_EVERY: Duration = Duration::from_millis(150);
const RESERVATION: Duration = Duration::from_secs(1);

pub(crate) struct Peers {
    spare: Subject,
    /// Every worker of the model that has a healthy engine answers here.
    pub healthy: Subject,
    /// Followed by a worker's id, and then a topic, such as `grant` or `slot.<secret>`.
    workers: String,
    /// This worker's.
    pub inbox: String,
    pub line: Line,
    /// An ask was granted or declined, so the next can go.
    answered: Notify,
    heard_healthy: Mutex<Option<Instant>>,
    reserved: Mutex<HashMap<String, (Instant, Slot)>>,
}

impl Peers {
    pub fn new(subjects: &Subjects, model: &str, worker: &str) -> Self {
        Self {
            spare: subjects.peer("spare", model).into(),
            healthy: subjects.peer("healthy", model).into(),
            workers: subjects.peer("worker", ""),
            inbox: subjects.peer("worker", worker) + ".",
            line: Line::default(),
            answered: Notify::new(),
            heard_healthy: Mutex::default(),
            reserved: Mutex::default(),
        }
    }

    /// When a peer last said that it has a healthy engine. They are asked only while we have none.
    pub fn heard_healthy(&self) -> Option<Instant> {
        *lock(&self.heard_healthy)
    }

    /// Keeps a slot for a peer. Returns the topic, under this worker's inbox, that takes the job.
    pub fn reserve(&self, slot: Slot) -> String {
        let secret = crate::new_secret();
        let topic = format!("slot.{secret}");
        lock(&self.reserved).insert(secret, (Instant::now(), slot));
        topic
    }

    pub fn take_reserved(&self, secret: &str) -> Option<Slot> {
        lock(&self.reserved).remove(secret).map(|(_, slot)| slot)
    }

    pub fn has_reserved(&self) -> bool {
        !lock(&self.reserved).is_empty()
    }

    pub fn expire(&self) {
        lock(&self.reserved).retain(|_, (since, _)| since.elapsed() < RESERVATION);
    }

    /// The message's reply subject, if it is a worker's.
    pub fn sender(&self, message: &Message) -> Option<Subject> {
        message.reply.clone().filter(|subject| subject.starts_with(&self.workers))
    }
}

/// Asks for slots while any job waits. Never ends.
pub(crate) async fn borrow_slots(shared: &Shared) {
    let (peers, mut next_health_question) = (&shared.peers, Instant::now());
    loop {
        let wanted = peers.line.length().await;
        let answered = peers.answered.notified();
        say(shared, &peers.spare, Some("grant"), wanted.to_string().into());
        if !shared.engine.is_available() && Instant::now() >= next_health_question {
            next_health_question = Instant::now() + ASK_HEALTH_EVERY;
            tell(shared, &peers.healthy, Some("healthy"));
        }
        let _ = timeout(ASK_EVERY, answered).await;
    }
}

/// Answers the asks of peers. Never ends.
pub(crate) async fn lend_slots(shared: &Shared) {
    let peers = &shared.peers;
    loop {
        if shared.engine.is_available()
            && let Ok(mut asks) =
                shared.nats.queue_subscribe(peers.spare.clone(), QUEUE_GROUP.into()).await
        {
            let declined = loop {
                let Some(ask) = asks.next().await else { return std::future::pending().await };
                let Some(asker) = peers.sender(&ask) else { continue };
                let wanted = str::from_utf8(&ask.payload).ok().and_then(|it| it.parse().ok());
                let slots = std::iter::from_fn(|| shared.admission.try_slot());
                let grants = slots.take(wanted.unwrap_or(1)).map(|it| grant(shared, &asker, it));
                if grants.take_while(|&is_lent| is_lent).count() == 0 {
                    break asker;
                }
            };
            drop(asks);
            tell(shared, &declined, None);
            // The ask waits in line with this worker's own jobs, and so ahead of batch rows.
            if let Ok(slot) = shared.admission.slot().await
                && grant(shared, &declined, slot)
            {
                continue;
            }
        }
        sleep(ASK_EVERY).await;
    }
}

fn grant(shared: &Shared, asker: &Subject, slot: Slot) -> bool {
    let can_lend = shared.engine.is_available() && !asker.starts_with(&shared.peers.inbox);
    if can_lend {
        let fingerprint = shared.model.fingerprint().to_owned();
        say(shared, asker, Some(&shared.peers.reserve(slot)), fingerprint.into());
    }
    can_lend
}

pub(crate) fn on_grant(shared: &Shared, message: &Message) {
    // The server's word that nobody is in the group.
    if message.status.is_some() {
        return;
    }
    let is_alike = message.payload == shared.model.fingerprint();
    match shared.peers.sender(message).map(|slot| shared.peers.line.give(slot, is_alike)) {
        Some(Err(unwanted)) => tell(shared, &unwanted, None),
        _ => shared.peers.answered.notify_waiters(),
    }
}

pub(crate) fn on_health_question(shared: &Shared, message: &Message) {
    if let Some(asker) = shared.peers.sender(message).filter(|_| shared.engine.is_available()) {
        tell(shared, &asker, None);
    }
}

pub(crate) fn on_health_answer(shared: &Shared, message: &Message) {
    if message.status.is_none() {
        *lock(&shared.peers.heard_healthy) = Some(Instant::now());
    }
}

pub(crate) fn tell(shared: &Shared, subject: &Subject, answer_to: Option<&str>) {
    say(shared, subject, answer_to, Bytes::new());
}

/// Sends a message, whose answer is to come under this worker's inbox.
pub(crate) fn say(shared: &Shared, subject: &Subject, answer_to: Option<&str>, body: Bytes) {
    let (nats, subject) = (shared.nats.clone(), subject.clone());
    let reply = answer_to.map(|topic| format!("{}{topic}", shared.peers.inbox));
    shared.errand(async move {
        match reply {
            Some(reply) => in_time(nats.publish_with_reply(subject, reply, body)).await,
            None => in_time(nats.publish(subject, body)).await,
        }
    });
}
