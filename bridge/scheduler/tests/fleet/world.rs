//! Real schedulers in virtual time. This file plays their workers, engines, callers and network.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use inferry_scheduler::message::{Body, Message, PeerId};
use inferry_scheduler::{
    Action, Class, Config, Event, GivesWay, JobId, Movable, Refusal, Scheduler, Ticket,
};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::ledger::{Ledger, Outcome};
use crate::scenario::{Fault, Job, Network, Scenario, ms};
use crate::traffic::prefix_of;

/// The workers have met before the scenario begins.
pub const WARM_UP: Duration = Duration::from_millis(100);
/// Of each job.
pub const TOKENS: u64 = 100;
/// A caller takes this long to miss its worker.
const SILENCE: Duration = Duration::from_secs(3);

pub struct World {
    pub scenario: Scenario,
    pub ledger: Ledger,
    pub workers: Vec<Worker>,
    pub now: Duration,
    /// Messages that reached a worker.
    pub deliveries: usize,
    /// The fault that strikes a worker right after its first grant.
    pub ambush: Option<(usize, Fault)>,
    epoch: Instant,
    random: StdRng,
    agenda: BTreeMap<(Duration, u64), (usize, Step)>,
    count: u64,
    /// Arrivals and faults that are still to come.
    pending: usize,
}

pub struct Worker {
    pub scheduler: Scheduler,
    pub is_alive: bool,
    pub is_draining: bool,
    pub has_engine: bool,
    paused_until: Duration,
    cut_until: Duration,
    timer: Option<Duration>,
    /// The ledger's number for each job that it holds.
    jobs: BTreeMap<JobId, usize>,
    /// The batch of each placeholder that waits for a slot.
    placeholders: BTreeMap<JobId, usize>,
    /// Those that have one.
    pub fetching: usize,
}

#[derive(Clone)]
enum Step {
    Send(usize),
    Parsed(JobId, Instant),
    Offer(usize, Message),
    Deliver(Event),
    Timer,
    Fetch(JobId, usize),
    Renew(JobId),
    Begin(JobId),
    Finish(JobId),
    GiveWay(JobId),
    Cancel(usize),
    Strike(Fault),
}

impl World {
    pub fn new(scenario: Scenario) -> Self {
        // Far enough ahead that any age can be taken from it.
        let epoch = Instant::now() + Duration::from_secs(1 << 23);
        let workers = scenario.workers.iter().zip(0..).map(|(machine, id)| {
            let config = Config {
                id: PeerId(id),
                fingerprint: machine.fingerprint,
                site: machine.site,
                slots: machine.slots,
                batch_slots: machine.batch_slots,
                max_queue: scenario.max_queue,
                affinity_wait: ms(50),
            };
            let (paused_until, cut_until, timer, jobs, placeholders, fetching) = Default::default();
            let (scheduler, is_alive, is_draining, has_engine) =
                (Scheduler::new(config, epoch), true, false, true);
            Worker {
                scheduler,
                is_alive,
                is_draining,
                has_engine,
                paused_until,
                cut_until,
                timer,
                jobs,
                placeholders,
                fetching,
            }
        });
        let mut world = Self {
            workers: workers.collect(),
            ledger: Ledger::new(&scenario),
            random: StdRng::seed_from_u64(scenario.seed),
            scenario,
            epoch,
            now: Duration::ZERO,
            deliveries: 0,
            ambush: None,
            agenda: BTreeMap::new(),
            count: 0,
            pending: 0,
        };
        (0..world.workers.len())
            .for_each(|at| world.deliver(at, Event::Policy(world.scenario.policy.clone())));
        world.scenario.jobs.reverse();
        for _ in 0..world.scenario.callers.unwrap_or(world.scenario.jobs.len()) {
            let job = world.scenario.jobs.pop().unwrap();
            world.submit(WARM_UP + job.at * u32::from(world.scenario.callers.is_none()), job);
        }
        for (at, worker, fault) in world.scenario.faults.clone() {
            world.pending += 1;
            world.plan(WARM_UP + at, worker, Step::Strike(fault));
        }
        world
    }

    /// Runs until all work has ended, and then until nothing may be held any more.
    pub fn run(mut self) -> Self {
        let mut last_work = WARM_UP;
        while let Some(((at, _), (worker, step))) = self.agenda.pop_first() {
            self.now = at;
            self.step(worker, step);
            if self.pending > 0 || self.ledger.has_open_jobs() {
                last_work = self.now;
            } else if self.now > last_work + ms(600) && self.holds_nothing() {
                break;
            }
            assert!(self.now < last_work + ms(100_000), "a slot has leaked");
            assert!(self.now < ms(10_000_000), "a job is stuck: {:?}", self.ledger.open_jobs());
        }
        self
    }

    fn holds_nothing(&self) -> bool {
        let living = self.workers.iter().filter(|worker| worker.is_alive);
        living.map(|it| it.scheduler.holdings()).all(|it| it.slots_busy + it.incoming == 0)
    }

    fn submit(&mut self, after: Duration, job: Job) {
        let worker = job.worker.unwrap_or_else(|| self.random.random_range(0..self.workers.len()));
        let number = self.ledger.add(job, false);
        self.pending += 1;
        self.plan(after, worker, Step::Send(number));
    }

    fn plan(&mut self, after: Duration, worker: usize, step: Step) {
        self.count += 1;
        self.agenda.insert((self.now + after, self.count), (worker, step));
    }

    fn step(&mut self, at: usize, step: Step) {
        let worker = &self.workers[at];
        if worker.is_alive && self.now < worker.paused_until && !matches!(step, Step::Strike(_)) {
            // On waking, its timers ring before it has read anything.
            let extra = Duration::from_nanos(u64::from(!matches!(step, Step::Timer)));
            return self.plan(worker.paused_until - self.now + extra, at, step);
        }
        self.pending -= usize::from(matches!(step, Step::Send(_) | Step::Strike(_)));
        if !worker.is_alive {
            return;
        }
        let held = |job| worker.jobs.get(&job).copied();
        match step {
            Step::Send(number) => {
                let job = self.new_id();
                self.take(at, job, number);
            }
            Step::Renew(job) => _ = self.workers[at].placeholders.remove(&job),
            Step::Fetch(job, batch) => self.fetch(at, job, batch),
            Step::Parsed(job, arrived) if held(job).is_some() => {
                self.arrive(at, job, arrived, true)
            }
            Step::Offer(number, message) => {
                let job = self.hold(at, number);
                self.plan(ms(1), at, Step::Parsed(job, message.job_arrived(self.epoch + self.now)));
                self.deliver(at, Event::Offered(job, message));
            }
            Step::Deliver(event) => {
                if let Event::EngineHealth(is_healthy) = event {
                    self.workers[at].has_engine = is_healthy;
                    self.ledger.disturb(self.now);
                }
                self.deliver(at, event);
            }
            Step::Timer if worker.timer.is_some_and(|timer| timer <= self.now) => {
                self.workers[at].timer = None;
                self.deliver(at, Event::Timeout);
            }
            Step::Begin(job) if let Some(number) = held(job) => {
                self.deliver(at, Event::Began(job, self.ledger.jobs[number].gives_way()));
            }
            Step::Finish(job) if let Some(number) = held(job) => {
                let Job { length: time, tenant, .. } = self.ledger.jobs[number].job;
                self.deliver(at, Event::Spent(tenant, TOKENS));
                self.end(at, job, Outcome::Answered);
                self.deliver(at, Event::Measured { time, tokens: Some(TOKENS) });
            }
            Step::GiveWay(job) if let Some(number) = held(job) => self.give_way(at, job, number),
            Step::Cancel(number) => self.cancel(number),
            Step::Strike(fault) => self.strike(at, fault),
            _ => {}
        }
        self.pull_rows(at);
        self.ledger.check(self.now, at, &self.workers);
    }

    fn take(&mut self, at: usize, job: JobId, number: usize) {
        let Job { fingerprint, cancel, timeout, .. } = self.ledger.jobs[number].job;
        // The worker answers 409 before the scheduler hears of the job.
        if fingerprint.is_some_and(|it| it != self.scenario.workers[at].fingerprint) {
            return;
        }
        if let Some(after) = cancel.into_iter().chain(timeout).min() {
            self.plan(after, at, Step::Cancel(number));
        }
        self.ledger.taken(self.now, number, at);
        self.workers[at].jobs.insert(job, number);
        self.arrive(at, job, self.epoch + self.now, !self.ledger.jobs[number].is_row);
    }

    fn new_id(&mut self) -> JobId {
        self.count += 1;
        JobId(self.count)
    }

    fn hold(&mut self, at: usize, number: usize) -> JobId {
        let job = self.new_id();
        self.workers[at].jobs.insert(job, number);
        job
    }

    fn arrive(&mut self, at: usize, id: JobId, arrived: Instant, is_movable: bool) {
        let number = self.workers[at].jobs[&id];
        let record = &self.ledger.jobs[number];
        let Job { tenant, class, timeout, streams, fingerprint, ref blocks, .. } = record.job;
        let movable = Movable { bytes: 100, is_pinned: fingerprint.is_some(), streams };
        let ticket = Ticket {
            tenant,
            class: Class { is_fresh: class.is_fresh && record.pauses == 0, ..class },
            arrived,
            deadline: timeout.filter(|_| is_movable).map(|timeout| arrived + timeout),
            max_tokens: u32::MAX,
            is_row: record.is_row,
            movable: is_movable.then_some(movable),
            prefix: (is_movable && !blocks.is_empty()).then(|| prefix_of(blocks)),
        };
        self.ledger.queued(self.now, number, ticket.class, is_movable);
        self.deliver(at, Event::Arrived(id, ticket));
    }

    fn end(&mut self, at: usize, job: JobId, outcome: Outcome) {
        let number = self.workers[at].jobs.remove(&job).unwrap();
        self.ledger.ended(number, at, outcome);
        self.deliver(at, Event::Ended(job));
        if let Some(next) = self.scenario.jobs.pop() {
            self.submit(ms(5), next);
        }
        self.send_again(number, ms(5));
    }

    fn send_again(&mut self, number: usize, after: Duration) {
        let job = &self.ledger.jobs[number].job;
        if self.now + after < job.again_until {
            self.submit(after, job.clone());
        }
    }

    /// As in a worker, a job that is on its way to a peer notices nothing.
    fn cancel(&mut self, number: usize) {
        let record = &self.ledger.jobs[number];
        let Some(at) = record.holder else { return };
        let held = self.workers[at].jobs.iter().find(|(_, it)| **it == number);
        match held
            .filter(|_| record.senders.is_empty() && self.workers[at].paused_until <= self.now)
        {
            Some((&job, _)) => {
                let start = record.start.filter(|_| record.job.timeout.is_some());
                self.end(at, job, Outcome::Cancelled);
                if let Some((start, _)) = start {
                    self.deliver(at, Event::Measured { time: self.now - start, tokens: None });
                }
            }
            None => self.plan(ms(100), at, Step::Cancel(number)),
        }
    }

    fn give_way(&mut self, at: usize, job: JobId, number: usize) {
        if self.ledger.jobs[number].gives_way() != GivesWay::Never {
            self.ledger.paused(self.now, number, at);
            self.workers[at].jobs.remove(&job);
            self.deliver(at, Event::Ended(job));
            let (job, arrived) = (self.hold(at, number), self.ledger.jobs[number].arrived);
            self.arrive(at, job, self.epoch + arrived, false);
        }
    }

    /// As many placeholders wait for each batch as the worker has slots, or one for a limited tenant.
    fn pull_rows(&mut self, at: usize) {
        for batch in 0..self.scenario.batches.len() {
            let ((rows, Job { tenant, .. }), worker) =
                (&self.scenario.batches[batch], &self.workers[at]);
            let (tenant, slots) = (*tenant, self.scenario.workers[at].batch_slots.min(*rows));
            let is_limited = self.scenario.policy.rules(tenant).max_concurrency.is_some();
            let wanted = if is_limited { slots.min(1) } else { slots };
            let waiting = worker.placeholders.values().filter(|it| **it == batch).count();
            for _ in waiting..wanted * usize::from(worker.is_alive && !worker.is_draining) {
                let job = self.new_id();
                self.workers[at].placeholders.insert(job, batch);
                self.deliver(at, Event::RowWaits(job, tenant));
            }
        }
    }

    fn fetch(&mut self, at: usize, job: JobId, batch: usize) {
        self.workers[at].fetching -= 1;
        let (rows, row) = &mut self.scenario.batches[batch];
        let Some(left) = rows.checked_sub(1) else { return self.deliver(at, Event::Ended(job)) };
        *rows = left;
        let number = self.ledger.add(row.clone(), true);
        self.take(at, job, number);
    }

    fn strike(&mut self, at: usize, fault: Fault) {
        let worker = &mut self.workers[at];
        self.ledger.disturb(self.now);
        match fault {
            Fault::Killed | Fault::PoweredOff => {
                worker.is_alive = false;
                worker.cut_until = if fault == Fault::Killed { self.now } else { Duration::MAX };
                for mut job in self.ledger.died(at) {
                    (job.class.is_fresh, job.blocks) = (false, Vec::new());
                    let living = self.workers.iter().enumerate().filter(|(_, it)| it.is_alive);
                    let living = Vec::from_iter(living.map(|(at, _)| at));
                    job.worker =
                        living.get(self.random.random_range(0..living.len().max(1))).copied();
                    self.submit(SILENCE, job);
                }
            }
            Fault::Paused(time) => {
                worker.paused_until = worker.paused_until.max(self.now + time);
                self.ledger.disturb(self.now + time);
            }
            Fault::CutOff(time) => {
                worker.cut_until = worker.cut_until.max(self.now + time);
                // Peers that were forgotten meet again at a broadcast.
                self.ledger.disturb(self.now + time + ms(250) * self.workers.len().max(4) as u32);
            }
            Fault::EngineDown(time) => {
                self.plan(Duration::ZERO, at, Step::Deliver(Event::EngineHealth(false)));
                self.plan(time, at, Step::Deliver(Event::EngineHealth(true)));
            }
            Fault::Drained => {
                worker.is_draining = true;
                self.plan(Duration::ZERO, at, Step::Deliver(Event::Drain));
            }
        }
    }

    fn deliver(&mut self, at: usize, event: Event) {
        if !self.workers[at].is_alive {
            return;
        }
        self.deliveries += usize::from(matches!(event, Event::Received(_) | Event::Offered(..)));
        self.workers[at].scheduler.handle(self.epoch + self.now, event);
        while let Some(action) = self.workers[at].scheduler.poll_action() {
            self.act(at, action);
        }
        let next = (self.workers[at].scheduler.poll_timeout() - self.epoch).max(self.now);
        if self.workers[at].timer.is_none_or(|timer| next < timer) {
            self.workers[at].timer = Some(next);
            self.plan(next - self.now, at, Step::Timer);
        }
    }

    fn act(&mut self, at: usize, action: Action) {
        let number = |job: JobId| *self.workers[at].jobs.get(&job).expect("a job that it holds");
        match action {
            Action::Start(job) if let Some(&batch) = self.workers[at].placeholders.get(&job) => {
                self.workers[at].placeholders.remove(&job);
                self.workers[at].fetching += 1;
                self.plan(ms(1), at, Step::Fetch(job, batch));
            }
            Action::Refuse(job, _) if self.workers[at].placeholders.contains_key(&job) => {
                self.plan(ms(1000), at, Step::Renew(job));
            }
            Action::Start(job) => {
                let number = number(job);
                let left = self.ledger.started(self.now, number, at, &self.workers);
                self.plan(left, at, Step::Finish(job));
                if self.ledger.jobs[number].job.class.is_spare {
                    self.plan(ms(1), at, Step::Begin(job));
                }
            }
            Action::Pause(job) => {
                assert!(self.ledger.jobs[number(job)].job.class.is_spare, "a live job is paused");
                self.plan(ms(2), at, Step::GiveWay(job));
            }
            Action::Refuse(job, refusal) => {
                let number = number(job);
                self.workers[at].jobs.remove(&job);
                match refusal {
                    Refusal::NotGranted => {}
                    Refusal::PeerSilent => self.ledger.given_up(number, at, job),
                    _ => self.ledger.ended(number, at, Outcome::Refused(refusal)),
                }
                if let Refusal::OverQuota { retry_after } = refusal {
                    self.send_again(number, retry_after);
                }
            }
            Action::Accept(job) => self.ledger.accepted(number(job), at),
            Action::Move(job, to, message) => {
                let number = number(job);
                self.ledger.sent(number, at, job);
                self.transmit(at, to, Step::Offer(number, message));
            }
            Action::Moved(job) => {
                self.ledger.moved(number(job), at, job);
                self.workers[at].jobs.remove(&job);
            }
            Action::Stay(job) => {
                let number = self.ledger.stayed(self.now, number(job), at, job, &self.workers);
                self.workers[at].jobs.insert(job, number);
            }
            Action::Send(to, message) => {
                let is_grant = matches!(message.body, Body::Grant { .. });
                let ambush = self.ambush.take_if(|(victim, _)| *victim == at && is_grant);
                self.transmit(at, to, Step::Deliver(Event::Received(message)));
                if let Some((_, fault)) = ambush {
                    self.pending += 1;
                    self.plan(Duration::ZERO, at, Step::Strike(fault));
                }
            }
            Action::Broadcast(message) => {
                for to in 0..self.workers.len() {
                    if self.workers[to].is_alive {
                        self.transmit(
                            at,
                            PeerId(to as u64),
                            Step::Deliver(Event::Received(message.clone())),
                        );
                    }
                }
            }
        }
    }

    fn transmit(&mut self, from: usize, peer: PeerId, step: Step) {
        let Network { loss, repeats, stragglers, delay } = self.scenario.network;
        let to = peer.0 as usize;
        if self.workers[from].cut_until.max(self.workers[to].cut_until) > self.now {
            return;
        } else if !self.workers[to].is_alive {
            return self.plan(delay, from, Step::Deliver(Event::Unreachable(peer)));
        }
        // A link keeps its order, but for the stragglers.
        let usual = delay / (1 + (from * 7 + to * 3) as u32 % 4);
        for _ in 0..1 + usize::from(self.random.random_bool(repeats)) {
            let is_late = self.random.random_bool(stragglers);
            let delay = if is_late { ms(self.random.random_range(0..5000)) } else { usual };
            if !self.random.random_bool(loss) {
                self.plan(delay, to, step.clone());
            }
        }
    }
}
