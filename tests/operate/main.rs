//! What an operator sees of the `inferry` binary: metrics, probes, traces, logs and its reports.

#![cfg(test)]

mod collector;
mod doctor;
mod gateway;
mod logs;
mod metrics;
mod prometheus;
mod site;
mod status;
mod traces;

use std::time::Duration;

use inferry_proto::vllm_smg::ModelInfo;
use inferry_testkit::{Bus, Inbox, Process, Script, ScriptedEngine, Toy, in_time};
use serde_json::{Value, json};
use site::Site;

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
const MODEL: &str = "acme/Toy-2.5";
const COMPLETION: &str = "llm.v1.completion.acme/Toy-2.5";
const METRICS: [&str; 2] = ["--metrics", "127.0.0.1:0"];
const TRACE_ID: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

/// An engine that hands out a byte-level toy tokenizer.
fn script() -> Script {
    let info = ModelInfo {
        served_model_name: MODEL.to_owned(),
        max_context_length: 4096,
        vocab_size: 300,
        eos_token_ids: vec![Toy::EOS.cast_signed()],
        ..ModelInfo::default()
    };
    Script { tokenizer: Some(Toy::byte_level(&[]).files()), ..Script::new(info) }
}

fn inferry(arguments: &[&str], variables: &[(&str, &str)]) -> Process {
    let mut command = tokio::process::Command::new(INFERRY);
    Process::from_command(command.args(arguments).envs(variables.iter().copied()))
}

/// A worker, with an engine of its own.
struct Node {
    engine: ScriptedEngine,
    worker: Process,
}

impl Node {
    fn spawn(bus: &Bus, flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let engine = ScriptedEngine::start(script());
        let own = ["worker", "--nats", &bus.server.url(), "--engine", &engine.url()];
        Self { worker: inferry(&[&own, flags].concat(), variables), engine }
    }

    async fn start(bus: &Bus, flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let mut node = Self::spawn(bus, flags, variables);
        bus.reach(&mut node.worker).await;
        node
    }
}

/// Sends a streaming completion with these further fields.
async fn stream(bus: &Bus, fields: Value) -> Inbox {
    let mut job = json!({"prompt": "abc", "stream": true});
    job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    bus.send(COMPLETION, job.to_string()).await
}

fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

/// Asks until there is an answer.
async fn eventually<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let mut every = tokio::time::interval(Duration::from_millis(50));
    in_time(what, async {
        loop {
            every.tick().await;
            if let Some(answer) = ask().await {
                return answer;
            }
        }
    })
    .await
}

/// A process's `--metrics` port.
struct Port(String, reqwest::Client);

impl Port {
    async fn of(process: &mut Process) -> Self {
        Self(process.logged_after("metrics at http://").await, http())
    }

    async fn get(&self, path: &str) -> (u16, String) {
        let response = self.1.get(format!("http://{}{path}", self.0)).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    async fn until_ready_says(&self, status: u16, text: &str) {
        let expected = (status, format!("{text}\n"));
        eventually(text, async || (self.get("/ready").await == expected).then_some(())).await;
    }

    /// The sum of the series that have this name and these labels, as in `name label="value"`.
    async fn sum(&self, query: &str) -> Option<f64> {
        let (name, labels) = query.split_once(' ').unwrap_or((query, ""));
        let (start, text) = (format!("inferry_{name}"), self.get("/metrics").await.1);
        let lines = text.lines().filter(|line| {
            line.strip_prefix(&start).is_some_and(|rest| rest.starts_with(['{', ' ']))
        });
        let lines = lines.filter(|line| labels.split(' ').all(|label| line.contains(label)));
        lines
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .reduce(|a: f64, b| a + b)
    }

    async fn shows(&self, expected: &[(&str, u32)]) {
        for &(query, value) in expected {
            let has_value = async || self.sum(query).await.filter(|sum| *sum == f64::from(value));
            eventually(&format!("{query} to be {value}"), has_value).await;
        }
    }
}
