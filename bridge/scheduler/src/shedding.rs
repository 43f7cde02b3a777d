//! The jobs that are refused: for a full queue, for lack of time, or for lack of an engine.

use std::time::{Duration, Instant};

use crate::queue::Size;
use crate::{JobId, Refusal, Scheduler, TenantId, Timer};

/// The bodies of the jobs that have a place in the queue.
const MAX_QUEUE_BYTES: usize = 256 << 20;
/// Each slot is given after a look at every tenant that waits. Listed ones may wait besides these.
const MAX_TENANTS: usize = 4096;
/// How long a job with no place may look for a slot at a peer, and how many may.
const OVERFLOW_TIME: Duration = Duration::from_millis(150);
const MAX_OVERFLOW: Size = Size { jobs: 1024, bytes: 64 << 20 };
const RETRY_AFTER: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(5));
/// Stands for a call's time until one is measured.
const FIRST_GUESS: Duration = Duration::from_millis(500);
const MAX_OUTLIER: f64 = 4.0;
const HEAD_START: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(30));
/// A job that starts within this time, or a tenth of its limit, is never too late. So an idle fleet
/// tries every job, whatever the others took.
const PROMPT_START: Duration = Duration::from_millis(100);
/// How long a job waits while no worker that could run it is known to have an engine.
const NO_ENGINE_WAIT: Duration = Duration::from_millis(700);
const CHECK_ENGINE_EVERY: Duration = Duration::from_millis(50);

pub(crate) struct Shedding {
    /// `None` until a call has finished.
    typical: Option<Typical>,
    /// When the last caller that was refused is due back.
    last_retry: Instant,
    is_checking_engine: bool,
}

/// Moving averages over the latest calls.
#[derive(Clone, Copy)]
struct Typical {
    seconds: f64,
    deviation: f64,
    tokens: f64,
}

impl Shedding {
    pub fn new(now: Instant) -> Self {
        Self { typical: None, last_retry: now, is_checking_engine: false }
    }

    pub fn measure(&mut self, time: Duration, tokens: Option<u64>) {
        let (seconds, tokens) = match (time.as_secs_f64(), tokens, self.typical) {
            (seconds, Some(tokens), _) => (seconds.max(0.001), tokens.max(1) as f64),
            // Or once answers had become slower, none would finish to tell it.
            (cut, None, Some(typical)) if 1.5 * cut > typical.seconds => {
                (1.5 * cut, typical.tokens)
            }
            _ => return,
        };
        let typical = self.typical.get_or_insert(Typical { seconds, deviation: 0.0, tokens });
        // One job that takes a hundred times as long says little of the next.
        let scale = (MAX_OUTLIER * (typical.seconds + typical.deviation) / seconds).min(1.0);
        let (seconds, tokens) = (seconds * scale, (tokens * scale).max(1.0));
        let pull = |mean: &mut f64, sample: f64| *mean += (sample - *mean) / 16.0;
        pull(&mut typical.deviation, (seconds - typical.seconds).abs());
        pull(&mut typical.seconds, seconds);
        pull(&mut typical.tokens, tokens);
    }

    /// How much longer a job would rather wait for the worker that has its prefix.
    pub fn head_start(&self) -> Duration {
        (2 * self.call_time()).clamp(HEAD_START.0, HEAD_START.1)
    }

    fn call_time(&self) -> Duration {
        self.typical.map_or(FIRST_GUESS, |typical| seconds(typical.seconds))
    }

    /// Errs on the long side, since under overload every job starts as late as this allows.
    /// The latest live jobs' mean and twice their deviation, or less if `max_tokens` allows no more, plus a quarter.
    fn time_needed(&self, max_tokens: u32) -> Option<Duration> {
        let typical = self.typical?;
        let at_most = f64::from(max_tokens) * typical.seconds / typical.tokens;
        Some(seconds(1.25 * at_most.min(typical.seconds + 2.0 * typical.deviation)))
    }
}

fn seconds(value: f64) -> Duration {
    Duration::try_from_secs_f64(value).unwrap_or_default()
}

impl Scheduler {
    /// Whether so much more of a tenant's would keep a place in the queue.
    pub(crate) fn would_keep(&self, tenant: TenantId, jobs: usize, bytes: usize) -> bool {
        self.excess(jobs, bytes).is_none() || self.queue.is_outnumbered(tenant)
    }

    pub(crate) fn has_too_many_tenants(&self, tenant: TenantId) -> bool {
        self.queue.other_tenants(tenant) >= MAX_TENANTS && !self.policy.listed.contains_key(&tenant)
    }

    /// What the queue would have too much of, with so much more.
    fn excess(&self, jobs: usize, bytes: usize) -> Option<fn(Size) -> usize> {
        match self.queue.size() {
            size if size.bytes + bytes > MAX_QUEUE_BYTES => Some(|size| size.bytes),
            size if size.jobs + jobs > self.config.max_queue => Some(|size| size.jobs),
            _ => None,
        }
    }

    fn next_to_shed(&self) -> Option<JobId> {
        self.queue.last(self.excess(0, 0)?)
    }

    pub(crate) fn bound_queue(&mut self) {
        while let Some(job) = self.next_to_shed() {
            self.queue.overflow(job);
            let Size { jobs, bytes } = self.queue.overflow_size();
            if jobs <= MAX_OVERFLOW.jobs && bytes <= MAX_OVERFLOW.bytes && self.peers.len() > 0 {
                self.set_timer(OVERFLOW_TIME, Timer::Overflow(job));
            } else {
                self.turn_away(job);
            }
        }
    }

    pub(crate) fn on_overflow_timeout(&mut self, job: JobId) {
        if !self.queue.overflows(job) {
            return;
        }
        // A place may have come free, or have been taken by a job that should lose it first.
        if let Some(entry) = self.queue.remove(job) {
            self.queue.insert(job, entry);
        }
        while let Some(last) = self.next_to_shed() {
            self.turn_away(last);
        }
    }

    /// A continuation is never too late: its caller is reading.
    pub(crate) fn is_too_late(&self, job: JobId) -> bool {
        let Some(ticket) = self.queue.get(job).map(|entry| &entry.ticket) else { return false };
        let Some(deadline) = ticket.deadline.filter(|_| ticket.class.is_fresh) else {
            return false;
        };
        let search = self.config.affinity_wait * u32::from(ticket.prefix.is_some());
        self.now - ticket.arrived > search + PROMPT_START.max((deadline - ticket.arrived) / 10)
            && deadline - self.now
                <= self.shedding.time_needed(ticket.max_tokens).unwrap_or_default()
    }

    pub(crate) fn watch_engine(&mut self) {
        if self.engine_lost_at.is_some()
            && !self.queue.is_empty()
            && !std::mem::replace(&mut self.shedding.is_checking_engine, true)
        {
            self.set_timer(CHECK_ENGINE_EVERY, Timer::EngineCheck);
        }
    }

    pub(crate) fn check_engine(&mut self) {
        self.shedding.is_checking_engine = false;
        let Some(lost_at) = self.engine_lost_at else { return };
        let last_hope = |is_pinned: bool| {
            let fits = |fingerprint| !is_pinned || fingerprint == self.config.fingerprint;
            let peers = self.peers.iter().map(|(_, peer)| peer);
            let healthy = peers.filter(|peer| peer.is_serving() && fits(peer.status.fingerprint));
            healthy.map(|peer| peer.heard).fold(lost_at, Instant::max)
        };
        let hopes = [false, true].map(last_hope);
        let hopeless = self.queue.iter().filter(|(_, entry)| {
            let hope =
                entry.ticket.movable.map_or(lost_at, |_| hopes[usize::from(entry.is_pinned())]);
            self.now - hope.max(entry.entered) >= NO_ENGINE_WAIT
        });
        for job in Vec::from_iter(hopeless.map(|(job, _)| job)) {
            self.refuse(job, Refusal::NoEngine);
        }
        self.watch_engine();
    }

    /// Callers are asked back one after another, at twice the rate at which places come free. So
    /// however many they are, their retries stay few. A continuation need not wait for the others.
    pub(crate) fn turn_away(&mut self, job: JobId) {
        let gap = self.shedding.call_time().div_f64(2.0 * self.config.slots.max(1) as f64);
        let retry_after = match self.queue.get(job).is_some_and(|it| it.ticket.class.is_fresh) {
            true => {
                let wait = ((self.shedding.last_retry - self.now) + gap).min(RETRY_AFTER.1);
                self.shedding.last_retry = self.now + wait;
                wait
            }
            false => gap.min(FIRST_GUESS),
        };
        self.refuse(job, Refusal::QueueFull { retry_after: retry_after.max(RETRY_AFTER.0) });
    }
}
