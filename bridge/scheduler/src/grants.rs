//! The receiver's side of a handover. It takes one job for a grant, and none after it has said that
//! it has none, so a job never runs twice.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::handover::{MEMORY, transfer_time};
use crate::message::{Body, Claim, GrantId, Message, PeerId, Standing, small};
use crate::slots::{KeptFor, count};
use crate::{Action, Flow, JobId, Refusal, Scheduler, Timer};

/// How long a slot is kept for a grant's job. One that comes later waits in the queue.
const HOLD: Duration = Duration::from_millis(200);
/// How long a grant takes a job at all. By then its sender has not given up on it.
const GRANT_LIFE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Grants {
    by_id: BTreeMap<GrantId, Grant>,
    last_grant: GrantId,
    /// Grants whose hold has not ended.
    held: usize,
    /// Jobs that were taken, and are being parsed.
    expected: BTreeMap<JobId, Terms>,
}

struct Grant {
    peer: PeerId,
    made: Instant,
    terms: Terms,
    stage: Stage,
}

#[derive(Clone, Copy)]
struct Terms {
    flow: Flow,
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

impl Grants {
    pub fn incoming(&self) -> usize {
        self.held + self.expected.len()
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some(oldest) = self.by_id.first_entry()
            && now - oldest.get().made > 2 * MEMORY
        {
            oldest.remove();
        }
    }
}

impl Scheduler {
    pub(crate) fn grant_to_first(&mut self, peer: PeerId, flow: Flow, bar: Option<Standing>) {
        let grant = self.open_grant(peer, Terms { flow, reserves_slot: true, has_prefix: false });
        self.send(peer, Body::Grant { grant, flow, job: None, bar });
    }

    pub(crate) fn on_claim(&mut self, peer: PeerId, claim: Claim) {
        let Claim { job, flow, max_load, has_prefix, may_wait } = claim;
        let reserves_slot = self.slots.room(flow.is_spare) > 0;
        let may_wait = may_wait && self.would_keep(flow.tenant, self.grants.incoming() + 1, 0);
        if self.is_serving() && small(self.load()) <= max_load && (reserves_slot || may_wait) {
            let grant = self.open_grant(peer, Terms { flow, reserves_slot, has_prefix });
            self.send(peer, Body::Grant { grant, flow, job: Some(job), bar: None });
        } else {
            self.send(peer, Body::Busy { job });
        }
    }

    pub(crate) fn on_offer(&mut self, job: JobId, message: &Message) {
        let verdict = match message.body {
            Body::Job { grant, job: theirs, bytes, .. }
                if let Some(terms) = self.use_grant(message.from, grant, theirs, bytes) =>
            {
                self.receive(message);
                self.reserve(terms, KeptFor::Parsing, true);
                self.hold_permit(job, terms.flow.tenant);
                self.grants.expected.insert(job, terms);
                self.send(message.from, Body::Taken { grant, job: theirs });
                Action::Accept(job)
            }
            _ => Action::Refuse(job, Refusal::NotGranted),
        };
        self.actions.push_back(verdict);
    }

    /// If the job has come from a peer, whether that was for its prefix.
    pub(crate) fn take_expected(&mut self, job: JobId) -> Option<bool> {
        let terms = self.grants.expected.remove(&job)?;
        self.reserve(terms, KeptFor::Parsing, false);
        Some(terms.has_prefix)
    }

    pub(crate) fn on_recall(&mut self, peer: PeerId, grant: GrantId, job: JobId) {
        self.withdraw_grant(peer, grant);
        let is_taken = self
            .grants
            .by_id
            .get(&grant)
            .is_some_and(|it| (it.peer, it.stage) == (peer, Stage::Taken(job)));
        self.send(
            peer,
            if is_taken { Body::Taken { grant, job } } else { Body::Returned { grant, job } },
        );
    }

    /// Returns whether the grant was open.
    pub(crate) fn withdraw_grant(&mut self, peer: PeerId, id: GrantId) -> bool {
        let is_open = self.grants.by_id.get(&id).is_some_and(|grant| grant.is_open_to(peer));
        if is_open {
            self.end_hold(id);
            self.grants.by_id.remove(&id);
        }
        is_open
    }

    pub(crate) fn on_hold_timeout(&mut self, id: GrantId) {
        if let Some(peer) = self.end_hold(id) {
            self.peers.change(peer, |peer| peer.forget_wants());
        }
    }

    fn open_grant(&mut self, peer: PeerId, terms: Terms) -> GrantId {
        self.grants.last_grant.0 += 1;
        let id = self.grants.last_grant;
        self.grants.by_id.insert(id, Grant { peer, made: self.now, terms, stage: Stage::Held });
        self.grants.held += 1;
        self.reserve(terms, KeptFor::Grant, true);
        self.peers.change(peer, |peer| count(&mut peer.granted, terms.flow, true));
        self.set_timer(HOLD, Timer::Hold(id));
        id
    }

    fn use_grant(&mut self, peer: PeerId, id: GrantId, job: JobId, bytes: u32) -> Option<Terms> {
        let grant = self.grants.by_id.get(&id).filter(|grant| grant.is_open_to(peer))?;
        let terms =
            (self.now - grant.made < GRANT_LIFE + transfer_time(bytes)).then_some(grant.terms)?;
        self.end_hold(id);
        self.grants.by_id.entry(id).and_modify(|grant| grant.stage = Stage::Taken(job));
        Some(terms)
    }

    /// Frees what a grant keeps. Returns its peer, unless that was done before.
    fn end_hold(&mut self, id: GrantId) -> Option<PeerId> {
        let grant = self.grants.by_id.get_mut(&id).filter(|it| it.stage == Stage::Held)?;
        let Grant { peer, terms, .. } = *grant;
        (grant.stage, grant.terms.reserves_slot) = (Stage::Open, false);
        self.grants.held -= 1;
        self.reserve(terms, KeptFor::Grant, false);
        self.peers.change(peer, |peer| count(&mut peer.granted, terms.flow, false));
        Some(peer)
    }

    fn reserve(&mut self, terms: Terms, kept_for: KeptFor, is_kept: bool) {
        if terms.reserves_slot {
            self.slots.reserve(terms.flow, kept_for, is_kept);
        }
    }

    pub(crate) fn end_holds_for(&mut self, peer: PeerId) {
        let grants = self.grants.by_id.iter().rev();
        let held = grants.take_while(|(_, grant)| self.now - grant.made <= HOLD);
        for id in Vec::from_iter(held.filter(|(_, it)| it.peer == peer).map(|(id, _)| *id)) {
            self.end_hold(id);
        }
    }
}
