//! The Rust example against a real worker, and the manual's links.

#![cfg(test)]

#[path = "../../examples/frontend.rs"]
#[expect(dead_code, reason = "its `main` reads the terminal")]
mod frontend;
mod links;

use std::time::Duration;

use inferry_client::Client;
use inferry_schemas::{Job, Message};
use inferry_testkit::{Bus, PacedEngine};

const MODEL: &str = PacedEngine::MODEL;

#[tokio::test]
async fn the_rust_frontend_holds_a_conversation() {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = bus.worker(env!("CARGO_BIN_EXE_inferry"), &["--engine", &engine.url()]).await;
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
