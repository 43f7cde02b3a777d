//! Takes a batch through the store. If it does not fit, it goes in passes: some rows are queued, their
//! results are taken to the shelf, and the stream is emptied.

use std::time::Duration;

use inferry_store::line::Response;
use inferry_store::{BatchId, Error as StoreError, Info, Ledger, Row, State};

use crate::idle::is_drained;
use crate::queue::{Plan, queue, restore};
use crate::shelf::{EARLIER, Shelf};
use crate::submit::unserved;
use crate::wait::{has_ended, until};
use crate::{Error, Submission};

/// Workers try twice a second to store the results that they hold.
const HELD_RESULTS_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Passes<'a> {
    pub submission: &'a Submission<'a>,
    pub plan: Plan,
    pub shelf: Shelf,
    /// The stream's size when the store was last full.
    pub capacity: u64,
}

impl Passes<'_> {
    /// Returns once the batch has ended, and each row's line is on the shelf.
    pub async fn finish(&mut self, id: &BatchId) -> Result<(Info, Ledger), Error> {
        let Submission { store, progress, .. } = *self.submission;
        let mut info = store.open(id).await?;
        let mut ledger = Ledger::read_stored(&info).await?;
        loop {
            let full = match self.pass(&mut info, &mut ledger).await {
                Err(Error::Store(full @ StoreError::Full(_))) => Some(full),
                outcome => outcome.map(|()| None)?,
            };
            let has_grown = full.is_some() && info.grow().await?;
            ledger.catch_up(&info).await?;
            if has_grown {
                tokio::time::sleep(HELD_RESULTS_WAIT).await;
                continue;
            }
            let missing = self.shelf.collect(&info, &ledger, progress).await?;
            if missing.is_empty() && has_ended(&info, &ledger) {
                self.cancel_rest(&info)?;
                return Ok((info, ledger));
            } else if full.is_none() && !info.was_purged() {
                return Err(StoreError::missing().into());
            }
            self.make_room(&mut info, &mut ledger, full).await?;
            missing.into_iter().for_each(|row| ledger.forget(row));
        }
    }

    /// Returns once the rows that it has queued are finished.
    async fn pass(&mut self, info: &mut Info, ledger: &mut Ledger) -> Result<(), Error> {
        let Submission { client, input, progress, .. } = *self.submission;
        let is_over =
            |info: &Info, ledger: &Ledger| info.manifest.cancelled || ledger.counts().queued == 0;
        restore(&mut self.shelf, info, ledger).await?;
        loop {
            queue(input, info, ledger, &mut self.plan, progress).await?;
            while !self.plan.requeue {
                if until(is_over, client, info, (ledger, &mut self.shelf), progress).await? {
                    return Ok(());
                }
                if is_drained(info).await? {
                    // Rows may have ended since the last look. Only the rest have lost their results.
                    info.refresh().await?;
                    ledger.catch_up(info).await?;
                    self.plan.requeue = ledger.counts().queued > 0;
                }
            }
        }
    }

    /// Empties the stream, and sets how many rows the next pass has.
    async fn make_room(
        &mut self,
        info: &mut Info,
        ledger: &mut Ledger,
        full: Option<StoreError>,
    ) -> Result<(), Error> {
        let Submission { client, input, progress, .. } = *self.submission;
        let collected = std::mem::take(&mut self.shelf.collected);
        let rows = collected + ledger.counts().queued;
        if let Some(full) = full.as_ref().filter(|_| collected == 0) {
            let is_unserved =
                unserved(input, &client.models().await?).count() == input.models.len();
            if rows <= 1 || is_unserved {
                return Err(full.clone().into());
            }
        }
        self.shelf.secure()?;
        let bytes = info.bytes;
        match (info.batch.purge(ledger.seq()).await, &full) {
            // The server is there, so this user may not purge.
            (Err(StoreError::Silent), Some(full)) if info.refresh().await.is_ok() => {
                return Err(full.clone().into());
            }
            (outcome, _) => outcome?,
        }
        let queued = ledger.entries().filter(|(_, entry)| entry.state == State::Queued);
        Vec::from_iter(queued).into_iter().for_each(|(row, _)| ledger.forget(row));
        info.refresh().await?;
        ledger.save(info).await;

        let window = if full.is_some() {
            if self.capacity == 0 {
                progress.note("The store is full, so the batch goes through it in parts. Keep this command running.");
            }
            // The rows that were under way are still running, so they come last.
            (self.capacity, self.plan.from_end) = (bytes.max(1), !self.plan.from_end);
            tokio::time::sleep(HELD_RESULTS_WAIT).await;
            info.refresh().await?;
            ledger.catch_up(info).await?;
            rows / 4
        } else {
            // Half of the store stays free, for other batches and for longer results.
            (rows.saturating_mul(self.capacity / 2) / bytes.max(1)).clamp(rows / 2, 2 * rows)
        };
        self.plan.window = Some(window.max(1) as usize);
        Ok(())
    }

    /// A batch that is cancelled between passes has rows that the store has not seen.
    fn cancel_rest(&mut self, info: &Info) -> Result<(), Error> {
        let input = self.submission.input;
        for number in 1..=input.rows {
            if !self.shelf.has(number) {
                let (row, request) =
                    (Row { number, line: None, round: 0 }, input.line(number as u32)?);
                let response = Response { batch: info.batch.id(), row, request: &request };
                self.shelf.add(number, EARLIER, &response.unfinished(false).line)?;
            }
        }
        Ok(())
    }
}
