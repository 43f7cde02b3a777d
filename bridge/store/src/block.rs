//! The rows of one message, while a worker has them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::batch::Finished;
use crate::jetstream::Pulled;
use crate::line::MAX_ROW_BYTES;
use crate::{Batch, Error, Record, Row, parts, record};

/// Results that wait together are stored together, up to this size.
const MAX_WRITE_BYTES: usize = 1 << 20;

/// A row that is this worker's for as long as it calls [`Self::keep`].
pub struct Delivery {
    pub row: Row,
    index: usize,
    pub(crate) block: Arc<Block>,
}

pub(crate) struct Block {
    batch: Batch,
    pulled: Pulled,
    /// The first row, under whose number the results are stored.
    key: Row,
    length: usize,
    rows: OnceCell<Vec<Record>>,
    /// Locked while results are written. `None` until it has been read.
    finished: tokio::sync::Mutex<Option<Finished>>,
    state: Mutex<BlockState>,
}

struct BlockState {
    kept: Instant,
    unwritten: Vec<Record>,
    unfinished: usize,
    delay: Duration,
}

impl Delivery {
    /// Often enough that a few may be lost or late.
    pub const KEEP_EVERY: Duration = Duration::from_secs(2);

    pub(crate) fn of_block(batch: Batch, pulled: Pulled, rows: &[Record]) -> Vec<Self> {
        let (kept, unwritten, delay) = (Instant::now(), Vec::new(), Duration::ZERO);
        let block = Arc::new(Block {
            batch,
            pulled,
            key: rows[0].row,
            length: rows.len(),
            rows: OnceCell::new(),
            finished: None.into(),
            state: BlockState { kept, unwritten, unfinished: rows.len(), delay }.into(),
        });
        let deliver =
            |(index, it): (usize, &Record)| Self { row: it.row, index, block: Arc::clone(&block) };
        rows.iter().enumerate().map(deliver).collect()
    }

    pub(crate) fn unkept_for(&self) -> Duration {
        self.block.state.lock().kept.elapsed()
    }

    pub fn batch(&self) -> &Batch {
        &self.block.batch
    }

    pub fn is_first(&self) -> bool {
        self.block.pulled.deliveries <= 1
    }

    /// Its share of its block's, unless that is more than one row may have.
    pub fn bytes(&self) -> usize {
        let bytes = parts::size(&self.block.pulled.stored.message);
        if bytes > MAX_ROW_BYTES { bytes } else { bytes / self.block.length }
    }

    pub async fn line(&self) -> Result<Bytes, Error> {
        let Block { batch, pulled: Pulled { stored, .. }, rows, .. } = &*self.block;
        let read = async || {
            let mut rows = record::rows_in(&stored.message, stored.seq);
            let payload = batch.unpack(&stored.message).await?.ok_or_else(Error::missing)?;
            record::split_lines(&mut rows, payload);
            Ok::<_, Error>(rows)
        };
        Ok(rows.get_or_try_init(read).await?[self.index].line.clone())
    }

    pub async fn has_result(&self) -> Result<bool, Error> {
        let mut finished = self.block.finished.lock().await;
        if finished.is_none() {
            *finished = Some(self.batch().finished(self.block.key).await?);
        }
        Ok(finished.as_ref().is_some_and(|it| it.has(self.row)))
    }

    /// Stores the result, and with it those of the block's other rows that wait to be stored.
    pub async fn put_result(&self, result: Record) -> Result<(), Error> {
        let Block { batch, key, state, finished, .. } = &*self.block;
        let is_own = |it: &Record| it.row == self.row;
        state.lock().unwritten.retain(|it| !is_own(it));
        state.lock().unwritten.push(result.clone());
        let mut finished = finished.lock().await;
        let known = finished.get_or_insert_default();
        state.lock().unwritten.retain(|it| !known.has(it.row));
        if known.has(self.row) {
            return Ok(());
        }
        let (mut bytes, mut results) = (result.bytes, vec![result]);
        results.extend(state.lock().unwritten.iter().filter(|it| !is_own(it)).cloned().take_while(
            |it| {
                bytes += it.bytes;
                bytes <= MAX_WRITE_BYTES
            },
        ));
        batch.add_results(*key, results, known).await
    }

    pub async fn keep(&self) {
        if self.unkept_for() >= Self::KEEP_EVERY / 2 {
            self.block.state.lock().kept = Instant::now();
            self.block.answer("+WPI".into()).await;
        }
    }

    /// Only once the row's result is stored. If this is lost, the next worker finds that result.
    pub async fn finish(self) {
        self.block.state.lock().unfinished -= 1;
        self.hand_back(Duration::ZERO).await;
    }

    /// The block goes back once none of its rows is left here.
    pub async fn hand_back(self, delay: Duration) {
        let (unfinished, delay) = {
            let mut state = self.block.state.lock();
            state.delay = state.delay.max(delay);
            (state.unfinished, state.delay.as_nanos())
        };
        let Some(block) = Arc::into_inner(self.block) else { return };
        let word = match (unfinished, delay) {
            (0, _) => "+ACK".into(),
            (_, 0) => "-NAK".into(),
            (_, nanos) => format!("-NAK {{\"delay\":{nanos}}}").into(),
        };
        block.answer(word).await;
    }
}

impl Block {
    async fn answer(&self, word: Bytes) {
        if let Some(subject) = self.pulled.stored.message.reply.clone() {
            let _ = self.batch.store.nats.publish(subject, word).await;
        }
    }
}
