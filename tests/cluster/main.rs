//! The `inferry` binary on a NATS server that is shared with others.

#![cfg(test)]

mod accounts;
mod bad_bytes;
mod contexts;
mod logins;
mod rotation;
mod tls;

use std::time::Duration;

use inferry_local::NatsServer;
use inferry_testkit::{PacedEngine, Process};
use tempfile::TempDir;
use tokio::process::Command;

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
/// Part of every password and token.
const SECRET: &str = "s3cret";

/// A user's home folder, where commands run.
struct Home {
    folder: TempDir,
    engine: PacedEngine,
}

impl Home {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), engine: PacedEngine::start(Duration::ZERO) }
    }

    /// Returns the file's full path.
    fn write(&self, name: &str, text: &str) -> String {
        let path = self.folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, text).unwrap();
        path.to_str().unwrap().to_owned()
    }

    async fn server(&self, config: &str) -> NatsServer {
        NatsServer::start(None, &["--config", &self.write("nats.conf", config)]).await.unwrap()
    }

    /// `line` is split at spaces, and its `NAME=value` words are variables.
    fn run(&self, line: &str) -> Process {
        let mut command = Command::new(INFERRY);
        command.env_clear().env("HOME", self.folder.path()).current_dir(&self.folder);
        for word in line.split_whitespace() {
            match word.split_once('=') {
                Some((name, value)) => command.env(name, value),
                None => command.arg(word),
            };
        }
        Process::from_command(&mut command)
    }

    fn worker(&self, flags: &str) -> Process {
        self.run(&format!("worker --engine {} {flags}", self.engine.url()))
    }

    /// Retries, since nothing tells a caller when the server has a new worker's subscriptions.
    async fn ask(&self, flags: &str) -> Process {
        loop {
            let mut ask = self.run(&format!("ask --model story {flags} Hello"));
            if ask.exit().await.success() || !ask.stderr().contains("no worker") {
                assert!(ask.stdout().starts_with("Once"), "{flags}: {}", ask.stderr());
                return ask;
            }
        }
    }

    /// A worker and a caller get through with these flags, and log no secret.
    async fn assert_serves(&self, flags: &str, secret: &str) {
        let flags = format!("{flags} --log trace");
        let mut worker = self.worker(&flags);
        worker.logged("worker=").await;
        let ask = inferry_testkit::in_time("an answer", self.ask(&flags)).await;
        for log in [worker.stderr(), ask.stderr()] {
            assert!(!log.contains(secret), "{log}");
        }
    }

    /// A worker stops at start, and its last line has this advice.
    async fn assert_stops(&self, flags: &str, advice: &str) {
        let mut worker = self.worker(flags);
        assert_eq!(worker.exit().await.code(), Some(1), "{flags}: {}", worker.stderr());
        let log = worker.stderr();
        assert!(log.lines().last().unwrap().contains(advice), "{flags}: {log}");
        assert!(!log.contains(SECRET), "{flags}: {log}");
    }
}
