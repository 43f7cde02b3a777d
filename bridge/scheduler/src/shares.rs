//! How far each flow is above or below its share of the slots.
//!
//! Each worker divides its own slots by weight among the flows that wait anywhere, so the shares of
//! the whole fleet come out right with nobody to count them. A small fleet counts all its calls.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::peers::Peer;
use crate::{Flow, Scheduler};

/// For each peer, and at least.
const SETTLE_PAUSE: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(10));
/// What a flow has had in the past counts as this many calls at most.
const MAX_LEAD: f64 = 3.0;
/// A long call is forgotten after this many times its length.
const MEMORY_IN_CALLS: u32 = 16;

pub(crate) struct Shares {
    /// The slot-seconds that a flow has had beyond the least served one that waits, by weight. A
    /// share is seldom a whole number of slots, and this makes it right over time.
    leads: BTreeMap<Flow, f64>,
    pub longest_call: Duration,
    /// The lead that counts as one call: the longest call of all that are counted, in seconds.
    horizon: f64,
    settled: Instant,
}

/// Calls for each unit of weight. The flow with the least is the furthest below its share.
pub(crate) struct Usage(BTreeMap<Flow, f64>);

impl Shares {
    pub fn new(now: Instant) -> Self {
        Self { leads: BTreeMap::new(), longest_call: Duration::ZERO, horizon: 1.0, settled: now }
    }
}

impl Usage {
    pub fn of(&self, flow: Flow) -> f64 {
        self.0.get(&flow).copied().unwrap_or(0.0)
    }
}

impl Scheduler {
    pub(crate) fn usage(&self) -> Usage {
        let Shares { leads, horizon, .. } = &self.shares;
        let mut usage = BTreeMap::from_iter(leads.iter().map(|(flow, it)| (*flow, it / horizon)));
        // An open grant adds to no lead, but counts here, or one flow would get every grant.
        for (flow, calls) in self.weighted_calls().chain(self.weigh(self.slots.awaited())) {
            *usage.entry(flow).or_default() += calls;
        }
        Usage(usage)
    }

    /// Counts the time since the last event. Only flows that wait hold the others' leads up, so
    /// one that is away saves up nothing.
    pub(crate) fn settle_shares(&mut self) {
        let time = self.now - self.shares.settled;
        if time < self.pause(SETTLE_PAUSE) {
            return;
        }
        let oldest = self.slots.first_start().map_or(Duration::ZERO, |start| self.now - start);
        let longest_call =
            oldest.max(self.shares.longest_call.saturating_sub(time / MEMORY_IN_CALLS));
        let told =
            self.counted_peers().map(|it| Duration::from_millis(it.status.longest_call_ms.into()));
        let horizon = told.fold(longest_call.max(SETTLE_PAUSE.1), Duration::max).as_secs_f64();
        let mut leads = std::mem::take(&mut self.shares.leads);
        for (flow, calls) in self.weighted_calls() {
            *leads.entry(flow).or_default() += calls * time.as_secs_f64();
        }
        let mut floors = [f64::INFINITY; 2];
        let own = self.queue.firsts(self.slots.may_add_row()).map(|(flow, _)| flow);
        for flow in own.chain(self.wants().map(|(flow, ..)| flow)) {
            let floor = &mut floors[usize::from(flow.is_spare)];
            *floor = floor.min(leads.get(&flow).copied().unwrap_or(0.0));
        }
        leads.retain(|flow, lead| {
            let most = MAX_LEAD * horizon / self.policy.rules(flow.tenant).weight;
            *lead = (*lead - floors[usize::from(flow.is_spare)]).min(most);
            *lead > 0.0
        });
        self.shares = Shares { leads, longest_call, horizon, settled: self.now };
    }

    /// Whether some job waits for a slot, and more than one tenant is at work.
    pub(crate) fn is_contended(&self) -> bool {
        let own = self.queue.firsts(true).map(|(flow, _)| flow);
        let mut waiting = own.chain(self.wants().map(|(flow, ..)| flow));
        let Some(first) = waiting.next() else { return false };
        let running = self.weighted_calls().map(|(flow, _)| flow);
        waiting.chain(running).any(|flow| flow.tenant != first.tenant)
    }

    /// In a large fleet their calls would be old news, and to act on that would make shares swing.
    fn counted_peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().take_while(|_| self.is_small_fleet()).map(|(_, peer)| peer)
    }

    /// A flow may come more than once.
    fn weighted_calls(&self) -> impl Iterator<Item = (Flow, f64)> {
        let theirs = self.counted_peers().map(|peer| &peer.calls);
        theirs.chain([self.slots.calls()]).flat_map(|calls| self.weigh(calls))
    }

    fn weigh(&self, slots: &BTreeMap<Flow, u32>) -> impl Iterator<Item = (Flow, f64)> {
        let weight = |flow: Flow| self.policy.rules(flow.tenant).weight;
        slots.iter().map(move |(&flow, &count)| (flow, f64::from(count) / weight(flow)))
    }
}
