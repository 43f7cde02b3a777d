//! A fleet, its jobs and its faults, all drawn from one seed.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use inferry_scheduler::{Class, GivesWay, Policy, Rules, TenantId};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

pub const LIVE: Class = Class { is_spare: false, is_fresh: true, priority: 0 };

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub workers: Vec<Machine>,
    pub max_queue: usize,
    pub jobs: Vec<Job>,
    /// So many callers send the jobs in turn, each as soon as its last has ended, whatever its `at`.
    pub callers: Option<usize>,
    /// So many rows like this job, for the whole fleet, which pulls them as it has room.
    pub batches: Vec<(usize, Job)>,
    pub policy: Policy,
    pub faults: Vec<(Duration, usize, Fault)>,
    pub network: Network,
    /// Moves take so much of the slots that age decides only within a worker.
    pub has_slow_moves: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub slots: usize,
    pub batch_slots: usize,
    pub fingerprint: u64,
    pub site: u64,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub at: Duration,
    /// `None` for any, as in a queue group.
    pub worker: Option<usize>,
    pub tenant: TenantId,
    pub class: Class,
    pub length: Duration,
    pub timeout: Option<Duration>,
    /// The caller cancels it after this long.
    pub cancel: Option<Duration>,
    pub streams: bool,
    pub fingerprint: Option<u64>,
    pub gives_way: GivesWay,
    /// An id for each 512 tokens of the prompt. Equal ids are equal prefixes.
    pub blocks: Vec<u64>,
    /// Until then its caller sends it again whenever it has ended.
    pub again_until: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The server knows at once.
    Killed,
    /// It does not.
    PoweredOff,
    Paused(Duration),
    /// From its peers.
    CutOff(Duration),
    EngineDown(Duration),
    Drained,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Network {
    /// The shares of messages that are lost, that come twice, and that come seconds late.
    pub loss: f64,
    pub repeats: f64,
    pub stragglers: f64,
    /// At most, one way.
    pub delay: Duration,
}

impl Job {
    pub fn new(at: Duration, length: Duration) -> Self {
        let (worker, tenant, timeout, cancel, fingerprint, blocks, again_until) =
            Default::default();
        let (class, streams, gives_way) = (LIVE, true, GivesWay::Pausing);
        Self {
            at,
            worker,
            tenant,
            class,
            length,
            timeout,
            cancel,
            streams,
            fingerprint,
            gives_way,
            blocks,
            again_until,
        }
    }

    pub fn row(length: Duration) -> Self {
        Self { class: Class { is_spare: true, ..LIVE }, ..Self::new(Duration::ZERO, length) }
    }
}

impl Scenario {
    /// Equal workers on a good network, with nothing to do.
    pub fn calm(workers: usize, slots: usize) -> Self {
        Self {
            seed: 1,
            workers: vec![Machine { slots, batch_slots: slots, fingerprint: 1, site: 0 }; workers],
            max_queue: 4096,
            jobs: Vec::new(),
            callers: None,
            batches: Vec::new(),
            policy: Policy::default(),
            faults: Vec::new(),
            network: Network { delay: ms(1), ..Network::default() },
            has_slow_moves: false,
        }
    }

    pub fn random(seed: u64, workers: usize) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let mut scenario = Self { seed, ..Self::calm(workers, 1) };
        let (most_slots, fingerprints) =
            (random.random_range(1..=6), pick(&mut random, &[1, 1, 2]));
        for machine in &mut scenario.workers {
            machine.slots = random.random_range(1..=most_slots);
            machine.batch_slots = random.random_range(0..=machine.slots);
            machine.fingerprint = random.random_range(1..=fingerprints);
        }
        scenario.max_queue = pick(&mut random, &[0, 2, 4096, 4096]);
        scenario.network.delay = ms(pick(&mut random, &[1, 1, 5]));

        let slots: usize = scenario.workers.iter().map(|machine| machine.slots).sum();
        let (mean, load) =
            (pick(&mut random, &[100, 1000, 3000]), pick(&mut random, &[0.5, 1.0, 3.0]));
        let count = 8 * slots;
        let span = ms(mean).mul_f64(8.0 / load);
        let job = |random: &mut StdRng| {
            let mut job =
                Job::new(span.mul_f64(random.random()), ms(random.random_range(1..2 * mean)));
            job.class.is_spare = random.random_bool(0.1);
            job.class.is_fresh = random.random_bool(0.9);
            job.class.priority = pick(random, &[0, 0, 0, 0, 0, 0, -1, 7]);
            job.timeout = random.random_bool(0.1).then(|| ms(random.random_range(1..5 * mean)));
            job.cancel = random.random_bool(0.05).then(|| ms(random.random_range(0..mean)));
            job.streams = random.random_bool(0.5);
            job.fingerprint =
                random.random_bool(0.15).then(|| random.random_range(1..=fingerprints));
            job.gives_way = pick(random, &[GivesWay::Pausing, GivesWay::Never]);
            if random.random_bool(0.2) {
                job.blocks = vec![random.random_range(0..slots as u64)];
            }
            job
        };
        scenario.jobs = Vec::from_iter((0..count).map(|_| job(&mut random)));
        if random.random_bool(0.3) {
            let gives_way = pick(&mut random, &[GivesWay::Pausing, GivesWay::Restarting]);
            scenario.batches = vec![(3 * slots, Job { gives_way, ..Job::row(ms(2 * mean)) })];
        }

        if random.random_bool(0.4) {
            let mut share = || pick(&mut random, &[0.0, 0.02, 0.2]);
            let (loss, repeats, stragglers) = (share(), share(), share());
            scenario.network = Network { loss, repeats, stragglers, ..scenario.network };
        }
        for _ in 0..pick(&mut random, &[0, 0, 1, 3]) * workers.div_ceil(8) {
            let time = ms(pick(&mut random, &[100, 1000, 8000, 70_000]));
            use Fault::*;
            let faults =
                [Killed, PoweredOff, Paused(time), CutOff(time), EngineDown(time), Drained];
            let fault = pick(&mut random, &faults);
            scenario.faults.push((
                span.mul_f64(random.random()),
                random.random_range(0..workers),
                fault,
            ));
        }
        scenario
    }

    pub fn with_slow_moves(self, delay: Duration) -> Self {
        Self { network: Network { delay, ..self.network }, has_slow_moves: true, ..self }
    }

    pub fn with_random_tenants(mut self) -> Self {
        let mut random = StdRng::seed_from_u64(!self.seed);
        let tenants = pick(&mut random, &[1, 2, 3, 7]);
        for job in self.jobs.iter_mut().chain(self.batches.iter_mut().map(|(_, row)| row)) {
            job.tenant = TenantId(random.random_range(0..tenants));
        }
        for tenant in 0..tenants {
            let limit = pick(&mut random, &[0, 0, 0, 1, 3]) * self.workers.len().div_ceil(4);
            let rules = Rules {
                weight: pick(&mut random, &[1.0, 1.0, 4.0, 0.1]),
                max_concurrency: NonZeroU32::new(limit as u32),
                tokens_per_minute: NonZeroU64::new(pick(&mut random, &[0, 0, 0, 0, 2000])),
            };
            self.policy.listed.insert(TenantId(tenant), rules);
        }
        self
    }
}

fn pick<T: Copy>(random: &mut StdRng, choices: &[T]) -> T {
    *choices.choose(random).unwrap()
}
