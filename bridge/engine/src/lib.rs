//! Engines behind one small trait. An engine only samples: nothing here knows text.

mod channel;
mod error;
mod vllm;

use futures_util::stream::BoxStream;
use inferry_generation::{EngineInfo, Generation, Step};

pub use channel::InvalidUrl;
pub use error::EngineError;
pub use vllm::Vllm;

/// One engine call. Dropping it aborts the call.
pub type Steps = BoxStream<'static, Result<Step, EngineError>>;

#[async_trait::async_trait]
pub trait Engine: Send + Sync {
    async fn describe(&self) -> Result<EngineInfo, EngineError>;

    /// A zip of the model's tokenizer files.
    async fn tokenizer_archive(&self) -> Result<Vec<u8>, EngineError>;

    /// The call starts when the stream is first polled.
    fn generate(&self, generation: &Generation) -> Steps;
}
