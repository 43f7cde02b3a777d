//! The few JetStream calls that batches make. async-nats' own handles prefetch, and don't tell a
//! full store from other failures.

use std::time::Duration;

use async_nats::jetstream::response::Response;
use async_nats::{HeaderMap, Message, Request, RequestErrorKind, StatusCode};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Batch, Error, Store};

/// A request that a restart swallowed is never answered. A cluster may take 4 s to list streams.
const TIMEOUT: Duration = Duration::from_secs(5);
const PULL_SILENCE: Duration = Duration::from_secs(3);
/// Well under the 64 MiB of unsent bytes at which the server drops a connection.
const PULL_BYTES: usize = 16 << 20;

/// A message, and its sequence in its stream.
pub(crate) struct Stored {
    pub message: Message,
    pub seq: u64,
}

/// A message from a consumer, with what its reply subject says.
pub(crate) struct Pulled {
    pub stored: Stored,
    pub deliveries: u64,
    pub consumer_seq: u64,
}

#[derive(Default, Deserialize)]
pub(crate) struct Consumer {
    pub name: String,
    pub num_pending: u64,
    pub num_ack_pending: u64,
    config: Value,
}

impl Consumer {
    /// `count`, or as many messages as the server lets one pull ask for.
    pub fn limit(&self, count: usize) -> usize {
        let most = self.config["max_batch"].as_u64().filter(|&most| most > 0);
        most.map_or(count, |most| count.min(most as usize))
    }
}

#[derive(Deserialize)]
struct Ack {
    seq: u64,
}

impl Store {
    /// `None` if nothing listens on the subject.
    pub(crate) async fn request(
        &self,
        subject: String,
        headers: HeaderMap,
        payload: Bytes,
    ) -> Result<Option<Message>, Error> {
        let request = Request::new().headers(headers).payload(payload).timeout(Some(TIMEOUT));
        match self.nats.send_request(subject, request).await {
            Ok(reply) => Ok(Some(reply)),
            Err(error) if error.kind() == RequestErrorKind::NoResponders => Ok(None),
            Err(error) if error.kind() == RequestErrorKind::TimedOut => Err(Error::Silent),
            Err(error) => Err(Error::unavailable(error)),
        }
    }

    /// Calls a method of JetStream's API. A null `body` is none.
    pub(crate) async fn api<T: DeserializeOwned>(
        &self,
        method: &str,
        body: Value,
    ) -> Result<T, Error> {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        let reply = self.request(format!("{}.{method}", self.api), HeaderMap::new(), body).await?;
        read(&reply.ok_or(Error::NoJetStream)?)
    }

    /// Returns the message's sequence, once it is stored.
    pub(crate) async fn put(
        &self,
        subject: String,
        headers: HeaderMap,
        payload: Bytes,
    ) -> Result<u64, Error> {
        let reply = self.request(subject, headers, payload).await?;
        read::<Ack>(&reply.ok_or_else(no_stream)?).map(|ack| ack.seq)
    }
}

impl Batch {
    /// Takes at most `count` of the messages that wait now, and asks for none ahead.
    pub(crate) async fn pull(&self, consumer: &str, count: usize) -> Result<Vec<Pulled>, Error> {
        let Store { nats, api, .. } = &self.store;
        let request = json!({
            "batch": count,
            "max_bytes": PULL_BYTES.max(2 * nats.max_payload()),
            "no_wait": true,
        });
        let address = nats.new_inbox();
        let mut inbox = nats.subscribe(address.clone()).await.map_err(Error::unavailable)?;
        let subject = format!("{api}.CONSUMER.MSG.NEXT.{}.{consumer}", self.stream);
        let asked = nats.publish_with_reply(subject, address, request.to_string().into());
        asked.await.map_err(Error::unavailable)?;

        let (mut pulled, mut expected) = (Vec::new(), count);
        while pulled.len() < expected {
            let failure = match tokio::time::timeout(PULL_SILENCE, inbox.next()).await {
                Ok(Some(message)) => match message.status {
                    None => {
                        pulled.extend(Pulled::of(message));
                        continue;
                    }
                    // A replicated consumer's last word overtakes messages that await a quorum.
                    Some(_) if let Some(sent @ 1..) = sent_of(count, &message) => {
                        expected = sent;
                        continue;
                    }
                    Some(StatusCode::NOT_FOUND | StatusCode::TIMEOUT) => break,
                    Some(status) => Error::Unavailable(format!(
                        "a consumer answers {status} {}",
                        message.description.unwrap_or_default()
                    )),
                },
                _ => Error::Silent,
            };
            return if pulled.is_empty() { Err(failure) } else { Ok(pulled) };
        }
        Ok(pulled)
    }
}

impl Pulled {
    /// The subject is `$JS.ACK.<stream>.<consumer>.<deliveries>.<stream seq>.<consumer seq>.…`, and
    /// in its longer form has a domain and an account before the stream.
    fn of(message: Message) -> Option<Self> {
        let tokens: Vec<&str> = message.reply.as_ref()?.split('.').collect();
        let first = if tokens.len() == 9 { 4 } else { 6 };
        let number = |at: usize| tokens.get(first + at)?.parse().ok();
        let (deliveries, seq, consumer_seq) = (number(0)?, number(1)?, number(2)?);
        Some(Self { stored: Stored { message, seq }, deliveries, consumer_seq })
    }
}

/// How many of a pull's `count` messages the status that ends it says were sent.
fn sent_of(count: usize, status: &Message) -> Option<usize> {
    let unsent = status.headers.as_ref()?.get("Nats-Pending-Messages")?;
    count.checked_sub(unsent.as_str().parse().ok()?)
}

pub(crate) fn no_stream() -> Error {
    Error::unavailable("the batch's stream does not answer")
}

fn read<T: DeserializeOwned>(reply: &Message) -> Result<T, Error> {
    match serde_json::from_slice(&reply.payload).map_err(Error::unavailable)? {
        Response::Ok(value) => Ok(value),
        Response::Err { error } => Err(error.into()),
    }
}
