//! Three NATS servers, three workers and three engines, each a process that can be started again.

use std::time::Duration;

use inferry_client::Client;
use inferry_local::NatsServer;
use inferry_testkit::{PacedProcess, Process, roles, spare_port};
use tempfile::TempDir;

use crate::INFERRY;
use crate::link::{Cable, link};

const SIZE: usize = 3;

pub trait Node {
    fn process_id(&self) -> u32;
    /// Once its process has been told to end.
    async fn restart(&mut self);
}

pub struct Server {
    process: NatsServer,
    folder: TempDir,
    config: String,
}

pub struct Engine {
    pub process: PacedProcess,
    port: u16,
    pace: Duration,
    /// Of the processes before this one.
    pub earlier_calls: usize,
}

pub struct Worker {
    pub process: Process,
    line: String,
    /// Of the processes before this one.
    pub earlier_log: String,
}

pub struct Fleet {
    pub servers: Vec<Server>,
    pub engines: Vec<Engine>,
    pub workers: Vec<Worker>,
    /// What each cable joins, and the cable.
    pub cables: Vec<(&'static str, Cable)>,
}

impl Fleet {
    pub async fn of_servers() -> Self {
        let mut fleet = Self {
            servers: Vec::new(),
            engines: Vec::new(),
            workers: Vec::new(),
            cables: Vec::new(),
        };
        fleet.start_servers().await;
        fleet
    }

    pub async fn add_workers(&mut self, pace: Duration, slots: usize) {
        for _ in 0..SIZE {
            let port = spare_port();
            let process = PacedProcess::spawn(pace, ([127, 0, 0, 1], port).into());
            self.engines.push(Engine { process, port, pace, earlier_calls: 0 });
            let line = format!(
                "worker --nats {} {} --engine http://{} --max-concurrency {slots} --drain-timeout 1 --publish-usage",
                self.urls("a worker from NATS").await,
                roles::flags("worker"),
                link(port, &[&self.cable("a worker from its engine")]).await,
            );
            self.workers.push(Worker { process: spawn(&line), line, earlier_log: String::new() });
        }
        for worker in &mut self.workers {
            worker.process.logged("worker=").await;
        }
    }

    /// A new connection, on a cable of its own.
    pub async fn caller(&mut self, user: &str) -> Client {
        let options = roles::log_in(Client::connect_options(), user);
        Client::connect_with(&self.urls("a caller from NATS").await, options).await.unwrap()
    }

    /// A new connection to one server.
    pub async fn direct(&self, user: &str, server: usize) -> async_nats::Client {
        let options = roles::log_in(Client::connect_options(), user).retry_on_initial_connect();
        options.connect(self.servers[server].process.url()).await.unwrap()
    }

    async fn start_servers(&mut self) {
        let ends = [(); SIZE].map(|()| (spare_port(), self.cable("a server from the others")));
        for (port, cable) in &ends {
            let mut routes = Vec::new();
            for (other, far_cable) in ends.iter().filter(|(other, _)| other != port) {
                routes.push(format!("nats://{}", link(*other, &[cable, far_cable]).await));
            }
            // Nobody may learn a way round the cables, so it advertises a port that is closed.
            let config = format!(
                "server_name: n{port}\ncluster {{ name: chaos, listen: 127.0.0.1:{port}, \
                 routes: {routes:?}, no_advertise: true, advertise: \"127.0.0.1:{}\" }}",
                spare_port()
            );
            let folder = tempfile::tempdir().unwrap();
            let process = roles::server(folder.path(), Some(spare_port()), &config).await;
            self.servers.push(Server { process, folder, config });
        }
    }

    async fn urls(&mut self, joins: &'static str) -> String {
        let (cable, mut urls) = (self.cable(joins), Vec::new());
        for server in &self.servers {
            urls.push(link(server.process.port(), &[&cable]).await);
        }
        urls.join(",")
    }

    fn cable(&mut self, joins: &'static str) -> Cable {
        let cable = Cable::default();
        self.cables.push((joins, cable.clone()));
        cable
    }
}

fn spawn(line: &str) -> Process {
    Process::spawn(INFERRY, &Vec::from_iter(line.split(' ')))
}

impl Node for Server {
    fn process_id(&self) -> u32 {
        self.process.process_id().unwrap()
    }

    async fn restart(&mut self) {
        let port = Some(self.process.port());
        self.process = roles::server(self.folder.path(), port, &self.config).await;
    }
}

impl Node for Engine {
    fn process_id(&self) -> u32 {
        self.process.0.id()
    }

    async fn restart(&mut self) {
        self.process.0.exit().await;
        self.earlier_calls += self.process.calls().unwrap_or_default().opened;
        self.process = PacedProcess::spawn(self.pace, ([127, 0, 0, 1], self.port).into());
        self.process.0.logged("calls").await;
    }
}

impl Node for Worker {
    fn process_id(&self) -> u32 {
        self.process.id()
    }

    async fn restart(&mut self) {
        let status = self.process.exit().await;
        assert!(matches!(status.code(), None | Some(0)), "{status}: {}", self.process.stderr());
        self.earlier_log += &self.process.stderr();
        self.process = spawn(&self.line);
        self.process.logged("worker=").await;
    }
}
