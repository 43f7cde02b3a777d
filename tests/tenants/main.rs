//! Tenants that share a fleet of real processes.

#![cfg(test)]

mod identity;
mod limits;
mod shares;
mod usage;

use std::time::Duration;

use async_nats::HeaderMap;
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, future};
use inferry_local::NatsServer;
use inferry_proto::vllm_smg::ModelInfo;
use inferry_testkit::{Bus, Call, Inbox, Process, Script, ScriptedEngine, Toy, in_time};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::Instant;

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
const MODEL: &str = "acme/toy";
const JOBS: &str = "llm.v1.completion.acme/toy";

/// All workers call one engine, which so sees every slot of the fleet.
struct Fleet {
    bus: Bus,
    engine: ScriptedEngine,
    workers: Vec<Process>,
    folder: tempfile::TempDir,
}

struct Gateway {
    process: Process,
    address: String,
    http: reqwest::Client,
}

/// One engine call. Its prompt names its tenant.
struct Served {
    prompt: String,
    began: Instant,
    ended: Instant,
}

impl Fleet {
    /// With no policy file if `policy` is empty.
    async fn start(policy: &str, workers: usize, slots: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = ["--jetstream", "--store_dir", folder.path().to_str().unwrap()];
        let bus = Bus::on(NatsServer::start(None, &store).await.unwrap()).await;
        let mut fleet = Self { bus, engine: engine(), workers: Vec::new(), folder };
        fleet.write("policy.toml", policy);
        for _ in 0..workers {
            fleet.add_worker(slots).await;
        }
        fleet
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.folder.path().join(name), text).unwrap();
    }

    /// `line` is split at spaces.
    fn run(&self, line: &str) -> Process {
        let mut command = Command::new(INFERRY);
        command.args(line.split(' ')).env("INFERRY_NATS", self.bus.server.url());
        if self.folder.path().join("policy.toml").metadata().unwrap().len() > 0 {
            command.env("INFERRY_POLICY", "policy.toml");
        }
        Process::from_command(command.current_dir(&self.folder))
    }

    async fn output(&self, line: &str) -> String {
        let mut process = self.run(line);
        assert!(process.exit().await.success(), "{line}: {}", process.stderr());
        process.stdout()
    }

    /// Returns once all workers know each other.
    async fn add_worker(&mut self, slots: usize) {
        let flags =
            "--publish-usage --metrics 127.0.0.1:0 --log info,inferry_worker::placement=debug";
        let engine = self.engine.url();
        let mut worker =
            self.run(&format!("worker --engine {engine} --max-concurrency {slots} {flags}"));
        self.bus.reach(&mut worker).await;
        self.workers.push(worker);
        let peers = self.workers.len() - 1;
        for worker in &mut self.workers {
            worker.logged_times("met a worker", peers).await;
        }
    }

    async fn gateway(&self) -> Gateway {
        let mut process = self.run("gateway --listen 127.0.0.1:0");
        let address = process.logged_after("listening at http://").await;
        process.logged("ready").await;
        Gateway { process, address, http: http() }
    }

    /// A completion whose prompt is its tenant's name, with these further fields.
    async fn send(&self, tenant: &str, fields: Value) -> Inbox {
        let mut job = json!({"prompt": tenant});
        job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        Inbox::with_headers(&self.bus.nats, JOBS, naming(tenant), job.to_string()).await
    }

    /// A job that waits shows itself by its first ping.
    async fn queue(&self, tenant: &str, count: usize) -> Vec<Inbox> {
        let waiting = async |_| {
            let mut inbox = self.send(tenant, json!({"stream": true})).await;
            assert_eq!(inbox.any_frame().await["type"], "ping");
            inbox
        };
        future::join_all((0..count).map(waiting)).await
    }

    /// Keeps so many of a tenant's jobs in the fleet, for ever.
    async fn flood(&self, tenant: &str, jobs: usize, fields: Value) {
        let caller = async |_| {
            loop {
                let reply = self.send(tenant, fields.clone()).await.frame().await;
                assert_eq!(reply["type"], "result", "{reply}");
            }
        };
        future::join_all((0..jobs).map(caller)).await;
    }

    /// Answers so many calls, each after about 100 ms, while `load` runs.
    async fn serve(&self, calls: usize, load: impl Future) -> Vec<Served> {
        let answer = async |call: Call, number: u64| {
            let (prompt, began) = (prompt(&call), Instant::now());
            let _ =
                tokio::time::timeout(Duration::from_millis(70 + number * 37 % 60), call.aborted())
                    .await;
            let ended = Instant::now();
            call.answer(&[97], "stop");
            Served { prompt, began, ended }
        };
        let (mut running, mut served, mut number) = (FuturesUnordered::new(), Vec::new(), 0);
        let mut load = std::pin::pin!(load);
        while served.len() < calls {
            number += 1;
            tokio::select! {
                _ = &mut load => panic!("the load has ended"),
                call = self.engine.next_call() => running.push(answer(call, number)),
                Some(call) = running.next() => served.push(call),
            }
        }
        served
    }

    /// Whose the engine's next call is. It ends at once, with one token.
    async fn answer_next(&self) -> String {
        let call = self.engine.next_call().await;
        let prompt = prompt(&call);
        call.answer(&[97], "stop");
        prompt
    }

    async fn records(&self) -> Records {
        Records(self.bus.nats.subscribe("llm.usage.v1.>").await.unwrap())
    }
}

struct Records(async_nats::Subscriber);

impl Records {
    async fn next(&mut self) -> Value {
        let message = in_time("a usage record", self.0.next()).await.unwrap();
        serde_json::from_slice(&message.payload).unwrap()
    }
}

impl Gateway {
    async fn call(&self, request: reqwest::RequestBuilder, key: &str) -> (u16, Value) {
        let response = in_time("a response", request.bearer_auth(key).send()).await.unwrap();
        let status = response.status().as_u16();
        (status, serde_json::from_slice(&response.bytes().await.unwrap()).unwrap())
    }

    fn completion(&self, prompt: &str) -> reqwest::RequestBuilder {
        let body = json!({"model": MODEL, "prompt": prompt}).to_string();
        self.http.post(format!("http://{}/v1/completions", self.address)).body(body)
    }
}

fn engine() -> ScriptedEngine {
    let info = ModelInfo {
        served_model_name: MODEL.to_owned(),
        max_context_length: 4096,
        eos_token_ids: vec![Toy::EOS.cast_signed()],
        ..ModelInfo::default()
    };
    let tokenizer = Some(Toy::byte_level(&[]).files());
    ScriptedEngine::start(Script { tokenizer, ..Script::new(info) })
}

fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

fn naming(tenant: &str) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert("Inferry-Tenant", tenant);
    headers
}

fn prompt(call: &Call) -> String {
    call.prompt().iter().filter_map(|&id| char::from_u32(id)).collect()
}

/// A new key of the tenant, and its table for a policy.
async fn key(tenant: &str) -> (String, String) {
    let mut process = Process::spawn(INFERRY, &["key", tenant]);
    assert!(process.exit().await.success());
    let output = process.stdout();
    let (key, table) = output.split_once('\n').unwrap();
    (key.to_owned(), table.to_owned())
}

/// So many batch rows, each with this prompt.
fn rows(prompt: &str, ids: std::ops::Range<usize>) -> String {
    let body = json!({"model": MODEL, "prompt": prompt});
    let row = |id: usize| json!({"custom_id": id.to_string(), "method": "POST", "url": "/v1/completions", "body": body});
    ids.map(|id| format!("{}\n", row(id))).collect()
}
