//! What a batch keeps in JetStream. `docs/batch-format.md` describes the format, which never changes
//! within a version.
//!
//! A batch is one stream, to which messages are only added. So a batch is deleted at once whatever
//! its size, no batch is read through to reach another, and every step can be taken twice with no harm.

mod batch;
mod block;
mod catalog;
mod error;
mod files;
mod info;
mod jetstream;
mod ledger;
pub mod line;
mod lines;
mod manifest;
mod names;
mod notice;
mod parts;
mod queue;
mod reader;
mod record;
mod table;

use inferry_schemas::Subjects;

pub use batch::Batch;
pub use block::Delivery;
pub use error::Error;
pub use files::{File, Files};
pub use info::Info;
pub use ledger::{Counts, Ledger};
pub use lines::Lines;
pub use manifest::{ApiState, Manifest};
pub use names::{ApiPrefix, BatchId};
pub use queue::{Backlog, Queue};
pub use record::{Outcome, Record, Row};
pub use table::{Entry, State};

/// The newest format. In version 1 a message holds one row or result, and in version 2 a block of them.
pub const VERSION: u32 = 2;
/// The most rows that are queued in one message.
const BLOCK_ROWS: usize = 32;

/// The batches of one fleet.
#[derive(Clone, Debug)]
pub struct Store {
    nats: async_nats::Client,
    subjects: Subjects,
    api: ApiPrefix,
    changing: std::sync::Arc<tokio::sync::Mutex<()>>,
}

impl Store {
    pub fn new(nats: async_nats::Client, subjects: Subjects, api: ApiPrefix) -> Self {
        Self { nats, subjects, api, changing: Default::default() }
    }
}

/// Lower-case hexadecimal.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
