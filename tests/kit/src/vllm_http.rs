//! Compares our answer with the recorded one of vLLM's own HTTP server.

use async_nats::{Client, Request};
use inferry_local::DEMO_MODEL;
use serde_json::{Value, json};

use crate::{Recording, in_time};

/// Greedy, with no constraint, so any correct engine gives these answers for SmolLM2.
pub const PLAIN: [&str; 12] = [
    "chat_eos",
    "chat_eos_stream_usage",
    "chat_logit_bias_top_logprobs_2",
    "chat_top_logprobs_5",
    "cmpl_echo_logprobs",
    "cmpl_logprobs_0",
    "cmpl_logprobs_1",
    "cmpl_logprobs_5",
    "cmpl_plain",
    "cmpl_plain_stream_usage",
    "cmpl_stop_spanning",
    "cmpl_stop_spanning_stream",
];

/// float32 sums differ this much between batch shapes and processors.
const TOLERANCE: f64 = 1e-3;

/// What both kinds of answer say about one choice.
#[derive(Debug, Default)]
struct Choice {
    text: String,
    finish_reason: Value,
    matched_stop: Value,
    logprobs: Vec<Option<f64>>,
    /// For each token, the values of its alternatives, best first.
    tops: Vec<Vec<f64>>,
}

/// The reply to a job for SmolLM2, sent as a plain request.
pub async fn ask(nats: &Client, job: &Value) -> Value {
    let kind = if job["messages"].is_null() { "completion" } else { "chat" };
    let request = Request::new().payload(job.to_string().into()).timeout(None);
    let reply = nats.send_request(format!("llm.v1.{kind}.{DEMO_MODEL}"), request);
    serde_json::from_slice(&in_time("a result", reply).await.unwrap().payload).unwrap()
}

/// Sends the recorded request as a job, and returns our reply with the recording.
pub async fn rerun(nats: &Client, name: &str) -> (Value, Value) {
    let Recording(recording) = Recording::load("vllm-http", name);
    let mut job = recording["request"].clone();
    job["stream"] = false.into();
    (ask(nats, &job).await, recording)
}

/// Text, finish reason, stop, token counts and logprobs must all be vLLM's.
pub async fn assert_same_answer(nats: &Client, name: &str) {
    let (result, recording) = rerun(nats, name).await;
    assert_eq!(result["warnings"], json!([]), "{name}: {result}");
    let bodies = match &recording["events"] {
        Value::Array(events) => events.clone(),
        _ => vec![recording["response"].clone()],
    };
    let usage = bodies.iter().map(|body| &body["usage"]).rfind(|usage| usage.is_object()).unwrap();
    for count in ["prompt_tokens", "completion_tokens"] {
        assert_eq!(result["usage"][count], usage[count], "{name}: {count}");
    }

    let expected = their_choices(&bodies);
    assert_eq!(list(&result["choices"]).len(), expected.len(), "{name}");
    for (ours, theirs) in list(&result["choices"]).iter().map(our_choice).zip(expected) {
        let context = format!("{name}:\n{ours:?}\n{theirs:?}");
        assert_eq!(
            (&ours.text, &ours.finish_reason, &ours.matched_stop, ours.logprobs.len()),
            (&theirs.text, &theirs.finish_reason, &theirs.matched_stop, theirs.logprobs.len()),
            "{context}"
        );
        let request = &recording["request"];
        let asked = request["top_logprobs"].as_u64().or(request["logprobs"].as_u64()).unwrap_or(0);
        for (at, logprob) in ours.logprobs.iter().enumerate() {
            let Some(logprob) = logprob else {
                assert_eq!(theirs.logprobs[at], None, "{context}");
                continue;
            };
            assert!((logprob - theirs.logprobs[at].unwrap()).abs() < TOLERANCE, "{context}");
            assert_eq!(ours.tops[at].len() as u64, asked, "{context}");
            // vLLM's list gives a place to the sampled token, however unlikely. Ours does not.
            let is_unlikely = ours.tops[at].last().is_some_and(|last| logprob < last);
            let shared = ours.tops[at].len() - usize::from(is_unlikely);
            assert!(theirs.tops[at].len() >= shared, "{context}");
            for (our, their) in ours.tops[at].iter().zip(&theirs.tops[at]).take(shared) {
                assert!((our - their).abs() < TOLERANCE, "{context}");
            }
        }
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn best_first<'a>(values: impl Iterator<Item = &'a Value>) -> Vec<f64> {
    let mut values: Vec<f64> = values.map(|value| value.as_f64().unwrap()).collect();
    values.sort_by(|a, b| b.total_cmp(a));
    values
}

impl Choice {
    fn add_entries(&mut self, entries: &Value) {
        for entry in list(entries) {
            self.logprobs.push(entry["logprob"].as_f64());
            self.tops
                .push(best_first(list(&entry["top_logprobs"]).iter().map(|top| &top["logprob"])));
        }
    }
}

fn our_choice(body: &Value) -> Choice {
    let mut choice = Choice {
        finish_reason: body["finish_reason"].clone(),
        matched_stop: body["matched_stop"].clone(),
        ..Choice::default()
    };
    for part in [&body["prompt"], body] {
        choice.text.extend(part["text"].as_str());
        choice.add_entries(&part["logprobs"]);
    }
    choice
}

fn their_choices(bodies: &[Value]) -> Vec<Choice> {
    let mut choices: Vec<Choice> = Vec::new();
    for body in bodies.iter().flat_map(|body| list(&body["choices"])) {
        let index = body["index"].as_u64().unwrap() as usize;
        choices.resize_with(choices.len().max(index + 1), Choice::default);
        let choice = &mut choices[index];
        let texts = [&body["text"], &body["message"]["content"], &body["delta"]["content"]];
        choice.text.extend(texts.into_iter().filter_map(Value::as_str));
        choice.finish_reason = body["finish_reason"].clone();
        choice.matched_stop = body["stop_reason"].clone();
        let logprobs = &body["logprobs"];
        choice.add_entries(&logprobs["content"]);
        choice.logprobs.extend(list(&logprobs["token_logprobs"]).iter().map(Value::as_f64));
        let tops = list(&logprobs["top_logprobs"]).iter().map(Value::as_object);
        choice
            .tops
            .extend(tops.map(|top| best_first(top.into_iter().flat_map(|top| top.values()))));
    }
    choices
}
