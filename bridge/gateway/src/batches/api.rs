//! `/v1/batches`.

use std::sync::Arc;

use inferry_api::http_error;
use inferry_batch::hosted::{self, Standing};
use inferry_batch::why_idle;
use inferry_client::schemas::{ErrorKind, Job, JobError};
use inferry_store::{ApiState, BatchId, Info, Manifest, line};
use jiff::{Span, SpanRelativeTo, Timestamp, Unit};
use serde_json::{Value, json};

use super::objects::{self, Page};
use super::{View, invalid, kept_for, not_found};

const METADATA: &str = "metadata";
/// OpenAI's bounds.
const MAX_METADATA: (usize, usize, usize) = (16, 64, 512);
const PAGE: (usize, usize) = (20, 100);
const MAX_BODY_BYTES: usize = Job::MAX_BYTES / 256;
const MAX_WINDOW_SECONDS: f64 = 366.0 * 86_400.0;
const MAX_UNFINISHED: usize = 1000;
const NAME_CHARS: usize = 100;
/// A batch that has been still for this long is asked why.
const IDLE_SECONDS: u64 = 10;

/// The body that creates a batch.
pub(super) struct Order {
    file: String,
    endpoint: &'static str,
    window: (String, i64),
    keep_seconds: Option<i64>,
    metadata: Option<String>,
}

impl Order {
    pub fn read(body: Vec<u8>) -> Result<(Self, usize), JobError> {
        if body.len() > MAX_BODY_BYTES {
            let message = format!("a batch's request may have {MAX_BODY_BYTES} bytes at most");
            return Err(JobError::new(ErrorKind::TooLarge, message));
        }
        let fields: Value = serde_json::from_slice(&body).map_err(|error| {
            JobError::new(ErrorKind::InvalidJson, format!("not valid JSON: {error}"))
        })?;
        let text = |name| fields[name].as_str().ok_or_else(|| invalid(name, "must be a string"));
        let kind = line::kind_of_url(text("endpoint")?).map_err(|it| invalid("endpoint", it))?;
        let window =
            if fields["completion_window"].is_null() { "24h" } else { text("completion_window")? };
        let keep = &fields["output_expires_after"];
        let order = Self {
            file: text("input_file_id")?.to_owned(),
            endpoint: line::url_of(kind),
            window: (window.to_owned(), seconds(window)?),
            keep_seconds: (!keep.is_null()).then(|| keep["seconds"].as_i64().unwrap_or(0)),
            metadata: metadata(&fields[METADATA])?,
        };
        Ok((order, body.len()))
    }
}

fn seconds(window: &str) -> Result<i64, JobError> {
    let total = |span: Span| span.total((Unit::Second, SpanRelativeTo::days_are_24_hours())).ok();
    match window.parse().ok().and_then(total).filter(|_| window.len() <= 32) {
        Some(seconds @ 1.0..=MAX_WINDOW_SECONDS) => Ok(seconds as i64),
        _ => Err(invalid("completion_window", "must be a time of up to a year, such as 24h or 7d")),
    }
}

fn metadata(given: &Value) -> Result<Option<String>, JobError> {
    let (pairs, key_chars, value_chars) = MAX_METADATA;
    let fits = |(key, value): (&String, &Value)| {
        key.chars().count() <= key_chars
            && value.as_str().is_some_and(|it| it.chars().count() <= value_chars)
    };
    match given {
        Value::Null => Ok(None),
        Value::Object(map) if map.len() <= pairs && map.iter().all(fits) => {
            Ok(Some(given.to_string()))
        }
        _ => Err(invalid(
            METADATA,
            format!(
                "must map up to {pairs} keys of {key_chars} characters to strings of {value_chars}"
            ),
        )),
    }
}

impl View<'_> {
    pub async fn create(&self, order: Order) -> Result<Value, JobError> {
        let Self { batches, tenant, .. } = self;
        let keep =
            kept_for("output_expires_after", order.keep_seconds, batches.config.retention_seconds)?;
        let file = self.uploaded(&order.file).await.map_err(|it| it.with_param("input_file_id"))?;
        let is_open =
            |info: &&Info| info.manifest.api.file.is_some() && info.manifest.api.counts.is_none();
        if self.own_batches().await?.iter().filter(is_open).count() >= MAX_UNFINISHED {
            let message = format!("a tenant may have {MAX_UNFINISHED} unfinished batches");
            return Err(JobError::new(ErrorKind::QuotaExceeded, message));
        }
        let api = ApiState {
            file: Some(file.id),
            endpoint: Some(order.endpoint.to_owned()),
            expires_at: Some(Timestamp::now().as_second() + order.window.1),
            window: Some(order.window.0),
            keep_seconds: Some(keep),
            has_metadata: order.metadata.is_some(),
            ..ApiState::default()
        };
        let input = Some(file.name.chars().take(NAME_CHARS).collect());
        let manifest = Manifest { input, api, ..Manifest::of_tenant(tenant) };
        let id = format!("batch_{}", uuid::Uuid::now_v7().simple()).parse();
        let id: BatchId = id.map_err(|error: String| JobError::new(ErrorKind::Internal, error))?;

        let (fleet, replicas) = ((&batches.client, &batches.store), batches.config.replicas);
        let info = batches
            .ask(|| hosted::create(fleet, &id, manifest.clone(), replicas, file.bytes))
            .await?;
        if let Some(metadata) = order.metadata
            && let Err(error) =
                batches.ask(|| info.batch.set_note(METADATA, metadata.clone().into())).await
        {
            let _ = info.delete().await;
            return Err(error);
        }
        self.describe(info, false).await
    }

    pub async fn retrieve(&self, id: &str) -> Result<Value, JobError> {
        self.describe(self.batch(id).await?, true).await
    }

    /// Newest first.
    pub async fn list(&self, query: Option<&str>) -> Result<Value, JobError> {
        let page = Page::read(query, PAGE)?;
        let all = self.own_batches().await?.into_iter().rev();
        let (infos, has_more) = page.of(all, |info| info.batch.id().to_string());
        let described = infos.into_iter().map(|info| self.describe(info, false));
        // One may have been deleted meanwhile.
        let described = futures_util::future::join_all(described).await.into_iter();
        let found = described.filter(|it| !it.as_ref().is_err_and(|error| error.code == 404));
        Ok(objects::list(found.collect::<Result<_, _>>()?, has_more))
    }

    pub async fn cancel(&self, id: &str) -> Result<Value, JobError> {
        let (info, standing) = self.look_at(self.batch(id).await?).await?;
        let status = objects::status(&info, &standing);
        if matches!(status, "completed" | "failed" | "expired") {
            return Err(http_error(
                409,
                "batch_ended",
                format!("the batch can't be cancelled, since it has {status}"),
            ));
        }
        self.batches.ask(|| async { info.clone().cancel().await }).await?;
        self.describe(self.batch(id).await?, false).await
    }

    /// Another tenant's is not found.
    pub async fn batch(&self, id: &str) -> Result<Info, JobError> {
        let parsed = id.parse().map_err(|_| not_found("batch", id))?;
        let found = self.batches.ask(|| self.batches.store.find(&parsed)).await?;
        found.filter(|info| self.owns(info)).ok_or_else(|| not_found("batch", id))
    }

    pub async fn own_batches(&self) -> Result<Vec<Info>, JobError> {
        let all = self.batches.ask(|| self.batches.store.list()).await?;
        Ok(all.into_iter().filter(|info| self.owns(info)).collect())
    }

    fn owns(&self, info: &Info) -> bool {
        info.manifest.tenant() == self.tenant && !info.has_expired()
    }

    pub async fn look_at(&self, info: Info) -> Result<(Info, Standing), JobError> {
        self.batches.ask(|| Arc::clone(self.batches).look_at(info.clone())).await
    }

    /// With `explains`, a batch that does not move has the likely cause among its `errors`.
    async fn describe(&self, info: Info, explains: bool) -> Result<Value, JobError> {
        let (info, standing) = self.look_at(info).await?;
        let mut object = objects::batch(&info, &standing);
        if info.manifest.api.has_metadata {
            let note = self.batches.ask(|| info.batch.note(METADATA)).await?;
            object[METADATA] =
                serde_json::from_slice(&note.unwrap_or_default()).unwrap_or_default();
        }
        if explains
            && object["status"] == "in_progress"
            && info.idle_seconds() >= IDLE_SECONDS
            && let Ok(served) = self.fleet.workers().await
            && let Ok(Some(cause)) = why_idle(&info, &served, true).await
        {
            object["errors"] = objects::errors(json!({"code": "batch_waiting", "message": cause}));
        }
        Ok(object)
    }

    /// Once both its files are deleted, nothing of a batch's text is kept.
    pub async fn delete_results(&self, info: &Info, are_errors: bool) -> Result<(), JobError> {
        let delete = || async {
            let mut info = info.clone();
            let mark = |Manifest { api, .. }: &mut Manifest| match are_errors {
                true => api.are_errors_deleted = true,
                false => api.is_output_deleted = true,
            };
            info.change(mark).await?;
            if hosted::is_spent(&info.manifest) {
                let metadata = info.batch.note(METADATA).await?;
                info.batch.purge(info.last_seq).await?;
                info.batch.set_note(METADATA, metadata.unwrap_or_default()).await?;
                info.refresh().await?;
            }
            info.shrink().await
        };
        self.batches.ask(delete).await
    }
}
