//! OpenAI's `/v1/files` and `/v1/batches`. All that they keep is in JetStream, so any gateway answers.

mod api;
mod files;
mod keeper;
mod objects;
mod upload;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Method, Request};
use inferry_api::http_error;
use inferry_batch::Error;
use inferry_client::Client;
use inferry_client::schemas::{ErrorKind, JobError, Subjects, Tenant};
use inferry_store::{ApiPrefix, Error as StoreError, Store};
use inferry_telemetry::IntGauge;
use inferry_tenants::CurrentPolicy;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep};

pub(crate) use files::Download;
pub(crate) use keeper::keep;

use crate::exchange::Exchange;
use crate::handlers::{Reply, json};
use crate::meter::Counts;
use crate::route::{Stored, id_in_path};
use crate::{Gateway, fleet};

/// How long a request waits for a JetStream that was there before.
const RETRY_OUTAGE: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_millis(250);
/// Each holds a file and its rows on the gateway's disk.
const LOADERS: usize = 2;

#[derive(Clone)]
pub struct BatchConfig {
    pub subjects: Subjects,
    pub jetstream: ApiPrefix,
    /// How long a file is kept, and a batch that has ended.
    pub retention_seconds: u64,
    pub replicas: u8,
}

impl Default for BatchConfig {
    fn default() -> Self {
        Self {
            subjects: Subjects::default(),
            jetstream: ApiPrefix::default(),
            retention_seconds: 30 * 86_400,
            replicas: 1,
        }
    }
}

pub(crate) struct Batches {
    config: BatchConfig,
    policy: CurrentPolicy,
    /// The models whose rows wait for a worker, each with how many do.
    held: Vec<(String, IntGauge)>,
    client: Client,
    store: Store,
    /// Until JetStream has answered once, a failure is no outage to wait out.
    has_answered: AtomicBool,
    first_answer: Notify,
    loading: Mutex<HashSet<inferry_store::BatchId>>,
    loaders: Semaphore,
}

/// The files and batches as one tenant sees them.
struct View<'a> {
    batches: &'a Arc<Batches>,
    fleet: &'a fleet::View<'a>,
    tenant: Tenant,
}

impl Batches {
    pub fn new(client: Client, config: &crate::Config, counts: &Counts) -> Arc<Self> {
        let BatchConfig { subjects, jetstream, .. } = config.batches.clone();
        Arc::new(Self {
            store: Store::new(client.nats().clone(), subjects, jetstream),
            client,
            config: config.batches.clone(),
            policy: config.policy.clone(),
            held: config
                .held_models
                .iter()
                .map(|it| (it.clone(), counts.backlog.with_label_values(&[it])))
                .collect(),
            has_answered: false.into(),
            first_answer: Notify::new(),
            loading: Mutex::default(),
            loaders: Semaphore::new(LOADERS),
        })
    }

    /// Makes a call, which may be made twice with no harm, until JetStream answers.
    async fn ask<T, E: Into<Error>, F>(&self, call: impl Fn() -> F) -> Result<T, JobError>
    where
        F: Future<Output = Result<T, E>>,
    {
        let deadline = Instant::now() + RETRY_OUTAGE;
        loop {
            match call().await.map_err(Into::into) {
                Ok(value) => {
                    self.note_answer();
                    return Ok(value);
                }
                Err(error) if self.may_pass(&error) && Instant::now() < deadline => {}
                Err(error) => return Err(failure(error)),
            }
            sleep(RETRY_AFTER).await;
        }
    }

    fn may_pass(&self, error: &Error) -> bool {
        matches!(error, Error::Store(error) if error.may_pass()) && self.has_answered.load(Relaxed)
    }

    fn note_answer(&self) {
        if !self.has_answered.swap(true, Relaxed) {
            self.first_answer.notify_one();
        }
    }
}

pub(crate) async fn handle(
    gateway: &Gateway,
    fleet: &fleet::View<'_>,
    route: Stored,
    request: Request<Incoming>,
    exchange: &mut Exchange,
) -> Result<Reply, JobError> {
    let batches = gateway.batches.get().ok_or_else(fleet::nats_away)?;
    let view = View { batches, fleet, tenant: exchange.tenant() };
    let (id, query) = (id_in_path(request.uri().path()), request.uri().query());
    let object = match (route, request.method()) {
        (Stored::Files, &Method::POST) => view.upload(gateway, request).await?,
        (Stored::Files, _) => view.list_files(query).await?,
        (Stored::File, &Method::DELETE) => view.delete_file(&id).await?,
        (Stored::File, _) => view.describe_file(&id).await?,
        (Stored::FileContent, _) => return view.content(&id).await.map(Reply::File),
        (Stored::Batches, &Method::POST) => {
            let order = gateway.bodies.read(request, exchange, api::Order::read).await?;
            view.create(order).await?
        }
        (Stored::Batches, _) => view.list(query).await?,
        (Stored::Batch, _) => view.retrieve(&id).await?,
        (Stored::CancelBatch, _) => view.cancel(&id).await?,
    };
    json(&object)
}

/// In words for a caller who has no command line, and no business with other tenants' batches.
fn failure(error: Error) -> JobError {
    match error {
        Error::Store(StoreError::NoBatch(id) | StoreError::Newer(id, _)) => {
            not_found("batch", &id.to_string())
        }
        Error::Store(StoreError::Full(_) | StoreError::NoMoreStreams) => {
            let message = "the fleet's store for files and batches is full: delete files that are no \
                           longer needed, those of finished batches too";
            http_error(507, "store_full", message)
        }
        Error::Client(error) => fleet::failure(error),
        error => http_error(503, "store_unavailable", error.to_string()),
    }
}

fn not_found(what: &str, id: &str) -> JobError {
    http_error(
        404,
        "not_found",
        format!("there is no {what} {:?}: it may have expired", format!("{id:.100}")),
    )
}

fn invalid(field: &str, problem: impl std::fmt::Display) -> JobError {
    JobError::new(ErrorKind::InvalidJob, format!("{field}: {problem}")).with_param(field)
}

/// How long a request asks for something to be kept, up to the gateway's own limit.
fn kept_for(field: &str, seconds: Option<i64>, most: u64) -> Result<u64, JobError> {
    match seconds {
        None => Ok(most),
        Some(seconds @ 1..) => Ok(seconds.unsigned_abs().min(most)),
        Some(_) => Err(invalid(field, "`seconds` must be a whole number, 1 or more")),
    }
}
