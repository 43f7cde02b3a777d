//! Making a batch for an input, or finding the one that it has.

use std::collections::BTreeSet;

use inferry_client::Client;
use inferry_schemas::{JobError, ServedModel, Tenant};
use inferry_store::{BatchId, Info, Ledger, Manifest, Store, VERSION};

use crate::queue::{Plan, queue};
use crate::{Error, Input, Progress};

const MODELS_SHOWN: usize = 5;
const NAME_CHARS: usize = 100;
/// A guess of what a row's result takes in the store.
const RESULT_BYTES: u64 = 4096;

/// What to do with rows for a model that no worker serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unserved {
    Stop,
    Wait,
    Fail,
}

/// A setting that is `None` keeps the value that the batch has.
pub struct Options {
    pub tenant: Option<Tenant>,
    pub replicas: Option<u8>,
    pub retention_seconds: Option<Option<u64>>,
    pub retry_failed: bool,
    pub unserved: Unserved,
}

pub struct Submission<'a> {
    pub client: &'a Client,
    pub store: &'a Store,
    pub input: &'a Input,
    pub options: &'a Options,
    pub progress: &'a Progress,
}

impl Submission<'_> {
    /// Queues the batch and leaves it to the workers.
    pub async fn submit(&self, name: &str) -> Result<BatchId, Error> {
        // The same file from another tenant is another batch.
        let name = self.manifest().tenant.map_or(name.to_owned(), |it| format!("{name}\0{it}"));
        let id = BatchId::of(&self.input.digest, name.as_bytes());
        let (found, served) = (self.store.find(&id).await?, self.client.models().await?);
        let mut plan = self.plan(&served, found.is_none())?;
        self.open(&id, found, &served).await?;
        fill(self.store, &id, self.input, &mut plan, self.progress).await?;
        Ok(id)
    }

    fn manifest(&self) -> Manifest {
        Manifest::of_tenant(&self.options.tenant.clone().unwrap_or_default())
    }

    pub(crate) fn plan(&self, served: &[ServedModel], is_new: bool) -> Result<Plan, Error> {
        let mut plan = Plan { retries_failed: self.options.retry_failed, ..Plan::default() };
        let missing = Vec::from_iter(unserved(self.input, served));
        let shown = missing.iter().take(MODELS_SHOWN);
        let shown = Vec::from_iter(shown.map(|(model, line)| format!("{model:?} (line {line})")));
        let complaint = nobody_serves(&shown.join(" or "), served);
        match self.options.unserved {
            _ if missing.is_empty() => {}
            // A batch that is under way may have no more rows for that model.
            Unserved::Stop if !is_new && !self.options.retry_failed => {}
            Unserved::Stop => return Err(Error::Unserved(complaint)),
            Unserved::Fail => {
                self.progress.note(&format!("warning: {complaint}. Those rows fail."));
                plan.refusals.extend(missing.iter().map(|(it, _)| (it.clone(), no_such_model(it))));
            }
            Unserved::Wait => {
                self.progress
                    .note(&format!("warning: {complaint}. Its rows wait for `inferry worker`."));
            }
        }
        Ok(plan)
    }

    /// Makes the batch, or gives the one that was `found` this command's settings.
    pub(crate) async fn open(
        &self,
        id: &BatchId,
        found: Option<Info>,
        served: &[ServedModel],
    ) -> Result<(), Error> {
        let Self { input, options, .. } = self;
        let Some(mut info) = found else {
            let name = input.path.file_name().unwrap_or_default().to_string_lossy();
            let is_own =
                |worker: &&ServedModel| input.models.iter().any(|(it, _)| *it == worker.model);
            let mut manifest = Manifest {
                version: version_for(served.iter().filter(is_own)),
                input: Some(name.chars().take(NAME_CHARS).collect()),
                digest: Some(input.digest.clone()),
                rows: Some(input.rows),
                retention_seconds: options.retention_seconds.flatten(),
                ..self.manifest()
            };
            // It needs nothing new, so any inferry may read it.
            if manifest.block_rows() == 1 {
                manifest.version = 1;
            }
            let bytes = 2 * input.bytes + RESULT_BYTES * input.rows;
            self.store.create(id, &manifest, options.replicas.unwrap_or(1), bytes).await?;
            self.progress.note(&format!("Batch {id} has {} rows.", input.rows));
            return Ok(());
        };
        if info.manifest.digest.as_ref() != Some(&input.digest) {
            return Err(Error::Changed(id.clone()));
        }
        if options.tenant.as_ref().is_some_and(|tenant| *tenant != info.manifest.tenant()) {
            return Err(Error::OtherTenant(id.clone(), info.manifest.tenant().to_string()));
        }
        let mut manifest = info.manifest.clone();
        manifest.retention_seconds =
            options.retention_seconds.unwrap_or(manifest.retention_seconds);
        manifest.cancelled &= !options.retry_failed;
        self.progress.note(&match manifest.cancelled {
            true => format!("Batch {id} was cancelled: --retry-failed runs the rest of it."),
            false => format!("Resuming batch {id}."),
        });
        Ok(info.update(manifest, options.replicas.unwrap_or(info.replicas())).await?)
    }
}

/// Queues every row, through outages, and with more room if the stream can get it.
pub(crate) async fn fill(
    store: &Store,
    id: &BatchId,
    input: &Input,
    plan: &mut Plan,
    progress: &Progress,
) -> Result<(), Error> {
    let attempt = async || loop {
        let mut info = store.open(id).await?;
        let mut ledger = Ledger::read(&info).await?;
        match queue(input, &mut info, &mut ledger, plan, progress).await {
            Err(Error::Store(inferry_store::Error::Full(_))) if info.grow().await? => {}
            outcome => return outcome,
        }
    };
    progress.with_retries(attempt).await
}

/// The newest format that all these workers read.
pub(crate) fn version_for<'a>(workers: impl Iterator<Item = &'a ServedModel>) -> u32 {
    workers.map(|worker| worker.batch_format.unwrap_or(1)).fold(VERSION, u32::min)
}

pub(crate) fn unserved<'a>(
    input: &'a Input,
    served: &[ServedModel],
) -> impl Iterator<Item = &'a (String, u64)> {
    input.models.iter().filter(|(model, _)| served.iter().all(|worker| worker.model != *model))
}

pub(crate) fn nobody_serves(models: &str, served: &[ServedModel]) -> String {
    match BTreeSet::from_iter(served.iter().map(|worker| &worker.model)) {
        others if others.is_empty() => format!("no worker serves {models}, or any other model"),
        others => format!("no worker serves {models}; the fleet serves {others:?}"),
    }
}

pub(crate) fn no_such_model(model: &str) -> JobError {
    inferry_api::http_error(404, "model_not_found", format!("no worker serves the model {model:?}"))
}
