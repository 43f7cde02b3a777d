//! Servers on the configuration that inferry ships, and its users.

use std::path::Path;

use async_nats::ConnectOptions;
use inferry_local::NatsServer;

const CONFIG: &str = include_str!("../../../deploy/nats/nats.conf");
const USERS: [&str; 6] = ["worker", "app", "batch", "status", "operator", "partner"];

/// Keeps its store in `folder`. `more` is added to the configuration.
pub async fn server(folder: &Path, port: Option<u16>, more: &str) -> NatsServer {
    // The file's variables are looked up in the file first, and then in the environment.
    let variables = USERS.map(|user| format!("{}_PASSWORD: {}\n", user.to_uppercase(), key(user)));
    let config = folder.join("nats.conf");
    std::fs::write(&config, [&variables.concat(), CONFIG, more].concat()).unwrap();
    let flags = ["--config", config.to_str().unwrap(), "--store_dir", folder.to_str().unwrap()];
    match port {
        Some(port) => crate::ports::start_on(port, &flags).await,
        None => NatsServer::start(None, &flags).await.unwrap(),
    }
}

fn key(user: &str) -> String {
    format!("{user}-s3cret")
}

/// A command's flags for this user.
pub fn flags(user: &str) -> String {
    format!("--nats-user {user} --nats-password {} --nats-inbox-prefix _INBOX.{user}", key(user))
}

pub fn log_in(options: ConnectOptions, user: &str) -> ConnectOptions {
    options.user_and_password(user.into(), key(user)).custom_inbox_prefix(format!("_INBOX.{user}"))
}
