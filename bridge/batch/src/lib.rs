//! Batch files in and out of the store, with progress.
//!
//! The store is the record of a batch. Each command reads where the rows stand and does what is
//! missing, so resuming, and recovering from a lost server, are the same as starting.

mod bookmark;
mod earlier;
mod error;
pub mod hosted;
mod idle;
mod input;
mod lines;
mod output;
mod passes;
mod progress;
mod queue;
mod results;
mod run;
mod shelf;
mod submit;
mod transfer;
mod wait;

pub use error::Error;
pub use idle::why_idle;
pub use input::{Input, Reading, Shape};
pub use output::Output;
pub use progress::Progress;
pub use results::{Summary, Unfinished, results};
pub use run::run;
pub use submit::{Options, Submission, Unserved};
pub use wait::{has_ended, rows};
