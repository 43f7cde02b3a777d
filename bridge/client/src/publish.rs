//! One message out, in parts if the server would refuse it whole.

use std::time::Duration;

use async_nats::{HeaderMap, Message, StatusCode, Subscriber};
use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use inferry_schemas::{Bundle, Event, Part, Tenant, max_part_bytes};
use tokio::time::timeout;

use crate::inbox::Inbox;
use crate::{Client, Error};

/// The server closes a connection that sends a line of over 4,096 bytes.
const MAX_SUBJECT_BYTES: usize = 3072;
/// For the connection to take a message, and for a worker to answer a part.
const SEND_TIMEOUT: Duration = Duration::from_secs(3);

impl Client {
    /// Publishes a body to a worker's subject, in [parts](Part) if it is too large for one message.
    /// This is the bare transport: nothing is sent again.
    ///
    /// # Errors
    /// If the connection does not take a message, or a part is refused or not answered.
    pub async fn publish(
        &self,
        subject: String,
        reply: String,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<(), Error> {
        self.publish_pieces(subject, reply, headers, body).await
    }

    /// Copies only a part that lies across two of the body's pieces.
    async fn publish_pieces(
        &self,
        mut subject: String,
        reply: String,
        mut headers: HeaderMap,
        mut body: impl Buf,
    ) -> Result<(), Error> {
        if subject.len() > MAX_SUBJECT_BYTES {
            return Err(Error::no_responders());
        }
        let (size, total, mut offset) = (self.part_size(), body.remaining(), 0);
        while total - offset > size {
            headers.insert(Part::HEADER, Part::new(offset, total).to_string());
            let (address, inbox) = self.inbox().await?;
            self.send(subject, address, headers.clone(), body.copy_to_bytes(size)).await?;
            subject = self.next_part_subject(inbox, offset == 0).await?;
            offset += size;
        }
        if offset > 0 {
            headers.insert(Part::HEADER, Part::new(offset, total).to_string());
        }
        self.send(subject, reply, headers, body.copy_to_bytes(total - offset)).await
    }

    /// Publishes a body, and returns the subscription that gets its answers.
    pub(crate) async fn request(
        &self,
        subject: String,
        body: impl Buf,
    ) -> Result<Subscriber, Error> {
        let (address, inbox) = self.inbox().await?;
        self.publish_pieces(subject, address, self.headers(), body).await?;
        Ok(inbox)
    }

    /// The same for a job or a `replay`, whose frames may come in bundles.
    pub(crate) async fn request_frames(
        &self,
        subject: String,
        body: impl Buf,
    ) -> Result<Inbox, Error> {
        let (inbox, mut headers) = (self.job_inbox().await?, self.headers());
        headers.insert(Bundle::HEADER, inbox.bundle().to_string());
        self.publish_pieces(subject, inbox.address(), headers, body).await?;
        Ok(inbox)
    }

    fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if self.encoding != Default::default() {
            headers.insert("Accept", self.encoding.media_type());
        }
        for (name, value) in self.trace.iter().flat_map(|trace| trace.headers()) {
            headers.insert(name, value);
        }
        if !self.tenant.is_default() {
            headers.insert(Tenant::HEADER, self.tenant.as_str());
        }
        headers
    }

    /// Publishes a small body that needs no answer.
    pub(crate) async fn send_control(&self, subject: String, body: Bytes) -> Result<(), Error> {
        in_time(self.nats.publish(subject, body)).await
    }

    pub(crate) fn part_size(&self) -> usize {
        max_part_bytes(self.nats.max_payload())
    }

    async fn inbox(&self) -> Result<(String, Subscriber), Error> {
        let address = self.nats.new_inbox();
        Ok((address.clone(), in_time(self.nats.subscribe(address)).await?))
    }

    async fn send(
        &self,
        subject: String,
        reply: String,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<(), Error> {
        in_time(self.nats.publish_with_reply_and_headers(subject, reply, headers, body)).await
    }

    async fn next_part_subject(
        &self,
        mut inbox: Subscriber,
        is_first: bool,
    ) -> Result<String, Error> {
        let answer = timeout(SEND_TIMEOUT, next_reply(&mut inbox))
            .await
            .map_err(|_| Error::Silent(SEND_TIMEOUT))?;
        let answer = answer.ok_or_else(Error::closed)?;
        match answer.headers.as_ref().and_then(|headers| headers.get(Part::NEXT_HEADER)) {
            Some(subject) => Ok(subject.to_string()),
            None if answer.status == Some(StatusCode::NO_RESPONDERS) => Err(match is_first {
                true => Error::no_responders(),
                false => Error::Silent(Duration::ZERO),
            }),
            None => match self.encoding.decode(&answer.payload).map_err(Error::protocol)?.event {
                Event::Error(error) => Err(error.into()),
                _ => Err(Error::protocol("the answer to a part names no subject for the next")),
            },
        }
    }
}

/// A JetStream stream that listens on the same subject answers too, with an acknowledgement.
pub(crate) fn is_receipt(body: &[u8]) -> bool {
    #[derive(serde::Deserialize)]
    struct Receipt {
        #[serde(rename = "stream")]
        _stream: String,
    }
    let starts = [&br#"{"stream""#[..], br#"{"error""#];
    starts.iter().any(|start| body.starts_with(start))
        && serde_json::from_slice::<Receipt>(body).is_ok()
}

pub(crate) async fn next_reply(inbox: &mut Subscriber) -> Option<Message> {
    inbox.filter(|message| std::future::ready(!is_receipt(&message.payload))).next().await
}

/// A connection that has lost its server takes only so many commands.
pub(crate) async fn in_time<T, E: std::error::Error + Send + Sync + 'static>(
    command: impl Future<Output = Result<T, E>>,
) -> Result<T, Error> {
    timeout(SEND_TIMEOUT, command).await.map_err(|_| Error::away())?.map_err(Error::nats)
}
