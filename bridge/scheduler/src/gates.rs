//! A worker's side of `max_concurrency`. A limited tenant's job waits at a gate until the tenant's
//! home permits it, and has that permit wherever it goes, until it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::message::{Body, PeerId, Report, Standing, small};
use crate::queue::Entry;
use crate::{JobId, Scheduler, TenantId, Timer};

/// Reports are repeated this often. Silence is counted in ticks, so a paused worker blames nobody.
const TICK: Duration = Duration::from_millis(500);
const MAX_SILENT_TICKS: u32 = 4;
/// A new home knows of every call after one tick. Until then it is asked for no permit.
const SETTLING_TIME: Duration = Duration::from_millis(750);
/// A job that has moved counts at its sender for this long, so that the home never misses it.
const OVERLAP: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct Gates {
    by_tenant: BTreeMap<TenantId, Gate>,
    permits: BTreeMap<JobId, TenantId>,
    /// The gates that have something new to report.
    changed: BTreeSet<TenantId>,
    last_report: u64,
    is_ticking: bool,
}

struct Gate {
    /// The jobs that have a permit.
    held: BTreeSet<JobId>,
    home: Option<PeerId>,
    asks_from: Instant,
    /// The latest report's number, and its count of permits.
    reported: (u64, usize),
    awaits_answer: bool,
    /// It reports again as soon as that answer comes.
    has_news: bool,
    silent_ticks: u32,
}

impl Scheduler {
    pub(crate) fn needs_permit(&self, job: JobId, tenant: TenantId) -> bool {
        self.policy.rules(tenant).max_concurrency.is_some()
            && !self.gates.permits.contains_key(&job)
    }

    /// Counts a job against its tenant's limit, if there is one.
    pub(crate) fn hold_permit(&mut self, job: JobId, tenant: TenantId) {
        if self.needs_permit(job, tenant) {
            self.gates.permits.insert(job, tenant);
            self.touch_gate(tenant).insert(job);
        }
    }

    pub(crate) fn release_permit(&mut self, job: JobId) {
        if let Some(tenant) = self.gates.permits.remove(&job) {
            self.touch_gate(tenant).remove(&job);
        }
    }

    /// The job's receiver has it now.
    pub(crate) fn pass_permit_on(&mut self, job: JobId) {
        if let Some(tenant) = self.gates.permits.remove(&job) {
            self.set_timer(OVERLAP, Timer::Overlap(tenant, job));
        }
    }

    /// Has the tenant's gate report soon. Returns the jobs that have its permits.
    pub(crate) fn touch_gate(&mut self, tenant: TenantId) -> &mut BTreeSet<JobId> {
        self.start_ticking();
        self.gates.changed.insert(tenant);
        let gate = self.gates.by_tenant.entry(tenant).or_insert_with(|| Gate {
            held: BTreeSet::new(),
            home: None,
            asks_from: self.peers.changed + SETTLING_TIME,
            reported: (0, 0),
            awaits_answer: false,
            has_news: false,
            silent_ticks: 0,
        });
        &mut gate.held
    }

    pub(crate) fn start_ticking(&mut self) {
        if !std::mem::replace(&mut self.gates.is_ticking, true) {
            self.set_timer(TICK, Timer::Tick);
        }
    }

    pub(crate) fn on_tick(&mut self) {
        let mut silent = BTreeSet::new();
        for (tenant, gate) in &mut self.gates.by_tenant {
            (gate.awaits_answer, gate.silent_ticks) = (false, gate.silent_ticks + 1);
            silent.extend(gate.home.filter(|_| gate.silent_ticks > MAX_SILENT_TICKS));
            self.gates.changed.insert(*tenant);
        }
        silent.into_iter().for_each(|home| self.peers.remove(home, self.now));
        self.age_reports();
        self.gates.is_ticking = false;
        if !self.gates.by_tenant.is_empty() || !self.permits.is_empty() {
            self.start_ticking();
        }
    }

    pub(crate) fn leave_home(&mut self, peer: PeerId) {
        let gates = self.gates.by_tenant.iter().filter(|(_, gate)| gate.home == Some(peer));
        self.gates.changed.extend(gates.map(|(tenant, _)| *tenant));
    }

    /// After a new policy. Calls that run go on, and count.
    pub(crate) fn regate(&mut self) {
        for (job, flow) in self.slots.holders() {
            self.hold_permit(job, flow.tenant);
        }
        let is_misplaced = |&(job, entry): &(JobId, &Entry)| {
            entry.is_gated != self.needs_permit(job, entry.ticket.tenant)
        };
        for job in Vec::from_iter(self.queue.iter().filter(is_misplaced).map(|(job, _)| job)) {
            self.requeue(job);
        }
    }

    pub(crate) fn send_reports(&mut self) {
        for tenant in std::mem::take(&mut self.gates.changed) {
            if let Some(gate) = self.gates.by_tenant.remove(&tenant) {
                let gate = self.report(tenant, gate);
                self.gates.by_tenant.extend(gate.map(|gate| (tenant, gate)));
            }
        }
    }

    /// A permit counts only for the latest report, so the home knows that older ones are unused.
    pub(crate) fn on_permit(&mut self, tenant: TenantId, report: u64, upto: usize) {
        let gate = self.gates.by_tenant.get_mut(&tenant);
        let Some(gate) = gate.filter(|gate| gate.reported.0 == report) else { return };
        let (held, new) = (gate.held.len(), upto.saturating_sub(gate.reported.1));
        (gate.awaits_answer, gate.silent_ticks) = (false, 0);
        if new > 0 || gate.has_news {
            self.gates.changed.insert(tenant);
        }
        for _ in 0..new {
            let Some((_, job)) = self.queue.first_gated(tenant) else { break };
            let Some(entry) = self.queue.remove(job) else { break };
            self.hold_permit(job, tenant);
            self.place(job, Entry { entered: self.now, ..entry });
        }
        self.give_permits_back(tenant, held.saturating_sub(upto));
    }

    /// Returns the gate, unless it is no longer needed.
    fn report(&mut self, tenant: TenantId, mut gate: Gate) -> Option<Gate> {
        let home = self.tenant_home(tenant);
        if gate.home.replace(home).is_some_and(|old| old != home) {
            (gate.asks_from, gate.silent_ticks) = (self.now + SETTLING_TIME, 0);
        } else if gate.awaits_answer && gate.held.len() <= gate.reported.1 {
            // Or a flood of reports would outdate every permit before it came.
            return Some(Gate { has_news: true, ..gate });
        }
        let first = self.queue.first_gated(tenant).map(|(rank, _)| Standing::of(rank, self.now));
        let mut wanted = tenant.flows().map(|flow| small(self.queue.gated(flow)));
        if first.is_some() && self.now < gate.asks_from {
            wanted = [0; 2];
            self.set_timer(gate.asks_from - self.now, Timer::Gate(tenant));
        }
        self.gates.last_report += 1;
        gate.reported = (self.gates.last_report, gate.held.len());
        (gate.awaits_answer, gate.has_news) = (true, false);
        let report = Report {
            tenant,
            number: self.gates.last_report,
            limit: self.policy.rules(tenant).max_concurrency.map_or(u32::MAX, u32::from),
            held: small(gate.held.len()),
            spare: small(gate.held.iter().filter(|&&job| self.would_give_way(job)).count()),
            wanted,
            first,
        };
        self.send(home, Body::Report(report));
        (first.is_some() || !gate.held.is_empty()).then_some(gate)
    }

    fn would_give_way(&self, job: JobId) -> bool {
        self.queue.get(job).map_or(self.slots.gives_way(job), |it| it.ticket.class.is_spare)
    }

    /// The tenant's own live jobs want so many permits of its spare-capacity work.
    fn give_permits_back(&mut self, tenant: TenantId, count: usize) {
        let Some(gate) = self.gates.by_tenant.get(&tenant).filter(|_| count > 0) else { return };
        let held = gate.held.iter().copied();
        let mut spare = Vec::from_iter(held.filter(|&job| self.would_give_way(job)));
        spare.sort_by_key(|&job| self.slots.cost_of_giving_way(job));
        for job in spare.into_iter().take(count) {
            if self.queue.get(job).is_some() {
                self.release_permit(job);
                self.requeue(job);
            } else {
                self.give_way(job);
            }
        }
    }
}
