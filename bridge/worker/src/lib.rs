//! The NATS service: a task for each job, from its bytes to its last frame.
//!
//! A job is parsed in `intake`, or in `batch` if it is a row. It waits for a slot in `placement`,
//! runs in `job`, and its events leave through `reply`. `observe` counts it on the way.

mod batch;
mod bus;
mod config;
mod intake;
mod job;
mod lanes;
mod namesakes;
mod observe;
mod operator;
mod placement;
mod reply;
mod serve;

pub use config::{Config, Denied, cache_salt_gap};
pub use namesakes::Namesakes;
pub use observe::{EngineLoad, Load, TenantLoad};
pub use operator::{OpenJob, OperatorReply, SHORT_ID_CHARS};
pub use serve::Worker;

pub const QUEUE_GROUP: &str = "inferry";
