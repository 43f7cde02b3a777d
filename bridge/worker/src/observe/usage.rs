//! `--publish-usage`. If a stream keeps the records, each is sent until that has acknowledged it.
//! Its `Nats-Msg-Id` lets the stream drop a copy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::header::NATS_MESSAGE_ID;
use async_nats::{HeaderMap, Request, RequestErrorKind, Subject, SubscribeError, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use inferry_schemas::Tenant;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, interval, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::bus::{Bus, in_time, last_token};

/// While there is no server, or no answer from the stream. Then the oldest are lost.
const MAX_KEPT: usize = 100_000;
const RESEND_AFTER: Duration = Duration::from_secs(2);
/// With no stream, a record is kept only in case that the connection turns out to be broken.
const KEPT_WITHOUT_STREAM: Duration = Duration::from_secs(10);
const CHECK_EVERY: Duration = Duration::from_millis(250);
const MAX_STREAM_QUERIES: usize = 30;

#[derive(Default, Serialize)]
pub(super) struct Record {
    pub job_id: String,
    pub tenant: Tenant,
    pub model: String,
    pub worker: String,
    pub outcome: String,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub resumed_tokens: u64,
    pub completion_tokens: u64,
    pub queue_ms: u128,
    pub first_token_ms: Option<u128>,
    pub total_ms: u128,
}

pub(crate) struct Records {
    outbox: Arc<Outbox>,
    _keeping: AbortOnDropHandle<()>,
}

struct Outbox {
    bus: Arc<Bus>,
    model: String,
    inbox: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    count: u64,
    /// By number, with when each was sent last.
    kept: BTreeMap<u64, (Instant, Subject, Bytes)>,
    lost: u64,
    has_stream: bool,
    last_ack: Option<Instant>,
}

impl Records {
    pub async fn start(bus: Arc<Bus>, model: &str) -> Result<Self, SubscribeError> {
        let (inbox, model) = (bus.nats.new_inbox(), model.to_owned());
        let acks = bus.nats.subscribe(format!("{inbox}.*")).await?;
        let outbox = Arc::new(Outbox { bus, model, inbox, state: Mutex::default() });
        let own = Arc::clone(&outbox);
        let keeping = tokio::spawn(async move {
            tokio::join!(own.find_stream(), own.read_acks(acks), own.keep_sending());
        });
        Ok(Self { outbox, _keeping: AbortOnDropHandle::new(keeping) })
    }

    pub(super) fn publish(&self, record: Record) {
        let Outbox { bus, model, state, .. } = &*self.outbox;
        let subject = bus.subjects.usage(&record.tenant, model).into();
        let record = Record { model: model.clone(), worker: bus.worker.clone(), ..record };
        let (body, state) = (serde_json::to_vec(&record).unwrap_or_default(), &mut *state.lock());
        if state.kept.len() == MAX_KEPT {
            state.kept.pop_first();
            state.lost += u64::from(state.has_stream || !bus.is_connected());
        }
        state.count += 1;
        state.kept.insert(state.count, (Instant::now(), subject, body.into()));
        self.outbox.send(state, vec![state.count]);
    }

    /// How many would be lost if the worker left now.
    pub fn unstored(&self) -> usize {
        let state = self.outbox.state.lock();
        if state.has_stream || !self.outbox.bus.is_connected() { state.kept.len() } else { 0 }
    }

    pub async fn until_stored(&self) {
        while self.unstored() > 0 {
            sleep(CHECK_EVERY / 10).await;
        }
    }
}

impl Outbox {
    /// An acknowledgement shows it too, but none comes while the stream has no leader.
    async fn find_stream(&self) {
        let subject = self.bus.subjects.usage(&Tenant::default(), &self.model);
        for _ in 0..MAX_STREAM_QUERIES {
            let query = Request::new().payload(json!({"subject": subject}).to_string().into());
            let query = query.timeout(Some(RESEND_AFTER));
            match self
                .bus
                .nats
                .send_request(format!("{}.STREAM.NAMES", self.bus.jetstream), query)
                .await
            {
                Ok(reply) if let Some(total) = fields(&reply.payload)["total"].as_u64() => {
                    return self.state.lock().has_stream |= total > 0;
                }
                Err(error) if error.kind() == RequestErrorKind::NoResponders => return,
                _ => sleep(CHECK_EVERY).await,
            }
        }
    }

    async fn read_acks(&self, mut acks: Subscriber) {
        while let Some(ack) = acks.next().await {
            if let Ok(number) = last_token(&ack).parse()
                && fields(&ack.payload)["stream"].is_string()
            {
                let state = &mut *self.state.lock();
                state.kept.remove(&number);
                (state.has_stream, state.last_ack) = (true, Some(Instant::now()));
            }
        }
    }

    async fn keep_sending(&self) {
        let connects = || self.bus.nats.statistics().connects.load(Relaxed);
        let (mut ticks, mut connection) = (interval(CHECK_EVERY), connects());
        loop {
            ticks.tick().await;
            if self.bus.is_connected() {
                self.resend(std::mem::replace(&mut connection, connects()) != connection);
            }
        }
    }

    fn resend(&self, has_reconnected: bool) {
        let state = &mut *self.state.lock();
        if let lost @ 1.. = std::mem::take(&mut state.lost) {
            tracing::error!(lost, "usage records were lost, since they could not be stored");
        }
        let kept = state.kept.iter().map(|(number, (sent, ..))| (*number, *sent));
        let due: Vec<_> = if has_reconnected {
            kept.map(|(number, _)| number).collect()
        } else if state.has_stream {
            // While the stream is silent, the oldest alone asks whether it is back.
            let is_worth = |(at, (_, sent)): &(usize, (u64, Instant))| {
                sent.elapsed() > RESEND_AFTER && (*at == 0 || state.last_ack > Some(*sent))
            };
            kept.enumerate().filter(is_worth).map(|(_, (number, _))| number).collect()
        } else {
            return state.kept.retain(|_, (sent, ..)| sent.elapsed() < KEPT_WITHOUT_STREAM);
        };
        self.send(state, due);
    }

    fn send(&self, state: &mut State, numbers: Vec<u64>) {
        if numbers.is_empty() || !self.bus.is_connected() {
            return;
        }
        let records = Vec::from_iter(numbers.into_iter().filter_map(|number| {
            let (sent, subject, body) = state.kept.get_mut(&number)?;
            *sent = Instant::now();
            Some((number, subject.clone(), body.clone()))
        }));
        let (bus, inbox) = (Arc::clone(&self.bus), self.inbox.clone());
        self.bus.in_background(async move {
            for (number, subject, body) in records {
                let (reply, mut headers) = (format!("{inbox}.{number}"), HeaderMap::new());
                headers.insert(NATS_MESSAGE_ID, format!("{}-{number}", bus.worker));
                in_time(bus.nats.publish_with_reply_and_headers(subject, reply, headers, body))
                    .await?;
            }
            Ok(())
        });
    }
}

/// Null unless it is JetStream's word of a success.
fn fields(reply: &[u8]) -> Value {
    serde_json::from_slice(reply)
        .ok()
        .filter(|it: &Value| it["error"].is_null())
        .unwrap_or_default()
}
