//! Request bodies, bounded in size and time, and read away from the streams if they are large.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::{Request, header};
use inferry_api::http_error;
use inferry_client::schemas::{ErrorKind, Job, JobError};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::exchange::Exchange;

/// The bodies of all open requests.
const MAX_HELD_BYTES: usize = 1 << 30;
/// A body this small takes less time to parse than to hand to another thread.
const SMALL_BYTES: usize = 128 << 10;

/// A body's share of [`MAX_HELD_BYTES`].
pub(crate) type Held = OwnedSemaphorePermit;

pub(crate) struct Uploads {
    timeout: Duration,
    bytes: Arc<Semaphore>,
    /// One large body at a time, since parsing can take many times its size.
    parser: Arc<Semaphore>,
}

impl Uploads {
    pub fn new(timeout: Duration) -> Self {
        let [bytes, parser] = [MAX_HELD_BYTES, 1].map(|permits| Arc::new(Semaphore::new(permits)));
        Self { timeout, bytes, parser }
    }

    pub async fn read<T: Send + 'static>(
        &self,
        request: Request<Incoming>,
        exchange: &mut Exchange,
        parse: impl FnOnce(&[u8]) -> Result<T, JobError> + Send + 'static,
    ) -> Result<T, JobError> {
        if request.headers().get(header::CONTENT_ENCODING).is_some_and(|it| it != "identity") {
            return Err(http_error(415, "unsupported_encoding", "send the body uncompressed"));
        }
        let received = self.receive(request.into_body(), &mut exchange.body);
        let body = tokio::time::timeout(self.timeout, received).await.map_err(|_| {
            let message = format!("the request's body did not arrive within {:?}", self.timeout);
            http_error(408, "request_timeout", message)
        })??;
        if body.len() <= SMALL_BYTES {
            return parse(&body);
        }
        let turn = Arc::clone(&self.parser).acquire_owned().await;
        let parsed = tokio::task::spawn_blocking(move || (parse(&body), turn).0).await;
        parsed.map_err(|_| JobError::new(ErrorKind::Internal, "reading the request failed"))?
    }

    /// Room is taken as bytes come, so a length that is only announced costs nothing.
    async fn receive(
        &self,
        mut body: Incoming,
        held: &mut Option<Held>,
    ) -> Result<Vec<u8>, JobError> {
        let mut bytes = Vec::new();
        check_size(usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX))?;
        while let Some(frame) = body.frame().await {
            let broken =
                |_| http_error(400, "invalid_body", "the request's body is cut or malformed");
            let Ok(data) = frame.map_err(broken)?.into_data() else { continue };
            check_size(bytes.len() + data.len())?;
            let room = Arc::clone(&self.bytes).try_acquire_many_owned(data.len() as u32);
            let full = |_| JobError::new(ErrorKind::Overloaded, "the gateway is full: retry");
            match (room.map_err(full)?, &mut *held) {
                (room, Some(held)) => held.merge(room),
                (room, None) => *held = Some(room),
            }
            bytes.extend_from_slice(&data);
        }
        Ok(bytes)
    }
}

fn check_size(bytes: usize) -> Result<(), JobError> {
    if bytes <= Job::MAX_BYTES {
        return Ok(());
    }
    let message = format!("a request's body may have {} MiB at most", Job::MAX_BYTES >> 20);
    Err(JobError::new(ErrorKind::TooLarge, message))
}
