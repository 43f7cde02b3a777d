//! Where each row of a batch stands, from the headers of its messages.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use crate::jetstream::Pulled;
use crate::record::round;
use crate::{Batch, Error, Info, Outcome, Row, parts};

const HEADERS_AT_ONCE: usize = 4096;
/// The server removes a reader that is not used for this long.
const READER_LIFE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Queued,
    Succeeded,
    Failed,
}

/// A stored line.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub(crate) seq: u64,
    pub bytes: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub state: State,
    pub round: u32,
    /// The row while it is queued, and then its result.
    pub place: Place,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub queued: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

impl Counts {
    pub fn finished(&self) -> u64 {
        self.succeeded + self.failed
    }

    pub fn add(&mut self, outcome: Outcome) {
        *self.of(if outcome.is_failure() { State::Failed } else { State::Succeeded }) += 1;
        self.prompt_tokens = self.prompt_tokens.saturating_add(outcome.prompt_tokens);
        self.completion_tokens = self.completion_tokens.saturating_add(outcome.completion_tokens);
    }

    fn of(&mut self, state: State) -> &mut u64 {
        match state {
            State::Queued => &mut self.queued,
            State::Succeeded => &mut self.succeeded,
            State::Failed => &mut self.failed,
        }
    }
}

pub struct Ledger {
    batch: Batch,
    entries: BTreeMap<u64, Entry>,
    counts: Counts,
    last_seq: u64,
    reader: Option<Reader>,
}

#[derive(Deserialize)]
struct Reader {
    name: String,
    num_pending: u64,
    #[serde(skip)]
    delivered: u64,
}

impl Ledger {
    /// Reads all that is stored now.
    pub async fn read(info: &Info) -> Result<Self, Error> {
        let (batch, entries, counts) = (info.batch.clone(), BTreeMap::new(), Counts::default());
        let mut ledger = Self { batch, entries, counts, last_seq: 0, reader: None };
        ledger.catch_up().await?;
        Ok(ledger)
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn get(&self, row: u64) -> Option<Entry> {
        self.entries.get(&row).copied()
    }

    /// In the order of the output.
    pub fn entries(&self) -> impl Iterator<Item = (u64, Entry)> {
        self.entries.iter().map(|(&row, &entry)| (row, entry))
    }

    /// Reads what has been stored since the last call, however long ago that was.
    pub async fn catch_up(&mut self) -> Result<(), Error> {
        let reader = self.reader.insert(self.new_reader().await?);
        let mut left = reader.num_pending as usize;
        while left > 0 {
            match self.read_on(left.min(HEADERS_AT_ONCE), None).await? {
                0 => break,
                count => left -= count,
            }
        }
        Ok(())
    }

    /// Reads what is stored in the next `wait`. It must follow a read closely.
    pub async fn follow(&mut self, wait: Duration) -> Result<(), Error> {
        self.read_on(HEADERS_AT_ONCE, Some(wait)).await.map(drop)
    }

    async fn new_reader(&self) -> Result<Reader, Error> {
        let Batch { store, stream, .. } = &self.batch;
        let config = json!({
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self.last_seq + 1,
            "ack_policy": "none",
            "headers_only": true,
            "inactive_threshold": READER_LIFE.as_nanos() as u64,
            "mem_storage": true,
            "num_replicas": 1,
        });
        let request = json!({"stream_name": stream, "config": config});
        store.api(&format!("CONSUMER.CREATE.{stream}"), request).await
    }

    async fn read_on(&mut self, count: usize, wait: Option<Duration>) -> Result<usize, Error> {
        let lost = || Error::unavailable("part of the batch's listing was lost on the way");
        let mut reader = self.reader.take().ok_or_else(lost)?;
        let pulled = self.batch.store.pull(&self.batch.stream, &reader.name, count, wait).await?;
        for pulled in &pulled {
            reader.delivered += 1;
            if pulled.consumer_seq != reader.delivered {
                return Err(lost());
            }
            self.enter(pulled);
        }
        self.reader = Some(reader);
        Ok(pulled.len())
    }

    fn enter(&mut self, Pulled { message, stream_seq, .. }: &Pulled) {
        self.last_seq = *stream_seq;
        let (row, outcome) = match self.batch.kind_of(&message.subject) {
            Some(("row", _)) => (Row::of(message, *stream_seq).number, None),
            Some(("result", row)) if let Ok(row) = row.parse() => (row, Some(Outcome::of(message))),
            _ => return,
        };
        let round = round(message);
        if let Some(old) = self.get(row) {
            // Within a round, a result comes after its row, and the first of each counts.
            if (round, outcome.is_some()) <= (old.round, old.state != State::Queued) {
                return;
            }
            *self.counts.of(old.state) -= 1;
        }
        let state = match outcome {
            None => State::Queued,
            Some(outcome) if outcome.is_failure() => State::Failed,
            Some(_) => State::Succeeded,
        };
        match outcome {
            Some(outcome) => self.counts.add(outcome),
            None => self.counts.queued += 1,
        }
        let bytes = parts::size(message).try_into().unwrap_or(u32::MAX);
        self.entries.insert(row, Entry { state, round, place: Place { seq: *stream_seq, bytes } });
    }
}
