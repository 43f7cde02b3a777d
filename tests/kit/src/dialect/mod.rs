//! One scripted engine in each protocol's words, with that protocol's quirks.

mod answer;
mod request;
mod server;

pub use answer::{HANDOVER, IMAGE_TOKENS, Sampled};
pub use request::Seen;
pub use server::{BOOTSTRAP_PORT, MODEL, Server};
