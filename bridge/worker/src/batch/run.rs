//! A row's job, on the path of any other.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use inferry_api::{Response as _, openai};
use inferry_schemas::{ErrorKind, JobError, Usage};
use inferry_store::{Delivery, line};
use tokio::time::{Instant, sleep};
use tracing::Instrument;
use tracing::field::Empty;

use super::Rows;
use super::row::Claim;
use crate::intake::Request;
use crate::job::{Ending, Runner, has_given_way};
use crate::observe::Meter;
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
    let (mut claim, mut restarts) = (Some(claim), 0);
    loop {
        match attempt(rows, delivery, line.clone(), claim.take(), restarts).await {
            Err(Stop::Failed(error)) if has_given_way(&error) => restarts += 1,
            outcome => return outcome,
        }
    }
}

async fn attempt(
    rows: &Rows,
    delivery: &Delivery,
    line: Bytes,
    claim: Option<Claim>,
    restarts: u8,
) -> Result<(Vec<u8>, Usage), Stop> {
    let (runner, batch, row) = (&*rows.runner, delivery.batch.id(), delivery.row.number);
    let model = Arc::clone(&runner.model);
    let (kind, request, response) = json_work(runner, line.len(), move || {
        let line::Request { kind, body, .. } = line::Request::parse(&line)?;
        let created = jiff::Timestamp::now().as_second().unsigned_abs();
        let parsed = openai::request(kind, body, created)?;
        Ok((kind, Request::of_row(&model, kind, parsed.job, restarts), parsed.response))
    })
    .await?;

    let span = tracing::error_span!("job", kind = kind.as_str(), %batch, row, id = Empty);
    let (folded, answer) = Folded::new();
    let reply = runner.replies.open_row(folded, Meter::of_row(&runner.counts, kind));
    let mut watch = runner.replies.watch(Arc::clone(&reply), Instant::now());
    let running = async {
        let (request, mut place) = (request?, runner.placement.open());
        // One that has started again stays, since only this worker knows how often it has.
        let turn = tokio::select! {
            turn = Box::pin(runner.wait(&request, &mut place, &mut watch)) => turn?,
            () = sleep(SLOT_WAIT), if restarts == 0 => return Ok(Ending::Moved),
            () = rows.draining.cancelled() => return Ok(Ending::Moved),
        };
        drop(claim);
        runner.take_turn(request, turn, place, &mut watch).await
    };
    let outcome = match running.instrument(span.clone()).await {
        Ok(Ending::Moved) => return Err(Stop::NotNow(Duration::ZERO)),
        Ok(Ending::Done(usage)) => Ok(usage),
        Err(error) if has_given_way(&error) => return Err(Stop::Failed(error)),
        Err(error) => Err(error),
    };
    let usage = reply.close(outcome).instrument(span).await?;

    let lost = |_| JobError::new(ErrorKind::Internal, "the row's answer was lost");
    let (answer, bytes) = answer.await.map_err(lost)?;
    Ok((json_work(runner, bytes, move || response.whole(&answer)).await?, usage))
}

async fn json_work<T: Send + 'static>(
    runner: &Runner,
    bytes: usize,
    work: impl FnOnce() -> Result<T, JobError> + Send + 'static,
) -> Result<T, JobError> {
    if bytes < SMALL_JSON_BYTES { work() } else { runner.lanes.rows.run(work).await }
}
