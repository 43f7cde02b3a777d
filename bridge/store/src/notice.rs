//! Plain NATS messages, which are not stored. Losing one only delays its news.

use async_nats::Subscriber;
use futures_util::{Stream, StreamExt};
use serde_json::{Value, json};

use crate::{Batch, Error, Store};

impl Store {
    /// Has workers list the batches now.
    pub async fn announce_change(&self) {
        let _ = self.nats.publish(self.subject("changed"), "".into()).await;
    }

    pub async fn changes(&self) -> Result<Subscriber, Error> {
        self.nats.subscribe(self.subject("changed")).await.map_err(Error::unavailable)
    }
}

impl Batch {
    /// A worker can't store the fact that the store is full, so it tells whoever listens.
    pub async fn announce_full(&self, cause: &str) {
        let notice = json!({"batch": self.id.to_string(), "cause": cause}).to_string();
        let _ = self.store.nats.publish(self.store.subject("full"), notice.into()).await;
    }

    /// An [`Error::Full`] for each time that a worker could not write to this batch.
    pub async fn full_notices(&self) -> Result<impl Stream<Item = Error> + Unpin + use<>, Error> {
        let notices = self.store.nats.subscribe(self.store.subject("full")).await;
        let id = self.id.to_string();
        Ok(notices.map_err(Error::unavailable)?.filter_map(move |message| {
            let notice: Value = serde_json::from_slice(&message.payload).unwrap_or_default();
            let cause = notice["cause"].as_str().filter(|_| notice["batch"] == id);
            std::future::ready(cause.map(|cause| Error::Full(cause.to_owned())))
        }))
    }
}
