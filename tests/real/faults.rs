//! Answers that end early, and constrained ones that lose their worker.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::*;

/// As many as SGLang runs at once here.
const AT_ONCE: usize = 8;
/// Pydantic's schemas for some of the `openai` package's types.
const SCHEMAS: &str = "
import json
from openai.types import FileDeleted, ModelDeleted, BatchRequestCounts, BatchError, Model, VectorStoreDeleted
from openai.types.completion_usage import PromptTokensDetails
from openai.types.chat.chat_completion_message import AnnotationURLCitation
from openai.types.audio import TranscriptionWord
from openai.types.vector_store import FileCounts
print(json.dumps([it.model_json_schema() | {'additionalProperties': False} for it in (
    FileDeleted, ModelDeleted, BatchRequestCounts, BatchError, Model, VectorStoreDeleted,
    PromptTokensDetails, AnnotationURLCitation, TranscriptionWord, FileCounts)]))";

#[derive(prost::Message)]
struct Loads {
    #[prost(message, repeated, tag = "4")]
    loads: Vec<Load>,
}

#[derive(prost::Message)]
struct Load {
    #[prost(int32, tag = "2")]
    running: i32,
    #[prost(int32, tag = "3")]
    waiting: i32,
}

/// By SGLang's own count.
async fn open_requests() -> i32 {
    let channel = tonic::transport::Endpoint::new(variable("VLLM_URL")).unwrap().connect_lazy();
    let (mut grpc, path) =
        (tonic::client::Grpc::new(channel), "/sglang.grpc.scheduler.SglangScheduler/GetLoads");
    grpc.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<(), Loads>::default();
    let reply = grpc.unary(tonic::Request::new(()), path.parse().unwrap(), codec).await.unwrap();
    reply.get_ref().loads.iter().map(|load| load.running + load.waiting).sum()
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn sglang_stops_sampling_when_a_stream_ends_early() {
    if variable("REAL_ENGINE") == "sglang-smg" {
        end_streams_early(&variable("VLLM_URL"), 490, open_requests).await;
    }
}

/// Ends 200 streams in each way. The engine must need a minute for `max_tokens`.
pub async fn end_streams_early(url: &str, max_tokens: u32, open_requests: impl AsyncFn() -> i32) {
    let bus = Bus::start().await;
    let flags = ["--engine", url, "--max-concurrency", &AT_ONCE.to_string()];
    let _worker = bus.worker(env!("CARGO_BIN_EXE_inferry"), &flags).await;
    let subject = format!("llm.v1.completion.{}", inferry_local::DEMO_MODEL);
    let send = async |mut job: Value| {
        (job["prompt"], job["stream"], job["temperature"]) =
            ("1, 2,".into(), true.into(), 0.into());
        (job["ignore_eos"], job["max_tokens"]) = (true.into(), max_tokens.into());
        bus.send(&subject, job.to_string()).await
    };
    let stream = async |way, job: &Value| {
        let mut inbox = send(job.clone()).await;
        let control = inbox.frame().await["control"].as_str().unwrap().to_owned();
        if ["a cancel", "giving way"].contains(&way) {
            assert_eq!(inbox.frame().await["type"], "delta");
            if way == "giving way" {
                send(json!({"stop": ","})).await.rest().await;
            }
            bus.send(&control, r#"{"op":"cancel"}"#).await;
        }
        inbox.rest().await;
    };
    for (way, job) in [
        ("a stop string", json!({"stop": ","})),
        ("a cancel", json!({})),
        ("a deadline", json!({"timeout_ms": 500})),
        ("a vanished caller", json!({"lease_ms": 500})),
        ("giving way", json!({"service_tier": "flex"})),
    ] {
        let mut slowest = Duration::ZERO;
        for _ in 0..200 / AT_ONCE {
            join_all((0..AT_ONCE).map(|_| stream(way, &job))).await;
            let ended = Instant::now();
            while open_requests().await > 0 {
                assert!(ended.elapsed() < Duration::from_secs(10), "{way}");
            }
            slowest = slowest.max(ended.elapsed());
        }
        println!("{way}: the engine was idle within {slowest:.0?}");
    }
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn fifty_constrained_answers_that_lose_their_worker_are_valid() {
    let output =
        std::process::Command::new(variable("ORACLE_PYTHON")).args(["-c", SCHEMAS]).output();
    let schemas: Vec<Value> = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    let (mut fleet, mut random) = (Fleet::start().await, StdRng::seed_from_u64(1));
    let client = Client::new(fleet.bus.nats.clone()).with_patience(Duration::from_secs(120));
    let (mut valid, mut cut, mut turns) = (0, 0, schemas.iter().cycle());
    while valid < 50 {
        let mut open = Vec::new();
        for schema in turns.by_ref().take(AT_ONCE) {
            let fields = Vec::from_iter(schema["properties"].as_object().unwrap().keys());
            let question = format!("Write a short JSON object with the fields {fields:?}.");
            let job = json!({"messages": [Message::user(question)], "json_schema": schema,
                "max_tokens": 150, "temperature": 0.7, "frequency_penalty": 0.3});
            let job: Job = serde_json::from_value(job).unwrap();
            open.push((
                schema,
                client.stream(inferry_local::DEMO_MODEL, &job).await.unwrap(),
                Fold::default(),
            ));
        }
        // Each has a token, and the last has a random number of them.
        for (at, (_, frames, fold)) in open.iter_mut().enumerate() {
            for _ in 0..if at + 1 == AT_ONCE { random.random_range(2..10) } else { 2 } {
                assert!(fold.push(frames.try_next().await.unwrap().unwrap().event).is_none());
            }
        }
        fleet.worker.signal("KILL");
        fleet.worker = worker_on(&fleet.bus).await;
        for (schema, mut frames, mut fold) in open {
            let choice = loop {
                if let Some(answer) = fold.push(frames.try_next().await.unwrap().unwrap().event) {
                    break answer.unwrap().choices.remove(0);
                }
            };
            println!("{} continuations: {:?}", frames.continuations(), choice.text);
            if choice.finish_reason == Some(inferry_schemas::FinishReason::Length) {
                assert!(!choice.text.ends_with("    "), "it pads for ever");
                cut += 1;
                continue;
            }
            assert!(jsonschema::is_valid(schema, &serde_json::from_str(&choice.text).unwrap()));
            valid += frames.continuations().min(1);
        }
        assert!(cut < 15, "too many ran into max_tokens");
    }
    println!("{valid} were continued and are valid, and {cut} more ran into max_tokens");
}
