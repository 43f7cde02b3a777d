//! Following a batch while the workers run it.

use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt};
use inferry_client::Client;
use inferry_store::{Info, Ledger};

use crate::idle::STALL;
use crate::shelf::Shelf;
use crate::{Error, Progress, why_idle};

/// A short batch is looked at often, and a long one less.
const FIRST_TICK: Duration = Duration::from_millis(20);
const LONGEST_TICK: Duration = Duration::from_millis(250);

/// A batch that another program fills has as many rows as it has been given.
pub fn rows(info: &Info, ledger: &Ledger) -> u64 {
    info.manifest.rows.unwrap_or(ledger.counts().known())
}

/// Whether no more results will come.
pub fn has_ended(info: &Info, ledger: &Ledger) -> bool {
    let (counts, manifest) = (ledger.counts(), &info.manifest);
    manifest.cancelled
        || manifest.api.counts.is_some()
        || !manifest.is_unread() && counts.queued == 0 && counts.finished() >= rows(info, ledger)
}

/// Returns true once the batch `is_over`, and false if no row has finished for a while. Results go on
/// the shelf as they come.
pub(crate) async fn until(
    is_over: impl Fn(&Info, &Ledger) -> bool,
    client: &Client,
    info: &mut Info,
    (ledger, shelf): (&mut Ledger, &mut Shelf),
    progress: &Progress,
) -> Result<bool, Error> {
    let mut full_notices = info.batch.full_notices().await?;
    let (mut moved, mut tick) = (Instant::now(), FIRST_TICK);
    while !is_over(info, ledger) {
        if moved.elapsed() >= STALL {
            let served = client.clone().with_tenant(info.manifest.tenant()).models().await?;
            if let Some(cause) = why_idle(info, &served, true).await? {
                progress.warn(&format!("warning: {cause}"));
            }
            return Ok(false);
        }
        let before = ledger.counts();
        progress.running(before, rows(info, ledger));
        tokio::time::sleep(tick).await;
        tick = (tick * 2).min(LONGEST_TICK);
        info.refresh().await?;
        while let Some(results) = ledger.next_results(info).await? {
            results.iter().try_for_each(|it| shelf.add(it.row.number, it.row.round, &it.line))?;
        }
        if ledger.counts() != before {
            moved = Instant::now();
        }
        if let Some(Some(full)) = full_notices.next().now_or_never() {
            return Err(full.into());
        }
    }
    Ok(true)
}
