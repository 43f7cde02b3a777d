//! From a batch's results to the output.

use std::path::PathBuf;

use inferry_client::Client;
use inferry_store::{BatchId, Counts, Info, Ledger, State, Store, line};

use crate::shelf::Shelf;
use crate::wait::{has_ended, rows, until};
use crate::{Error, Output, Progress};

const FAILURES_SHOWN: usize = 5;

pub struct Summary {
    pub id: BatchId,
    pub rows: u64,
    pub counts: Counts,
    pub cancelled: bool,
    /// The messages of the first few rows that failed.
    pub failures: Vec<String>,
}

/// What `results` does with a batch that is still running.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unfinished {
    Refuse,
    Wait,
    Partial,
}

impl Summary {
    pub(crate) fn new(id: &BatchId, rows: u64) -> Self {
        Self {
            id: id.clone(),
            rows,
            counts: Counts::default(),
            cancelled: false,
            failures: Vec::new(),
        }
    }

    pub(crate) fn note_failure(&mut self, line: &[u8]) {
        if self.failures.len() < FAILURES_SHOWN {
            self.failures.extend(line::failure_message(line));
        }
    }
}

/// Writes a stored batch's output.
pub async fn results(
    (client, store): (&Client, &Store),
    id: &BatchId,
    output: &Output,
    unfinished: Unfinished,
    progress: &Progress,
) -> Result<Summary, Error> {
    let mut info = store.open(id).await?;
    info.update(info.manifest.clone(), info.replicas()).await?;
    let mut shelf = Shelf::temporary(output)?;
    let fetch = async || {
        let mut info = store.open(id).await?;
        let mut ledger = Ledger::read_stored(&info).await?;
        let is_over = |info: &Info, ledger: &Ledger| has_ended(info, ledger) || info.was_purged();
        while unfinished == Unfinished::Wait
            && !until(is_over, client, &mut info, (&mut ledger, &mut shelf), progress).await?
        {
        }
        let (counts, rows) = (ledger.counts(), rows(&info, &ledger));
        if unfinished != Unfinished::Partial {
            if info.was_purged() {
                return Err(Error::Purged(id.clone()));
            } else if !has_ended(&info, &ledger) || counts.known() < rows {
                return Err(Error::Unfinished { finished: counts.finished(), rows });
            }
        }
        match shelf.collect(&info, &ledger, progress).await? {
            missing if missing.is_empty() || info.was_purged() => Ok((info, ledger)),
            _ => Err(inferry_store::Error::missing().into()),
        }
    };
    let (info, ledger) = progress.with_retries(fetch).await?;
    write(&info, &ledger, &mut shelf, output, None, progress)
}

/// Writes the shelf's lines in the order of their rows. What the output held is kept as `previous`.
pub(crate) fn write(
    info: &Info,
    ledger: &Ledger,
    shelf: &mut Shelf,
    output: &Output,
    previous: Option<PathBuf>,
    progress: &Progress,
) -> Result<Summary, Error> {
    let mut summary = Summary::new(info.batch.id(), rows(info, ledger));
    (summary.counts, summary.cancelled) = (ledger.counts(), info.manifest.cancelled);
    // The bar and the lines may share a terminal.
    if output.path().is_none() {
        progress.clear();
    }
    let mut writer = output.writer()?;
    for row in Vec::from_iter(shelf.rows()) {
        let line = shelf.line(row)?.unwrap_or_default();
        if ledger.get(row).is_some_and(|entry| entry.state == State::Failed) {
            summary.note_failure(&line);
        }
        if row % 1000 == 0 && output.path().is_some() {
            progress.step("Writing", row, summary.rows);
        }
        writer.write(&line)?;
    }
    if summary.counts.succeeded == 0 && output.good_lines().next().is_some() {
        summary.failures.iter().for_each(|failure| progress.note(&format!("failed: {failure}")));
        return Err(Error::NothingSucceeded { path: output.path.clone(), batch: summary.id });
    }
    writer.finish(previous.as_deref())?;
    if let Some(previous) = previous {
        progress.note(&format!(
            "The output had good rows that this one lacks. It is kept as {previous:?}."
        ));
    }
    Ok(summary)
}
