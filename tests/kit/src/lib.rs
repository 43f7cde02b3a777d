//! What the tests and benchmarks share. A helper that meets anything unexpected panics.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod bus;
pub mod dialect;
mod embedder;
mod engine;
mod paced;
mod picture;
mod ports;
mod process;
mod raw_grpc;
mod recording;
pub mod roles;
pub mod story;
mod toy;
pub mod vllm_http;

use std::time::Duration;

pub use bus::{Bus, Inbox};
pub use embedder::Embedder;
pub use engine::{Call, Script, ScriptedEngine, chunk, complete, scored_chunk};
pub use paced::{Calls, PacedEngine, PacedProcess};
pub use picture::{picture, png};
pub use ports::{restart, spare_port, start_on};
pub use process::{Process, signal};
pub use recording::Recording;
pub use toy::Toy;

/// Fails a test that would otherwise hang.
pub async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(Duration::from_secs(120), work).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Runs a task of `./dev` that installs something, and returns the path that it prints.
pub fn dev_output(task: &str) -> String {
    // Two tests must not install the same thing at once.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock().unwrap();
    let dev = concat!(env!("CARGO_MANIFEST_DIR"), "/../../dev");
    let output = std::process::Command::new(dev).arg(task).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().last().unwrap().to_owned()
}

/// SmolLM2's real tokenizer files, from the hub or its cache.
pub async fn smollm2_files() -> inferry_files::Files {
    let names =
        ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "config.json"];
    inferry_files::from_source(inferry_local::DEMO_MODEL, &names).await.unwrap()
}

/// A folder that holds these files until it is dropped.
pub fn folder_of(files: &inferry_files::Files) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}
