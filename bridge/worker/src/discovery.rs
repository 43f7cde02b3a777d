//! NATS service discovery, and the `models` subject.
//!
//! async-nats has a service API, but it counts a request only through its one `respond`, which
//! can't stream and drops an error's body.

use std::sync::Mutex;
use std::time::Duration;

use inferry_schemas::{JobError, JobKind, ServedModel, Subjects};
use inferry_text::Model;
use serde_json::{Value, json};

use crate::caller::Caller;
use crate::{Load, QUEUE_GROUP, Shared, lock};

const SERVICE: &str = "inferry";

pub(crate) struct Discovery {
    served: ServedModel,
    models_subject: String,
    started: String,
    host: String,
    endpoints: [Endpoint; 2],
}

struct Endpoint {
    kind: JobKind,
    subject: String,
    stats: Mutex<Stats>,
}

#[derive(Default)]
struct Stats {
    jobs: u64,
    errors: u64,
    last_error: String,
    nanoseconds: u64,
}

impl Discovery {
    pub fn new(worker: &str, model: &Model, subjects: &Subjects) -> Self {
        let mut served = ServedModel::default();
        served.model = model.name().to_owned();
        served.worker = worker.to_owned();
        served.fingerprint = model.fingerprint().to_owned();
        served.context_length = model.context_length();
        let endpoints = [JobKind::Chat, JobKind::Completion].map(|kind| Endpoint {
            kind,
            subject: subjects.job(kind, model.name()),
            stats: Mutex::default(),
        });
        let started = jiff::Timestamp::now().to_string();
        Self { served, models_subject: subjects.models(), started, host: host(), endpoints }
    }

    pub fn subjects(&self) -> Vec<String> {
        let scopes =
            [String::new(), format!(".{SERVICE}"), format!(".{SERVICE}.{}", self.served.worker)];
        let each_scope = |verb| scopes.iter().map(move |scope| format!("$SRV.{verb}{scope}"));
        let service = ["PING", "INFO", "STATS"].into_iter().flat_map(each_scope);
        service.chain([self.models_subject.clone()]).collect()
    }

    pub fn job_subjects(&self) -> impl Iterator<Item = (JobKind, &str)> {
        self.endpoints.iter().map(|endpoint| (endpoint.kind, endpoint.subject.as_str()))
    }

    pub fn record(&self, kind: JobKind, elapsed: Duration, error: Option<&JobError>) {
        for endpoint in self.endpoints.iter().filter(|endpoint| endpoint.kind == kind) {
            let mut stats = lock(&endpoint.stats);
            stats.jobs += 1;
            stats.nanoseconds = stats.nanoseconds.saturating_add(elapsed.as_nanos() as u64);
            if let Some(error) = error {
                stats.errors += 1;
                // Not the message, which may quote one caller to everyone.
                stats.last_error = format!("{}:{}", error.code, error.kind);
            }
        }
    }

    fn describe(&self, subject: &str, holdings: impl Fn() -> Value) -> Value {
        let Some(verb) = subject.strip_prefix("$SRV.").and_then(|rest| rest.split('.').next())
        else {
            return json!(self.served);
        };
        let mut body = json!({
            "type": format!("io.nats.micro.v1.{}_response", verb.to_lowercase()),
            "name": SERVICE,
            "id": self.served.worker,
            "version": env!("CARGO_PKG_VERSION"),
            "metadata": {
                "model": self.served.model,
                "fingerprint": self.served.fingerprint,
                "host": self.host,
            },
        });
        match verb {
            "INFO" => {
                body["description"] = "Serves chat and completion jobs from an LLM engine".into();
                body["endpoints"] = self.endpoints.iter().map(Endpoint::info).collect();
            }
            "STATS" => {
                body["started"] = self.started.as_str().into();
                body["endpoints"] = self.endpoints.iter().map(|it| it.stats(holdings())).collect();
            }
            _ => {}
        }
        body
    }
}

impl Endpoint {
    fn info(&self) -> Value {
        json!({"name": self.kind.as_str(), "subject": self.subject, "queue_group": QUEUE_GROUP})
    }

    fn stats(&self, holdings: Value) -> Value {
        let stats = lock(&self.stats);
        // Go's clients read these as signed.
        let nanoseconds = i64::try_from(stats.nanoseconds).unwrap_or(i64::MAX).unsigned_abs();
        let mut body = self.info();
        body["num_requests"] = stats.jobs.into();
        body["num_errors"] = stats.errors.into();
        body["last_error"] = stats.last_error.as_str().into();
        body["processing_time"] = nanoseconds.into();
        body["average_processing_time"] = nanoseconds.checked_div(stats.jobs).unwrap_or(0).into();
        body["data"] = holdings;
        body
    }
}

/// In a container, its own name.
fn host() -> String {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
    kernel.or_else(|| std::env::var("HOSTNAME").ok()).unwrap_or_default().trim().to_owned()
}

pub(crate) fn answer(shared: &Shared, inquiry: &async_nats::Message) {
    if let Some(asker) = Caller::of(inquiry, &shared.nats, &shared.config.subjects) {
        let body =
            shared.discovery.describe(&inquiry.subject, || json!(Load::of(shared))).to_string();
        shared.errand(async move { asker.publish(body.into(), None).await });
    }
}
