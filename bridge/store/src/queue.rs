//! One model's rows of one batch, as its workers share them.

use std::time::Duration;

use bytes::Bytes;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::jetstream::Pulled;
use crate::names::consumer_name;
use crate::{Batch, Error, Row, parts};

/// A row whose worker says nothing for this long goes to another.
const ACK_WAIT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Queue {
    batch: Batch,
    model: String,
    consumer: String,
}

/// A row that is this worker's for as long as it calls [`Self::keep`].
pub struct Delivery {
    pub batch: Batch,
    pub row: Row,
    pulled: Pulled,
}

#[derive(Deserialize)]
struct Consumer {
    num_pending: u64,
    num_ack_pending: u64,
}

impl Batch {
    pub fn queue(&self, model: &str) -> Queue {
        Queue { batch: self.clone(), model: model.to_owned(), consumer: consumer_name(model) }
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
        let Self { batch, model, consumer } = self;
        // One that is there is left as it is, so an operator may tune it.
        if let Ok(is_drained) = self.is_drained().await {
            return Ok(!is_drained);
        }
        // No `max_deliver`: it counts hand-backs too, and then drops the row with no result.
        let config = json!({
            "durable_name": consumer,
            "filter_subject": batch.row_subject(model),
            "deliver_policy": "all",
            "ack_policy": "explicit",
            "ack_wait": ACK_WAIT.as_nanos() as u64,
            "max_ack_pending": -1,
            "max_waiting": 4096,
        });
        let method = format!("CONSUMER.DURABLE.CREATE.{}.{consumer}", batch.stream);
        let request = json!({"stream_name": batch.stream, "config": config});
        batch.store.api::<IgnoredAny>(&method, request).await.map(|_| true)
    }

    /// Whether every row has been taken and acknowledged. It fails before any worker has joined.
    pub async fn is_drained(&self) -> Result<bool, Error> {
        Ok(self.backlog().await? == 0)
    }

    /// The rows that wait, or run somewhere.
    pub async fn backlog(&self) -> Result<u64, Error> {
        let method = format!("CONSUMER.INFO.{}.{}", self.batch.stream, self.consumer);
        let consumer: Consumer = self.batch.store.api(&method, Value::Null).await?;
        Ok(consumer.num_pending.saturating_add(consumer.num_ack_pending))
    }

    /// At most `count` of the rows that wait now.
    pub async fn take(&self, count: usize) -> Result<Vec<Delivery>, Error> {
        let Batch { store, stream, .. } = &self.batch;
        let deliver = |pulled: Pulled| Delivery {
            batch: self.batch.clone(),
            row: Row::of(&pulled.message, pulled.stream_seq),
            pulled,
        };
        Ok(store
            .pull(stream, &self.consumer, count, None)
            .await?
            .into_iter()
            .map(deliver)
            .collect())
    }
}

impl Delivery {
    /// Often enough that a few may be lost or late.
    pub const KEEP_EVERY: Duration = Duration::from_secs(2);

    pub fn is_first(&self) -> bool {
        self.pulled.deliveries <= 1
    }

    pub fn bytes(&self) -> usize {
        parts::size(&self.pulled.message)
    }

    pub async fn line(&self) -> Result<Bytes, Error> {
        self.batch.unpack(&self.pulled.message).await
    }

    pub async fn keep(&self) {
        self.answer("+WPI".into()).await;
    }

    /// Only once the row's result is stored. If this is lost, the next worker finds that result.
    pub async fn finish(&self) {
        self.answer("+ACK".into()).await;
    }

    pub async fn hand_back(&self, delay: Duration) {
        match delay.as_nanos() {
            0 => self.answer("-NAK".into()).await,
            nanos => self.answer(format!("-NAK {{\"delay\":{nanos}}}").into()).await,
        }
    }

    async fn answer(&self, word: Bytes) {
        if let Some(subject) = self.pulled.message.reply.clone() {
            let _ = self.batch.store.nats.publish(subject, word).await;
        }
    }
}
