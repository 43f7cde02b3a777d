//! How peers learn of this worker, and of the jobs that wait here.
//!
//! A worker asks a few peers for slots, whatever the fleet's size. It also tells all of them how it
//! stands, but the less often the more there are, so that each hears a fixed number a second.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use crate::message::{Body, Message, PeerId, Standing, State, Status, VERSION, Waiting, small};
use crate::peers::{Heard, Peer, mix};
use crate::queue::Rank;
use crate::{Action, Class, Recipient, Scheduler};

/// The peers that are asked at once.
pub(crate) const FAN_OUT: usize = 4;
/// A peer remembers an ask, so these only repeat it. With no engine, a worker must hear back sooner.
const ASK_EVERY: Duration = Duration::from_secs(1);
const ASK_EVERY_WITH_NO_ENGINE: Duration = Duration::from_millis(150);
/// A peer that was thought to have room, and has not answered by then, has none.
const ASK_NEXT_AFTER: Duration = Duration::from_millis(20);
/// The pause between broadcasts, for each peer and at least: with news, and without.
const NEWS_PAUSE: (Duration, Duration) = (Duration::from_millis(25), Duration::from_millis(100));
const IDLE_PAUSE: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(1));
const MISSED_BROADCASTS: u32 = 5;
/// Waiting jobs are news once the peers that were asked have not helped for this long.
const NEWS_AFTER: Duration = Duration::from_millis(100);

pub(crate) struct Gossip {
    seq: u64,
    started: Instant,
    last_broadcast: Option<Broadcast>,
    /// Set while jobs wait that could move.
    asking: Option<Asking>,
}

#[derive(Clone, Copy)]
struct Broadcast {
    at: Instant,
    state: State,
    /// Of the first job that waited.
    class: Option<Class>,
}

#[derive(Clone, Copy)]
struct Asking {
    /// The first job for a worker of this fingerprint, and for any other.
    firsts: [Option<Rank>; 2],
    /// Since when jobs of that class have waited.
    since: Instant,
    next: Instant,
    /// When peers that are thought to be full are asked next.
    next_blind: Instant,
}

/// How promising a peer is to ask. The greatest is asked first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Prospect {
    has_room: bool,
    has_free_slot: bool,
    is_serving: bool,
}

impl Gossip {
    pub fn new(started: Instant) -> Self {
        Self { seq: 0, started, last_broadcast: None, asking: None }
    }
}

impl Scheduler {
    /// Takes a message's status. Returns whether its sender is a peer.
    pub(crate) fn hear(&mut self, message: &Message) -> bool {
        if message.from == self.config.id || message.version != VERSION {
            return false;
        }
        match self.peers.hear(message, self.now) {
            Heard::Stranger => self.send(message.from, Body::Status),
            Heard::Known => {}
            Heard::NoRoom => return false,
        }
        true
    }

    pub(crate) fn on_status(&mut self, from: PeerId) {
        let Some(peer) = self.peers.get(from) else { return };
        let (status, has_room) = (peer.status, self.prospect(peer).is_some_and(|it| it.has_room));
        if let Some(asking) = self.gossip.asking.as_mut().filter(|_| has_room) {
            asking.next = self.now;
        }
        // Its jobs may wait only while it hears from a worker that could run them.
        if status.state != State::Serving && status.waiting.is_some() && self.is_serving() {
            self.send(from, Body::Status);
        }
    }

    pub(crate) fn gossip(&mut self) {
        let now = self.now;
        let firsts =
            [true, false].map(|with_pinned| Some(self.queue.first_for_peer(with_pinned)?.0));
        self.gossip.asking = firsts[0].map(|_| {
            let anew = Asking { firsts, since: now, next: now, next_blind: now };
            let Some(asking) = self.gossip.asking else { return anew };
            // A peer that expects too much finds out by its grant. One that expects too little can't.
            let is_better = |beats: fn(Rank, Rank) -> bool| {
                let mut pairs = firsts.into_iter().zip(asking.firsts);
                pairs.any(|(new, old)| new.is_some_and(|new| old.is_none_or(|old| beats(new, old))))
            };
            if is_better(|new, old| new.class < old.class) {
                anew
            } else if is_better(|new, old| new < old) {
                Asking { since: asking.since, ..anew }
            } else {
                Asking { firsts, ..asking }
            }
        });
        if let Some(asking) = self.gossip.asking.filter(|asking| asking.next <= now) {
            self.gossip.asking = Some(self.ask(asking));
        }
        if self.next_broadcast() <= now {
            self.peers.forget_silent(now, self.pause(IDLE_PAUSE) * MISSED_BROADCASTS);
            self.gossip.last_broadcast =
                Some(Broadcast { at: now, state: self.state(), class: self.first_class() });
            self.outbox.push((Recipient::All, Body::Status));
        }
    }

    /// Makes the next event ask again.
    pub(crate) fn ask_anew(&mut self) {
        self.gossip.asking = None;
    }

    pub(crate) fn next_gossip(&self) -> Instant {
        let broadcast = self.next_broadcast();
        self.gossip.asking.map_or(broadcast, |asking| asking.next.min(broadcast))
    }

    pub(crate) fn flush_outbox(&mut self) {
        if self.outbox.is_empty() {
            return;
        }
        let (from, status) = (self.config.id, self.status());
        for (recipient, body) in self.outbox.drain(..) {
            self.gossip.seq += 1;
            let message = Message { version: VERSION, from, seq: self.gossip.seq, status, body };
            self.actions.push_back(match recipient {
                Recipient::All => Action::Broadcast(message),
                Recipient::Peer(peer) => Action::Send(peer, message),
                Recipient::WithJob(peer, job) => Action::Move(job, peer, message),
            });
        }
    }

    pub(crate) fn load(&self) -> usize {
        self.slots.live() + self.queue.live()
    }

    /// Asks as many peers with room as jobs wait, or else those that were asked longest ago.
    fn ask(&mut self, asking: Asking) -> Asking {
        let (now, salt) = (self.now, self.config.id.0 ^ self.gossip.seq);
        let mut peers = Vec::from_iter(self.peers.iter().filter_map(|(id, peer)| {
            Some((Reverse(self.prospect(peer)?), peer.asked, mix(id.0 ^ salt), id))
        }));
        if peers.len() > FAN_OUT {
            peers.select_nth_unstable(FAN_OUT);
            peers.truncate(FAN_OUT);
        }
        peers.sort_unstable();
        let with_room = peers.iter().filter(|(Reverse(prospect), ..)| prospect.has_room).count();
        let waiting = self.queue.first_for_peer(true).map_or(0, |(.., count)| count);
        let again =
            now + if self.engine_lost_at.is_some() { ASK_EVERY_WITH_NO_ENGINE } else { ASK_EVERY };
        let (count, asking) = match with_room {
            0 if now < asking.next_blind => (0, Asking { next: asking.next_blind, ..asking }),
            0 => (FAN_OUT, Asking { next: again, next_blind: again, ..asking }),
            _ => (with_room.min(waiting), Asking { next: now + ASK_NEXT_AFTER, ..asking }),
        };
        for (.., id) in peers.into_iter().take(count) {
            // Until it says otherwise, so that the next ask goes to another.
            self.peers.change(id, |peer| {
                (peer.asked, peer.status.free, peer.status.room) = (Some(now), 0, 0);
            });
            self.send(id, Body::Status);
        }
        asking
    }

    /// `None` if the peer could run none of the jobs that wait here.
    fn prospect(&self, peer: &Peer) -> Option<Prospect> {
        let Status { fingerprint, free, room, .. } = peer.status;
        let (first, ..) = self.queue.first_for_peer(fingerprint == self.config.fingerprint)?;
        let room = if first.class.is_spare { free } else { room };
        Some(Prospect {
            has_room: room > 0,
            has_free_slot: free > 0,
            is_serving: peer.is_serving(),
        })
    }

    fn next_broadcast(&self) -> Instant {
        let Some(Broadcast { at: last, state, class }) = self.gossip.last_broadcast else {
            return self.gossip.started;
        };
        let (soon, late) = (last + self.pause(NEWS_PAUSE), last + self.pause(IDLE_PAUSE));
        // Or every peer would find out by a grant of its own.
        let has_gone =
            class.is_some_and(|told| self.first_class().is_none_or(|first| first > told));
        match self.gossip.asking {
            _ if state != self.state() || has_gone => soon,
            Some(asking) if asking.since >= last => (asking.since + NEWS_AFTER).clamp(soon, late),
            _ => late,
        }
    }

    fn first_class(&self) -> Option<Class> {
        self.gossip.asking?.firsts[0].map(|first| first.class)
    }

    fn pause(&self, (for_each, least): (Duration, Duration)) -> Duration {
        least.max(for_each * small(self.peers.len()))
    }

    fn state(&self) -> State {
        match self.engine_lost_at {
            _ if self.is_draining => State::Draining,
            Some(_) => State::NoEngine,
            None => State::Serving,
        }
    }

    fn status(&self) -> Status {
        let room = |is_spare| if self.is_serving() { small(self.slots.room(is_spare)) } else { 0 };
        let waiting = |with_pinned| {
            let (first, _, count) = self.queue.first_for_peer(with_pinned)?;
            Some(Waiting { count: small(count), first: Standing::of(first, self.now) })
        };
        Status {
            state: self.state(),
            fingerprint: self.config.fingerprint,
            affinity: !self.config.affinity_wait.is_zero(),
            slots: small(self.config.slots),
            load: small(self.load()),
            free: room(true),
            room: room(false),
            waiting: waiting(true),
            waiting_unpinned: waiting(false),
        }
    }
}
