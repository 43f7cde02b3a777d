//! The NATS service: a task for each job, from its bytes to its last frame.

mod admission;
mod call;
mod choices;
mod control;
mod discovery;
mod job;
mod reply;
mod watch;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_nats::{Message, SubscribeError, Subscriber};
use futures_util::StreamExt;
use futures_util::stream::SelectAll;
use inferry_engine::Engine;
use inferry_schemas::{JobKind, Subjects};
use inferry_text::Model;
use tokio_util::task::TaskTracker;

use admission::Admission;
use control::Controls;
use discovery::Discovery;

const QUEUE_GROUP: &str = "inferry";
/// How long a stopping worker tries to get its last frames out.
const FAREWELL: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Config {
    pub subjects: Subjects,
    /// Engine calls at once.
    pub max_concurrency: u32,
    /// Jobs beyond those that can run. More get a 429.
    pub max_queue: u32,
    /// How long a running job may go without a token.
    pub engine_timeout: Duration,
}

/// What every job of a worker uses.
struct Shared {
    id: String,
    nats: async_nats::Client,
    engine: Arc<dyn Engine>,
    model: Arc<Model>,
    config: Config,
    admission: Admission,
    controls: Arc<Controls>,
    discovery: Discovery,
}

pub struct Worker {
    shared: Arc<Shared>,
    chats: Subscriber,
    completions: Subscriber,
    control: Subscriber,
    inquiries: SelectAll<Subscriber>,
}

impl Worker {
    pub async fn subscribe(
        nats: async_nats::Client,
        engine: Arc<dyn Engine>,
        model: Model,
        config: Config,
    ) -> Result<Self, SubscribeError> {
        let id = uuid::Uuid::new_v4().simple().to_string();
        let subjects = &config.subjects;
        let jobs =
            |kind| nats.queue_subscribe(subjects.job(kind, model.name()), QUEUE_GROUP.into());
        let control = nats.subscribe(subjects.control(&id, "*")).await?;
        let (chats, completions) = (jobs(JobKind::Chat).await?, jobs(JobKind::Completion).await?);
        // Last, so that a worker that can be found can also be reached.
        let discovery = Discovery::new(&id, &model, subjects);
        let mut inquiries = SelectAll::new();
        for subject in discovery.subjects() {
            inquiries.push(nats.subscribe(subject).await?);
        }
        let shared = Shared {
            id,
            nats,
            engine,
            model: Arc::new(model),
            admission: Admission::new(&config),
            config,
            controls: Arc::default(),
            discovery,
        };
        Ok(Self { shared: Arc::new(shared), chats, completions, control, inquiries })
    }

    /// Serves until `stop` resolves, and then ends the running jobs with a retryable error.
    pub async fn serve(mut self, stop: impl Future<Output = ()>) {
        let (shared, jobs) = (&self.shared, TaskTracker::new());
        let accept = |kind, message: Message| {
            if let Some(job) = job::accept(shared, kind, message) {
                jobs.spawn(job);
            }
        };
        let (model, fingerprint) = (shared.model.name(), shared.model.fingerprint());
        tracing::info!(model, fingerprint, worker = shared.id, "ready");

        let mut stop = pin!(stop);
        loop {
            tokio::select! {
                () = &mut stop => break,
                Some(message) = self.chats.next() => accept(JobKind::Chat, message),
                Some(message) = self.completions.next() => accept(JobKind::Completion, message),
                Some(message) = self.control.next() => shared.controls.deliver(&message),
                Some(message) = self.inquiries.next() => discovery::answer(shared, message).await,
            }
        }

        tracing::info!(jobs = jobs.len(), "stopping");
        shared.controls.close();
        let farewell = async {
            // Jobs that are already on their way here get the same error.
            for (kind, mut subscription) in
                [(JobKind::Chat, self.chats), (JobKind::Completion, self.completions)]
            {
                let _ = subscription.drain().await;
                while let Some(message) = subscription.next().await {
                    accept(kind, message);
                }
            }
            jobs.close();
            jobs.wait().await;
            let _ = shared.nats.flush().await;
        };
        let _ = tokio::time::timeout(FAREWELL, farewell).await;
    }
}
