//! What this worker knows of the others.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::message::{Body, GrantId, Message, PeerId, State, Status, Waiting};
use crate::queue::Rank;

const MAX_PEERS: usize = 4096;
/// After this long, the job that a peer said was first has likely gone.
const FRESH_FOR: Duration = Duration::from_millis(2500);
/// A peer that is paused or far away is not waited for during this time, which doubles each time.
const FIRST_REST: Duration = Duration::from_millis(250);
/// That of a peer that has been late three times in a row.
const FORGIVEN_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(32);

#[derive(Default)]
pub(crate) struct Peers(BTreeMap<PeerId, Peer>);

pub(crate) struct Peer {
    pub status: Status,
    /// When that status came.
    pub heard: Instant,
    seq: u64,
    /// It has asked for slots, and jobs have waited there ever since. Without that, every peer that
    /// a busy worker speaks to would send it grants.
    is_asking: bool,
    /// Its latest grant to this worker.
    pub last_grant: GrantId,
    /// The slots that are kept for its waiting jobs.
    pub granted: u32,
    /// When it was last told of the jobs that wait here.
    pub asked: Option<Instant>,
    rests_until: Instant,
    next_rest: Duration,
}

pub(crate) enum Heard {
    Stranger,
    Known,
    NoRoom,
}

impl Peers {
    pub fn hear(&mut self, message: &Message, now: Instant) -> Heard {
        let (&Message { from, seq, status, .. }, known) = (message, self.0.len());
        if known == MAX_PEERS && !self.0.contains_key(&from) {
            return Heard::NoRoom;
        }
        let peer = self.0.entry(from).or_insert(Peer {
            status,
            heard: now,
            seq: 0,
            is_asking: false,
            last_grant: GrantId::default(),
            granted: 0,
            asked: None,
            rests_until: now,
            next_rest: FIRST_REST,
        });
        if seq > peer.seq {
            (peer.status, peer.heard, peer.seq) = (status, now, seq);
            peer.is_asking &= status.waiting.is_some();
        }
        peer.is_asking |= message.body == Body::Status && peer.status.waiting.is_some();
        if self.0.len() > known { Heard::Stranger } else { Heard::Known }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.0.get(&id)
    }

    pub fn change(&mut self, id: PeerId, change: impl FnOnce(&mut Peer)) {
        if let Some(peer) = self.0.get_mut(&id) {
            change(peer);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        self.0.iter().map(|(id, peer)| (*id, peer))
    }

    pub fn remove(&mut self, id: PeerId) {
        self.0.remove(&id);
    }

    pub fn forget_silent(&mut self, now: Instant, silence: Duration) {
        self.0.retain(|_, peer| now - peer.heard < silence);
    }
}

impl Peer {
    pub fn is_serving(&self) -> bool {
        self.status.state == State::Serving
    }

    /// Whether it knows and wants prompts of this fingerprint.
    pub fn shares_cache(&self, fingerprint: u64) -> bool {
        self.status.fingerprint == fingerprint
            && self.status.affinity
            && self.status.state != State::Draining
    }

    /// The first of its jobs that a worker of this fingerprint could run, unless each has a grant.
    pub fn want(&self, fingerprint: u64, now: Instant) -> Option<Rank> {
        let Status { waiting, waiting_unpinned, .. } = self.status;
        let waiting =
            if self.status.fingerprint == fingerprint { waiting } else { waiting_unpinned };
        let Waiting { first, .. } =
            waiting.filter(|it| self.is_asking && it.count > self.granted)?;
        let rank = first.rank(self.heard);
        Some(if now - self.heard < FRESH_FOR { rank } else { Rank { since: now, ..rank } })
    }

    /// It has left a grant unanswered, so it gets no other until it speaks again.
    pub fn forget_wants(&mut self) {
        (self.status.waiting, self.status.waiting_unpinned) = (None, None);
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

/// MurmurHash3's last step: each bit of the input reaches all of the output.
pub(crate) fn mix(value: u64) -> u64 {
    let round = |value: u64, factor| (value ^ value >> 33).wrapping_mul(factor);
    round([0xff51_afd7_ed55_8ccd, 0xc4ce_b9fe_1a85_ec53].into_iter().fold(value, round), 1)
}
