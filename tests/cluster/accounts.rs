//! The shipped server configuration: what each role needs works, and little else does.

use async_nats::{ConnectOptions, Event};
use futures_util::{FutureExt, StreamExt};
use inferry_client::Client;
use inferry_schemas::Job;
use inferry_testkit::{Inbox, in_time, roles};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::*;

const JOBS: &str = "llm.v1.completion.story";
/// One of the fleet's account, and one of another.
const CALLERS: [&str; 2] = ["app", "partner"];

pub struct Fleet {
    pub home: Home,
    pub server: NatsServer,
    workers: Vec<Process>,
}

struct User {
    nats: async_nats::Client,
    refusals: mpsc::UnboundedReceiver<String>,
}

impl Fleet {
    pub async fn start(flags: &str) -> Self {
        let mut home = Home::new();
        home.engine = PacedEngine::start(Duration::from_millis(5));
        let server = roles::server(home.folder.path(), None, "").await;
        let mut fleet = Self { home, server, workers: Vec::new() };
        fleet.add_worker(flags).await;
        fleet
    }

    pub fn flags(&self, user: &str) -> String {
        format!("--nats {} {}", self.server.url(), roles::flags(user))
    }

    async fn add_worker(&mut self, flags: &str) -> String {
        let mut worker = self.home.worker(&format!("{} {flags}", self.flags("worker")));
        let id = worker.logged_after("worker=\"").await;
        let (status, ping) = (self.user("status").await.nats, format!("$SRV.PING.inferry.{id}"));
        let answered = async { while status.request(ping.clone(), "".into()).await.is_err() {} };
        in_time("the worker's subscriptions", answered).await;
        self.workers.push(worker);
        id
    }

    async fn user(&self, name: &str) -> User {
        let (sender, refusals) = mpsc::unbounded_channel();
        let options = roles::log_in(ConnectOptions::new(), name).event_callback(move |event| {
            if let Event::ServerError(error) = event {
                let _ = sender.send(error.to_string().to_lowercase());
            }
            std::future::ready(())
        });
        User { nats: options.connect(self.server.url()).await.unwrap(), refusals }
    }

    pub fn assert_workers_were_refused_nothing(&self) {
        for log in self.workers.iter().map(Process::stderr) {
            assert!(!log.to_lowercase().contains("violation"), "{log}");
        }
    }
}

impl User {
    /// Starts a job that never ends by itself, and reads its first frame.
    async fn endless_job(&self, lease_ms: Option<u32>) -> (Inbox, Value) {
        let job = json!({"prompt": "x", "stream": true, "ignore_eos": true,
            "max_tokens": 1_000_000, "lease_ms": lease_ms});
        let mut inbox = Inbox::of(&self.nats, JOBS, job.to_string()).await;
        let first = inbox.any_frame().await;
        (inbox, first)
    }

    async fn control(&self, frame: &Value, body: Value) -> Inbox {
        Inbox::of(&self.nats, frame["control"].as_str().unwrap(), body.to_string()).await
    }

    async fn cancel(&self, frame: &Value, inbox: &mut Inbox) {
        self.control(frame, json!({"op": "cancel"})).await;
        let frames = inbox.rest().await;
        assert_eq!(frames[frames.len() - 2]["finish_reason"], "cancelled");
    }

    async fn assert_refused(&mut self, subject: &str) {
        let refusal = in_time(subject, self.refusals.recv()).await.unwrap();
        assert!(refusal.contains(&format!("{:?}", subject.to_lowercase())), "{refusal}");
    }
}

/// Three times what the server takes in one message.
fn large_job() -> Job {
    serde_json::from_value(json!({"prompt": "x", "user": "u".repeat(3 << 20)})).unwrap()
}

#[tokio::test]
async fn callers_of_both_accounts_get_answers_of_any_size() {
    let fleet = Fleet::start("").await;
    for name in CALLERS {
        fleet.home.ask(&fleet.flags(name)).await;
        let client = Client::new(fleet.user(name).await.nats);
        assert_eq!(client.models().await.unwrap()[0].model, "story");

        let mut whole = Inbox::of(client.nats(), JOBS, r#"{"prompt": "x"}"#).await;
        let large = client.answer("story", &large_job()).await.unwrap();
        assert_eq!(whole.frame().await["choices"][0]["text"], large.choices[0].text, "{name}");
    }
    fleet.assert_workers_were_refused_nothing();
}

#[tokio::test]
async fn callers_of_both_accounts_replay_cancel_and_lose_a_lease() {
    let fleet = Fleet::start("").await;
    for name in CALLERS {
        let user = fleet.user(name).await;
        let (mut inbox, announced) = user.endless_job(None).await;
        let seen = [inbox.frame().await, inbox.frame().await];
        let mut again =
            user.control(&announced, json!({"op": "replay", "from": seen[0]["seq"]})).await;
        assert_eq!([again.frame().await, again.frame().await], seen, "{name}");
        user.cancel(&announced, &mut again).await;

        let (mut inbox, _) = user.endless_job(Some(1000)).await;
        assert_eq!(inbox.rest().await.last().unwrap()["code"], 408, "{name}");
        fleet.home.engine.until(|calls| calls.open == 0).await;
    }
    fleet.assert_workers_were_refused_nothing();
}

#[tokio::test]
async fn frames_to_another_account_leave_no_routes_behind_in_the_server() {
    let fleet = Fleet::start("").await;
    for (name, is_probed) in [("app", true), ("partner", false)] {
        let (user, job) = (fleet.user(name).await, r#"{"prompt": "x", "stream": true}"#);
        let mut inbox = Inbox::of(&user.nats, JOBS, job).await;
        assert_eq!(inbox.message().await.reply.is_some(), is_probed, "{name}");
    }
}

#[tokio::test]
async fn waiting_jobs_of_both_accounts_move_to_a_new_worker() {
    let mut fleet = Fleet::start("--max-concurrency 1").await;
    let _occupant = fleet.user("app").await.endless_job(None).await;
    fleet.home.engine.until(|calls| calls.open == 1).await;
    let mut waiting = Vec::new();
    for name in CALLERS {
        let user = fleet.user(name).await;
        let large = Client::new(user.nats.clone()).stream("story", &large_job()).await.unwrap();
        let (inbox, ping) = user.endless_job(None).await;
        assert_eq!(ping["type"], "ping");
        waiting.push((user, inbox, ping, large));
    }

    let second = fleet.add_worker("").await;
    for (user, mut inbox, ping, large) in waiting {
        assert_eq!(inbox.frame().await["worker"], second);
        // At the subject that the first worker named.
        user.cancel(&ping, &mut inbox).await;
        assert_eq!(large.answer().await.unwrap().usage.completion_tokens, 16);
    }
    fleet.assert_workers_were_refused_nothing();
}

#[tokio::test]
async fn one_caller_can_neither_read_nor_cancel_the_job_of_another() {
    let fleet = Fleet::start("").await;
    for (owner, other) in [("app", "batch"), ("app", "partner"), ("partner", "app")] {
        let own_inboxes = format!("_INBOX.{owner}.>");
        let (owner, mut other) = (fleet.user(owner).await, fleet.user(other).await);
        let mut subscriptions = Vec::new();
        for subject in [">", "_INBOX.>", &own_inboxes, "_R_.>", "llm.>", JOBS, "llm.v1.control.>"] {
            subscriptions.push(other.nats.subscribe(subject.to_owned()).await.unwrap());
            other.assert_refused(subject).await;
        }
        let peers = "llm.peer.v1.spare.story";
        other.nats.publish(peers, "".into()).await.unwrap();
        other.assert_refused(peers).await;

        let (mut inbox, mut start) = owner.endless_job(None).await;
        if start["type"] == "ping" {
            start = inbox.frame().await;
        }
        let [worker, id] = ["worker", "id"].map(|field| start[field].as_str().unwrap());
        for guess in [id, worker, "*"] {
            let guess = json!({"control": format!("llm.v1.control.{worker}.{guess}")});
            other.control(&guess, json!({"op": "cancel"})).await;
            let mut replay = other.control(&guess, json!({"op": "replay", "from": 0})).await;
            assert_eq!(replay.frame().await["code"], 410);
        }
        // The guesses have been answered, so any frame that the job makes from here on is later.
        let mut rest = owner.control(&start, json!({"op": "replay", "from": 1})).await;
        let made = std::iter::from_fn(|| inbox.unread()).count();
        for _ in 0..made + 100 {
            let frame = rest.frame().await;
            assert!(frame["type"] == "delta" && frame["finish_reason"].is_null(), "{frame}");
        }
        owner.cancel(&start, &mut rest).await;
        assert!(subscriptions.iter_mut().all(|heard| heard.next().now_or_never().is_none()));
    }
}

#[tokio::test]
async fn a_caller_cannot_make_a_worker_publish_for_it() {
    let fleet = Fleet::start("").await;
    let (app, job) = (fleet.user("app").await, r#"{"prompt": "x"}"#);
    for reply in [JOBS, "llm.peer.v1.spare.story", "llm.batch.v1.b.result.1", "$JS.API.INFO"] {
        app.nats.publish_with_reply(JOBS, reply, job.into()).await.unwrap();
    }
    assert_eq!(Inbox::of(&app.nats, JOBS, job).await.frame().await["type"], "result");
    assert_eq!(fleet.home.engine.calls().opened, 1);
    fleet.assert_workers_were_refused_nothing();
}

#[tokio::test]
async fn the_batch_user_runs_and_manages_batches() {
    let fleet = Fleet::start("").await;
    let body = json!({"model": "story", "prompt": "x"});
    let row = json!({"custom_id": "a", "url": "/v1/completions", "body": body});
    fleet.home.write("in.jsonl", &row.to_string());
    let batch = async |line: &str| {
        let mut batch =
            fleet.home.run(&format!("batch {line} {} --log warn", fleet.flags("batch")));
        assert!(batch.exit().await.success(), "{line}: {}", batch.stderr());
        assert!(!batch.stderr().contains("NATS"), "{line}: {}", batch.stderr());
        batch.stdout()
    };
    assert!(batch("run in.jsonl --output -").await.contains("Once"));
    let id = batch("submit in.jsonl").await;
    for line in ["list".to_owned(), format!("cancel {id}"), format!("delete {id}")] {
        batch(&line).await;
    }
    fleet.assert_workers_were_refused_nothing();
}
