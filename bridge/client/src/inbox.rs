//! One subscription for all of a client's jobs, so that a worker can send their frames together.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use async_nats::{Message, Subscriber};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use inferry_schemas::{Bundle, Control};
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::attempt::encode;
use crate::publish::in_time;
use crate::{Client, Error};

/// As many as async-nats holds for a subscription. More are dropped, and asked for again.
const MAX_WAITING: usize = 65_536;
/// Across accounts, the server keeps a route for each job until its subscription ends.
const JOBS_PER_SUBSCRIPTION: u64 = 4096;

/// A small type, since each job's queue has room for many.
pub(crate) enum Delivery {
    Body(Bytes),
    /// It has a status or headers.
    Message(Box<Message>),
}

impl Delivery {
    pub fn body(&self) -> &[u8] {
        match self {
            Self::Body(body) => body,
            Self::Message(message) => &message.payload,
        }
    }

    pub fn message(&self) -> Option<&Message> {
        if let Self::Message(message) = self { Some(message) } else { None }
    }
}

#[derive(Debug)]
pub(crate) struct Inboxes {
    /// All but the last token of each job's reply subject.
    parent: String,
    key: String,
    open: Mutex<Open>,
    reading: AbortOnDropHandle<()>,
    runtime: runtime::Id,
}

#[derive(Debug, Default)]
struct Open {
    count: u64,
    by_number: HashMap<u64, mpsc::Sender<Delivery>>,
}

/// What comes for one job or one `replay`. Once it is dropped, a worker hears that nobody listens.
pub(crate) struct Inbox {
    all: Arc<Inboxes>,
    number: u64,
    deliveries: mpsc::Receiver<Delivery>,
}

impl Client {
    pub(crate) async fn job_inbox(&self) -> Result<Inbox, Error> {
        let mut inboxes = self.inboxes.lock().await;
        let all = match inboxes.as_ref().filter(|it| it.takes_jobs()) {
            Some(all) => Arc::clone(all),
            None => Arc::clone(inboxes.insert(Inboxes::subscribe(&self.nats).await?)),
        };
        let (sender, deliveries) = mpsc::channel(MAX_WAITING);
        let number = {
            let open = &mut *all.open.lock();
            open.count += 1;
            open.by_number.insert(open.count, sender);
            open.count
        };
        Ok(Inbox { all, number, deliveries })
    }
}

impl Inboxes {
    async fn subscribe(nats: &async_nats::Client) -> Result<Arc<Self>, Error> {
        let parent = nats.new_inbox();
        let messages = in_time(nats.subscribe(format!("{parent}.*"))).await?;
        Ok(Arc::new_cyclic(|all| {
            let reading = tokio::spawn(read(Weak::clone(all), messages, nats.clone()));
            Self {
                parent,
                key: format!("{:032x}", rand::random::<u128>()),
                open: Mutex::default(),
                reading: AbortOnDropHandle::new(reading),
                runtime: Handle::current().id(),
            }
        }))
    }

    /// No job depends on another runtime than its own, which may stand still or end.
    fn takes_jobs(&self) -> bool {
        self.runtime == Handle::current().id()
            && !self.reading.is_finished()
            && self.open.lock().count < JOBS_PER_SUBSCRIPTION
    }

    /// Returns the control subject of a job that has no reader, if its worker has asked.
    fn deliver(&self, mut message: Message) -> Option<async_nats::Subject> {
        let open = self.open.lock();
        if message.headers.as_ref().is_some_and(|it| it.get(Bundle::HEADER).is_some()) {
            for (number, range) in Bundle::frames(&message.payload) {
                if let Some(inbox) = open.by_number.get(&number) {
                    let _ = inbox.try_send(Delivery::Body(message.payload.slice(range)));
                }
            }
            return None;
        }
        let number = message.subject.rsplit_once('.')?.1.parse().ok()?;
        let Some(inbox) = open.by_number.get(&number) else {
            let is_control =
                |it: &async_nats::Subject| it.rsplit('.').skip(2).take(2).eq(["control", "v1"]);
            return message.reply.take_if(|it| is_control(it));
        };
        let _ = inbox.try_send(match message.status.is_none() && message.headers.is_none() {
            true => Delivery::Body(message.payload),
            false => Delivery::Message(Box::new(message)),
        });
        None
    }
}

async fn read(all: Weak<Inboxes>, mut messages: Subscriber, nats: async_nats::Client) {
    loop {
        // Whatever has come is taken at once, or the one subscription could overflow.
        let waiting = tokio::task::unconstrained(messages.next()).now_or_never();
        let message = if let Some(message) = waiting { message } else { messages.next().await };
        let Some(all) = all.upgrade() else { return };
        let Some(message) = message else { return all.open.lock().by_number.clear() };
        // The wildcard keeps the server from saying so. If this can't go at once, the next will.
        if let Some(control) = all.deliver(message) {
            nats.publish(control, encode(Control::Unheard)).now_or_never();
        }
    }
}

impl Inbox {
    pub fn address(&self) -> String {
        format!("{}.{}", self.all.parent, self.number)
    }

    pub fn bundle(&self) -> Bundle<'_> {
        Bundle::new(&self.all.key, self.number)
    }

    /// `None` once the connection is closed.
    pub async fn next(&mut self) -> Option<Delivery> {
        self.deliveries.recv().await
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.all.open.lock().by_number.remove(&self.number);
    }
}
