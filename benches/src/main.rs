//! Runs one load through inferry and through SMG, in turns, on the same paced engine.

mod engine;
mod load;
mod subject;
mod usage;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::{Parser, value_parser};

use engine::Pace;
use load::Load;
use subject::Subject;

/// Reports CPU per token and peak memory of everything between caller and engine. Linux only.
#[derive(Parser)]
struct Args {
    /// The inferry binary
    #[arg(long)]
    inferry: String,
    /// The smg program; without it, inferry runs alone
    #[arg(long)]
    smg: Option<PathBuf>,
    /// Chats at once
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u32).range(1..=10_000))]
    streams: u32,
    /// Tokens in each answer
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(1..=8000))]
    tokens: u32,
    /// Milliseconds between a stream's tokens
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u64).range(1..=1000))]
    interval_ms: u64,
    /// Give each stream a clock of its own, so that tokens don't come in batches
    #[arg(long)]
    staggered: bool,
    /// Ask for logprobs with this many alternatives
    #[arg(long, value_parser = value_parser!(u32).range(0..=20))]
    top_logprobs: Option<u32>,
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=20))]
    rounds: u32,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let pace =
        Pace { interval: Duration::from_millis(args.interval_ms), staggered: args.staggered };
    let load = Load { streams: args.streams, tokens: args.tokens, top_logprobs: args.top_logprobs };
    let tokenizer = inferry_testkit::folder_of(&inferry_testkit::smollm2_files().await);
    let tokenizer = tokenizer.path().to_str().context("the temporary folder's name")?;
    let engine = engine::start(pace, tokenizer).await?;

    let mut subjects = vec![Subject::inferry(&args.inferry, engine, tokenizer, args.streams).await];
    if let Some(smg) = &args.smg {
        subjects.push(Subject::smg(smg, engine, tokenizer).await?);
    }
    let patience = pace.interval * args.tokens * 10 + Duration::from_secs(60);
    let tokens = f64::from(load.streams) * f64::from(load.tokens);
    let mut costs = vec![Vec::new(); subjects.len()];
    let mut expected_text = None;

    println!("round  process      µs/token  peak MiB  seconds");
    for round in 1..=args.rounds {
        for (subject, costs) in subjects.iter().zip(&mut costs) {
            tokio::time::timeout(patience, Load { tokens: 20, ..load }.run(&subject.caller))
                .await??;
            let (before, started) = (subject.usage()?, Instant::now());
            let text = tokio::time::timeout(patience, load.run(&subject.caller)).await??;
            let seconds = started.elapsed().as_secs_f64();
            ensure!(*expected_text.get_or_insert(text.clone()) == text, "the answers differ");

            let mut total = 0.0;
            for ((name, after), (_, before)) in subject.usage()?.into_iter().zip(before) {
                let micros = (after.cpu - before.cpu).as_secs_f64() * 1e6 / tokens;
                let mebibytes = after.peak_kib / 1024;
                println!("{round:>5}  {name:<12} {micros:>8.1}  {mebibytes:>8}  {seconds:>7.1}");
                total += micros;
            }
            costs.push(total);
        }
    }

    let medians: Vec<f64> = costs.into_iter().map(median).collect();
    println!("\nworker and nats-server: {:.1} µs a token (median)", medians[0]);
    if let [ours, theirs] = medians[..] {
        println!("SMG: {theirs:.1} µs a token, so inferry costs {:.2} of that", ours / theirs);
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
