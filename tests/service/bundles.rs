//! Frames of many jobs in one message.

use std::collections::BTreeMap;

use async_nats::{HeaderMap, Subscriber};
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt};
use inferry_schemas::{Bundle, Job};
use inferry_testkit::{Call, chunk, in_time};

use crate::*;

const KEY: &str = "the-same-key-for-everyone";
const JOBS: u64 = 24;
const TOKENS: usize = 60;
const ACCOUNTS: &str = r#"accounts {
  FLEET {
    users: [{user: fleet, password: x}]
    exports: [{service: "llm.v1.>", response_type: stream}]
  }
  A {users: [{user: a, password: x}], imports: [{service: {account: FLEET, subject: "llm.v1.>"}}]}
  B {users: [{user: b, password: x}], imports: [{service: {account: FLEET, subject: "llm.v1.>"}}]}
}
no_auth_user: fleet"#;

/// A caller that knows only the protocol.
struct Wildcard {
    nats: async_nats::Client,
    parent: String,
    messages: Subscriber,
    frames: BTreeMap<u64, Vec<Value>>,
    ended: u64,
    /// The most jobs that one message had frames of.
    most_together: usize,
}

impl Wildcard {
    async fn on(nats: &async_nats::Client) -> Self {
        let parent = nats.new_inbox();
        let messages = nats.subscribe(format!("{parent}.*")).await.unwrap();
        let (frames, ended, most_together) = Default::default();
        Self { nats: nats.clone(), parent, messages, frames, ended, most_together }
    }

    async fn send(&self, subject: &str, number: u64, header: &str, body: Value) {
        let (address, mut headers) = (format!("{}.{number}", self.parent), HeaderMap::new());
        headers.insert(Bundle::HEADER, header);
        let (subject, body) = (subject.to_owned(), body.to_string().into());
        self.nats.publish_with_reply_and_headers(subject, address, headers, body).await.unwrap();
    }

    /// Jobs whose prompt is the one letter that their answer repeats.
    async fn send_jobs(&self, letter: char, header: impl Fn(u64) -> String) {
        for number in 0..JOBS {
            let job = json!({"prompt": letter.to_string(), "stream": true, "max_tokens": 999});
            self.send(COMPLETION, number, &header(number), job).await;
        }
    }

    async fn read_until_ended(&mut self, count: u64) {
        while self.ended < count {
            self.read().await;
        }
    }

    async fn read(&mut self) {
        let message = in_time("a message", self.messages.next()).await.unwrap();
        let own = message.subject.rsplit('.').next().unwrap().parse().unwrap();
        let frames = match message.headers.as_ref().and_then(|it| it.get(Bundle::HEADER)) {
            Some(_) => Vec::from_iter(Bundle::frames(&message.payload)),
            None => vec![(own, 0..message.payload.len())],
        };
        let numbers = std::collections::BTreeSet::from_iter(frames.iter().map(|it| it.0));
        assert_eq!(numbers.last(), Some(&own));
        self.most_together = self.most_together.max(numbers.len());
        for (number, range) in frames {
            let kept = self.frames.entry(number).or_default();
            match serde_json::from_slice::<Value>(&message.payload[range]) {
                Ok(frame) if frame["type"] == "ping" => {}
                Ok(frame) => kept.push(frame),
                Err(_) => {
                    assert_eq!(kept.last().unwrap()["type"], "done");
                    self.ended += 1;
                }
            }
        }
    }

    async fn assert_whole_answers(&mut self, letter: char) {
        self.read_until_ended(JOBS).await;
        for frames in self.frames.values() {
            assert_eq!(column(frames, "seq"), Value::from_iter(0..frames.len()));
            let text = String::from_iter(frames.iter().filter_map(|it| it["text"].as_str()));
            assert_eq!(text, letter.to_string().repeat(TOKENS));
        }
    }
}

fn keyed(number: u64) -> String {
    Bundle::new(KEY, number).to_string()
}

async fn calls(fleet: &Fleet, count: u64) -> Vec<Call> {
    futures_util::stream::iter(0..count).then(|_| fleet.engine.next_call()).collect().await
}

/// Steps all calls together, each with its own prompt's token.
async fn step_to_the_end(calls: Vec<Call>) {
    for _ in 0..TOKENS {
        calls.iter().for_each(|call| call.send(chunk(call.prompt())));
        tokio::task::yield_now().await;
    }
    calls.into_iter().for_each(|call| call.answer(&[Toy::EOS], "stop"));
}

#[tokio::test]
async fn callers_with_one_key_get_their_own_frames_together_in_any_account() {
    let fleet = Fleet::on(bus_with_config(ACCOUNTS).await, script(), &[]).await;
    let mut callers = Vec::new();
    for (user, letter) in [("fleet", 'f'), ("fleet", 'g'), ("a", 'a'), ("b", 'b')] {
        let options = async_nats::ConnectOptions::with_user_and_password(user.into(), "x".into());
        let caller = Wildcard::on(&options.connect(fleet.bus.server.url()).await.unwrap()).await;
        caller.send_jobs(letter, keyed).await;
        callers.push((caller, letter));
    }
    let calls = calls(&fleet, 4 * JOBS).await;
    // A worker that falls behind reads each job to its end before the next, so a step waits for the last.
    for step in 1..=TOKENS {
        calls.iter().for_each(|call| call.send(chunk(call.prompt())));
        for (caller, _) in &mut callers {
            while caller.frames.values().map(Vec::len).sum::<usize>() < (1 + step) * JOBS as usize {
                caller.read().await;
            }
        }
    }
    calls.into_iter().for_each(|call| call.answer(&[Toy::EOS], "stop"));
    for (mut caller, letter) in callers {
        caller.assert_whole_answers(letter).await;
        assert!(caller.most_together > 1, "{letter}");
    }
}

#[tokio::test]
async fn a_malformed_header_gives_a_message_for_each_frame() {
    let fleet = Fleet::start(&[]).await;
    let mut caller = Wildcard::on(&fleet.bus.nats).await;
    let forms = ["short/N", "N", "the-same-key-for-everyone/-N", "the-same-key-for-everyone/Nx"];
    caller.send_jobs('m', |n| forms[n as usize % 4].replace('N', &n.to_string())).await;
    step_to_the_end(calls(&fleet, JOBS).await).await;
    caller.assert_whole_answers('m').await;
    assert_eq!(caller.most_together, 1);
}

#[tokio::test]
async fn a_bundle_fits_a_small_max_payload_and_a_replay_has_its_own_number() {
    let fleet = Fleet::on(bus_with_config("max_payload: 2048").await, script(), &[]).await;
    let mut caller = Wildcard::on(&fleet.bus.nats).await;
    caller.send_jobs('s', keyed).await;
    step_to_the_end(calls(&fleet, JOBS).await).await;
    caller.assert_whole_answers('s').await;

    let control = caller.frames[&3][0]["control"].as_str().unwrap();
    caller.send(control, 99, &keyed(99), json!({"op": "replay", "from": 2})).await;
    caller.read_until_ended(JOBS + 1).await;
    assert_eq!(caller.frames[&99], caller.frames[&3][2..]);
}

#[tokio::test]
async fn the_client_gets_fewer_messages_than_tokens_and_loses_none_with_a_dropped_job() {
    let fleet = Fleet::start(&[]).await;
    let (client, mut job) = (fleet.client(), Job::completion("c"));
    job.max_tokens = Some(999);
    let mut streams = Vec::new();
    for _ in 0..=JOBS {
        let mut frames = client.stream(MODEL, &job).await.unwrap();
        frames.try_next().await.unwrap();
        streams.push(frames);
    }
    let calls = calls(&fleet, JOBS + 1).await;
    let mut replays = fleet.bus.nats.subscribe("llm.v1.control.>").await.unwrap();
    let count =
        || client.nats().statistics().in_messages.load(std::sync::atomic::Ordering::Relaxed);
    let before = count();
    // Bundles go to the newest job's subject.
    streams.pop();
    step_to_the_end(calls).await;
    for answer in join_all(streams.into_iter().map(|frames| frames.answer())).await {
        assert_eq!(answer.unwrap().choices[0].text, "c".repeat(TOKENS));
    }
    assert!(count() - before < JOBS * TOKENS as u64 / 2, "{}", count() - before);
    replays.drain().await.unwrap();
    assert!(replays.all(async |it| !String::from_utf8_lossy(&it.payload).contains("replay")).await);
}

#[tokio::test]
async fn a_job_ends_when_a_wildcard_says_that_nobody_reads_it() {
    let mut fleet = Fleet::start(&[]).await;
    let (client, mut job) = (fleet.client(), Job::completion("u"));
    // Its deadline passes before any worker has named a control subject, so no cancel can be sent.
    job.timeout_ms = Some(1);
    let mut jobs = fleet.bus.nats.subscribe("llm.v1.completion.unserved").await.unwrap();
    client.answer("unserved", &job).await.unwrap_err();
    let address = jobs.next().await.unwrap().reply.unwrap();

    let endless = json!({"prompt": "u", "stream": true}).to_string();
    fleet.bus.nats.publish_with_reply(COMPLETION, address, endless.into()).await.unwrap();
    fleet.engine.next_call().await.aborted().await;
    fleet.worker.logged("caller_gone").await;
}

#[tokio::test]
async fn a_job_that_moves_after_a_replay_does_not_take_its_old_number_along() {
    let fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    let _running = (fleet.stream(json!({})).await, fleet.engine.next_call().await);
    let mut caller = Wildcard::on(&fleet.bus.nats).await;
    let job = json!({"prompt": "m", "stream": true, "max_tokens": 999});
    caller.send(COMPLETION, 1, &keyed(1), job).await;
    let control = caller.messages.next().await.unwrap().reply.unwrap();
    caller.send(&control, 2, &keyed(2), json!({"op": "replay", "from": 0})).await;
    while !caller.messages.next().await.unwrap().subject.ends_with(".2") {}

    let (engine, _worker) = fleet.add_worker(&[]).await;
    step_to_the_end(vec![engine.next_call().await]).await;
    caller.read_until_ended(1).await;
    assert_eq!(column(&caller.frames[&2], "seq"), Value::from_iter(0..caller.frames[&2].len()));
}

#[tokio::test]
async fn a_job_does_not_wait_for_an_idle_runtime_that_sent_an_earlier_one() {
    let fleet = Fleet::start(&[]).await;
    let (client, job) = (fleet.client(), Job::completion("r"));
    let clone = client.clone();
    let idle = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(clone.answer("unserved", &Job::completion("x"))).unwrap_err();
        runtime
    });
    let idle = idle.await.unwrap();
    let frames = client.stream(MODEL, &job).await.unwrap();
    fleet.engine.next_call().await.answer(&ids("ok"), "stop");
    assert_eq!(frames.answer().await.unwrap().choices[0].text, "ok");
    idle.shutdown_background();
}

/// Only that frees the routes that a server keeps for replies to another account.
#[tokio::test]
async fn a_busy_client_ends_its_subscriptions() {
    let bus = Bus::start().await;
    let (client, mut job) = (Client::new(bus.nats.clone()), Job::completion("b"));
    job.timeout_ms = Some(1);
    let mut jobs = bus.nats.subscribe(COMPLETION).await.unwrap();
    join_all((0..5000).map(|_| client.answer(MODEL, &job))).await;
    let first = jobs.next().await.unwrap().reply.unwrap();
    let ask = || async_nats::Request::new().timeout(Some(std::time::Duration::from_millis(100)));
    let unheard = async {
        while bus.nats.send_request(first.clone(), ask()).await.unwrap_err().kind()
            != async_nats::RequestErrorKind::NoResponders
        {}
    };
    in_time("the subscription's end", unheard).await;
}
