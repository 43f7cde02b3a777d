//! Each tenant's metrics, and what a job adds to them, to its quota and to its usage record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use inferry_schemas::Tenant;
use inferry_telemetry::{
    Histogram, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Labels, Metrics,
    WAIT_SECONDS,
};
use inferry_tenants::CurrentPolicy;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::usage::{Record, Records};
use crate::placement::{Placement, tenant_id};

/// Of tenants that the policy does not list. The others are `other`.
const MAX_LABELS: usize = 64;
/// In `$SRV.STATS`, which must fit one message.
const MAX_SHOWN: usize = 256;
/// Sampled tokens are charged in steps of this many, so that a token's way stays short.
const TOKEN_STEP: u64 = 64;

pub(crate) struct Tenants {
    pub policy: CurrentPolicy,
    pub records: Option<Records>,
    placement: Placement,
    labels: Labels,
    by_label: Mutex<BTreeMap<String, Arc<Series>>>,
    jobs: IntCounterVec,
    tokens: IntCounterVec,
    waiting: IntGaugeVec,
    slots_busy: IntGaugeVec,
    queue_time: HistogramVec,
}

struct Series {
    label: String,
    prompt_tokens: IntCounter,
    cached_tokens: IntCounter,
    resumed_tokens: IntCounter,
    completion_tokens: IntCounter,
    waiting: IntGauge,
    slots_busy: IntGauge,
    queue_time: Histogram,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TenantLoad {
    pub slots_busy: u64,
    pub jobs_waiting: u64,
    /// Since the worker's start.
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

/// One attempt at a job, as its tenant pays for it.
pub(super) struct Account {
    tenants: Arc<Tenants>,
    series: Arc<Series>,
    pub record: Record,
    /// It continues an earlier attempt, which has paid for the prompt.
    pub is_continuation: bool,
    pub has_called: bool,
    /// Prompt and resumed tokens, until the first token shows that the engine has read them.
    unread: u64,
    /// Sampled tokens that are counted and not yet sent.
    withheld: u64,
    /// The sampled tokens that are in the record alone so far.
    uncharged: u64,
}

impl Tenants {
    pub fn new(
        all: &Metrics,
        policy: CurrentPolicy,
        placement: Placement,
        records: Option<Records>,
    ) -> Self {
        let gauges = |name, help| all.gauges(name, &["tenant"], help);
        Self {
            policy,
            records,
            placement,
            labels: Labels::new(MAX_LABELS),
            by_label: Mutex::default(),
            jobs: all.counters("tenant_jobs_total", &["tenant", "outcome"], "Jobs that ended."),
            tokens: all.counters("tenant_tokens_total", &["tenant", "kind"], "Tokens, as billed."),
            waiting: gauges("tenant_jobs_waiting", "Jobs that have come and not started."),
            slots_busy: gauges("tenant_slots_busy", "Slots that the tenant has."),
            queue_time: all.histograms(
                "tenant_queue_time_seconds",
                &["tenant"],
                WAIT_SECONDS,
                "From a job's arrival to its start.",
            ),
        }
    }

    /// The busiest tenants, by label. It also brings their gauges of slots up to date.
    pub fn load(&self) -> BTreeMap<String, TenantLoad> {
        let (mut calls, by_label) = (self.placement.calls_by_tenant(), self.by_label.lock());
        let (named, other): (Vec<_>, Vec<_>) =
            by_label.values().partition(|series| series.label != Labels::OTHER);
        for series in named {
            series.slots_busy.set(calls.remove(&tenant_id(&series.label)).unwrap_or(0));
        }
        other.iter().for_each(|series| series.slots_busy.set(calls.values().sum()));

        let mut loads = Vec::from_iter(by_label.values().map(|it| (it.label.clone(), it.load())));
        loads.sort_by_key(|(_, it)| (it.slots_busy + it.jobs_waiting, it.completion_tokens));
        loads.into_iter().rev().take(MAX_SHOWN).collect()
    }

    fn series(&self, tenant: &Tenant) -> Arc<Series> {
        let is_known = tenant.is_default() || self.policy.get().listed.contains_key(tenant);
        let label = if is_known { tenant.as_str() } else { self.labels.of(tenant.as_str()) };
        let mut by_label = self.by_label.lock();
        if let Some(series) = by_label.get(label) {
            return Arc::clone(series);
        }
        let tokens = |kind| self.tokens.with_label_values(&[label, kind]);
        let series = Series {
            label: label.to_owned(),
            prompt_tokens: tokens("prompt"),
            cached_tokens: tokens("cached"),
            resumed_tokens: tokens("resumed"),
            completion_tokens: tokens("completion"),
            waiting: self.waiting.with_label_values(&[label]),
            slots_busy: self.slots_busy.with_label_values(&[label]),
            queue_time: self.queue_time.with_label_values(&[label]),
        };
        Arc::clone(by_label.entry(label.to_owned()).or_insert(Arc::new(series)))
    }
}

impl TenantLoad {
    pub fn add(&mut self, other: &Self) {
        self.slots_busy = self.slots_busy.saturating_add(other.slots_busy);
        self.jobs_waiting = self.jobs_waiting.saturating_add(other.jobs_waiting);
        self.prompt_tokens = self.prompt_tokens.saturating_add(other.prompt_tokens);
        self.completion_tokens = self.completion_tokens.saturating_add(other.completion_tokens);
    }
}

impl Series {
    fn load(&self) -> TenantLoad {
        TenantLoad {
            slots_busy: self.slots_busy.get().unsigned_abs(),
            jobs_waiting: self.waiting.get().unsigned_abs(),
            prompt_tokens: self.prompt_tokens.get(),
            completion_tokens: self.completion_tokens.get(),
        }
    }
}

impl Account {
    pub fn open(tenants: &Arc<Tenants>, tenant: Tenant) -> Self {
        Self {
            tenants: Arc::clone(tenants),
            series: tenants.series(&tenant),
            record: Record { tenant, ..Record::default() },
            is_continuation: false,
            has_called: false,
            unread: 0,
            withheld: 0,
            uncharged: 0,
        }
    }

    pub fn waiting(&self) -> &IntGauge {
        &self.series.waiting
    }

    /// With the resumed tokens, whether or not the engine has read them yet.
    pub fn prompt_tokens(&self) -> u64 {
        self.record.prompt_tokens + self.record.resumed_tokens + self.unread
    }

    pub fn note_start(&mut self, wait: Duration) {
        self.record.queue_ms = wait.as_millis();
        self.series.queue_time.observe(wait.as_secs_f64());
    }

    pub fn note_call(&mut self, prompt: u64, resumed: u64) {
        if !std::mem::replace(&mut self.has_called, true) {
            self.unread = prompt + resumed;
        }
    }

    /// More for the engine to read: a chat's images, or one input of an embedding job, which on a
    /// retry so pays only for the rest.
    pub fn note_input(&mut self, tokens: u64) {
        (self.has_called, self.unread) = (true, self.unread + tokens);
    }

    /// The engine has read so much of the job's prompts, or may have.
    pub fn charge_prompts(&mut self, tokens: u64) {
        self.unread = self.unread.saturating_sub(tokens);
        let (Record { prompt_tokens, resumed_tokens, .. }, series) =
            (&mut self.record, &self.series);
        let (count, counter) = match self.is_continuation {
            true => (resumed_tokens, &series.resumed_tokens),
            false => (prompt_tokens, &series.prompt_tokens),
        };
        *count += tokens;
        counter.inc_by(tokens);
        self.spend(tokens);
    }

    /// They are a part of `prompt_tokens`.
    pub fn note_cached(&mut self, tokens: u64) {
        let tokens = if self.is_continuation { 0 } else { tokens };
        self.record.cached_tokens += tokens;
        self.series.cached_tokens.inc_by(tokens);
    }

    /// They count now, or a caller that leaves before they are sent would have them for nothing.
    pub fn note_withheld(&mut self, tokens: u64) {
        self.add_sampled(tokens);
        self.withheld += tokens;
    }

    pub fn note_sent(&mut self, tokens: u64) {
        let counted = tokens.min(self.withheld);
        self.withheld -= counted;
        self.add_sampled(tokens - counted);
    }

    fn add_sampled(&mut self, tokens: u64) {
        if self.unread > 0 {
            self.charge_prompts(self.unread);
        }
        self.record.completion_tokens += tokens;
        self.uncharged += tokens;
        if self.uncharged >= TOKEN_STEP {
            self.charge();
        }
    }

    pub fn close(mut self, outcome: &str, time: Duration) {
        // An engine that failed before its first token has done the tenant no service.
        if !(outcome.starts_with("engine_") || outcome == "overloaded") {
            self.charge_prompts(self.unread);
        }
        self.charge();
        self.tenants.jobs.with_label_values(&[&self.series.label, outcome]).inc();
        if let Some(records) = self.tenants.records.as_ref().filter(|_| self.has_called) {
            let (outcome, total_ms) = (outcome.to_owned(), time.as_millis());
            records.publish(Record { outcome, total_ms, ..self.record });
        }
    }

    fn charge(&mut self) {
        let tokens = std::mem::take(&mut self.uncharged);
        self.series.completion_tokens.inc_by(tokens);
        self.spend(tokens);
    }

    fn spend(&self, tokens: u64) {
        let (Tenants { policy, placement, .. }, tenant) = (&*self.tenants, &self.record.tenant);
        if tokens > 0 && policy.get().rules(tenant).tokens_per_minute.is_some() {
            placement.spent(tenant, tokens);
        }
    }
}
