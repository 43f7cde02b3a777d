//! One worker's question to another about a prompt, and the answer.
//!
//! An answer is an [`Offer`], or empty from a worker that can't start a job now. If the question
//! claims a slot and gets one, the answer's reply subject takes the job, as a grant's does.

use async_nats::Message;
use inferry_engine::affinity::{Offer, Prefix};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::admission::Slot;
use crate::queue::Turn;
use crate::{Shared, lock, peers};

#[derive(Serialize, Deserialize)]
pub(super) struct Question {
    prefix: Prefix,
    /// The asker's `--max-concurrency`. Loads are told as if every worker had that many slots.
    slots: u32,
    /// Reserve a slot, unless the load is above this.
    claim_up_to: Option<usize>,
}

impl Question {
    pub fn new(shared: &Shared, prefix: &Prefix, claim_up_to: Option<usize>) -> Self {
        Self { prefix: prefix.clone(), slots: shared.config.max_concurrency, claim_up_to }
    }

    fn answer(&self, shared: &Shared) -> Option<(Offer, Option<Slot>)> {
        let (all, free) = (shared.config.max_concurrency as usize, shared.admission.free_slots());
        if free == 0 || !shared.engine.is_available() {
            return None;
        }
        let load = (all - free).saturating_mul(self.slots as usize) / all;
        let offer = lock(&shared.affinity.seen).offer(&self.prefix, load);
        let is_claimed = self.claim_up_to.is_some_and(|limit| load <= limit);
        Some((offer, is_claimed.then(|| claim_here(shared, &self.prefix)).flatten()))
    }
}

/// A free slot, for a prompt that counts as cached from now on.
pub(super) fn claim_here(shared: &Shared, prefix: &Prefix) -> Option<Slot> {
    let slot = shared.admission.try_slot().filter(|_| shared.engine.is_available())?;
    lock(&shared.affinity.seen).add(prefix);
    Some(slot)
}

/// A worker's offer, and its slot if that was claimed. `worker` may be this one.
pub(super) async fn ask(
    shared: &Shared,
    worker: &str,
    question: &Question,
) -> Option<(Offer, Option<Turn>)> {
    if worker == shared.id {
        return question.answer(shared).map(|(offer, slot)| (offer, slot.map(Turn::Here)));
    }
    let (sender, answer) = oneshot::channel();
    let open = OpenQuestion { shared, secret: crate::new_secret() };
    lock(&shared.affinity.asked).insert(open.secret.clone(), sender);
    let subject = shared.config.subjects.peer("ask", worker).into();
    let body = serde_json::to_vec(question).ok()?;
    peers::say(shared, &subject, Some(&format!("offer.{worker}.{}", open.secret)), body.into());

    let answer = timeout(shared.config.affinity_wait, answer).await;
    let mut roster = lock(&shared.affinity.roster);
    match answer {
        Ok(Ok(answer)) if answer.status.is_none() => {
            roster.note_answer(worker);
            let offer = serde_json::from_slice(&answer.payload).ok()?;
            return Some((offer, shared.peers.sender(&answer).map(Turn::Moved)));
        }
        // The server's word that nobody listens there.
        Ok(_) => roster.remove(worker),
        Err(_) => roster.note_silence(worker),
    }
    None
}

struct OpenQuestion<'a> {
    shared: &'a Shared,
    secret: String,
}

impl Drop for OpenQuestion<'_> {
    fn drop(&mut self) {
        lock(&self.shared.affinity.asked).remove(&self.secret);
    }
}

pub(super) fn on_question(shared: &Shared, message: &Message) {
    let Some(asker) = shared.peers.sender(message) else { return };
    let question = serde_json::from_slice::<Question>(&message.payload).ok();
    match question.and_then(|question| question.answer(shared)) {
        Some((offer, slot)) => {
            let topic = slot.map(|slot| shared.peers.reserve(slot));
            let body = serde_json::to_vec(&offer).unwrap_or_default();
            peers::say(shared, &asker, topic.as_deref(), body.into());
        }
        None => peers::tell(shared, &asker, None),
    }
}

pub(super) fn on_answer(shared: &Shared, message: Message) {
    let too_late = match lock(&shared.affinity.asked).remove(crate::secret(&message)) {
        Some(asker) => asker.send(message).err(),
        None => Some(message),
    };
    let Some(message) = too_late else { return };
    if let Some(worker) = message.subject.rsplit('.').nth(1) {
        lock(&shared.affinity.roster).note_late_answer(worker);
    }
    if let Some(slot) = shared.peers.sender(&message) {
        peers::tell(shared, &slot, None);
    }
}
