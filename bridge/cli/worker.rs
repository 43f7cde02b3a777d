use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::value_parser;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use inferry_client::Client;
use inferry_engine::Engine;
use inferry_telemetry::Exporter;
use inferry_tenants::CurrentPolicy;
use inferry_text::Model;
use inferry_worker::{Config, Namesakes, Worker};
use tokio::sync::OnceCell;

use crate::bus::Bus;
use crate::engines::{EngineFlags, tokenizer_files};
use crate::model::{ModelFlags, no_engine};
use crate::parsers;
use crate::policy::PolicyFlag;
use crate::signals::Signals;
use crate::telemetry::MetricsFlag;

const CHECK_WEIGHTS_EVERY: Duration = Duration::from_millis(250);
const TRY_FILES_AFTER: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub bus: Bus,
    #[command(flatten)]
    pub engines: EngineFlags,
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub metrics: MetricsFlag,
    #[command(flatten)]
    pub policy: PolicyFlag,
    /// Publish a record of each job's tokens, on PREFIX.usage.v1.TENANT.MODEL
    #[arg(long, env = "INFERRY_PUBLISH_USAGE", value_parser = BoolishValueParser::new())]
    pub publish_usage: bool,
    /// A job stays at the site where it arrived while that has a free slot [default: the server's cluster]
    #[arg(long, env = "INFERRY_SITE", value_name = "NAME")]
    site: Option<String>,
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
    pub engine_timeout: u64,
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
    #[arg(long, env = "INFERRY_AFFINITY_WAIT_MS", value_name = "MS", default_value_t = 50)]
    affinity_wait_ms: u16,
    /// The most of --max-concurrency that batch rows may take; 0 takes none
    #[arg(long, env = "INFERRY_BATCH_SHARE", value_name = "PERCENT", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u8).range(..=100))]
    batch_share: u8,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::listen()?;
    let _spans = Exporter::from_env("inferry-worker")?;
    let monitor = args.metrics.serve("worker").await?;
    let (policy, nats) = (args.policy.watch()?, OnceCell::new());
    let mut is_stopping = false;
    // New weights may come with a new tokenizer, and have a new fingerprint. So all starts anew.
    while !is_stopping {
        let (worker, engine, mut namesakes) = tokio::select! {
            started = start(&args, policy.clone(), &nats) => started?,
            () = signals.next() => break,
        };
        monitor.watch(worker.watched());
        let (mut is_draining, drain_asked) = (false, worker.drain_asked());
        let signal = async || {
            tokio::select! {
                () = signals.next() => is_stopping = true,
                () = new_weights(&*engine), if !is_draining => {}
                () = objection(&mut namesakes), if !is_draining => {}
            }
            is_draining = true;
        };
        worker.serve(signal).await;
        is_stopping |= drain_asked.is_cancelled();
    }
    Ok(ExitCode::SUCCESS)
}

async fn new_weights(engine: &dyn Engine) {
    while !engine.has_new_weights() {
        tokio::time::sleep(CHECK_WEIGHTS_EVERY).await;
    }
    tracing::warn!("the engines have new weights, so the worker starts anew");
}

async fn objection(namesakes: &mut [Namesakes]) {
    let mut objections =
        FuturesUnordered::from_iter(namesakes.iter_mut().map(Namesakes::objection));
    if objections.next().await.is_none() {
        return std::future::pending().await;
    }
    tracing::warn!("an older worker gives other vectors under this name, so this one starts anew");
}

async fn start(
    args: &Args,
    policy: CurrentPolicy,
    nats: &OnceCell<Client>,
) -> anyhow::Result<(Worker, Arc<dyn Engine>, Vec<Namesakes>)> {
    // What the flags name is read first, so that a slip shows before any waiting.
    let engines = args.engines.engines(args.model.model.as_deref())?;
    let (template, named_files) = (args.model.template()?, args.model.named_files().await?);
    let wait = async {
        anyhow::Ok((
            nats.get_or_try_init(|| args.bus.wait_filtered()).await?,
            engines.connect().await?,
        ))
    };
    // An engine may take many minutes to come up, and files that are of no use should not.
    let trial = async {
        tokio::time::sleep(TRY_FILES_AFTER).await;
        named_files
            .as_ref()
            .map(|files| args.model.load(files, template.clone(), no_engine()))?
            .err()
    };
    let (client, engines) = tokio::select! {
        found = wait => found?,
        Some(error) = trial => return Err(error),
    };
    let files = match named_files {
        Some(files) => files,
        None => tokenizer_files(&engines).await?,
    };
    let model = args.model.load(&files, template, engines.info.clone())?;
    let engine = engines.serve(args.model.expectation(&model))?;
    model.name_warning().into_iter().for_each(|warning| tracing::warn!("{warning}"));
    log(&model);
    let join = |name| Namesakes::join(client.nats(), &args.bus.subjects, &model, name);
    let namesakes = try_join_all(model.names().map(join)).await?.into_iter().flatten().collect();

    let config = Config {
        subjects: args.bus.subjects.clone(),
        jetstream: args.bus.jetstream()?,
        site: args.site.clone().or(client.nats().server_info().cluster).unwrap_or_default(),
        denied: args.bus.denied.clone(),
        max_concurrency: args.max_concurrency,
        max_queue: args.max_queue,
        engine_timeout: Duration::from_secs(args.engine_timeout),
        drain_timeout: Duration::from_secs(args.drain_timeout.into()),
        replay_job_bytes: usize::from(args.replay_job_mib) << 20,
        replay_bytes: usize::from(args.replay_mib) << 20,
        affinity_wait: Duration::from_millis(args.affinity_wait_ms.into()),
        batch_share: args.batch_share,
        policy,
        publish_usage: args.publish_usage,
    };
    Ok((
        Worker::subscribe(client.nats().clone(), Arc::clone(&engine), model, config).await?,
        engine,
        namesakes,
    ))
}

fn log(model: &Model) {
    if let Some(pooling) = model.pooling() {
        return tracing::info!(dimensions = pooling.dimensions, "the model embeds");
    }
    parsers::log(model);
    if !model.has_fast_tokenizer() {
        tracing::info!("the tokenizer is of a rare kind, so long prompts cost more CPU");
    }
    if !model.has_chat_template() {
        tracing::warn!("the model has no chat template, so chat jobs need --chat-template");
    }
}
