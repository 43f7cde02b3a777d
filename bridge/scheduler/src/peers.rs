//! What this worker knows of the others.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::gossip::MAX_FLOWS;
use crate::message::{Body, FlowStatus, GrantId, Message, PeerId, State, Status};
use crate::queue::Rank;
use crate::{Config, Flow};

const MAX_PEERS: usize = 4096;
/// After this long, the job that a peer said was first has likely gone.
const FRESH_FOR: Duration = Duration::from_millis(2500);
/// A peer that is paused or far away is not waited for during this time, which doubles each time.
const FIRST_REST: Duration = Duration::from_millis(250);
/// That of a peer that has been late three times in a row.
const FORGIVEN_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(32);

pub(crate) struct Peers {
    by_id: BTreeMap<PeerId, Peer>,
    /// When one last came or went.
    pub changed: Instant,
}

pub(crate) struct Peer {
    pub status: Status,
    /// When that status came.
    pub heard: Instant,
    seq: u64,
    /// Which message last had its flows, and when that came.
    flows_told: (u64, Instant),
    pub calls: BTreeMap<Flow, u32>,
    /// Of each flow, the first job that this worker could run, and how many it could.
    waiting: Vec<(Flow, Rank, u32)>,
    /// It has asked for slots, and jobs have waited there ever since. Without that, every peer that
    /// a busy worker speaks to would send it grants.
    pub is_asking: bool,
    /// Its latest grant to this worker.
    pub last_grant: GrantId,
    /// The slots that are kept for its waiting jobs.
    pub granted: BTreeMap<Flow, u32>,
    /// When it was last told of the jobs that wait here.
    pub asked: Option<Instant>,
    /// It was asked for the room that it had, and its answer is waited for until then.
    pub answer_due: Option<Instant>,
    rests_until: Instant,
    next_rest: Duration,
}

pub(crate) enum Heard {
    Stranger,
    Known,
    NoRoom,
}

impl Peers {
    pub fn new(now: Instant) -> Self {
        Self { by_id: BTreeMap::new(), changed: now }
    }

    pub fn receive(&mut self, message: &Message, fingerprint: u64, now: Instant) -> Heard {
        let (&Message { from, seq, status, .. }, known) = (message, self.by_id.len());
        if known == MAX_PEERS && !self.by_id.contains_key(&from) {
            return Heard::NoRoom;
        }
        let peer = self.by_id.entry(from).or_insert(Peer {
            status,
            heard: now,
            seq: 0,
            flows_told: (0, now),
            calls: BTreeMap::new(),
            waiting: Vec::new(),
            is_asking: false,
            last_grant: GrantId::default(),
            granted: BTreeMap::new(),
            asked: None,
            answer_due: None,
            rests_until: now,
            next_rest: FIRST_REST,
        });
        if seq > peer.seq {
            (peer.status, peer.heard, peer.seq, peer.answer_due) = (status, now, seq, None);
        }
        if let Some(flows) = message.flows.as_ref().filter(|_| seq > peer.flows_told.0) {
            let flows = flows.iter().take(MAX_FLOWS);
            let waiting = |it: &FlowStatus| {
                let is_alike = status.fingerprint == fingerprint;
                let waiting = if is_alike { it.waiting } else { it.waiting_unpinned }?;
                Some((it.flow, waiting.first.rank(now), waiting.count))
            };
            peer.flows_told = (seq, now);
            peer.waiting = flows.clone().filter_map(waiting).collect();
            peer.calls = flows.map(|it| (it.flow, it.calls)).filter(|it| it.1 > 0).collect();
        }
        peer.is_asking =
            (peer.is_asking || message.body == Body::Status) && !peer.waiting.is_empty();
        if self.by_id.len() == known {
            return Heard::Known;
        }
        self.changed = now;
        Heard::Stranger
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.by_id.get(&id)
    }

    pub fn change(&mut self, id: PeerId, change: impl FnOnce(&mut Peer)) {
        if let Some(peer) = self.by_id.get_mut(&id) {
            change(peer);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        self.by_id.iter().map(|(id, peer)| (*id, peer))
    }

    pub fn remove(&mut self, id: PeerId, now: Instant) {
        if self.by_id.remove(&id).is_some() {
            self.changed = now;
        }
    }

    pub fn forget_silent(&mut self, now: Instant, silence: Duration) {
        if self.by_id.extract_if(.., |_, peer| now - peer.heard >= silence).count() > 0 {
            self.changed = now;
        }
    }
}

impl Peer {
    pub fn is_serving(&self) -> bool {
        self.status.state == State::Serving
    }

    /// Whether it knows and wants the prompts of a worker with this `config`. Affinity ends at a site's edge.
    pub fn shares_cache(&self, config: &Config) -> bool {
        (self.status.fingerprint, self.status.site) == (config.fingerprint, config.site)
            && self.status.affinity
            && self.status.state != State::Draining
    }

    /// The first job of each flow that this worker could run, unless each has a grant.
    pub fn wants(&self, now: Instant) -> impl Iterator<Item = (Flow, Rank)> {
        let is_fresh = now - self.flows_told.1 < FRESH_FOR;
        let is_open = |(flow, _, count): &&_| count > self.granted.get(flow).unwrap_or(&0);
        let waiting = self.waiting.iter().take_while(|_| self.is_asking).filter(is_open);
        waiting.map(move |&(flow, rank, _)| {
            (flow, if is_fresh { rank } else { Rank { since: now, ..rank } })
        })
    }

    /// It has left a grant unanswered, so it gets no other until it speaks again.
    pub fn forget_wants(&mut self) {
        self.waiting.clear();
    }

    pub fn is_resting(&self, now: Instant) -> bool {
        now < self.rests_until
    }

    pub fn note_silence(&mut self, now: Instant) {
        if !self.is_resting(now) {
            self.rests_until = now + self.next_rest;
            self.next_rest = LONGEST_REST.min(self.next_rest * 2);
        }
    }

    /// One that is late now and then has only been busy, and its answers are still worth having.
    pub fn note_answer(&mut self, now: Instant, is_in_time: bool) {
        if is_in_time {
            self.next_rest = FIRST_REST;
        }
        if self.next_rest <= FORGIVEN_REST {
            self.rests_until = now;
        }
    }
}

/// By rendezvous hashing, so a worker that joins or leaves changes only its share of the homes.
pub(crate) fn home(anchor: u64, workers: impl Iterator<Item = PeerId>) -> Option<PeerId> {
    workers.min_by_key(|id| mix(id.0 ^ anchor))
}

/// MurmurHash3's last step: each bit of the input reaches all of the output.
pub(crate) fn mix(value: u64) -> u64 {
    let round = |value: u64, factor| (value ^ value >> 33).wrapping_mul(factor);
    round([0xff51_afd7_ed55_8ccd, 0xc4ce_b9fe_1a85_ec53].into_iter().fold(value, round), 1)
}
