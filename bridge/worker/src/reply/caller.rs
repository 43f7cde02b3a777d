//! Where a message's answer goes, and how one frame gets there.

use async_nats::{HeaderMap, Message, Subject};
use bytes::Bytes;
use inferry_schemas::{Encoding, ErrorKind, Event, Frame, JobError, Subjects};

use crate::bus::{Bus, header, in_time};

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
    pub nats: async_nats::Client,
    pub address: Subject,
    pub encoding: Encoding,
}

impl Caller {
    /// `None` if there is nowhere to answer.
    pub fn of(message: &Message, bus: &Bus) -> Option<Self> {
        let address = address(message, &bus.subjects)?;
        let encoding = header(message, "Accept").map(Encoding::from_accept).unwrap_or_default();
        Some(Self { nats: bus.nats.clone(), address, encoding })
    }

    pub fn encode(&self, seq: u64, event: Event) -> Result<Bytes, JobError> {
        match self.encoding.encode(&Frame::new(seq, event)) {
            Ok(body) => Ok(body.into()),
            Err(error) => Err(JobError::new(ErrorKind::Internal, error.to_string())),
        }
    }

    /// If nobody listens, the server tells `probe`.
    pub async fn publish(&self, body: Bytes, probe: Option<&Subject>) -> Result<(), JobError> {
        let (nats, address) = (&self.nats, self.address.clone());
        // Across accounts it never does, yet it keeps a route back for each probe.
        match probe.filter(|_| !address.starts_with(OTHER_ACCOUNT)) {
            Some(probe) => in_time(nats.publish_with_reply(address, probe.clone(), body)).await,
            None => in_time(nats.publish(address, body)).await,
        }
    }

    /// The same, with the secret of the worker's own subject.
    pub async fn publish_start(
        &self,
        direct: &str,
        body: Bytes,
        probe: Option<&Subject>,
    ) -> Result<(), JobError> {
        let (address, mut headers) = (self.address.clone(), HeaderMap::new());
        headers.insert(Subjects::DIRECT_HEADER, direct);
        match probe.filter(|_| !address.starts_with(OTHER_ACCOUNT)) {
            Some(probe) => {
                in_time(self.nats.publish_with_reply_and_headers(
                    address,
                    probe.clone(),
                    headers,
                    body,
                ))
                .await
            }
            None => self.publish_with(headers, body).await,
        }
    }

    pub async fn publish_with(&self, headers: HeaderMap, body: Bytes) -> Result<(), JobError> {
        in_time(self.nats.publish_with_headers(self.address.clone(), headers, body)).await
    }

    pub async fn publish_error(&self, seq: u64, error: &JobError) -> Result<(), JobError> {
        self.publish_with(headers(error), self.encode(seq, Event::Error(error.clone()))?).await
    }

    /// The empty message that follows a stream's last frame.
    pub async fn end_stream(&self) -> Result<(), JobError> {
        self.publish(Bytes::new(), None).await
    }

    /// A stream of one `error`.
    pub async fn refuse(&self, seq: u64, error: &JobError) -> Result<(), JobError> {
        self.publish_error(seq, error).await?;
        self.end_stream().await
    }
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
