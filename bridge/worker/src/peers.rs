//! How the workers of a model lend each other slots.
//!
//! A worker with a waiting job asks the `spare` queue group. A member with a free slot reserves it
//! and grants it: the grant's reply subject takes the job, or an empty message to free the slot. A
//! full member declines, and leaves the group until it has had a slot to give.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use async_nats::{Message, Subject};
use bytes::Bytes;
use futures_util::StreamExt;
use inferry_schemas::Subjects;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use crate::admission::Slot;
use crate::caller::in_time;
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
    /// Waiting jobs ask in turn, oldest first. It holds when health was last asked about.
    line: tokio::sync::Mutex<Instant>,
    asker: Mutex<Option<oneshot::Sender<Option<Subject>>>>,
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
            line: Instant::now().into(),
            asker: Mutex::default(),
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

/// Waits until a peer has reserved a slot, and returns the subject that takes a job for it.
pub(crate) async fn borrow_slot(shared: &Shared) -> Subject {
    let peers = &shared.peers;
    let mut asked_health = peers.line.lock().await;
    loop {
        let (asker, answer) = oneshot::channel();
        *lock(&peers.asker) = Some(asker);
        tell(shared, &peers.spare, Some("grant"));
        if !shared.engine.is_available() && asked_health.elapsed() >= ASK_HEALTH_EVERY {
            *asked_health = Instant::now();
            tell(shared, &peers.healthy, Some("healthy"));
        }
        if let Ok(Ok(Some(slot))) = timeout(ASK_EVERY, answer).await {
            return slot;
        }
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
                if !shared.admission.try_slot().is_some_and(|slot| grant(shared, &asker, slot)) {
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
        tell(shared, asker, Some(&shared.peers.reserve(slot)));
    }
    can_lend
}

pub(crate) fn on_grant(shared: &Shared, message: &Message) {
    // The server's word that nobody is in the group.
    if message.status.is_some() {
        return;
    }
    let slot = shared.peers.sender(message);
    let unwanted = match lock(&shared.peers.asker).take() {
        Some(asker) => asker.send(slot).err().flatten(),
        None => slot,
    };
    if let Some(slot) = unwanted {
        tell(shared, &slot, None);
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
