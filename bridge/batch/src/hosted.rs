//! A batch of an uploaded file. No gateway owns it: whichever looks at it takes it a step further.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use inferry_client::Client;
use inferry_schemas::JobError;
use inferry_store::{BatchId, Counts, Error as StoreError, Info, Ledger, Manifest, Store, line};
use jiff::Timestamp;

use crate::idle::{STALL, is_drained};
use crate::queue::Plan;
use crate::submit::{fill, no_such_model, unserved, version_for};
use crate::wait::has_ended;
use crate::{Error, Input, Progress, Reading};

/// Of an uploaded file, and of what it unpacks to.
pub const MAX_FILE_BYTES: u64 = 512 << 20;
/// Another gateway takes over once a loader has missed a few of these.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
const MISSED_HEARTBEATS: u64 = 3;
const LOADER: &str = "loader";
/// Results that were on their way when a batch was cancelled have come by then.
const CANCELLING_SECONDS: i64 = 2;
/// After a cancel, so long is left for the rest of the rows to be queued.
const LONGEST_CANCELLING_SECONDS: i64 = 120;
/// A model's workers may be restarting, so it is asked for so often before its rows fail.
const MODEL_CHECKS: u32 = 5;
const MODEL_PAUSE: Duration = Duration::from_secs(1);
const MAX_FAILURE_CHARS: usize = 400;

/// Where a batch stands, and what it needs of a gateway.
pub struct Standing {
    pub counts: Counts,
    pub has_ended: bool,
    pub needs_loading: bool,
}

/// Makes the batch, with no rows yet. Under a limit of streams, it takes the place of one whose
/// output has been deleted.
pub async fn create(
    (client, store): (&Client, &Store),
    id: &BatchId,
    mut manifest: Manifest,
    replicas: u8,
    file_bytes: u64,
) -> Result<Info, Error> {
    manifest.version = version_for(client.models().await?.iter());
    let create = || store.create(id, &manifest, replicas, 8 * file_bytes);
    let outcome = create().await;
    if matches!(outcome, Err(StoreError::NoMoreStreams))
        && let Some(spent) = store.list().await?.iter().find(|info| is_spent(&info.manifest))
    {
        spent.delete().await?;
        return Ok(create().await?);
    }
    Ok(outcome?)
}

/// Whether it has ended, and has no file left that a caller could read.
pub fn is_spent(Manifest { api, .. }: &Manifest) -> bool {
    api.counts.is_some_and(|counts| {
        (api.is_output_deleted || counts.succeeded == 0)
            && (api.are_errors_deleted || counts.failed + counts.queued == 0)
    })
}

/// Counts the rows, and notes what has become of an uploaded file's batch since it was last looked at.
pub async fn look_at(info: &mut Info) -> Result<Standing, Error> {
    let api = info.manifest.api.clone();
    if let Some(counts) = api.counts {
        return Ok(Standing { counts, has_ended: true, needs_loading: false });
    }
    let (ledger, now) = (Ledger::read(info).await?, Timestamp::now().as_second());
    let (counts, has_ended) = (ledger.counts(), has_ended(info, &ledger));
    if api.file.is_none() {
        return Ok(Standing { counts, has_ended, needs_loading: false });
    }
    let is_cancelled = info.manifest.cancelled;
    if api.cancelling_at.is_none()
        && (is_cancelled || !has_ended && api.expires_at.is_some_and(|at| at <= now))
    {
        let give_up = |manifest: &mut Manifest| {
            manifest.api.has_expired |= !std::mem::replace(&mut manifest.cancelled, true);
            manifest.api.cancelling_at = Some(now);
        };
        info.change(give_up).await?;
        return Ok(Standing { counts, has_ended: false, needs_loading: false });
    }
    // Even after a cancel, so that each row has a line in one of the files.
    let lacks_rows = api.failure.is_none()
        && api.cancelling_at.is_none_or(|at| now - at < LONGEST_CANCELLING_SECONDS)
        && info.manifest.rows.is_none_or(|rows| counts.known() < rows);
    if has_ended && !lacks_rows && api.cancelling_at.is_none_or(|at| now - at >= CANCELLING_SECONDS)
    {
        let ended_at = api.cancelling_at.map_or(info.last_write.as_second(), |_| now);
        let end = |manifest: &mut Manifest| {
            (manifest.api.counts, manifest.api.ended_at) = (Some(counts), Some(ended_at));
            manifest.retention_seconds = manifest.api.keep_seconds;
        };
        info.change(end).await?;
        info.shrink().await?;
        return Ok(Standing { counts, has_ended: true, needs_loading: false });
    }
    if info.is_filling() {
        info.grow().await?;
    }
    let has_lost_results =
        !has_ended && info.idle_seconds() >= STALL.as_secs() && is_drained(info).await?;
    let needs_loading = (lacks_rows || has_lost_results) && !has_loader(info, now).await?;
    Ok(Standing { counts, has_ended: false, needs_loading })
}

/// Tells other gateways that this one is loading the batch.
pub async fn beat(info: &Info) -> Result<(), StoreError> {
    info.batch.set_note(LOADER, Timestamp::now().as_second().to_string().into()).await
}

async fn has_loader(info: &Info, now: i64) -> Result<bool, Error> {
    let beat =
        info.batch.note(LOADER).await?.and_then(|it| serde_json::from_slice::<i64>(&it).ok());
    Ok(beat.is_some_and(|at| now.abs_diff(at) <= MISSED_HEARTBEATS * HEARTBEAT.as_secs()))
}

/// Queues the rows that the batch lacks. A file that can't be run fails the batch. Reading it blocks.
/// Rows for the `held_models` wait for a worker.
pub async fn load(
    client: &Client,
    mut info: Info,
    held_models: &[String],
    check_model: impl Fn(&str) -> Result<(), JobError>,
) -> Result<(), Error> {
    let failure = match queue_file(client, &mut info, held_models, check_model).await {
        Err(Error::Store(StoreError::Full(_))) => {
            "the fleet's store for batches is full".to_owned()
        }
        Err(Error::File { action: "read", source, .. }) => {
            format!("the file can't be read: {source}")
        }
        Err(Error::File { source, .. }) => {
            format!("the gateway can't write a temporary file: {source}")
        }
        Err(Error::NeedsModel | Error::Zip) => {
            "the file must have one JSON object on each line".to_owned()
        }
        // These may pass.
        outcome @ (Ok(()) | Err(Error::Store(_) | Error::Client(_))) => {
            return outcome;
        }
        Err(error) => error.to_string(),
    };
    let fail = |manifest: &mut Manifest| {
        manifest.api.failure = Some(failure.chars().take(MAX_FAILURE_CHARS).collect());
        manifest.cancelled = true;
    };
    Ok(info.change(fail).await?)
}

async fn queue_file(
    client: &Client,
    info: &mut Info,
    held_models: &[String],
    check_model: impl Fn(&str) -> Result<(), JobError>,
) -> Result<(), Error> {
    let (store, progress) = (info.batch.store().clone(), Progress::silent());
    let input = download(&store, &info.manifest, &progress).await?;
    let mut plan = Plan {
        kind: info.manifest.api.endpoint.as_deref().and_then(|url| line::kind_of_url(url).ok()),
        requeue: info.manifest.rows.is_some() && is_drained(info).await?,
        ..Plan::default()
    };
    let refusal = |(model, _): &(String, u64)| Some((model.clone(), check_model(model).err()?));
    plan.refusals.extend(input.models.iter().filter_map(refusal));
    // Once rows are queued, their model was there, and they wait for it.
    if info.batch.models().await?.is_empty() {
        for model in misspelt(client, &input, |it| {
            held_models.contains(it) || plan.refusals.contains_key(it)
        })
        .await?
        {
            plan.refusals.insert(model.clone(), no_such_model(&model));
        }
    }
    let start = |manifest: &mut Manifest| {
        (manifest.rows, manifest.digest) = (Some(input.rows), Some(input.digest.clone()));
        manifest.api.started_at.get_or_insert(Timestamp::now().as_second());
    };
    info.change(start).await?;
    fill(&store, info.batch.id(), &input, &mut plan, &progress).await
}

async fn download(store: &Store, manifest: &Manifest, progress: &Progress) -> Result<Input, Error> {
    let (files, folder, name) = (store.files(), std::env::temp_dir(), Path::new("upload"));
    let file =
        files.get(&manifest.tenant(), manifest.api.file.as_deref().unwrap_or_default()).await?;
    let file =
        file.ok_or_else(|| Error::file("read", name)(std::io::ErrorKind::NotFound.into()))?;
    let failed = Error::file("write in", &folder);
    let mut copy = tempfile::tempfile_in(&folder).map_err(&failed)?;
    for index in 0..file.chunks {
        let chunk = progress.with_retries(async || Ok(files.chunk(&file, index).await?)).await?;
        copy.write_all(&chunk).map_err(&failed)?;
    }
    let reading = Reading { max_bytes: Some(MAX_FILE_BYTES), ..Reading::default() };
    Input::of_file(&copy, name, &folder, &reading)
}

/// The models that a fleet which serves others does not serve. One with no workers is waited for.
async fn misspelt(
    client: &Client,
    input: &Input,
    is_settled: impl Fn(&String) -> bool,
) -> Result<Vec<String>, Error> {
    let mut missing = Vec::new();
    for check in 0..MODEL_CHECKS {
        tokio::time::sleep(MODEL_PAUSE * check.min(1)).await;
        let served = client.models().await?;
        missing = unserved(input, &served).map(|(model, _)| model.clone()).collect();
        missing.retain(|model| !served.is_empty() && !is_settled(model));
        if missing.is_empty() {
            break;
        }
    }
    Ok(missing)
}
