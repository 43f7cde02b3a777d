use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::value_parser;
use inferry_gateway::{BatchConfig, Config, Gateway, ImageHost, Images};
use inferry_telemetry::Exporter;

use crate::batch::seconds;
use crate::bus::Bus;
use crate::https::HttpsFlags;
use crate::policy::PolicyFlag;
use crate::signals::Signals;
use crate::telemetry::{MetricsFlag, address};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    bus: Bus,
    /// Where to serve HTTP
    #[arg(long, env = "INFERRY_LISTEN", value_name = "ADDR", value_parser = address)]
    #[arg(default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    #[command(flatten)]
    https: HttpsFlags,
    /// A key that callers must send. Repeat it, or use commas, for more [default: none is needed]
    #[arg(long, env = "INFERRY_API_KEY", hide_env_values = true, value_name = "KEY")]
    #[arg(value_delimiter = ',')]
    api_key: Vec<String>,
    #[command(flatten)]
    policy: PolicyFlag,
    /// An origin whose web pages may call the gateway, or `*`. Repeatable too
    #[arg(long, env = "INFERRY_CORS_ORIGIN", value_name = "ORIGIN")]
    #[arg(value_delimiter = ',', value_parser = origin)]
    cors_origin: Vec<String>,
    /// A host from which the gateway may fetch a request's images. Repeatable too [default: none]
    #[arg(long, env = "INFERRY_IMAGE_HOST", value_name = "HOST[:PORT]", value_delimiter = ',')]
    image_host: Vec<ImageHost>,
    /// A model whose jobs wait while it has no worker, as in a fleet that scales from zero. Repeatable too
    #[arg(long, env = "INFERRY_HOLD_MODEL", value_name = "NAME", value_delimiter = ',')]
    hold_model: Vec<String>,
    /// How long such a job waits
    #[arg(long, env = "INFERRY_HOLD_TIMEOUT", value_name = "SECONDS", default_value_t = 300)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    hold_timeout: u32,
    /// How long an uploaded file is kept, and a batch that has ended
    #[arg(long, env = "INFERRY_BATCH_RETENTION", value_name = "TIME", default_value = "30d")]
    #[arg(value_parser = seconds)]
    batch_retention: u64,
    /// How many servers of a NATS cluster keep a copy of each file and batch
    #[arg(long, env = "INFERRY_BATCH_REPLICAS", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u8).range(1..=5))]
    batch_replicas: u8,
    /// How long a client may take to send a request's head or body, or to read on
    #[arg(long, env = "INFERRY_CLIENT_TIMEOUT", value_name = "SECONDS", default_value_t = 30)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    client_timeout: u32,
    /// After SIGTERM, how long open requests may take to finish
    #[arg(long, env = "INFERRY_DRAIN_TIMEOUT", value_name = "SECONDS", default_value_t = 30)]
    drain_timeout: u32,
    /// How many threads serve requests [default: one for each core, up to 8]
    #[arg(long, env = "INFERRY_THREADS", value_name = "N", value_parser = value_parser!(u8).range(1..))]
    threads: Option<u8>,
    #[command(flatten)]
    metrics: MetricsFlag,
}

impl Args {
    pub fn threads(&self) -> usize {
        // All frames come through one connection, whose task could not keep more busy.
        let cores = std::thread::available_parallelism().map_or(1, usize::from).min(8);
        self.threads.map_or(cores, usize::from)
    }
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::listen()?;
    let (policy, tls) = (args.policy.watch()?, args.https.watch()?);
    // Not a value parser, whose error would print the key.
    let api_keys: Vec<_> = args.api_key.iter().map(|key| key.trim().to_owned()).collect();
    anyhow::ensure!(!api_keys.iter().any(String::is_empty), "--api-key: a key can't be empty");
    let images = Images::from_hosts(args.image_host).context("--image-host: no HTTP client")?;
    let _spans = Exporter::from_env("inferry-gateway")?;
    let monitor = args.metrics.serve("gateway").await?;
    // Each client takes a file, and the usual soft limit is 1,024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let listener = inferry_gateway::listen(args.listen)
        .with_context(|| format!("can't listen on {}: change --listen", args.listen))?;
    let scheme = if tls.is_some() { "https" } else { "http" };
    tracing::info!("listening at {scheme}://{}", listener.local_addr()?);
    if api_keys.is_empty() && policy.get().keys.is_empty() && !args.listen.ip().is_loopback() {
        tracing::warn!("anyone who can reach this address may use the fleet: set --api-key");
    }

    let gateway = Gateway::new(Config {
        api_keys,
        policy,
        cors_origins: args.cors_origin,
        images,
        tls,
        held_models: args.hold_model,
        hold_timeout: Duration::from_secs(args.hold_timeout.into()),
        batches: BatchConfig {
            subjects: args.bus.subjects.clone(),
            jetstream: args.bus.jetstream()?,
            retention_seconds: args.batch_retention,
            replicas: args.batch_replicas,
        },
        client_timeout: Duration::from_secs(args.client_timeout.into()),
        drain_timeout: Duration::from_secs(args.drain_timeout.into()),
    });
    monitor.watch(gateway.clone());
    let connect = async {
        gateway.attach(args.bus.wait().await?);
        tracing::info!("ready");
        std::future::pending().await
    };
    tokio::select! {
        () = Arc::clone(&gateway).serve(listener, async || signals.next().await) => Ok(ExitCode::SUCCESS),
        failure = connect => failure,
    }
}

fn origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/');
    match origin.split_once("://") {
        Some((_, host)) if !host.contains(['/', '*']) => Ok(origin.to_owned()),
        None if origin == "*" => Ok(origin.to_owned()),
        _ => Err("expected `*`, or an origin such as https://chat.example.com"),
    }
}
