//! `--publish-usage`. A record is kept until the server has surely had it, and is sent again if the
//! connection breaks before that. Its `Nats-Msg-Id` lets a stream drop the copy.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_nats::header::NATS_MESSAGE_ID;
use async_nats::{HeaderMap, Subject};
use bytes::Bytes;
use inferry_schemas::Tenant;
use serde::Serialize;
use tokio::time::Instant;

use crate::bus::{Bus, in_time};
use crate::lock;
use crate::reply::Link;

/// While there is no server. Then the oldest are lost.
const MAX_KEPT: usize = 100_000;
/// How long a server takes to store a record, and one that has just come back to open its streams.
const STORE_TIME: Duration = Duration::from_secs(1);
const RECOVERY_TIME: Duration = Duration::from_secs(2);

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
    bus: Arc<Bus>,
    link: Arc<Link>,
    model: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    count: u64,
    /// With when each was sent last.
    kept: VecDeque<(Instant, Encoded)>,
    lost: u64,
    /// The connection that they were sent on, by its number.
    connection: u64,
    resend_at: Option<Instant>,
}

#[derive(Clone)]
struct Encoded {
    subject: Subject,
    number: u64,
    body: Bytes,
}

impl Records {
    pub fn new(bus: Arc<Bus>, link: Arc<Link>, model: &str) -> Self {
        let state = State { connection: connection(&bus), ..State::default() };
        Self { bus, link, model: model.to_owned(), state: state.into() }
    }

    pub(super) fn publish(&self, record: Record) {
        let subject = self.bus.subjects.usage(&record.tenant, &self.model).into();
        let record =
            Record { model: self.model.clone(), worker: self.bus.worker.clone(), ..record };
        let body = serde_json::to_vec(&record).unwrap_or_default().into();
        let mut state = lock(&self.state);
        state.count += 1;
        let record = Encoded { subject, number: state.count, body };
        if state.kept.len() == MAX_KEPT {
            state.kept.pop_front();
            state.lost += u64::from(!self.bus.is_connected());
        }
        state.kept.push_back((Instant::now(), record.clone()));
        self.send(&mut state, vec![record]);
    }

    /// Sends again what may be lost: soon, or at once if the worker `is_leaving`.
    pub fn tick(&self, is_leaving: bool) {
        let (state, now) = (&mut *lock(&self.state), Instant::now());
        if std::mem::replace(&mut state.connection, connection(&self.bus)) != state.connection {
            state.resend_at = Some(now + RECOVERY_TIME);
        }
        if state.resend_at.take_if(|at| *at <= now || is_leaving).is_some() {
            state.kept.iter_mut().for_each(|(sent, _)| *sent = now);
            let kept = state.kept.iter().map(|(_, record)| record.clone()).collect();
            self.send(state, kept);
            if let lost @ 1.. = std::mem::take(&mut state.lost) {
                tracing::error!(lost, "usage records were lost while there was no NATS server");
            }
        } else if state.resend_at.is_none() {
            let is_stored = |(sent, _): &mut _| self.link.has_echoed_since(*sent + STORE_TIME);
            while state.kept.pop_front_if(is_stored).is_some() {}
        }
    }

    /// Says how many records a worker that leaves without a server takes with it.
    pub fn note_stranded(&self) {
        if let records @ 1.. = lock(&self.state).kept.len() {
            tracing::error!(records, "usage records may be lost, since no NATS server answers");
        }
    }

    fn send(&self, state: &mut State, records: Vec<Encoded>) {
        if !self.bus.is_connected() || self.bus.is_backed_up() {
            state.resend_at.get_or_insert(Instant::now() + RECOVERY_TIME);
            return;
        }
        let bus = Arc::clone(&self.bus);
        self.bus.in_background(async move {
            for Encoded { subject, number, body } in records {
                let mut headers = HeaderMap::new();
                headers.insert(NATS_MESSAGE_ID, format!("{}-{number}", bus.worker));
                in_time(bus.nats.publish_with_headers(subject, headers, body)).await?;
            }
            Ok(())
        });
    }
}

fn connection(bus: &Bus) -> u64 {
    bus.nats.statistics().connects.load(Relaxed)
}
