//! From an input to the output.

use std::time::SystemTime;

use inferry_store::{BatchId, Info, Ledger, State};

use crate::bookmark::Bookmark;
use crate::earlier::{Matcher, gather};
use crate::passes::Passes;
use crate::results::write;
use crate::shelf::Shelf;
use crate::{Error, Output, Submission, Summary};

/// Starts the batch that leads from the input to `output`, or goes on with it, and writes `output`.
pub async fn run(
    submission: &Submission<'_>,
    output: &Output,
    restart: bool,
) -> Result<Summary, Error> {
    let Submission { client, store, progress, options, input } = *submission;
    let mut bookmark = Bookmark::take(output)?;
    let marked = bookmark.as_ref().and_then(|bookmark| bookmark.batch.clone());
    let (mut id, mended) = choose_batch(submission, output, marked.clone(), restart).await?;
    let mut found = store.find(&id).await?;
    let is_stored = found.as_ref().is_some_and(|info| !info.was_purged());
    if !restart
        && marked.is_none()
        && !is_stored
        && let Some(summary) = summarize(submission, output, &id)
        && (summary.counts.failed == 0 || !options.retry_failed)
    {
        progress.note("The output is whole already. --restart runs the input again.");
        return Ok(summary);
    }

    let served = client.models().await?;
    let plan = submission.plan(&served, found.is_none() || restart)?;
    let mut shelf = Shelf::beside(output)?;
    if restart {
        if let Some(old) = found.take() {
            old.delete().await?;
        }
        // A new name, so that nothing of the old batch or its output is taken for the new one's.
        id = BatchId::of(&input.digest, format!("{id} {:?}", SystemTime::now()).as_bytes());
    } else if marked.as_ref() == Some(&id) && found.is_none() {
        progress.note(&format!("Batch {id} has been deleted or has expired, so it starts anew."));
    }
    if marked.as_ref() != Some(&id) && !options.retry_failed {
        shelf.clear()?;
    }
    let lacks_rows = match found.as_ref().filter(|_| is_stored && mended.is_none()) {
        Some(info) => Ledger::read(info).await?.counts().known() < input.rows,
        None => true,
    };
    if lacks_rows {
        gather(submission, &id, output, mended, &mut shelf).await?;
    }
    if let Some(bookmark) = &mut bookmark {
        bookmark.set(&id)?;
    }
    submission.open(&id, found, &served).await?;
    if let kept @ 1.. = shelf.rows().count() {
        progress.note(&format!("{kept} rows keep the results that they have."));
    }

    let mut passes = Passes { submission, plan, shelf, capacity: 0 };
    let (mut info, ledger) = progress.with_retries(async || passes.finish(&id).await).await?;
    // The good rows of another input are not this batch's to discard.
    let matcher = Matcher::new(input, &id);
    let is_good = |row| ledger.get(row).is_some_and(|entry| entry.state == State::Succeeded);
    let mut others = output.good_lines().filter(|(it, _)| !it.batch.is_of(&input.digest));
    let drops_good_rows = others.any(|(it, line)| !matcher.row_of(&it, &line).is_some_and(is_good));
    let previous = output.beside("previous").filter(|_| drops_good_rows);
    let written = write(&info, &ledger, &mut passes.shelf, output, previous, progress);
    if matches!(written, Ok(_) | Err(Error::NothingSucceeded { .. })) {
        passes.shelf.is_needed = false;
        bookmark.iter_mut().for_each(|bookmark| bookmark.batch = None);
        let _ = info.shrink().await;
    }
    written
}

/// The batch that this output was last meant for, if it is of this input. Else one named for both,
/// and the unfinished batch that it mends, if there is one.
async fn choose_batch(
    submission: &Submission<'_>,
    output: &Output,
    marked: Option<BatchId>,
    restart: bool,
) -> Result<(BatchId, Option<Info>), Error> {
    let Submission { store, input, options, progress, .. } = *submission;
    let named = BatchId::of(&input.digest, output.path.as_os_str().as_encoded_bytes());
    // A mended output has the lines of several batches.
    let batches = || output.lines().map(|(identity, _)| identity.batch);
    let written = || batches().find(|it| it.is_of(&input.digest)).or_else(|| batches().next());
    let Some(last) = marked.clone().or_else(written) else { return Ok((named, None)) };
    if last.is_of(&input.digest) || marked.is_some() && restart {
        return Ok((last, None));
    }
    let unfinished = if marked.is_some() { store.find(&last).await? } else { None };
    if unfinished.is_some() && !options.retry_failed {
        return Err(Error::Changed(last));
    } else if !options.retry_failed && store.find(&named).await?.is_none() {
        progress.note(&format!(
            "The input has changed since batch {last} was run for this output, so all of it runs. \
             --retry-failed would keep the results of the rows that are the same."
        ));
    }
    Ok((named, unfinished))
}

/// `None` unless the output answers every row of the input.
fn summarize(submission: &Submission<'_>, output: &Output, id: &BatchId) -> Option<Summary> {
    let Submission { input, options, .. } = *submission;
    let (matcher, mut summary) = (Matcher::new(input, id), Summary::new(id, input.rows));
    let mut is_own = options.retry_failed;
    for (row, (identity, line)) in (1..).zip(output.lines()) {
        (matcher.row_of(&identity, &line) == Some(row)).then_some(())?;
        is_own |= identity.batch == *id;
        summary.counts.add(identity.outcome, line.len());
        if identity.outcome.is_failure() {
            summary.note_failure(&line);
        }
    }
    (is_own && summary.counts.finished() == input.rows).then_some(summary)
}
