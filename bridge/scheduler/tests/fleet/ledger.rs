//! Where each job really is, and what must hold of that at every step.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use inferry_scheduler::{Class, GivesWay, JobId, Policy, Refusal, TenantId};

use crate::scenario::{Fault, Job, Machine, Scenario, ms};
use crate::world::Worker;

/// In a fleet up to this size, a worker tells every peer of its waiting jobs.
const SMALL_FLEET: usize = 5;
/// Ages are not exact, and a peer's job must be a little older to go first.
const SAME_AGE: Duration = Duration::from_millis(80);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Answered,
    Cancelled,
    Refused(Refusal),
    DiedWithWorker,
}

#[derive(Debug)]
pub struct Record {
    pub job: Job,
    pub is_row: bool,
    pub arrived: Duration,
    /// The worker that took it last.
    pub holder: Option<usize>,
    /// Those that have sent it on and wait for word, and who took it from them.
    pub senders: BTreeMap<(usize, JobId), Option<usize>>,
    /// When and where it first had a slot.
    pub start: Option<(Duration, usize)>,
    pub outcome: Option<Outcome>,
    pub pauses: usize,
    left: Duration,
    running_since: Option<Duration>,
    waiting: Option<(Class, Duration, usize)>,
    queued: Duration,
    is_movable: bool,
}

pub struct Ledger {
    pub jobs: Vec<Record>,
    machines: Vec<Machine>,
    uses: Vec<Use>,
    open: BTreeSet<usize>,
    /// In the order of service.
    waiting: BTreeSet<(Class, Duration, usize)>,
    /// Until when a fault may keep workers from knowing of each other's jobs.
    disturbed_until: Duration,
    is_lossy: bool,
    has_slow_moves: bool,
    policy: Policy,
    calls: BTreeMap<TenantId, BTreeSet<usize>>,
    /// No worker is ever silent, so a limit holds exactly.
    is_undisturbed: bool,
}

#[derive(Clone, Default)]
struct Use {
    running: BTreeSet<usize>,
    /// Since when it has had a free slot, and room for a live job.
    room_since: [Option<Duration>; 2],
}

impl Record {
    pub fn gives_way(&self) -> GivesWay {
        let has_restarted_twice = self.job.gives_way == GivesWay::Restarting && self.pauses == 2;
        if has_restarted_twice { GivesWay::Never } else { self.job.gives_way }
    }
}

impl Ledger {
    pub fn new(scenario: &Scenario) -> Self {
        let (jobs, open, waiting, disturbed_until) = Default::default();
        let (machines, network) = (scenario.workers.clone(), scenario.network);
        let is_lossy = network.loss + network.stragglers > 0.0;
        let uses = vec![Use::default(); machines.len()];
        let (policy, calls) = (scenario.policy.clone(), BTreeMap::new());
        let is_split = |&(.., fault): &(_, _, Fault)| {
            matches!(fault, Fault::Paused(_) | Fault::CutOff(_) | Fault::PoweredOff)
        };
        let is_undisturbed = !is_lossy && !scenario.faults.iter().any(is_split);
        Self {
            jobs,
            uses,
            machines,
            open,
            waiting,
            disturbed_until,
            is_lossy,
            has_slow_moves: scenario.has_slow_moves,
            policy,
            calls,
            is_undisturbed,
        }
    }

    pub fn add(&mut self, job: Job, is_row: bool) -> usize {
        let (arrived, holder, senders, start, outcome, pauses) = Default::default();
        let (running_since, waiting, queued, is_movable) = Default::default();
        self.jobs.push(Record {
            left: job.length,
            job,
            is_row,
            arrived,
            holder,
            senders,
            start,
            outcome,
            pauses,
            running_since,
            waiting,
            queued,
            is_movable,
        });
        self.jobs.len() - 1
    }

    pub fn has_open_jobs(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn open_jobs(&self) -> Vec<&Record> {
        self.open.iter().map(|&number| &self.jobs[number]).collect()
    }

    pub fn count(&self, wanted: impl Fn(Outcome) -> bool) -> usize {
        self.jobs.iter().filter(|record| record.outcome.is_some_and(&wanted)).count()
    }

    pub fn disturb(&mut self, until: Duration) {
        self.disturbed_until = self.disturbed_until.max(until);
    }

    pub fn taken(&mut self, now: Duration, number: usize, at: usize) {
        (self.jobs[number].holder, self.jobs[number].arrived) = (Some(at), now);
        self.open.insert(number);
    }

    pub fn queued(&mut self, now: Duration, number: usize, class: Class, is_movable: bool) {
        let record = &mut self.jobs[number];
        (record.queued, record.is_movable) = (now, is_movable);
        self.waiting.insert(*record.waiting.insert((class, record.arrived, number)));
    }

    pub fn sent(&mut self, number: usize, at: usize, job: JobId) {
        assert_eq!(self.jobs[number].holder, Some(at), "a job is sent on by two workers");
        self.stop_waiting(number);
        self.jobs[number].senders.insert((at, job), None);
    }

    pub fn accepted(&mut self, number: usize, at: usize) {
        let record = &mut self.jobs[number];
        // Its sender may have died or given up since, but must not have kept it.
        assert!(
            record.waiting.is_none() && record.running_since.is_none(),
            "a job is at two workers"
        );
        let is_ended = matches!(record.outcome, Some(Outcome::Answered | Outcome::Cancelled));
        assert!(!is_ended, "a job is taken again after its end");
        record.senders.values_mut().for_each(|taker| _ = taker.get_or_insert(at));
        record.holder = Some(at);
        self.open.insert(number);
    }

    pub fn moved(&mut self, number: usize, at: usize, job: JobId) {
        let taker = self.jobs[number].senders.remove(&(at, job)).flatten();
        assert!(taker.is_some(), "a job is lost: no peer has it");
    }

    /// Returns the job's number from now on.
    pub fn stayed(
        &mut self,
        now: Duration,
        mut number: usize,
        at: usize,
        job: JobId,
        workers: &[Worker],
    ) -> usize {
        let record = &mut self.jobs[number];
        if let Some(taker) = record.senders.remove(&(at, job)).flatten() {
            // The one exception: a plain request whose taker died with every word of it lost.
            assert!(!workers[taker].is_alive && !record.job.streams, "a job is at two workers");
            let (job, arrived) = (record.job.clone(), record.arrived);
            number = self.add(job, false);
            self.taken(arrived, number, at);
        }
        self.queued(now, number, self.jobs[number].job.class, true);
        number
    }

    /// Returns how long the job will run.
    pub fn started(
        &mut self,
        now: Duration,
        number: usize,
        at: usize,
        workers: &[Worker],
    ) -> Duration {
        let rank = self.jobs[number].waiting.expect("a job that waits: it must not run twice");
        self.stop_waiting(number);
        self.check_order(now, rank, at, workers);
        let (record, machine) = (&mut self.jobs[number], self.machines[at]);
        assert_eq!(record.holder, Some(at), "a job runs at a worker that gave it away");
        assert!(record.start.is_none() || record.pauses > 0, "a job runs twice");
        assert!(record.job.fingerprint.is_none_or(|it| it == machine.fingerprint));
        assert!(workers[at].has_engine, "a job starts with no engine");
        record.start.get_or_insert((now, at));
        record.running_since = Some(now);
        let (limit, calls) = (
            self.policy.rules(record.job.tenant).max_concurrency,
            self.calls.entry(record.job.tenant).or_default(),
        );
        calls.insert(number);
        calls.retain(|&it| self.jobs[it].running_since.is_some());
        let is_within = limit.is_none_or(|limit| calls.len() <= limit.get() as usize);
        assert!(is_within || !self.is_undisturbed, "at {now:?}, {calls:?} run, over {limit:?}");

        self.uses[at].running.insert(number);
        let running = &self.uses[at].running;
        let rows = running.iter().filter(|&&it| self.jobs[it].is_row).count();
        assert!(running.len() <= machine.slots && rows <= machine.batch_slots, "too many calls");
        // A slot that is taken at once was not idle.
        self.uses[at].room_since = [None; 2];
        self.jobs[number].left
    }

    pub fn paused(&mut self, now: Duration, number: usize, at: usize) {
        let record = &mut self.jobs[number];
        let ran = now - record.running_since.take().unwrap();
        if record.job.gives_way == GivesWay::Pausing {
            record.left = record.left.saturating_sub(ran);
        }
        record.pauses += 1;
        self.uses[at].running.remove(&number);
    }

    /// The job's caller gets an error. A peer that took it runs it all the same, once.
    pub fn given_up(&mut self, number: usize, at: usize, job: JobId) {
        if self.jobs[number].senders.remove(&(at, job)).flatten().is_none() {
            self.ended(number, at, Outcome::Refused(Refusal::PeerSilent));
        }
    }

    pub fn ended(&mut self, number: usize, at: usize, outcome: Outcome) {
        let record = &mut self.jobs[number];
        assert_eq!(record.holder, Some(at), "a job ends at a worker that gave it away");
        (record.holder, record.outcome, record.running_since) = (None, Some(outcome), None);
        self.stop_waiting(number);
        self.uses[at].running.remove(&number);
        self.open.remove(&number);
    }

    /// Returns the streams that had begun there.
    pub fn died(&mut self, at: usize) -> Vec<Job> {
        let mut begun = Vec::new();
        for number in Vec::from_iter(self.open.iter().copied()) {
            let record = &mut self.jobs[number];
            record.senders.retain(|(sender, _), _| *sender != at);
            if record.holder == Some(at) {
                let is_begun = record.job.streams && !record.is_row && record.start.is_some();
                begun.extend(is_begun.then(|| record.job.clone()));
                self.ended(number, at, Outcome::DiedWithWorker);
            }
        }
        begun
    }

    /// After each step of a worker: no slot has leaked, and none idles while a job waits.
    pub fn check(&mut self, now: Duration, at: usize, workers: &[Worker]) {
        let (worker, machine, running) = (&workers[at], self.machines[at], &self.uses[at].running);
        if !worker.is_alive {
            return;
        }
        let (held, calls) = (worker.scheduler.holdings(), running.len());
        let yielding = running.iter().map(|&number| &self.jobs[number]);
        let yielding = yielding
            .filter(|it| it.job.class.is_spare && it.gives_way() != GivesWay::Never)
            .count();
        assert!(held.slots_busy >= calls, "a running job's slot counts as free");
        assert!(
            held.slots_busy <= calls + held.incoming + worker.fetching,
            "a slot is kept for nobody"
        );

        let rows = running.iter().filter(|&&it| self.jobs[it].is_row).count();
        let rooms = [machine.slots - calls, machine.slots - calls + yielding];
        for (is_live, room) in rooms.into_iter().enumerate() {
            let since = &mut self.uses[at].room_since[is_live];
            *since = (room > 0 && worker.has_engine).then(|| since.unwrap_or(now));
            let Some(since) = *since else { continue };
            let waiting = self.waiting.iter().take(8).filter(|it| it.0.is_spare != (is_live == 1));
            for &(.., number) in waiting {
                let record = &self.jobs[number];
                let has_share = !record.is_row || rows < machine.batch_slots;
                assert!(
                    !(has_share && self.is_known(now, since, record, at, workers)),
                    "at {now:?}, worker {at} has had room since {since:?} for {record:?}"
                );
            }
        }
    }

    /// No job that this worker must know of comes before the one that it starts.
    fn check_order(
        &self,
        now: Duration,
        rank: (Class, Duration, usize),
        at: usize,
        workers: &[Worker],
    ) {
        let (class, arrived, number) = rank;
        // Another slot is kept for a peer's job, or the grant of this one may have been lost.
        // In a large fleet, a worker gives up on peers once a slot has idled for them.
        let has_idled = self.uses[at].room_since[1].is_some_and(|since| now - since >= ms(200));
        let may_be_passed_over = workers[at].scheduler.holdings().incoming > 0
            || self.is_lossy
            || (has_idled && workers.len() > SMALL_FLEET);
        for &(other_class, other_arrived, other) in self.waiting.range(..rank).take(8) {
            let record = &self.jobs[other];
            // Elsewhere age counts in a small fleet alone, and less for a job that waits for its prefix.
            let counts_age = record.holder == Some(at)
                || (workers.len() <= SMALL_FLEET
                    && !self.has_slow_moves
                    && record.job.blocks.is_empty());
            let is_older = counts_age && other_arrived + SAME_AGE < arrived;
            let goes_first = match record.job.tenant == self.jobs[number].job.tenant {
                true => other_class < class || is_older,
                false => class.is_spare && !other_class.is_spare,
            };
            assert!(
                record.is_row
                    || (record.holder != Some(at) && may_be_passed_over)
                    || !goes_first
                    || !self.is_known(now, Duration::ZERO, record, at, workers),
                "at {now:?}, worker {at} starts {:?}\nbefore {record:?}",
                self.jobs[number]
            );
        }
    }

    /// Whether a worker could run a waiting job, and has had the time to learn of it.
    fn is_known(
        &self,
        now: Duration,
        since: Duration,
        record: &Record,
        at: usize,
        workers: &[Worker],
    ) -> bool {
        if self.policy.rules(record.job.tenant).max_concurrency.is_some() {
            return false;
        }
        let since = since.max(record.queued).max(self.disturbed_until);
        let is_here = record.holder == Some(at);
        let broadcast = if workers.len() <= SMALL_FLEET { 0 } else { 25 * workers.len() as u64 };
        let time = match (is_here, self.is_lossy) {
            // It may first look for its prefix, and a slot may be kept for a peer's job that never comes.
            (true, false) => ms(450),
            (false, false) => ms(450 + broadcast),
            (_, true) => ms(30_000 + 10 * broadcast),
        };
        let fits = record.job.fingerprint.is_none_or(|it| it == self.machines[at].fingerprint);
        now > since + time && (is_here || (record.is_movable && fits && !workers[at].is_draining))
    }

    fn stop_waiting(&mut self, number: usize) {
        if let Some(key) = self.jobs[number].waiting.take() {
            self.waiting.remove(&key);
        }
    }
}
