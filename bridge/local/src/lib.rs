//! What the demo needs to run on one machine: a CPU engine behind real gRPC, and a NATS server.

mod generate;
mod llama;
mod nats;
mod sampler;
mod service;

pub use nats::{NatsError, NatsServer};
pub use service::{LoadError, LocalEngine};

/// The model that the demo runs.
pub const DEMO_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
