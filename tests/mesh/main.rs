//! A fleet's daily work on the topologies in `deploy/nats/topologies`.

#![cfg(test)]

mod engines;
mod maintenance;
mod names;
mod operator;
mod sites;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use inferry_local::NatsServer;
use inferry_testkit::{Bus, PacedEngine, Process, in_time, signal, spare_port};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
const MODEL: &str = PacedEngine::MODEL;

/// A server on one of the shipped files, with these variables before it and `more` after it.
struct Server {
    bus: Bus,
    folder: tempfile::TempDir,
}

impl Server {
    async fn start(file: &str, variables: &str, more: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = format!("{}/deploy/nats/topologies/{file}.conf", env!("CARGO_MANIFEST_DIR"));
        let config = [variables, &std::fs::read_to_string(path).unwrap(), more].join("\n");
        std::fs::write(folder.path().join("nats.conf"), config).unwrap();
        Self::on(spare_port(), folder).await
    }

    async fn on(port: u16, folder: tempfile::TempDir) -> Self {
        let (config, store) = (folder.path().join("nats.conf"), folder.path().to_str().unwrap());
        let flags = ["--config", config.to_str().unwrap(), "--store_dir", store];
        let started = async {
            loop {
                match NatsServer::start(Some(port), &flags).await {
                    Ok(server) => return server,
                    Err(error) => assert!(error.to_string().contains("in use"), "{error}"),
                }
            }
        };
        Self { bus: Bus::on(in_time("a server", started).await).await, folder }
    }

    fn signal(&self, name: &str) {
        signal(self.bus.server.process_id().unwrap(), name);
    }
}

/// A hub, and what its leaf nodes' `HUB` is.
async fn hub(more: &str) -> (Server, u16) {
    let port = spare_port();
    (Server::start("hub", &format!("LEAF_LISTEN: \"127.0.0.1:{port}\""), more).await, port)
}

async fn leaf(name: &str, hub: u16, more: &str) -> Server {
    Server::start("leaf", &format!("NAME: {name}\nHUB: \"nats://127.0.0.1:{hub}\""), more).await
}

async fn worker(bus: &Bus, engine: &PacedEngine, flags: &str) -> Process {
    let line = format!("--engine {} {flags}", engine.url());
    bus.worker(INFERRY, &Vec::from_iter(line.split_whitespace())).await
}

/// Its exit status, and all that it has printed.
async fn inferry(bus: &Bus, line: &str) -> (i32, String) {
    let line = format!("{line} --nats {}", bus.server.url());
    let mut process = Process::spawn(INFERRY, &Vec::from_iter(line.split_whitespace()));
    (process.exit().await.code().unwrap(), process.stdout() + &process.stderr())
}

#[derive(Clone)]
struct Gateway {
    _process: Arc<Process>,
    client: reqwest::Client,
    address: String,
}

impl Gateway {
    async fn start(bus: &Bus, flags: &str) -> Self {
        let line = format!("gateway --nats {} --listen 127.0.0.1:0 {flags}", bus.server.url());
        let mut process = Process::spawn(INFERRY, &Vec::from_iter(line.split_whitespace()));
        let address = process.logged_after("listening at http://").await;
        process.logged("ready").await;
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { _process: process.into(), client, address }
    }

    async fn send(&self, path: &str, body: Option<Value>) -> (u16, Value) {
        let url = format!("http://{}{path}", self.address);
        let request = body
            .map_or(self.client.get(&url), |body| self.client.post(&url).body(body.to_string()));
        let response = in_time(path, request.send()).await.unwrap();
        (response.status().as_u16(), serde_json::from_str(&response.text().await.unwrap()).unwrap())
    }

    async fn complete(&self, model: &str, tokens: usize) -> (u16, Value) {
        let body =
            json!({"model": model, "prompt": "Hi", "max_tokens": tokens, "ignore_eos": true});
        self.send("/v1/completions", Some(body)).await
    }

    async fn models(&self) -> Value {
        let (_, list) = self.send("/v1/models", None).await;
        list["data"].as_array().unwrap().iter().map(|it| it["id"].clone()).collect()
    }
}

/// Callers that ask again and again. Each answer must be whole, and the same.
struct Load {
    callers: JoinSet<Vec<Value>>,
    stop: CancellationToken,
    answers: Arc<AtomicUsize>,
}

impl Load {
    fn start(gateway: &Gateway, model: &'static str, callers: usize, tokens: usize) -> Self {
        let mut load =
            Self { callers: JoinSet::new(), stop: Default::default(), answers: Arc::default() };
        for _ in 0..callers {
            let (gateway, stop, count) =
                (gateway.clone(), load.stop.clone(), Arc::clone(&load.answers));
            load.callers.spawn(async move {
                let mut answers = Vec::new();
                while !stop.is_cancelled() {
                    answers.push(gateway.complete(model, tokens).await.1);
                    count.fetch_add(1, Relaxed);
                }
                answers
            });
        }
        load
    }

    async fn more(&self, answers: usize) {
        let wanted = self.answers.load(Relaxed) + answers;
        let counted = async {
            while self.answers.load(Relaxed) < wanted {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        in_time("more answers", counted).await;
    }

    async fn finish(self) -> Vec<Value> {
        self.stop.cancel();
        let answers = self.callers.join_all().await.concat();
        for answer in &answers {
            assert!(answer["error"].is_null(), "{answer}");
            assert_eq!(answer["choices"], answers[0]["choices"]);
        }
        answers
    }
}

async fn until_listed(gateway: &Gateway, models: Value) {
    in_time("the models", async { while gateway.models().await != models {} }).await;
}
