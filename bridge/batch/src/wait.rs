//! Following a batch while the workers run it.

use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt};
use inferry_store::{BatchId, Info, Ledger, Store};

use crate::{Error, Progress};

const TICK: Duration = Duration::from_millis(250);
const LOOK_UP_EVERY: Duration = Duration::from_secs(2);
const STALL: Duration = Duration::from_secs(10);

/// A batch that another program fills has as many rows as it has been given.
pub fn rows(info: &Info, ledger: &Ledger) -> u64 {
    info.manifest.rows.unwrap_or(ledger.counts().queued + ledger.counts().finished())
}

/// Whether no more results will come.
pub fn has_ended(info: &Info, ledger: &Ledger) -> bool {
    let counts = ledger.counts();
    info.manifest.cancelled || counts.queued == 0 && counts.finished() >= rows(info, ledger)
}

/// Returns once the batch has ended, or no row has finished for a while.
pub(crate) async fn until_end_or_stall(
    store: &Store,
    id: &BatchId,
    ledger: &mut Ledger,
    progress: &Progress,
) -> Result<Info, Error> {
    let mut info = store.open(id).await?;
    let mut full_notices = info.batch.full_notices().await?;
    let (mut looked_up, mut moved) = (Instant::now(), Instant::now());
    while !has_ended(&info, ledger) && moved.elapsed() < STALL {
        let before = ledger.counts();
        progress.running(before, rows(&info, ledger));
        ledger.follow(TICK).await?;
        if ledger.counts() != before {
            moved = Instant::now();
        }
        if let Some(Some(full)) = full_notices.next().now_or_never() {
            return Err(full.into());
        }
        if looked_up.elapsed() >= LOOK_UP_EVERY {
            (info, looked_up) = (store.open(id).await?, Instant::now());
        }
    }
    if info.manifest.cancelled {
        ledger.catch_up().await?;
    }
    Ok(info)
}
