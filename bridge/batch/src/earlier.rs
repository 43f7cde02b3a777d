//! Which results of earlier runs answer rows of this input.
//!
//! A good result's `request_id` ends in a hash of its row, so the output alone tells which rows have changed.

use std::collections::{BTreeSet, HashMap};

use inferry_store::line::{self, Identity, Request};
use inferry_store::{BatchId, Info, Ledger, State};

use crate::shelf::{EARLIER, Shelf};
use crate::{Error, Input, Output, Submission};

pub(crate) struct Matcher<'a> {
    input: &'a Input,
    id: &'a BatchId,
    /// Those of other batches' rows, for the results that name none.
    digests: HashMap<BatchId, HashMap<u64, u64>>,
}

impl<'a> Matcher<'a> {
    pub fn new(input: &'a Input, id: &'a BatchId) -> Self {
        Self { input, id, digests: HashMap::new() }
    }

    /// A line of this batch answers the row that it names. A success of another answers the row that
    /// has its `custom_id`, if that row is as it was.
    pub fn row_of(&self, identity: &Identity, line: &[u8]) -> Option<u64> {
        if identity.batch == *self.id {
            return (1..=self.input.rows).contains(&identity.row).then_some(identity.row);
        }
        let stored = || self.digests.get(&identity.batch)?.get(&identity.row).copied();
        let digest = identity.digest.or_else(stored).filter(|_| !identity.outcome.is_failure())?;
        let row = self.input.row_with(line::custom_id(line)?)?;
        (Request::parse(&self.input.line(row).ok()?).ok()?.digest() == digest).then_some(row.into())
    }

    async fn learn(&mut self, info: &Info, ledger: &Ledger) -> Result<(), Error> {
        let digests = self.digests.entry(info.batch.id().clone()).or_default();
        let mut rows = ledger.rows(info, |entry| entry.state == State::Succeeded);
        while let Some(records) = rows.next().await? {
            let digest = |line: &[u8]| Request::parse(line).ok().map(|request| request.digest());
            digests
                .extend(records.iter().filter_map(|it| Some((it.row.number, digest(&it.line)?))));
        }
        Ok(())
    }
}

/// Puts on the shelf what need not run again: from the shelf's own file, from the output, and from the
/// `unfinished` batch of the input as it was before it was mended, which is stopped.
pub(crate) async fn gather(
    submission: &Submission<'_>,
    id: &BatchId,
    output: &Output,
    unfinished: Option<Info>,
    shelf: &mut Shelf,
) -> Result<(), Error> {
    let Submission { store, input, options, progress, .. } = *submission;
    let mut matcher = Matcher::new(input, id);
    // Without that, another batch's output is about to be replaced.
    let takes_output = options.retry_failed || output.lines().any(|(it, _)| it.batch == *id);
    let others = output.good_lines().take_while(|_| takes_output).map(|(it, _)| it);
    let others = others.filter(|it| it.digest.is_none() && it.batch != *id);
    for old in BTreeSet::from_iter(others.map(|it| it.batch)) {
        match store.find(&old).await? {
            Some(info) => matcher.learn(&info, &Ledger::read(&info).await?).await?,
            None => progress.note(&format!(
                "Batch {old} is gone, and its results don't tell what their rows were. Those run again."
            )),
        }
    }
    let mut stored = None;
    if let Some(mut info) = unfinished {
        info.cancel().await?;
        let ledger = Ledger::read_stored(&info).await?;
        matcher.learn(&info, &ledger).await?;
        stored = Some(ledger.results(&info, |_, entry| entry.state == State::Succeeded));
    }

    let row_of = |identity: &Identity, line: &[u8]| {
        let is_redone = options.retry_failed && identity.outcome.is_failure();
        matcher.row_of(identity, line).filter(|_| !is_redone)
    };
    shelf.adopt(|line| row_of(&line::identify(line)?, line))?;
    let mut add = |row: Option<u64>, line: &[u8]| match row {
        Some(row) if !shelf.has(row) => shelf.add(row, EARLIER, line),
        _ => Ok(()),
    };
    for (identity, line) in output.lines().take_while(|_| takes_output) {
        add(row_of(&identity, &line), &line)?;
    }
    let Some(mut stored) = stored else { return Ok(()) };
    while let Some(records) = stored.next().await? {
        for line in records.iter().map(|record| &record.line) {
            add(line::identify(line).and_then(|identity| row_of(&identity, line)), line)?;
        }
    }
    shelf.secure()
}
