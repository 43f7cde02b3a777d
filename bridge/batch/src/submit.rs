//! Puts into the store whatever it lacks of an input.

use std::collections::BTreeSet;
use std::fs::File;

use bytes::Bytes;
use inferry_client::Client;
use inferry_schemas::Tenant;
use inferry_store::line::{Request, Response};
use inferry_store::{Batch, BatchId, Info, Ledger, Manifest, Row, State, Store};

use crate::output::earlier_lines;
use crate::transfer::in_order;
use crate::{Error, Input, Progress};

const MODELS_SHOWN: usize = 5;
const NAME_CHARS: usize = 100;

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

/// What stays the same however often queueing starts again.
#[derive(Default)]
pub(crate) struct Plan {
    /// Models whose rows fail at once.
    refused: BTreeSet<String>,
    /// About unserved models, to be said if any row turns out to wait.
    complaint: Option<String>,
    /// The round in which failed rows run again.
    retry_round: Option<u32>,
    /// An earlier output, for the results that the store no longer has.
    pub earlier: Option<File>,
    /// The store lost results that it had confirmed, so queued rows must be queued again.
    pub requeue: bool,
}

impl Submission<'_> {
    /// Queues the batch and leaves it to the workers.
    pub async fn submit(&self, name: &str) -> Result<BatchId, Error> {
        // The same file from another tenant is another batch.
        let name = self.tenant().map_or(name.to_owned(), |tenant| format!("{name}\0{tenant}"));
        let id = BatchId::of(&self.input.digest, name.as_bytes());
        let found = self.store.find(&id).await?;
        let mut plan = self.plan(found.is_none()).await?;
        self.open(&id, found).await?;
        self.progress.patiently(async || self.queue(&id, &mut plan).await).await?;
        Ok(id)
    }

    /// As a manifest has it.
    fn tenant(&self) -> Option<String> {
        self.options.tenant.as_ref().filter(|it| !it.is_default()).map(Tenant::to_string)
    }

    pub(crate) async fn plan(&self, is_new: bool) -> Result<Plan, Error> {
        let Some((models, complaint)) = self.unserved().await? else { return Ok(Plan::default()) };
        match self.options.unserved {
            // A batch that is under way may have no more rows for that model.
            Unserved::Stop if is_new || self.options.retry_failed => {
                Err(Error::Unserved(complaint))
            }
            Unserved::Fail => {
                self.progress.note(&format!("warning: {complaint}. Those rows fail."));
                Ok(Plan { refused: models, ..Plan::default() })
            }
            _ => Ok(Plan { complaint: Some(complaint), ..Plan::default() }),
        }
    }

    pub(crate) fn warn_unserved(&self, complaint: &str) {
        self.progress.warn(&format!("warning: {complaint}. Its rows wait for `inferry worker`."));
    }

    /// The input's models that no worker serves now, and a sentence that says so.
    pub(crate) async fn unserved(&self) -> Result<Option<(BTreeSet<String>, String)>, Error> {
        let served: BTreeSet<_> =
            self.client.models().await?.into_iter().map(|served| served.model).collect();
        let missing = self.input.models.iter().filter(|(model, _)| !served.contains(*model));
        let shown = missing.clone().take(MODELS_SHOWN);
        let shown: Vec<_> = shown.map(|(model, line)| format!("{model:?} (line {line})")).collect();
        let complaint = match (shown.join(" or "), served.is_empty()) {
            (models, true) => format!("no worker serves {models}, or any other model"),
            (models, false) => format!("no worker serves {models}; the fleet serves {served:?}"),
        };
        let models: BTreeSet<_> = missing.map(|(model, _)| model.clone()).collect();
        Ok((!models.is_empty()).then_some((models, complaint)))
    }

    /// Makes the batch, or gives the one that was `found` this command's settings.
    pub(crate) async fn open(&self, id: &BatchId, found: Option<Info>) -> Result<(), Error> {
        let Self { input, options, .. } = self;
        let Some(mut info) = found else {
            let name = input.path.file_name().unwrap_or_default().to_string_lossy();
            let manifest = Manifest {
                input: Some(name.chars().take(NAME_CHARS).collect()),
                digest: Some(input.digest.clone()),
                rows: Some(input.rows),
                tenant: self.tenant(),
                retention_seconds: options.retention_seconds.flatten(),
                ..Manifest::default()
            };
            self.store.create(id, &manifest, options.replicas.unwrap_or(1)).await?;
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

    /// Returns with every row queued or finished.
    pub(crate) async fn queue(&self, id: &BatchId, plan: &mut Plan) -> Result<Ledger, Error> {
        let info = self.store.open(id).await?;
        let (batch, mut ledger) = (&info.batch, Ledger::read(&info).await?);
        if let Some(earlier) = &plan.earlier {
            self.restore(batch, &ledger, earlier).await?;
            ledger.catch_up().await?;
        }
        if self.options.retry_failed && plan.retry_round.is_none() {
            plan.retry_round = Some(retry_round(&ledger));
        }

        let calls = (1..).zip(self.input.rows()?).filter_map(|(number, row)| {
            let (line, text) = match row {
                Ok(row) => row,
                Err(error) => return Some(Err(error)),
            };
            let entry = ledger.get(number);
            let round = match entry {
                None => 0,
                Some(entry) if entry.state == State::Succeeded => return None,
                Some(entry) if entry.state == State::Queued => entry.round,
                Some(entry) => plan.retry_round.filter(|&round| round > entry.round)?,
            };
            let model = Request::parse(&text).map(|request| request.model).and_then(|model| {
                let message = || format!("no worker serves the model {model:?}");
                match plan.refused.contains(&model) {
                    true => Err(inferry_api::http_error(404, "model_not_found", message())),
                    false => Ok(model),
                }
            });
            let is_queued = entry.is_some_and(|entry| entry.state == State::Queued);
            if is_queued && model.is_ok() && !plan.requeue {
                return None;
            }
            let (row, text) = (Row { number, line: Some(line), round }, Bytes::from(text));
            Some(Ok((text.len(), async move {
                match model {
                    Ok(model) => batch.put_row(&model, row, text).await?,
                    Err(error) => {
                        let response = Response { batch: batch.id(), row, request: &text };
                        let (outcome, line) = response.failure(&error);
                        batch.put_result(row, outcome, line).await?;
                    }
                }
                Ok(number)
            })))
        });
        let mut is_announced = false;
        let show = |number| {
            if !std::mem::replace(&mut is_announced, true) {
                let store = self.store.clone();
                tokio::spawn(async move { store.announce_change().await });
            }
            if number % 100 == 0 {
                self.progress.step("Submitting", number, self.input.rows);
            }
            Ok(())
        };
        in_order(calls, show).await?;
        self.store.announce_change().await;
        plan.requeue = false;
        ledger.catch_up().await?;
        if let Some(complaint) = plan.complaint.take().filter(|_| ledger.counts().queued > 0) {
            self.warn_unserved(&complaint);
        }
        Ok(ledger)
    }

    async fn restore(&self, batch: &Batch, ledger: &Ledger, earlier: &File) -> Result<(), Error> {
        if ledger.entries().count() as u64 >= self.input.rows {
            return Ok(());
        }
        let calls = earlier_lines(earlier)
            .filter(|old| old.batch == *batch.id() && ledger.get(old.row).is_none())
            .filter(|old| (1..=self.input.rows).contains(&old.row))
            .map(|old| {
                let row = Row { number: old.row, line: None, round: 0 };
                Ok((old.line.len(), batch.put_result(row, old.outcome, old.line.into())))
            });
        in_order(calls, Ok).await
    }
}

/// A retry that was interrupted goes on, so the rows that have failed in it don't run once more.
fn retry_round(ledger: &Ledger) -> u32 {
    let rounds = ledger.entries().map(|(_, entry)| (entry.round, entry.state == State::Queued));
    match rounds.max() {
        Some((round @ 1.., true)) => round,
        last => last.map_or(0, |(round, _)| round).saturating_add(1),
    }
}
