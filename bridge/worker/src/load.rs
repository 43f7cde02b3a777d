//! What a worker holds now: the `data` of each endpoint in `$SRV.STATS`.

use std::collections::BTreeMap;

use inferry_telemetry::Watched;
use serde::{Deserialize, Serialize};

use crate::Shared;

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

impl Load {
    pub(crate) fn of(shared: &Shared) -> Self {
        let slots = shared.config.max_concurrency as usize;
        let engines = shared.engine.servers().into_iter().map(|server| EngineLoad {
            url: server.url,
            role: server.role.to_owned(),
            protocol: server.protocol.map(|protocol| protocol.name().to_owned()),
            calls: server.calls,
        });
        Self {
            state: shared.obstacle().unwrap_or("ready").to_owned(),
            slots,
            slots_busy: slots - shared.admission.free_slots(),
            jobs: shared.jobs.len(),
            jobs_waiting: shared.counts.waiting.get().unsigned_abs() as usize,
            replay_bytes: shared.controls.budget.used(),
            upload_bytes: shared.uploads.held_bytes(),
            completion_tokens: shared.counts.completion_tokens.get(),
            errors: shared.counts.errors(),
            engines: engines.collect(),
        }
    }
}
