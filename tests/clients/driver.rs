//! Has a client make one call, and reads what it yields. `docs/clients.md` says what a driver does.

use std::process::Stdio;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::StreamExt;
use inferry_client::{Client, Error};
use inferry_schemas::{Event, Job, TraceContext};
use inferry_testkit::{dev_output, in_time};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;

use crate::ROOT;

static PYTHON: LazyLock<String> = LazyLock::new(|| dev_output("sdks"));
static NODE: LazyLock<String> = LazyLock::new(|| dev_output("node"));
static GO: LazyLock<String> = LazyLock::new(|| dev_output("go"));

#[derive(Clone, Copy)]
pub enum Language {
    Rust,
    Python,
    TypeScript,
    Go,
}

pub struct Driver {
    lines: UnboundedReceiver<Value>,
    _task: JoinSet<()>,
}

impl Driver {
    pub fn start(language: Language, url: String, call: Value) -> Self {
        let ((sender, lines), mut task) = (unbounded_channel(), JoinSet::new());
        let program = match language {
            Language::Rust => None,
            Language::Python => Some(vec![&PYTHON, "python/tests/driver.py"]),
            Language::TypeScript => Some(vec![&NODE, "typescript/tests/driver.mjs"]),
            Language::Go => Some(vec![GO.as_str()]),
        };
        match program {
            Some(program) => task.spawn(run_program(program, url, call, sender)),
            None => task.spawn(run_rust(url, call, sender)),
        };
        Self { lines, _task: task }
    }

    /// `None` at the call's end.
    pub async fn next(&mut self) -> Option<Value> {
        let line = in_time("the client", self.lines.recv()).await.expect("the driver has died");
        Some(line).filter(|line| line["type"] != "end")
    }

    pub async fn rest(&mut self) -> Vec<Value> {
        let mut lines = Vec::new();
        while let Some(line) = self.next().await {
            lines.push(line);
        }
        lines
    }
}

async fn run_program(program: Vec<&str>, url: String, call: Value, lines: UnboundedSender<Value>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, call.to_string()).unwrap();
    let mut command = Command::new(program[0]);
    command.args(&program[1..]).arg(url).arg(file.path()).current_dir(format!("{ROOT}/clients"));
    command.env("PYTHONPATH", "python/src").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
    while let Some(line) = output.next_line().await.unwrap() {
        lines.send(serde_json::from_str(&line).unwrap()).unwrap();
    }
}

async fn run_rust(url: String, call: Value, lines: UnboundedSender<Value>) {
    let print = |line| lines.send(line).unwrap();
    if let Err(error) = call_rust(&url, &call, print).await {
        let (code, kind) = match &error {
            Error::Job(error) => (error.code, json!(error.kind)),
            Error::NoWorker { .. } => (404, json!("model_not_found")),
            Error::Protocol(_) => (502, json!("bad_reply")),
            _ => (503, json!("worker_unavailable")),
        };
        let message = if let Error::Job(error) = &error { &error.message } else { "" };
        print(json!({"type": "error", "code": code, "kind": kind, "message": message}));
    }
    print(json!({"type": "end"}));
}

async fn call_rust(url: &str, call: &Value, print: impl Fn(Value)) -> Result<(), Error> {
    let trace = call["traceparent"].as_str().and_then(|parent| TraceContext::new(parent, None));
    let tenant = call["tenant"].as_str().map(|name| name.parse().unwrap()).unwrap_or_default();
    let client = Client::connect(url).await?.with_trace(trace).with_tenant(tenant);
    let job = Job::from_json(call["job"].to_string().as_bytes())?;
    let mut frames = client.stream(call["model"].as_str().unwrap(), &job).await?;
    if call["whole"] == true {
        let mut answer = json!(frames.answer().await?);
        answer["type"] = json!("result");
        print(answer);
        return Ok(());
    }
    let mut count = 0;
    while call["leave_after"] != count
        && let Some(frame) = frames.next().await
    {
        let frame = frame?;
        if frame.event != Event::Unknown {
            print(json!(frame));
        }
        count += 1;
        if let (1, Some(ms)) = (count, call["pause_ms"].as_u64()) {
            tokio::time::sleep(Duration::from_millis(ms)).await;
        }
    }
    Ok(())
}
