use std::time::Duration;

use anyhow::{Context, anyhow};
use async_nats::{ConnectOptions, Event, ServerAddr};
use inferry_schemas::Subjects;

#[derive(clap::Args)]
pub struct Bus {
    /// The NATS server
    #[arg(long, env = "INFERRY_NATS", hide_env_values = true, value_name = "URL")]
    #[arg(default_value = "nats://127.0.0.1:4222")]
    nats: String,
    /// The first token of the fleet's subjects
    #[arg(long = "prefix", env = "INFERRY_PREFIX", value_name = "PREFIX", default_value = "llm")]
    pub subjects: Subjects,
}

impl Bus {
    /// The error's cause is an [`async_nats::ConnectError`] if the URL was good.
    pub async fn connect(&self) -> anyhow::Result<async_nats::Client> {
        // The URL may hold a password, so no message repeats it.
        let server: ServerAddr =
            self.nats.parse().map_err(|_| anyhow!("--nats must look like nats://HOST:PORT"))?;
        let options = match (server.username(), server.password()) {
            (Some(user), Some(password)) => {
                ConnectOptions::with_user_and_password(decode(user), decode(password))
            }
            (Some(token), None) => ConnectOptions::with_token(decode(token)),
            _ => ConnectOptions::new(),
        };
        let place = format!("{}:{}", server.host(), server.port());
        options
            .name("inferry")
            .ping_interval(Duration::from_secs(10))
            .event_callback(|event| async move {
                match event {
                    Event::Connected | Event::Closed => tracing::info!("NATS: {event}"),
                    _ => tracing::warn!("NATS: {event}"),
                }
            })
            .connect(server)
            .await
            .with_context(|| format!("can't connect to NATS at {place}"))
    }
}

fn decode(part: &str) -> String {
    percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned()
}
