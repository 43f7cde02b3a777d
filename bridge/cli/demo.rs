use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use inferry_client::Client;
use inferry_engine::{Engines, Expectation, Options};
use inferry_files::Hub;
use inferry_gateway::Gateway;
use inferry_local::{DEMO_MODEL, LocalEngine, NatsServer};
use inferry_schemas::{Job, JobKind, Message, Subjects};
use inferry_text::{FILE_NAMES, Model, ModelOptions};
use inferry_worker::{Config, Worker};
use tokio::net::TcpListener;

use crate::signals::{INTERRUPTED, Signals};
use crate::terminal::{self, note};

const QUESTION: &str = "Why is the sky blue? Answer in two sentences.";

#[derive(clap::Args)]
pub struct Args {
    /// What to ask
    question: Vec<String>,
    /// Stay up after the answer, and take jobs and HTTP requests until Ctrl-C
    #[arg(long, env = "INFERRY_SERVE", value_parser = clap::builder::BoolishValueParser::new())]
    serve: bool,
    /// The NATS server's port, on 127.0.0.1 [default: a free one]
    #[arg(long, env = "INFERRY_PORT", value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// With --serve, the gateway's port, on 127.0.0.1 [default: 8080, or else a free one]
    #[arg(long, env = "INFERRY_HTTP_PORT", value_name = "PORT")]
    http_port: Option<u16>,
    /// The engine's port, on 127.0.0.1 [default: a free one]
    #[arg(long, env = "INFERRY_ENGINE_PORT", value_name = "PORT")]
    engine_port: Option<u16>,
    /// Run only NATS and the engine, for workers of your own, until Ctrl-C
    #[arg(long, env = "INFERRY_NO_WORKER", value_parser = clap::builder::BoolishValueParser::new())]
    #[arg(conflicts_with_all = ["question", "serve"])]
    no_worker: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::listen()?;
    let listener = args.serve.then(|| listen(args.http_port)).transpose()?;
    let (server, client) = tokio::select! {
        fleet = start(&args) => fleet?,
        () = signals.next() => return Ok(ExitCode::from(INTERRUPTED)),
    };
    let Some(client) = client else {
        note("Waiting for your workers, until Ctrl-C");
        signals.next().await;
        return Ok(ExitCode::SUCCESS);
    };

    let question = if args.question.is_empty() { QUESTION.into() } else { args.question.join(" ") };
    note(&format!("\n> {question}\n"));
    let mut job = Job::chat([Message::user(question)]);
    (job.temperature, job.max_tokens) = (Some(0.0), Some(200));
    let status =
        crate::ask::show(client.stream(DEMO_MODEL, &job).await?, false, &mut signals).await?;

    if let Some(listener) = listener.filter(|_| status == ExitCode::SUCCESS) {
        let address = listener.local_addr()?;
        let gateway = Gateway::new(inferry_gateway::Config::default());
        gateway.attach(client);
        tokio::spawn(gateway.serve(listener, std::future::pending::<()>));
        terminal::print(&instructions(&server.url(), address)?)?;
        signals.next().await;
    }
    Ok(status)
}

fn listen(port: Option<u16>) -> anyhow::Result<TcpListener> {
    let on = |port| inferry_gateway::listen((Ipv4Addr::LOCALHOST, port).into());
    match port {
        Some(port) => on(port),
        None => on(8080).or_else(|_| on(0)),
    }
    .context("the gateway can't listen: change --http-port")
}

/// Returns a client if it has started a worker.
async fn start(args: &Args) -> anyhow::Result<(NatsServer, Option<Client>)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.engine_port.unwrap_or(0)))
        .await
        .context("the engine can't listen: change --engine-port")?;
    let server = NatsServer::with_jetstream(args.port).await?;
    note(&format!("NATS is at {}", server.url()));

    let files = inferry_files::from_source(DEMO_MODEL, &FILE_NAMES).await?;
    let (config, weights) = (download("config.json").await?, download("model.safetensors").await?);
    let options = ModelOptions { name: DEMO_MODEL.to_owned(), ..ModelOptions::default() };
    let text = Model::load(&files, options.clone(), crate::model::no_engine())?;
    let load = move || LocalEngine::load(text, &config, &weights);
    let local = tokio::task::spawn_blocking(load).await??;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(local.serve(listener));
    note(&format!("A CPU engine runs {DEMO_MODEL} at {url}"));
    if args.no_worker {
        return Ok((server, None));
    }

    let engines =
        Engines::new(Options { engines: vec![url], ..Options::default() })?.connect().await?;
    let mut info = engines.info.clone();
    info.capabilities.engine = "the demo engine".into();
    let model = Model::load(&files, options, info)?;
    let tokenizer_size = model.tokenizer_size();
    let engine =
        engines.serve(Expectation { tokenizer_size, same_name: true, same_weights: true })?;
    let config = Config {
        max_concurrency: 4,
        max_queue: 256,
        engine_timeout: Duration::from_secs(600),
        ..Config::default()
    };
    // On one connection, the server sees the worker's subscriptions before the client's job.
    let nats = async_nats::connect(server.url()).await?;
    let worker = Worker::subscribe(nats.clone(), engine, model, config).await?;
    tokio::spawn(worker.serve(std::future::pending::<()>));
    note(&format!("A worker serves {}", Subjects::default().job(JobKind::Chat, DEMO_MODEL)));
    Ok((server, Some(Client::new(nats))))
}

async fn download(name: &str) -> anyhow::Result<PathBuf> {
    let style = "Downloading {msg} {wide_bar} {bytes}/{total_bytes}, {eta} left";
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(style)?);
    let shown = bar.clone();
    let on_progress = move |name: &str, done: u64, total: u64| {
        let tenths = |bytes: u64| (bytes * 10).checked_div(total).unwrap_or(0);
        // Without a terminal there is no bar, so a line marks each tenth.
        if shown.is_hidden() && tenths(done) > tenths(shown.position()) {
            note(&format!("Downloading {name}: {}%", tenths(done) * 10));
        }
        shown.set_message(name.to_owned());
        shown.set_length(total);
        shown.set_position(done);
    };
    let path = Hub::new(DEMO_MODEL, Some(Arc::new(on_progress)))?.download(name).await;
    bar.finish_and_clear();
    path?.with_context(|| format!("can't find {name} of {DEMO_MODEL}: is HF_HUB_OFFLINE set?"))
}

fn instructions(url: &str, gateway: SocketAddr) -> anyhow::Result<String> {
    let program = std::env::current_exe()?;
    let subject = Subjects::default().job(JobKind::Chat, DEMO_MODEL);
    // Greedy, since so small a model often rambles when it samples.
    let job =
        r#"{"messages":[{"role":"user","content":"Hello!"}],"max_tokens":50,"temperature":0}"#;
    let request = job.replacen('{', &format!(r#"{{"model":"{DEMO_MODEL}","#), 1);
    Ok(format!(
        "\nServing until Ctrl-C. From another terminal:\n\n  \
         curl http://{gateway}/v1/chat/completions -H 'Content-Type: application/json' \
         -d '{request}'\n\n\
         OpenAI clients take the base URL http://{gateway}/v1, and Anthropic clients \
         http://{gateway}.\nOver NATS:\n\n  \
         {program:?} ask --nats {url} 'Name three fruits.'\n\n\
         or with any NATS client, such as the nats CLI:\n\n  \
         nats --server {url} request --timeout 60s {subject} '{job}'\n"
    ))
}
