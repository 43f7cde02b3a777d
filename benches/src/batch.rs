//! Batches: how they scale, how full they keep an engine, and what they cost a live job.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use inferry_local::NatsServer;
use inferry_testkit::{Bus, Process};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::Bench;
use crate::caller::{Address, Caller, chat, question};
use crate::engine::{Behaviour, Engine};
use crate::report::{Sample, figure, print_head, print_row};
use crate::usage::Usage;

const SLOTS: usize = 256;
const SHORT_TOKENS: u32 = 4;
const PACE_MS: u64 = 20;
const LIVE_JOBS: usize = 200;
const WATCH_FOR: Duration = Duration::from_secs(20);

struct Fleet {
    worker: Process,
    bus: Bus,
    engine: Engine,
    folder: tempfile::TempDir,
}

pub async fn run(bench: &Bench) -> anyhow::Result<()> {
    let columns =
        ["Rows", "Seconds", "Rows a second", "Submitter", "Worker", "nats-server", "Load"];
    print_head("A batch on an instant engine: CPU a row, and peak memory", &columns);
    for rows in [100_000, 1_000_000] {
        scale(bench, rows).await?;
    }
    let columns = ["Batch", "Slots in use", "First token, median", "99th percentile", "Load"];
    print_head("Live jobs on a paced engine", &columns);
    for share in [None, Some("100"), Some("90")] {
        beside_live_jobs(bench, share).await?;
    }
    Ok(())
}

async fn scale(bench: &Bench, rows: usize) -> anyhow::Result<()> {
    let fleet = Fleet::start(bench, 0, "100").await?;
    let (started, mut submitter) = fleet.run_batch(bench, rows, |_| SHORT_TOKENS)?;
    // An ended process has no figures, so the last that were seen must do.
    let (id, mut used) = (submitter.id(), None);
    let status = loop {
        used = Usage::of(id).ok().or(used);
        if let Ok(status) = tokio::time::timeout(Duration::from_millis(50), submitter.exit()).await
        {
            break status;
        }
    };
    let seconds = started.elapsed().as_secs_f64();
    ensure!(status.success(), "the batch failed: {}", submitter.stderr());
    ensure!(fleet.engine.take_notes().calls == rows, "not one engine call for each row");
    let mut count = 0;
    for line in BufReader::new(File::open(fleet.path("out"))?).lines() {
        let line: Value = serde_json::from_str(&line?)?;
        ensure!(line["custom_id"] == count && line["error"].is_null(), "a wrong line: {line}");
        count += 1;
    }
    ensure!(count == rows, "the output has {count} rows");

    let cost = |usage: Usage| {
        let micros = usage.cpu.as_secs_f64() * 1e6 / rows as f64;
        format!("{} µs, {} MiB", figure(micros), figure(usage.peak_mib))
    };
    print_row(&[
        rows.to_string(),
        figure(seconds),
        figure(rows as f64 / seconds),
        cost(used.context("the submitter was never seen")?),
        cost(Usage::of(fleet.worker.id())?),
        cost(Usage::of(fleet.bus.server.process_id().context("nats-server ended")?)?),
        load_average()?,
    ]);
    Ok(())
}

async fn beside_live_jobs(bench: &Bench, share: Option<&str>) -> anyhow::Result<()> {
    let fleet = Fleet::start(bench, PACE_MS, share.unwrap_or("100")).await?;
    let (mut in_use, mut submitter) = (Sample::default(), None);
    if share.is_some() {
        // Answers of 50 to 149 tokens, and more of them than will be run.
        submitter = Some(fleet.run_batch(bench, 20_000, |row| 50 + row as u32 * 37 % 100)?);
        while fleet.engine.running() == 0 {
            sleep(Duration::from_millis(10)).await;
        }
        sleep(Duration::from_secs(3)).await;
        let watched = Instant::now();
        while watched.elapsed() < WATCH_FOR {
            in_use.0.push(fleet.engine.running() as f64 * 100.0 / SLOTS as f64);
            sleep(Duration::from_millis(3)).await;
        }
    }

    let caller = Caller::connect(&Address::Nats(fleet.bus.server.url())).await?;
    let mut waits = Sample::default();
    for number in 0..LIVE_JOBS {
        // Out of step with the engine.
        sleep(Duration::from_millis(20 + number as u64 * 7 % PACE_MS)).await;
        let asked = Instant::now();
        let received = caller.stream(chat(&question(number), 1, json!({}))).await?;
        waits.0.push((received.arrivals[0].0 - asked).as_secs_f64() * 1e3);
    }
    drop(submitter);
    let mean = in_use.0.iter().fold(0.0, |sum, share| sum + share) / in_use.0.len().max(1) as f64;
    print_row(&[
        share.map_or("none".to_owned(), |share| format!("`--batch-share {share}`")),
        format!("{mean:.1}%"),
        format!("{} ms", figure(waits.median())),
        format!("{} ms", figure(waits.quantile(0.99))),
        load_average()?,
    ]);
    Ok(())
}

impl Fleet {
    async fn start(bench: &Bench, pace_ms: u64, share: &str) -> anyhow::Result<Self> {
        let engine = Engine::start(&Behaviour::paced(pace_ms), &bench.tokenizer)?;
        let bus = Bus::on(NatsServer::with_jetstream(None).await?).await;
        let (url, slots) = (format!("http://{}", engine.address), SLOTS.to_string());
        let flags = ["--engine", &url, "--max-concurrency", &slots, "--batch-share", share];
        let worker = bus.worker(&bench.args.inferry, &flags).await;
        Ok(Self { worker, bus, engine, folder: tempfile::tempdir()? })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes the input, and returns when `batch run` was started on it.
    fn run_batch(
        &self,
        bench: &Bench,
        rows: usize,
        tokens: fn(usize) -> u32,
    ) -> anyhow::Result<(Instant, Process)> {
        let mut input = BufWriter::new(File::create(self.path("in"))?);
        for row in 0..rows {
            let body = chat(&question(row), tokens(row), json!({}));
            let url = "/v1/chat/completions";
            writeln!(
                input,
                "{}",
                json!({"custom_id": row, "method": "POST", "url": url, "body": body})
            )?;
        }
        input.flush()?;
        let mut command = tokio::process::Command::new(&bench.args.inferry);
        command.args(["batch", "run", "--nats", &self.bus.server.url()]);
        command.arg(self.path("in")).arg("--output").arg(self.path("out"));
        Ok((Instant::now(), Process::from_command(&mut command)))
    }
}

/// Over the last minute. It counts the benchmark's own processes too.
fn load_average() -> anyhow::Result<String> {
    Ok(std::fs::read_to_string("/proc/loadavg")?.split(' ').next().unwrap_or_default().to_owned())
}
