//! Request bodies, bounded in size and time, and read away from the streams if they are large.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::{Request, header};
use inferry_api::http_error;
use inferry_client::schemas::{ErrorKind, Job, JobError};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::aside;
use crate::exchange::Exchange;

/// The bodies of all open requests, as JSON and parsed.
const MAX_HELD_BYTES: usize = 1 << 30;
/// Roughly what a JSON value takes once it is parsed, though it may come as `0,`.
const BYTES_PER_VALUE: usize = 100;
const MAX_VALUES: usize = 8_000_000;
/// A body this small takes less time to parse than to hand to another thread.
const SMALL_BYTES: usize = 128 << 10;

/// A body's share of [`MAX_HELD_BYTES`].
#[derive(Default)]
pub(crate) struct Held {
    /// The client crate keeps a job's JSON to its end, to send it again.
    bytes: Option<OwnedSemaphorePermit>,
    values: Option<OwnedSemaphorePermit>,
}

impl Held {
    pub fn drop_parsed(&mut self, parsed: Job) {
        drop((parsed, self.values.take()));
    }
}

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
        aside(move || (parse(&body), turn).0).await
    }

    /// Room is taken as bytes come, so a length that is only announced costs nothing.
    async fn receive(&self, mut body: Incoming, held: &mut Held) -> Result<Vec<u8>, JobError> {
        let (mut bytes, mut values) = (Vec::new(), 0);
        check_size(usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX), 0)?;
        while let Some(frame) = body.frame().await {
            let broken =
                |_| http_error(400, "invalid_body", "the request's body is cut or malformed");
            let Ok(data) = frame.map_err(broken)?.into_data() else { continue };
            let more_values = data.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
            values += more_values;
            check_size(bytes.len() + data.len(), values)?;
            self.take(data.len(), &mut held.bytes)?;
            self.take(more_values * BYTES_PER_VALUE, &mut held.values)?;
            bytes.extend_from_slice(&data);
        }
        Ok(bytes)
    }

    fn take(&self, bytes: usize, share: &mut Option<OwnedSemaphorePermit>) -> Result<(), JobError> {
        let room = Arc::clone(&self.bytes).try_acquire_many_owned(bytes as u32);
        let full = |_| {
            JobError::new(ErrorKind::Overloaded, "the gateway is full: retry")
                .with_retry_after(Duration::from_secs(1))
        };
        match (room.map_err(full)?, share) {
            (room, Some(share)) => share.merge(room),
            (room, share) => *share = Some(room),
        }
        Ok(())
    }
}

fn check_size(bytes: usize, values: usize) -> Result<(), JobError> {
    let limit = match (bytes, values) {
        (..=Job::MAX_BYTES, ..=MAX_VALUES) => return Ok(()),
        (..=Job::MAX_BYTES, _) => format!("{MAX_VALUES} commas and opening brackets"),
        _ => format!("{} MiB", Job::MAX_BYTES >> 20),
    };
    Err(JobError::new(ErrorKind::TooLarge, format!("a request's body may have {limit} at most")))
}
