//! The README's and the tutorial's commands, the Rust example, and the manual's links.

#![cfg(test)]

#[path = "../../examples/frontend.rs"]
#[expect(dead_code, reason = "its `main` reads the terminal")]
mod frontend;
mod links;
#[cfg(feature = "demo")]
mod machine;
#[cfg(feature = "demo")]
mod manual;
#[cfg(feature = "demo")]
mod page;

use std::time::Duration;

use inferry_client::Client;
use inferry_schemas::{Job, Message};
use inferry_testkit::{Bus, PacedEngine, PacedProcess};

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const MODEL: &str = PacedEngine::MODEL;

#[tokio::test]
#[ignore = "the engine that stands in for vLLM"]
async fn paced_engine() {
    PacedProcess::main().await;
}

#[tokio::test]
async fn the_rust_frontend_holds_a_conversation() {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = bus.worker(INFERRY, &["--engine", &engine.url()]).await;
    let client = Client::new(bus.nats.clone());
    let answer = async |turns: Vec<Message>| {
        client.answer(MODEL, &Job::chat(turns)).await.unwrap().choices.remove(0).text
    };
    let first = answer(vec![Message::user("Hi")]).await;
    let second =
        answer(vec![Message::user("Hi"), Message::assistant(&*first), Message::user("More")]).await;

    let mut output = Vec::new();
    frontend::chat(&client, MODEL, &b"Hi\nMore\n"[..], &mut output).await.unwrap();
    assert_eq!(String::from_utf8(output).unwrap(), format!("{first}\n{second}\n"));
}
