//! How peers learn of this worker, and of the jobs that wait here.
//!
//! A worker asks a few peers for slots, whatever the fleet's size. It also tells all of them how it
//! stands, but the less often the more there are, so that each hears a fixed number a second.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::message::{
    Body, FlowStatus, Message, PeerId, Standing, State, Status, VERSION, Waiting, small,
};
use crate::peers::{Heard, Peer, mix};
use crate::queue::Entry;
use crate::{Action, Class, Flow, JobId, Recipient, Scheduler};

/// The peers that are asked at once.
pub(crate) const FAN_OUT: usize = 4;
/// A peer remembers an ask, so these only repeat it. With no engine, a worker must hear back sooner.
const ASK_EVERY: Duration = Duration::from_secs(1);
const ASK_EVERY_WITH_NO_ENGINE: Duration = Duration::from_millis(150);
/// A peer that was thought to have room, and has not answered by then, has none.
const ASK_NEXT_AFTER: Duration = Duration::from_millis(20);
/// One at this site has this long before a job goes to another site, since it may only be busy.
const NEAR_ANSWER_TIME: Duration = Duration::from_millis(250);
/// The pause between broadcasts, for each peer and at least: with news, and without.
const NEWS_PAUSE: (Duration, Duration) = (Duration::from_millis(25), Duration::from_millis(100));
const IDLE_PAUSE: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(1));
const MISSED_BROADCASTS: u32 = 5;
/// Waiting jobs are news once the peers that were asked have not helped for this long.
const NEWS_AFTER: Duration = Duration::from_millis(100);
/// While tenants compete in a small fleet, each worker tells of a change in its calls this soon.
const CALLS_PAUSE: Duration = Duration::from_millis(2);
/// The flows in any message, and in one that is about them.
const FEW_FLOWS: usize = 4;
pub(crate) const MAX_FLOWS: usize = 64;

pub(crate) struct Gossip {
    seq: u64,
    started: Instant,
    last_broadcast: Option<Broadcast>,
    /// Set while jobs wait that could move.
    asking: Option<Asking>,
    /// The jobs that this event has put first in their flow, and whether that was by class.
    overtakers: Vec<(JobId, bool)>,
}

struct Broadcast {
    at: Instant,
    state: State,
    /// Of each flow's first job that waited.
    classes: Vec<(Flow, Class)>,
    calls: BTreeMap<Flow, u32>,
}

#[derive(Clone, Copy)]
struct Asking {
    /// When a flow last began to wait, or got a job of a better class.
    since: Instant,
    next: Instant,
    /// When peers that are thought to be full are asked next.
    next_blind: Instant,
}

/// How promising a peer is to ask. The greatest is asked first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Prospect {
    has_room: bool,
    /// It has room, and is at this worker's site.
    is_near: bool,
    has_free_slot: bool,
    is_serving: bool,
}

impl Gossip {
    pub fn new(started: Instant) -> Self {
        Self { seq: 0, started, last_broadcast: None, asking: None, overtakers: Vec::new() }
    }
}

impl Scheduler {
    /// Takes a message's status. Returns whether its sender is a peer.
    pub(crate) fn receive(&mut self, message: &Message) -> bool {
        if message.from == self.config.id || message.version != VERSION {
            return false;
        }
        match self.peers.receive(message, self.config.fingerprint, self.now) {
            Heard::Stranger => {
                self.send(message.from, Body::Status);
                self.send_windows(message.from);
            }
            Heard::Known => {}
            Heard::NoRoom => return false,
        }
        true
    }

    pub(crate) fn on_status(&mut self, from: PeerId) {
        let Some(peer) = self.peers.get(from) else { return };
        let has_room = self.prospect(peer).is_some_and(|it| it.has_room);
        // Its jobs may wait only while it hears from a worker that could run them.
        let needs_hope = !peer.is_serving() && self.is_serving();
        // They go to another site once this one has no room. While jobs wait here, an answer would
        // be an ask, and be answered in turn.
        let is_near = |peer: &Peer| peer.status.site == self.config.site;
        let needs_answer = || {
            self.gossip.asking.is_none()
                && self.status().free == 0
                && is_near(peer)
                && !self.peers.iter().all(|(_, it)| is_near(it))
        };
        if peer.is_asking && (needs_hope || needs_answer()) {
            self.send(from, Body::Status);
        }
        if let Some(asking) = self.gossip.asking.as_mut().filter(|_| has_room) {
            asking.next = self.now;
        }
    }

    /// A peer that expects too much finds out by its grant. One that expects too little can't, so
    /// it is told of a job that is about to go first in its flow.
    pub(crate) fn note_entry(&mut self, job: JobId, entry: &Entry) {
        let Some(movable) = entry.ticket.movable.filter(|_| !entry.is_gated) else { return };
        let new = entry.rank_elsewhere();
        let old = self.queue.first_for_peer(entry.ticket.flow(), movable.is_pinned).map(|it| it.0);
        if old.is_none_or(|old| new < old) {
            self.gossip.overtakers.push((job, old.is_none_or(|old| new.class < old.class)));
        }
    }

    pub(crate) fn gossip(&mut self) {
        let now = self.now;
        let overtakers = self.gossip.overtakers.drain(..);
        let news = overtakers.filter_map(|(job, by_class)| self.queue.get(job).map(|_| by_class));
        let anew = Asking { since: now, next: now, next_blind: now };
        self.gossip.asking = match (news.max(), self.gossip.asking) {
            _ if self.queue.count_for_peer(true) == [0, 0] => None,
            (None, Some(asking)) => Some(asking),
            (Some(false), Some(asking)) => Some(Asking { since: asking.since, ..anew }),
            _ => Some(anew),
        };
        if let Some(asking) = self.gossip.asking.filter(|asking| asking.next <= now) {
            self.gossip.asking = Some(self.ask(asking));
        }
        if self.next_broadcast() <= now {
            self.peers.forget_silent(now, self.pause(IDLE_PAUSE) * MISSED_BROADCASTS);
            let flows = self.flows().into_iter();
            let classes = flows.filter_map(|it| Some((it.flow, it.waiting?.first.class))).collect();
            let (state, calls) = (self.state(), self.slots.calls().clone());
            self.gossip.last_broadcast = Some(Broadcast { at: now, state, classes, calls });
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
        let (from, status, are_few) = (self.config.id, self.status(), !self.has_many_flows());
        let has_flows =
            |body: &Body| are_few || matches!(body, Body::Status | Body::Decline { .. });
        let flows = self.outbox.iter().any(|(_, body)| has_flows(body)).then(|| self.flows());
        for (recipient, body) in self.outbox.drain(..) {
            self.gossip.seq += 1;
            let flows = flows.as_ref().filter(|_| has_flows(&body)).cloned();
            let message =
                Message { version: VERSION, from, seq: self.gossip.seq, status, flows, body };
            self.actions.push_back(match recipient {
                Recipient::All => Action::Broadcast(message),
                Recipient::Peer(peer) => Action::Send(peer, message),
                Recipient::WithJob(peer, job) => Action::Move(job, peer, message),
            });
        }
    }

    pub(crate) fn has_many_flows(&self) -> bool {
        let calls = self.slots.calls();
        let waiting = self.queue.firsts(false).filter(|(flow, _)| !calls.contains_key(flow));
        calls.len() + waiting.take(FEW_FLOWS + 1).count() > FEW_FLOWS
    }

    pub(crate) fn load(&self) -> usize {
        (self.slots.live() + self.queue.live()).saturating_add(self.engine_pressure)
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
        let waiting = self.queue.count_for_peer(true).iter().sum();
        let again =
            now + if self.engine_lost_at.is_some() { ASK_EVERY_WITH_NO_ENGINE } else { ASK_EVERY };
        let (count, asking) = match with_room {
            0 if now < asking.next_blind => (0, Asking { next: asking.next_blind, ..asking }),
            0 => (FAN_OUT, Asking { next: again, next_blind: again, ..asking }),
            _ => (with_room.min(waiting), Asking { next: now + ASK_NEXT_AFTER, ..asking }),
        };
        for (Reverse(prospect), .., id) in peers.into_iter().take(count) {
            // Until it says otherwise, so that the next ask goes to another.
            self.peers.change(id, |peer| {
                (peer.asked, peer.status.free, peer.status.room) = (Some(now), 0, 0);
                if prospect.is_near {
                    peer.answer_due = Some(now + NEAR_ANSWER_TIME);
                }
            });
            self.send(id, Body::Status);
        }
        asking
    }

    /// Whether a peer at this worker's site has room for the jobs that wait here, or may still say so.
    pub(crate) fn has_room_nearby(&self) -> bool {
        self.peers.iter().any(|(_, peer)| {
            peer.answer_due > Some(self.now) || self.prospect(peer).is_some_and(|it| it.is_near)
        })
    }

    /// `None` if the peer could run none of the jobs that wait here.
    fn prospect(&self, peer: &Peer) -> Option<Prospect> {
        let Status { fingerprint, site, free, room, .. } = peer.status;
        let room = match self.queue.count_for_peer(fingerprint == self.config.fingerprint) {
            [0, 0] => return None,
            [0, _] => free,
            _ => room,
        };
        Some(Prospect {
            has_room: room > 0,
            is_near: room > 0 && site == self.config.site,
            has_free_slot: free > 0,
            is_serving: peer.is_serving(),
        })
    }

    fn next_broadcast(&self) -> Instant {
        let Some(Broadcast { at: last, state, ref classes, ref calls }) =
            self.gossip.last_broadcast
        else {
            return self.gossip.started;
        };
        let (soon, late) = (last + self.pause(NEWS_PAUSE), last + self.pause(IDLE_PAUSE));
        // Or every peer would find out by a grant of its own.
        let has_gone = classes.iter().any(|&(flow, told)| {
            self.queue.first_for_peer(flow, true).is_none_or(|(first, ..)| first.class > told)
        });
        match self.gossip.asking {
            _ if self.is_small_fleet() && calls != self.slots.calls() && self.is_contended() => {
                last + CALLS_PAUSE
            }
            _ if state != self.state() || has_gone => soon,
            Some(asking) if asking.since >= last => (asking.since + NEWS_AFTER).clamp(soon, late),
            _ => late,
        }
    }

    pub(crate) fn pause(&self, (for_each, least): (Duration, Duration)) -> Duration {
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
        Status {
            state: self.state(),
            fingerprint: self.config.fingerprint,
            site: self.config.site,
            affinity: !self.config.affinity_wait.is_zero(),
            slots: small(self.config.slots),
            load: small(self.load()),
            free: room(true),
            room: room(false),
            longest_call_ms: small(self.shares.longest_call.as_millis()),
        }
    }

    /// If they are too many, those that wait and are furthest below their share.
    fn flows(&self) -> Vec<FlowStatus> {
        let calls = self.slots.calls();
        let running = calls.keys().copied().take_while(|_| self.is_small_fleet());
        let flows = BTreeSet::from_iter(self.queue.firsts(false).map(|it| it.0).chain(running));
        let mut flows = Vec::from_iter(flows.into_iter().map(|flow| {
            let [waiting, waiting_unpinned] = [true, false].map(|with_pinned| {
                let (first, _, count) = self.queue.first_for_peer(flow, with_pinned)?;
                Some(Waiting { count: small(count), first: Standing::of(first, self.now) })
            });
            FlowStatus { flow, calls: *calls.get(&flow).unwrap_or(&0), waiting, waiting_unpinned }
        }));
        if flows.len() > MAX_FLOWS {
            let usage = self.usage();
            let tier = |it: &FlowStatus| (it.waiting.is_none(), it.flow.is_spare);
            flows.select_nth_unstable_by(MAX_FLOWS, |a, b| {
                tier(a).cmp(&tier(b)).then_with(|| usage.of(a.flow).total_cmp(&usage.of(b.flow)))
            });
            flows.truncate(MAX_FLOWS);
        }
        flows
    }
}
