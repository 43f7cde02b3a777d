//! A fleet on the NATS configuration that inferry ships, with its users and accounts.

use inferry_local::NatsServer;
use inferry_testkit::{PacedEngine, roles};

use crate::*;

pub struct Site {
    server: NatsServer,
    pub engine: PacedEngine,
    _store: tempfile::TempDir,
}

impl Site {
    pub async fn start() -> Self {
        let store = tempfile::tempdir().unwrap();
        let server = roles::server(store.path(), None, "").await;
        Self { server, engine: PacedEngine::start(Duration::ZERO), _store: store }
    }

    fn spawn(&self, user: &str, command: &str, flags: &[&str]) -> Process {
        let own = format!("{command} --nats {} {}", self.server.url(), roles::flags(user));
        inferry(&[&Vec::from_iter(own.split(' ')), flags].concat(), &[])
    }

    pub async fn worker(&self) -> Process {
        let worker =
            self.spawn("worker", "worker", &["--engine", &self.engine.url(), "--model", MODEL]);
        let is_found =
            async || self.run("status", "status", &[]).await.1.contains(MODEL).then_some(());
        eventually("the worker", is_found).await;
        worker
    }

    /// A command's exit status, and all that it wrote.
    pub async fn run(&self, user: &str, command: &str, flags: &[&str]) -> (i32, String) {
        let mut process = self.spawn(user, command, flags);
        (process.exit().await.code().unwrap(), process.stdout() + &process.stderr())
    }
}
