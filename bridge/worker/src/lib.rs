//! The NATS service: a task for each job, from its bytes to its last frame.

mod admission;
mod affinity;
mod batch;
mod call;
mod caller;
mod choices;
mod control;
mod discovery;
mod dispatch;
mod history;
mod job;
mod line;
mod load;
mod meter;
mod metrics;
mod moving;
mod pace;
mod peers;
mod presence;
mod queue;
mod reply;
mod serve;
mod stream;
mod tokenizer;
mod uploads;
mod watch;
mod whole;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_nats::Message;
use inferry_engine::Engine;
use inferry_schemas::{JobError, Subjects};
use inferry_text::Model;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use admission::Admission;
use affinity::Affinity;
use control::Controls;
use discovery::Discovery;
use history::Budget;
pub use load::{EngineLoad, Load};
use metrics::Counts;
use peers::Peers;
pub use serve::Worker;
use uploads::Uploads;

pub const QUEUE_GROUP: &str = "inferry";
/// Answers to control messages, parts and peers that wait to be published. More are dropped.
const MAX_ERRANDS: usize = 16_384;

#[derive(Clone, Debug)]
pub struct Config {
    pub subjects: Subjects,
    /// Engine calls at once.
    pub max_concurrency: u32,
    /// Jobs beyond those that can run. More get a 429.
    pub max_queue: u32,
    /// How long a running job may go without a token.
    pub engine_timeout: Duration,
    /// How long a draining worker lets its jobs run.
    pub drain_timeout: Duration,
    /// The bytes kept for `replay`, of one job and of all.
    pub replay_job_bytes: usize,
    pub replay_bytes: usize,
    /// How long a job waits for a peer to say what it has cached. Zero is no affinity among workers.
    pub affinity_wait: Duration,
    /// The percentage of the slots that batch rows may take.
    pub batch_share: u8,
}

impl Config {
    /// Any share but 0 is one slot at least.
    fn batch_slots(&self) -> usize {
        let slots = self.max_concurrency as usize * usize::from(self.batch_share) / 100;
        slots.max(self.batch_share.min(1).into())
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            subjects: Subjects::default(),
            max_concurrency: 256,
            max_queue: 4096,
            engine_timeout: Duration::from_secs(120),
            drain_timeout: Duration::from_secs(30),
            replay_job_bytes: 16 << 20,
            replay_bytes: 256 << 20,
            affinity_wait: Duration::from_millis(50),
            batch_share: 100,
        }
    }
}

/// What every job of a worker uses.
struct Shared {
    id: String,
    nats: async_nats::Client,
    engine: Arc<dyn Engine>,
    model: Arc<Model>,
    config: Config,
    admission: Admission,
    controls: Controls,
    uploads: Uploads,
    peers: Peers,
    affinity: Affinity,
    discovery: Discovery,
    counts: Arc<Counts>,
    batches: Arc<batch::Sources>,
    is_draining: AtomicBool,
    jobs: TaskTracker,
    errands: TaskTracker,
    /// Fires when the jobs that are left must be handed back.
    stopping: CancellationToken,
}

impl Shared {
    fn new(
        nats: async_nats::Client,
        engine: Arc<dyn Engine>,
        model: Model,
        config: Config,
    ) -> Self {
        let id = new_secret();
        Self {
            admission: Admission::new(&config),
            controls: Controls::new(Budget::new(config.replay_job_bytes, config.replay_bytes)),
            uploads: Uploads::default(),
            peers: Peers::new(&config.subjects, model.name(), &id),
            affinity: Affinity::new(&config.subjects, &model, &id),
            discovery: Discovery::new(&id, &model, &config.subjects),
            counts: Arc::new(Counts::new(model.name())),
            batches: Arc::default(),
            is_draining: false.into(),
            jobs: TaskTracker::new(),
            errands: TaskTracker::new(),
            stopping: CancellationToken::new(),
            id,
            nats,
            engine,
            model: Arc::new(model),
            config,
        }
    }

    /// Publishes without holding up the messages that come in. Whoever asked will ask again if it
    /// fails, as after any loss on the bus.
    fn errand(&self, publishing: impl Future<Output = Result<(), JobError>> + Send + 'static) {
        if self.errands.len() < MAX_ERRANDS {
            self.errands.spawn(publishing);
        }
    }
}

/// A subject token that can't be guessed.
fn new_secret() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

fn secret(message: &Message) -> &str {
    message.subject.rsplit('.').next().unwrap_or_default()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
