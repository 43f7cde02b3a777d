//! The jobs that wait for a slot, and the order in which they get one, move, or are refused.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::{Class, JobId, Ticket};

/// A place in the order of service. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub class: Class,
    pub since: Instant,
}

pub(crate) struct Entry {
    pub ticket: Ticket,
    /// When it came to this worker.
    pub entered: Instant,
    /// How much younger it counts at other workers, which lack its prefix.
    pub head_start: Duration,
    pub has_moved: bool,
    /// It found the queue full, and has a moment to find a slot at a peer.
    overflows: bool,
}

/// The bounds on a queue count the jobs that have a place in it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Size {
    pub jobs: usize,
    pub bytes: usize,
}

#[derive(Default)]
pub(crate) struct Queue {
    entries: BTreeMap<JobId, Entry>,
    /// The order of service: all but rows, and rows, which may have to be passed over.
    order: [BTreeSet<(Rank, JobId)>; 2],
    /// The same with head starts, for peers: the jobs that can move anywhere, and the pinned ones.
    for_peers: [BTreeSet<(Rank, JobId)>; 2],
    /// The jobs that have a place. The last is the first to lose it.
    placed: BTreeSet<(bool, bool, Instant, JobId)>,
    /// Of those that have a place, and those that overflow.
    sizes: [Size; 2],
    live: usize,
}

impl Entry {
    pub fn new(ticket: Ticket, entered: Instant) -> Self {
        Self { ticket, entered, head_start: Duration::ZERO, has_moved: false, overflows: false }
    }

    pub fn rank(&self) -> Rank {
        Rank { class: self.ticket.class, since: self.ticket.arrived }
    }

    pub fn is_pinned(&self) -> bool {
        self.ticket.movable.is_none_or(|movable| movable.is_pinned)
    }

    pub fn bytes(&self) -> usize {
        self.ticket.movable.map_or(0, |movable| movable.bytes)
    }
}

impl Queue {
    pub fn insert(&mut self, job: JobId, entry: Entry) {
        self.remove(job);
        self.index(job, &entry, true);
        self.entries.insert(job, entry);
    }

    pub fn remove(&mut self, job: JobId) -> Option<Entry> {
        let entry = self.entries.remove(&job)?;
        self.index(job, &entry, false);
        Some(Entry { overflows: false, ..entry })
    }

    /// Takes a job's place away, and leaves it in the order of service.
    pub fn overflow(&mut self, job: JobId) {
        if let Some(entry) = self.remove(job) {
            self.insert(job, Entry { overflows: true, ..entry });
        }
    }

    pub fn overflows(&self, job: JobId) -> bool {
        self.entries.get(&job).is_some_and(|entry| entry.overflows)
    }

    pub fn get(&self, job: JobId) -> Option<&Entry> {
        self.entries.get(&job)
    }

    pub fn iter(&self) -> impl Iterator<Item = (JobId, &Entry)> {
        self.entries.iter().map(|(job, entry)| (*job, entry))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The job that gets this worker's next slot.
    pub fn first(&self, with_rows: bool) -> Option<(Rank, JobId)> {
        least(&self.order[..=usize::from(with_rows)])
    }

    /// The job that gets a peer's next slot, and how many could.
    pub fn first_for_peer(&self, with_pinned: bool) -> Option<(Rank, JobId, usize)> {
        let sets = &self.for_peers[..=usize::from(with_pinned)];
        least(sets).map(|(rank, job)| (rank, job, sets.iter().map(BTreeSet::len).sum()))
    }

    /// The job that loses its place in a full queue: the newest, but flex jobs before live ones,
    /// and continuations last.
    pub fn last(&self) -> Option<JobId> {
        self.placed.last().map(|&(.., job)| job)
    }

    pub fn size(&self) -> Size {
        self.sizes[0]
    }

    pub fn overflow_size(&self) -> Size {
        self.sizes[1]
    }

    pub fn live(&self) -> usize {
        self.live
    }

    pub fn rows(&self) -> usize {
        self.order[1].len()
    }

    fn index(&mut self, job: JobId, entry: &Entry, is_in: bool) {
        let (rank @ Rank { class, since }, ticket) = (entry.rank(), &entry.ticket);
        let count = |total: &mut usize, by| *total = if is_in { *total + by } else { *total - by };
        toggle(&mut self.order[usize::from(ticket.is_row)], (rank, job), is_in);
        count(&mut self.live, usize::from(!class.is_spare));
        let Some(movable) = ticket.movable else { return };
        let elsewhere = Rank { class, since: since + entry.head_start };
        toggle(&mut self.for_peers[usize::from(movable.is_pinned)], (elsewhere, job), is_in);
        if !entry.overflows {
            toggle(&mut self.placed, (class.is_fresh, class.is_spare, since, job), is_in);
        }
        let size = &mut self.sizes[usize::from(entry.overflows)];
        count(&mut size.jobs, 1);
        count(&mut size.bytes, movable.bytes);
    }
}

fn least(sets: &[BTreeSet<(Rank, JobId)>]) -> Option<(Rank, JobId)> {
    sets.iter().filter_map(BTreeSet::first).min().copied()
}

fn toggle<T: Ord>(set: &mut BTreeSet<T>, key: T, is_in: bool) {
    match is_in {
        true => set.insert(key),
        false => set.remove(&key),
    };
}
