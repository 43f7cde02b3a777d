//! Where a message's answer goes, and how one frame gets there.

use std::sync::Arc;

use async_nats::{HeaderMap, Message, Subject};
use inferry_schemas::{Bundle, Encoding, ErrorKind, Event, Frame, JobError, Subjects, Tenant};
use sha2::{Digest, Sha256};

use super::outbox::{Envelope, Member, Outbox};
use crate::bus::{Bus, header};

/// The server closes a connection that sends a line of over 4,096 bytes.
const MAX_ADDRESS_BYTES: usize = 2048;
const MAX_HEADER_CHARS: usize = 200;
/// The start of the reply subjects that a server makes up for callers in other accounts.
pub(crate) const OTHER_ACCOUNT: &str = "_R_.";

/// The message's reply subject, unless it would make this worker publish where a caller may not.
fn address(message: &Message, subjects: &Subjects) -> Option<Subject> {
    message.reply.clone().filter(|subject| {
        let is_ours =
            subject.strip_prefix(subjects.prefix()).is_some_and(|rest| rest.starts_with('.'));
        let is_literal = subject.split('.').all(|token| !matches!(token, "" | "*" | ">"))
            && !subject.bytes().any(|byte| byte == b' ' || byte.is_ascii_control());
        is_literal && !is_ours && !subject.starts_with('$') && subject.len() <= MAX_ADDRESS_BYTES
    })
}

#[derive(Clone)]
pub(crate) struct Caller {
    pub outbox: Arc<Outbox>,
    pub address: Subject,
    pub encoding: Encoding,
    /// If it takes bundles.
    pub member: Option<Member>,
}

impl Caller {
    /// `None` if there is nowhere to answer.
    pub fn of(message: &Message, bus: &Bus) -> Option<Self> {
        let address = address(message, &bus.subjects)?;
        let encoding = header(message, "Accept").map(Encoding::from_accept).unwrap_or_default();
        let member = header(message, Bundle::HEADER).and_then(Bundle::from_header).map(|it| {
            // A key alone must not bring anyone the frames of another's inboxes.
            let parent = address.rsplit_once('.').map_or(&*address, |(parent, _)| parent);
            Member { group: hash(&[parent.as_bytes(), b" ", it.key.as_bytes()]), number: it.number }
        });
        Some(Self { outbox: Arc::clone(&bus.outbox), address, encoding, member })
    }

    /// The addresses of all other accounts may look alike, so each of those has bundles of its own.
    pub fn of_tenant(mut self, tenant: &Tenant) -> Self {
        if let Some(member) =
            self.member.as_mut().filter(|_| self.address.starts_with(OTHER_ACCOUNT))
        {
            member.group = hash(&[&member.group.to_le_bytes(), tenant.as_str().as_bytes()]);
        }
        self
    }

    pub fn nats(&self) -> &async_nats::Client {
        &self.outbox.nats
    }

    pub fn encode(&self, seq: u64, event: Event) -> Result<Vec<u8>, JobError> {
        self.encoding.encode(&Frame::new(seq, event)).map_err(internal)
    }

    /// Adds a message to the outbox, which must have room. If nobody listens, the server tells `probe`.
    pub fn push(&self, body: &[u8], headers: Option<HeaderMap>, probe: Option<&Subject>) {
        // Across accounts it never does, yet it keeps a route back for each probe.
        let reply = probe.filter(|_| !self.address.starts_with(OTHER_ACCOUNT)).cloned();
        let envelope =
            Envelope { address: self.address.clone(), reply, headers: headers.map(Box::new) };
        self.outbox.push(envelope, self.member, body);
    }

    /// The same, for a frame that may share its message.
    pub fn push_frame(&self, frame: &[u8]) {
        match self.member {
            Some(member) => self.outbox.bundle(&self.address, member, frame),
            None => self.push(frame, None, None),
        }
    }

    pub async fn publish(&self, body: &[u8], headers: Option<HeaderMap>) -> Result<(), JobError> {
        self.outbox.room().await.map(|()| self.push(body, headers, None))
    }

    pub async fn publish_error(&self, seq: u64, error: &JobError) -> Result<(), JobError> {
        let body = self.encode(seq, Event::Error(error.clone()))?;
        self.publish(&body, Some(headers(error))).await
    }

    /// The empty message that follows a stream's last frame.
    pub async fn end_stream(&self) -> Result<(), JobError> {
        self.publish(&[], None).await
    }

    /// A stream of one `error`.
    pub async fn refuse(&self, seq: u64, error: &JobError) -> Result<(), JobError> {
        self.publish_error(seq, error).await?;
        self.end_stream().await
    }
}

pub(crate) fn internal(error: impl ToString) -> JobError {
    JobError::new(ErrorKind::Internal, error.to_string())
}

fn hash(parts: &[&[u8]]) -> u128 {
    let hash = Sha256::digest(parts.concat());
    hash.iter().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

fn headers(error: &JobError) -> HeaderMap {
    // The message quotes callers and engines, and a line break would end the header.
    let plain = |c: char| if c.is_ascii_graphic() { c } else { ' ' };
    let message: String = error.message.chars().take(MAX_HEADER_CHARS).map(plain).collect();
    let mut headers = HeaderMap::new();
    headers.insert("Nats-Service-Error", message.trim());
    headers.insert("Nats-Service-Error-Code", error.code.to_string());
    headers
}
