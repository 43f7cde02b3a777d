//! `inferry doctor`: tries each thing that a worker with the same flags needs. A check that fails
//! stops only those that need it.

mod engines;
mod job;
mod model;
mod nats;
mod permissions;
mod policy;
mod telemetry;
mod trtllm;

use std::fmt::Display;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;

use crate::terminal::{self, one_line};
use crate::worker::Args;

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut report = Report::default();
    let bus = nats::check(&args.bus, &mut report).await;
    let engines = engines::check(&args.engines, args.model.model.as_deref(), &mut report).await;
    let served = engines.as_ref().and_then(|engines| engines.info.model.as_deref());
    let name = args.model.model.as_deref().or(served).map(str::to_owned);
    let mut client = None;
    match bus {
        Some(mut bus) => {
            let is_allowed =
                permissions::check(&mut bus, &args, name.as_deref(), &mut report).await;
            nats::check_jetstream(&mut bus, &args.bus, &report).await;
            client = is_allowed.then_some(bus.client);
        }
        None => report.skip("permissions", "they need NATS"),
    }
    let model = model::check(&args.model, engines.as_ref(), &mut report).await;
    model.iter().flat_map(|it| it.name_warning()).for_each(|it| report.warn("model", it));
    let engine = engines.zip(model.as_ref()).and_then(|(engines, model)| {
        let engine = engines.serve(args.model.expectation(model));
        engine.inspect_err(|error| report.fail("engine", error)).ok()
    });
    if let Some(policy) = report.need("policy", args.policy.read()) {
        let fleet = client.as_ref().map(|client| (client, &args.bus.subjects));
        policy::compare(&policy, fleet, name.as_deref(), &report).await;
        let gap = engine.as_ref().and_then(|it| inferry_worker::cache_salt_gap(&policy, &**it));
        gap.into_iter().for_each(|gap| report.warn("policy", gap));
    }
    match (client, engine, model) {
        (Some(client), Some(engine), Some(model)) => {
            trtllm::check(&*engine, &model, &report).await;
            job::check(&client, &args, engine, model, &mut report).await;
        }
        _ => report.skip("job", "it needs NATS, its permissions, an engine and the model's files"),
    }
    telemetry::check(&args.metrics, &mut report);
    Ok(report.end())
}

/// Prints each finding as it comes.
#[derive(Default)]
struct Report {
    failures: usize,
}

impl Report {
    fn pass(&self, check: &str, finding: impl Display) {
        line("ok", check, finding);
    }

    /// A worker would serve, but not all that it could.
    fn warn(&self, check: &str, finding: impl Display) {
        line("warn", check, finding);
    }

    fn fail(&mut self, check: &str, finding: impl Display) {
        self.failures += 1;
        line("FAIL", check, finding);
    }

    fn skip(&self, check: &str, reason: &str) {
        line("skip", check, reason);
    }

    /// Reports an error, whose own words must say what to change.
    fn need<T>(&mut self, check: &str, outcome: anyhow::Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.fail(check, error)).ok()
    }

    fn end(self) -> ExitCode {
        let (verdict, status) = match self.failures {
            0 => ("A worker with these flags can serve.".to_owned(), ExitCode::SUCCESS),
            1 => ("1 check failed.".to_owned(), ExitCode::FAILURE),
            failures => (format!("{failures} checks failed."), ExitCode::FAILURE),
        };
        let _ = terminal::print(&format!("\n{verdict}\n"));
        status
    }
}

fn line(verdict: &str, check: &str, finding: impl Display) {
    let finding = one_line(&format!("{finding:#}"));
    let _ = terminal::print(&format!("{verdict:<4}  {check:<11}  {finding}\n"));
}

async fn within<T>(
    limit: Duration,
    advice: &str,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let outcome = tokio::time::timeout(limit, work).await;
    outcome.unwrap_or_else(|_| Err(anyhow!("nothing came within {limit:?}: {advice}")))
}
