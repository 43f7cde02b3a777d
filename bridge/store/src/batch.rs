//! Writing and reading one batch's rows and results.

use async_nats::jetstream::ErrorCode;
use async_nats::{HeaderMap, Message, StatusCode};
use bytes::Bytes;
use serde_json::json;

use crate::jetstream::no_stream;
use crate::record::{self, header};
use crate::{BatchId, Error, Outcome, Place, Row, Store};

#[derive(Clone, Debug)]
pub struct Batch {
    pub(crate) store: Store,
    pub(crate) id: BatchId,
    pub(crate) stream: String,
}

impl Batch {
    pub fn id(&self) -> &BatchId {
        &self.id
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Queues a line of the input for the workers of `model`.
    pub async fn put_row(&self, model: &str, row: Row, line: Bytes) -> Result<(), Error> {
        let mut headers = row.headers();
        let payload = self.pack(line, &mut headers).await?;
        self.store.put(self.row_subject(model), headers, payload).await
    }

    /// Stores a line of the output, unless the row has one for this round: the first is final.
    pub async fn put_result(&self, row: Row, outcome: Outcome, line: Bytes) -> Result<(), Error> {
        let mut headers = outcome.headers(row.round);
        let payload = self.pack(line, &mut headers).await?;
        let subject = self.result_subject(row.number);
        if self.put_after(0, &subject, headers.clone(), payload.clone()).await? {
            return Ok(());
        }
        if let Some(last) = self.last(&subject).await? {
            let seq = header(&last, "Nats-Sequence").unwrap_or_default();
            if record::round(&last) >= row.round
                || self.put_after(seq, &subject, headers, payload).await?
            {
                return Ok(());
            }
        }
        Err(Error::unavailable("another write of this row's result is under way"))
    }

    pub async fn has_result(&self, row: Row) -> Result<bool, Error> {
        let last = self.last(&self.result_subject(row.number)).await?;
        Ok(last.is_some_and(|last| record::round(&last) >= row.round))
    }

    /// The line of the row or result at `place`.
    pub async fn read(&self, place: Place) -> Result<Bytes, Error> {
        let request = json!({"seq": place.seq}).to_string();
        let message = self.get(format!("$JS.API.DIRECT.GET.{}", self.stream), request.into());
        self.unpack(&message.await?.ok_or_else(missing)?).await
    }

    /// How often the row has been run again in this round.
    pub async fn tries(&self, row: Row) -> Result<u32, Error> {
        let last = self.last(&self.tries_subject(row.number, row.round)).await?;
        Ok(last.and_then(|last| serde_json::from_slice(&last.payload).ok()).unwrap_or(0))
    }

    pub async fn set_tries(&self, row: Row, tries: u32) -> Result<(), Error> {
        let subject = self.tries_subject(row.number, row.round);
        self.store.put(subject, HeaderMap::new(), tries.to_string().into()).await
    }

    /// Stores the message only if the subject's last one has this `seq`; 0 is for none.
    pub(crate) async fn put_after(
        &self,
        seq: u64,
        subject: &str,
        mut headers: HeaderMap,
        payload: Bytes,
    ) -> Result<bool, Error> {
        headers.insert("Nats-Expected-Last-Subject-Sequence", seq.to_string());
        match self.store.put(subject.to_owned(), headers, payload).await {
            Err(error) if error.is(ErrorCode::STREAM_WRONG_LAST_SEQUENCE) => Ok(false),
            Err(error) if error.is(ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT) => {
                Err(Error::unavailable("another write to this subject is under way"))
            }
            outcome => outcome.map(|()| true),
        }
    }

    pub(crate) async fn last(&self, subject: &str) -> Result<Option<Message>, Error> {
        self.get(format!("$JS.API.DIRECT.GET.{}.{subject}", self.stream), Bytes::new()).await
    }

    async fn get(&self, subject: String, request: Bytes) -> Result<Option<Message>, Error> {
        let reply = self.store.request(subject, HeaderMap::new(), request).await?;
        let reply = reply.ok_or_else(no_stream)?;
        match reply.status {
            None => Ok(Some(reply)),
            Some(StatusCode::NOT_FOUND) => Ok(None),
            Some(status) => Err(Error::Unavailable(format!("a read was answered with {status}"))),
        }
    }
}

/// Any replica answers a read, and one may lag.
pub(crate) fn missing() -> Error {
    Error::unavailable("a stored message can't be found")
}
