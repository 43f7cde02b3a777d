//! Files, batches and lists, as OpenAI writes them.

use inferry_batch::hosted::Standing;
use inferry_client::schemas::{JobError, JobKind};
use inferry_store::{File, Info, Manifest, line};
use serde_json::{Value, json};

use super::invalid;
use crate::route::in_query;

/// One of the two files of a batch that has ended. It is read from the batch's own stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Results {
    Output,
    Errors,
}

pub(super) struct Page {
    after: Option<String>,
    limit: usize,
}

impl Results {
    pub const BOTH: [Self; 2] = [Self::Output, Self::Errors];

    fn name(self) -> &'static str {
        if self == Self::Output { "output" } else { "error" }
    }

    /// Which file an id names, and of which batch.
    pub fn parse(id: &str) -> Option<(Self, &str)> {
        let (batch, name) = id.strip_prefix("file-")?.rsplit_once('-')?;
        Some((Self::BOTH.into_iter().find(|it| it.name() == name)?, batch))
    }

    /// `None` while the batch runs, and if no row is in the file.
    fn id(self, info: &Info, Standing { counts, has_ended, .. }: &Standing) -> Option<String> {
        let rows =
            if self == Self::Output { counts.succeeded } else { counts.failed + counts.queued };
        (*has_ended && rows > 0).then(|| format!("file-{}-{}", info.batch.id(), self.name()))
    }

    /// `None` too if it has been deleted.
    pub fn object(self, info: &Info, standing: &Standing) -> Option<Value> {
        let (Manifest { api, .. }, counts) = (&info.manifest, standing.counts);
        let (bytes, is_deleted) = match self {
            Self::Output => (counts.succeeded_bytes, api.is_output_deleted),
            Self::Errors => (counts.failed_bytes, api.are_errors_deleted),
        };
        let last_write = info.last_write.as_second();
        Some(json!({
            "id": self.id(info, standing).filter(|_| !is_deleted)?,
            "object": "file",
            "bytes": bytes,
            "created_at": api.ended_at.unwrap_or(last_write),
            "expires_at": info.expires_at(),
            "filename": format!("{}_{}.jsonl", info.batch.id(), self.name()),
            "purpose": "batch_output",
            "status": "processed",
        }))
    }
}

pub(super) fn file(file: &File) -> Value {
    json!({
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.name,
        "purpose": "batch",
        "status": "processed",
    })
}

pub(super) fn status(info: &Info, standing: &Standing) -> &'static str {
    let Manifest { api, cancelled, .. } = &info.manifest;
    match (standing.has_ended, cancelled) {
        _ if api.failure.is_some() => "failed",
        (true, _) if api.has_expired => "expired",
        (false, _) if api.has_expired => "finalizing",
        (true, true) => "cancelled",
        (false, true) => "cancelling",
        (true, false) => "completed",
        (false, false) if info.manifest.is_unread() => "validating",
        (false, false) => "in_progress",
    }
}

/// Without its `metadata`. The command line's batches have no file and no window.
pub(super) fn batch(info: &Info, standing: &Standing) -> Value {
    let (Manifest { api, rows, .. }, Standing { counts, has_ended, .. }) =
        (&info.manifest, standing);
    let (status, created) = (status(info, standing), info.created.as_second());
    let ended =
        |how| (status == how).then_some(api.ended_at.unwrap_or(info.last_write.as_second()));
    let failure = |message| errors(json!({"code": "invalid_file", "message": message}));
    json!({
        "id": info.batch.id().to_string(),
        "object": "batch",
        "endpoint": api.endpoint.as_deref().unwrap_or(line::url_of(JobKind::Chat)),
        "errors": api.failure.as_ref().map(failure),
        "input_file_id": api.file.as_deref().unwrap_or_default(),
        "completion_window": api.window.as_deref().unwrap_or_default(),
        "status": status,
        "output_file_id": Results::Output.id(info, standing),
        "error_file_id": Results::Errors.id(info, standing),
        "created_at": created,
        "in_progress_at": if api.file.is_some() { api.started_at } else { Some(created) },
        "expires_at": api.expires_at,
        "finalizing_at": ended("completed"),
        "completed_at": ended("completed"),
        "failed_at": ended("failed"),
        "expired_at": ended("expired"),
        "cancelling_at": api.cancelling_at.filter(|_| status.starts_with("cancel")),
        "cancelled_at": ended("cancelled"),
        "request_counts": {
            "total": rows.unwrap_or(counts.known()),
            "completed": counts.succeeded,
            "failed": counts.failed + if *has_ended { counts.queued } else { 0 },
        },
        "metadata": null,
    })
}

pub(super) fn errors(error: Value) -> Value {
    json!({"object": "list", "data": [error]})
}

pub(super) fn list(data: Vec<Value>, has_more: bool) -> Value {
    let [first, last] = [data.first(), data.last()].map(|it| it.map(|it| it["id"].clone()));
    json!({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more})
}

impl Page {
    pub fn read(query: Option<&str>, (default, most): (usize, usize)) -> Result<Self, JobError> {
        let limit = in_query(query, "limit").map_or(Some(default), |limit| limit.parse().ok());
        let limit = limit.filter(|limit| (1..=most).contains(limit));
        let limit = limit.ok_or_else(|| invalid("limit", format!("must be from 1 to {most}")))?;
        Ok(Self { after: in_query(query, "after"), limit })
    }

    /// Its part of `all`, and whether more follow. If what it comes after is gone, as when a caller
    /// deletes what it lists, it starts at the first.
    pub fn of<T>(&self, all: impl Iterator<Item = T>, id: impl Fn(&T) -> String) -> (Vec<T>, bool) {
        let all = Vec::from_iter(all);
        let after =
            self.after.as_ref().and_then(|after| all.iter().position(|it| id(it) == *after));
        let mut rest = all.into_iter().skip(after.map_or(0, |at| at + 1));
        (rest.by_ref().take(self.limit).collect(), rest.next().is_some())
    }
}
