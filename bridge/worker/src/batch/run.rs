//! A row's job, on the path of any other.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use inferry_api::{Response as _, openai};
use inferry_schemas::{ErrorKind, JobError, Tenant};
use inferry_store::{Delivery, Record, line};
use tokio::time::{Instant, sleep};
use tracing::Instrument;
use tracing::field::Empty;

use super::Rows;
use crate::intake::{Owner, Request};
use crate::job::{Ending, Runner, has_given_way};
use crate::observe::Meter;
use crate::placement::Place;
use crate::reply::Folded;

/// A row whose slot a live job took first waits this long for the next, and then goes to another worker.
const SLOT_WAIT: Duration = Duration::from_secs(5);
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
            _ if error.is(ErrorKind::Overloaded) || error.is(ErrorKind::QuotaExceeded) => {
                Self::NotNow(OVERLOAD_PAUSE)
            }
            _ => Self::Failed(error),
        }
    }
}

/// Returns the row's result, whose body is what the gateway would answer.
pub(super) async fn job(
    rows: &Rows,
    row: (&Tenant, &Delivery),
    line: Bytes,
    place: Place,
) -> Result<Record, Stop> {
    let (mut place, mut restarts) = (Some(place), 0);
    loop {
        let place = place.take().unwrap_or_else(|| rows.runner.placement.open());
        match attempt(rows, row, line.clone(), place, restarts).await {
            Err(Stop::Failed(error)) if has_given_way(&error) => restarts += 1,
            outcome => return outcome,
        }
    }
}

async fn attempt(
    rows: &Rows,
    (tenant, delivery): (&Tenant, &Delivery),
    line: Bytes,
    mut place: Place,
    restarts: u8,
) -> Result<Record, Stop> {
    let (runner, batch, row) = (&*rows.runner, delivery.batch().id(), delivery.row.number);
    let (model, owner) = (Arc::clone(&runner.model), Owner::admit(runner, tenant.clone()));
    let text = line.clone();
    let (kind, request, response, digest) = json_work(runner, tenant, line.len(), move || {
        let row @ line::Request { kind, body, .. } = line::Request::parse(&text)?;
        let created = jiff::Timestamp::now().as_second().unsigned_abs();
        let parsed = openai::request(kind, body, created)?;
        let request =
            owner.and_then(|it| Request::of_row(&model, (kind, it), parsed.job, restarts));
        Ok((kind, request, parsed.response, row.digest()))
    })
    .await?;

    let span = tracing::error_span!("job", kind = kind.as_str(), tenant = tenant.as_str(), %batch, row, id = Empty);
    let (folded, answer) = Folded::new();
    let reply = runner.replies.open_row(folded, Meter::of_row(&runner.counts, kind, tenant));
    let mut watch = runner.replies.watch(Arc::clone(&reply), Instant::now());
    let running = async {
        let request = request?;
        // One that has started again stays, since only this worker knows how often it has.
        let turn = tokio::select! {
            turn = Box::pin(runner.wait(&request, &mut place, &mut watch)) => turn?,
            () = sleep(SLOT_WAIT), if restarts == 0 => return Ok(Ending::Moved),
            () = rows.draining.cancelled() => return Ok(Ending::Moved),
        };
        Box::pin(runner.take_turn(request, turn, place, &mut watch)).await
    };
    let outcome = match running.instrument(span.clone()).await {
        Ok(Ending::Moved) => return Err(Stop::NotNow(Duration::ZERO)),
        Ok(Ending::Done(_)) if reply.presence.is_cancelled() => {
            Err(inferry_api::http_error(499, "cancelled", "an operator has cancelled the row"))
        }
        Ok(Ending::Done(usage)) => Ok(usage),
        Err(error) if has_given_way(&error) => {
            reply.meter.abandon(&error.kind);
            return Err(Stop::Failed(error));
        }
        Err(error) => Err(error),
    };
    let usage = reply.close(outcome).instrument(span).await?;

    let lost = |_| JobError::new(ErrorKind::Internal, "the row's answer was lost");
    let (answer, bytes) = answer.await.map_err(lost)?;
    let body = json_work(runner, tenant, bytes, move || response.whole(&answer)).await?;
    Ok(line::Response { batch, row: delivery.row, request: &line }.success(&body, usage, digest))
}

async fn json_work<T: Send + 'static>(
    runner: &Runner,
    tenant: &Tenant,
    bytes: usize,
    work: impl FnOnce() -> Result<T, JobError> + Send + 'static,
) -> Result<T, JobError> {
    if bytes < SMALL_JSON_BYTES { work() } else { runner.lanes.rows.run(tenant, work).await }
}
