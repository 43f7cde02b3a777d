//! Runs the same loads through inferry and through SMG, in turns, on the same kind of paced engine.

mod affinity;
mod batch;
mod cache;
mod caller;
mod costs;
mod engine;
mod events;
mod floor;
mod latency;
mod prose;
mod report;
mod scale;
mod subject;
mod tenants;
mod trace;
mod usage;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::{Parser, ValueEnum, value_parser};
use tokio::sync::oneshot;

use report::Comparison;

/// As in inferry, for the floor.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A round that takes longer has hung.
const ROUND_TIMEOUT: Duration = Duration::from_secs(300);

/// Measures everything between caller and engine, on the loopback address. Linux only.
#[derive(Parser)]
struct Args {
    /// What to run [default: all]
    parts: Vec<Part>,
    /// The inferry binary
    #[arg(long)]
    inferry: String,
    /// The smg program
    #[arg(long)]
    smg: PathBuf,
    /// How often to run each load
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..=20))]
    rounds: u64,
    /// Print each round's cost for each process, on standard error
    #[arg(long)]
    details: bool,
    /// Chat traffic in Mooncake's format, for the part `trace`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Draw the costs into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// CPU and memory for 256 streams, for each kind of caller, and for a bare relay
    Tokens,
    /// CPU for 128 streams with top-5 logprobs
    Logprobs,
    /// CPU for 32 KB prompts, new and growing
    Prompts,
    /// The latency of one-token jobs
    Jobs,
    /// CPU for a job on one worker and on eight
    Workers,
    /// The tokens a second that one core carries
    Rate,
    /// The latency of a token, also beside 1 MB prompts
    Latency,
    /// CPU and memory at ten times each usual size
    Tenfold,
    /// 10,000 streams on one worker
    Open,
    /// Cached tokens and balance on four engines
    Affinity,
    /// Cached tokens with and without the engines' cache events
    Events,
    /// Cached tokens on eight engines, for the traffic of --trace. One round
    Trace,
    /// Batches of 100,000 and 1,000,000 rows, and live jobs beside a batch. One round
    Batch,
    /// Huge and dense bodies beside other callers. One round
    Inputs,
    /// Four minutes of a tenant that wants more than its tokens_per_minute. One round
    Quota,
}

struct Bench {
    args: Args,
    /// The folder of the model's files.
    tokenizer: String,
    /// Has the tenant that all callers belong to.
    policy: tempfile::NamedTempFile,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    if let [_, argument, nats, engine, tokenizer] = &Vec::from_iter(std::env::args())[..]
        && argument == floor::ARGUMENT
    {
        return floor::serve(nats, engine, tokenizer).await;
    }
    let args = Args::parse();
    let folder = inferry_testkit::folder_of(&inferry_testkit::smollm2_files().await);
    let tokenizer = folder.path().to_str().context("the temporary folder's name")?.to_owned();
    let policy = tempfile::NamedTempFile::new()?;
    std::fs::write(&policy, caller::policy())?;
    let bench = Bench { args, tokenizer, policy };
    let Args { parts, rounds, plot, .. } = &bench.args;

    let mut comparisons = Vec::new();
    for part in Part::value_variants().iter().filter(|it| parts.is_empty() || parts.contains(it)) {
        // The parts that have only one round take as long as three.
        let limit = ROUND_TIMEOUT * (*rounds).max(3) as u32;
        for comparison in tokio::time::timeout(limit, run(&bench, *part)).await?? {
            if comparisons.is_empty() {
                report::print_head("Beside SMG", &Comparison::COLUMNS);
            }
            comparison.print();
            comparisons.push(comparison);
        }
    }
    if let Some(path) = plot {
        std::fs::write(path, report::plot(&comparisons)?)
            .with_context(|| format!("--plot {path:?}"))?;
    }
    Ok(())
}

/// A part either adds rows to the first table, or prints its own.
async fn run(bench: &Bench, part: Part) -> anyhow::Result<Vec<Comparison>> {
    match part {
        Part::Tokens => return costs::tokens(bench).await,
        Part::Logprobs => return costs::logprobs(bench).await,
        Part::Prompts => return costs::prompts(bench).await,
        Part::Jobs => return costs::jobs(bench).await,
        Part::Workers => return costs::workers(bench).await,
        Part::Rate => scale::rate(bench).await?,
        Part::Latency => latency::run(bench).await?,
        Part::Tenfold => scale::tenfold(bench).await?,
        Part::Open => scale::open_streams(bench).await?,
        Part::Affinity => affinity::run(bench).await?,
        Part::Events => events::run(bench).await?,
        Part::Trace => match &bench.args.trace {
            Some(path) => trace::run(bench, path).await?,
            None => eprintln!("The part `trace` needs --trace FILE, and is left out."),
        },
        Part::Batch => batch::run(bench).await?,
        Part::Inputs => tenants::inputs(bench).await?,
        Part::Quota => tenants::quota(bench).await?,
    }
    Ok(Vec::new())
}

fn on_own_thread(
    work: impl AsyncFnOnce() -> anyhow::Result<()> + Send + 'static,
) -> oneshot::Receiver<anyhow::Result<()>> {
    let (sender, outcome) = oneshot::channel();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        sender.send(runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(work())))
    });
    outcome
}
