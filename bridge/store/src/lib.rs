//! What a batch keeps in JetStream. `docs/batches.md` describes the format, which never changes
//! within a version.
//!
//! A batch is one stream that only grows. So a batch is deleted at once whatever its size, no
//! batch is read through to reach another, and every step can be taken twice with no harm.

mod batch;
mod catalog;
mod error;
mod jetstream;
mod ledger;
pub mod line;
mod names;
mod notice;
mod parts;
mod queue;
mod record;

use inferry_schemas::Subjects;

pub use batch::Batch;
pub use catalog::{Info, Manifest};
pub use error::Error;
pub use ledger::{Counts, Entry, Ledger, Place, State};
pub use names::BatchId;
pub use queue::{Delivery, Queue};
pub use record::{Outcome, Row};

/// The version of the stored format. It is in each manifest and in each message's subject.
pub const VERSION: u32 = 1;

/// The batches of one fleet.
#[derive(Clone, Debug)]
pub struct Store {
    nats: async_nats::Client,
    subjects: Subjects,
}

impl Store {
    pub fn new(nats: async_nats::Client, subjects: Subjects) -> Self {
        Self { nats, subjects }
    }
}

/// Lower-case hexadecimal.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
