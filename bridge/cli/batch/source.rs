//! The flags of the commands that read an input.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use inferry_batch::{Input, Options, Output, Progress, Reading, Shape, Submission, Unserved};
use inferry_schemas::{JobError, JobKind, Tenant};
use inferry_store::line::{Request, kind_of_url};
use jiff::{Span, SpanRelativeTo, Unit};
use serde_json::Value;

use super::{connect, report, until_signal};
use crate::bus::Bus;

#[derive(clap::Args)]
pub struct Source {
    /// JSON lines in OpenAI's batch format. With --model, also CSV, TSV, Parquet or bare bodies. `-` is standard input
    #[arg(value_name = "IN")]
    input: PathBuf,
    #[command(flatten)]
    bus: Bus,
    /// The model, for rows that name none
    #[arg(long, env = "INFERRY_MODEL", value_name = "NAME")]
    model: Option<String>,
    /// The column that holds each row's user message [default: prompt]
    #[arg(long, env = "INFERRY_COLUMN", value_name = "NAME", requires = "model")]
    column: Option<String>,
    /// The column that holds each row's custom_id [default: the row's number, from 1]
    #[arg(long, env = "INFERRY_ID_COLUMN", value_name = "NAME", requires = "model")]
    id_column: Option<String>,
    /// What a table's rows are sent to [default: /v1/chat/completions]
    #[arg(long, env = "INFERRY_ENDPOINT", value_name = "PATH", value_parser = kind_of_url)]
    endpoint: Option<JobKind>,
    /// A field for each body that lacks it, such as max_tokens=100. Repeatable
    #[arg(long, env = "INFERRY_SET", value_name = "KEY=JSON", value_parser = field)]
    set: Vec<(String, Value)>,
    /// Whose batch it is [default: default]
    #[arg(long, env = "INFERRY_TENANT", value_name = "NAME")]
    tenant: Option<Tenant>,
    /// Only check the file, which needs no NATS server
    #[arg(long, env = "INFERRY_CHECK", value_parser = BoolishValueParser::new())]
    pub check: bool,
    /// Run again the rows that failed or were cancelled, and those of IN that are changed or new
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

impl Source {
    pub fn read(&self, output: Option<&Output>) -> anyhow::Result<Input> {
        let is_typed = self.input == Path::new("-") && std::io::stdin().is_terminal();
        ensure!(!is_typed, "name a file, or pipe one in");
        let shape = Shape {
            model: self.model.clone(),
            column: self.column.clone(),
            id_column: self.id_column.clone(),
            kind: self.endpoint,
            fields: self.set.iter().cloned().collect(),
        };
        let reading = Reading { shape, check: self.check.then_some(check), max_bytes: None };
        let input = Input::read(&self.input, output, &reading)?;
        report::faults(&input);
        Ok(input)
    }

    pub async fn with_submission(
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

#[derive(Clone, Copy)]
struct Retention(Option<u64>);

pub fn seconds(text: &str) -> Result<u64, &'static str> {
    let total = |span: Span| span.total((Unit::Second, SpanRelativeTo::days_are_24_hours())).ok();
    match text.parse().ok().and_then(total) {
        Some(seconds @ 1.0..) => Ok(seconds as u64),
        _ => Err("use a time such as 90m, 12h, 7d or 2w"),
    }
}

fn retention(text: &str) -> Result<Retention, String> {
    let seconds = (text != "forever").then(|| seconds(text)).transpose();
    seconds.map(Retention).map_err(|advice| format!("{advice}, or `forever`"))
}

fn unserved(action: String) -> Unserved {
    match action.as_str() {
        "wait" => Unserved::Wait,
        "fail" => Unserved::Fail,
        _ => Unserved::Stop,
    }
}

fn field(text: &str) -> Result<(String, Value), String> {
    let (name, value) = text
        .split_once('=')
        .filter(|(name, _)| !name.trim().is_empty())
        .ok_or("use KEY=JSON, as in max_tokens=100")?;
    let value = serde_json::from_str(value).map_err(|_| {
        format!(
            "the value is not JSON. Text needs its quotes: --set '{}={}'",
            name.escape_debug(),
            Value::from(value)
        )
    })?;
    Ok((name.trim().to_owned(), value))
}

/// All that a worker would refuse, whatever its model.
fn check(row: &Request) -> Result<(), JobError> {
    inferry_text::check_values(row.kind, &inferry_api::openai::request(row.kind, row.body, 0)?.job)
}
