//! NATS service discovery, and the `models` subject.
//!
//! async-nats has a service API, but it counts a request only through its one `respond`, which
//! can't stream and drops an error's body.

use std::sync::Arc;
use std::time::Duration;

use inferry_schemas::{JobError, JobKind, ServedModel};
use inferry_text::Model;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Gauges;
use crate::QUEUE_GROUP;
use crate::bus::Bus;
use crate::intake::tenant;
use crate::reply::Caller;

const SERVICE: &str = "inferry";

pub(crate) struct Discovery {
    served: ServedModel,
    /// The model's name, and then its aliases.
    names: Vec<String>,
    started: String,
    host: String,
    bus: Arc<Bus>,
    gauges: Arc<Gauges>,
}

pub(super) struct Endpoint {
    pub kind: JobKind,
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
    pub fn new(bus: Arc<Bus>, model: &Model, gauges: Arc<Gauges>) -> Self {
        let mut served = ServedModel::default();
        served.model = model.name().to_owned();
        served.worker.clone_from(&bus.worker);
        served.fingerprint = model.fingerprint().to_owned();
        served.context_length = model.context_length();
        served.kinds = model.kinds().iter().map(|kind| kind.as_str().to_owned()).collect();
        served.batch_format = Some(inferry_store::VERSION);
        let started = jiff::Timestamp::now().to_string();
        Self {
            served,
            names: model.names().map(str::to_owned).collect(),
            started,
            host: host(),
            bus,
            gauges,
        }
    }

    pub fn subjects(&self) -> Vec<String> {
        let scopes =
            [String::new(), format!(".{SERVICE}"), format!(".{SERVICE}.{}", self.served.worker)];
        let each_scope = |verb| scopes.iter().map(move |scope| format!("$SRV.{verb}{scope}"));
        let service = ["PING", "INFO", "STATS"].into_iter().flat_map(each_scope);
        service.chain([self.bus.subjects.models()]).collect()
    }

    pub fn answer(&self, inquiry: &async_nats::Message) {
        let Some(asker) = Caller::of(inquiry, &self.bus) else { return };
        let bodies =
            match inquiry.subject.strip_prefix("$SRV.").and_then(|rest| rest.split('.').next()) {
                Some(verb) => vec![self.describe(verb)],
                None => self.listing(inquiry),
            };
        for (asker, body) in bodies.into_iter().map(|body| (asker.clone(), body.to_string())) {
            self.bus.in_background(async move { asker.publish(body.as_bytes(), None).await });
        }
    }

    /// A name is not listed to a tenant that may not use it.
    fn listing(&self, inquiry: &async_nats::Message) -> Vec<Value> {
        let (policy, tenant) = (self.gauges.counts.tenants.policy.get(), tenant(inquiry));
        let is_allowed =
            |name: &&String| tenant.as_ref().is_ok_and(|it| policy.check_model(it, name).is_ok());
        let entry = |name: &String| {
            let mut served = self.served.clone();
            served.alias_of =
                Some(std::mem::replace(&mut served.model, name.clone())).filter(|own| own != name);
            served.batch_obstacle = self.gauges.batches.obstacle().map(str::to_owned);
            json!(served)
        };
        self.names.iter().filter(is_allowed).map(entry).collect()
    }

    fn describe(&self, verb: &str) -> Value {
        let mut body = json!({
            "type": format!("io.nats.micro.v1.{}_response", verb.to_lowercase()),
            "name": SERVICE,
            "id": self.served.worker,
            "version": env!("CARGO_PKG_VERSION"),
            "metadata": {
                "model": self.served.model,
                "fingerprint": self.served.fingerprint,
                "host": self.host,
                "site": self.gauges.site,
            },
        });
        let endpoints = self.gauges.counts.endpoints.iter();
        let info = |Endpoint { kind, .. }: &Endpoint, name: &str| {
            let subject = self.bus.subjects.job(*kind, name);
            json!({"name": kind.as_str(), "subject": subject, "queue_group": QUEUE_GROUP})
        };
        match verb {
            "INFO" => {
                let kinds = self.served.kinds.join(" and ");
                body["description"] = format!("Serves {kinds} jobs from an LLM engine").into();
                let named = |name| endpoints.clone().map(move |endpoint| (endpoint, name));
                let describe = |(endpoint, name): (_, &String)| {
                    let mut info = info(endpoint, name);
                    info["metadata"] = json!({"model": self.served.model});
                    info
                };
                body["endpoints"] = self.names.iter().flat_map(named).map(describe).collect();
            }
            "STATS" => {
                body["started"] = self.started.as_str().into();
                let holdings = json!(self.gauges.load());
                body["endpoints"] = endpoints
                    .map(|it| it.stats(info(it, &self.served.model), holdings.clone()))
                    .collect();
            }
            _ => {}
        }
        body
    }
}

impl Endpoint {
    pub fn new(kind: JobKind) -> Self {
        Self { kind, stats: Mutex::default() }
    }

    pub fn record(&self, elapsed: Duration, error: Option<&JobError>) {
        let mut stats = self.stats.lock();
        stats.jobs += 1;
        stats.nanoseconds = stats.nanoseconds.saturating_add(elapsed.as_nanos() as u64);
        if let Some(error) = error {
            stats.errors += 1;
            // Not the message, which may quote one caller to everyone.
            stats.last_error = format!("{}:{}", error.code, error.kind);
        }
    }

    fn stats(&self, mut body: Value, holdings: Value) -> Value {
        let stats = self.stats.lock();
        // Go's clients read these as signed.
        let nanoseconds = i64::try_from(stats.nanoseconds).unwrap_or(i64::MAX).unsigned_abs();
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
