//! The fleet, as an HTTP caller should meet it: refusals come promptly, and hiccups not at all.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::TryStreamExt;
use inferry_api::http_error;
use inferry_client::async_nats::connection::State;
use inferry_client::schemas::{
    Encoding, ErrorKind, Event, JobError, ServedModel, Start, Tenant, TokenizerQuery, TraceContext,
};
use inferry_client::{Client, Error, Frames, PreparedJob, RetryPolicy};
use inferry_telemetry::IntGauge;
use inferry_tenants::Policy;
use tokio::time::Instant;

use crate::Config;
use crate::meter::Counts;

/// How long a full fleet is tried. After that, to wait is the caller's choice.
const RETRY_REFUSALS: Duration = Duration::from_secs(1);
/// How long a request waits for NATS, and then for the workers to reconnect as well.
const RETRY_OUTAGE: Duration = Duration::from_secs(5);
/// How long it is sent again while only silent workers get it.
const RETRY_SILENCE: Duration = Duration::from_secs(18);
/// Asking the fleet takes 200 ms, and a harness tokenizes thousands of texts one by one.
const MODEL_LIST_LIFE: Duration = Duration::from_secs(10);
const MODELS_SHOWN: usize = 20;
/// A longer name is no model's, and is not worth a question.
const MAX_MODEL_BYTES: usize = 512;

pub(crate) struct Fleet {
    /// The models whose jobs wait for a worker, each with how many do.
    held: HashMap<String, IntGauge>,
    hold_timeout: Duration,
    client: OnceLock<Client>,
    only_models: tokio::sync::Mutex<HashMap<Tenant, (String, Instant)>>,
}

/// The fleet as one tenant sees it.
pub(crate) struct View<'a> {
    fleet: &'a Fleet,
    client: Option<Client>,
    tenant: Tenant,
    policy: Arc<Policy>,
}

/// Counts a job that waits, until it is dropped.
struct Waiting<'a>(&'a IntGauge);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl Fleet {
    pub fn new(config: &Config, counts: &Counts) -> Self {
        let gauge = |model: &String| (model.clone(), counts.waiting.with_label_values(&[model]));
        let (held, hold_timeout) =
            (config.held_models.iter().map(gauge).collect(), config.hold_timeout);
        Self { held, hold_timeout, client: OnceLock::new(), only_models: Default::default() }
    }

    pub fn attach(&self, client: Client) {
        let mut retry = RetryPolicy::default();
        (retry.refusals, retry.outage, retry.silence) =
            (RETRY_REFUSALS, RETRY_OUTAGE, RETRY_SILENCE);
        let _ = self.client.set(client.with_encoding(Encoding::Bincode).with_retry_policy(retry));
    }

    pub fn is_connected(&self) -> bool {
        self.client.get().is_some_and(|client| client.nats().connection_state() == State::Connected)
    }

    pub fn seen_by(&self, tenant: Tenant, policy: Arc<Policy>) -> View<'_> {
        let client = self.client.get().map(|client| client.clone().with_tenant(tenant.clone()));
        View { fleet: self, client, tenant, policy }
    }

    /// Gets out the cancels of the jobs that were just dropped.
    pub async fn flush(&self) {
        if let Some(client) = self.client.get() {
            client.drain().await;
        }
    }
}

impl View<'_> {
    /// Submits a job, and returns once a worker has admitted it.
    pub async fn start(
        &self,
        model: &str,
        job: PreparedJob,
        trace: Option<&TraceContext>,
    ) -> Result<(Start, Frames), JobError> {
        self.ask(model, |client| async move {
            let mut frames = client.with_trace(trace.cloned()).stream_prepared(model, job).await?;
            match frames.try_next().await?.map(|frame| frame.event) {
                Some(Event::Start(start)) => Ok((start, frames)),
                _ => Err(Error::Protocol("the first frame is no `start`".into())),
            }
        })
        .await
    }

    /// Passes a body to the model's tokenizer, and gives the reply unread.
    pub async fn query(
        &self,
        query: TokenizerQuery,
        model: &str,
        body: Vec<u8>,
    ) -> Result<Vec<u8>, JobError> {
        self.ask(model, |client| async move { client.query_json(query, model, body.into()).await })
            .await
    }

    /// Puts a question about a model to the client, which does all the retrying.
    async fn ask<T, Asking: Future<Output = Result<T, Error>>>(
        &self,
        model: &str,
        question: impl FnOnce(Client) -> Asking,
    ) -> Result<T, JobError> {
        if model.is_empty() || model.len() > MAX_MODEL_BYTES {
            return Err(no_such_model(model, &[]));
        }
        self.policy.check_model(&self.tenant, model)?;
        let client = self.client.as_ref().ok_or_else(nats_away)?;
        let (held, mut retry) = (self.fleet.held.get(model), client.retry_policy());
        let _waiting = held.inspect(|gauge| gauge.inc()).map(Waiting);
        let asker = held.map_or(client.clone(), |_| {
            retry.unserved = self.fleet.hold_timeout;
            client.clone().with_retry_policy(retry)
        });
        question(asker).await.map_err(|error| match error {
            Error::NoWorker { mut served, .. } if held.is_none() && !client.has_served(model) => {
                served.retain(|other| self.policy.check_model(&self.tenant, other).is_ok());
                no_such_model(model, &served)
            }
            error => failure(error),
        })
    }

    /// One entry for each worker.
    pub async fn workers(&self) -> Result<Vec<ServedModel>, JobError> {
        let client =
            self.client.as_ref().filter(|_| self.fleet.is_connected()).ok_or_else(nats_away)?;
        let mut served = client.models().await.map_err(failure)?;
        served.retain(|it| self.policy.check_model(&self.tenant, &it.model).is_ok());
        Ok(served)
    }

    /// One entry for each model, with the shortest context among its workers.
    pub async fn models(&self) -> Result<Vec<ServedModel>, JobError> {
        let mut served = self.workers().await?;
        served.extend(self.held_without(&served));
        served.sort_by(|a, b| (&a.model, a.context_length).cmp(&(&b.model, b.context_length)));
        served.dedup_by(|a, b| a.model == b.model);
        Ok(served)
    }

    /// An entry for each model whose jobs are held, and that is not among the `served`.
    fn held_without(&self, served: &[ServedModel]) -> Vec<ServedModel> {
        let is_allowed = |model: &&String| self.policy.check_model(&self.tenant, model).is_ok();
        let held = self.fleet.held.keys().filter(is_allowed);
        let entry = |model: &String| {
            let mut entry = ServedModel::default();
            entry.model.clone_from(model);
            entry
        };
        held.filter(|model| served.iter().all(|it| it.model != **model)).map(entry).collect()
    }

    /// vLLM serves one model, so its tokenizer's clients name none.
    pub async fn named_or_only(&self, named: Option<String>) -> Result<String, JobError> {
        if let Some(model) = named {
            return Ok(model);
        }
        let mut known = self.fleet.only_models.lock().await;
        known.retain(|_, (_, at)| at.elapsed() < MODEL_LIST_LIFE);
        if let Some((model, _)) = known.get(&self.tenant) {
            return Ok(model.clone());
        }
        // A tenant that no worker answers takes seconds, and the others must not wait for that.
        drop(known);
        let mut served = self.workers().await?;
        served.extend(self.held_without(&served));
        match ServedModel::only(&served) {
            None if served.is_empty() => {
                Err(http_error(404, "model_not_found", "no worker serves any model"))
            }
            Some(only) => {
                let found = (only.model.clone(), Instant::now());
                self.fleet.only_models.lock().await.insert(self.tenant.clone(), found);
                Ok(only.model.clone())
            }
            None => {
                let message = "model: is required, since the fleet serves several";
                Err(JobError::new(ErrorKind::InvalidJob, message).with_param("model"))
            }
        }
    }
}

/// What a caller is told of a client's error, for a model that is known to exist.
pub(crate) fn failure(error: Error) -> JobError {
    match error {
        Error::Job(error) => error,
        Error::TooLarge { .. } => JobError::new(ErrorKind::TooLarge, error.to_string()),
        Error::NoWorker { .. } | Error::Silent(_) | Error::Gap { .. } => {
            JobError::new(ErrorKind::WorkerUnavailable, error.to_string())
        }
        Error::Nats(_) => nats_away(),
        _ => http_error(502, "bad_reply", error.to_string()),
    }
}

pub(crate) fn nats_away() -> JobError {
    http_error(503, "nats_unavailable", "the gateway has no connection to NATS")
}

pub(crate) fn no_such_model(model: &str, served: &[String]) -> JobError {
    let model = &model[..model.floor_char_boundary(MAX_MODEL_BYTES)];
    let others = match served.len().min(MODELS_SHOWN) {
        0 => String::new(),
        shown => format!(", such as {:?}", &served[..shown]),
    };
    let message =
        format!("no worker serves the model {model:?}: GET /v1/models lists the names{others}");
    http_error(404, "model_not_found", message).with_param("model")
}
