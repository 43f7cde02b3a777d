use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

const PROGRAM_VARIABLE: &str = "INFERRY_NATS_SERVER";

#[derive(Debug, thiserror::Error)]
pub enum NatsError {
    #[error(
        "can't run {program:?}: install nats-server (`apt install nats-server` or `brew install \
         nats-server`), or set {PROGRAM_VARIABLE} to its path"
    )]
    NotRun { program: OsString, source: std::io::Error },
    #[error("nats-server stopped at start: {0}")]
    Stopped(String),
    #[error("can't make a temporary folder for JetStream")]
    NoStore(#[source] std::io::Error),
}

/// A `nats-server` process on the loopback address. Dropping it kills the process.
pub struct NatsServer {
    port: u16,
    process: Child,
    store: Option<TempDir>,
}

impl NatsServer {
    /// Returns once the server listens. With no `port` it takes a free one.
    pub async fn start(port: Option<u16>, arguments: &[&str]) -> Result<Self, NatsError> {
        let port = port.map_or_else(|| "-1".to_owned(), |port| port.to_string());
        let spawn = |program: OsString| {
            Command::new(&program)
                .args(["--addr", "127.0.0.1", "--port", &port])
                .args(arguments)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::piped())
                .kill_on_drop(true)
                .spawn()
                .map_err(|source| NatsError::NotRun { program, source })
        };
        let mut process = match std::env::var_os(PROGRAM_VARIABLE).filter(|path| !path.is_empty()) {
            Some(program) => spawn(program),
            None => spawn("nats-server".into()).or_else(|error| {
                other_places()
                    .find_map(|folder| spawn(folder.join("nats-server").into()).ok())
                    .ok_or(error)
            }),
        }?;

        let mut last_line = String::new();
        if let Some(log) = process.stderr.take() {
            let mut log = BufReader::new(log);
            while let Ok(Some(line)) = (&mut log).lines().next_line().await {
                if let Some(port) = listening_port(&line) {
                    // The server would block on a full pipe.
                    tokio::spawn(
                        async move { tokio::io::copy(&mut log, &mut tokio::io::sink()).await },
                    );
                    return Ok(Self { port, process, store: None });
                }
                if !line.is_empty() {
                    last_line = line;
                }
            }
        }
        Err(NatsError::Stopped(last_line))
    }

    /// With JetStream, whose store is a temporary folder that goes with the server.
    pub async fn with_jetstream(port: Option<u16>) -> Result<Self, NatsError> {
        let store = TempDir::with_prefix("inferry-").map_err(NatsError::NoStore)?;
        let folder = store.path().to_string_lossy();
        let mut server = Self::start(port, &["--jetstream", "--store_dir", &folder]).await?;
        server.store = Some(store);
        Ok(server)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    pub fn process_id(&self) -> Option<u32> {
        self.process.id()
    }
}

/// Where Debian installs it, which only root's PATH has, and where `./dev` unpacks it.
fn other_places() -> impl Iterator<Item = PathBuf> {
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let unpacked = cache.map(|it| ["sbin", "bin"].map(|bin| it.join("inferry/nats/usr").join(bin)));
    [PathBuf::from("/usr/sbin")].into_iter().chain(unpacked.into_iter().flatten())
}

fn listening_port(line: &str) -> Option<u16> {
    line.split_once("Listening for client connections on 127.0.0.1:")?.1.trim().parse().ok()
}
