//! All answers on their way to the connection, in order.
//!
//! One task publishes them. It runs after the streams that an engine's step has woken, so it finds
//! their frames together, with no timer, and those of one caller can share a message.

use std::collections::HashMap;
use std::sync::Arc;

use async_nats::{HeaderMap, Subject};
use bytes::{Bytes, BytesMut};
use inferry_schemas::{Bundle, JobError};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::max_part_bytes;
use crate::bus::in_time;

/// From either on, each sender waits before it adds one more.
const FULL_MESSAGES: usize = 2048;
const FULL_BYTES: usize = 4 << 20;
const MAX_BUNDLE_BYTES: usize = 64 << 10;
const BUFFER_BYTES: usize = 16 << 10;

/// A job's place among those whose frames may share a message.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub group: u128,
    pub number: u64,
}

pub(crate) struct Envelope {
    pub address: Subject,
    pub reply: Option<Subject>,
    pub headers: Option<Box<HeaderMap>>,
}

enum Body {
    Single(Bytes),
    /// `highest` is the number of the job at whose address it goes.
    Bundle {
        frames: Vec<u8>,
        count: usize,
        highest: u64,
    },
}

#[derive(Default)]
struct Queue {
    messages: Vec<(Envelope, Body)>,
    bytes: usize,
    /// Where in `messages` each group has a bundle that may still grow.
    open: HashMap<u128, usize>,
    /// Single bodies are cut from this, so that a token allocates nothing.
    buffer: BytesMut,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    taken: Notify,
}

pub(crate) struct Outbox {
    pub nats: async_nats::Client,
    shared: Arc<Shared>,
    /// It has room for one, and the task ends with it.
    wake: mpsc::Sender<()>,
}

impl Outbox {
    pub fn start(nats: async_nats::Client) -> Arc<Self> {
        let (shared, (wake, woken)) = (Arc::<Shared>::default(), mpsc::channel(1));
        tokio::spawn(publish_all(nats.clone(), Arc::clone(&shared), woken));
        let buffer = BytesMut::with_capacity(BUFFER_BYTES);
        shared.queue.lock().buffer = buffer;
        Arc::new(Self { nats, shared, wake })
    }

    /// Waits until one more message may be added.
    pub async fn room(&self) -> Result<(), JobError> {
        let is_full = || {
            let queue = self.shared.queue.lock();
            queue.messages.len() >= FULL_MESSAGES || queue.bytes >= FULL_BYTES
        };
        if !is_full() {
            return Ok(());
        }
        Box::pin(in_time(async {
            let taken = self.shared.taken.notified();
            if is_full() {
                taken.await;
            }
            Ok(())
        }))
        .await
    }

    /// Adds a message of its own. Later frames of the `member`'s job go after it.
    pub fn push(&self, envelope: Envelope, member: Option<Member>, body: &[u8]) {
        let mut queue = self.shared.queue.lock();
        if let Some(member) = member {
            queue.open.remove(&member.group);
        }
        queue.buffer.extend_from_slice(body);
        let body = queue.buffer.split().freeze();
        queue.bytes += body.len();
        self.add(&mut queue, envelope, Body::Single(body));
    }

    /// Adds a frame to its group's bundle.
    pub fn bundle(&self, address: &Subject, member: Member, frame: &[u8]) {
        let (Member { group, number }, bytes) = (member, Bundle::PREFIX_BYTES + frame.len());
        let most = MAX_BUNDLE_BYTES.min(max_part_bytes(&self.nats));
        let queue = &mut *self.shared.queue.lock();
        queue.bytes += bytes;
        if let Some((envelope, Body::Bundle { frames, count, highest })) =
            queue.open.get(&group).and_then(|&at| queue.messages.get_mut(at))
            && frames.len() + bytes <= most
        {
            Bundle::push(frames, number, frame);
            *count += 1;
            // Across accounts an address expires, and the newest does so last.
            if number > *highest {
                (envelope.address, *highest) = (address.clone(), number);
            }
            return;
        }
        let mut frames = Vec::with_capacity(bytes);
        Bundle::push(&mut frames, number, frame);
        queue.open.insert(group, queue.messages.len());
        let envelope = Envelope { address: address.clone(), reply: None, headers: None };
        self.add(queue, envelope, Body::Bundle { frames, count: 1, highest: number });
    }

    /// Returns once the connection has all that was added.
    pub async fn flush(&self) {
        // The task takes the queue a second time only when it has published the first.
        for _ in 0..2 {
            let taken = self.shared.taken.notified();
            let _ = self.wake.try_send(());
            taken.await;
        }
    }

    fn add(&self, queue: &mut Queue, envelope: Envelope, body: Body) {
        if queue.messages.is_empty() {
            let _ = self.wake.try_send(());
        }
        queue.messages.push((envelope, body));
    }
}

async fn publish_all(nats: async_nats::Client, shared: Arc<Shared>, mut woken: mpsc::Receiver<()>) {
    let mut messages = Vec::new();
    while woken.recv().await.is_some() {
        {
            let mut queue = shared.queue.lock();
            std::mem::swap(&mut queue.messages, &mut messages);
            queue.bytes = 0;
            queue.open.clear();
        }
        shared.taken.notify_waiters();
        for (Envelope { address, reply, mut headers }, body) in messages.drain(..) {
            let body = match body {
                Body::Single(body) => body,
                Body::Bundle { frames, count: 1, .. } => {
                    Bytes::from(frames).slice(Bundle::PREFIX_BYTES..)
                }
                Body::Bundle { frames, count, .. } => {
                    headers.get_or_insert_default().insert(Bundle::HEADER, count.to_string());
                    frames.into()
                }
            };
            // What is refused here is lost as any message can be, and its caller asks again.
            let _ = match (reply, headers) {
                (None, None) => nats.publish(address, body).await,
                (None, Some(headers)) => nats.publish_with_headers(address, *headers, body).await,
                (Some(reply), None) => nats.publish_with_reply(address, reply, body).await,
                (Some(reply), Some(headers)) => {
                    nats.publish_with_reply_and_headers(address, reply, *headers, body).await
                }
            };
        }
    }
}
