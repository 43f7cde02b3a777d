//! `/v1/files`: those that were uploaded, and those of the batches that have ended.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use inferry_batch::hosted::Standing;
use inferry_client::schemas::JobError;
use inferry_store::line::Response;
use inferry_store::{Error as StoreError, File, Info, Ledger, Lines, Record, State};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::keeper::is_in_use;
use super::objects::{self, Page, Results};
use super::{Batches, View, invalid, not_found};
use crate::route::in_query;

const PAGE: (usize, usize) = (10_000, 10_000);

/// An error breaks the response off, so that the client does not take it for the whole file.
pub(crate) type Download = BoxStream<'static, Result<Bytes, JobError>>;

impl View<'_> {
    pub async fn list_files(&self, query: Option<&str>) -> Result<Value, JobError> {
        let (page, purpose) = (Page::read(query, PAGE)?, in_query(query, "purpose"));
        let files = self.batches.store.files();
        let uploaded = self.batches.ask(|| files.list(Some(&self.tenant))).await?;
        let mut all = Vec::from_iter(uploaded.iter().filter(|it| is_there(it)).map(objects::file));
        for info in self.own_batches().await? {
            if let Some(counts) = info.manifest.api.counts {
                let standing = Standing { counts, has_ended: true, needs_loading: false };
                all.extend(Results::BOTH.iter().filter_map(|it| it.object(&info, &standing)));
            }
        }
        all.retain(|file| purpose.as_ref().is_none_or(|purpose| file["purpose"] == *purpose));
        all.sort_by_cached_key(|file| (file["created_at"].as_i64(), file["id"].to_string()));
        match in_query(query, "order").as_deref() {
            Some("asc") => {}
            None | Some("desc") => all.reverse(),
            Some(_) => return Err(invalid("order", "must be `asc` or `desc`")),
        }
        let (data, has_more) =
            page.of(all.into_iter(), |file| file["id"].as_str().unwrap_or_default().into());
        Ok(objects::list(data, has_more))
    }

    pub async fn describe_file(&self, id: &str) -> Result<Value, JobError> {
        let Some((which, info, mut object)) = self.results(id).await? else {
            return Ok(objects::file(&self.uploaded(id).await?));
        };
        // The lines of the rows that were given up are written as they are read.
        if which == Results::Errors && info.manifest.cancelled {
            let add = |sum, lines: Bytes| std::future::ready(Ok(sum + lines.len()));
            object["bytes"] = self.content(id).await?.try_fold(0, add).await?.into();
        }
        Ok(object)
    }

    pub async fn delete_file(&self, id: &str) -> Result<Value, JobError> {
        match self.results(id).await? {
            Some((which, info, _)) => self.delete_results(&info, which == Results::Errors).await?,
            None => {
                let (files, mut file) = (self.batches.store.files(), self.uploaded(id).await?);
                if is_in_use(&file, &self.own_batches().await?) {
                    file.expires_at = 0;
                    self.batches.ask(|| files.put(&file)).await?;
                } else {
                    self.batches.ask(|| files.remove(&file)).await?;
                }
            }
        }
        Ok(json!({"id": id, "object": "file", "deleted": true}))
    }

    pub async fn content(&self, id: &str) -> Result<Download, JobError> {
        let batches = Arc::clone(self.batches);
        let Some((which, info, _)) = self.results(id).await? else {
            let file = Arc::new(self.uploaded(id).await?);
            let chunks = stream::iter(0..file.chunks).then(move |index| {
                let (batches, file) = (Arc::clone(&batches), Arc::clone(&file));
                async move {
                    let files = batches.store.files();
                    batches.ask(|| files.chunk(&file, index)).await
                }
            });
            return Ok(chunks.boxed());
        };
        let ledger = batches.ask(|| Ledger::read_stored(&info)).await?;
        let state = if which == Results::Output { State::Succeeded } else { State::Failed };
        let results = ledger.results(&info, |_, entry| entry.state == state);
        let left =
            ledger.rows(&info, |entry| which == Results::Errors && entry.state == State::Queued);
        let give_up = move |Record { row, line, .. }| {
            let response = Response { batch: info.batch.id(), row, request: &line };
            response.unfinished(info.manifest.api.has_expired)
        };
        Ok(download(&batches, results, |record| record)
            .chain(download(&batches, left, give_up))
            .boxed())
    }

    pub async fn uploaded(&self, id: &str) -> Result<File, JobError> {
        let files = self.batches.store.files();
        let found = self.batches.ask(|| files.get(&self.tenant, id)).await?;
        found.filter(is_there).ok_or_else(|| not_found("file", id))
    }

    /// `None` if `id` is not that of a batch's file.
    async fn results(&self, id: &str) -> Result<Option<(Results, Info, Value)>, JobError> {
        let Some((which, batch)) = Results::parse(id) else { return Ok(None) };
        let (info, standing) = self.look_at(self.batch(batch).await?).await?;
        let object = which.object(&info, &standing).filter(|_| !info.was_purged());
        Ok(Some((which, info, object.ok_or_else(|| not_found("file", id))?)))
    }
}

fn is_there(file: &File) -> bool {
    file.is_whole && !file.has_expired()
}

fn download(
    batches: &Arc<Batches>,
    lines: Lines,
    convert: impl Fn(Record) -> Record + Send + 'static,
) -> impl futures_util::Stream<Item = Result<Bytes, JobError>> + Send + 'static {
    let records =
        stream::try_unfold((Arc::clone(batches), Mutex::new(lines)), |(batches, lines)| async {
            let next = || async {
                let mut lines = lines.lock().await;
                match lines.next().await? {
                    None if lines.missing().next().is_some() => Err(StoreError::missing()),
                    records => Ok(records),
                }
            };
            let records = batches.ask(next).await?;
            Ok(records.map(|records| (records, (batches, lines))))
        });
    records.map_ok(move |records| {
        let lines =
            records.into_iter().flat_map(|it| [convert(it).line, Bytes::from_static(b"\n")]);
        Vec::from_iter(lines).concat().into()
    })
}
