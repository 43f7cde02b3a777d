//! Submit jobs to a fleet of inferry workers, and read their answers.
//!
//! An answer outlives its worker, its engine and a NATS server: the client asks for lost frames
//! again, or has another worker go on from the last token. The reader sees only a pause.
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

mod attempt;
mod body;
mod connect;
mod error;
mod fleet;
mod frames;
mod inbox;
mod publish;
mod reconnects;
mod recovery;
mod retry;
mod seen;
mod tokenizer;

use std::sync::Arc;
use std::time::Duration;

use async_nats::ConnectOptions;
use async_nats::connection::State;
use inferry_schemas::{
    Answer, Encoding, EncodingFormat, Job, PromptItem, Subjects, Tenant, TraceContext,
};
use tokio_util::task::TaskTracker;

pub use async_nats;
pub use body::PreparedJob;
pub use error::Error;
use fleet::Fleet;
pub use frames::Frames;
use inbox::Inboxes;
pub use inferry_schemas as schemas;
use reconnects::Reconnects;
use recovery::Recovery;
pub use retry::RetryPolicy;

/// A handle on a fleet. Clones share one connection.
#[derive(Clone, Debug)]
pub struct Client {
    nats: async_nats::Client,
    subjects: Subjects,
    encoding: Encoding,
    retry: Arc<RetryPolicy>,
    reconnects: Arc<Reconnects>,
    fleet: Arc<Fleet>,
    /// Subscribed to with the first job.
    inboxes: Arc<tokio::sync::Mutex<Option<Arc<Inboxes>>>>,
    jobs: TaskTracker,
    trace: Option<Arc<TraceContext>>,
    tenant: Tenant,
}

impl Client {
    /// A client on a connection of your own, with whatever credentials and TLS it has.
    pub fn new(nats: async_nats::Client) -> Self {
        Self {
            reconnects: Arc::new(Reconnects::new(&nats)),
            nats,
            subjects: Subjects::default(),
            encoding: Encoding::default(),
            retry: Arc::default(),
            fleet: Arc::default(),
            inboxes: Arc::default(),
            jobs: TaskTracker::new(),
            trace: None,
            tenant: Tenant::default(),
        }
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
        let (nats, servers) = connect::connect(url, options).await?;
        let client = Self::new(nats.clone());
        tokio::spawn(connect::leave_lame_ducks(nats, servers, Arc::downgrade(&client.reconnects)));
        Ok(client)
    }

    /// The client's connection.
    pub fn nats(&self) -> &async_nats::Client {
        &self.nats
    }

    /// Waits until each job of this client and its clones has ended or, if it was dropped, has been
    /// cancelled. Call it before the program exits, or workers go on until the leases run out.
    pub async fn drain(&self) {
        self.jobs.close();
        self.jobs.wait().await;
        let _ = self.nats.flush().await;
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

    /// How long jobs are sent again.
    pub fn retry_policy(&self) -> RetryPolicy {
        *self.retry
    }

    /// Sets how long jobs are sent again.
    #[must_use]
    pub fn with_retry_policy(self, retry: RetryPolicy) -> Self {
        Self { retry: retry.into(), ..self }
    }

    /// How long an answer that has started may wait for a worker or a NATS server to go on with.
    /// The default is 30 s. The 3 s in which a lost worker is noticed count. Each token resets it,
    /// and so does a wait in a worker's queue.
    #[must_use]
    pub fn with_patience(self, patience: Duration) -> Self {
        let retry = RetryPolicy { continuation: patience, ..*self.retry };
        self.with_retry_policy(retry)
    }

    /// The same, before `start`: how long to retry a full fleet, a silent worker or a NATS outage.
    /// The default is 30 s. A model that nobody has served lately fails at once.
    #[must_use]
    pub fn with_admission_patience(self, admission_patience: Duration) -> Self {
        let [refusals, silence, outage] = [admission_patience; 3];
        let retry = RetryPolicy { refusals, silence, outage, ..*self.retry };
        self.with_retry_policy(retry)
    }

    /// Makes this client's jobs part of a trace, through every continuation. A clone is cheap, so
    /// make one for each request:
    ///
    /// ```
    /// # use inferry_client::{Client, schemas::TraceContext};
    /// # fn handle(shared: &Client, traceparent: &str, tracestate: Option<&str>) {
    /// let client = shared.clone().with_trace(TraceContext::new(traceparent, tracestate));
    /// # }
    /// ```
    #[must_use]
    pub fn with_trace(self, trace: Option<TraceContext>) -> Self {
        Self { trace: trace.map(Arc::new), ..self }
    }

    /// Names the tenant of this client's jobs, for the fleet's shares, limits and usage records.
    /// It counts only in the fleet's own account: a caller in another is that account's tenant.
    ///
    /// ```
    /// # use inferry_client::{Client, schemas::InvalidTenant};
    /// # fn handle(shared: &Client) -> Result<(), InvalidTenant> {
    /// let client = shared.clone().with_tenant("search".parse()?);
    /// # Ok(())
    /// # }
    /// ```
    #[must_use]
    pub fn with_tenant(self, tenant: Tenant) -> Self {
        Self { tenant, ..self }
    }

    /// Submits a job and streams its frames, whatever its `stream` field says.
    ///
    /// # Errors
    /// If the job is over 32 MiB or can't be published. A refusal comes as the stream's first item.
    pub async fn stream(&self, model: &str, job: &Job) -> Result<Frames, Error> {
        self.stream_prepared(model, PreparedJob::new(job.clone())?).await
    }

    /// [`Self::stream`], for a job that is already written.
    ///
    /// # Errors
    /// If the job can't be published. A refusal comes as the stream's first item.
    pub async fn stream_prepared(&self, model: &str, job: PreparedJob) -> Result<Frames, Error> {
        let (reader, frames) = frames::channel();
        let mut recovery = Recovery::new(self, model, job, reader);
        let inbox = recovery.send_at_once().await?;
        self.jobs.spawn(recovery.run(inbox));
        Ok(frames)
    }

    /// Submits a job and folds its frames, so the answer may be larger than one NATS message.
    /// Dropping the future cancels the job.
    ///
    /// # Errors
    /// If the job is refused or does not finish.
    pub async fn answer(&self, model: &str, job: &Job) -> Result<Answer, Error> {
        self.stream(model, job).await?.answer().await
    }

    /// A vector for each input, in their order. For `dimensions` or the `usage`, give
    /// [`Self::answer`] a [`Job::embedding`].
    ///
    /// ```no_run
    /// # async fn embed(client: inferry_client::Client) -> Result<(), inferry_client::Error> {
    /// let model = "sentence-transformers/all-MiniLM-L6-v2";
    /// let vectors = client.embed(model, ["A ferry", "A boat"]).await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// If the job is refused or does not finish.
    pub async fn embed(
        &self,
        model: &str,
        inputs: impl IntoIterator<Item = impl Into<PromptItem>>,
    ) -> Result<Vec<Vec<f32>>, Error> {
        let mut job = Job::embedding(inputs);
        job.encoding_format = Some(EncodingFormat::Base64);
        let answer = self.stream_prepared(model, PreparedJob::new(job)?).await?.answer().await?;
        let vectors = answer.embeddings.into_iter().map(|it| it.embedding.into_floats());
        vectors.collect::<Option<_>>().ok_or_else(|| Error::protocol("a vector is not base64"))
    }

    fn is_connected(&self) -> bool {
        self.nats.connection_state() == State::Connected
    }

    /// Whether the connection is down or only just back. A worker that does not answer may then have
    /// lost the same server.
    pub fn is_unsettled(&self) -> bool {
        !self.is_connected() || self.reconnects.is_recent()
    }
}
