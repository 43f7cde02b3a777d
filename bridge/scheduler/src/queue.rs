//! The jobs that wait for a slot, and the order in which they get one, move, or are refused.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::{Class, Flow, JobId, TenantId, Ticket};

type Ranks = BTreeSet<(Rank, JobId)>;

/// A place in a tenant's order of service. The least goes first.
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
    /// It waits for a permit, and until then for no slot.
    pub is_gated: bool,
    /// It stands for a row that is fetched once it has a slot.
    pub is_placeholder: bool,
    /// It found the queue full, and has a moment to find a slot at a peer.
    pub overflows: bool,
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
    lines: BTreeMap<Flow, Line>,
    places: BTreeMap<TenantId, Places>,
    /// Of those that have a place, and those that overflow.
    sizes: [Size; 2],
    /// How many could go to a peer: live ones and the others, each as unpinned and pinned.
    for_peers: [[usize; 2]; 2],
    live: usize,
}

/// The jobs of one flow.
#[derive(Default)]
struct Line {
    /// The order of service: all but rows, and rows, which may have to be passed over.
    order: [Ranks; 2],
    /// The same with head starts, for peers: the jobs that can move anywhere, and the pinned ones.
    for_peers: [Ranks; 2],
    gated: Ranks,
}

/// A tenant's jobs that have a place. The last is the first to lose it.
#[derive(Default)]
struct Places {
    jobs: BTreeSet<(bool, bool, Instant, JobId)>,
    bytes: usize,
}

impl Entry {
    pub fn new(ticket: Ticket, entered: Instant) -> Self {
        let (head_start, has_moved, is_gated, is_placeholder, overflows) = Default::default();
        Self { ticket, entered, head_start, has_moved, is_gated, is_placeholder, overflows }
    }

    /// Within its tenant it comes last, after the jobs that have a caller waiting.
    pub fn placeholder(tenant: TenantId, arrived: Instant) -> Self {
        let class = Class { is_spare: true, is_fresh: true, priority: i64::MAX };
        let (deadline, max_tokens, movable, prefix) = Default::default();
        let ticket =
            Ticket { tenant, class, arrived, deadline, max_tokens, is_row: true, movable, prefix };
        Self { is_placeholder: true, ..Self::new(ticket, arrived) }
    }

    pub fn rank(&self) -> Rank {
        Rank { class: self.ticket.class, since: self.ticket.arrived }
    }

    pub fn rank_elsewhere(&self) -> Rank {
        Rank { since: self.ticket.arrived + self.head_start, ..self.rank() }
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

    /// The flow's job that gets this worker's next slot.
    pub fn first(&self, flow: Flow, with_rows: bool) -> Option<(Rank, JobId)> {
        least(&self.lines.get(&flow)?.order[..=usize::from(with_rows)])
    }

    /// The flows that wait for a slot, each with its first job's rank.
    pub fn firsts(&self, with_rows: bool) -> impl Iterator<Item = (Flow, Rank)> {
        self.lines.iter().filter_map(move |(flow, line)| {
            Some((*flow, least(&line.order[..=usize::from(with_rows)])?.0))
        })
    }

    /// The flow's job that gets a peer's next slot, and how many could.
    pub fn first_for_peer(&self, flow: Flow, with_pinned: bool) -> Option<(Rank, JobId, usize)> {
        let sets = &self.lines.get(&flow)?.for_peers[..=usize::from(with_pinned)];
        least(sets).map(|(rank, job)| (rank, job, sets.iter().map(BTreeSet::len).sum()))
    }

    /// How many live jobs could go to a peer, and how many others.
    pub fn count_for_peer(&self, with_pinned: bool) -> [usize; 2] {
        self.for_peers.map(|counts| counts[..=usize::from(with_pinned)].iter().sum())
    }

    /// The job that gets the tenant's next permit.
    pub fn first_gated(&self, tenant: TenantId) -> Option<(Rank, JobId)> {
        tenant.flows().iter().find_map(|flow| self.lines.get(flow)?.gated.first().copied())
    }

    pub fn gated(&self, flow: Flow) -> usize {
        self.lines.get(&flow).map_or(0, |line| line.gated.len())
    }

    /// The job that loses its place in a full queue. It is of the tenant that has the most by this
    /// `measure`, and its newest, but flex jobs go before live ones, and continuations last.
    pub fn last(&self, measure: fn(Size) -> usize) -> Option<JobId> {
        let lasts = self.places.values().filter_map(|places| {
            let &(.., since, job) = places.jobs.last()?;
            Some((measure(places.size()), since, job))
        });
        lasts.max().map(|(.., job)| job)
    }

    /// Whether another tenant would lose a place before a further job of this one did.
    pub fn is_outnumbered(&self, tenant: TenantId) -> bool {
        let own = self.places.get(&tenant).map_or(0, |places| places.jobs.len());
        self.places.values().any(|places| places.jobs.len() > own + 1)
    }

    /// The tenants that have a place, but for this one.
    pub fn other_tenants(&self, tenant: TenantId) -> usize {
        self.places.len() - usize::from(self.places.contains_key(&tenant))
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

    fn index(&mut self, job: JobId, entry: &Entry, is_in: bool) {
        let (rank @ Rank { class, since }, ticket) = (entry.rank(), &entry.ticket);
        let count = |total: &mut usize, by| *total = if is_in { *total + by } else { *total - by };
        let line = self.lines.entry(ticket.flow()).or_default();
        if entry.is_gated {
            toggle(&mut line.gated, (rank, job), is_in);
        } else {
            toggle(&mut line.order[usize::from(ticket.is_row)], (rank, job), is_in);
            count(&mut self.live, usize::from(!class.is_spare));
            if let Some(pinned) = ticket.movable.map(|movable| usize::from(movable.is_pinned)) {
                toggle(&mut line.for_peers[pinned], (entry.rank_elsewhere(), job), is_in);
                count(&mut self.for_peers[usize::from(class.is_spare)][pinned], 1);
            }
        }
        if line.order.iter().chain([&line.gated]).all(BTreeSet::is_empty) {
            self.lines.remove(&ticket.flow());
        }

        let Some(movable) = ticket.movable else { return };
        let size = &mut self.sizes[usize::from(entry.overflows)];
        count(&mut size.jobs, 1);
        count(&mut size.bytes, movable.bytes);
        if !entry.overflows {
            let places = self.places.entry(ticket.tenant).or_default();
            toggle(&mut places.jobs, (class.is_fresh, class.is_spare, since, job), is_in);
            count(&mut places.bytes, movable.bytes);
            if places.jobs.is_empty() {
                self.places.remove(&ticket.tenant);
            }
        }
    }
}

impl Places {
    fn size(&self) -> Size {
        Size { jobs: self.jobs.len(), bytes: self.bytes }
    }
}

fn least(sets: &[Ranks]) -> Option<(Rank, JobId)> {
    sets.iter().filter_map(BTreeSet::first).min().copied()
}

fn toggle<T: Ord>(set: &mut BTreeSet<T>, key: T, is_in: bool) {
    match is_in {
        true => set.insert(key),
        false => set.remove(&key),
    };
}
