//! Submit jobs to a fleet of inferry workers, and read their answers.
//!
//! ```no_run
//! use futures_util::TryStreamExt;
//! use inferry_client::Client;
//! use inferry_client::schemas::{Event, Job, Message};
//!
//! # async fn ask() -> Result<(), inferry_client::Error> {
//! let client = Client::connect("nats://127.0.0.1:4222").await?;
//! let model = "HuggingFaceTB/SmolLM2-135M-Instruct";
//! let job = Job::chat([Message::user("What is the capital of France?")]);
//!
//! let mut frames = client.stream(model, &job).await?;
//! while let Some(frame) = frames.try_next().await? {
//!     if let Event::Delta(delta) = frame.event {
//!         print!("{}", delta.text);
//!     }
//! }
//!
//! let answer = client.answer(model, &job).await?;
//! println!("{}", answer.choices[0].text);
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod connect;
mod error;
mod frames;
mod reader;

use std::time::Duration;

use async_nats::client::PublishErrorKind;
use async_nats::{ConnectOptions, HeaderMap, StatusCode};
use futures_util::StreamExt;
use inferry_schemas::{Answer, Encoding, ErrorKind, Job, JobError, ServedModel, Subjects};
use tokio::time::{Instant, timeout_at};

pub use async_nats;
pub use error::Error;
pub use frames::Frames;
pub use inferry_schemas as schemas;

/// How long [`Client::models`] waits for the first worker, and then for each further one.
const FIRST_MODEL_WAIT: Duration = Duration::from_secs(2);
const NEXT_MODEL_WAIT: Duration = Duration::from_millis(200);

/// A handle on a fleet. Clones share one connection.
#[derive(Clone, Debug)]
pub struct Client {
    nats: async_nats::Client,
    subjects: Subjects,
    encoding: Encoding,
}

impl Client {
    /// A client on a connection of your own, with whatever credentials and TLS it has.
    pub fn new(nats: async_nats::Client) -> Self {
        Self { nats, subjects: Subjects::default(), encoding: Encoding::default() }
    }

    /// A client on a new connection, with [`Self::connect_options`]. `url` is one server or
    /// several, joined by commas, and may hold `user:password@` or `token@`.
    ///
    /// # Errors
    /// If the server can't be reached.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::connect_with(url, Self::connect_options()).await
    }

    /// [`Self::connect`], with options of your own.
    ///
    /// # Errors
    /// If the server can't be reached.
    pub async fn connect_with(url: &str, options: ConnectOptions) -> Result<Self, Error> {
        Ok(Self::new(connect::connect(url, options).await?))
    }

    /// The client's connection.
    pub fn nats(&self) -> &async_nats::Client {
        &self.nats
    }

    /// For a fleet whose subjects have another prefix than `llm`.
    #[must_use]
    pub fn with_subjects(self, subjects: Subjects) -> Self {
        Self { subjects, ..self }
    }

    /// Asks for frames in this encoding. The answers are the same in each.
    #[must_use]
    pub fn with_encoding(self, encoding: Encoding) -> Self {
        Self { encoding, ..self }
    }

    /// Submits a job and streams its frames, whatever its `stream` field says.
    ///
    /// # Errors
    /// If the job can't be published. A refusal comes as the stream's first item.
    pub async fn stream(&self, model: &str, job: &Job) -> Result<Frames, Error> {
        let body = streaming_body(job)?;
        let mut headers = HeaderMap::new();
        if self.encoding != Encoding::default() {
            headers.insert("Accept", self.encoding.media_type());
        }
        let inbox = self.request(self.subjects.job(job.kind(), model), headers, body).await?;
        Ok(reader::spawn(self, inbox, model))
    }

    /// Submits a job and folds its frames, so the answer may be larger than one NATS message.
    /// Dropping the future cancels the job.
    ///
    /// # Errors
    /// If the job is refused or does not finish.
    pub async fn answer(&self, model: &str, job: &Job) -> Result<Answer, Error> {
        self.stream(model, job).await?.answer().await
    }

    /// What the fleet serves: one entry for each worker, sorted by model.
    ///
    /// # Errors
    /// If the question can't be published.
    pub async fn models(&self) -> Result<Vec<ServedModel>, Error> {
        let mut inbox = self.request(self.subjects.models(), HeaderMap::new(), Vec::new()).await?;
        let mut served: Vec<ServedModel> = Vec::new();
        let last_call = Instant::now() + FIRST_MODEL_WAIT;
        let mut deadline = last_call;
        while let Ok(Some(message)) = timeout_at(deadline, inbox.next()).await
            && message.status != Some(StatusCode::NO_RESPONDERS)
        {
            served.extend(serde_json::from_slice(&message.payload).ok());
            deadline = last_call.min(Instant::now() + NEXT_MODEL_WAIT);
        }
        served.sort_by(|a, b| a.model.cmp(&b.model));
        Ok(served)
    }

    async fn request(
        &self,
        subject: String,
        headers: HeaderMap,
        body: Vec<u8>,
    ) -> Result<async_nats::Subscriber, Error> {
        let address = self.nats.new_inbox();
        let inbox = self.nats.subscribe(address.clone()).await.map_err(Error::nats)?;
        let (size, limit) = (body.len(), self.nats.max_payload());
        match self.nats.publish_with_reply_and_headers(subject, address, headers, body.into()).await
        {
            Ok(()) => Ok(inbox),
            Err(error) if error.kind() == PublishErrorKind::MaxPayloadExceeded => {
                Err(Error::TooLarge { size, limit })
            }
            Err(error) => Err(Error::nats(error)),
        }
    }
}

fn streaming_body(job: &Job) -> Result<Vec<u8>, Error> {
    let mut body = serde_json::to_value(job).map_err(Error::protocol)?;
    // JSON has no NaN. It is written as null, which a worker would read as unset.
    let mut fields = body.as_object().into_iter().flatten();
    if let Some((name, _)) =
        fields.find(|(name, value)| value.is_null() && !job.other.contains_key(*name))
    {
        let error =
            JobError::new(ErrorKind::InvalidJob, format!("{name}: must be a finite number"));
        return Err(error.with_param(name).into());
    }
    body["stream"] = true.into();
    serde_json::to_vec(&body).map_err(Error::protocol)
}
