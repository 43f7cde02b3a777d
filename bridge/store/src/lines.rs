//! A batch's lines, in the order in which they were stored.

use crate::jetstream::Stored;
use crate::ledger::state_of;
use crate::reader::{Reader, Wanted};
use crate::table::Table;
use crate::{Entry, Error, Info, Ledger, Record, State, record};

pub struct Lines {
    info: Info,
    reader: Reader,
    /// The rows whose lines are still to come.
    wanted: Table,
    left: u64,
    is_rows: bool,
    /// Kept until its parts are read, so that a call that failed can be made again.
    current: Option<Stored>,
}

impl Ledger {
    /// The result that counts, of each finished row that is `wanted`.
    pub fn results(&self, info: &Info, wanted: impl Fn(u64, Entry) -> bool) -> Lines {
        let entries =
            self.entries().filter(|(row, it)| it.state != State::Queued && wanted(*row, *it));
        Lines::new(info, entries, false)
    }

    /// The input's line, of each row that is `wanted`.
    pub fn rows(&self, info: &Info, wanted: impl Fn(Entry) -> bool) -> Lines {
        Lines::new(info, self.entries().filter(|(_, entry)| wanted(*entry)), true)
    }
}

impl Lines {
    fn new(info: &Info, entries: impl Iterator<Item = (u64, Entry)>, is_rows: bool) -> Self {
        let mut wanted = Table::default();
        let left = entries.map(|(row, entry)| wanted.set(row, Some(entry))).count() as u64;
        let reader = Reader::new(Wanted::Whole(if is_rows { "row" } else { "result" }), 0);
        Self { info: info.clone(), reader, wanted, left, is_rows, current: None }
    }

    /// The lines of the next message that has any. After an error it may be called again.
    pub async fn next(&mut self) -> Result<Option<Vec<Record>>, Error> {
        while self.left > 0 {
            if self.current.is_none() {
                self.current = self.reader.next(&self.info).await?;
            }
            let Some(stored) = &self.current else { break };
            let mut records = self.info.batch.records_in(stored);
            let payload = match records.iter().any(|record| self.is_wanted(record)) {
                true => self.info.batch.unpack(&stored.message).await?,
                false => None,
            };
            self.current = None;
            let Some(payload) = payload else { continue };
            record::split_lines(&mut records, payload);
            records.retain(|record| {
                let is_wanted = self.is_wanted(record);
                if is_wanted {
                    self.wanted.set(record.row.number, None);
                    self.left -= 1;
                }
                is_wanted
            });
            return Ok(Some(records));
        }
        Ok(None)
    }

    /// At the end: the rows whose lines were not found.
    pub fn missing(&self) -> impl Iterator<Item = u64> {
        self.wanted.entries().map(|(row, _)| row)
    }

    fn is_wanted(&self, Record { row, outcome, .. }: &Record) -> bool {
        self.wanted.get(row.number).is_some_and(|entry| match self.is_rows {
            true => outcome.is_none(),
            false => entry == Entry { state: state_of(*outcome), round: row.round },
        })
    }
}
