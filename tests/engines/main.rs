//! The `inferry` binary on scripted engines of every protocol.

#![cfg(test)]

mod caches;
mod conformance;
mod detection;
mod guided;
mod images;
mod masks;
mod pool;
mod quirks;
mod split;
mod weights;

use inferry_engine::Protocol;
use inferry_testkit::dialect::{MODEL, Sampled, Seen, Server};
use inferry_testkit::{Bus, Call, Inbox, Process, ScriptedEngine, Toy, folder_of};
use serde_json::{Value, json};

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");

struct Engine {
    server: Server,
    scripted: ScriptedEngine,
}

impl Engine {
    fn start(server: Server) -> Self {
        Self { scripted: ScriptedEngine::start(server.script()), server }
    }

    fn new(protocol: Protocol) -> Self {
        Self::start(Server::new(protocol))
    }

    fn url(&self) -> String {
        self.scripted.url()
    }

    async fn next_call(&self) -> OpenCall {
        let (protocol, call) = (self.server.protocol, self.scripted.next_call().await);
        OpenCall { protocol, seen: Seen::read(protocol, &call.bytes), call }
    }
}

struct OpenCall {
    protocol: Protocol,
    seen: Seen,
    call: Call,
}

impl OpenCall {
    fn answer(self, ids: &[u32], finish: &'static str, cached_tokens: u32) {
        self.send(&Sampled { ids: ids.to_vec(), finish, cached_tokens }, 0);
    }

    /// Sends these tokens, and leaves the call open.
    fn begin(&self, ids: &[u32]) {
        self.send(&Sampled { ids: ids.to_vec(), finish: "abort", cached_tokens: 0 }, 1);
    }

    fn send(&self, sampled: &Sampled, left_out: usize) {
        let mut messages = sampled.messages(self.protocol, &self.seen);
        messages.truncate(messages.len() - left_out);
        messages.into_iter().for_each(|message| self.call.send_bytes(message));
    }
}

struct Worker {
    bus: Bus,
    process: Process,
    _tokenizer: tempfile::TempDir,
}

impl Worker {
    /// Does not wait for it to be ready.
    async fn spawn(flags: &[&str]) -> Self {
        Self::spawn_with(tokenizer(), flags).await
    }

    async fn spawn_with(tokenizer: tempfile::TempDir, flags: &[&str]) -> Self {
        let bus = Bus::start().await;
        let common = [
            "worker",
            "--nats",
            &bus.server.url(),
            "--tokenizer",
            tokenizer.path().to_str().unwrap(),
        ];
        Self {
            process: Process::spawn(INFERRY, &[&common, flags].concat()),
            bus,
            _tokenizer: tokenizer,
        }
    }

    async fn start(flags: &[&str]) -> Self {
        let mut worker = Self::spawn(flags).await;
        worker.bus.reach(&mut worker.process).await;
        worker
    }

    /// Sends a streaming job. It is a completion of "abc" unless the fields say otherwise.
    async fn stream(&self, fields: &Value) -> Inbox {
        let (kind, mut job) = match fields.get("messages") {
            Some(_) => ("chat", json!({"stream": true})),
            None => ("completion", json!({"stream": true, "prompt": "abc"})),
        };
        job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.bus.send(&format!("llm.v1.{kind}.{MODEL}"), job.to_string()).await
    }
}

fn tokenizer() -> tempfile::TempDir {
    let mut files = Toy::byte_level(&[]).files();
    files.insert("config.json".into(), r#"{"vocab_size": 300}"#.into());
    folder_of(&files)
}

async fn last_frame(mut inbox: Inbox) -> Value {
    inbox.rest().await.pop().unwrap()
}

/// A prefill server and a decode server of one protocol.
fn pair(protocol: Protocol) -> [Engine; 2] {
    ["prefill", "decode"].map(|mode| Engine::start(Server { mode, ..Server::new(protocol) }))
}
