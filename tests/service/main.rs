//! The `inferry` binary, between a real NATS server and a scripted gRPC engine.

#![cfg(test)]

mod admission;
mod ask;
mod client;
#[cfg(feature = "demo")]
mod demo;
mod discovery;
mod faults;
mod jobs;
mod startup;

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

    async fn cancel(&self, frame: &Value) {
        let control = frame["control"].as_str().unwrap().to_owned();
        self.bus.nats.publish(control, r#"{"op":"cancel"}"#.into()).await.unwrap();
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
