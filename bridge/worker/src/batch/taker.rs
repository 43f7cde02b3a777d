//! Fetches one tenant's rows, for the slots that the scheduler gives it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use inferry_schemas::{JobError, Tenant};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::{MAX_HELD_BYTES, Rows, row};
use crate::placement::Place;

/// Placeholders are then made anew, so that none keeps a permit from a worker that could use it.
const RENEW_AFTER: Duration = Duration::from_secs(1);
const CHECK_EVERY: Duration = Duration::from_millis(100);

/// A slot for a row, which a live job may take back until the row is there, and room to hold the row.
pub(super) struct Spot {
    pub place: Place,
    pub room: OwnedSemaphorePermit,
    /// The tenant's part of `MAX_HELD_BYTES`.
    pub bytes: Arc<Semaphore>,
}

/// Ends when the tenant has no rows left, or the worker drains.
pub(super) async fn take_rows(rows: Arc<Rows>, tenant: Tenant) {
    // Rows whose results are not stored yet have left their slots, but can't pile up.
    let room = [2 * rows.slots, MAX_HELD_BYTES / 2].map(|size| Arc::new(Semaphore::new(size)));
    let (mut waiting, mut spots) = (FuturesUnordered::new(), Vec::new());
    while !rows.draining.is_cancelled() {
        while let Some(Some(spot)) = waiting.next().now_or_never() {
            spots.extend(spot);
        }
        let Some(turn) = rows.sources.next(&tenant) else {
            (waiting, spots) = Default::default();
            if rows.retire(&tenant) {
                return;
            }
            sleep(CHECK_EVERY).await;
            continue;
        };
        if spots.is_empty() {
            let wanted = if turn.is_doubtful { 1 } else { placeholders(&rows, &tenant) };
            waiting.extend((waiting.len()..wanted).map(|_| spot(&rows, &tenant, &room)));
            match timeout(RENEW_AFTER, waiting.next()).await {
                Ok(Some(Ok(spot))) => spots.push(spot),
                Ok(_) => sleep(CHECK_EVERY).await,
                Err(_) => waiting.clear(),
            }
            continue;
        }
        // A drain waits for these rows too, and hands them back.
        let _taking = rows.jobs.token();
        let (source, count) = (turn.source, spots.len().div_ceil(turn.among));
        let taken = source.queue.take(count).await;
        source.note_taken(taken.as_ref().map_or(0, Vec::len));
        if taken.is_err() {
            rows.sources.set_aside(&source);
        }
        for (delivery, spot) in taken.into_iter().flatten().zip(std::iter::from_fn(|| spots.pop()))
        {
            rows.jobs.spawn(row::serve(Arc::clone(&rows), Arc::clone(&source), delivery, spot));
        }
    }
}

/// Enough that slots which come free together still go by weight. Each would need a permit of its
/// own, if the tenant has a limit.
fn placeholders(rows: &Rows, tenant: &Tenant) -> usize {
    match rows.runner.policy.get().rules(tenant).max_concurrency {
        Some(_) => 1,
        None => (2 * rows.slots / rows.takers.lock().len().max(1)).clamp(1, rows.slots),
    }
}

async fn spot(
    rows: &Rows,
    tenant: &Tenant,
    [room, bytes]: &[Arc<Semaphore>; 2],
) -> Result<Spot, JobError> {
    let Ok(room) = Arc::clone(room).acquire_owned().await else {
        return std::future::pending().await;
    };
    Ok(Spot {
        place: rows.runner.placement.slot_for_row(tenant).await?,
        room,
        bytes: Arc::clone(bytes),
    })
}
