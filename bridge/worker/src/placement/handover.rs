//! A job on the wire from worker to worker, and the control messages that follow it there.
//!
//! The caller's address travels in a header, since a server refuses a reply subject that belongs to
//! another account. That header counts only on a peer subject.

use async_nats::{HeaderMap, Message, Subject};
use bytes::Bytes;
use inferry_client::Client;
use inferry_scheduler::message::{Message as PeerMessage, PeerId};
use inferry_schemas::{Bundle, Control, JobKind, Tenant, TraceContext};

use crate::bus::{Bus, header, in_time, new_secret, trace_context};
use crate::reply::Caller;

/// A kind of job, or `control`.
const KIND: &str = "Inferry-Kind";
const REPLY_TO: &str = "Inferry-Reply-To";
/// The scheduler's message.
const OFFER: &str = "Inferry-Offer";
const MAX_HEADER_BYTES: usize = 512;

pub(crate) enum FromPeer {
    Job(JobKind, Box<PeerMessage>),
    Control,
}

pub(super) fn own_id(bus: &Bus) -> PeerId {
    PeerId::parse(&bus.worker).unwrap_or(PeerId(0))
}

pub(crate) fn own_subject(bus: &Bus) -> String {
    format!("{}.*", bus.subjects.peer("job", &own_id(bus).to_string()))
}

/// Where one job goes. Its last token is the secret of the job's control subject there.
pub(crate) fn new_subject(bus: &Bus, peer: PeerId) -> Subject {
    format!("{}.{}", bus.subjects.peer("job", &peer.to_string()), new_secret()).into()
}

/// Only the peer's answer tells whether this has worked.
pub(crate) async fn send(
    bus: &Bus,
    subject: &Subject,
    offer: &PeerMessage,
    (kind, tenant, job): (JobKind, &Tenant, &Message),
    caller: &Subject,
) {
    let mut headers = headers(kind.as_str(), job, Some(caller));
    headers.insert(OFFER, offer.encode());
    headers.insert(Tenant::HEADER, tenant.as_str());
    let (client, unused_reply) = (Client::new(bus.nats.clone()), bus.nats.new_inbox());
    let _ = client.publish(subject.to_string(), unused_reply, headers, job.payload.clone()).await;
}

/// Passes on a control message for a job that has moved.
pub(crate) fn forward(bus: &Bus, subject: Subject, control: &Message, asker: Option<&Caller>) {
    let headers = headers("control", control, asker.map(|asker| &asker.address));
    send_control(bus, subject, headers, control.payload.clone());
}

pub(crate) fn cancel(bus: &Bus, subject: Subject) {
    let mut headers = HeaderMap::new();
    headers.insert(KIND, "control");
    let body = serde_json::to_vec(&Control::Cancel).unwrap_or_default();
    send_control(bus, subject, headers, body.into());
}

fn send_control(bus: &Bus, subject: Subject, headers: HeaderMap, body: Bytes) {
    let nats = bus.nats.clone();
    bus.in_background(
        async move { in_time(nats.publish_with_headers(subject, headers, body)).await },
    );
}

/// Makes a peer's message look as it did when its caller sent it. `None` for any other message.
pub(crate) fn read(bus: &Bus, message: &mut Message) -> Option<FromPeer> {
    message.subject.strip_prefix(own_subject(bus).trim_end_matches('*'))?;
    message.reply = header(message, REPLY_TO).map(Subject::from);
    let kind = match header(message, KIND)? {
        "control" => return Some(FromPeer::Control),
        kind => *JobKind::ALL.iter().find(|it| it.as_str() == kind)?,
    };
    Some(FromPeer::Job(kind, Box::new(PeerMessage::decode(header(message, OFFER)?.as_bytes())?)))
}

fn headers(kind: &str, original: &Message, address: Option<&Subject>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(KIND, kind);
    if let Some(address) = address {
        headers.insert(REPLY_TO, address.as_str());
    }
    let is_plain = |it: &&str| it.len() <= MAX_HEADER_BYTES && !it.contains(char::is_control);
    // A job's number in bundles does not follow a replay to another address.
    let bundle = (address == original.reply.as_ref()).then_some(Bundle::HEADER);
    for name in ["Accept"].into_iter().chain(bundle) {
        if let Some(value) = header(original, name).filter(is_plain) {
            headers.insert(name, value);
        }
    }
    for (name, value) in trace_context(original).iter().flat_map(TraceContext::headers) {
        headers.insert(name, value);
    }
    headers
}
