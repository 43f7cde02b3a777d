//! The jobs that wait for a peer's slot, oldest first.

use std::collections::BTreeMap;
use std::sync::Mutex;

use async_nats::Subject;
use tokio::sync::{Notify, oneshot};

use crate::lock;

#[derive(Default)]
pub(crate) struct Line {
    waiters: Mutex<Waiters>,
    joined: Notify,
}

#[derive(Default)]
struct Waiters {
    by_number: BTreeMap<u64, Waiter>,
    next_number: u64,
}

struct Waiter {
    /// The job names this worker's fingerprint, so a peer with another would refuse it.
    is_pinned: bool,
    slot: oneshot::Sender<Subject>,
}

struct Place<'a>(&'a Line, u64);

impl Line {
    /// Waits until a peer has reserved a slot, and returns the subject that takes a job for it.
    pub async fn wait(&self, is_pinned: bool) -> Subject {
        loop {
            let (slot, granted) = oneshot::channel();
            let _place = self.join(Waiter { is_pinned, slot });
            if let Ok(slot) = granted.await {
                return slot;
            }
        }
    }

    /// Waits until there is a job in line, and returns how many there are.
    pub async fn length(&self) -> usize {
        loop {
            let length = lock(&self.waiters).by_number.len();
            if length > 0 {
                return length;
            }
            self.joined.notified().await;
        }
    }

    /// Gives a slot to the first job that can use it, or else back.
    pub fn give(&self, slot: Subject, has_our_fingerprint: bool) -> Result<(), Subject> {
        let waiters = &mut lock(&self.waiters).by_number;
        match waiters.extract_if(.., |_, waiter| has_our_fingerprint || !waiter.is_pinned).next() {
            Some((_, waiter)) => waiter.slot.send(slot),
            None => Err(slot),
        }
    }

    fn join(&self, waiter: Waiter) -> Place<'_> {
        let mut waiters = lock(&self.waiters);
        let number = waiters.next_number;
        waiters.next_number += 1;
        waiters.by_number.insert(number, waiter);
        self.joined.notify_one();
        Place(self, number)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        lock(&self.0.waiters).by_number.remove(&self.1);
    }
}
