//! `inferry jobs`, `cancel` and `drain`.

use std::cmp::Reverse;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::builder::BoolishValueParser;
use futures_util::StreamExt;
use inferry_worker::{OpenJob, OperatorReply, SHORT_ID_CHARS};
use tokio::time::{Instant, timeout_at};

use crate::bus::Bus;
use crate::terminal::{self, note, table};

/// Enough for a worker on another continent.
const LISTEN_FOR: Duration = Duration::from_secs(1);
const NEXT_WAIT: Duration = Duration::from_millis(200);
const LONGEST_LISTEN: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct JobsArgs {
    #[command(flatten)]
    bus: Bus,
    /// Print a line of JSON for each job
    #[arg(long, env = "INFERRY_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

#[derive(clap::Args)]
pub struct CancelArgs {
    /// A job's id, as `inferry jobs` and its answer show it
    id: String,
    #[command(flatten)]
    bus: Bus,
}

#[derive(clap::Args)]
pub struct DrainArgs {
    /// A worker's id, or as much of it as `inferry status` shows
    worker: String,
    #[command(flatten)]
    bus: Bus,
}

pub async fn jobs(args: JobsArgs) -> anyhow::Result<ExitCode> {
    let mut jobs = jobs_in(ask(&args.bus, "jobs", "").await?)?;
    jobs.sort_by_key(|job| Reverse(job.age_ms));
    let row = |job: &OpenJob| {
        let OpenJob { id, tenant, model, worker, state, .. } = job.clone();
        let [prompt, sampled] = [job.prompt_tokens, job.completion_tokens].map(|it| it.to_string());
        let worker = worker.chars().take(SHORT_ID_CHARS).collect();
        [id, tenant, model, worker, state, format!("{}s", job.age_ms / 1000), prompt, sampled]
    };
    if args.json {
        let lines = jobs.iter().map(|job| Ok(serde_json::to_string(job)? + "\n"));
        terminal::print(&lines.collect::<anyhow::Result<String>>()?)?;
    } else if jobs.is_empty() {
        note("No job runs or waits.");
    } else {
        terminal::print(&table(
            "ID TENANT MODEL WORKER STATE AGE PROMPT SAMPLED",
            jobs.iter().map(row),
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn cancel(CancelArgs { id, bus }: CancelArgs) -> anyhow::Result<ExitCode> {
    let jobs = jobs_in(ask(&bus, "cancel", &id).await?)?;
    ensure!(
        !jobs.is_empty(),
        "no worker has the job {id:?}: `inferry jobs` lists those that run or wait"
    );
    jobs.iter().for_each(|job| note(&format!("Cancelled {id:?} at worker {}.", job.worker)));
    Ok(ExitCode::SUCCESS)
}

pub async fn drain(DrainArgs { worker, bus }: DrainArgs) -> anyhow::Result<ExitCode> {
    let replies = ask(&bus, "drain", &worker).await?;
    ensure!(!replies.is_empty(), "no worker {worker:?} answers: `inferry status` lists their ids");
    for OperatorReply { worker, .. } in replies {
        note(&format!(
            "Worker {worker} takes no more jobs, and exits once it has finished its own."
        ));
    }
    Ok(ExitCode::SUCCESS)
}

fn jobs_in(replies: Vec<OperatorReply>) -> anyhow::Result<Vec<OpenJob>> {
    ensure!(
        !replies.is_empty(),
        "no worker answers: check --prefix, and that workers may subscribe to PREFIX.ops.v1.*"
    );
    Ok(replies.into_iter().flat_map(|reply| reply.jobs).collect())
}

async fn ask(bus: &Bus, verb: &str, name: &str) -> anyhow::Result<Vec<OperatorReply>> {
    let (sender, mut complaints) = tokio::sync::mpsc::unbounded_channel();
    let client = bus.connect_and_hear(move |complaint| drop(sender.send(complaint))).await?;
    let (nats, asked, mut replies) = (client.nats(), Instant::now(), Vec::new());
    let address = nats.new_inbox();
    let mut inbox = nats.subscribe(address.clone()).await?;
    nats.publish_with_reply(bus.subjects.operator(verb), address, name.to_owned().into()).await?;
    loop {
        let until = (Instant::now() + NEXT_WAIT).clamp(asked + LISTEN_FOR, asked + LONGEST_LISTEN);
        tokio::select! {
            Some(complaint) = complaints.recv() => bail!("this user is no operator: {complaint}"),
            message = timeout_at(until, inbox.next()) => match message {
                Ok(Some(it)) if it.status.is_none() => replies.extend(serde_json::from_slice(&it.payload).ok()),
                _ => return Ok(replies),
            },
        }
    }
}
