//! The gateway's metrics, and each request's mark on them and on its trace.

use std::sync::Arc;
use std::time::Instant;

use hyper::{HeaderMap, Method, StatusCode};
use inferry_client::schemas::{JobError, Tenant, TraceContext, Usage};
use inferry_telemetry::{
    HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Labels, Metrics, Span, SpanKind,
    TOKEN_SECONDS, WAIT_SECONDS, Watched,
};

use crate::Gateway;
use crate::route::Route;

/// Of models, and of tenants. A model is a label only once a worker has taken a job for it.
const MAX_LABELS: usize = 256;
/// As nginx has it.
const HUNG_UP: u16 = 499;

pub(crate) struct Counts {
    all: Metrics,
    models: Labels,
    tenants: Labels,
    open: IntGauge,
    requests: IntCounterVec,
    tenant_requests: IntCounterVec,
    prompt_tokens: IntCounterVec,
    completion_tokens: IntCounterVec,
    duration: HistogramVec,
    first_token: HistogramVec,
    token_time: HistogramVec,
    /// Both are for the models whose jobs are held.
    pub waiting: IntGaugeVec,
    pub backlog: IntGaugeVec,
}

impl Counts {
    pub fn new() -> Self {
        let all = Metrics::default();
        let tokens = |name, help| all.counters(name, &["model"], help);
        Self {
            models: Labels::new(MAX_LABELS),
            tenants: Labels::new(MAX_LABELS),
            open: all.gauge("gateway_requests_open", "Requests that have come and not ended."),
            requests: all.counters(
                "gateway_requests_total",
                &["route", "model", "outcome", "code"],
                "Requests that ended.",
            ),
            tenant_requests: all.counters(
                "gateway_tenant_requests_total",
                &["tenant", "code"],
                "Requests with a valid key that ended.",
            ),
            prompt_tokens: tokens("gateway_prompt_tokens_total", "Of finished requests."),
            completion_tokens: tokens("gateway_completion_tokens_total", "Of finished requests."),
            duration: all.histograms(
                "gateway_request_duration_seconds",
                &["route"],
                WAIT_SECONDS,
                "From a request's head to its end.",
            ),
            first_token: all.histograms(
                "gateway_time_to_first_token_seconds",
                &["model"],
                WAIT_SECONDS,
                "From a streamed request's head to its first token.",
            ),
            token_time: all.histograms(
                "gateway_time_per_token_seconds",
                &["model"],
                TOKEN_SECONDS,
                "A streamed answer's mean time for each token after its first.",
            ),
            waiting: all.gauges(
                "gateway_jobs_waiting",
                &["model"],
                "Jobs that no worker has started yet.",
            ),
            backlog: all.gauges(
                "gateway_batch_backlog_rows",
                &["model"],
                "Batch rows that wait or run.",
            ),
            all,
        }
    }
}

#[async_trait::async_trait]
impl Watched for Gateway {
    fn obstacle(&self) -> Option<&'static str> {
        let cause = if self.draining.is_cancelled() { "draining" } else { "no NATS server" };
        (!self.is_ready()).then_some(cause)
    }

    async fn metrics(&self) -> String {
        self.counts.all.text()
    }
}

pub(crate) struct Meter {
    /// `None` for a probe, which leaves no mark.
    counts: Option<Arc<Counts>>,
    route: Route,
    span: Span,
    pub begun: Instant,
    /// `None` until its key is accepted.
    pub tenant: Option<Tenant>,
    first_token: Option<Instant>,
}

impl Meter {
    pub fn new(counts: &Arc<Counts>, route: Route, method: &Method, headers: &HeaderMap) -> Self {
        let counts = (!matches!(route, Route::Health | Route::Ready)).then(|| Arc::clone(counts));
        let mut span = Span::default();
        if let Some(counts) = &counts {
            counts.open.inc();
            let known = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
            let method = known.into_iter().find(|known| method == known);
            let name = || format!("{} {}", method.unwrap_or("HTTP"), route.name());
            span = Span::start(SpanKind::Server, trace_context(headers).as_ref(), name);
            span.set("http.request.method", method.unwrap_or("_OTHER"));
            span.set("http.route", route.name());
        }
        Self { counts, route, span, begun: Instant::now(), tenant: None, first_token: None }
    }

    /// The parent of the request's job.
    pub fn trace(&self) -> Option<&TraceContext> {
        self.span.context()
    }

    pub fn note_tenant(&mut self, tenant: Tenant) {
        self.span.set_text("inferry.tenant", tenant.as_str());
        self.tenant = Some(tenant);
    }

    pub fn note_status(&mut self, status: StatusCode) {
        self.span.set_count("http.response.status_code", status.as_u16().into());
    }

    pub fn note_token(&mut self) {
        self.first_token.get_or_insert_with(Instant::now);
    }

    /// `model` and `job` are known once a worker has taken the job.
    pub fn close(
        &mut self,
        model: Option<&str>,
        job: Option<&str>,
        outcome: Option<&Result<Usage, JobError>>,
    ) {
        let Some(counts) = self.counts.take() else { return };
        let label = model.map_or("", |model| counts.models.of(model));
        let (route, now) = (self.route.name(), Instant::now());
        let (word, code) = match outcome {
            Some(Ok(_)) => ("done", 200),
            Some(Err(error)) => (error.kind.as_str(), error.code),
            None => ("hung_up", HUNG_UP),
        };
        counts.open.dec();
        counts.requests.with_label_values(&[route, label, word, &code.to_string()]).inc();
        if let Some(tenant) = &self.tenant {
            let labels = [counts.tenants.of(tenant.as_str()), &code.to_string()];
            counts.tenant_requests.with_label_values(&labels).inc();
        }
        counts.duration.with_label_values(&[route]).observe((now - self.begun).as_secs_f64());
        if let Some(first) = self.first_token {
            let seconds = (first - self.begun).as_secs_f64();
            counts.first_token.with_label_values(&[label]).observe(seconds);
        }
        if let (Some(Ok(usage)), Some(_)) = (outcome, model) {
            counts.prompt_tokens.with_label_values(&[label]).inc_by(usage.prompt_tokens);
            counts.completion_tokens.with_label_values(&[label]).inc_by(usage.completion_tokens);
            if let (Some(first), tokens @ 2..) = (self.first_token, usage.completion_tokens) {
                let seconds = (now - first).as_secs_f64() / (tokens - 1) as f64;
                counts.token_time.with_label_values(&[label]).observe(seconds);
            }
        }
        if let (Some(model), Some(job)) = (model, job) {
            self.span.set_text("gen_ai.request.model", model);
            self.span.set_text("gen_ai.response.id", job);
        }
        if code >= 500 {
            self.span.fail(word);
        }
    }
}

fn trace_context(headers: &HeaderMap) -> Option<TraceContext> {
    let parent = headers.get(TraceContext::PARENT)?.to_str().ok()?;
    // The list may be spread over several headers.
    let states = headers.get_all(TraceContext::STATE).iter().filter_map(|it| it.to_str().ok());
    TraceContext::new(parent, Some(&Vec::from_iter(states).join(",")))
}
