//! Questions to a model's tokenizer. They change nothing, so any failure is met by asking again.

use std::time::Duration;

use async_nats::StatusCode;
use bytes::Bytes;
use inferry_schemas::{
    Detokenize, Detokenized, Event, Job, Part, Tokenize, TokenizerInfo, TokenizerQuery, Tokens,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use crate::publish::next_reply;
use crate::retry::Retries;
use crate::{Client, Error};

/// No pings come meanwhile, so a worker gets this long, and more for a large body.
const LEAST_WAIT: Duration = Duration::from_secs(3);
const BYTES_PER_SECOND: usize = 128 << 10;

impl Client {
    /// The ids of a text, or of a chat as the model's template renders it.
    ///
    /// # Errors
    /// If the request is refused, or no worker answers within the [`RetryPolicy`](crate::RetryPolicy).
    pub async fn tokenize(&self, model: &str, request: &Tokenize) -> Result<Tokens, Error> {
        self.query(TokenizerQuery::Tokenize, model, request).await
    }

    /// The text of some ids.
    ///
    /// # Errors
    /// As for [`Self::tokenize`].
    pub async fn detokenize(
        &self,
        model: &str,
        request: &Detokenize,
    ) -> Result<Detokenized, Error> {
        self.query(TokenizerQuery::Detokenize, model, request).await
    }

    /// The model's special tokens and chat template.
    ///
    /// # Errors
    /// As for [`Self::tokenize`].
    pub async fn tokenizer_info(&self, model: &str) -> Result<TokenizerInfo, Error> {
        self.query(TokenizerQuery::Info, model, &()).await
    }

    async fn query<T: DeserializeOwned>(
        &self,
        query: TokenizerQuery,
        model: &str,
        request: &impl Serialize,
    ) -> Result<T, Error> {
        let body = serde_json::to_vec(request).map_err(Error::protocol)?;
        let reply = self.query_json(query, model, body.into()).await?;
        serde_json::from_slice(&reply).map_err(Error::protocol)
    }

    /// Any of the above, from JSON to JSON, for a proxy that need not read either.
    ///
    /// # Errors
    /// As for [`Self::tokenize`].
    pub async fn query_json(
        &self,
        query: TokenizerQuery,
        model: &str,
        body: Bytes,
    ) -> Result<Vec<u8>, Error> {
        if body.len() > Job::MAX_BYTES {
            return Err(Error::TooLarge { size: body.len(), limit: Job::MAX_BYTES });
        }
        let (mut retries, mut is_fresh) =
            (Retries::before_start(&self.retry, Instant::now()), true);
        loop {
            let error =
                match self.query_once(self.subjects.tokenizer(query, model), body.clone()).await {
                    Ok(reply) => return Ok(reply),
                    Err(error) => error.about(model),
                };
            self.check_served(model, &error, false, &mut is_fresh).await?;
            sleep(
                retries
                    .pause_after(&error, self.is_unsettled() || self.has_served(model))
                    .ok_or(error)?,
            )
            .await;
        }
    }

    /// The reply's JSON, joined if it came in parts.
    async fn query_once(&self, subject: String, body: Bytes) -> Result<Vec<u8>, Error> {
        if !self.is_connected() {
            return Err(Error::away());
        }
        let wait = LEAST_WAIT + Duration::from_secs((body.len() / BYTES_PER_SECOND) as u64);
        let mut inbox = self.request(subject, body).await?;
        let mut reply = Vec::new();
        loop {
            let message =
                timeout(wait, next_reply(&mut inbox)).await.map_err(|_| Error::Silent(wait))?;
            let message = message.ok_or_else(Error::closed)?;
            if message.status == Some(StatusCode::NO_RESPONDERS) {
                return Err(Error::no_responders());
            }
            let header = |name| Some(message.headers.as_ref()?.get(name)?.as_str());
            if header("Nats-Service-Error-Code").is_some() {
                return match self.encoding.decode(&message.payload).map_err(Error::protocol)?.event
                {
                    Event::Error(error) => Err(error.into()),
                    _ => Err(Error::protocol("a refusal holds no `error`")),
                };
            }
            let part = header(Part::HEADER).and_then(Part::from_header);
            let part = part.unwrap_or(Part::new(0, message.payload.len()));
            if part.offset != reply.len() {
                return Err(Error::Gap { seq: 0 });
            }
            reply.reserve(part.total.min(Job::MAX_BYTES).saturating_sub(reply.len()));
            reply.extend_from_slice(&message.payload);
            if reply.len() >= part.total {
                return Ok(reply);
            }
        }
    }
}
