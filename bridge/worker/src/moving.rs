//! A waiting job's way to a slot that a peer has reserved.
//!
//! The caller's address travels in a header, since a server refuses a reply subject that belongs to
//! another account. That header counts only on a peer subject.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{HeaderMap, Message, Subject};
use inferry_client::Client;
use inferry_schemas::{ErrorKind, JobError, JobKind, TraceContext};
use tokio::time::Instant;

use crate::caller::{Caller, header, in_time, trace_context};
use crate::job::Arrival;
use crate::{Shared, control, job};

/// `chat`, `completion` or `control`.
const KIND: &str = "Inferry-Kind";
const REPLY_TO: &str = "Inferry-Reply-To";
const WAITED_MS: &str = "Inferry-Waited-Ms";
const MAX_ACCEPT_BYTES: usize = 512;

/// If this fails, the peer does not have the job.
pub(crate) async fn send(
    shared: &Shared,
    slot: &Subject,
    job: &Arrival,
    address: Subject,
) -> Result<(), JobError> {
    let mut headers = headers(job.kind.as_str(), &job.message, Some(&address));
    headers.insert(WAITED_MS, job.arrived.elapsed().as_millis().to_string());
    let (client, body) = (Client::new(shared.nats.clone()), job.message.payload.clone());
    // Whatever the last part's reply subject gets is of no use here.
    let sent = client.publish(slot.to_string(), shared.nats.new_inbox(), headers, body).await;
    sent.map_err(|error| JobError::new(ErrorKind::WorkerUnavailable, error.to_string()))
}

/// Passes on a control message for a job that has moved.
pub(crate) fn forward(shared: &Shared, slot: Subject, control: Message, asker: Option<Caller>) {
    let headers = headers("control", &control, asker.as_ref().map(|asker| &asker.address));
    let nats = shared.nats.clone();
    shared.errand(async move {
        in_time(nats.publish_with_headers(slot, headers, control.payload)).await
    });
}

/// Takes a message to one of this worker's slots. One with no kind just frees the slot.
pub(crate) fn receive(shared: &Arc<Shared>, mut message: Message) {
    message.reply = header(&message, REPLY_TO).map(Subject::from);
    let kind = header(&message, KIND);
    if kind == Some("control") {
        return control::deliver(shared, message);
    }
    let secret = crate::secret(&message).to_owned();
    let slot = shared.peers.take_reserved(&secret);
    if let Some(kind) =
        [JobKind::Chat, JobKind::Completion].into_iter().find(|it| Some(it.as_str()) == kind)
    {
        let waited = header(&message, WAITED_MS).and_then(|ms| ms.parse().ok()).unwrap_or(0);
        let now = Instant::now();
        let arrived = now.checked_sub(Duration::from_millis(waited)).unwrap_or(now);
        job::accept(shared, Arrival { kind, message, secret, arrived }, slot);
    }
}

fn headers(kind: &str, original: &Message, address: Option<&Subject>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(KIND, kind);
    if let Some(address) = address {
        headers.insert(REPLY_TO, address.as_str());
    }
    let is_plain = |it: &&str| it.len() <= MAX_ACCEPT_BYTES && !it.contains(char::is_control);
    if let Some(accept) = header(original, "Accept").filter(is_plain) {
        headers.insert("Accept", accept);
    }
    for (name, value) in trace_context(original).iter().flat_map(TraceContext::headers) {
        headers.insert(name, value);
    }
    headers
}
