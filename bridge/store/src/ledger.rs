//! Where each row of a batch stands, from the headers of its messages. Whoever has read many of them
//! stores a snapshot, so the next reader needs only those that came after it.

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::reader::{Reader, Wanted};
use crate::table::Table;
use crate::{Entry, Error, Info, Outcome, Record, State, parts, record};

/// Fewer messages are quicker to read again. A large batch's snapshot is larger, and so rarer.
const MESSAGES_PER_SNAPSHOT: u64 = 256;
const ROWS_PER_MESSAGE_MORE: u64 = 200;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub queued: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    /// Of the lines of the output, with their ends. Failures that were run again count too.
    pub succeeded_bytes: u64,
    pub failed_bytes: u64,
}

impl Counts {
    pub fn finished(&self) -> u64 {
        self.succeeded + self.failed
    }

    /// The rows that the store knows of.
    pub fn known(&self) -> u64 {
        self.queued + self.finished()
    }

    pub fn add(&mut self, outcome: Outcome, bytes: usize) {
        let (rows, total) = match outcome.is_failure() {
            true => (&mut self.failed, &mut self.failed_bytes),
            false => (&mut self.succeeded, &mut self.succeeded_bytes),
        };
        (*rows, *total) = (*rows + 1, total.saturating_add(bytes as u64).saturating_add(1));
        self.prompt_tokens = self.prompt_tokens.saturating_add(outcome.prompt_tokens);
        self.completion_tokens = self.completion_tokens.saturating_add(outcome.completion_tokens);
    }
}

pub struct Ledger {
    pub(crate) table: Table,
    counts: Counts,
    reader: Reader,
    saved_seq: u64,
}

/// The first line of a snapshot. The table follows it.
#[derive(Serialize, Deserialize)]
struct Snapshot {
    seq: u64,
    /// It holds only while the stream has lost no more messages.
    removed: u64,
    counts: Counts,
}

impl Ledger {
    /// Reads up to where the batch was when it was looked up.
    pub async fn read(info: &Info) -> Result<Self, Error> {
        let mut ledger = Self::from_snapshot(info).await?.unwrap_or_else(Self::empty);
        ledger.catch_up(info).await?;
        Ok(ledger)
    }

    /// The same, without the results that a submitter has taken out of the store.
    pub async fn read_stored(info: &Info) -> Result<Self, Error> {
        if !info.was_purged() {
            return Self::read(info).await;
        }
        let mut ledger = Self { saved_seq: u64::MAX, ..Self::empty() };
        ledger.catch_up(info).await?;
        Ok(ledger)
    }

    fn empty() -> Self {
        let reader = Reader::new(Wanted::Headers, 0);
        Self { table: Table::default(), counts: Counts::default(), reader, saved_seq: 0 }
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn get(&self, row: u64) -> Option<Entry> {
        self.table.get(row)
    }

    /// In the order of the output.
    pub fn entries(&self) -> impl Iterator<Item = (u64, Entry)> {
        self.table.entries()
    }

    /// The last message that has been read.
    pub fn seq(&self) -> u64 {
        self.reader.seq
    }

    /// Reads what has been stored since the last call, however long ago that was.
    pub async fn catch_up(&mut self, info: &Info) -> Result<(), Error> {
        self.reader.want(Wanted::Headers);
        while let Some(stored) = self.reader.next(info).await? {
            info.batch.records_in(&stored).iter().for_each(|record| _ = self.enter(record));
        }
        self.save_if_due(info).await;
        Ok(())
    }

    /// The same, a message at a time, with the results that it brings. The server still has those in
    /// memory, so they cost it less now than later. One that can't be read is left out.
    pub async fn next_results(&mut self, info: &Info) -> Result<Option<Vec<Record>>, Error> {
        self.reader.want(Wanted::All);
        let Some(stored) = self.reader.next(info).await? else {
            self.save_if_due(info).await;
            return Ok(None);
        };
        let mut records = info.batch.records_in(&stored);
        let has_results = records.iter().any(|record| record.outcome.is_some());
        if has_results && let Ok(Some(payload)) = info.batch.unpack(&stored.message).await {
            record::split_lines(&mut records, payload);
        }
        records.retain(|record| self.enter(record) && !record.line.is_empty());
        Ok(Some(records))
    }

    async fn save_if_due(&mut self, info: &Info) {
        let due = MESSAGES_PER_SNAPSHOT + self.counts.known() / ROWS_PER_MESSAGE_MORE;
        if self.seq().saturating_sub(self.saved_seq) >= due {
            self.save(info).await;
        }
    }

    /// Returns whether the record counts.
    pub fn enter(&mut self, Record { row, outcome, bytes, .. }: &Record) -> bool {
        // Within a round, a result comes after its row, and the first of each counts.
        let is_newer =
            |old: Entry| (row.round, outcome.is_some()) > (old.round, old.state != State::Queued);
        if !self.get(row.number).is_none_or(is_newer) {
            return false;
        }
        self.forget(row.number);
        match outcome {
            Some(outcome) => self.counts.add(*outcome, *bytes),
            None => self.counts.queued += 1,
        }
        self.table.set(row.number, Some(Entry { state: state_of(*outcome), round: row.round }));
        true
    }

    /// For a row of which the store no longer has anything.
    pub fn forget(&mut self, row: u64) {
        let count = match self.get(row).map(|old| old.state) {
            None => return,
            Some(State::Queued) => &mut self.counts.queued,
            Some(State::Succeeded) => &mut self.counts.succeeded,
            Some(State::Failed) => &mut self.counts.failed,
        };
        *count = count.saturating_sub(1);
        self.table.set(row, None);
    }

    /// A snapshot that is not stored only costs the next reader time.
    pub async fn save(&mut self, info: &Info) {
        self.saved_seq = self.seq();
        let snapshot = Snapshot { seq: self.seq(), removed: info.removed(), counts: self.counts };
        let mut bytes = format!("{}\n", serde_json::json!(snapshot)).into_bytes();
        self.table.write(&mut bytes);
        let mut headers = HeaderMap::new();
        let payload = parts::compress(bytes, &mut headers);
        // Another program's stream may hold rows and results alone.
        if info.manifest.digest.is_some() {
            let _ = info.batch.put(info.batch.snapshot_subject(), headers, payload).await;
        }
    }

    async fn from_snapshot(info: &Info) -> Result<Option<Self>, Error> {
        let batch = &info.batch;
        if info.manifest.digest.is_none() || !info.allows_direct() {
            return Ok(None);
        }
        let Some(message) = batch.last(&batch.snapshot_subject()).await? else { return Ok(None) };
        let bytes = batch.unpack(&message).await?.unwrap_or_default();
        let mut halves = bytes.splitn(2, |&byte| byte == b'\n');
        let head = halves.next().and_then(|head| serde_json::from_slice::<Snapshot>(head).ok());
        Ok(head.filter(|it| it.removed == info.removed()).map(
            |Snapshot { seq, counts, .. }| Self {
                table: Table::read(halves.next().unwrap_or_default()),
                counts,
                reader: Reader::new(Wanted::Headers, seq),
                saved_seq: seq,
            },
        ))
    }
}

pub(crate) fn state_of(outcome: Option<Outcome>) -> State {
    match outcome {
        None => State::Queued,
        Some(outcome) if outcome.is_failure() => State::Failed,
        Some(_) => State::Succeeded,
    }
}
