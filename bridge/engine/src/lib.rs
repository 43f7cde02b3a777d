//! Engines behind one small trait. An engine only samples: nothing here knows text.
//!
//! [`Engines`] is all of a worker's servers as one engine. It detects each one's [`Protocol`],
//! watches its health, and joins prefill servers to decode servers.

mod adapters;
mod channel;
mod engines;
mod error;
mod expectation;
mod guard;
mod member;
mod protocol;
mod rank;
mod roster;
mod router;
mod split;

use futures_util::stream::BoxStream;
use inferry_affinity::TokenHashes;
use inferry_generation::{Generation, Step};

pub use adapters::aborts_sent;
pub use engines::{Connected, Engines, Options};
pub use error::{EngineError, SetupError};
pub use expectation::Expectation;
pub use protocol::Protocol;

/// One engine call. Dropping it aborts the call.
pub type Steps = BoxStream<'static, Result<Step, EngineError>>;

/// One of an engine's servers, as it is now.
pub struct Server {
    pub url: String,
    pub role: &'static str,
    /// `None` while it is out of service.
    pub protocol: Option<Protocol>,
    /// This worker's open calls.
    pub calls: usize,
}

pub trait Engine: Send + Sync {
    /// Whether a call has a chance now.
    fn is_available(&self) -> bool;

    /// No server has the weights that it started with, and one has others.
    fn has_new_weights(&self) -> bool;

    /// How many calls busier its idlest server is than this worker's own calls show.
    fn pressure(&self) -> usize;

    /// How much of a prompt the best of its servers has cached. `None` unless they all tell.
    fn cached_share(&self, prompt: &TokenHashes) -> Option<f64>;

    fn servers(&self) -> Vec<Server>;

    /// The call starts when the stream is first polled.
    fn generate(&self, generation: Generation) -> Steps;
}
