//! The `inferry` binary, between a real NATS server and a scripted gRPC engine.

#![cfg(test)]

mod admission;
mod affinity;
mod ask;
mod bundles;
mod busy;
mod client;
#[cfg(feature = "demo")]
mod demo;
mod discovery;
mod drain;
mod embeddings;
mod faults;
mod jobs;
mod moving;
mod peers;
mod presence;
mod recovery;
mod released;
mod replay;
mod startup;
mod uploads;

use inferry_client::Client;
use inferry_local::NatsServer;
use inferry_proto::vllm_smg::ModelInfo;
use inferry_testkit::{Bus, Inbox, Process, Script, ScriptedEngine, Toy};
use serde_json::{Value, json};

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
const MODEL: &str = "acme/Toy-2.5";
const CHAT: &str = "llm.v1.chat.acme/Toy-2.5";
const COMPLETION: &str = "llm.v1.completion.acme/Toy-2.5";

struct Fleet {
    bus: Bus,
    engine: ScriptedEngine,
    worker: Process,
}

fn model_info() -> ModelInfo {
    ModelInfo {
        served_model_name: MODEL.to_owned(),
        max_context_length: 4096,
        vocab_size: 300,
        eos_token_ids: vec![Toy::EOS.cast_signed()],
        ..ModelInfo::default()
    }
}

fn spare_address() -> std::net::SocketAddr {
    ([127, 0, 0, 1], inferry_testkit::spare_port()).into()
}

/// An engine that hands out a byte-level toy tokenizer.
fn script() -> Script {
    Script { tokenizer: Some(Toy::byte_level(&[]).files()), ..Script::new(model_info()) }
}

async fn bus_with_config(config: &str) -> Bus {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config).unwrap();
    Bus::on(NatsServer::start(None, &["--config", file.path().to_str().unwrap()]).await.unwrap())
        .await
}

impl Fleet {
    async fn start(flags: &[&str]) -> Self {
        Self::on(Bus::start().await, script(), flags).await
    }

    async fn on(bus: Bus, script: Script, flags: &[&str]) -> Self {
        let engine = ScriptedEngine::start(script);
        let worker = bus.worker(INFERRY, &[&["--engine", &engine.url()], flags].concat()).await;
        Self { bus, engine, worker }
    }

    fn client(&self) -> Client {
        Client::new(self.bus.nats.clone())
    }

    async fn send(&self, job: &Value) -> Inbox {
        let subject = if job["messages"].is_null() { COMPLETION } else { CHAT };
        self.bus.send(subject, job.to_string()).await
    }

    /// Sends a streaming completion with these further fields.
    async fn stream(&self, fields: Value) -> Inbox {
        self.send(&merged(json!({"prompt": "x", "stream": true}), &fields)).await
    }

    /// A queued job shows itself by its first ping.
    async fn queued(&self, fields: Value) -> (Inbox, Value) {
        let mut inbox = self.stream(fields).await;
        let ping = inbox.any_frame().await;
        assert_eq!((&ping["type"], &ping["seq"]), (&json!("ping"), &json!(0)));
        (inbox, ping)
    }

    /// Sends a control message to the subject that `frame` names.
    async fn control(&self, frame: &Value, body: Value) -> Inbox {
        self.bus.send(frame["control"].as_str().unwrap(), body.to_string()).await
    }

    async fn cancel(&self, frame: &Value) {
        self.control(frame, json!({"op": "cancel"})).await;
    }

    async fn replay(&self, frame: &Value, from: u64) -> Inbox {
        self.control(frame, json!({"op": "replay", "from": from})).await
    }

    /// Another worker on the same bus, with an engine of its own.
    async fn add_worker(&self, flags: &[&str]) -> (ScriptedEngine, Process) {
        let engine = ScriptedEngine::start(script());
        let worker =
            self.bus.worker(INFERRY, &[&["--engine", &engine.url()], flags].concat()).await;
        (engine, worker)
    }

    /// Waits until the one worker's `field` of `$SRV.STATS` is 0.
    async fn holds_no(&self, field: &str) {
        let held = async || {
            self.bus.request("$SRV.STATS", &json!({})).await["endpoints"][0]["data"][field].take()
        };
        let mut every = tokio::time::interval(std::time::Duration::from_millis(100));
        let emptied = async {
            while held().await != 0 {
                every.tick().await;
            }
        };
        inferry_testkit::in_time(field, emptied).await;
    }

    /// Runs a job, which must be the engine's next call and must succeed.
    async fn assert_still_serves(&self) {
        let mut inbox = self.send(&json!({"prompt": "well"})).await;
        let call = self.engine.next_call().await;
        assert_eq!(call.prompt(), ids("well"));
        call.answer(&ids("ok"), "stop");
        assert_eq!(inbox.frame().await["choices"][0]["text"], "ok");
    }
}

fn merged(mut job: Value, fields: &Value) -> Value {
    job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    job
}

fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn column(frames: &[Value], field: &str) -> Value {
    frames.iter().map(|frame| frame[field].clone()).collect()
}
