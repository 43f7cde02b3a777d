//! The `batch` commands.

mod report;
mod source;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::builder::BoolishValueParser;
use inferry_batch::{Output, Progress, Submission, Unfinished};
use inferry_client::Client;
use inferry_store::{BatchId, Store};

use source::Source;
pub use source::seconds;

use crate::bus::Bus;
use crate::signals::{INTERRUPTED, Signals};
use crate::terminal::{self, note};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a file's rows and write their results. The same command again resumes
    ///
    /// Exits with 0 if every row succeeded, 3 if some failed, and 1 if the batch could not run.
    Run {
        #[command(flatten)]
        source: Source,
        /// The file of results, which appears when it is whole; `-` is standard output
        #[arg(short, long, env = "INFERRY_OUTPUT", value_name = "OUT")]
        #[arg(required_unless_present = "check")]
        output: Option<PathBuf>,
        /// Discard this output's batch, and run every row anew
        #[arg(long, env = "INFERRY_RESTART", value_parser = BoolishValueParser::new())]
        #[arg(conflicts_with = "retry_failed")]
        restart: bool,
    },
    /// Queue a file's rows, print the batch's id, and leave it to the workers
    Submit {
        #[command(flatten)]
        source: Source,
        /// Any text. The same file under another name is another batch
        #[arg(long, env = "INFERRY_NAME", value_name = "TEXT")]
        name: Option<String>,
    },
    /// Show how far a batch is
    Status {
        id: BatchId,
        #[command(flatten)]
        view: View,
    },
    /// Write a batch's results, in the order of its rows
    Results {
        id: BatchId,
        #[command(flatten)]
        bus: Bus,
        /// The file of results; `-` is standard output
        #[arg(short, long, env = "INFERRY_OUTPUT", value_name = "OUT", default_value = "-")]
        output: PathBuf,
        /// Write the rows that are finished now
        #[arg(long, env = "INFERRY_PARTIAL", value_parser = BoolishValueParser::new())]
        partial: bool,
        /// Wait until every row is finished
        #[arg(long, env = "INFERRY_WAIT", value_parser = BoolishValueParser::new())]
        #[arg(conflicts_with = "partial")]
        wait: bool,
    },
    /// Stop batches, and keep the results that they have
    Cancel(Batches),
    /// Show every batch, oldest first
    List(View),
    /// Stop batches, and remove their rows and results
    Delete(Batches),
}

#[derive(clap::Args)]
pub struct View {
    #[command(flatten)]
    bus: Bus,
    /// Print a line of JSON for each batch
    #[arg(long, env = "INFERRY_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

#[derive(clap::Args)]
pub struct Batches {
    #[arg(value_name = "ID", required = true)]
    ids: Vec<BatchId>,
    #[command(flatten)]
    bus: Bus,
}

pub async fn run(command: Command) -> anyhow::Result<ExitCode> {
    let (progress, started) = (Progress::new(note), Instant::now());
    match command {
        Command::Run { source, output, restart } => {
            let output = output.as_deref().map(Output::new).transpose()?;
            let input = source.read(output.as_ref())?;
            let Some(output) = output.filter(|_| !source.check) else {
                return Ok(report::check(&input));
            };
            let run = async |submission: Submission<'_>| {
                let summary = inferry_batch::run(&submission, &output, restart).await?;
                progress.clear();
                Ok(report::summary(&summary, &output, started.elapsed()))
            };
            return source.with_submission(&input, &progress, run).await;
        }
        Command::Submit { source, name } => {
            let input = source.read(None)?;
            if source.check {
                return Ok(report::check(&input));
            }
            let submit = async |submission: Submission<'_>| {
                let id = submission.submit(&name.unwrap_or_default()).await?;
                progress.clear();
                terminal::print(&format!("{id}\n"))?;
                Ok(ExitCode::SUCCESS)
            };
            return source.with_submission(&input, &progress, submit).await;
        }
        Command::Results { id, bus, output, partial, wait } => {
            let unfinished = match (partial, wait) {
                (true, _) => Unfinished::Partial,
                (_, true) => Unfinished::Wait,
                _ => Unfinished::Refuse,
            };
            let (output, (client, store)) = (Output::new(&output)?, connect(&bus).await?);
            let results = async {
                let summary =
                    inferry_batch::results((&client, &store), &id, &output, unfinished, &progress)
                        .await?;
                progress.clear();
                Ok(report::summary(&summary, &output, started.elapsed()))
            };
            return until_signal(results, &progress).await;
        }
        Command::Status { id, view } => {
            let (client, store) = connect(&view.bus).await?;
            report::status(&client, store.open(&id).await?, view.json).await?;
        }
        Command::List(view) => report::list(&connect(&view.bus).await?.1, view.json).await?,
        Command::Cancel(Batches { ids, bus }) => {
            let (client, store) = connect(&bus).await?;
            for id in ids {
                store.open(&id).await?.cancel().await?;
                note(&format!("Cancelled batch {id}."));
            }
            client.nats().flush().await?;
        }
        Command::Delete(Batches { ids, bus }) => {
            let (client, store) = connect(&bus).await?;
            for id in ids {
                store.open(&id).await?.delete().await?;
                note(&format!("Deleted batch {id}."));
            }
            client.nats().flush().await?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn connect(bus: &Bus) -> anyhow::Result<(Client, Store)> {
    let client = bus.connect().await?;
    let store = bus.store(&client)?;
    Ok((client, store))
}

async fn until_signal(
    work: impl Future<Output = anyhow::Result<ExitCode>>,
    progress: &Progress,
) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::listen()?;
    let outcome = tokio::select! {
        outcome = work => outcome,
        () = signals.next() => {
            progress.note(
                "Interrupted. The workers go on with the rows that are queued: the same command \
                 resumes, and `inferry batch cancel ID` stops them.",
            );
            Ok(ExitCode::from(INTERRUPTED))
        }
    };
    progress.clear();
    outcome
}
