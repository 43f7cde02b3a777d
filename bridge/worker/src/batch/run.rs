//! A row's job, on the path of any other.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use inferry_api::{Response as _, openai};
use inferry_schemas::{ErrorKind, JobError, JobKind, Usage};
use inferry_store::Delivery;
use inferry_store::line::Request;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::row::Claim;
use super::{Folded, Rows};
use crate::meter::Meter;
use crate::reply::{Outlet, Reply};
use crate::watch::Watch;
use crate::{Shared, choices, job};

/// A row whose slot a live job took waits this long for the next, and then goes to another worker.
const SLOT_PATIENCE: Duration = Duration::from_secs(5);
const OVERLOAD_PAUSE: Duration = Duration::from_secs(1);
/// More JSON than this is read or written away from the streams.
const SMALL_JSON_BYTES: usize = 16 << 10;

pub(super) enum Stop {
    Failed(JobError),
    /// It is not the row's fault, and does not count against it. It may run again after this long.
    NotNow(Duration),
}

impl From<JobError> for Stop {
    fn from(error: JobError) -> Self {
        match error {
            _ if error.is(ErrorKind::WorkerUnavailable) => Self::NotNow(Duration::ZERO),
            _ if error.is(ErrorKind::Overloaded) => Self::NotNow(OVERLOAD_PAUSE),
            _ => Self::Failed(error),
        }
    }
}

/// Returns the body that the gateway would answer the row's request with.
pub(super) async fn job(
    rows: &Rows,
    delivery: &Delivery,
    line: Bytes,
    claim: Claim,
) -> Result<(Vec<u8>, Usage), Stop> {
    let (batch, row) = (delivery.batch.id(), delivery.row.number);
    let shared = &*rows.shared;
    let (kind, body, response) = json_work(shared, line.len(), move || read(&line)).await?;

    let span =
        tracing::error_span!("job", kind = kind.as_str(), %batch, row, id = tracing::field::Empty);
    let meter = Meter::of_row(shared, kind);
    let (folded, answer) = Folded::new();
    let reply = Arc::new(Reply::new(shared.nats.clone(), Outlet::Row(folded), meter));
    let mut watch = Watch::new(shared, Arc::clone(&reply), Instant::now());
    let running = async {
        let (id, plan) = Box::pin(job::prepare(shared, kind, body, &mut watch)).await?;
        reply.meter.note_queued();
        let slot = timeout(SLOT_PATIENCE, shared.admission.spare_slot());
        let Some(Ok(slot)) = rows.draining.run_until_cancelled(slot).await else { return Ok(None) };
        drop(claim);
        reply.send(job::start(shared, id, &plan, String::new())).await?;
        choices::run(shared, plan, Some(slot?), &mut watch).await.map(Some)
    };
    let outcome = running.instrument(span.clone()).await;
    let outcome = outcome.transpose().ok_or(Stop::NotNow(Duration::ZERO))?;
    let usage = job::close(shared, kind, &watch, outcome).instrument(span).await?;

    let lost = |_| JobError::new(ErrorKind::Internal, "the row's answer was lost");
    let (answer, bytes) = answer.await.map_err(lost)?;
    Ok((json_work(shared, bytes, move || response.whole(&answer)).await?, usage))
}

async fn json_work<T: Send + 'static>(
    shared: &Shared,
    bytes: usize,
    work: impl FnOnce() -> Result<T, JobError> + Send + 'static,
) -> Result<T, JobError> {
    match bytes {
        ..SMALL_JSON_BYTES => work(),
        _ => shared.admission.row_lane().await?.run(work).await,
    }
}

fn read(line: &Bytes) -> Result<(JobKind, Bytes, openai::Response), JobError> {
    let Request { kind, body, .. } = Request::parse(line)?;
    let created = jiff::Timestamp::now().as_second().unsigned_abs();
    Ok((kind, line.slice_ref(body), openai::request(kind, body, created)?.response))
}
