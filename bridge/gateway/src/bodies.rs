//! Bodies, bounded in size and time. The work that grows with one is done away from the streams, and
//! tenants share the memory and the threads for it.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::{Request, header};
use inferry_api::http_error;
use inferry_client::schemas::{ErrorKind, Job, JobError, Tenant};
use inferry_tenants::{Budget, Share, Threads};

use crate::exchange::Exchange;

/// The bodies of one tenant's open requests. All tenants together may hold twice as much.
const MAX_HELD_BYTES: usize = 512 << 20;
/// A body this small takes about as long to parse as to hand to another thread.
const SMALL_BYTES: usize = 16 << 10;
/// A body this small never waits for a larger one.
const MEDIUM_BYTES: usize = 256 << 10;
/// A body arrives in blocks of this size, so that growing never copies more.
const BLOCK_BYTES: usize = 64 << 10;

pub(crate) struct Bodies {
    timeout: Duration,
    budget: Budget,
    /// One thread of each for a tenant, which bounds the memory of parsed bodies too.
    medium: Threads,
    large: Threads,
}

impl Bodies {
    pub fn new(timeout: Duration) -> Self {
        let budget = Budget::new(MAX_HELD_BYTES);
        Self { timeout, budget, medium: Threads::new(1), large: Threads::new(1) }
    }

    /// `prepare` gives what is kept of the body, and its size. That must be quick to drop, so no
    /// parsed tree.
    pub async fn read<T: Send + 'static>(
        &self,
        request: Request<Incoming>,
        exchange: &mut Exchange,
        prepare: impl FnOnce(Vec<u8>) -> Result<(T, usize), JobError> + Send + 'static,
    ) -> Result<T, JobError> {
        if request.headers().get(header::CONTENT_ENCODING).is_some_and(|it| it != "identity") {
            return Err(http_error(415, "unsupported_encoding", "send the body uncompressed"));
        }
        let tenant = exchange.tenant();
        let mut share = self.share(&tenant)?;
        let received = receive(request.into_body(), &mut share);
        let blocks = tokio::time::timeout(self.timeout, received).await.map_err(|_| {
            let message = format!("the request's body did not arrive within {:?}", self.timeout);
            http_error(408, "request_timeout", message)
        })??;
        exchange.has_unread_body = false;
        let bytes = blocks.iter().map(Vec::len).sum();
        // The share goes along, since the work goes on if the client hangs up.
        let work = move || {
            let body = blocks.concat();
            drop(blocks);
            let (kept, kept_bytes) = prepare(body)?;
            share.grow(kept_bytes.saturating_sub(bytes)).then_some((kept, share)).ok_or_else(full)
        };
        let (kept, share) = self.run(&tenant, bytes, work).await?;
        exchange.body = Some(share);
        Ok(kept)
    }

    /// An empty share of the tenant's memory, for more that belongs to a request.
    pub fn share(&self, tenant: &Tenant) -> Result<Share, JobError> {
        self.budget.take(tenant, 0).ok_or_else(full)
    }

    /// Runs work whose cost grows with so many bytes of JSON.
    pub async fn run<T: Send + 'static>(
        &self,
        tenant: &Tenant,
        bytes: usize,
        work: impl FnOnce() -> Result<T, JobError> + Send + 'static,
    ) -> Result<T, JobError> {
        if bytes <= SMALL_BYTES {
            return work();
        }
        if bytes <= MEDIUM_BYTES { &self.medium } else { &self.large }.run(tenant, work).await
    }
}

/// Room is taken as bytes come, so a length that is only announced costs nothing.
async fn receive(mut body: Incoming, share: &mut Share) -> Result<Vec<Vec<u8>>, JobError> {
    let (mut blocks, mut bytes) = (Vec::<Vec<u8>>::new(), 0);
    check_size(usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX))?;
    while let Some(frame) = body.frame().await {
        let broken = |_| http_error(400, "invalid_body", "the request's body is cut or malformed");
        let Ok(data) = frame.map_err(broken)?.into_data() else { continue };
        bytes += data.len();
        check_size(bytes)?;
        share.grow(data.len()).then_some(()).ok_or_else(full)?;
        match blocks.last_mut().filter(|block| block.len() + data.len() <= BLOCK_BYTES) {
            Some(block) => block.extend_from_slice(&data),
            None => blocks.push(data.to_vec()),
        }
    }
    Ok(blocks)
}

fn check_size(bytes: usize) -> Result<(), JobError> {
    if bytes <= Job::MAX_BYTES {
        return Ok(());
    }
    let message = format!("a request's body may have {} MiB at most", Job::MAX_BYTES >> 20);
    Err(JobError::new(ErrorKind::TooLarge, message))
}

pub(crate) fn full() -> JobError {
    JobError::new(ErrorKind::Overloaded, "the gateway is full: retry")
        .with_retry_after(Duration::from_secs(1))
}
