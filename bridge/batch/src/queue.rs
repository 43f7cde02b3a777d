//! Puts into the store whatever it lacks of an input.

use std::collections::BTreeMap;

use inferry_schemas::{ErrorKind, JobError, JobKind};
use inferry_store::line::{self, Response};
use inferry_store::{Info, Ledger, Record, Row, State};

use crate::input::{Target, blocks};
use crate::shelf::Shelf;
use crate::transfer::in_order;
use crate::{Error, Input, Progress};

/// What stays the same however often queueing starts again.
#[derive(Default)]
pub(crate) struct Plan {
    /// The models whose rows fail at once, and how.
    pub refusals: BTreeMap<String, JobError>,
    /// Rows of another kind fail.
    pub kind: Option<JobKind>,
    pub retries_failed: bool,
    /// The round in which failed rows run again.
    pub retry_round: Option<u32>,
    /// The store lost results that it had confirmed, so queued rows must be queued again.
    pub requeue: bool,
    /// The most rows to queue at once, where the store can't hold all.
    pub window: Option<usize>,
    /// The window is at the end of the rows that are left.
    pub from_end: bool,
}

/// Returns with every row queued or finished, or as many as the plan's window allows.
pub(crate) async fn queue(
    input: &Input,
    info: &mut Info,
    ledger: &mut Ledger,
    plan: &mut Plan,
    progress: &Progress,
) -> Result<(), Error> {
    if plan.retries_failed && plan.retry_round.is_none() {
        plan.retry_round = Some(retry_round(ledger));
    }
    let step = |&row: &u32| {
        let target = input.entry(row).target;
        let model = plan.model_of(input, target).ok();
        let round = match ledger.get(row.into()) {
            None => plan.retry_round.unwrap_or(0),
            Some(it) if it.state == State::Failed => {
                plan.retry_round.filter(|&new| new > it.round)?
            }
            Some(it) if it.state == State::Queued && (plan.requeue || model.is_none()) => it.round,
            Some(_) => return None,
        };
        Some((model, round))
    };
    let left = Vec::from_iter(input.order.iter().copied().filter(|row| step(row).is_some()));
    let room = |window: usize| window.saturating_sub(ledger.counts().queued as usize);
    let count = plan.window.filter(|_| !plan.requeue).map_or(left.len(), room).min(left.len());
    let rows = if plan.from_end { &left[left.len() - count..] } else { &left[..count] };

    let (seen, fixed) = (&*info, &*plan);
    let alike = rows.chunk_by(|a, b| step(a) == step(b));
    let calls =
        alike.flat_map(|rows| blocks(input, rows, seen.manifest.block_rows())).map(|block| {
            let (model, round) = step(&block[0]).unwrap_or_default();
            let records = block.iter().map(|&number| fixed.record(input, seen, number, round));
            let records = records.collect::<Result<Vec<_>, _>>()?;
            Ok((records.iter().map(|it| it.bytes).sum(), async move {
                match model {
                    Some(model) => seen.put_rows(model, &records).await?,
                    None => seen.put_results(records).await?,
                }
                Ok(block.len())
            }))
        });
    let (mut done, store) = (0, seen.batch.store().clone());
    let show = |rows| {
        if done == 0 {
            let store = store.clone();
            tokio::spawn(async move { store.announce_change().await });
        }
        done += rows;
        progress.step("Submitting", done as u64, count as u64);
        Ok(())
    };
    let queued = in_order(calls, show).await;
    store.announce_change().await;
    queued?;
    plan.requeue = false;
    info.refresh().await?;
    Ok(ledger.catch_up(info).await?)
}

/// Tells the store of the shelf's results that it lacks. One that had to be emptied is not filled
/// with them again, and only the ledger is told.
pub(crate) async fn restore(
    shelf: &mut Shelf,
    info: &mut Info,
    ledger: &mut Ledger,
) -> Result<(), Error> {
    let rows = Vec::from_iter(shelf.rows().filter(|&row| ledger.get(row).is_none()));
    let mut read = |rows: &[u64]| {
        let mut records = Vec::new();
        for &number in rows {
            let line = shelf.line(number)?.unwrap_or_default();
            let outcome = line::identify(&line).map(|identity| identity.outcome);
            records.push(Record::new(Row { number, line: None, round: 0 }, outcome, line.into()));
        }
        Ok::<_, Error>(records)
    };
    if info.was_purged() || rows.is_empty() {
        for rows in rows.chunks(1) {
            read(rows)?.iter().for_each(|record| _ = ledger.enter(record));
        }
        return Ok(());
    }
    let seen = &*info;
    let calls = rows.chunks(seen.manifest.block_rows()).map(|rows| {
        let records = read(rows)?;
        Ok((records.iter().map(|it| it.bytes).sum(), seen.put_results(records)))
    });
    in_order(calls, Ok).await?;
    info.refresh().await?;
    Ok(ledger.catch_up(info).await?)
}

impl Plan {
    /// The model whose workers run the row, or else the plan's reason to fail it, if it has one.
    fn model_of<'a>(&self, input: &'a Input, target: Target) -> Result<&'a str, Option<JobError>> {
        let Target::Job { model, kind } = target else { return Err(None) };
        let model = &input.models[usize::from(model)].0;
        if let Some(wanted) = self.kind.filter(|&wanted| wanted != kind) {
            let message = format!("url: must be the batch's endpoint, {}", line::url_of(wanted));
            return Err(Some(JobError::new(ErrorKind::InvalidJob, message).with_param("url")));
        }
        self.refusals.get(model).map_or(Ok(model), |refusal| Err(Some(refusal.clone())))
    }

    /// The row, or its failure if it needs no worker.
    fn record(&self, input: &Input, info: &Info, number: u32, round: u32) -> Result<Record, Error> {
        let (entry, line) = (input.entry(number), input.line(number)?);
        let row = Row { number: number.into(), line: Some(entry.line.into()), round };
        let refusal = self.model_of(input, entry.target).err().flatten();
        Ok(match refusal.or_else(|| entry.target.error(&line)) {
            Some(error) => Response { batch: info.batch.id(), row, request: &line }.failure(&error),
            None => Record::new(row, None, line.into()),
        })
    }
}

/// A retry that was interrupted goes on, so the rows that have failed in it don't run once more.
fn retry_round(ledger: &Ledger) -> u32 {
    let rounds = ledger.entries().map(|(_, entry)| (entry.round, entry.state == State::Queued));
    match rounds.max() {
        Some((round @ 1.., true)) => round,
        last => last.map_or(0, |(round, _)| round.saturating_add(1)),
    }
}
