//! What the batch commands print.

use std::io::ErrorKind;
use std::process::ExitCode;
use std::time::Duration;

use futures_util::StreamExt;
use indicatif::{HumanBytes, HumanCount};
use inferry_batch::{Input, Output, Summary, has_ended, rows, why_idle};
use inferry_client::Client;
use inferry_store::{Counts, Info, Ledger, Store};
use jiff::Timestamp;
use serde_json::json;

use crate::terminal::{self, note};

/// 1 is for a batch that could not run, and 2 for a wrong flag.
const SOME_FAILED: u8 = 3;
/// Workers that can't store a result say so twice a second.
const FULL_NOTICE_WAIT: Duration = Duration::from_millis(700);

fn exit_status(all_good: bool) -> ExitCode {
    if all_good { ExitCode::SUCCESS } else { ExitCode::from(SOME_FAILED) }
}

pub fn faults(input: &Input) {
    input.note.iter().for_each(|text| note(text));
    input.faults.iter().for_each(|fault| note(&format!("bad row: {fault}")));
    if let more @ 1.. = input.bad_rows - input.faults.len() as u64 {
        note(&format!("and {} more bad rows", HumanCount(more)));
    }
}

pub fn check(input: &Input) -> ExitCode {
    let models: Vec<_> = input.models.iter().map(|(model, _)| model).collect();
    let (rows, bad) = (HumanCount(input.rows), HumanCount(input.bad_rows));
    note(&format!("{rows} rows, {bad} bad. Models: {models:?}"));
    exit_status(input.bad_rows == 0)
}

pub fn summary(summary: &Summary, output: &Output, elapsed: Duration) -> ExitCode {
    let Summary { id, rows, counts, cancelled, failures } = summary;
    failures.iter().for_each(|failure| note(&format!("failed: {failure}")));
    let (tally, seconds) = (tally(*counts, *rows, *cancelled), elapsed.as_secs_f64());
    note(&format!("Batch {id}: {tally}, after {seconds:.1} s. {}.", tokens(*counts)));
    if let Some(path) = output.path() {
        note(&format!("The results are in {}", path.display()));
    }
    exit_status(counts.succeeded >= *rows)
}

fn tally(counts: Counts, rows: u64, cancelled: bool) -> String {
    let [all, succeeded, failed] = [rows, counts.succeeded, counts.failed].map(HumanCount);
    let rest = match rows.saturating_sub(counts.finished()) {
        0 => String::new(),
        rest if cancelled => format!(", {} cancelled", HumanCount(rest)),
        rest => format!(", {} to go", HumanCount(rest)),
    };
    format!("{all} rows, {succeeded} succeeded, {failed} failed{rest}")
}

fn tokens(counts: Counts) -> String {
    let [prompt, completion] = [counts.prompt_tokens, counts.completion_tokens].map(HumanCount);
    format!("{prompt} prompt and {completion} completion tokens")
}

/// A gateway's batch keeps its counts after its files have been deleted.
fn counts(info: &Info, ledger: &Ledger) -> Counts {
    info.manifest.api.counts.unwrap_or(ledger.counts())
}

fn state(info: &Info, ledger: &Ledger) -> &'static str {
    let (counts, rows) = (counts(info, ledger), rows(info, ledger));
    match has_ended(info, ledger) {
        true if counts.finished() >= rows => "finished",
        true => "cancelled",
        false if info.manifest.is_unread() || counts.known() < rows => "submitting",
        false => "running",
    }
}

fn as_json(info: &Info, ledger: &Ledger) -> String {
    let Counts { queued, succeeded, failed, prompt_tokens, completion_tokens, .. } =
        counts(info, ledger);
    let batch = json!({
        "id": info.batch.id().to_string(),
        "state": state(info, ledger),
        "tenant": info.manifest.tenant(),
        "input": info.manifest.input,
        "rows": rows(info, ledger),
        "queued": queued,
        "succeeded": succeeded,
        "failed": failed,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "created_at": info.created.as_second(),
        "last_write_at": info.last_write.as_second(),
        "bytes": info.bytes,
        "replicas": info.replicas(),
        "retention_seconds": info.manifest.retention_seconds,
    });
    format!("{batch}\n")
}

fn time(at: Timestamp) -> impl std::fmt::Display {
    at.strftime("%F %T UTC")
}

fn input_name(info: &Info) -> String {
    info.manifest.input.as_deref().unwrap_or("-").escape_debug().to_string()
}

pub async fn status(client: &Client, mut info: Info, json: bool) -> anyhow::Result<()> {
    let mut full_notices = info.batch.full_notices().await?;
    let ledger = Ledger::read(&info).await?;
    if !has_ended(&info, &ledger) && info.is_filling() {
        info.grow().await?;
    }
    let info = &info;
    let (counts, state) = (counts(info, &ledger), state(info, &ledger));
    let kept = match info.manifest.retention_seconds.and_then(|seconds| seconds.try_into().ok()) {
        Some(seconds) => {
            format!("for {:#} after the last write", jiff::SignedDuration::from_secs(seconds))
        }
        None => "until deleted".to_owned(),
    };
    let lines = [
        format!("batch       {}", info.batch.id()),
        format!("state       {state}"),
        format!("tenant      {}", terminal::one_line(info.manifest.tenant().as_str())),
        format!("input       {}", input_name(info)),
        format!("progress    {}", tally(counts, rows(info, &ledger), info.manifest.cancelled)),
        format!("usage       {}", tokens(counts)),
        format!("created     {}", time(info.created)),
        format!("last write  {}", time(info.last_write)),
        format!("stored      {} × {}, {kept}\n", info.replicas(), HumanBytes(info.bytes)),
    ];
    terminal::print(&if json { as_json(info, &ledger) } else { lines.join("\n") })?;

    if state == "submitting" {
        note("Not all rows are queued. If their submitter has ended, run its command again.");
    }
    if has_ended(info, &ledger) {
        return Ok(());
    }
    let full = tokio::time::timeout(FULL_NOTICE_WAIT, full_notices.next());
    let client = client.clone().with_tenant(info.manifest.tenant());
    let cause = async { anyhow::Ok(why_idle(info, &client.models().await?, false).await?) };
    match tokio::join!(full, cause) {
        (Ok(Some(full)), _) => note(&format!("warning: {full}")),
        (_, cause) => cause?.iter().for_each(|cause| note(&format!("warning: {cause}"))),
    }
    Ok(())
}

pub async fn list(store: &Store, json: bool) -> anyhow::Result<()> {
    let line = |[id, state, done, failed, created, input]: [&str; 6]| {
        format!("{id:<21}  {state:<10}  {done:>15}  {failed:>7}  {created:<23}  {input}\n")
    };
    let batches = store.list().await?;
    if !json {
        terminal::print(&line(["ID", "STATE", "ROWS", "FAILED", "CREATED", "INPUT"]))?;
    }
    for info in batches {
        let ledger = match Ledger::read(&info).await {
            Err(_) if store.find(info.batch.id()).await?.is_none() => continue,
            ledger => ledger?,
        };
        let counts = counts(&info, &ledger);
        let text = line([
            &info.batch.id().to_string(),
            state(&info, &ledger),
            &format!("{}/{}", counts.finished(), rows(&info, &ledger)),
            &counts.failed.to_string(),
            &time(info.created).to_string(),
            &input_name(&info),
        ]);
        match terminal::print(&if json { as_json(&info, &ledger) } else { text }) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            printed => printed?,
        }
    }
    Ok(())
}
