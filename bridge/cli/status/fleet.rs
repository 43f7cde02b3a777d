//! Asks the workers about themselves. `$SRV.STATS` tells all; from another account only the
//! `models` subject is in reach.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::ensure;
use async_nats::connection::State;
use futures_util::StreamExt;
use inferry_client::Client;
use inferry_schemas::{JobKind, ServedModel, Subjects};
use inferry_worker::{Load, TenantLoad};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

/// How much later than its model a worker's statistics may come.
const STRAGGLERS: Duration = Duration::from_millis(500);
/// Once none is missing, for those that have told no model.
const NEXT_WAIT: Duration = Duration::from_millis(20);

#[derive(Serialize)]
pub struct Fleet {
    #[serde(skip)]
    asked: Instant,
    pub models: Vec<Model>,
    pub workers: Vec<Worker>,
}

#[derive(Serialize)]
pub struct Model {
    pub model: String,
    pub workers: usize,
    /// The shortest among its workers.
    pub context_length: Option<u32>,
    /// With several, an answer can't go on at every worker.
    pub fingerprints: BTreeSet<String>,
    /// With several, its workers disagree on shares and limits.
    pub policies: BTreeSet<String>,
    pub tenants: BTreeMap<String, TenantLoad>,
}

#[derive(Default, Serialize)]
pub struct Worker {
    pub id: String,
    pub model: String,
    pub fingerprint: String,
    pub context_length: Option<u32>,
    #[serde(flatten)]
    pub detail: Option<Detail>,
}

#[derive(Serialize)]
pub struct Detail {
    pub host: String,
    pub site: String,
    pub version: String,
    pub started: String,
    pub jobs_ended: u64,
    /// Since the last time that the fleet was asked.
    pub tokens_per_second: Option<f64>,
    #[serde(flatten)]
    pub load: Load,
}

/// The parts of an answer to `$SRV.STATS` that are of use here.
#[derive(Deserialize)]
struct Stats {
    id: String,
    version: String,
    started: String,
    metadata: BTreeMap<String, String>,
    endpoints: Vec<Endpoint>,
}

#[derive(Deserialize)]
struct Endpoint {
    subject: String,
    num_requests: u64,
    #[serde(default)]
    data: Load,
}

impl Fleet {
    pub async fn ask(
        client: &Client,
        subjects: &Subjects,
        last: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let (nats, asked) = (client.nats(), Instant::now());
        ensure!(nats.connection_state() == State::Connected, "no NATS server can be reached");
        let address = nats.new_inbox();
        let mut inbox = nats.subscribe(address.clone()).await?;
        nats.publish_with_reply("$SRV.STATS.inferry", address, "".into()).await?;

        let served = client.models().await?.into_iter().map(Worker::serving);
        let mut workers: BTreeMap<_, _> = served.map(|it| (it.id.clone(), it)).collect();
        let mut missing = workers.len();
        let last_call = Instant::now() + STRAGGLERS;
        let deadline = |missing| if missing > 0 { last_call } else { Instant::now() + NEXT_WAIT };
        while Instant::now() < last_call
            && let Ok(Some(message)) = timeout_at(deadline(missing), inbox.next()).await
            && message.status.is_none()
        {
            let Ok(stats) = serde_json::from_slice::<Stats>(&message.payload) else { continue };
            if stats.is_of(subjects) {
                missing = missing.saturating_sub(workers.contains_key(&stats.id).into());
                workers.entry(stats.id.clone()).or_default().learn(stats);
            }
        }
        if let Some(last) = last {
            for before in &last.workers {
                if let Some(worker) = workers.get_mut(&before.id) {
                    worker.compare(before, asked - last.asked);
                }
            }
        }
        let mut workers = Vec::from_iter(workers.into_values());
        workers.sort_by(|a, b| a.model.cmp(&b.model));
        let models = workers.chunk_by(|a, b| a.model == b.model).map(Model::of).collect();
        Ok(Self { asked, models, workers })
    }
}

impl Stats {
    /// `$SRV` is shared by the fleets of all prefixes.
    fn is_of(&self, subjects: &Subjects) -> bool {
        let Some(model) = self.metadata.get("model") else { return false };
        let mut jobs = JobKind::ALL.iter().map(|&kind| subjects.job(kind, model));
        jobs.any(|subject| self.endpoints.iter().any(|endpoint| endpoint.subject == subject))
    }
}

impl Model {
    fn of(workers: &[Worker]) -> Self {
        let loads = || workers.iter().filter_map(|worker| Some(&worker.detail.as_ref()?.load));
        let mut tenants = BTreeMap::<_, TenantLoad>::new();
        for (name, load) in loads().flat_map(|load| &load.tenants) {
            tenants.entry(name.clone()).or_default().add(load);
        }
        Self {
            policies: loads()
                .map(|load| load.policy.as_deref().unwrap_or("none").to_owned())
                .collect(),
            tenants,
            model: workers[0].model.clone(),
            workers: workers.len(),
            context_length: workers.iter().filter_map(|worker| worker.context_length).min(),
            fingerprints: workers.iter().map(|worker| worker.fingerprint.clone()).collect(),
        }
    }
}

impl Worker {
    fn serving(served: ServedModel) -> Self {
        let ServedModel { model, alias_of, worker: id, fingerprint, context_length, .. } = served;
        let model = alias_of.unwrap_or(model);
        Self { id, model, fingerprint, context_length: Some(context_length), detail: None }
    }

    fn learn(&mut self, stats: Stats) {
        let Stats { id, version, started, mut metadata, mut endpoints } = stats;
        let mut take = |name| metadata.remove(name).unwrap_or_default();
        (self.id, self.model, self.fingerprint) = (id, take("model"), take("fingerprint"));
        let jobs_ended = endpoints.iter().map(|it| it.num_requests).fold(0, u64::saturating_add);
        let load = endpoints.pop().map(|endpoint| endpoint.data).unwrap_or_default();
        let (host, site) = (take("host"), take("site"));
        self.detail = Some(Detail {
            host,
            site,
            version,
            started,
            jobs_ended,
            tokens_per_second: None,
            load,
        });
    }

    fn compare(&mut self, before: &Self, elapsed: Duration) {
        if let (Some(now), Some(before)) = (&mut self.detail, &before.detail) {
            let tokens = now.load.completion_tokens.saturating_sub(before.load.completion_tokens);
            now.tokens_per_second = Some(tokens as f64 / elapsed.as_secs_f64());
        }
    }
}
