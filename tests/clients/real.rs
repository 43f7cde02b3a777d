//! A client's answer from real workers, beside the one that nothing disturbs.

use std::time::Duration;

use inferry_client::Client;
use inferry_local::NatsServer;
use inferry_schemas::{Fold, Frame, Job};
use inferry_testkit::{Bus, PacedEngine, Process, restart, spare_port};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::INFERRY;
use crate::driver::{Driver, Language};

const MODEL: &str = PacedEngine::MODEL;
const PACE: Duration = Duration::from_millis(50);

fn call() -> Value {
    let job = json!({"prompt": "Hi", "max_tokens": 40, "ignore_eos": true});
    json!({"kind": "completion", "model": MODEL, "job": job})
}

async fn worker(bus: &Bus, engine: &PacedEngine) -> Process {
    bus.worker(INFERRY, &["--engine", &engine.url()]).await
}

/// Starts the call, and reads `start` and a delta.
async fn begin(language: Language, bus: &Bus, call: &Value) -> (Driver, Vec<Value>) {
    let mut driver = Driver::start(language, bus.server.url(), call.clone());
    let frames = vec![driver.next().await.unwrap(), driver.next().await.unwrap()];
    (driver, frames)
}

async fn assert_whole(call: &Value, frames: &[Value]) {
    let last = frames.last().unwrap();
    assert_eq!(last["type"], "done", "{last}");
    assert!(frames.iter().enumerate().all(|(seq, frame)| frame["seq"] == seq));

    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = worker(&bus, &engine).await;
    let job = Job::from_json(call["job"].to_string().as_bytes()).unwrap();
    let expected = Client::new(bus.nats).answer(MODEL, &job).await.unwrap();
    let mut fold = Fold::default();
    let answer =
        frames.iter().find_map(|frame| fold.push(Frame::deserialize(frame).unwrap().event));
    assert!(answer.unwrap().unwrap().choices == expected.choices, "{last}");
}

pub async fn outlive_a_killed_worker(language: Language) {
    let (bus, engine, call) = (Bus::start().await, PacedEngine::start(PACE), call());
    let first = worker(&bus, &engine).await;
    let (mut driver, mut frames) = begin(language, &bus, &call).await;
    first.signal("KILL");
    let _second = worker(&bus, &engine).await;
    frames.extend(driver.rest().await);
    assert_eq!(engine.calls().opened, 2);
    assert_whole(&call, &frames).await;
}

pub async fn outlive_a_restart_of_nats(language: Language) {
    let (port, engine, call) = (spare_port(), PacedEngine::start(PACE), call());
    let bus = Bus::on(NatsServer::start(Some(port), &[]).await.unwrap()).await;
    let _worker = worker(&bus, &engine).await;
    let (mut driver, mut frames) = begin(language, &bus, &call).await;
    let _server = restart(bus.server, &[]).await;
    frames.extend(driver.rest().await);
    assert_whole(&call, &frames).await;
}

/// The frames are more than a client holds, and the reader stays away for longer than the lease.
pub async fn serve_a_slow_reader(language: Language) {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::ZERO));
    let job =
        json!({"prompt": "xyz".repeat(20_000), "echo": true, "return_token_ids": true, "n": 40});
    let call = json!({"kind": "completion", "model": MODEL, "job": job, "pause_ms": 7000});
    let _worker = worker(&bus, &engine).await;
    let frames = Driver::start(language, bus.server.url(), call.clone()).rest().await;
    let bytes: usize = frames.iter().map(|frame| frame.to_string().len()).sum();
    assert_whole(&call, &frames).await;
    assert!(bytes > 9 << 20, "{bytes}");
}
