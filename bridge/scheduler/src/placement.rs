//! A new job's way to the worker that has its prefix cached.
//!
//! A prompt has two homes among the workers. Whoever starts it tells them, and whoever gets a
//! prompt asks them. If anything fails, the job waits here as if there were no affinity.
//!
//! Each fingerprint has its own directory. If all prompts start alike, one worker is a home for all of
//! them, and handles three small messages for each job.

use std::collections::BTreeMap;
use std::time::Instant;

use inferry_affinity::{Offer, PrefixHashes, Seen, choose};

use crate::directory::{Directory, MAX_HOLDERS};
use crate::message::{Body, Claim, Holder, PeerId, small};
use crate::peers::{self, Peer};
use crate::queue::Entry;
use crate::{JobId, Scheduler, Timer};

/// A shorter prompt saves an engine less than a move costs.
pub const MIN_PREFIX_BYTES: usize = 256;
/// The position of the mark that covers so many bytes.
const FIRST_MARK: usize = 3;
/// A start that one worker has run this often says nothing about a prompt.
const COMMON_USES: u8 = 32;
/// Other jobs may have gone to a worker since it told its load.
const STALE_CALLS: usize = 2;
const MAX_CLAIMS: usize = 3;
const MAX_SEARCHES: usize = 1024;
const MAX_SEARCH_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct Placement {
    pub directory: Directory,
    /// The prompts that were started here.
    seen: Seen,
    searches: BTreeMap<JobId, Search>,
    search_bytes: usize,
}

struct Search {
    entry: Entry,
    holders: Vec<Holder>,
    /// The homes that have not answered, or the one worker that was sent a claim.
    awaited: Vec<PeerId>,
    /// A home that is asked about many prompts. If its load counted, it would get more than its share.
    hub: Option<PeerId>,
    deadline: Instant,
    claims: usize,
}

impl Placement {
    pub fn forget(&mut self, job: JobId) -> Option<Entry> {
        self.take(job).map(|search| search.entry)
    }

    fn take(&mut self, job: JobId) -> Option<Search> {
        self.searches.remove(&job).inspect(|search| self.search_bytes -= search.entry.bytes())
    }
}

impl Search {
    fn add(&mut self, holders: &[Holder]) {
        for &new in holders.iter().take(MAX_HOLDERS + 1) {
            match self.holders.iter_mut().find(|old| old.peer == new.peer) {
                Some(old) if (new.worth, new.is_shared) > (old.worth, old.is_shared) => *old = new,
                Some(_) => {}
                None => self.holders.push(new),
            }
        }
    }

    /// Returns whether the peer was waited for.
    fn note_reply(&mut self, peer: PeerId) -> bool {
        self.awaited.extract_if(.., |awaited| *awaited == peer).count() > 0
    }
}

impl Scheduler {
    pub(crate) fn place(&mut self, job: JobId, entry: Entry) {
        // A continuation's holder has just failed it, and a job that will be shed is worth no look.
        let Placement { searches, search_bytes, .. } = &self.placement;
        let tenant = entry.ticket.tenant;
        let may_search = entry.ticket.class.is_fresh
            && entry.ticket.movable.is_some()
            && !self.needs_permit(job, tenant)
            && (self.slots.room(false) > 0 || self.would_keep(tenant, 1, entry.bytes()))
            && searches.len() < MAX_SEARCHES
            && search_bytes + entry.bytes() <= MAX_SEARCH_BYTES;
        let Some(prefix) = entry.ticket.prefix.as_ref().filter(|_| may_search).cloned() else {
            return self.enqueue(job, entry, false);
        };
        let (holders, awaited) = Default::default();
        let homes = self.homes(&prefix);
        let is_common = prefix.marks.get(FIRST_MARK).is_some_and(|&mark| self.is_common(mark));
        let hub = homes.first().copied().filter(|_| is_common);
        let mut search = Search { entry, holders, awaited, hub, deadline: self.now, claims: 0 };
        search.add(&[self.own_holding(&prefix)]);
        for home in homes {
            match self.peers.get(home) {
                None => search.add(&self.placement.directory.holders(&prefix)),
                Some(peer) if peer.is_resting(self.now) => {}
                Some(_) => {
                    search.awaited.push(home);
                    self.send(home, Body::Lookup { job, prefix: prefix.clone() });
                }
            }
        }
        match search.awaited.is_empty() {
            true => self.choose_place(job, search),
            false => self.wait_for_answers(job, search),
        }
    }

    /// Tells a prompt's homes that this worker has it now.
    pub(crate) fn announce(&mut self, prefix: PrefixHashes) {
        for home in self.homes(&prefix) {
            match home == self.config.id {
                true => self.placement.directory.record(home, &prefix),
                false => self.send(home, Body::Holds { prefix: prefix.clone() }),
            }
        }
        self.placement.seen.add(&prefix);
    }

    /// This worker's engines have only the first `kept` marks of a prompt left.
    pub(crate) fn on_evicted(&mut self, prefix: &PrefixHashes, kept: usize) {
        let marks = prefix.marks.get(kept..).unwrap_or_default();
        // A later turn of the same conversation may have told them already.
        if marks.iter().all(|&mark| self.placement.seen.uses(mark) == 0) {
            return;
        }
        for home in self.homes(prefix) {
            self.send(home, Body::Dropped { marks: marks.to_vec() });
        }
        self.placement.seen.forget(marks);
    }

    pub(crate) fn on_lookup(&mut self, peer: PeerId, job: JobId, prefix: &PrefixHashes) {
        let mut holders = self.placement.directory.holders(prefix);
        // So that the asker has one more worker to compare loads with.
        holders.push(self.own_holding(prefix));
        self.send(peer, Body::Holders { job, holders });
    }

    pub(crate) fn on_holders(&mut self, peer: PeerId, job: JobId, holders: &[Holder]) {
        let search = self.placement.searches.get_mut(&job).filter(|search| search.claims == 0);
        let is_in_time = search.is_some_and(|search| {
            search.note_reply(peer) && {
                search.add(holders);
                true
            }
        });
        self.peers.change(peer, |peer| peer.note_answer(self.now, is_in_time));
        self.go_on(job);
    }

    pub(crate) fn on_busy(&mut self, peer: PeerId, job: JobId) {
        if let Some(search) = self.placement.searches.get_mut(&job).filter(|it| it.claims > 0) {
            search.note_reply(peer);
        }
        self.go_on(job);
    }

    /// The job that a peer has granted a claim for, if it still waits for that.
    pub(crate) fn take_claimed(&mut self, peer: PeerId, job: JobId) -> Option<Entry> {
        let search = self.placement.searches.get(&job);
        let is_in_time = search.is_some_and(|it| it.claims > 0 && it.awaited == [peer]);
        self.peers.change(peer, |peer| peer.note_answer(self.now, is_in_time));
        is_in_time.then(|| self.placement.forget(job))?
    }

    pub(crate) fn on_search_timeout(&mut self, job: JobId) {
        let search = self.placement.searches.get_mut(&job);
        let Some(search) = search.filter(|search| search.deadline <= self.now) else { return };
        for silent in search.awaited.drain(..) {
            self.peers.change(silent, |peer| peer.note_silence(self.now));
        }
        self.go_on(job);
    }

    pub(crate) fn end_searches_at(&mut self, peer: PeerId) {
        let searches = self.placement.searches.iter_mut();
        for job in
            Vec::from_iter(searches.filter_map(|(job, it)| it.note_reply(peer).then_some(*job)))
        {
            self.go_on(job);
        }
    }

    fn wait_for_answers(&mut self, job: JobId, search: Search) {
        let wait = self.config.affinity_wait;
        self.placement.search_bytes += search.entry.bytes();
        self.placement.searches.insert(job, Search { deadline: self.now + wait, ..search });
        self.set_timer(wait, Timer::Search(job));
    }

    fn go_on(&mut self, job: JobId) {
        if self.placement.searches.get(&job).is_some_and(|search| search.awaited.is_empty())
            && let Some(search) = self.placement.take(job)
        {
            self.choose_place(job, search);
        }
    }

    /// Claims the best worker that is left, or queues the job here.
    fn choose_place(&mut self, job: JobId, mut search: Search) {
        let flow = search.entry.ticket.flow();
        let is_full = !self.is_serving() || self.slots.room(flow.is_spare) == 0;
        let least_worth = search.holders.iter().map(|holder| holder.worth as usize).min();
        let (ids, mut offers): (Vec<_>, Vec<_>) = (search.holders.iter())
            .filter_map(|holder| Some((holder.peer, self.offer(holder, &search)?)))
            .unzip();
        let Some(at) = choose(&offers).filter(|_| search.claims < MAX_CLAIMS) else {
            return self.enqueue(job, search.entry, false);
        };
        let (id, best) = (ids[at], offers.remove(at));
        let has_prefix = best.worth >= least_worth.unwrap_or(0) + MIN_PREFIX_BYTES;
        let Some(peer) = self.peers.get(id) else {
            return self.enqueue(job, search.entry, has_prefix);
        };
        let max_load = offers.iter().min_by_key(|offer| offer.load).map_or(usize::MAX, |&idlest| {
            let bearable = best.bearable_load(idlest) + if has_prefix { STALE_CALLS } else { 0 };
            bearable.saturating_mul(peer.status.slots as usize) / self.config.slots
        });
        let (max_load, may_wait) = (small(max_load), is_full && has_prefix);
        self.send(id, Body::Claim(Claim { job, flow, max_load, has_prefix, may_wait }));
        search.holders.retain(|holder| holder.peer != id);
        self.wait_for_answers(
            job,
            Search { awaited: vec![id], claims: search.claims + 1, ..search },
        );
    }

    /// Loads count as if every worker had as many slots as this one.
    fn offer(&self, holder: &Holder, search: &Search) -> Option<Offer> {
        let (worth, is_shared) = (holder.worth as usize, holder.is_shared);
        if holder.peer == self.config.id {
            return self.is_serving().then(|| Offer { worth, is_shared, load: self.load() });
        }
        let is_candidate = |peer: &&Peer| {
            peer.is_serving() && peer.shares_cache(&self.config) && !peer.is_resting(self.now)
        };
        let Peer { status, heard, .. } = self.peers.get(holder.peer).filter(is_candidate)?;
        let told =
            (status.load as usize).saturating_mul(self.config.slots) / status.slots.max(1) as usize;
        // A move must gain something. An old load is no reason for or against one: the claim checks it.
        let counts = *heard >= search.entry.entered && search.hub != Some(holder.peer);
        let load = if counts { told.saturating_add(told / 8) } else { self.load() };
        Some(Offer { worth, is_shared, load })
    }

    fn is_common(&self, mark: u64) -> bool {
        self.placement.seen.uses(mark) >= COMMON_USES
    }

    fn own_holding(&self, prefix: &PrefixHashes) -> Holder {
        let Offer { worth, is_shared, .. } = self.placement.seen.offer(prefix, 0);
        Holder { peer: self.config.id, worth: small(worth), is_shared }
    }

    /// The first home is named by the prompt's start, so it knows all prompts that start alike. The
    /// second is named by the first mark that is not common, so the memory for those is spread over
    /// the fleet.
    fn homes(&self, prefix: &PrefixHashes) -> Vec<PeerId> {
        let marks = prefix.marks.get(FIRST_MARK..).unwrap_or_default();
        let start = prefix.key.or(marks.first().copied());
        let Some(start) = start.filter(|_| !self.config.affinity_wait.is_zero()) else {
            return Vec::new();
        };
        let rare = marks.iter().copied().find(|&mark| !self.is_common(mark));
        let home = |anchor: u64, but: Option<PeerId>| {
            let peers = self.peers.iter().filter(|(_, it)| it.shares_cache(&self.config));
            let workers =
                peers.map(|(id, _)| id).chain((!self.is_draining).then_some(self.config.id));
            peers::home(anchor, workers.filter(|&id| Some(id) != but))
        };
        let first = home(start, None);
        first.into_iter().chain(home(prefix.key.or(rare).unwrap_or(start), first)).collect()
    }
}
