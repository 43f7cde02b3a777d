//! Where and when each job runs. Every worker has one [`Scheduler`], and none of them leads.
//!
//! It is a state machine with no I/O and no clock. Its owner tells it what happened with
//! [`Scheduler::handle`], does all that [`Scheduler::poll_action`] then gives, and sends
//! [`Event::Timeout`] at [`Scheduler::poll_timeout`].
//!
//! A job looks for the worker that has its prefix (`placement`), waits in a `queue`, and gets one of
//! the `slots` (`dispatch`): here, or at one of the `peers`, which hears of it (`gossip`), `grants`
//! it one, and gets it by a `handover`. If it can't, it is refused (`shedding`).
//!
//! Tenants get the slots by their `shares`, of which moves may `waste` only a little. One with limits
//! also needs `quota`, and waits at one of the `gates` for `permits`.

mod directory;
mod dispatch;
mod event;
mod gates;
mod gossip;
mod grants;
mod handover;
pub mod message;
mod peers;
mod permits;
mod placement;
mod queue;
mod quota;
mod rules;
mod shares;
mod shedding;
mod slots;
mod waste;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::time::{Duration, Instant};

pub use event::{Action, Class, Event, GivesWay, JobId, Movable, Refusal, Ticket};
use gates::Gates;
use gossip::Gossip;
use grants::Grants;
use handover::Outgoing;
use message::{Body, GrantId, PeerId};
use peers::Peers;
use permits::Permits;
pub use placement::MIN_PREFIX_BYTES;
use placement::Placement;
use queue::{Entry, Queue};
use quota::Quota;
pub use rules::{Flow, Policy, Rules, TenantId};
use shares::Shares;
use shedding::Shedding;
use slots::Slots;
use waste::Waste;

#[derive(Clone, Debug)]
pub struct Config {
    /// New for each process.
    pub id: PeerId,
    /// A hash of the model's fingerprint.
    pub fingerprint: u64,
    /// A hash of its site's name.
    pub site: u64,
    pub slots: usize,
    /// How many of them batch rows may take.
    pub batch_slots: usize,
    pub max_queue: usize,
    /// How long a job waits for a peer to say who has its prefix. Zero is no affinity among workers.
    pub affinity_wait: Duration,
}

/// What a scheduler holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    /// Taken, or kept for a job that is on its way.
    pub slots_busy: usize,
    /// Jobs that peers have been asked to send.
    pub incoming: usize,
    pub peers: usize,
}

pub struct Scheduler {
    config: Config,
    policy: Policy,
    /// The time of the event that is being handled.
    now: Instant,
    engine_lost_at: Option<Instant>,
    engine_pressure: usize,
    is_draining: bool,
    /// How many grants in a row peers have declined, and since when.
    declines: Option<(usize, Instant)>,
    queue: Queue,
    slots: Slots,
    peers: Peers,
    gossip: Gossip,
    grants: Grants,
    outgoing: BTreeMap<JobId, Outgoing>,
    placement: Placement,
    shedding: Shedding,
    shares: Shares,
    waste: Waste,
    gates: Gates,
    permits: Permits,
    quota: Quota,
    /// All are short, so none is ever cancelled: one whose cause has gone does nothing.
    timers: BinaryHeap<Reverse<(Instant, Timer)>>,
    /// Sent once the event is handled, so that each message has the status that results from it.
    outbox: Vec<(Recipient, Body)>,
    /// What it has sent to itself, as a tenant's home or to it.
    to_self: VecDeque<Body>,
    actions: VecDeque<Action>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Search(JobId),
    Hold(GrantId),
    Recall(JobId),
    Overflow(JobId),
    EngineCheck,
    Dispatch,
    Tick,
    Gate(TenantId),
    Overlap(TenantId, JobId),
    Spent,
    Placeholder(JobId),
}

enum Recipient {
    All,
    Peer(PeerId),
    /// The message goes with this job.
    WithJob(PeerId, JobId),
}

impl Scheduler {
    pub fn new(config: Config, now: Instant) -> Self {
        Self {
            now,
            policy: Policy::default(),
            engine_lost_at: None,
            engine_pressure: 0,
            is_draining: false,
            declines: None,
            queue: Queue::default(),
            slots: Slots::new(config.slots, config.batch_slots),
            peers: Peers::new(now),
            gossip: Gossip::new(now),
            grants: Grants::default(),
            outgoing: BTreeMap::new(),
            placement: Placement::default(),
            shedding: Shedding::new(now),
            shares: Shares::new(now),
            waste: Waste::default(),
            gates: Gates::default(),
            permits: Permits::default(),
            quota: Quota::new(now),
            to_self: VecDeque::new(),
            timers: BinaryHeap::new(),
            outbox: Vec::new(),
            actions: VecDeque::new(),
            config,
        }
    }

    pub fn handle(&mut self, now: Instant, event: Event) {
        self.waste.count(&self.slots, now - self.now);
        self.now = now;
        self.settle_shares();
        match event {
            Event::Arrived(job, ticket) => self.on_arrival(job, Entry::new(ticket, now)),
            Event::RowWaits(job, tenant) => self.on_arrival(job, Entry::placeholder(tenant, now)),
            Event::Offered(job, message) => self.on_offer(job, &message),
            Event::Began(job, gives_way) => self.slots.set_gives_way(job, gives_way),
            Event::Ended(job) => self.on_end(job),
            Event::Measured { time, tokens } => self.shedding.measure(time, tokens),
            Event::Spent(tenant, tokens) => self.on_spent(tenant, tokens),
            Event::Policy(policy) => {
                self.policy = policy;
                self.regate();
            }
            Event::Received(message) if self.receive(&message) => {
                self.on_message(message.from, message.body)
            }
            Event::Received(_) => {}
            Event::Unreachable(peer) => self.on_unreachable(peer),
            Event::EngineHealth(is_healthy) => self.on_engine_health(is_healthy),
            Event::EnginePressure(calls) => self.engine_pressure = calls,
            Event::Evicted(prefix, kept) => self.on_evicted(&prefix, kept),
            Event::Drain => self.is_draining = true,
            Event::Timeout => self.on_timeout(),
        }
        loop {
            self.dispatch();
            self.send_reports();
            let Some(body) = self.to_self.pop_front() else { break };
            self.on_message(self.config.id, body);
        }
        self.bound_queue();
        self.gossip();
        self.flush_outbox();
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn poll_timeout(&self) -> Instant {
        let next = self.next_gossip();
        self.timers.peek().map_or(next, |Reverse((at, _))| next.min(*at))
    }

    pub fn holdings(&self) -> Holdings {
        Holdings {
            slots_busy: self.config.slots - self.slots.room(true),
            incoming: self.grants.incoming(),
            peers: self.peers.len(),
        }
    }

    /// The slots that each flow has.
    pub fn calls(&self) -> &BTreeMap<Flow, u32> {
        self.slots.calls()
    }

    fn is_serving(&self) -> bool {
        self.engine_lost_at.is_none() && !self.is_draining
    }

    fn on_arrival(&mut self, job: JobId, entry: Entry) {
        let ticket = &entry.ticket;
        if self.slots.is_placeholder(job) && self.engine_lost_at.is_none() {
            return self.start(job, entry);
        }
        self.slots.release(job);
        if let Some(has_prefix) = self.take_expected(job) {
            self.enqueue(job, Entry { has_moved: true, ..entry }, has_prefix);
        } else if let Some(retry_after) = self.quota_wait(&entry) {
            self.refuse(job, Refusal::OverQuota { retry_after });
        } else if ticket.movable.is_some() && self.has_too_many_tenants(ticket.tenant) {
            self.queue.insert(job, entry);
            self.turn_away(job);
        } else {
            self.place(job, entry);
        }
    }

    /// `has_prefix` says that this worker has the job's prefix cached, and most others don't.
    fn enqueue(&mut self, job: JobId, mut entry: Entry, has_prefix: bool) {
        if has_prefix {
            entry.head_start = self.shedding.head_start();
        }
        entry.is_gated = self.needs_permit(job, entry.ticket.tenant);
        if entry.is_gated {
            self.touch_gate(entry.ticket.tenant);
        }
        self.note_entry(job, &entry);
        self.queue.insert(job, entry);
        self.watch_engine();
    }

    /// For a job that has lost its permit, or needs none any more.
    fn requeue(&mut self, job: JobId) {
        if let Some(entry) = self.queue.remove(job) {
            self.enqueue(job, entry, false);
        }
    }

    /// The job is in one place at most.
    fn on_end(&mut self, job: JobId) {
        self.slots.release(job);
        self.queue.remove(job);
        self.placement.forget(job);
        self.take_expected(job);
        self.abandon_handover(job);
        self.release_permit(job);
    }

    fn on_message(&mut self, from: PeerId, body: Body) {
        match body {
            Body::Status => self.on_status(from),
            Body::Lookup { job, prefix } => self.on_lookup(from, job, &prefix),
            Body::Holders { job, holders } => self.on_holders(from, job, &holders),
            Body::Dropped { marks } => self.placement.directory.forget(from, &marks),
            Body::Holds { prefix } => self.placement.directory.record(from, &prefix),
            Body::Claim(claim) => self.on_claim(from, claim),
            Body::Busy { job } => self.on_busy(from, job),
            Body::Grant { grant, flow, job, bar } => self.on_grant(from, (grant, flow), job, bar),
            Body::Decline { grant } if self.withdraw_grant(from, grant) => self.note_decline(),
            Body::Decline { .. } => {}
            Body::Taken { grant, job } => self.on_verdict(from, grant, job, true),
            Body::Recall { grant, job } => self.on_recall(from, grant, job),
            Body::Returned { grant, job } => self.on_verdict(from, grant, job, false),
            Body::Report(report) => self.on_report(from, report),
            Body::Permit { tenant, report, upto } => self.on_permit(tenant, report, upto as usize),
            Body::Spent { tokens } => {
                tokens.into_iter().for_each(|(tenant, tokens)| _ = self.spend(tenant, tokens));
            }
            Body::Window { tenant, steps, debt } => self.on_window(tenant, &steps, debt),
            // It counts only with its job, as `Event::Offered`.
            Body::Job { .. } => {}
        }
    }

    fn on_unreachable(&mut self, peer: PeerId) {
        self.peers.remove(peer, self.now);
        self.leave_home(peer);
        self.permits.forget(peer);
        self.end_searches_at(peer);
        self.end_handovers_with(peer);
        self.end_holds_for(peer);
    }

    fn on_engine_health(&mut self, is_healthy: bool) {
        self.engine_lost_at = (!is_healthy).then(|| self.engine_lost_at.unwrap_or(self.now));
        self.watch_engine();
        self.ask_anew();
    }

    fn on_timeout(&mut self) {
        while let Some(&Reverse((at, timer))) = self.timers.peek()
            && at <= self.now
        {
            self.timers.pop();
            match timer {
                Timer::Search(job) => self.on_search_timeout(job),
                Timer::Hold(grant) => self.on_hold_timeout(grant),
                Timer::Recall(job) => self.on_recall_timeout(job),
                Timer::Overflow(job) => self.on_overflow_timeout(job),
                Timer::EngineCheck => self.check_engine(),
                Timer::Dispatch => {}
                Timer::Tick => self.on_tick(),
                Timer::Gate(tenant) => _ = self.touch_gate(tenant),
                Timer::Overlap(tenant, job) => _ = self.touch_gate(tenant).remove(&job),
                Timer::Spent => self.send_spent(),
                Timer::Placeholder(job) if self.slots.is_placeholder(job) => self.on_end(job),
                Timer::Placeholder(_) => {}
            }
        }
        self.grants.expire(self.now);
    }

    fn set_timer(&mut self, after: Duration, timer: Timer) {
        self.timers.push(Reverse((self.now + after, timer)));
    }

    fn send(&mut self, to: PeerId, body: Body) {
        match to == self.config.id {
            true => self.to_self.push_back(body),
            false => self.outbox.push((Recipient::Peer(to), body)),
        }
    }

    fn refuse(&mut self, job: JobId, refusal: Refusal) {
        self.queue.remove(job);
        self.release_permit(job);
        self.actions.push_back(Action::Refuse(job, refusal));
    }
}
