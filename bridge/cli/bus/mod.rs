//! The flags that every command has for NATS, and the connection that they describe.

mod access;
mod context;
mod events;
mod failure;
mod login;
mod relay;
mod reload;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use async_nats::{ConnectOptions, Event};
use inferry_client::Client;
use inferry_schemas::Subjects;
use inferry_store::{ApiPrefix, Store};
use inferry_worker::Denied;

use access::Access;
use context::Context;
use events::log_events;
pub use failure::Unreachable;
use login::Login;
use tls::Tls;

/// At `trace`, async-nats logs the credentials that it sends.
pub const NO_WIRE_LOG: &str = "async_nats::connection=off";
/// What the server calls the connection.
const NAME: &str = "inferry";
const DEFAULT_SERVER: &str = "nats://127.0.0.1:4222";
const RETRY_AFTER: Duration = Duration::from_millis(250);

#[derive(Clone, clap::Args)]
pub struct Bus {
    /// A NATS server. Repeat it, or use commas, for more [default: the context's, else
    /// nats://127.0.0.1:4222]
    #[arg(long, env = "INFERRY_NATS", hide_env_values = true, value_name = "URL")]
    #[arg(help_heading = access::HEADING)]
    nats: Vec<String>,
    /// The first token of the fleet's subjects
    #[arg(long = "prefix", env = "INFERRY_PREFIX", value_name = "PREFIX", default_value = "llm")]
    #[arg(help_heading = access::HEADING)]
    pub subjects: Subjects,
    /// A context of the nats CLI [default: the selected one, unless --nats is set]
    #[arg(long, env = "INFERRY_NATS_CONTEXT", value_name = "NAME|FILE")]
    #[arg(help_heading = access::HEADING)]
    nats_context: Option<String>,
    /// The JetStream domain that has the batches, as from a leaf node [default: the context's]
    #[arg(long, env = "INFERRY_JS_DOMAIN", value_name = "NAME", value_parser = ApiPrefix::of_domain)]
    #[arg(help_heading = access::HEADING)]
    js_domain: Option<ApiPrefix>,
    /// The prefix under which this account imports JetStream's API [default: the context's]
    #[arg(
        long,
        env = "INFERRY_JS_API_PREFIX",
        value_name = "PREFIX",
        conflicts_with = "js_domain"
    )]
    #[arg(help_heading = access::HEADING)]
    js_api_prefix: Option<ApiPrefix>,
    /// The least max_payload on the way to any caller or worker, if it is less than the server's
    #[arg(long, env = "INFERRY_NATS_MAX_PAYLOAD", value_name = "BYTES", help_heading = access::HEADING)]
    #[arg(value_parser = clap::value_parser!(u32).range(8192..))]
    nats_max_payload: Option<u32>,
    #[command(flatten)]
    access: Access,
    #[arg(skip)]
    pub denied: Denied,
}

#[derive(Clone)]
struct Settings {
    servers: String,
    /// With no login and no TLS.
    options: ConnectOptions,
    login: Login,
    tls: Tls,
    max_payload: Option<u32>,
}

impl Settings {
    /// For a connection that is only a trial.
    fn silenced(self) -> Self {
        Self { options: self.options.event_callback(|_| std::future::ready(())), ..self }
    }
}

impl Bus {
    /// Tries each server once.
    pub async fn connect(&self) -> anyhow::Result<Client> {
        let settings = self.settings()?;
        match settings.max_payload {
            Some(_) => self.attempt_filtered(settings).await.map(|(client, _)| client),
            None => self.attempt(settings).await,
        }
    }

    /// The same, and what the server complains of goes to `hear` in place of the log.
    pub async fn connect_and_hear(
        &self,
        hear: impl Fn(String) + Send + Sync + 'static,
    ) -> anyhow::Result<Client> {
        let mut settings = self.settings()?;
        settings.options = settings.options.event_callback(move |event| {
            if let Event::ServerError(complaint) = event {
                hear(complaint.to_string());
            }
            std::future::ready(())
        });
        self.attempt(settings).await
    }

    /// Waits for a server to come up, but not for one that refuses us.
    pub async fn wait(&self) -> anyhow::Result<Client> {
        let settings = self.settings()?;
        // Only the relay can change its secrets, or what the server says of itself.
        let Settings { login, tls, max_payload, .. } = &settings;
        let has_files = login.creds.is_some() || login.seed.is_some() || tls.is_asked_for();
        if has_files || max_payload.is_some() || self.context_name().is_some() {
            return self.wait_filtered().await;
        }
        until_reached(|| self.attempt(settings.clone())).await
    }

    /// The same, for a process that takes anyone's messages: no malformed one ends its connection.
    /// SIGHUP reads its credentials and certificates again.
    pub async fn wait_filtered(&self) -> anyhow::Result<Client> {
        let settings = self.settings()?;
        let (client, relay) = until_reached(|| self.attempt_filtered(settings.clone())).await?;
        reload::watch(self, settings, client.nats().clone(), relay)?;
        Ok(client)
    }

    pub fn jetstream(&self) -> anyhow::Result<ApiPrefix> {
        let flag = self.js_domain.clone().or(self.js_api_prefix.clone());
        Ok(flag.or(self.context()?.jetstream).unwrap_or_default())
    }

    pub fn store(&self, client: &Client) -> anyhow::Result<Store> {
        Ok(Store::new(client.nats().clone(), self.subjects.clone(), self.jetstream()?))
    }

    async fn attempt(&self, settings: Settings) -> anyhow::Result<Client> {
        let Settings { servers, options, login, tls, .. } = settings;
        let client = Client::connect_with(&servers, tls.apply(login.apply(options)?)).await;
        Ok(client.map_err(failure::explain)?.with_subjects(self.subjects.clone()))
    }

    async fn attempt_filtered(
        &self,
        settings: Settings,
    ) -> anyhow::Result<(Client, Arc<relay::Relay>)> {
        let cause = match relay::connect(settings.clone()).await {
            Ok((client, relay)) => return Ok((client.with_subjects(self.subjects.clone()), relay)),
            Err(error) => error.to_string(),
        };
        // Through the relay most failures look alike, and a direct attempt tells them apart.
        self.attempt(settings.silenced()).await?;
        Err(Unreachable { cause }.into())
    }

    /// The selected context's credentials are not meant for a server that a flag names.
    fn context_name(&self) -> Option<String> {
        self.nats_context.clone().or_else(|| self.nats.is_empty().then(context::selected)?)
    }

    fn context(&self) -> anyhow::Result<Context> {
        Ok(self.context_name().as_deref().map(Context::load).transpose()?.unwrap_or_default())
    }

    fn settings(&self) -> anyhow::Result<Settings> {
        let context = self.context()?;
        self.context_name().inspect(|name| tracing::info!(name, "using a NATS context"));
        let servers = match context.url {
            _ if !self.nats.is_empty() => self.nats.join(","),
            Some(url) => url,
            None => DEFAULT_SERVER.to_owned(),
        };
        let url_has_login = self.nats.iter().any(|url| url.contains('@'));
        ensure!(
            !(url_has_login && self.access.has_login()),
            "--nats holds credentials and so does another flag: keep one of them"
        );
        let access = self.access.clone().or(context.access, url_has_login);
        let (options, login, tls) =
            access.apply(Client::connect_options().name(NAME), &self.subjects)?;
        let options = log_events(options, &self.subjects, self.denied.clone());
        Ok(Settings { servers, options, login, tls, max_payload: self.nats_max_payload })
    }
}

async fn until_reached<T, Attempt: Future<Output = anyhow::Result<T>>>(
    attempt: impl Fn() -> Attempt,
) -> anyhow::Result<T> {
    let mut last_cause = String::new();
    loop {
        let cause = match attempt().await {
            Ok(client) => return Ok(client),
            Err(error) => error.downcast::<Unreachable>()?.cause,
        };
        if cause != last_cause {
            tracing::info!(cause, "waiting for NATS");
        }
        last_cause = cause;
        tokio::time::sleep(RETRY_AFTER).await;
    }
}
