//! Who gets the next slot: the flow that is furthest below its share, and of that the first job in
//! this worker's queue, or a better one at a peer.

use std::cell::LazyCell;
use std::cmp::Ordering::Equal;
use std::time::{Duration, Instant};

use crate::gossip::FAN_OUT;
use crate::message::{PeerId, Standing};
use crate::queue::{Entry, Rank};
use crate::{Action, Flow, GivesWay, JobId, Refusal, Scheduler, Timer};

/// A peer's job must be this much older to go first, since ages are not exact and a move has a cost.
const AGE_MARGIN: Duration = Duration::from_millis(25);
/// In a large fleet, after so many declined grants a peer's job no longer goes before this worker's
/// own for its age. Once they have taken this long, it does not for its class either.
const MAX_DECLINES: usize = 2;
const MAX_DECLINE_TIME: Duration = Duration::from_millis(200);
/// How long a live job tries for a peer's free slot before it has a call here give way.
const PAUSE_AFTER: Duration = Duration::from_millis(20);
/// How long a placeholder has its slot, so that a batch whose stream is stuck keeps none from others.
const FETCH_TIME: Duration = Duration::from_secs(2);

impl Scheduler {
    pub(crate) fn dispatch(&mut self) {
        loop {
            self.keep_promises();
            if self.engine_lost_at.is_some() || self.slots.room(false) == 0 || !self.give_slot() {
                break;
            }
        }
        self.declines.take_if(|_| !self.slots.has_reserved());
    }

    pub(crate) fn note_decline(&mut self) {
        self.declines.get_or_insert((0, self.now)).0 += 1;
    }

    /// In a small fleet every worker hears all that the others do.
    pub(crate) fn is_small_fleet(&self) -> bool {
        self.peers.len() <= FAN_OUT
    }

    /// The jobs of peers that could have a slot here: the first of each flow at each peer.
    pub(crate) fn wants(&self) -> impl Iterator<Item = (Flow, Rank, PeerId)> {
        let peers = self.peers.iter().take_while(|_| !self.is_draining);
        peers.flat_map(|(id, peer)| peer.wants(self.now).map(move |(flow, rank)| (flow, rank, id)))
    }

    /// A row has come for the slot of its placeholder, or a job for the slot that it was promised.
    pub(crate) fn start(&mut self, job: JobId, entry: Entry) {
        match entry.is_placeholder {
            true => self.set_timer(FETCH_TIME, Timer::Placeholder(job)),
            false => self.slots.set_gives_way(job, GivesWay::Pausing),
        }
        self.actions.push_back(Action::Start(job));
        if let Some(prefix) = entry.ticket.prefix {
            self.announce(prefix);
        }
    }

    pub(crate) fn give_way(&mut self, call: JobId) {
        if self.slots.is_placeholder(call) {
            self.on_end(call);
        } else if self.slots.pause(call) {
            self.actions.push_back(Action::Pause(call));
        }
    }

    /// Returns whether there may be more to give.
    fn give_slot(&mut self) -> bool {
        // In a large fleet most ages are out of date, and to try them all would cost too much.
        let is_small = self.is_small_fleet();
        let declines = self.declines.filter(|_| !is_small);
        let is_often_declined = declines.is_some_and(|(count, _)| count >= MAX_DECLINES);
        let ignores_age = |flow| is_often_declined || self.waste.is_too_high(flow);
        let ignores_class = declines.is_some_and(|(_, first)| self.now - first >= MAX_DECLINE_TIME);
        let ageless = |rank: Rank| Rank { since: rank.since.max(self.now), ..rank };
        let discounted = |flow, theirs: Rank| {
            let theirs = if ignores_age(flow) { ageless(theirs) } else { theirs };
            Rank { since: theirs.since + AGE_MARGIN, ..theirs }
        };

        let with_rows = self.slots.may_add_row();
        let heeds_peers = !ignores_class || self.queue.firsts(with_rows).next().is_none();
        let wants = || self.wants().take_while(|_| heeds_peers);
        let theirs = wants().map(|(flow, rank, _)| (flow, discounted(flow, rank)));
        let Some(flow) = self.neediest(self.queue.firsts(with_rows).chain(theirs)) else {
            return false;
        };
        if self.slots.room(flow.is_spare) == 0 {
            return false;
        }

        let own = self.queue.first(flow, with_rows);
        let theirs = wants().filter(|want| want.0 == flow).map(|(_, rank, peer)| (rank, peer));
        let [best, second] = least_two(theirs);
        let goes_first = |&(theirs, _): &(Rank, PeerId)| {
            own.is_none_or(|(own, _)| discounted(flow, theirs) < own)
        };
        match (best.filter(goes_first), own) {
            (Some((_, peer)), _) => {
                let is_exact = is_small && !ignores_age(flow);
                let second = second.map(|(rank, _)| if is_exact { rank } else { ageless(rank) });
                let bar = own.map(|(rank, _)| rank).into_iter().chain(second).min();
                self.grant_to_first(peer, flow, bar.map(|bar| Standing::of(bar, self.now)));
                true
            }
            (None, own) => own.is_some_and(|(_, job)| self.promise(job)),
        }
    }

    /// Among equals age times weight decides, so that weights count before anyone has had a slot. A
    /// class never does: that would take from another tenant. A job that still waits for the worker
    /// with its prefix is left to that worker, if there is other work.
    fn neediest(&self, firsts: impl Iterator<Item = (Flow, Rank)>) -> Option<Flow> {
        let usage = LazyCell::new(|| self.usage());
        let wait = |(flow, since): (Flow, Instant)| {
            (self.now - since).as_secs_f64() * self.policy.rules(flow.tenant).weight
        };
        let by_need = |a: (Flow, Instant), b: (Flow, Instant)| {
            usage.of(a.0).total_cmp(&usage.of(b.0)).then_with(|| wait(b).total_cmp(&wait(a)))
        };
        let tier = |flow: Flow, since: Instant| (flow.is_spare, since > self.now + AGE_MARGIN);
        let firsts = firsts.map(|(flow, rank)| (flow, rank.since));
        let neediest = firsts.min_by(|&(a, a_since), &(b, b_since)| {
            (tier(a, a_since).cmp(&tier(b, b_since)))
                .then_with(|| if a == b { Equal } else { by_need((a, a_since), (b, b_since)) })
                .then(a_since.cmp(&b_since))
        });
        neediest.map(|(flow, _)| flow)
    }

    /// Returns whether the job has left the queue.
    fn promise(&mut self, job: JobId) -> bool {
        if self.is_too_late(job) {
            self.refuse(job, Refusal::TooLate);
        } else if let Some(wait) = self.wait_for_free_slot(job) {
            self.set_timer(wait, Timer::Dispatch);
            return false;
        } else if let Some(entry) = self.queue.remove(job) {
            match self.quota_wait(&entry) {
                Some(retry_after) => self.refuse(job, Refusal::OverQuota { retry_after }),
                None => self.slots.promise(job, entry),
            }
        }
        true
    }

    /// Spare-capacity work gives way only to a job that would otherwise wait, or lose its prefix.
    fn wait_for_free_slot(&self, job: JobId) -> Option<Duration> {
        let entry = self.queue.get(job).filter(|_| self.slots.room(true) == 0)?;
        let left = (entry.entered + PAUSE_AFTER) - self.now;
        let could_go = entry.ticket.movable.is_some() && entry.head_start.is_zero();
        let has_hope = || {
            self.peers
                .iter()
                .any(|(_, peer)| peer.status.free > 0 || peer.asked >= Some(entry.entered))
        };
        (could_go && !entry.has_moved && !left.is_zero() && has_hope()).then_some(left)
    }

    /// Starts the jobs whose turn has come, and has calls give way to those that find no free slot.
    fn keep_promises(&mut self) {
        while self.engine_lost_at.is_none() && self.slots.has_promised() {
            if self.slots.has_free()
                && let Some((job, entry)) = self.slots.start_next(self.now)
            {
                self.declines = None;
                self.start(job, entry);
            } else if self.slots.needs_pause()
                && let Some(call) = self.slots.next_to_give_way(&self.usage())
            {
                self.give_way(call);
            } else {
                break;
            }
        }
        // The engine has gone, or a call that was counted on has turned out not to give way.
        while (self.slots.needs_pause() || self.engine_lost_at.is_some())
            && let Some((job, entry)) = self.slots.break_last_promise()
        {
            self.enqueue(job, entry, false);
        }
    }
}

fn least_two<T: Ord + Copy>(items: impl Iterator<Item = T>) -> [Option<T>; 2] {
    items.fold([None; 2], |[first, second], item| match first {
        Some(least) if least <= item => [first, Some(second.map_or(item, |it: T| it.min(item)))],
        _ => [Some(item), first],
    })
}
