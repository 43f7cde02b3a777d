use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use inferry_engine::Engine;
use inferry_schemas::Subjects;
use inferry_store::ApiPrefix;
use inferry_tenants::{CurrentPolicy, Policy};
use parking_lot::Mutex;

/// The subjects to which the server has refused a subscription, on the current connection.
pub type Denied = Arc<Mutex<HashSet<String>>>;

#[derive(Clone, Debug)]
pub struct Config {
    pub subjects: Subjects,
    pub jetstream: ApiPrefix,
    /// A job stays at its site while that has room.
    pub site: String,
    pub denied: Denied,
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
    pub policy: CurrentPolicy,
    pub publish_usage: bool,
}

impl Config {
    /// Any share but 0 is one slot at least.
    pub(crate) fn batch_slots(&self) -> usize {
        let slots = self.max_concurrency as usize * usize::from(self.batch_share) / 100;
        slots.max(self.batch_share.min(1).into())
    }
}

/// Says so, if the policy asks for a cache salt that one of the engines can't be given.
pub fn cache_salt_gap(policy: &Policy, engine: &dyn Engine) -> Option<String> {
    let mut protocols = engine.servers().into_iter().filter_map(|server| server.protocol);
    let protocol =
        protocols.find(|it| policy.wants_cache_salt() && !it.capabilities().cache_salt)?;
    Some(format!(
        "the policy sets cache_salt, which {} can't carry: all tenants share that engine's cache",
        protocol.name()
    ))
}

impl Default for Config {
    fn default() -> Self {
        Self {
            subjects: Subjects::default(),
            jetstream: ApiPrefix::default(),
            site: String::new(),
            denied: Denied::default(),
            max_concurrency: 256,
            max_queue: 4096,
            engine_timeout: Duration::from_secs(120),
            drain_timeout: Duration::from_secs(30),
            replay_job_bytes: 16 << 20,
            replay_bytes: 256 << 20,
            affinity_wait: Duration::from_millis(50),
            batch_share: 100,
            policy: CurrentPolicy::default(),
            publish_usage: false,
        }
    }
}
