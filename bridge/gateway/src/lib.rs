//! OpenAI and Anthropic HTTP in, jobs out. It keeps no state of its own: jobs go through the
//! client crate, and files and batches are in JetStream.

mod access;
mod batches;
mod bodies;
mod events;
mod exchange;
mod fleet;
mod handlers;
mod images;
mod jobs;
mod meter;
mod route;
mod server;
mod socket;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use inferry_client::Client;
use inferry_tenants::CurrentPolicy;
use tokio_util::sync::CancellationToken;

use access::Access;
pub use batches::BatchConfig;
use batches::Batches;
use bodies::Bodies;
use fleet::Fleet;
pub use images::{ImageHost, Images};
use meter::Counts;
pub use server::listen;

#[derive(Clone)]
pub struct Config {
    /// The keys of the tenant `default`. With none here or in the policy, anyone may ask.
    pub api_keys: Vec<String>,
    pub policy: CurrentPolicy,
    /// The origins whose pages may read the answers, or `*`.
    pub cors_origins: Vec<String>,
    /// Where images may be fetched from. By default, nowhere.
    pub images: Images,
    pub batches: BatchConfig,
    /// With none, it serves plain HTTP.
    pub tls: Option<tokio_rustls::TlsAcceptor>,
    /// The models whose jobs wait for a worker, and for how long.
    pub held_models: Vec<String>,
    pub hold_timeout: Duration,
    /// How long a client may take over a request's head, over its body, and to read on.
    pub client_timeout: Duration,
    /// How long a draining gateway lets its requests run.
    pub drain_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            api_keys: Vec::new(),
            policy: CurrentPolicy::default(),
            cors_origins: Vec::new(),
            images: Images::default(),
            batches: BatchConfig::default(),
            tls: None,
            held_models: Vec::new(),
            hold_timeout: Duration::ZERO,
            client_timeout: Duration::from_secs(30),
            drain_timeout: Duration::from_secs(30),
        }
    }
}

pub struct Gateway {
    config: Config,
    access: Access,
    fleet: Fleet,
    batches: OnceLock<Arc<Batches>>,
    bodies: Bodies,
    counts: Arc<Counts>,
    /// Fires when no more requests are taken.
    draining: CancellationToken,
    /// Fires when those that are left must end.
    stopping: CancellationToken,
}

impl Gateway {
    /// It answers 503 until it is given a client.
    pub fn new(config: Config) -> Arc<Self> {
        let counts = Arc::new(Counts::new());
        Arc::new(Self {
            access: Access::new(&config),
            fleet: Fleet::new(&config, &counts),
            batches: OnceLock::new(),
            bodies: Bodies::new(config.client_timeout),
            counts,
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            config,
        })
    }

    pub fn attach(&self, client: Client) {
        let batches =
            self.batches.get_or_init(|| Batches::new(client.clone(), &self.config, &self.counts));
        let keep = batches::keep(Arc::clone(batches));
        tokio::spawn(self.draining.clone().run_until_cancelled_owned(keep));
        self.fleet.attach(client);
    }

    /// Whether it is connected to NATS, and not draining.
    pub fn is_ready(&self) -> bool {
        self.fleet.is_connected() && !self.draining.is_cancelled()
    }
}
