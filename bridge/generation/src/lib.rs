//! What the text core asks of an engine, and what it gets back. Token ids only: no text.

mod capabilities;
mod generation;
mod image;
mod pooling;
mod step;

pub use capabilities::{Capabilities, EngineInfo, Weights};
pub use generation::{BadWord, Constraint, Generation, Sampling};
pub use image::Image;
pub use pooling::Pooling;
pub use step::{Finish, Step, Token};
