//! What is measured: the processes between caller and engine, all on the loopback address.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use inferry_client::Client;
use inferry_local::NatsServer;
use inferry_testkit::{Bus, Process};

use crate::load::{Caller, Load};
use crate::usage::Usage;

const START_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Subject {
    pub caller: Caller,
    name: &'static str,
    process: Process,
    nats: Option<NatsServer>,
}

impl Subject {
    pub async fn inferry(program: &str, engine: SocketAddr, tokenizer: &str, slots: u32) -> Self {
        let bus = Bus::start().await;
        let (engine, slots) = (format!("http://{engine}"), slots.to_string());
        let flags = ["--engine", &engine, "--tokenizer", tokenizer, "--max-concurrency", &slots];
        let process = bus.worker(program, &flags).await;
        let caller = Caller::Nats(Client::new(bus.nats));
        Self { caller, name: "worker", process, nats: Some(bus.server) }
    }

    pub async fn smg(program: &Path, engine: SocketAddr, tokenizer: &str) -> anyhow::Result<Self> {
        let (port, metrics_port) = (free_port()?, free_port()?);
        let process = Process::from_command(
            tokio::process::Command::new(program)
                .args(["launch", "--host", "127.0.0.1", "--port", &port])
                .args(["--prometheus-host", "127.0.0.1", "--prometheus-port", &metrics_port])
                .args(["--worker-urls", &format!("grpc://{engine}"), "--policy", "round_robin"])
                .args(["--tokenizer-path", tokenizer]),
        );
        let client = reqwest::Client::builder().no_proxy().build()?;
        let caller =
            Caller::Http { client, url: format!("http://127.0.0.1:{port}/v1/chat/completions") };

        let (probe, started) = (Load { streams: 1, tokens: 2, top_logprobs: None }, Instant::now());
        while let Err(error) = tokio::time::timeout(START_TIMEOUT, probe.run(&caller)).await? {
            if started.elapsed() > START_TIMEOUT {
                let log = process.stdout() + &process.stderr();
                return Err(error.context(format!("SMG did not start:\n{log}")));
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Ok(Self { caller, name: "smg", process, nats: None })
    }

    pub fn usage(&self) -> anyhow::Result<Vec<(&'static str, Usage)>> {
        let mut usage = vec![(self.name, Usage::of(self.process.id())?)];
        if let Some(nats) = &self.nats {
            usage
                .push(("nats-server", Usage::of(nats.process_id().context("nats-server ended")?)?));
        }
        Ok(usage)
    }
}

fn free_port() -> std::io::Result<String> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string())
}
