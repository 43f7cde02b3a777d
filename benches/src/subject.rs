//! What is measured: the processes between caller and engine, all on the loopback address.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::Context;
use inferry_local::NatsServer;
use inferry_testkit::{Bus, Process};
use serde_json::json;

use crate::Bench;
use crate::caller::{Address, Caller, chat, question};
use crate::engine::{Behaviour, Engine};
use crate::usage::Usage;

const START_TIMEOUT: Duration = Duration::from_secs(60);

const METRICS: [&str; 2] = ["--metrics", "127.0.0.1:0"];

#[derive(Clone, Copy)]
pub enum Kind {
    /// Without gateways, it is called over NATS. The workers share the engines evenly.
    Inferry {
        workers: usize,
        gateways: usize,
        flags: &'static [&'static str],
    },
    Smg {
        gateways: usize,
        flags: &'static [&'static str],
    },
    /// One worker, called without the client crate.
    Plain,
    /// A bare relay in its place.
    Floor,
}

impl Kind {
    pub const NATS: Self = Self::Inferry { workers: 1, gateways: 0, flags: &[] };
    pub const HTTP: Self = Self::Inferry { workers: 1, gateways: 1, flags: &[] };
    pub const SMG: Self = Self::Smg { gateways: 1, flags: &["--policy", "round_robin"] };
}

pub struct Subject {
    /// One for each way in.
    pub callers: Vec<Caller>,
    pub addresses: Vec<Address>,
    processes: Vec<(&'static str, Process)>,
    nats: Option<NatsServer>,
    pub engines: Vec<Engine>,
}

impl Subject {
    /// Starts it on engines of its own, and waits until it answers.
    pub async fn start(
        bench: &Bench,
        kind: Kind,
        behaviour: &Behaviour,
        engines: usize,
    ) -> anyhow::Result<Self> {
        let engines = (0..engines).map(|_| Engine::start(behaviour, &bench.tokenizer));
        let (callers, addresses, processes, nats) = Default::default();
        let mut subject = Self {
            callers,
            addresses,
            processes,
            nats,
            engines: engines.collect::<Result<_, _>>()?,
        };
        match kind {
            Kind::Inferry { workers, gateways, flags } => {
                subject.add_inferry(bench, workers, gateways, flags).await?;
            }
            Kind::Plain => subject.add_inferry(bench, 1, 0, &[]).await?,
            Kind::Floor => subject.add_floor(bench).await?,
            Kind::Smg { gateways, flags } => {
                (0..gateways).try_for_each(|_| subject.add_smg(bench, flags))?;
            }
        }
        if let (Kind::Plain | Kind::Floor, Some(nats)) = (kind, &subject.nats) {
            subject.addresses = vec![Address::Plain(nats.url())];
        }
        for address in &subject.addresses {
            let caller = Caller::connect(address).await?;
            subject.wait_for(&caller).await?;
            subject.callers.push(caller);
        }
        Ok(subject)
    }

    async fn add_inferry(
        &mut self,
        bench: &Bench,
        workers: usize,
        gateways: usize,
        flags: &[&str],
    ) -> anyhow::Result<()> {
        let (bus, program) = (Bus::start().await, &bench.args.inferry);
        let url = bus.server.url();
        let policy = ["--policy", bench.policy.path().to_str().context("the policy's name")?];
        for engines in self.engines.chunks(self.engines.len() / workers) {
            let engines = Vec::from_iter(engines.iter().map(|it| format!("http://{}", it.address)));
            let usual = ["--engine", &engines.join(","), "--tokenizer", &bench.tokenizer];
            let defaults = [["--max-concurrency", "10000"], policy].into_iter();
            let defaults = Vec::from_iter(defaults.filter(|it| !flags.contains(&it[0])).flatten());
            let flags = [&usual, flags, &defaults, &METRICS].concat();
            self.processes.push(("worker", bus.worker(program, &flags).await));
        }
        for _ in 0..gateways {
            let address = format!("127.0.0.1:{}", free_port()?);
            let flags = [&["gateway", "--nats", &url, "--listen", &address][..], &policy, &METRICS]
                .concat();
            self.processes.push(("gateway", Process::spawn(program, &flags)));
            self.addresses.push(Address::Http(format!("http://{address}")));
        }
        self.addresses.extend((gateways == 0).then_some(Address::Nats(url)));
        self.nats = Some(bus.server);
        Ok(())
    }

    async fn add_floor(&mut self, bench: &Bench) -> anyhow::Result<()> {
        let (server, engine) =
            (Bus::start().await.server, format!("http://{}", self.engines[0].address));
        let mut command = tokio::process::Command::new(std::env::current_exe()?);
        command.args([crate::floor::ARGUMENT, &server.url(), &engine, &bench.tokenizer]);
        self.processes.push(("relay", Process::from_command(&mut command)));
        self.nats = Some(server);
        Ok(())
    }

    fn add_smg(&mut self, bench: &Bench, flags: &[&str]) -> anyhow::Result<()> {
        let (port, metrics_port) = (free_port()?, free_port()?);
        let process = Process::from_command(
            tokio::process::Command::new(&bench.args.smg)
                .args(["launch", "--host", "127.0.0.1", "--port", &port])
                .args(["--prometheus-host", "127.0.0.1", "--prometheus-port", &metrics_port])
                .args(["--tokenizer-path", &bench.tokenizer])
                .args(flags)
                .arg("--worker-urls")
                .args(self.engines.iter().map(|engine| format!("grpc://{}", engine.address))),
        );
        self.processes.push(("smg", process));
        self.addresses.push(Address::Http(format!("http://127.0.0.1:{port}")));
        Ok(())
    }

    async fn wait_for(&self, caller: &Caller) -> anyhow::Result<()> {
        let (probe, started) =
            (|| caller.stream(chat(&question(0), 20, json!({}))), Instant::now());
        while let Err(error) = tokio::time::timeout(START_TIMEOUT, probe()).await? {
            if started.elapsed() > START_TIMEOUT {
                let logs = self.processes.iter().map(|(_, it)| it.stdout() + &it.stderr());
                return Err(error.context(format!("no answer:\n{}", String::from_iter(logs))));
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Ok(())
    }

    /// The way in that passes any gateway by.
    pub fn bus(&self) -> anyhow::Result<Address> {
        Ok(Address::Nats(self.nats.as_ref().context("there is no NATS server")?.url()))
    }

    /// Runs `work`, and tells what each process used for it.
    pub async fn measure<T>(
        &self,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<(T, Vec<(&'static str, Usage)>)> {
        let mut ids = Vec::from_iter(self.processes.iter().map(|(name, it)| (*name, it.id())));
        if let Some(nats) = &self.nats {
            ids.push(("nats-server", nats.process_id().context("nats-server ended")?));
        }
        let before: Vec<_> = ids.iter().map(|(_, id)| Usage::of(*id)).collect::<Result<_, _>>()?;
        self.engines.iter().for_each(|engine| drop(engine.take_notes()));
        let outcome = work.await?;
        let used = |((name, id), before): ((_, _), Usage)| {
            let after = Usage::of(id)?;
            Ok((name, Usage { cpu: after.cpu - before.cpu, ..after }))
        };
        Ok((outcome, ids.into_iter().zip(before).map(used).collect::<anyhow::Result<_>>()?))
    }
}

fn free_port() -> std::io::Result<String> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string())
}
