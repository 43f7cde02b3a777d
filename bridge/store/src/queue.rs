//! One model's rows of one batch, as its workers share them. JetStream hands out blocks. A worker
//! takes a block's rows as it gets slots, and acknowledges the block when they all have results.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::block::Block;
use crate::jetstream::{Consumer, Pulled};
use crate::names::consumer_name;
use crate::{Batch, Delivery, Error, Info, Row, record};

/// A block whose worker says nothing for this long goes to another.
const ACK_WAIT: Duration = Duration::from_secs(10);

pub struct Queue {
    batch: Batch,
    model: String,
    consumer: String,
    block_rows: usize,
    /// As the server last described it.
    described: Mutex<Consumer>,
    /// The rows of this worker's blocks that have not been taken.
    waiting: Mutex<VecDeque<Delivery>>,
    /// By their first row and their length.
    held: Mutex<HashMap<(Row, usize), Weak<Block>>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    /// Messages that no worker has taken.
    pub waiting: u64,
    /// Those that a worker has, or had when it died.
    pub taken: u64,
}

impl Info {
    pub fn queue(&self, model: &str) -> Queue {
        Queue {
            batch: self.batch.clone(),
            model: model.to_owned(),
            consumer: consumer_name(model),
            block_rows: self.manifest.block_rows(),
            described: Mutex::default(),
            waiting: Mutex::default(),
            held: Mutex::default(),
        }
    }
}

impl Backlog {
    pub fn messages(self) -> u64 {
        self.waiting.saturating_add(self.taken)
    }
}

impl Queue {
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    pub async fn has_rows(&self) -> Result<bool, Error> {
        Ok(self.batch.last(&self.batch.row_subject(&self.model)).await?.is_some())
    }

    /// Makes the consumer, if no worker has yet. False if the queue is drained.
    pub async fn join(&self) -> Result<bool, Error> {
        let Self { batch, model, consumer, .. } = self;
        // One that is there is left as it is, so an operator may tune it.
        if let Some(backlog) = self.backlog().await? {
            return Ok(backlog.messages() > 0);
        }
        let method = format!("CONSUMER.DURABLE.CREATE.{}.{consumer}", batch.stream);
        let create = |max_ack_pending: i8| {
            // No `max_deliver`: it counts hand-backs too, and then drops the row with no result.
            let config = json!({
                "durable_name": consumer,
                "filter_subject": batch.row_subject(model),
                "deliver_policy": "all",
                "ack_policy": "explicit",
                "ack_wait": ACK_WAIT.as_nanos() as u64,
                "max_ack_pending": max_ack_pending,
                "max_waiting": 4096,
            });
            batch.store.api(&method, json!({"stream_name": batch.stream, "config": config}))
        };
        // -1 is no limit, and 0 is the server's or the account's.
        let created = match create(-1).await {
            Err(error) if error.is(ErrorCode::CONSUMER_MAX_PENDING_ACK_EXCESS) => create(0).await,
            outcome => outcome,
        };
        *self.described.lock() = created?;
        Ok(true)
    }

    /// `None` before any worker has joined.
    pub async fn backlog(&self) -> Result<Option<Backlog>, Error> {
        let method = format!("CONSUMER.INFO.{}.{}", self.batch.stream, self.consumer);
        let consumer: Consumer = match self.batch.store.api(&method, Value::Null).await {
            Err(error) if error.is(ErrorCode::CONSUMER_NOT_FOUND) => return Ok(None),
            outcome => outcome?,
        };
        let backlog = Backlog { waiting: consumer.num_pending, taken: consumer.num_ack_pending };
        *self.described.lock() = consumer;
        Ok(Some(backlog))
    }

    /// The rows that wait, or run somewhere. Each block counts as a full one.
    pub async fn rows_left(&self) -> Result<u64, Error> {
        let messages = match self.backlog().await? {
            Some(backlog) => backlog.messages(),
            None => self.batch.subjects(self.batch.row_subject(&self.model)).await?.values().sum(),
        };
        Ok(messages.saturating_mul(self.block_rows as u64))
    }

    /// At most `count` of the rows that wait now.
    pub async fn take(&self, count: usize) -> Result<Vec<Delivery>, Error> {
        // The server has given, or is about to give, such a block to another worker.
        self.waiting.lock().retain(|it| it.unkept_for() < ACK_WAIT.mul_f32(0.8));
        let lacking = count.saturating_sub(self.waiting.lock().len());
        if lacking > 0 {
            let blocks = self.described.lock().limit(lacking.div_ceil(self.block_rows));
            let pulled = self.batch.pull(&self.consumer, blocks).await?;
            let mut held = self.held.lock();
            held.retain(|_, block| block.strong_count() > 0);
            pulled.into_iter().for_each(|pulled| self.hold(pulled, &mut held));
        }
        let taken = Vec::from_iter((0..count).map_while(|_| self.waiting.lock().pop_front()));
        // Its rows may each be too quick to keep it, and still be slow in all.
        if let Some(last) = taken.last() {
            last.keep().await;
        }
        Ok(taken)
    }

    /// Gives up the rows that have not been taken.
    pub async fn release(&self) {
        let waiting = std::mem::take(&mut *self.waiting.lock());
        for delivery in waiting {
            delivery.hand_back(Duration::ZERO).await;
        }
    }

    fn hold(&self, pulled: Pulled, held: &mut HashMap<(Row, usize), Weak<Block>>) {
        let rows = record::rows_in(&pulled.stored.message, pulled.stored.seq);
        let (key, length) = (rows[0].row, rows.len());
        // After a restart the server sends again what is still running here.
        if held.contains_key(&(key, length)) {
            return;
        }
        let deliveries = Delivery::of_block(self.batch.clone(), pulled, &rows);
        held.insert((key, length), Arc::downgrade(&deliveries[0].block));
        self.waiting.lock().extend(deliveries);
    }
}
