use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::builder::NonEmptyStringValueParser;
use clap::value_parser;
use inferry_engine::Expectation;
use inferry_text::{FILE_NAMES, Model, ModelOptions};
use inferry_worker::{Config, Worker};

use crate::bus::Bus;
use crate::engines::{EngineFlags, tokenizer_files};
use crate::parsers::{self, Parsers};
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    bus: Bus,
    #[command(flatten)]
    engines: EngineFlags,
    /// The name that jobs ask for [default: the engine's]
    #[arg(long, env = "INFERRY_MODEL", value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    model: Option<String>,
    /// A folder with tokenizer.json, or a Hugging Face model id [default: the engine's]
    #[arg(long, env = "INFERRY_TOKENIZER", value_name = "DIR|HUB_ID")]
    tokenizer: Option<String>,
    /// A Jinja file that replaces the model's chat template
    #[arg(long, env = "INFERRY_CHAT_TEMPLATE", value_name = "FILE")]
    chat_template: Option<PathBuf>,
    #[command(flatten)]
    parsers: Parsers,
    /// A label for the model's weights, which goes into the fingerprint [default: the engine's]
    #[arg(long, env = "INFERRY_REVISION", value_name = "LABEL")]
    revision: Option<String>,
    /// The most engine calls at once
    #[arg(long, env = "INFERRY_MAX_CONCURRENCY", value_name = "N", default_value_t = 256)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    max_concurrency: u32,
    /// The most jobs that may wait for a slot; more get a 429
    #[arg(long, env = "INFERRY_MAX_QUEUE", value_name = "N", default_value_t = 4096)]
    max_queue: u32,
    /// Fail a job whose engine sends no token for this long
    #[arg(long, env = "INFERRY_ENGINE_TIMEOUT", value_name = "SECONDS", default_value_t = 120)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    engine_timeout: u64,
    /// After SIGTERM, how long running jobs may take to finish
    #[arg(long, env = "INFERRY_DRAIN_TIMEOUT", value_name = "SECONDS", default_value_t = 30)]
    drain_timeout: u32,
    /// The most frames that one job keeps for `replay`
    #[arg(long, env = "INFERRY_REPLAY_JOB_MIB", value_name = "MIB", default_value_t = 16)]
    replay_job_mib: u16,
    /// The same, for all jobs together
    #[arg(long, env = "INFERRY_REPLAY_MIB", value_name = "MIB", default_value_t = 256)]
    replay_mib: u16,
    /// How long a job waits to hear which worker has its prompt cached; 0 keeps jobs from moving for that
    #[arg(long, env = "INFERRY_AFFINITY_WAIT_MS", value_name = "MS", default_value_t = 25)]
    affinity_wait_ms: u16,
    /// The most of --max-concurrency that batch rows may take; 0 takes none
    #[arg(long, env = "INFERRY_BATCH_SHARE", value_name = "PERCENT", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u8).range(..=100))]
    batch_share: u8,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::listen()?;
    tokio::select! {
        worker = start(args) => worker?.serve(async || signals.next().await).await,
        () = signals.next() => {}
    }
    Ok(ExitCode::SUCCESS)
}

async fn start(args: Args) -> anyhow::Result<Worker> {
    let engines = args.engines.engines()?;
    // What the flags name is read first, so that a slip shows before any waiting.
    let read =
        |path| std::fs::read_to_string(path).with_context(|| format!("--chat-template {path:?}"));
    let chat_template = args.chat_template.as_ref().map(read).transpose()?;
    let named_files = match &args.tokenizer {
        Some(source) => {
            Some(inferry_files::from_source(source, &FILE_NAMES).await.context("--tokenizer")?)
        }
        None => None,
    };

    let client = args.bus.wait().await?;
    let engines = engines.connect().await?;
    let info = engines.info.clone();
    let files = match named_files {
        Some(files) => files,
        None => tokenizer_files(&engines).await?,
    };
    let (same_name, same_weights) = (args.model.is_none(), args.revision.is_none());
    let name =
        args.model.or(info.model.clone()).context("the engine names no model: set --model")?;
    let Parsers { tool_parser, reasoning_parser } = args.parsers;
    let options = ModelOptions {
        name,
        revision: args.revision,
        chat_template,
        tool_parser,
        reasoning_parser,
    };
    let model = Model::load(&files, options, info).with_context(|| match &args.tokenizer {
        Some(source) => format!("can't use --tokenizer {source:?}"),
        None => "can't use the engine's tokenizer, so set --tokenizer".to_owned(),
    })?;
    let tokenizer_size = model.tokenizer_size();
    let engine = engines.serve(Expectation { tokenizer_size, same_name, same_weights })?;
    parsers::log(&model);
    if !model.has_fast_tokenizer() {
        tracing::info!("the tokenizer is of a rare kind, so long prompts cost more CPU");
    }
    if !model.has_chat_template() {
        tracing::warn!("the model has no chat template, so chat jobs need --chat-template");
    }

    let config = Config {
        subjects: args.bus.subjects,
        max_concurrency: args.max_concurrency,
        max_queue: args.max_queue,
        engine_timeout: Duration::from_secs(args.engine_timeout),
        drain_timeout: Duration::from_secs(args.drain_timeout.into()),
        replay_job_bytes: usize::from(args.replay_job_mib) << 20,
        replay_bytes: usize::from(args.replay_mib) << 20,
        affinity_wait: Duration::from_millis(args.affinity_wait_ms.into()),
        batch_share: args.batch_share,
    };
    Ok(Worker::subscribe(client.nats().clone(), engine, model, config).await?)
}
