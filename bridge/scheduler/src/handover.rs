//! The one way from worker to worker: a grant, the job, and the word that it was taken.
//!
//! A job is its sender's until that word. If none comes, the sender recalls it. A receiver takes one
//! job for a grant, and none after it has said that it has none, so a job never runs twice.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::message::{Body, Claim, GrantId, Message, PeerId, Standing, small};
use crate::queue::Entry;
use crate::{Action, JobId, Recipient, Refusal, Scheduler, Timer};

/// How long a slot is kept for a grant's job. One that comes later waits in the queue.
const HOLD: Duration = Duration::from_millis(200);
/// How long a grant takes a job at all. By then its sender has not given up on it.
const GRANT_LIFE: Duration = Duration::from_secs(2);
const RECALL_EVERY: Duration = Duration::from_millis(200);
/// Counted, not timed, so that a sender that was paused reads its answer before it gives up.
const MAX_RECALLS: u32 = 12;
/// A peer is dead once the server has found nobody there this often in a row.
const MAX_MISSES: u32 = 5;
/// How long a worker remembers that it took a job, and so how long its denial counts.
const MEMORY: Duration = Duration::from_secs(30);
/// A large job gets more time, at this rate.
const BYTES_PER_SECOND: f64 = (4 << 20) as f64;

#[derive(Default)]
pub(crate) struct Handovers {
    outgoing: BTreeMap<JobId, Outgoing>,
    grants: BTreeMap<GrantId, Grant>,
    last_grant: GrantId,
    /// Grants whose hold has not ended.
    held: usize,
    /// Jobs that were taken, and are being parsed.
    expected: BTreeMap<JobId, Terms>,
}

struct Outgoing {
    entry: Entry,
    peer: PeerId,
    grant: GrantId,
    sent: Instant,
    next_recall: Instant,
    recalls: u32,
    misses: u32,
}

struct Grant {
    peer: PeerId,
    made: Instant,
    terms: Terms,
    stage: Stage,
}

#[derive(Clone, Copy, Default)]
struct Terms {
    reserves_slot: bool,
    has_prefix: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Held,
    Open,
    /// By this job of the peer's. One that has forgotten a grant may send a second job for it.
    Taken(JobId),
}

impl Grant {
    fn is_open_to(&self, peer: PeerId) -> bool {
        self.peer == peer && !matches!(self.stage, Stage::Taken(_))
    }
}

impl Handovers {
    pub fn incoming(&self) -> usize {
        self.held + self.expected.len()
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some(oldest) = self.grants.first_entry()
            && now - oldest.get().made > 2 * MEMORY
        {
            oldest.remove();
        }
    }
}

fn transfer_time(bytes: u32) -> Duration {
    Duration::from_secs_f64(f64::from(bytes) / BYTES_PER_SECOND).min(MEMORY / 2)
}

/// The receiver's side.
impl Scheduler {
    pub(crate) fn grant_to_first(&mut self, peer: PeerId, bar: Option<Standing>) {
        let grant = self.open_grant(peer, Terms { reserves_slot: true, has_prefix: false });
        self.send(peer, Body::Grant { grant, job: None, bar });
    }

    pub(crate) fn on_claim(&mut self, peer: PeerId, claim: Claim) {
        let Claim { job, is_spare, max_load, has_prefix, may_wait } = claim;
        let reserves_slot = self.slots.room(is_spare) > 0;
        let may_wait = may_wait && self.has_place_for(self.handovers.incoming() + 1, 0);
        if self.is_serving() && small(self.load()) <= max_load && (reserves_slot || may_wait) {
            let grant = self.open_grant(peer, Terms { reserves_slot, has_prefix });
            self.send(peer, Body::Grant { grant, job: Some(job), bar: None });
        } else {
            self.send(peer, Body::Busy { job });
        }
    }

    pub(crate) fn on_offer(&mut self, job: JobId, message: &Message) {
        let verdict = match message.body {
            Body::Job { grant, job: theirs, bytes, .. }
                if let Some(terms) = self.use_grant(message.from, grant, theirs, bytes) =>
            {
                self.hear(message);
                self.slots.reserved += usize::from(terms.reserves_slot);
                self.handovers.expected.insert(job, terms);
                self.send(message.from, Body::Taken { grant, job: theirs });
                Action::Accept(job)
            }
            _ => Action::Refuse(job, Refusal::NotGranted),
        };
        self.actions.push_back(verdict);
    }

    /// If the job has come from a peer, whether that was for its prefix.
    pub(crate) fn take_expected(&mut self, job: JobId) -> Option<bool> {
        let terms = self.handovers.expected.remove(&job)?;
        self.slots.reserved -= usize::from(terms.reserves_slot);
        Some(terms.has_prefix)
    }

    pub(crate) fn on_recall(&mut self, peer: PeerId, grant: GrantId, job: JobId) {
        self.withdraw_grant(peer, grant);
        let is_taken = self
            .handovers
            .grants
            .get(&grant)
            .is_some_and(|it| (it.peer, it.stage) == (peer, Stage::Taken(job)));
        self.send(
            peer,
            if is_taken { Body::Taken { grant, job } } else { Body::Returned { grant, job } },
        );
    }

    /// Returns whether the grant was open.
    pub(crate) fn withdraw_grant(&mut self, peer: PeerId, id: GrantId) -> bool {
        let is_open = self.handovers.grants.get(&id).is_some_and(|grant| grant.is_open_to(peer));
        if is_open {
            self.end_hold(id);
            self.handovers.grants.remove(&id);
        }
        is_open
    }

    pub(crate) fn on_hold_timeout(&mut self, id: GrantId) {
        if let Some(peer) = self.end_hold(id) {
            self.peers.change(peer, |peer| peer.forget_wants());
        }
    }

    fn open_grant(&mut self, peer: PeerId, terms: Terms) -> GrantId {
        self.handovers.last_grant.0 += 1;
        let id = self.handovers.last_grant;
        self.handovers.grants.insert(id, Grant { peer, made: self.now, terms, stage: Stage::Held });
        self.handovers.held += 1;
        self.slots.reserved += usize::from(terms.reserves_slot);
        self.peers.change(peer, |peer| peer.granted += 1);
        self.set_timer(HOLD, Timer::Hold(id));
        id
    }

    fn use_grant(&mut self, peer: PeerId, id: GrantId, job: JobId, bytes: u32) -> Option<Terms> {
        let grant = self.handovers.grants.get(&id).filter(|grant| grant.is_open_to(peer))?;
        let terms =
            (self.now - grant.made < GRANT_LIFE + transfer_time(bytes)).then_some(grant.terms)?;
        self.end_hold(id);
        self.handovers.grants.entry(id).and_modify(|grant| grant.stage = Stage::Taken(job));
        Some(terms)
    }

    /// Frees what a grant keeps. Returns its peer, unless that was done before.
    fn end_hold(&mut self, id: GrantId) -> Option<PeerId> {
        let grant = self.handovers.grants.get_mut(&id).filter(|it| it.stage == Stage::Held)?;
        grant.stage = Stage::Open;
        self.handovers.held -= 1;
        self.slots.reserved -= usize::from(std::mem::take(&mut grant.terms.reserves_slot));
        self.peers.change(grant.peer, |peer| peer.granted = peer.granted.saturating_sub(1));
        Some(grant.peer)
    }
}

/// The sender's side.
impl Scheduler {
    pub(crate) fn on_grant(
        &mut self,
        peer: PeerId,
        grant: GrantId,
        claimed: Option<JobId>,
        bar: Option<Standing>,
    ) {
        if self.peers.get(peer).is_none_or(|peer| grant <= peer.last_grant) {
            return;
        }
        self.peers.change(peer, |peer| peer.last_grant = grant);
        let chosen = match claimed {
            Some(job) => self.take_claimed(peer, job).map(|entry| (job, entry)),
            None => self.take_first_for(peer, bar),
        };
        let Some((job, entry)) = chosen else { return self.send(peer, Body::Decline { grant }) };

        let (age_ms, bytes) =
            (small((self.now - entry.ticket.arrived).as_millis()), small(entry.bytes()));
        self.outbox.push((Recipient::WithJob(peer, job), Body::Job { grant, job, age_ms, bytes }));
        let wait = RECALL_EVERY + transfer_time(bytes);
        let (sent, next_recall) = (self.now, self.now + wait);
        let outgoing = Outgoing { entry, peer, grant, sent, next_recall, recalls: 0, misses: 0 };
        self.handovers.outgoing.insert(job, outgoing);
        self.set_timer(wait, Timer::Recall(job));
    }

    pub(crate) fn on_verdict(&mut self, peer: PeerId, grant: GrantId, job: JobId, is_taken: bool) {
        let is_meant = |_: &_, it: &mut Outgoing| (it.peer, it.grant) == (peer, grant);
        let Some((_, outgoing)) = self.handovers.outgoing.extract_if(job..=job, is_meant).next()
        else {
            return;
        };
        match is_taken {
            true => self.actions.push_back(Action::Moved(job)),
            false if self.now - outgoing.sent < MEMORY => self.take_back(job, outgoing.entry),
            false => self.refuse(job, Refusal::PeerSilent),
        }
    }

    pub(crate) fn on_recall_timeout(&mut self, job: JobId) {
        let outgoing = self.handovers.outgoing.get_mut(&job);
        let Some(outgoing) = outgoing.filter(|it| it.next_recall <= self.now) else { return };
        if outgoing.recalls == MAX_RECALLS {
            self.handovers.outgoing.remove(&job);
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
        for (job, Outgoing { entry, .. }) in
            Vec::from_iter(self.handovers.outgoing.extract_if(.., is_dead))
        {
            match entry.ticket.movable.is_some_and(|movable| movable.streams) {
                true => self.refuse(job, Refusal::PeerSilent),
                false => self.take_back(job, entry),
            }
        }
        let grants = self.handovers.grants.iter().rev();
        let held = grants.take_while(|(_, grant)| self.now - grant.made <= HOLD);
        for id in Vec::from_iter(held.filter(|(_, it)| it.peer == peer).map(|(id, _)| *id)) {
            self.end_hold(id);
        }
    }

    pub(crate) fn abandon_handover(&mut self, job: JobId) {
        if let Some(Outgoing { peer, grant, .. }) = self.handovers.outgoing.remove(&job) {
            self.send(peer, Body::Decline { grant });
        }
    }

    fn take_first_for(&mut self, peer: PeerId, bar: Option<Standing>) -> Option<(JobId, Entry)> {
        let status = self.peers.get(peer)?.status;
        loop {
            let with_pinned = status.fingerprint == self.config.fingerprint;
            let (rank, job, _) = self.queue.first_for_peer(with_pinned)?;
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
