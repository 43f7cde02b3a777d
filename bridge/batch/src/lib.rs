//! Batch files in and out of the store, with progress.
//!
//! The store is the only record of a batch. Each command reads where the rows stand and does what
//! is missing, so resuming, and recovering from a lost server, are the same as starting.

mod bookmark;
mod error;
mod input;
mod lines;
mod output;
mod progress;
mod run;
mod submit;
mod transfer;
mod wait;

pub use error::Error;
pub use input::Input;
pub use output::Output;
pub use progress::Progress;
pub use run::{Summary, Unfinished, results, run};
pub use submit::{Options, Submission, Unserved};
pub use wait::{has_ended, rows};
