//! Who has this worker's slots, who is promised one, and who would give one up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use crate::queue::Entry;
use crate::shares::Usage;
use crate::{Flow, GivesWay, JobId};

pub(crate) struct Slots {
    total: usize,
    max_rows: usize,
    running: BTreeMap<JobId, Call>,
    rows: usize,
    spare: usize,
    /// The calls that would give way, in that order. The one that has run least goes first.
    yielding: BTreeSet<(GivesWay, Reverse<u64>, JobId)>,
    /// Those that have been asked to.
    pausing: BTreeSet<JobId>,
    /// Jobs whose turn has come. They start as soon as a slot is free.
    promised: VecDeque<(JobId, Entry)>,
    /// Kept for the jobs of peers.
    reserved: usize,
    /// Of each flow: those of them whose job has not come yet.
    awaited: BTreeMap<Flow, u32>,
    /// Of each flow: those that run, are promised a slot, or have come for one that is kept.
    calls: BTreeMap<Flow, u32>,
    starts: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum KeptFor {
    /// The tenant does not pay for it, since some flows' grants are declined more often than others'.
    Grant,
    /// It pays, since its own jobs decide how long this takes.
    Parsing,
}

#[derive(Clone, Copy)]
struct Call {
    flow: Flow,
    started: Instant,
    is_row: bool,
    /// `None` for a live call.
    gives_way: Option<GivesWay>,
    number: u64,
}

impl Slots {
    pub fn new(total: usize, max_rows: usize) -> Self {
        let (running, yielding, pausing, promised, awaited, calls) = Default::default();
        let [rows, spare, reserved] = [0; 3];
        Self {
            total,
            max_rows,
            running,
            rows,
            spare,
            yielding,
            pausing,
            promised,
            reserved,
            awaited,
            calls,
            starts: 0,
        }
    }

    pub fn has_free(&self) -> bool {
        self.running.len() < self.total
    }

    /// How many more jobs can be given a slot. A live one may take that of spare-capacity work.
    pub fn room(&self, is_spare: bool) -> usize {
        let given_up = if is_spare { 0 } else { self.yielding.len() + self.pausing.len() };
        let taken = self.running.len() + self.promised.len() + self.reserved;
        (self.total + given_up).saturating_sub(taken)
    }

    pub fn may_add_row(&self) -> bool {
        self.rows < self.max_rows
    }

    pub fn live(&self) -> usize {
        self.running.len() - self.spare + self.promised.len() + self.reserved
    }

    pub fn calls(&self) -> &BTreeMap<Flow, u32> {
        &self.calls
    }

    /// The jobs that have a slot, or are promised one.
    pub fn holders(&self) -> Vec<(JobId, Flow)> {
        let promised = self.promised.iter().map(|(job, entry)| (*job, entry.ticket.flow()));
        self.running.iter().map(|(job, call)| (*job, call.flow)).chain(promised).collect()
    }

    pub fn first_start(&self) -> Option<Instant> {
        self.running.values().map(|call| call.started).min()
    }

    pub fn awaited(&self) -> &BTreeMap<Flow, u32> {
        &self.awaited
    }

    pub fn has_reserved(&self) -> bool {
        self.reserved > 0
    }

    /// Keeps a slot for a peer's job, or ends that.
    pub fn reserve(&mut self, flow: Flow, kept_for: KeptFor, is_kept: bool) {
        self.reserved = if is_kept { self.reserved + 1 } else { self.reserved - 1 };
        match kept_for {
            KeptFor::Grant => count(&mut self.awaited, flow, is_kept),
            KeptFor::Parsing => count(&mut self.calls, flow, is_kept),
        }
    }

    pub fn promise(&mut self, job: JobId, entry: Entry) {
        count(&mut self.calls, entry.ticket.flow(), true);
        self.promised.push_back((job, entry));
    }

    pub fn has_promised(&self) -> bool {
        !self.promised.is_empty()
    }

    /// Gives a free slot to the job that was promised one first.
    pub fn start_next(&mut self, started: Instant) -> Option<(JobId, Entry)> {
        let (job, entry) = self.promised.pop_front()?;
        let (flow, is_row) = (entry.ticket.flow(), entry.ticket.is_row);
        let how = if entry.is_placeholder { GivesWay::Freely } else { GivesWay::Pausing };
        let gives_way = flow.is_spare.then_some(how);
        self.starts += 1;
        self.rows += usize::from(is_row);
        self.spare += usize::from(flow.is_spare);
        self.running.insert(job, Call { flow, started, is_row, gives_way, number: self.starts });
        self.set_gives_way(job, how);
        Some((job, entry))
    }

    pub fn break_last_promise(&mut self) -> Option<(JobId, Entry)> {
        let (job, entry) = self.promised.pop_back()?;
        count(&mut self.calls, entry.ticket.flow(), false);
        Some((job, entry))
    }

    pub fn release(&mut self, job: JobId) {
        self.set_gives_way(job, GivesWay::Never);
        if let Some(call) = self.running.remove(&job) {
            self.rows -= usize::from(call.is_row);
            self.spare -= usize::from(call.flow.is_spare);
            count(&mut self.calls, call.flow, false);
        } else if let Some(at) = self.promised.iter().position(|(other, _)| *other == job)
            && let Some((_, entry)) = self.promised.remove(at)
        {
            count(&mut self.calls, entry.ticket.flow(), false);
        }
    }

    /// Whether the job has a slot that it would give up, or is giving up.
    pub fn gives_way(&self, job: JobId) -> bool {
        self.how(job).is_some_and(|how| how != GivesWay::Never)
    }

    pub fn is_placeholder(&self, job: JobId) -> bool {
        self.how(job) == Some(GivesWay::Freely)
    }

    /// Least for a call that is already giving way, and then for a job that has no slot.
    pub fn cost_of_giving_way(&self, job: JobId) -> impl Ord + use<> {
        let call = self.running.get(&job).map(|call| (call.gives_way, Reverse(call.number)));
        (!self.pausing.contains(&job), call)
    }

    pub fn set_gives_way(&mut self, job: JobId, new: GivesWay) {
        let Some(Call { gives_way: Some(old), number, .. }) = self.running.get_mut(&job) else {
            return;
        };
        self.yielding.remove(&(std::mem::replace(old, new), Reverse(*number), job));
        if new == GivesWay::Never {
            self.pausing.remove(&job);
        } else if !self.pausing.contains(&job) {
            self.yielding.insert((new, Reverse(*number), job));
        }
    }

    /// Whether a job is promised a slot that no call has been asked for yet.
    pub fn needs_pause(&self) -> bool {
        self.pausing.len() < self.promised.len()
    }

    /// The call that must give way next: of the cheapest kind, the flow most above its share.
    pub fn next_to_give_way(&self, usage: &Usage) -> Option<JobId> {
        let &(cheapest, ..) = self.yielding.first()?;
        let calls = self.yielding.iter().take_while(|(how, ..)| *how == cheapest);
        let usage = |job| self.running.get(job).map_or(0.0, |call| usage.of(call.flow));
        calls.map(|(.., job)| job).min_by(|a, b| usage(b).total_cmp(&usage(a))).copied()
    }

    /// Returns whether the call has not been asked to before.
    pub fn pause(&mut self, job: JobId) -> bool {
        let Some(&Call { gives_way: Some(how), number, .. }) = self.running.get(&job) else {
            return false;
        };
        self.yielding.remove(&(how, Reverse(number), job)) && self.pausing.insert(job)
    }

    fn how(&self, job: JobId) -> Option<GivesWay> {
        self.running.get(&job)?.gives_way
    }
}

/// Counts one more or one less, and keeps no zero.
pub(crate) fn count(counts: &mut BTreeMap<Flow, u32>, flow: Flow, is_more: bool) {
    let count = counts.entry(flow).or_default();
    *count = if is_more { *count + 1 } else { count.saturating_sub(1) };
    if *count == 0 {
        counts.remove(&flow);
    }
}
