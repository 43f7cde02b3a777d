//! A file on its way from a request's body to JetStream, a chunk at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::BytesMut;
use futures_util::stream;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::{Request, header};
use inferry_api::http_error;
use inferry_batch::hosted::MAX_FILE_BYTES;
use inferry_client::schemas::{ErrorKind, JobError};
use inferry_store::File;
use multer::{Field, Multipart};
use serde_json::Value;
use tokio::time::timeout;

use super::{Batches, View, invalid, kept_for, objects};
use crate::Gateway;
use crate::bodies::full;

const MAX_FILES: usize = 10_000;
const MAX_NAME_CHARS: usize = 255;
/// The most of a body that may be anything but its file, or be read ahead of what is stored.
const MAX_AHEAD_BYTES: u64 = 4 << 20;
/// What a gateway that died has left of a file is removed after twice as long.
const LONGEST_UPLOAD: Duration = Duration::from_secs(3600);

/// Removes what it has stored, unless the file is whole.
struct Upload {
    batches: Arc<Batches>,
    file: File,
    /// How many more of the body's bytes may be read.
    allowance: Arc<AtomicU64>,
}

impl View<'_> {
    pub async fn upload(
        &self,
        gateway: &Gateway,
        request: Request<Incoming>,
    ) -> Result<Value, JobError> {
        let Self { batches, tenant, .. } = self;
        let media_type =
            request.headers().get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
        let boundary = multer::parse_boundary(media_type.unwrap_or_default())
            .map_err(|_| invalid("file", "send it as multipart/form-data"))?;
        if request.body().size_hint().lower() > MAX_FILE_BYTES + MAX_AHEAD_BYTES {
            return Err(too_large());
        }
        let mut share = gateway.bodies.share(tenant)?;
        share.grow(MAX_AHEAD_BYTES as usize).then_some(()).ok_or_else(full)?;
        let files = batches.store.files();
        if batches.ask(|| files.count(tenant)).await? >= MAX_FILES {
            let message = format!("a tenant may have {MAX_FILES} files: delete some");
            return Err(JobError::new(ErrorKind::QuotaExceeded, message));
        }
        batches.ask(|| files.create_stream(batches.config.replicas)).await?;

        let id = format!("file-{}", uuid::Uuid::now_v7().simple());
        let mut upload = Upload {
            batches: Arc::clone(batches),
            file: File::new(tenant, id, 2 * LONGEST_UPLOAD.as_secs()),
            allowance: Arc::new(MAX_AHEAD_BYTES.into()),
        };
        batches.ask(|| files.put(&upload.file)).await?;
        let form = upload.form(request.into_body(), boundary, gateway.config.client_timeout);
        let seconds =
            timeout(LONGEST_UPLOAD, upload.receive(form)).await.map_err(|_| too_slow())??;
        let mut file = upload.file.clone();
        (file.is_whole, file.expires_at) = (true, file.created_at.saturating_add_unsigned(seconds));
        batches.ask(|| files.put(&file)).await?;
        upload.file.is_whole = true;
        Ok(objects::file(&file))
    }
}

impl Upload {
    fn form(&self, body: Incoming, boundary: String, time_limit: Duration) -> Multipart<'static> {
        let pieces = stream::try_unfold(
            (body, Arc::clone(&self.allowance)),
            move |(mut body, left)| async move {
                // The parser would else read on for as long as anything is there, and would take a
                // body that comes all at once for one that is cut.
                tokio::task::yield_now().await;
                let Some(frame) =
                    timeout(time_limit, body.frame()).await.map_err(|_| too_slow())?
                else {
                    return Ok(None);
                };
                let data = frame.map_err(|_| broken())?.into_data().unwrap_or_default();
                let take = |left: u64| left.checked_sub(data.len() as u64);
                left.fetch_update(Relaxed, Relaxed, take).map_err(|_| broken())?;
                Ok::<_, JobError>(Some((data, (body, left))))
            },
        );
        Multipart::new(pieces, boundary)
    }

    /// Returns how long the file is to be kept.
    async fn receive(&mut self, mut form: Multipart<'static>) -> Result<u64, JobError> {
        let (mut has_file, mut has_purpose, mut seconds) = (false, false, None);
        while let Some(field) = form.next_field().await.map_err(unread)? {
            match field.name().unwrap_or_default().to_owned().as_str() {
                "file" if has_file => return Err(invalid("file", "send one at a time")),
                "file" => has_file = self.store(field).await.map(|()| true)?,
                "purpose" => match field.text().await.map_err(unread)?.as_str() {
                    "batch" => has_purpose = true,
                    _ => break,
                },
                "expires_after[seconds]" => {
                    seconds = Some(field.text().await.map_err(unread)?.parse().unwrap_or(0));
                }
                _ => {}
            }
        }
        match (has_purpose, has_file) {
            (false, _) => Err(invalid("purpose", "must be `batch`")),
            (_, false) => Err(invalid("file", "is required")),
            _ => kept_for("expires_after", seconds, self.batches.config.retention_seconds),
        }
    }

    async fn store(&mut self, mut field: Field<'static>) -> Result<(), JobError> {
        let Self { batches, file, allowance } = self;
        file.name = field.file_name().unwrap_or_default().chars().take(MAX_NAME_CHARS).collect();
        let (files, mut held) = (batches.store.files(), BytesMut::new());
        loop {
            let piece = field.chunk().await.map_err(unread)?;
            held.extend_from_slice(piece.as_deref().unwrap_or_default());
            let least = if piece.is_some() { files.chunk_bytes() } else { 1 };
            while held.len() >= least {
                let chunk = held.split_to(held.len().min(files.chunk_bytes())).freeze();
                file.bytes += chunk.len() as u64;
                if file.bytes > MAX_FILE_BYTES {
                    return Err(too_large());
                }
                batches.ask(|| files.put_chunk(file, file.chunks, chunk.clone())).await?;
                file.chunks += 1;
                allowance.fetch_add(chunk.len() as u64, Relaxed);
            }
            if piece.is_none() {
                return if file.bytes > 0 { Ok(()) } else { Err(invalid("file", "it is empty")) };
            }
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if !self.file.is_whole {
            let (files, file) = (self.batches.store.files(), self.file.clone());
            tokio::spawn(async move { files.remove(&file).await });
        }
    }
}

fn unread(error: multer::Error) -> JobError {
    match error {
        multer::Error::StreamReadFailed(cause) => {
            cause.downcast().map_or_else(|_| broken(), |it| *it)
        }
        _ => broken(),
    }
}

fn broken() -> JobError {
    http_error(400, "invalid_body", "the request's body is cut or malformed")
}

fn too_slow() -> JobError {
    http_error(408, "request_timeout", "the file did not arrive in time")
}

fn too_large() -> JobError {
    let message = format!("file: it may have {} MiB at most", MAX_FILE_BYTES >> 20);
    JobError::new(ErrorKind::TooLarge, message).with_param("file")
}
