//! Writing and reading one batch's messages.

use async_nats::jetstream::ErrorCode;
use async_nats::{HeaderMap, Message, StatusCode};
use bytes::Bytes;
use serde_json::json;

use crate::jetstream::{Stored, no_stream};
use crate::record::{self, header};
use crate::{BatchId, Error, Info, Record, Row, Store};

#[derive(Clone, Debug)]
pub struct Batch {
    pub(crate) store: Store,
    pub(crate) id: BatchId,
    pub(crate) stream: String,
    pub(crate) version: u32,
}

/// What the last message on a block's subject for results says.
#[derive(Default)]
pub(crate) struct Finished {
    seq: u64,
    rows: Vec<u64>,
    is_superseded: bool,
}

impl Finished {
    pub fn has(&self, row: Row) -> bool {
        self.is_superseded || self.rows.contains(&row.number)
    }
}

impl Info {
    /// Queues lines of the input, all of one round, as one block for the workers of `model`.
    pub async fn put_rows(&self, model: &str, rows: &[Record]) -> Result<(), Error> {
        let Some(first) = rows.first() else { return Ok(()) };
        let mut headers = record::row_headers(first.row, rows, self.removed());
        let payload = record::join_lines(rows, &mut headers);
        self.batch.put(self.batch.row_subject(model), headers, payload).await
    }

    /// Stores lines of the output, all of one round, for rows that need no worker.
    pub async fn put_results(&self, results: Vec<Record>) -> Result<(), Error> {
        let Some(key) = results.first().map(|first| first.row) else { return Ok(()) };
        self.batch.add_results(key, results, &mut Finished::default()).await
    }
}

impl Batch {
    pub fn id(&self) -> &BatchId {
        &self.id
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Stores results of the block whose first row is `key`, but for the rows that have one in this
    /// round: the first is final. `known` may be out of date.
    pub(crate) async fn add_results(
        &self,
        key: Row,
        mut results: Vec<Record>,
        known: &mut Finished,
    ) -> Result<(), Error> {
        for _ in 0..2 {
            let mut headers = record::result_headers(key, &results, &known.rows);
            let lines = record::join_lines(&results, &mut headers);
            let payload = self.pack(lines, &mut headers).await?;
            let subject = self.result_subject(key);
            if let Some(seq) = self.put_after(known.seq, &subject, headers, payload).await? {
                known.seq = seq;
                known.rows.extend(results.iter().map(|result| result.row.number));
                return Ok(());
            }
            *known = self.finished(key).await?;
            results.retain(|result| !known.has(result.row));
            if results.is_empty() {
                return Ok(());
            }
        }
        Err(Error::unavailable("another write of this row's result is under way"))
    }

    pub(crate) async fn finished(&self, key: Row) -> Result<Finished, Error> {
        let Some(last) = self.last(&self.result_subject(key)).await? else {
            return Ok(Finished::default());
        };
        let round = record::round(&last);
        Ok(Finished {
            seq: header(&last, "Nats-Sequence").unwrap_or_default(),
            rows: if round == key.round { record::finished_by(&last, key.number) } else { vec![] },
            is_superseded: round > key.round,
        })
    }

    /// Without their lines.
    pub(crate) fn records_in(&self, Stored { message, seq }: &Stored) -> Vec<Record> {
        match self.kind_of(&message.subject) {
            Some(("row", _)) => record::rows_in(message, *seq),
            Some(("result", key)) if let Ok(key) = key.split('.').next().unwrap_or(key).parse() => {
                record::results_in(message, key)
            }
            _ => Vec::new(),
        }
    }

    /// The models that have rows in the store.
    pub async fn models(&self) -> Result<Vec<String>, Error> {
        let subjects = self.subjects(self.subject("row", ">")).await?;
        let escaped = subjects.keys().filter_map(|subject| Some(self.kind_of(subject)?.1));
        let unescape = |name| percent_encoding::percent_decode_str(name).decode_utf8_lossy().into();
        Ok(escaped.map(unescape).collect())
    }

    /// How often the row has been run again in this round.
    pub async fn tries(&self, row: Row) -> Result<u32, Error> {
        let last = self.last(&self.tries_subject(row.number, row.round)).await?;
        Ok(last.and_then(|last| serde_json::from_slice(&last.payload).ok()).unwrap_or(0))
    }

    pub async fn set_tries(&self, row: Row, tries: u32) -> Result<(), Error> {
        let subject = self.tries_subject(row.number, row.round);
        self.put(subject, HeaderMap::new(), tries.to_string().into()).await
    }

    /// A small text that is kept beside the rows, under a name of ours.
    pub async fn note(&self, name: &'static str) -> Result<Option<Bytes>, Error> {
        match self.last(&self.subject("note", name)).await? {
            Some(message) => self.unpack(&message).await,
            None => Ok(None),
        }
    }

    pub async fn set_note(&self, name: &'static str, text: Bytes) -> Result<(), Error> {
        self.put(self.subject("note", name), HeaderMap::new(), text).await
    }

    /// Stores a payload of any size.
    pub(crate) async fn put(
        &self,
        subject: String,
        mut headers: HeaderMap,
        payload: Bytes,
    ) -> Result<(), Error> {
        let payload = self.pack(payload, &mut headers).await?;
        self.store.put(subject, headers, payload).await.map(drop)
    }

    /// Stores the message only if the subject's last one has this `seq`, where 0 is for none, and
    /// returns its own.
    pub(crate) async fn put_after(
        &self,
        seq: u64,
        subject: &str,
        mut headers: HeaderMap,
        payload: Bytes,
    ) -> Result<Option<u64>, Error> {
        headers.insert("Nats-Expected-Last-Subject-Sequence", seq.to_string());
        match self.store.put(subject.to_owned(), headers, payload).await {
            Err(error) if error.is(ErrorCode::STREAM_WRONG_LAST_SEQUENCE) => Ok(None),
            Err(error) if error.is(ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT) => {
                Err(Error::unavailable("another write to this subject is under way"))
            }
            outcome => outcome.map(Some),
        }
    }

    pub(crate) async fn last(&self, subject: &str) -> Result<Option<Message>, Error> {
        self.get(format!("{}.{subject}", self.stream), Bytes::new()).await
    }

    pub(crate) async fn at(&self, seq: u64) -> Result<Option<Stored>, Error> {
        let found = self.get(self.stream.clone(), json!({"seq": seq}).to_string().into()).await?;
        Ok(found.map(|mut message| {
            message.subject = header::<String>(&message, "Nats-Subject").unwrap_or_default().into();
            Stored { message, seq }
        }))
    }

    async fn get(&self, what: String, request: Bytes) -> Result<Option<Message>, Error> {
        let subject = format!("{}.DIRECT.GET.{what}", self.store.api);
        let reply = self.store.request(subject, HeaderMap::new(), request).await?;
        let reply = reply.ok_or_else(no_stream)?;
        match reply.status {
            None => Ok(Some(reply)),
            Some(StatusCode::NOT_FOUND) => Ok(None),
            Some(status) => Err(Error::Unavailable(format!("a read was answered with {status}"))),
        }
    }
}
