//! Who has this worker's slots, who is promised one, and who would give one up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::queue::Entry;
use crate::{GivesWay, JobId, Ticket};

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
    pub promised: VecDeque<(JobId, Entry)>,
    /// Kept for the jobs of peers.
    pub reserved: usize,
    starts: u64,
}

#[derive(Clone, Copy)]
struct Call {
    is_row: bool,
    /// `None` for a live call.
    gives_way: Option<GivesWay>,
    number: u64,
}

impl Slots {
    pub fn new(total: usize, max_rows: usize) -> Self {
        let (running, yielding, pausing, promised) = Default::default();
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

    pub fn room_for_rows(&self) -> usize {
        self.room(true).min(self.max_rows.saturating_sub(self.rows))
    }

    pub fn live(&self) -> usize {
        self.running.len() - self.spare + self.promised.len() + self.reserved
    }

    pub fn take(&mut self, job: JobId, ticket: &Ticket) {
        self.starts += 1;
        let gives_way = ticket.class.is_spare.then_some(GivesWay::Pausing);
        self.rows += usize::from(ticket.is_row);
        self.spare += usize::from(ticket.class.is_spare);
        self.running.insert(job, Call { is_row: ticket.is_row, gives_way, number: self.starts });
        self.set_gives_way(job, GivesWay::Pausing);
    }

    pub fn release(&mut self, job: JobId) {
        self.set_gives_way(job, GivesWay::Never);
        match self.running.remove(&job) {
            Some(call) => {
                self.rows -= usize::from(call.is_row);
                self.spare -= usize::from(call.gives_way.is_some());
            }
            None => self.promised.retain(|(other, _)| *other != job),
        }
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

    /// The call that must give way next.
    pub fn pause(&mut self) -> Option<JobId> {
        let (.., job) = self.yielding.pop_first()?;
        self.pausing.insert(job);
        Some(job)
    }
}
