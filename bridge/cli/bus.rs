use std::time::Duration;

use anyhow::Context;
use async_nats::{ConnectOptions, Event};
use inferry_client::Client;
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
    pub async fn connect(&self) -> anyhow::Result<Client> {
        let options = ConnectOptions::new()
            .name("inferry")
            .ping_interval(Duration::from_secs(10))
            .event_callback(|event| async move {
                match event {
                    Event::Connected | Event::Closed => tracing::info!("NATS: {event}"),
                    _ => tracing::warn!("NATS: {event}"),
                }
            });
        let client = Client::connect_with(&self.nats, options).await;
        Ok(client.context("can't connect to --nats")?.with_subjects(self.subjects.clone()))
    }
}
