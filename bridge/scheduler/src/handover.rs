//! The one way from worker to worker: a grant, the job, and the word that it was taken.
//!
//! This is the sender's side. A job is its sender's until that word, and is recalled if none comes.

use std::time::{Duration, Instant};

use crate::message::{Body, GrantId, PeerId, Standing, small};
use crate::queue::Entry;
use crate::{Action, Flow, JobId, Recipient, Refusal, Scheduler, Timer};

const RECALL_EVERY: Duration = Duration::from_millis(200);
/// A moving job's caller hears nothing, and gives up after three seconds of that.
const LATEST_FIRST_RECALL: Duration = Duration::from_secs(1);
/// Counted, not timed, so that a sender that was paused reads its answer before it gives up.
const MAX_RECALLS: u32 = 12;
/// A peer is dead once the server has found nobody there this often in a row.
const MAX_MISSES: u32 = 5;
/// How long a worker remembers that it took a job, and so how long its denial counts.
pub(crate) const MEMORY: Duration = Duration::from_secs(30);
/// A large job gets more time, at this rate.
const BYTES_PER_SECOND: f64 = (4 << 20) as f64;

pub(crate) struct Outgoing {
    entry: Entry,
    peer: PeerId,
    grant: GrantId,
    sent: Instant,
    next_recall: Instant,
    recalls: u32,
    misses: u32,
}

pub(crate) fn transfer_time(bytes: u32) -> Duration {
    Duration::from_secs_f64(f64::from(bytes) / BYTES_PER_SECOND).min(MEMORY / 2)
}

impl Scheduler {
    pub(crate) fn on_grant(
        &mut self,
        peer: PeerId,
        (grant, flow): (GrantId, Flow),
        claimed: Option<JobId>,
        bar: Option<Standing>,
    ) {
        if self.peers.get(peer).is_none_or(|peer| grant <= peer.last_grant) {
            return;
        }
        self.peers.change(peer, |peer| peer.last_grant = grant);
        let chosen = match claimed {
            Some(job) => self.take_claimed(peer, job).map(|entry| (job, entry)),
            None => self.take_first_for(peer, flow, bar),
        };
        let Some((job, entry)) = chosen else { return self.send(peer, Body::Decline { grant }) };

        let (age_ms, bytes) =
            (small((self.now - entry.ticket.arrived).as_millis()), small(entry.bytes()));
        self.outbox.push((Recipient::WithJob(peer, job), Body::Job { grant, job, age_ms, bytes }));
        // The job's message has no room for many flows, and the peer's next grant needs them.
        if claimed.is_none() && self.has_many_flows() {
            self.send(peer, Body::Status);
        }
        // A recall can overtake its job, so a prefix's holder has as long as for its other answers.
        let patience = claimed.map_or(Duration::ZERO, |_| self.config.affinity_wait);
        let wait = patience.clamp(RECALL_EVERY, LATEST_FIRST_RECALL) + transfer_time(bytes);
        let (sent, next_recall) = (self.now, self.now + wait);
        let outgoing = Outgoing { entry, peer, grant, sent, next_recall, recalls: 0, misses: 0 };
        self.outgoing.insert(job, outgoing);
        self.set_timer(wait, Timer::Recall(job));
    }

    pub(crate) fn on_verdict(&mut self, peer: PeerId, grant: GrantId, job: JobId, is_taken: bool) {
        let is_meant = |_: &_, it: &mut Outgoing| (it.peer, it.grant) == (peer, grant);
        let Some((_, outgoing)) = self.outgoing.extract_if(job..=job, is_meant).next() else {
            return;
        };
        match is_taken {
            true => {
                self.pass_permit_on(job);
                self.actions.push_back(Action::Moved(job));
            }
            false if self.now - outgoing.sent < MEMORY => self.take_back(job, outgoing.entry),
            false => self.refuse(job, Refusal::PeerSilent),
        }
    }

    pub(crate) fn on_recall_timeout(&mut self, job: JobId) {
        let outgoing = self.outgoing.get_mut(&job);
        let Some(outgoing) = outgoing.filter(|it| it.next_recall <= self.now) else { return };
        if outgoing.recalls == MAX_RECALLS {
            self.outgoing.remove(&job);
            return self.refuse(job, Refusal::PeerSilent);
        }
        (outgoing.recalls, outgoing.next_recall) = (outgoing.recalls + 1, self.now + RECALL_EVERY);
        let (peer, grant) = (outgoing.peer, outgoing.grant);
        self.send(peer, Body::Recall { grant, job });
        self.set_timer(RECALL_EVERY, Timer::Recall(job));
    }

    /// A plain request comes back from a dead peer. A stream may have begun there, and its caller
    /// knows how far it got.
    pub(crate) fn end_handovers_with(&mut self, peer: PeerId) {
        let is_dead = |_: &_, it: &mut Outgoing| {
            it.misses = (it.misses + u32::from(it.peer == peer)).min(it.recalls);
            it.misses >= MAX_MISSES
        };
        for (job, Outgoing { entry, .. }) in Vec::from_iter(self.outgoing.extract_if(.., is_dead)) {
            match entry.ticket.movable.is_some_and(|movable| movable.streams) {
                true => self.refuse(job, Refusal::PeerSilent),
                false => self.take_back(job, entry),
            }
        }
    }

    pub(crate) fn abandon_handover(&mut self, job: JobId) {
        if let Some(Outgoing { peer, grant, .. }) = self.outgoing.remove(&job) {
            self.send(peer, Body::Decline { grant });
        }
    }

    fn take_first_for(
        &mut self,
        peer: PeerId,
        flow: Flow,
        bar: Option<Standing>,
    ) -> Option<(JobId, Entry)> {
        let status = self.peers.get(peer)?.status;
        if status.site != self.config.site && self.has_room_nearby() {
            return None;
        }
        loop {
            let with_pinned = status.fingerprint == self.config.fingerprint;
            let (rank, job, _) = self.queue.first_for_peer(flow, with_pinned)?;
            if bar.is_some_and(|bar| bar.rank(self.now) < rank) {
                return None;
            } else if !self.is_too_late(job) {
                return Some((job, self.queue.remove(job)?));
            }
            self.refuse(job, Refusal::TooLate);
        }
    }

    fn take_back(&mut self, job: JobId, entry: Entry) {
        self.actions.push_back(Action::Stay(job));
        self.enqueue(job, entry, false);
    }
}
