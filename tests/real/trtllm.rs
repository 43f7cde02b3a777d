//! TensorRT-LLM's own gRPC server, over the executor of `trtllm/serve.py`, which has no model.

use std::time::Duration;

use inferry_local::DEMO_MODEL;
use inferry_proto::smg::TokenizedInput;
use inferry_proto::trtllm::trtllm_service_client::TrtllmServiceClient;
use inferry_proto::trtllm::{GenerateRequest, GenerateResponse};
use inferry_testkit::{Inbox, in_time, spare_port};
use tokio::io::AsyncReadExt;
use tonic::transport::Endpoint;
use tonic::{Status, Streaming};

use crate::*;

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
/// The executor needs over a minute for so many.
const ENDLESS: u32 = 15_000;

struct Server {
    _process: Process,
    url: String,
    report_port: u16,
}

impl Server {
    /// With the settings that the docs ask for, but for `changes`.
    async fn start(changes: Value) -> Self {
        let mut settings = json!({"model": DEMO_MODEL, "max_seq_len": 16_384, "enable_block_reuse": false,
            "guided_decoding_backend": "xgrammar", "enable_chunked_prefill": true});
        settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real/trtllm/serve.py");
        let (port, report_port) = (spare_port(), spare_port());
        let arguments =
            ["-B", script, &port.to_string(), &report_port.to_string(), &settings.to_string()];
        let mut process = Process::spawn(&variable("ORACLE_PYTHON"), &arguments);
        process.printed("reporting").await;
        process.logged("Server is ready").await;
        Self { _process: process, url: format!("http://127.0.0.1:{port}"), report_port }
    }

    /// The worker's probes are left out of the next report.
    async fn fleet(&self) -> Fleet {
        let bus = Bus::start().await;
        let worker = bus.worker(INFERRY, &["--engine", &self.url]).await;
        self.report().await;
        Fleet { bus, engine: "trtllm".to_owned(), worker }
    }

    async fn report(&self) -> Value {
        let (address, mut bytes) = (("127.0.0.1", self.report_port), Vec::new());
        let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
        socket.read_to_end(&mut bytes).await.unwrap();
        serde_json::from_slice(&bytes).unwrap()
    }

    async fn running(&self) -> i32 {
        self.report().await["running"].as_i64().unwrap().try_into().unwrap()
    }

    /// What the executor made for each request since the last report.
    async fn made(&self) -> Vec<Value> {
        let mut made = Vec::new();
        in_time("an idle executor", async {
            loop {
                let report = self.report().await;
                made.extend_from_slice(list(&report["ended"]));
                if report["running"] == 0 {
                    return made;
                }
            }
        })
        .await
    }

    /// An endless call, with no worker between. Left unread, it soon blocks the server's writes.
    async fn call(&self, embedding_bias: Vec<f32>) -> Result<Streaming<GenerateResponse>, Status> {
        let request = GenerateRequest {
            request_id: "direct".to_owned(),
            tokenized: Some(TokenizedInput { input_ids: vec![100] }),
            max_tokens: ENDLESS,
            streaming: true,
            ignore_eos: true,
            embedding_bias,
            ..GenerateRequest::default()
        };
        let endpoint = Endpoint::new(self.url.clone()).unwrap().initial_stream_window_size(256);
        Ok(TrtllmServiceClient::new(endpoint.connect_lazy()).generate(request).await?.into_inner())
    }
}

/// A stream that has had its first token.
async fn endless_stream(fleet: &Fleet) -> Inbox {
    let job = json!({"prompt": "x", "stream": true, "ignore_eos": true, "max_tokens": ENDLESS});
    let mut inbox =
        fleet.bus.send(&format!("llm.v1.completion.{DEMO_MODEL}"), job.to_string()).await;
    while inbox.frame().await["type"] != "delta" {}
    inbox
}

/// Our entries have the executor's value for their token, and its best `count` alternatives.
fn assert_same_logprobs(ours: &[Value], theirs: &[Value], count: usize) {
    assert_eq!(ours.len(), theirs.len());
    for (ours, theirs) in ours.iter().zip(theirs) {
        let value = |id: &Value| theirs[id.to_string()][0].as_f64().unwrap();
        assert_eq!(ours["logprob"].as_f64(), Some(value(&ours["id"])), "{ours} {theirs}");
        let tops = ours["top_logprobs"].as_array().map_or(&[][..], Vec::as_slice);
        assert_eq!(tops.len(), count, "{ours}");
        for (rank, top) in (0..).zip(tops) {
            let best = -1.0 - f64::from(rank) / 4.0;
            assert_eq!((top["logprob"].as_f64(), value(&top["id"])), (Some(best), best), "{ours}");
        }
    }
}

#[tokio::test]
#[ignore = "needs TensorRT-LLM's source: ./dev real trtllm"]
async fn the_protocol_the_model_and_the_context_are_detected() {
    // With no `max_seq_len`, it reports its input limit.
    for (max_seq_len, context) in [(json!(2000), 2000), (Value::Null, 1024)] {
        let server = Server::start(json!({"max_seq_len": max_seq_len})).await;
        let mut fleet = server.fleet().await;
        fleet.worker.logged("trtllm").await;
        let job = |length| json!({"prompt": vec![100; length], "ignore_eos": true});
        assert_eq!(fleet.ask(job(context - 1)).await["usage"]["completion_tokens"], 1);
        assert_eq!(fleet.ask(job(context)).await["code"], 400);
    }
}

#[tokio::test]
#[ignore = "needs TensorRT-LLM's source: ./dev real trtllm"]
async fn whole_and_streamed_answers_have_the_executors_tokens() {
    let server = Server::start(json!({})).await;
    let fleet = server.fleet().await;
    let client = Client::new(fleet.bus.nats.clone());
    let digits = Vec::from_iter(32..42);
    for (fields, reason) in [
        (json!({}), "stop"),
        (json!({"max_tokens": 40, "ignore_eos": true}), "length"),
        (json!({"min_tokens": 100}), "stop"),
        (json!({"stop_token_ids": digits}), "stop"),
        (json!({"bad_words": ["a", "b", "c"]}), "stop"),
        (json!({"regex": "[a-c]"}), "stop"),
        (
            json!({"n": 3, "seed": 7, "temperature": 1, "top_k": 5, "top_p": 0.5, "min_p": 0.1}),
            "stop",
        ),
    ] {
        let mut job =
            json!({"messages": [Message::user("Hello")], "temperature": 0, "max_tokens": 900});
        job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let result = fleet.ask(job.clone()).await;
        let (choices, mut made) = (list(&result["choices"]), server.made().await);
        made.sort_by_key(|it| it["seed"].as_u64());
        assert_eq!(choices.len(), made.len(), "{fields}");
        for (choice, made) in choices.iter().zip(&made) {
            assert_eq!(choice["token_ids"], made["ids"], "{fields}");
            assert_eq!([&choice["finish_reason"], &made["reason"]], [reason; 2], "{fields}");
        }
        let job: Job = serde_json::from_value(job).unwrap();
        let (mut frames, mut fold) =
            (client.stream(DEMO_MODEL, &job).await.unwrap(), Fold::default());
        let streamed = loop {
            if let Some(answer) = fold.push(frames.try_next().await.unwrap().unwrap().event) {
                break answer.unwrap();
            }
        };
        assert_eq!(json!(streamed.choices), result["choices"], "{fields}");
        server.made().await;
    }

    // The executor ignores stop ids under `ignore_eos`, so the worker ends the call.
    let job =
        json!({"prompt": "x", "stop_token_ids": digits, "ignore_eos": true, "max_tokens": ENDLESS});
    assert_eq!(fleet.ask(job).await["choices"][0]["finish_reason"], "stop");
    assert_eq!(server.made().await[0]["reason"], "cancelled");
}

#[tokio::test]
#[ignore = "needs TensorRT-LLM's source: ./dev real trtllm"]
async fn logprobs_are_the_executors_for_the_answer_and_the_prompt() {
    let server = Server::start(json!({})).await;
    let fleet = server.fleet().await;
    for count in [0, 1, 5] {
        let job = json!({"prompt": "The numbers are 1,2,3 and 4.5", "echo": true, "logprobs": count,
            "seed": 1, "max_tokens": 30, "ignore_eos": true});
        let result = fleet.ask(job).await;
        let (choice, made) = (&result["choices"][0], &server.made().await[0]);
        assert_same_logprobs(list(&choice["logprobs"]), list(&made["logprobs"]), count);
        // The executor's entries are for the prompt's second token to the answer's first.
        let (first, ours) = list(&choice["prompt"]["logprobs"]).split_first().unwrap();
        assert_same_logprobs(ours, list(&made["prompt_logprobs"]).split_last().unwrap().1, count);
        assert!(first["logprob"].is_null(), "{first}");
    }
}

#[tokio::test]
#[ignore = "needs TensorRT-LLM's source: ./dev real trtllm"]
async fn the_executor_stops_when_a_stream_ends_early() {
    let server = Server::start(json!({})).await;
    faults::end_streams_early(&server.url, ENDLESS, async || server.running().await).await;
}

#[tokio::test]
#[ignore = "needs TensorRT-LLM's source: ./dev real trtllm"]
async fn the_executor_stops_when_an_abort_overtakes_its_call() {
    let server = Server::start(json!({})).await;
    let fleet = server.fleet().await;
    for round in 0..125 {
        // A bias makes the request large and slow.
        let ask = |at: u32| {
            fleet.ask(json!({"prompt": "x", "logit_bias": {"583": 1}, "ignore_eos": true,
                "max_tokens": ENDLESS, "timeout_ms": 1 + (round + at) % 8}))
        };
        futures_util::future::join_all((0..8).map(ask)).await;
        // Or the jobs would come faster than Python can take them.
        tokio::time::sleep(Duration::from_millis(150)).await;
    }
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(server.running().await, 0);
}

/// Why the worker sends `Abort`, and proof that the tests above can fail.
#[tokio::test]
#[ignore = "needs TensorRT-LLM's source: ./dev real trtllm"]
async fn a_call_that_is_only_dropped_during_a_write_goes_on() {
    let server = Server::start(json!({})).await;
    let responses = server.call(Vec::new()).await.unwrap();
    tokio::time::sleep(Duration::from_secs(2)).await;
    drop(responses);
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(server.running().await, 1);
}

#[tokio::test]
#[ignore = "needs TensorRT-LLM's source: ./dev real trtllm"]
async fn a_logit_bias_never_fails_other_calls() {
    let job = json!({"prompt": "x", "max_tokens": 2, "logit_bias": {"583": 100}});
    let server = Server::start(json!({})).await;
    let fleet = server.fleet().await;
    let _other = endless_stream(&fleet).await;
    assert_eq!(fleet.ask(job.clone()).await["choices"][0]["token_ids"], json!([583, 583]));
    assert_eq!(server.running().await, 1);

    // Its tokenizer has fewer ids than its model has logits.
    let server = Server::start(json!({"vocab_size": 49_135})).await;
    let fleet = server.fleet().await;
    let mut other = endless_stream(&fleet).await;
    let refusal = fleet.ask(job).await;
    assert_eq!((&refusal["code"], &refusal["param"]), (&json!(400), &json!("logit_bias")));
    // The server refuses the model's length, and the length that it takes fails every call.
    let status = server.call(vec![1.0; 49_152]).await.unwrap_err();
    assert_eq!((status.code(), server.running().await), (tonic::Code::InvalidArgument, 1));
    server.call(vec![1.0; 49_135]).await.unwrap_err();
    assert_eq!(other.rest().await.pop().unwrap()["type"], "error");
}

#[tokio::test]
#[ignore = "needs TensorRT-LLM's source: ./dev real trtllm"]
async fn a_missing_setting_is_an_error_and_doctor_names_it() {
    let scored = json!({"prompt": vec![583; 100], "echo": true, "logprobs": 1, "max_tokens": 1});
    let faults = [
        ("guided_decoding_backend", Value::Null, json!({"prompt": "x", "regex": "[0-9]"}), 400),
        ("enable_block_reuse", json!(true), scored, 502),
        ("enable_chunked_prefill", json!(false), json!({"prompt": vec![583; 8193]}), 400),
    ];
    for missing in [None, Some(0), Some(1), Some(2)] {
        let changes = missing.map(|at: usize| json!({faults[at].0: faults[at].1}));
        let server = Server::start(changes.unwrap_or(json!({}))).await;
        let fleet = server.fleet().await;
        let flags = ["doctor", "--nats", &fleet.bus.server.url(), "--engine", &server.url];
        let mut doctor = Process::spawn(INFERRY, &flags);
        assert!(doctor.exit().await.success(), "{}", doctor.stdout());
        for (at, (setting, _, job, code)) in faults.iter().enumerate() {
            assert_eq!(
                doctor.stdout().contains(setting),
                missing == Some(at),
                "{}",
                doctor.stdout()
            );
            // The second finds the first in the cache.
            fleet.ask(job.clone()).await;
            let result = fleet.ask(job.clone()).await;
            if missing == Some(at) {
                assert_eq!(result["code"], *code, "{result}");
                let words = setting.replace("enable_chunked_prefill", "max_num_tokens");
                assert!(result["message"].to_string().contains(&words), "{result}");
            } else {
                assert_eq!(result["type"], "result", "{result}");
            }
        }
    }
}
