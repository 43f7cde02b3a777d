//! From an input, or a batch's id, to the output.

use std::time::SystemTime;

use inferry_store::line::{self, Response};
use inferry_store::{BatchId, Counts, Info, Ledger, Row, State, Store};

use crate::bookmark::Bookmark;
use crate::output::{Writer, earlier_lines};
use crate::transfer::in_order;
use crate::wait::{has_ended, rows, until_end_or_stall};
use crate::{Error, Output, Progress, Submission};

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

/// Starts the batch that leads from the input to `output`, or goes on with it, and writes `output`.
pub async fn run(
    submission: &Submission<'_>,
    output: &Output,
    restart: bool,
) -> Result<Summary, Error> {
    let Submission { store, progress, options, input, .. } = *submission;
    let mut bookmark = Bookmark::take(output)?;
    let marked = bookmark.as_ref().and_then(|bookmark| bookmark.batch.clone());
    let is_marked = marked.is_some();
    let mut id = choose_batch(submission, output, marked, restart).await?;
    let mut found = store.find(&id).await?;
    if !restart
        && !is_marked
        && found.is_none()
        && let Some(summary) = summarize(output, &id, input.rows)
        && (summary.counts.failed == 0 || !options.retry_failed)
    {
        progress.note("The output is whole already. --restart runs the input again.");
        return Ok(summary);
    }

    let mut plan = submission.plan(found.is_none() || restart).await?;
    if restart {
        if let Some(old) = found.take() {
            old.delete().await?;
        }
        // A new name, so that nothing of the old batch or its output is taken for the new one's.
        id = BatchId::of(&input.digest, format!("{id} {:?}", SystemTime::now()).as_bytes());
    } else if is_marked && found.is_none() {
        progress.note(&format!("Batch {id} has been deleted or has expired, so it starts anew."));
    }
    plan.earlier = output.existing();
    if let Some(bookmark) = &mut bookmark {
        bookmark.set(&id)?;
    }
    submission.open(&id, found).await?;

    let mut writer = None;
    let finish = async || loop {
        let mut ledger = submission.queue(&id, &mut plan).await?;
        while !plan.requeue {
            let info = until_end_or_stall(store, &id, &mut ledger, progress).await?;
            if has_ended(&info, &ledger) {
                return write(&info, &ledger, output, &mut writer, progress).await;
            }
            if let Some((_, complaint)) = submission.unserved().await? {
                submission.warn_unserved(&complaint);
            }
            plan.requeue = is_drained(submission, &info).await?;
        }
    };
    let summary = progress.patiently(finish).await?;
    if let Some(bookmark) = &mut bookmark {
        bookmark.batch = None;
    }
    Ok(summary)
}

/// Writes a stored batch's output.
pub async fn results(
    store: &Store,
    id: &BatchId,
    output: &Output,
    unfinished: Unfinished,
    progress: &Progress,
) -> Result<Summary, Error> {
    let mut info = store.open(id).await?;
    info.update(info.manifest.clone(), info.replicas()).await?;
    let mut writer = None;
    let finish = async || {
        let mut info = store.open(id).await?;
        let mut ledger = Ledger::read(&info).await?;
        while unfinished == Unfinished::Wait && !has_ended(&info, &ledger) {
            info = until_end_or_stall(store, id, &mut ledger, progress).await?;
        }
        let (counts, rows) = (ledger.counts(), rows(&info, &ledger));
        let is_whole = has_ended(&info, &ledger) && counts.queued + counts.finished() >= rows;
        if !is_whole && unfinished != Unfinished::Partial {
            return Err(Error::Unfinished { finished: counts.finished(), rows });
        }
        write(&info, &ledger, output, &mut writer, progress).await
    };
    progress.patiently(finish).await
}

/// The batch that this output was last meant for, if it is of this input. Else one named for both.
async fn choose_batch(
    submission: &Submission<'_>,
    output: &Output,
    marked: Option<BatchId>,
    restart: bool,
) -> Result<BatchId, Error> {
    let Submission { store, input, options, progress, .. } = *submission;
    let is_unfinished = marked.is_some();
    let written = || Some(earlier_lines(&output.existing()?).next()?.batch);
    match marked.or_else(written) {
        Some(last) if last.is_of(&input.digest) => return Ok(last),
        Some(last) if is_unfinished && restart => return Ok(last),
        Some(last) if is_unfinished && store.find(&last).await?.is_some() => {
            return Err(Error::Changed(last));
        }
        Some(last) if options.retry_failed => return Err(Error::Changed(last)),
        Some(last) => progress.note(&format!(
            "The input has changed since batch {last} was run for this output, so all of it runs."
        )),
        None => {}
    }
    Ok(BatchId::of(&input.digest, output.path.as_os_str().as_encoded_bytes()))
}

/// `None` unless the output has every row of this batch.
fn summarize(output: &Output, id: &BatchId, rows: u64) -> Option<Summary> {
    let (mut counts, mut failures) = (Counts::default(), Vec::new());
    for (row, old) in (1..).zip(earlier_lines(&output.existing()?)) {
        (old.batch == *id && old.row == row).then_some(())?;
        counts.add(old.outcome);
        if old.outcome.is_failure() && failures.len() < FAILURES_SHOWN {
            failures.extend(line::failure_message(&old.line));
        }
    }
    let summary = Summary { id: id.clone(), rows, counts, cancelled: false, failures };
    (counts.finished() == rows).then_some(summary)
}

/// Whether the workers take every row for done. After a power cut the server may have kept a row's
/// acknowledgement, and lost its result.
async fn is_drained(submission: &Submission<'_>, info: &Info) -> Result<bool, Error> {
    for model in submission.input.models.keys() {
        let queue = info.batch.queue(model);
        if queue.has_rows().await? && !queue.is_drained().await.unwrap_or(false) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// `unfinished` keeps the writer of an attempt that NATS broke off, since a pipe can't start again.
async fn write<'a>(
    info: &Info,
    ledger: &Ledger,
    output: &'a Output,
    unfinished: &mut Option<Writer<'a>>,
    progress: &Progress,
) -> Result<Summary, Error> {
    let writer = match unfinished {
        Some(writer) => writer,
        None => unfinished.insert(output.writer()?),
    };
    let (batch, cancelled, last_row) = (&info.batch, info.manifest.cancelled, writer.last_row);
    let calls = (ledger.entries())
        .filter(|(row, entry)| Some(*row) > last_row && (cancelled || entry.state != State::Queued))
        .map(|(number, entry)| {
            Ok((entry.place.bytes as usize, async move {
                let mut line = batch.read(entry.place).await?;
                if entry.state == State::Queued {
                    let row = Row { number, line: None, round: entry.round };
                    let message = "the batch was cancelled before this row was finished";
                    let error = inferry_api::http_error(499, "batch_cancelled", message);
                    line = Response { batch: batch.id(), row, request: &line }.failure(&error).1;
                }
                Ok((number, entry.state, line))
            }))
        });
    let (rows, mut failures) = (rows(info, ledger), Vec::new());
    let write = |(number, state, line): (u64, State, bytes::Bytes)| {
        if state == State::Failed && failures.len() < FAILURES_SHOWN {
            failures.extend(line::failure_message(&line));
        }
        if number % 100 == 0 && output.path().is_some() {
            progress.step("Writing", number, rows);
        }
        writer.write(number, &line)
    };
    // The bar and the lines may share a terminal.
    if output.path().is_none() {
        progress.clear();
    }
    in_order(calls, write).await?;
    unfinished.take().map_or(Ok(()), Writer::finish)?;
    Ok(Summary { id: batch.id().clone(), rows, counts: ledger.counts(), cancelled, failures })
}
