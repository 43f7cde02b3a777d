//! `inferry batch` and the workers, on a real NATS server with JetStream.

#![cfg(test)]

mod api;
mod commands;
mod faults;
mod files;
mod format;
mod hosting;
mod mending;
mod resuming;
mod scale;
mod sharing;
mod tables;
// Tests start in order of name. This one needs the most CPU, which the last ones leave free.
mod vectors;

use std::path::PathBuf;
use std::time::Duration;

use inferry_local::NatsServer;
use inferry_proto::vllm_smg::ModelInfo;
use inferry_testkit::{
    Bus, Call, PacedEngine, Process, Script, ScriptedEngine, Toy, in_time, restart, spare_port,
};
use serde_json::{Value, json};
use tokio::process::Command;

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
const MODEL: &str = PacedEngine::MODEL;
const RUN: [&str; 4] = ["run", "in.jsonl", "--output", "out.jsonl"];
const SOME_FAILED: i32 = 3;

/// A NATS server, and the folder that commands run in.
struct Site {
    bus: Bus,
    folder: tempfile::TempDir,
}

/// A command that has ended.
struct Ended {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Site {
    async fn start() -> Self {
        Self::with("jetstream { store_dir: STORE }").await
    }

    async fn with(config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let arguments = ["--config", &write_config(&folder, config)];
        let server = NatsServer::start(Some(spare_port()), &arguments).await.unwrap();
        Self { bus: Bus::on(server).await, folder }
    }

    /// Kills the server, and starts one on the same store.
    async fn restart(self, config: &str) -> Self {
        let Self { bus, folder } = self;
        let server = restart(bus.server, &["--config", &write_config(&folder, config)]).await;
        Self { bus: Bus::on(server).await, folder }
    }

    async fn worker(&self, engine: &str, flags: &[&str]) -> Process {
        self.bus.worker(INFERRY, &[&["--engine", engine], flags].concat()).await
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, rows: impl IntoIterator<Item = Value>) {
        let text: String = rows.into_iter().map(|row| format!("{row}\n")).collect();
        std::fs::write(self.path(name), text).unwrap();
    }

    fn read(&self, name: &str) -> Vec<Value> {
        parse(&std::fs::read_to_string(self.path(name)).unwrap())
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(INFERRY);
        command.arg("batch").args(arguments).args(["--nats", &self.bus.server.url()]);
        command.current_dir(&self.folder).kill_on_drop(true);
        command
    }

    fn spawn(&self, arguments: &[&str]) -> Process {
        Process::from_command(&mut self.command(arguments))
    }

    async fn batch(&self, arguments: &[&str]) -> Ended {
        ended(self.spawn(arguments)).await
    }

    async fn submit(&self, arguments: &[&str]) -> String {
        self.batch(&[&["submit"], arguments].concat()).await.exits(0).stdout.trim().to_owned()
    }

    async fn status(&self, id: &str) -> Value {
        parse(&self.batch(&["status", id, "--json"]).await.exits(0).stdout).remove(0)
    }

    async fn until_status(&self, id: &str, field: &str, value: u64) {
        in_time(field, async { while self.status(id).await[field] != value {} }).await;
    }

    async fn list(&self) -> Vec<Value> {
        parse(&self.batch(&["list", "--json"]).await.exits(0).stdout)
    }

    async fn api(&self, method: &str, body: Value) -> Value {
        let reply = self.bus.request(&format!("$JS.API.{method}"), &body).await;
        assert!(reply["error"].is_null(), "{reply}");
        reply
    }
}

fn write_config(folder: &tempfile::TempDir, config: &str) -> String {
    let (path, store) = (folder.path().join("nats.conf"), folder.path().join("store"));
    std::fs::write(&path, config.replace("STORE", &format!("{store:?}"))).unwrap();
    path.to_str().unwrap().to_owned()
}

async fn ended(mut process: Process) -> Ended {
    let code = process.exit().await.code().unwrap();
    Ended { code, stdout: process.stdout(), stderr: process.stderr() }
}

impl Ended {
    #[track_caller]
    fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}", self.stderr);
        self
    }

    #[track_caller]
    fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in: {}", self.stderr);
        self
    }
}

fn parse(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A completion whose prompt is its id, with these further fields.
fn row(id: &str, fields: Value) -> Value {
    let mut body = json!({"model": MODEL, "prompt": id, "max_tokens": 4});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    json!({"custom_id": id, "method": "POST", "url": "/v1/completions", "body": body})
}

/// Rows with the ids `<name>0`, `<name>1`, ….
fn rows(name: &str, count: usize) -> impl Iterator<Item = Value> {
    (0..count).map(move |number| row(&format!("{name}{number}"), json!({})))
}

fn column(lines: &[Value], pointer: &str) -> Value {
    lines.iter().map(|line| line.pointer(pointer).cloned().unwrap_or_default()).collect()
}

fn statuses(lines: &[Value]) -> Value {
    column(lines, "/response/status_code")
}

fn texts(lines: &[Value]) -> Value {
    column(lines, "/response/body/choices/0/text")
}

/// The output has one success for each row of the input, in order.
#[track_caller]
fn assert_whole(site: &Site) {
    let output = site.read("out.jsonl");
    assert_eq!(column(&output, "/custom_id"), column(&site.read("in.jsonl"), "/custom_id"));
    assert_eq!(statuses(&output), json!(vec![200; output.len()]));
}

/// An engine whose every answer the test gives.
fn scripted() -> ScriptedEngine {
    let info = ModelInfo {
        served_model_name: MODEL.to_owned(),
        max_context_length: 4096,
        eos_token_ids: vec![Toy::EOS.cast_signed()],
        ..ModelInfo::default()
    };
    let tokenizer = Some(Toy::byte_level(&[]).files());
    ScriptedEngine::start(Script { tokenizer, ..Script::new(info) })
}

fn prompt(call: &Call) -> String {
    call.prompt().iter().filter_map(|&id| char::from_u32(id)).collect()
}

/// Answers a call with its own prompt, and returns that.
fn echo(call: Call) -> String {
    let (text, ids) = (prompt(&call), call.prompt().to_vec());
    call.answer(&ids, "stop");
    text
}
