//! The server passes on subjects and headers that async-nats can't read. Each costs only its own job.

use futures_util::StreamExt;
use inferry_testkit::{Bus, Inbox, in_time, roles};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::tls::{issue, tls_config};
use crate::*;

const JOBS: &str = "llm.v1.completion.story";
const JOB: &str = r#"{"prompt":"x","max_tokens":1}"#;
const DROPPED: &str = "dropped a message";

const BAD_REPLIES: [&[u8]; 2] = [b"_INBOX.caf\xe9", b"\xff"];
const BAD_HEADERS: [&[u8]; 10] = [
    b"NATS/1.0\r\nInferry-Tenant: caf\xe9\r\n\r\n",
    b"NATS/1.0\r\nnats-request-info: {\"acc\":\"\xe9\"}\r\n\r\n",
    b"NATS/1.0\r\nNats-Request-Info: {\r\n a:\xe9}\r\n\r\n",
    b"NATS/1.0\r\nCaf\xe9: a\r\n\r\n",
    "NATS/1.0\r\nCafé: a\r\n\r\n".as_bytes(),
    b"NATS/1.0\r\nA B: c\r\n\r\n",
    b"NATS/1.0\r\nno colon\r\n\r\n",
    b"NATS/1.0\r\n goes on: from nothing\r\n\r\n",
    b"NATS/1.0 OK\r\n\r\n",
    b"HTTP/1.1\r\n\r\n",
];

/// A caller whose library checks nothing.
struct Sender(BufReader<TcpStream>);

impl Sender {
    async fn connect(server: &NatsServer, login: &str) -> Self {
        let mut socket = TcpStream::connect(("127.0.0.1", server.port())).await.unwrap();
        let connect = format!("CONNECT {{{login}\"headers\":true,\"verbose\":false}}\r\n");
        socket.write_all(connect.as_bytes()).await.unwrap();
        Self(BufReader::new(socket))
    }

    /// Returns once the server has passed the job on.
    async fn send(&mut self, subject: &[u8], reply: &[u8], headers: &[u8]) {
        let (verb, sizes) = match headers.len() {
            0 => ("PUB ", format!(" {}\r\n", JOB.len())),
            size => ("HPUB ", format!(" {size} {}\r\n", size + JOB.len())),
        };
        let line = [verb.as_bytes(), subject, b" ", reply, sizes.as_bytes()].concat();
        let message = [&line, headers, JOB.as_bytes(), b"\r\nPING\r\n"].concat();
        self.0.write_all(&message).await.unwrap();
        let mut lines = (&mut self.0).lines();
        while in_time("a PONG", lines.next_line()).await.unwrap().unwrap() != "PONG" {}
    }

    /// Sends each kind of bad message, with a plain request after each.
    async fn assert_harmless(&mut self, nats: &async_nats::Client, worker: &mut Process) {
        let control = format!("llm.v1.control.{}.", worker.logged_after("worker=\"").await);
        let control = [control.as_bytes(), b"\xe9"].concat();
        let (jobs, plain) = (JOBS.as_bytes(), b"NATS/1.0\r\nA: b\r\n\r\n".as_slice());
        let mut messages: Vec<[&[u8]; 3]> = vec![[&control, b"x", b""]];
        messages.push([jobs, "a\u{a0}b".as_bytes(), plain]);
        messages
            .extend(BAD_REPLIES.into_iter().flat_map(|it| [[jobs, it, b""], [jobs, it, plain]]));
        messages.extend(BAD_HEADERS.map(|headers| [jobs, b"x", headers]));
        for [subject, reply, headers] in messages {
            self.send(subject, reply, headers).await;
            assert_eq!(Inbox::of(nats, JOBS, JOB).await.frame().await["type"], "result");
        }
        worker.logged("so_far=16").await;
        let log = worker.stderr();
        assert!(!log.contains("disconnected") && log.matches(DROPPED).count() == 5, "{log}");
    }
}

#[tokio::test]
async fn a_malformed_message_costs_no_other_job_anything() {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::ZERO));
    let mut worker = bus.worker(INFERRY, &["--engine", &engine.url()]).await;
    Sender::connect(&bus.server, "").await.assert_harmless(&bus.nats, &mut worker).await;
    assert_eq!(engine.calls().opened, 16, "only the plain requests ran");
}

#[tokio::test]
async fn nor_does_it_over_tls() {
    let home = Home::new();
    issue(&home, "ca", &["server"]);
    let config = format!("allow_non_tls: true\n{}", tls_config(&home, ""));
    let bus = Bus::on(home.server(&config).await).await;
    let mut worker = home.worker(&format!("--nats {} --nats-ca ca.pem", bus.server.url()));
    bus.reach(&mut worker).await;
    Sender::connect(&bus.server, "").await.assert_harmless(&bus.nats, &mut worker).await;
}

#[tokio::test]
async fn a_job_is_served_if_only_a_header_of_no_meaning_here_is_latin_1() {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::ZERO));
    let mut worker = bus.worker(INFERRY, &["--engine", &engine.url()]).await;
    let mut inbox = bus.nats.subscribe("_INBOX.a").await.unwrap();
    bus.reach(&mut worker).await;
    let headers = b"NATS/1.0\r\nUser: Jos\xe9\r\nAccept: application/json\r\n\r\n";
    Sender::connect(&bus.server, "").await.send(JOBS.as_bytes(), b"_INBOX.a", headers).await;
    let reply = in_time("a reply", inbox.next()).await.unwrap();
    assert!(reply.payload.starts_with(br#"{"type":"result""#), "{reply:?}");
}

#[tokio::test]
async fn a_job_whose_headers_swallow_the_name_of_its_account_is_refused() {
    let home = Home::new();
    let server = roles::server(home.folder.path(), None, "").await;
    let flags = |user| format!("--nats {} {}", server.url(), roles::flags(user));
    let mut worker = home.worker(&flags("worker"));
    worker.logged("worker=").await;
    home.ask(&flags("partner")).await;

    let mut sender = Sender::connect(&server, r#""user":"partner","pass":"partner-s3cret","#).await;
    let options = roles::log_in(async_nats::ConnectOptions::new(), "partner");
    let nats = options.connect(server.url()).await.unwrap();
    let mut inbox = nats.subscribe("_INBOX.partner.a").await.unwrap();
    Inbox::of(&nats, "llm.v1.models", "").await.message().await;
    for headers in [b"NATS/1.0\r\nA: b\r\n".as_slice(), b"NATS/1.0\r\nA: \xe9\r\n \r\n"] {
        sender.send(JOBS.as_bytes(), b"_INBOX.partner.a", headers).await;
        let reply = in_time("a refusal", inbox.next()).await.unwrap();
        assert!(String::from_utf8_lossy(&reply.payload).contains("Nats-Request-Info"), "{reply:?}");
    }
    home.ask(&flags("partner")).await;
    assert_eq!(home.engine.calls().opened, 2);
}

#[tokio::test]
async fn a_worker_moves_to_a_server_that_only_its_cluster_named() {
    let home = Home::new();
    let cluster = |port, more| format!("cluster {{ name: c, listen: 127.0.0.1:{port}, {more} }}");
    let port = inferry_testkit::spare_port();
    let first = Bus::on(home.server(&cluster(port, String::new())).await).await;
    let route = format!("routes: [\"nats://127.0.0.1:{port}\"]");
    let second = home.server(&cluster(inferry_testkit::spare_port(), route)).await;
    let second = Bus::on(second).await;
    let mut worker = home.worker(&format!("--nats {}", first.server.url()));
    second.reach(&mut worker).await;

    drop(first);
    worker.logged_times("NATS: connected", 2).await;
    second.reach(&mut worker).await;
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn no_other_process_gets_through_the_workers_relay() {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::ZERO));
    let mut worker = bus.worker(INFERRY, &["--engine", &engine.url()]).await;
    let files = std::fs::read_dir(format!("/proc/{}/fd", worker.id())).unwrap();
    let files = Vec::from_iter(files.filter_map(|it| std::fs::read_link(it.ok()?.path()).ok()));
    let sockets = std::fs::read_to_string(format!("/proc/{}/net/tcp", worker.id())).unwrap();
    let own_listener = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let is_own = words[3] == "0A" && files.contains(&format!("socket:[{}]", words[9]).into());
        is_own.then(|| u16::from_str_radix(words[1].split_once(':').unwrap().1, 16).unwrap())
    };
    let port = sockets.lines().find_map(own_listener).unwrap();

    let stranger = async_nats::ConnectOptions::new().name("inferry");
    assert!(stranger.connect(format!("127.0.0.1:{port}")).await.is_err());
    bus.reach(&mut worker).await;
    assert!(!worker.stderr().contains("disconnected"));
}

#[tokio::test]
async fn denied_publishes_are_one_warning_for_each_family_of_subjects() {
    let home = Home::new();
    let config = r#"no_auth_user: a, authorization { users: [{user: a, password: a},
        {user: w, password: w, permissions {publish {deny: ["one.>", "two.>"]}}}] }"#;
    let bus = Bus::on(home.server(config).await).await;
    let flags = "--nats-user w --nats-password w --log info,inferry::bus=debug";
    let mut command = Command::new(INFERRY);
    command.args(["worker", "--nats", &bus.server.url(), "--engine", &home.engine.url()]);
    let mut worker = Process::from_command(command.args(flags.split(' ')));
    bus.reach(&mut worker).await;
    for reply in ["one.a", "two.a", "one.b.c", "two.b", "one.c"] {
        bus.nats.publish_with_reply(JOBS, reply, JOB.into()).await.unwrap();
        worker.logged(&format!("Publish to \"{reply}\"")).await;
    }
    let log = worker.stderr();
    let warnings = log.lines().filter(|line| line.contains("WARN") && line.contains("Violation"));
    assert_eq!(warnings.count(), 2, "{log}");
}
