//! What a worker holds now: its gauges, and the `data` of each endpoint in `$SRV.STATS`.

use std::collections::BTreeMap;
use std::sync::Arc;

use inferry_engine::Engine;
use inferry_telemetry::{Metrics, Watched};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{Counts, TenantLoad};
use crate::Denied;
use crate::batch::Sources;
use crate::bus::Bus;
use crate::intake::Uploads;
use crate::placement::Placement;
use crate::reply::Budget;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Load {
    /// `ready`, or what keeps the worker from it.
    pub state: String,
    pub slots: usize,
    pub slots_busy: usize,
    /// Running and waiting.
    pub jobs: usize,
    pub jobs_waiting: usize,
    pub replay_bytes: usize,
    pub upload_bytes: usize,
    /// Since the worker's start, as are the errors.
    pub completion_tokens: u64,
    /// By kind.
    pub errors: BTreeMap<String, u64>,
    pub engines: Vec<EngineLoad>,
    /// A digest of its policy's rules, or `none`.
    pub policy: Option<String>,
    /// By the label that each has in the metrics.
    pub tenants: BTreeMap<String, TenantLoad>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EngineLoad {
    pub url: String,
    /// `whole`, `prefill` or `decode`.
    pub role: String,
    /// Null while the engine is out of service.
    pub protocol: Option<String>,
    pub calls: usize,
}

/// Where each figure is read.
pub(crate) struct Gauges {
    pub counts: Arc<Counts>,
    pub bus: Arc<Bus>,
    pub engine: Arc<dyn Engine>,
    pub placement: Placement,
    pub slots: usize,
    pub jobs: TaskTracker,
    pub replay_budget: Arc<Budget>,
    pub uploads: Arc<Uploads>,
    pub batches: Arc<Sources>,
    pub draining: CancellationToken,
    pub denied: Denied,
    pub site: String,
}

impl Gauges {
    fn is_denied(&self) -> bool {
        let mut kinds = self.counts.endpoints.iter().map(|endpoint| endpoint.kind);
        kinds.any(|kind| {
            self.denied.lock().contains(&self.bus.subjects.job(kind, &self.counts.model))
        })
    }

    pub fn load(&self) -> Load {
        let engines = self.engine.servers().into_iter().map(|server| EngineLoad {
            url: server.url,
            role: server.role.to_owned(),
            protocol: server.protocol.map(|protocol| protocol.name().to_owned()),
            calls: server.calls,
        });
        Load {
            state: self.obstacle().unwrap_or("ready").to_owned(),
            slots: self.slots,
            slots_busy: self.placement.holdings().slots_busy,
            jobs: self.jobs.len(),
            jobs_waiting: self.counts.waiting.get().unsigned_abs() as usize,
            replay_bytes: self.replay_budget.used(),
            upload_bytes: self.uploads.held_bytes(),
            completion_tokens: self.counts.completion_tokens.get(),
            errors: self.counts.errors(),
            engines: engines.collect(),
            policy: Some(self.counts.tenants.policy.get().digest()),
            tenants: self.counts.tenants.load(),
        }
    }
}

#[async_trait::async_trait]
impl Watched for Gauges {
    fn obstacle(&self) -> Option<&'static str> {
        if self.draining.is_cancelled() {
            Some("draining")
        } else if !self.bus.is_connected() {
            Some("no NATS server")
        } else if self.is_denied() {
            Some("no permission to subscribe to its jobs")
        } else if !self.engine.is_available() {
            Some("no healthy engine")
        } else {
            None
        }
    }

    async fn metrics(&self) -> String {
        let backlog = self.batches.backlog().await;
        let (load, now) = (self.load(), Metrics::labelled("model", &self.counts.model));
        let number = |value: usize| i64::try_from(value).unwrap_or(i64::MAX);
        for (name, value, help) in [
            ("slots", load.slots, "The most engine calls at once."),
            ("slots_busy", load.slots_busy, "Slots that are taken."),
            (
                "jobs_running",
                load.jobs.saturating_sub(load.jobs_waiting),
                "Jobs that have started.",
            ),
            ("replay_bytes", load.replay_bytes, "Frames that are kept for replay."),
            ("nats_connected", self.bus.is_connected().into(), "1 while there is a NATS server."),
        ] {
            now.gauge(name, help).set(number(value));
        }
        if let Some(rows) = backlog {
            let help = "Rows of this model's batches that no worker has finished.";
            now.gauge("batch_backlog_rows", help).set(number(rows as usize));
        }
        let each_engine = |name, help| now.gauges(name, &["engine", "role"], help);
        let up = each_engine("engine_up", "1 while the engine is in service.");
        let calls = each_engine("engine_calls", "This worker's open calls to the engine.");
        for engine in &load.engines {
            let labels = [&engine.url, &engine.role];
            up.with_label_values(&labels).set(engine.protocol.is_some().into());
            calls.with_label_values(&labels).add(number(engine.calls));
        }
        self.counts.all.text() + &now.text()
    }
}
