use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::ensure;
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use inferry_batch::{Input, Options, Output, Progress, Submission, Unfinished, Unserved};
use inferry_client::Client;
use inferry_schemas::Tenant;
use inferry_store::{BatchId, Store};
use jiff::{Span, SpanRelativeTo, Unit};

use crate::batch_report as report;
use crate::bus::Bus;
use crate::signals::{INTERRUPTED, Signals};
use crate::terminal::{self, note};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a file of OpenAI batch rows and write their results. The same command again resumes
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
pub struct Source {
    /// A JSONL file in OpenAI's batch format, gzipped or not; `-` is standard input
    #[arg(value_name = "IN")]
    input: PathBuf,
    #[command(flatten)]
    bus: Bus,
    /// Whose batch it is [default: default]
    #[arg(long, env = "INFERRY_TENANT", value_name = "NAME")]
    tenant: Option<Tenant>,
    /// Only check the file, which needs no NATS server
    #[arg(long, env = "INFERRY_CHECK", value_parser = BoolishValueParser::new())]
    check: bool,
    /// Run again the rows that failed or were cancelled
    #[arg(long, env = "INFERRY_RETRY_FAILED", value_parser = BoolishValueParser::new())]
    retry_failed: bool,
    /// What to do if no worker serves a row's model
    #[arg(long, env = "INFERRY_IF_UNSERVED", value_name = "ACTION", default_value = "stop")]
    #[arg(value_parser = PossibleValuesParser::new(["stop", "wait", "fail"]).map(unserved))]
    if_unserved: Unserved,
    /// How many servers of a NATS cluster keep a copy [default: 1]
    #[arg(long, env = "INFERRY_REPLICAS", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=5))]
    replicas: Option<u8>,
    /// Delete the batch this long after its last write, such as 12h or 7d [default: forever]
    #[arg(long, env = "INFERRY_RETENTION", value_name = "TIME", value_parser = retention)]
    retention: Option<Retention>,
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

#[derive(Clone, Copy)]
struct Retention(Option<u64>);

fn retention(text: &str) -> Result<Retention, &'static str> {
    let seconds = |span: Span| span.total((Unit::Second, SpanRelativeTo::days_are_24_hours())).ok();
    match text.parse().ok().and_then(seconds) {
        Some(seconds @ 1.0..) => Ok(Retention(Some(seconds as u64))),
        _ if text == "forever" => Ok(Retention(None)),
        _ => Err("use a time such as 90m, 12h, 7d or 2w, or `forever`"),
    }
}

fn unserved(action: String) -> Unserved {
    match action.as_str() {
        "wait" => Unserved::Wait,
        "fail" => Unserved::Fail,
        _ => Unserved::Stop,
    }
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
            let (output, (_, store)) = (Output::new(&output)?, connect(&bus).await?);
            let results = async {
                let summary =
                    inferry_batch::results(&store, &id, &output, unfinished, &progress).await?;
                progress.clear();
                Ok(report::summary(&summary, &output, started.elapsed()))
            };
            return until_signal(results, &progress).await;
        }
        Command::Status { id, view } => {
            report::status(&connect(&view.bus).await?.1.open(&id).await?, view.json).await?;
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

impl Source {
    fn read(&self, output: Option<&Output>) -> anyhow::Result<Input> {
        let is_typed = self.input == Path::new("-") && std::io::stdin().is_terminal();
        ensure!(!is_typed, "name a file, or pipe one in");
        let input = Input::read(&self.input, output)?;
        report::faults(&input);
        Ok(input)
    }

    async fn with_submission(
        &self,
        input: &Input,
        progress: &Progress,
        work: impl AsyncFnOnce(Submission<'_>) -> anyhow::Result<ExitCode>,
    ) -> anyhow::Result<ExitCode> {
        let (client, store) = connect(&self.bus).await?;
        let client = client.with_tenant(self.tenant.clone().unwrap_or_default());
        let options = Options {
            tenant: self.tenant.clone(),
            replicas: self.replicas,
            retention_seconds: self.retention.map(|retention| retention.0),
            retry_failed: self.retry_failed,
            unserved: self.if_unserved,
        };
        let submission =
            Submission { client: &client, store: &store, input, options: &options, progress };
        until_signal(work(submission), progress).await
    }
}

async fn connect(bus: &Bus) -> anyhow::Result<(Client, Store)> {
    let client = bus.connect().await?;
    let store = Store::new(client.nats().clone(), bus.subjects.clone());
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
