use std::collections::BTreeSet;
use std::io::{ErrorKind, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::TryStreamExt;
use inferry_client::{Client, Frames};
use inferry_schemas::{Encoding, Event, Frame, Job, Message, ServedModel, Tenant};

use crate::bus::Bus;
use crate::signals::{INTERRUPTED, Signals};
use crate::terminal;

/// How long an interrupted answer waits for the worker to confirm its end.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// What to ask [default: standard input]
    question: Vec<String>,
    #[command(flatten)]
    bus: Bus,
    /// The model to ask [default: the fleet's only one]
    #[arg(long, env = "INFERRY_MODEL", value_name = "NAME")]
    model: Option<String>,
    /// Whose job it is
    #[arg(long, env = "INFERRY_TENANT", value_name = "NAME", default_value_t)]
    tenant: Tenant,
    /// A system message
    #[arg(long, env = "INFERRY_SYSTEM", value_name = "TEXT", conflicts_with = "completion")]
    system: Option<String>,
    /// Continue the text as it is, with no chat template
    #[arg(long, env = "INFERRY_COMPLETION", value_parser = clap::builder::BoolishValueParser::new())]
    completion: bool,
    /// The most tokens in the answer
    #[arg(long, env = "INFERRY_MAX_TOKENS", value_name = "N")]
    max_tokens: Option<i64>,
    /// 0 to 2; 0 always takes the likeliest token
    #[arg(long, env = "INFERRY_TEMPERATURE", value_name = "T")]
    temperature: Option<f64>,
    /// Makes sampling repeatable
    #[arg(long, env = "INFERRY_SEED", value_name = "N")]
    seed: Option<i64>,
    /// Print each frame as a line of JSON
    #[arg(long, env = "INFERRY_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let question = match args.question.as_slice() {
        [] if std::io::stdin().is_terminal() => bail!("give a question, or pipe one in"),
        [] => std::io::read_to_string(std::io::stdin()).context("can't read standard input")?,
        words => words.join(" "),
    };
    let mut job = if args.completion {
        Job::completion(question)
    } else {
        Job::chat(args.system.map(Message::system).into_iter().chain([Message::user(question)]))
    };
    (job.max_tokens, job.temperature, job.seed) = (args.max_tokens, args.temperature, args.seed);

    let client = args.bus.connect().await?.with_tenant(args.tenant);
    let model = match args.model {
        Some(model) => model,
        None => only_model(&client).await?,
    };
    let mut signals = Signals::listen()?;
    show(client.stream(&model, &job).await?, args.json, &mut signals).await
}

async fn only_model(client: &Client) -> anyhow::Result<String> {
    let served = client.models().await?;
    let models = BTreeSet::from_iter(served.iter().map(|it| it.model.clone()));
    match ServedModel::only(&served) {
        Some(only) => Ok(only.model.clone()),
        None if served.is_empty() => bail!("no worker answers: start one with `inferry worker`"),
        None => bail!("the fleet serves several models, so set --model to one of {models:?}"),
    }
}

/// Prints an answer as it comes. A signal cancels the job, and so does a closed pipe.
pub async fn show(
    mut frames: Frames,
    json: bool,
    signals: &mut Signals,
) -> anyhow::Result<ExitCode> {
    let mut line_is_open = false;
    let outcome = loop {
        let frame = tokio::select! {
            () = signals.next() => break Ok(ExitCode::from(INTERRUPTED)),
            frame = frames.try_next() => match frame {
                Ok(Some(frame)) => frame,
                Ok(None) => break Ok(ExitCode::SUCCESS),
                Err(error) => break Err(error.into()),
            },
        };
        let text = render(frame, json)?;
        line_is_open = text.chars().last().map_or(line_is_open, |last| last != '\n');
        match terminal::print(&text) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break Ok(ExitCode::SUCCESS),
            Err(error) => break Err(error.into()),
        }
    };
    if line_is_open {
        let _ = terminal::print("\n");
    }
    // The process must live until the cancel is out. For a job that has ended, this does nothing.
    frames.cancel();
    let _ = tokio::time::timeout(CANCEL_TIMEOUT, frames.answer()).await;
    outcome
}

fn render(frame: Frame, json: bool) -> anyhow::Result<String> {
    match frame.event {
        _ if json => return Ok(String::from_utf8(Encoding::Json.encode(&frame)?)? + "\n"),
        Event::Delta(delta) => return Ok(delta.text),
        Event::Start(start) => {
            start
                .warnings
                .iter()
                .for_each(|warning| terminal::note(&format!("warning: {warning}")));
        }
        _ => {}
    }
    Ok(String::new())
}
