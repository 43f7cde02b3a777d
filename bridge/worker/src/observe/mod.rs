//! What operators see of a worker: metrics, traces, log lines and service discovery.

mod discovery;
mod load;
mod meter;
mod metrics;
mod tenants;
mod usage;

pub(crate) use discovery::Discovery;
pub(crate) use load::Gauges;
pub use load::{EngineLoad, Load};
pub(crate) use meter::{Asked, Meter};
pub(crate) use metrics::Counts;
pub use tenants::TenantLoad;
pub(crate) use usage::Records;
