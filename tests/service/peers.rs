//! A worker beside a peer whose every message the test writes.

use async_nats::Subscriber;
use futures_util::StreamExt;
use inferry_testkit::in_time;

use crate::*;

const ALL: &str = "llm.peer.v1.all.acme/Toy-2.5";
const ID: &str = "0000000000000007";

struct Puppet {
    nats: async_nats::Client,
    /// The worker's own greeting, as if it came from here.
    message: Value,
    worker: String,
    inbox: Subscriber,
    jobs: Subscriber,
}

impl Puppet {
    async fn meet(fleet: &Fleet) -> Self {
        let nats = fleet.bus.nats.clone();
        let hello = nats.subscribe(ALL).await.unwrap().next().await.unwrap();
        let mut message: Value = serde_json::from_slice(&hello.payload).unwrap();
        let worker = format!("llm.peer.v1.to.{:016x}.{ID}", message["from"].as_u64().unwrap());
        message["from"] = 7.into();
        let inbox = nats.subscribe(format!("llm.peer.v1.to.{ID}.*")).await.unwrap();
        let jobs = nats.subscribe(format!("llm.peer.v1.job.{ID}.*")).await.unwrap();
        let mut puppet = Self { nats, message, worker, inbox, jobs };
        puppet.publish(json!("status")).await;
        puppet.receive().await;
        puppet
    }

    async fn publish(&mut self, body: Value) {
        self.message["seq"] = (self.message["seq"].as_u64().unwrap() + 1).into();
        self.message["body"] = body;
        self.nats.publish(self.worker.clone(), self.message.to_string().into()).await.unwrap();
    }

    async fn receive(&mut self) -> Value {
        serde_json::from_slice(&in_time("a message", self.inbox.next()).await.unwrap().payload)
            .unwrap()
    }

    /// Grants a slot once the worker asks for one, and returns what comes with the job.
    async fn take_job(&mut self, grant: u64) -> Value {
        let mut flow = Value::Null;
        while flow["waiting"].is_null() {
            flow = self.receive().await["flows"][0].clone();
        }
        self.publish(json!({"grant": {"grant": grant, "flow": flow["flow"]}})).await;
        let job = in_time("the job", self.jobs.next()).await.unwrap();
        let offer: Value =
            serde_json::from_str(job.headers.unwrap().get("Inferry-Offer").unwrap().as_str())
                .unwrap();
        offer["body"]["job"].clone()
    }
}

#[tokio::test]
async fn a_plain_request_outlives_a_peer_that_grants_a_slot_and_dies() {
    let fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    let mut peer = Puppet::meet(&fleet).await;
    let (_running, call) = (fleet.stream(json!({})).await, fleet.engine.next_call().await);
    let mut waiting = fleet.send(&json!({"prompt": "x"})).await;
    peer.take_job(1).await;
    drop(peer);
    call.answer(&[97], "stop");
    fleet.engine.next_call().await.answer(&ids("ok"), "stop");
    assert_eq!(waiting.frame().await["choices"][0]["text"], "ok");
}

#[tokio::test]
async fn a_job_waits_on_if_its_peer_returns_it_and_fails_if_the_peer_says_nothing() {
    let fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    let mut peer = Puppet::meet(&fleet).await;
    let (_running, call) = (fleet.stream(json!({})).await, fleet.engine.next_call().await);
    let mut waiting = fleet.stream(json!({})).await;
    let offer = peer.take_job(1).await;
    while peer.receive().await["body"]["recall"].is_null() {}
    peer.publish(json!({"returned": offer})).await;

    peer.take_job(2).await;
    let error = &waiting.rest().await[0];
    assert_eq!((&error["code"], &error["retryable"]), (&json!(503), &json!(true)));
    call.answer(&[97], "stop");
    fleet.assert_still_serves().await;
}

#[tokio::test]
async fn a_bad_message_or_a_job_with_no_grant_changes_nothing() {
    let fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    let mut peer = Puppet::meet(&fleet).await;
    let mut newer = peer.message.clone();
    (newer["version"], newer["seq"]) = (2.into(), 99_999.into());
    let waiting = json!({"count": 9, "first": {"class": {"is_spare": false, "is_fresh": true, "priority": 0}, "age_ms": 1}});
    newer["flows"] =
        json!([{"flow": {"is_spare": false, "tenant": 1}, "calls": 0, "waiting": waiting}]);
    for body in [&b"\xff"[..], b"", b"[]", b"{\"version\":1}", newer.to_string().as_bytes()] {
        for subject in [ALL, &peer.worker] {
            peer.nats.publish(subject.to_owned(), body.to_vec().into()).await.unwrap();
        }
    }
    let mut stolen = peer.nats.subscribe("stolen").await.unwrap();
    let (mut headers, mut offer) = (async_nats::HeaderMap::new(), peer.message.clone());
    offer["body"] = json!({"job": {"grant": 1, "job": 1, "age_ms": u32::MAX, "bytes": 1}});
    headers.insert("Inferry-Offer", offer.to_string());
    headers.insert("Inferry-Kind", "completion");
    headers.insert("Inferry-Reply-To", "stolen");
    let subject = peer.worker.replace(".to.", ".job.");
    peer.nats.publish_with_headers(subject, headers, r#"{"prompt":"x"}"#.into()).await.unwrap();

    fleet.assert_still_serves().await;
    peer.publish(json!({"recall": {"grant": 1, "job": 1}})).await;
    assert_eq!(peer.receive().await["body"], json!({"returned": {"grant": 1, "job": 1}}));
    peer.nats.publish("stolen", "first".into()).await.unwrap();
    assert_eq!(stolen.next().await.unwrap().payload, "first");
}

#[tokio::test]
async fn a_peer_that_never_answers_loses_no_job_and_is_left_alone() {
    let fleet = Fleet::start(&[]).await;
    let mut peer = Puppet::meet(&fleet).await;
    for _ in 0..30 {
        let mut inbox = fleet.send(&json!({"prompt": "a".repeat(300)})).await;
        fleet.engine.next_call().await.answer(&ids("ok"), "stop");
        assert_eq!(inbox.frame().await["choices"][0]["text"], "ok");
    }
    peer.inbox.drain().await.unwrap();
    let lookups = peer
        .inbox
        .filter(|it| std::future::ready(String::from_utf8_lossy(&it.payload).contains("lookup")));
    assert!((1..10).contains(&lookups.count().await));
}
