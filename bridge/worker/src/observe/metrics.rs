//! The worker's metrics: what its jobs add up to.

use std::collections::BTreeMap;
use std::sync::Arc;

use inferry_schemas::{ErrorKind, JobError, JobKind};
use inferry_telemetry::prometheus::core::Collector;
use inferry_telemetry::{
    Histogram, IntCounter, IntCounterVec, IntGauge, Metrics, TOKEN_SECONDS, WAIT_SECONDS,
};
use inferry_tenants::CurrentPolicy;
use inferry_text::Model;

use super::Records;
use super::discovery::Endpoint;
use super::tenants::Tenants;
use crate::placement::Placement;

/// These are counted from 0, since Prometheus sees no rise in a series' first sample.
const ALARMING: [ErrorKind; 6] = [
    ErrorKind::Overloaded,
    ErrorKind::Internal,
    ErrorKind::EngineFailed,
    ErrorKind::EngineLost,
    ErrorKind::WorkerUnavailable,
    ErrorKind::Timeout,
];

pub(crate) struct Counts {
    pub model: String,
    pub worker: String,
    pub(super) all: Metrics,
    pub(super) endpoints: Vec<Endpoint>,
    pub tenants: Arc<Tenants>,
    jobs: IntCounterVec,
    pub waiting: IntGauge,
    pub moves: IntCounter,
    replays: IntCounterVec,
    pub continuations: IntCounter,
    pub prompt_tokens: IntCounter,
    pub cached_tokens: IntCounter,
    pub completion_tokens: IntCounter,
    pub reasoning_tokens: IntCounter,
    pub queue_time: Histogram,
    pub first_token: Histogram,
    pub token_gap: Histogram,
    pub job_time: Histogram,
}

impl Counts {
    pub fn new(
        model: &Model,
        worker: &str,
        policy: CurrentPolicy,
        placement: Placement,
        records: Option<Records>,
    ) -> Self {
        let all = Metrics::labelled("model", model.name());
        let wait = |name, help| all.histogram(name, WAIT_SECONDS, help);
        let counts = Self {
            model: model.name().to_owned(),
            worker: worker.to_owned(),
            endpoints: model.kinds().iter().copied().map(Endpoint::new).collect(),
            tenants: Arc::new(Tenants::new(&all, policy, placement, records)),
            jobs: all.counters("jobs_total", &["kind", "outcome", "code"], "Jobs that ended."),
            waiting: all.gauge("jobs_waiting", "Jobs that have come and not started."),
            moves: all.counter("moves_total", "Waiting jobs that went to another worker."),
            replays: all.counters("replays_total", &["outcome"], "Requests for lost frames."),
            continuations: all.counter("continuations_total", "Jobs started with `resume`."),
            prompt_tokens: all.counter("prompt_tokens_total", "Prompt tokens of finished jobs."),
            cached_tokens: all.counter("cached_tokens_total", "Those that an engine had cached."),
            completion_tokens: all.counter("completion_tokens_total", "Sampled tokens, as sent."),
            reasoning_tokens: all.counter("reasoning_tokens_total", "Reasoning of finished jobs."),
            queue_time: wait("queue_time_seconds", "From a job's arrival to its start."),
            first_token: wait("time_to_first_token_seconds", "From arrival to the first token."),
            job_time: wait("job_duration_seconds", "From arrival to the end of a finished job."),
            token_gap: all.histogram(
                "time_between_tokens_seconds",
                TOKEN_SECONDS,
                "From one delta of a choice to its next.",
            ),
            all,
        };
        for &kind in model.kinds() {
            counts.outcome(kind, "done", 200);
            for error in ALARMING.map(|cause| JobError::new(cause, "")) {
                counts.outcome(kind, &error.kind, error.code);
            }
        }
        for is_served in [true, false] {
            counts.replay(is_served);
        }
        counts
    }

    /// Only the worker's own words get here, so the labels are bounded.
    pub fn outcome(&self, kind: JobKind, outcome: &str, code: u16) -> IntCounter {
        self.jobs.with_label_values(&[kind.as_str(), outcome, &code.to_string()])
    }

    /// `None` for a kind that the worker does not serve.
    pub(super) fn endpoint(&self, kind: JobKind) -> Option<&Endpoint> {
        self.endpoints.iter().find(|endpoint| endpoint.kind == kind)
    }

    pub fn replay(&self, is_served: bool) -> IntCounter {
        self.replays.with_label_values(&[if is_served { "served" } else { "refused" }])
    }

    /// How many jobs have failed, by the error's kind.
    pub fn errors(&self) -> BTreeMap<String, u64> {
        let mut errors = BTreeMap::new();
        for series in self.jobs.collect().iter().flat_map(|family| family.get_metric()) {
            let label = |name| series.get_label().iter().find(|label| label.name() == name);
            if let (Some(outcome), Some(code)) = (label("outcome"), label("code"))
                && code.value() != "200"
                && let count @ 1.. = series.get_counter().get_value() as u64
            {
                *errors.entry(outcome.value().to_owned()).or_default() += count;
            }
        }
        errors
    }
}
