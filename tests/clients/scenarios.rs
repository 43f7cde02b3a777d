//! Plays the worker's part of the scenarios in `clients/scenarios`.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use async_nats::{HeaderMap, Message, Subscriber};
use futures_util::{FutureExt, StreamExt, stream};
use inferry_schemas::Part;
use inferry_testkit::{Bus, in_time};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::ROOT;
use crate::driver::{Driver, Language};

const AT_ONCE: usize = 3;
const UPLOAD: &str = "llm.v1.upload.w.1";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scenario {
    name: String,
    call: Value,
    steps: Vec<Step>,
    yields: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Step {
    expect: Option<String>,
    body: Option<Value>,
    headers: BTreeMap<String, String>,
    not_before_ms: u64,
    send: Vec<Value>,
}

pub async fn play_all(language: Language) {
    let mut scenarios = Vec::<Scenario>::new();
    for file in std::fs::read_dir(format!("{ROOT}/clients/scenarios")).unwrap() {
        let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
        let mut list: Value = text.parse().unwrap();
        expand(&mut list);
        scenarios.extend(Vec::<Scenario>::deserialize(list).unwrap());
    }
    assert!(!scenarios.is_empty());
    let failure = async |scenario: &Scenario| {
        let outcome = AssertUnwindSafe(play(language, scenario)).catch_unwind().await;
        outcome.err().map(|_| scenario.name.clone())
    };
    let outcomes = stream::iter(&scenarios).map(&failure).buffered(AT_ONCE);
    let failed = Vec::from_iter(outcomes.collect::<Vec<_>>().await.into_iter().flatten());
    assert!(failed.is_empty(), "{failed:#?}");
}

async fn play(language: Language, Scenario { name, call, steps, yields }: &Scenario) {
    let bus = Bus::start().await;
    let mut worker = Worker::listen(&bus, steps).await;
    let mut driver = Driver::start(language, bus.server.url(), call.clone());
    let (mut reply, mut since) = (None, Instant::now());
    for step in steps {
        if let Some(subject) = &step.expect {
            let op = step.body.as_ref().map(|body| body["op"].clone()).unwrap_or_default();
            let (message, body) = in_time(name, worker.next(subject, &op)).await;
            assert!(
                step.body.iter().all(|it| fits(it, &body)),
                "{name}: {:.999}",
                body.to_string()
            );
            for (key, value) in &step.headers {
                assert_eq!(header(&message, key), Some(value.as_str()), "{name}");
            }
            let pause = Duration::from_millis(step.not_before_ms);
            assert!(since.elapsed() >= pause, "{name}: too soon");
            reply = message.reply.or(reply);
        }
        since = Instant::now();
        for frame in &step.send {
            let bytes = frame.as_str().map_or_else(|| frame.to_string(), str::to_owned);
            bus.nats.publish(reply.clone().unwrap(), bytes.into()).await.unwrap();
        }
    }
    let yielded = json!(driver.rest().await);
    assert!(fits(yields, &yielded), "{name}: {yielded}");
    for subject in steps.iter().filter_map(|step| step.expect.as_ref()) {
        let more = worker.next(subject, &Value::Null).now_or_never();
        assert!(more.is_none(), "{name}: one more to {subject}");
    }
}

struct Worker {
    nats: async_nats::Client,
    subscriptions: BTreeMap<String, Subscriber>,
}

impl Worker {
    /// Only on the subjects that the steps name, so that any other has no responders.
    async fn listen(bus: &Bus, steps: &[Step]) -> Self {
        let named = steps.iter().filter_map(|step| step.expect.as_deref());
        let mut subscriptions = BTreeMap::new();
        for subject in BTreeSet::from_iter(named.chain([UPLOAD])) {
            let subscription = bus.nats.subscribe(subject.to_owned()).await.unwrap();
            subscriptions.insert(subject.to_owned(), subscription);
        }
        // The server answers in order, so by then it has the subscriptions.
        bus.nats.request("nobody", "".into()).await.unwrap_err();
        Self { nats: bus.nats.clone(), subscriptions }
    }

    /// The next message on `subject`, with its whole body. It passes over a renewal or a cancel,
    /// unless that is the `op` that is wanted.
    async fn next(&mut self, subject: &str, op: &Value) -> (Message, Value) {
        loop {
            let mut message = self.take(subject).await;
            let mut bytes = message.payload.to_vec();
            while let Some((offset, total)) =
                header(&message, Part::HEADER).and_then(|part| part.split_once('/'))
            {
                assert_eq!(offset, (bytes.len() - message.payload.len()).to_string());
                if total == bytes.len().to_string() {
                    break;
                }
                let mut headers = HeaderMap::new();
                headers.insert(Part::NEXT_HEADER, UPLOAD);
                let reply = message.reply.unwrap();
                self.nats.publish_with_headers(reply, headers, "".into()).await.unwrap();
                message = self.take(UPLOAD).await;
                bytes.extend(&message.payload);
            }
            let body: Value = serde_json::from_slice(&bytes).unwrap();
            if body["op"] == *op || !matches!(body["op"].as_str(), Some("renew" | "cancel")) {
                return (message, body);
            }
        }
    }

    async fn take(&mut self, subject: &str) -> Message {
        self.subscriptions.get_mut(subject).unwrap().next().await.unwrap()
    }
}

fn header<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    Some(message.headers.as_ref()?.get(name)?.as_str())
}

/// An object may have more fields than are wanted, and `null` stands for one that is empty or absent.
fn fits(wanted: &Value, found: &Value) -> bool {
    match (wanted, found) {
        (Value::Object(wanted), Value::Object(_)) => {
            wanted.iter().all(|(key, wanted)| fits(wanted, &found[key]))
        }
        (Value::Array(wanted), Value::Array(found)) => {
            wanted.len() == found.len() && wanted.iter().zip(found).all(|(a, b)| fits(a, b))
        }
        (Value::Null, Value::Array(found)) => found.is_empty(),
        _ => wanted == found,
    }
}

/// Writes out each `{"repeat": TEXT, "times": N}`.
fn expand(value: &mut Value) {
    if let (Some(text), Some(times)) = (value["repeat"].as_str(), value["times"].as_u64()) {
        *value = json!(text.repeat(times as usize));
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(expand),
        Value::Array(items) => items.iter_mut().for_each(expand),
        _ => {}
    }
}
