//! One real job, through NATS and a worker of this process to the engine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use inferry_client::Client;
use inferry_engine::Engine;
use inferry_schemas::{Job, Message, Subjects};
use inferry_text::Model;
use inferry_worker::{Config, Worker};

use super::{Report, within};
use crate::worker::Args;

const MAX_TIMEOUT: Duration = Duration::from_secs(60);
const ADVICE: &str = "see the engine's log, and whether it is overloaded";

pub async fn check(
    client: &Client,
    args: &Args,
    engine: Arc<dyn Engine>,
    model: Model,
    report: &mut Report,
) {
    let time_limit = MAX_TIMEOUT.min(Duration::from_secs(args.engine_timeout));
    let outcome = within(time_limit, ADVICE, run(client, &args.bus.subjects, engine, model)).await;
    if let Some(finding) = report.need("job", outcome) {
        report.pass("job", finding);
    }
}

async fn run(
    client: &Client,
    fleet: &Subjects,
    engine: Arc<dyn Engine>,
    model: Model,
) -> anyhow::Result<String> {
    // A fleet of one, which no caller knows of. It lies where a worker's user may both publish and
    // subscribe.
    let subjects: Subjects = fleet.peer("doctor", &uuid::Uuid::new_v4().to_string()).parse()?;
    let dimensions = model.pooling().map(|pooling| pooling.dimensions);
    let mut job = match model.has_chat_template() {
        _ if dimensions.is_some() => Job::embedding(["Hello."]),
        true => Job::chat([Message::user("Say hello.")]),
        false => Job::completion("Hello, my name is"),
    };
    if dimensions.is_none() {
        (job.max_tokens, job.temperature) = (Some(8), Some(0.0));
    }
    let (name, fingerprint) = (model.name().to_owned(), model.fingerprint().to_owned());
    let config = Config { subjects: subjects.clone(), batch_share: 0, ..Config::default() };
    let worker = Worker::subscribe(client.nats().clone(), engine, model, config).await?;
    tokio::spawn(worker.serve(std::future::pending::<()>));

    let client = client.clone().with_subjects(subjects);
    let client = client.with_patience(Duration::ZERO).with_admission_patience(Duration::ZERO);
    let begun = Instant::now();
    let answer = client.answer(&name, &job).await.map_err(|error| match error {
        inferry_client::Error::Job(error) => anyhow::anyhow!("{error}: {ADVICE}"),
        _ => anyhow::anyhow!(
            "{error}: let this user publish on _INBOX.>, and check the server's log"
        ),
    })?;
    let (tokens, ms) = (answer.usage.completion_tokens, begun.elapsed().as_millis());
    if let Some(dimensions) = dimensions {
        return Ok(format!(
            "{name} ({fingerprint}) gave a vector of {dimensions} numbers in {ms} ms"
        ));
    }
    let choice = answer.choices.first().context("the answer is empty")?;
    let text = [choice.reasoning.as_str(), &choice.text].concat();
    Ok(format!("{name} ({fingerprint}) said {text:?}: {tokens} tokens in {ms} ms"))
}
