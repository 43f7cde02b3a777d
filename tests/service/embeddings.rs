//! Embedding jobs, on the path of any other.

use futures_util::{StreamExt, TryStreamExt};
use inferry_engine::Protocol;
use inferry_schemas::{EncodingFormat, Event, Fold, Job, Vector};
use inferry_testkit::{Embedder, in_time};

use crate::*;

const EMBEDDING: &str = "llm.v1.embedding.acme/Toy-2.5";
const HELD: Option<u32> = Some(b'z' as u32);

impl Fleet {
    async fn embedding(embedder: Embedder, flags: &[&str]) -> Self {
        Self::on(Bus::start().await, embedder.script(), flags).await
    }

    async fn embed(&self, job: Value) -> Value {
        self.bus.request(EMBEDDING, &job).await
    }
}

fn vllm() -> Embedder {
    Embedder::new(Protocol::VllmSmg)
}

/// A word of one letter is that letter's byte.
fn enclosed(letters: &str) -> Vec<u32> {
    [vec![Toy::BOS], ids(letters), vec![Toy::EOS]].concat()
}

#[tokio::test]
async fn text_gets_its_special_tokens_and_ids_stay_as_they_are() {
    for embedder in [Protocol::VllmSmg, Protocol::SglangSmg].map(Embedder::new) {
        let fleet = Fleet::embedding(embedder, &[]).await;
        let result = fleet.embed(json!({"input": ["a b", [7, 8], " "], "user": "u"})).await;
        let vectors = [enclosed("ab"), vec![7, 8], enclosed("")].map(|ids| embedder.vector(&ids));
        let expected = (0..).zip(vectors).map(|(at, it)| json!({"index": at, "embedding": it}));
        assert_eq!(result["embeddings"], Value::from_iter(expected), "{result}");
        assert_eq!((&result["choices"], &result["warnings"]), (&json!([]), &json!([])));
        assert_eq!(result["usage"]["prompt_tokens"], 8);
        assert!(result["id"].as_str().unwrap().starts_with("embd-"));
        assert_eq!(fleet.client().models().await.unwrap()[0].kinds, ["embedding"]);
    }
}

#[tokio::test]
async fn a_vector_is_cut_to_its_dimensions_and_scaled() {
    let fleet = Fleet::embedding(vllm(), &[]).await;
    let mut job = json!({"input": [3], "dimensions": 2});
    assert_eq!(fleet.embed(job.clone()).await["embeddings"][0]["embedding"], json!([0.6, 0.8]));
    job["encoding_format"] = "base64".into();
    let expected = Vector::new(vec![0.6, 0.8], EncodingFormat::Base64);
    assert_eq!(fleet.embed(job).await["embeddings"][0]["embedding"], json!(expected));
}

#[tokio::test]
async fn an_input_may_fill_the_context_or_be_cut_to_it() {
    let fleet = Fleet::embedding(vllm(), &[]).await;
    let (fits, long) = ("a ".repeat(Embedder::CONTEXT - 2), "a ".repeat(14) + &"b ".repeat(9999));
    for (job, kept) in [
        (json!({"input": fits}), "a".repeat(14)),
        (json!({"input": long, "truncate_prompt_tokens": -1}), "a".repeat(14)),
        (
            json!({"input": long, "truncate_prompt_tokens": 4, "truncation_side": "left"}),
            "bb".into(),
        ),
    ] {
        let result = fleet.embed(job).await;
        let expected = json!(vllm().vector(&enclosed(&kept)));
        assert_eq!(result["embeddings"][0]["embedding"], expected, "{result}");
    }
}

#[tokio::test]
async fn a_bad_job_is_a_400_that_names_its_field() {
    let fleet = Fleet::embedding(Embedder { held: HELD, ..vllm() }, &[]).await;
    let too_long = "input: input 1 has 17 tokens and the context holds 16";
    for (job, param, words) in [
        (json!({}), "input", "needs a string"),
        (json!({"input": []}), "input", "input 0 is empty"),
        (json!({"input": ["z", ""]}), "input", "input 1 is empty"),
        (json!({"input": ["z", "a ".repeat(15)]}), "input", too_long),
        (json!({"input": ["z", vec![7; 17]]}), "input", too_long),
        (json!({"input": ["z", [299]]}), "input", "input 1 can't be used"),
        (json!({"input": vec!["z"; 2049]}), "input", "at most 2048 inputs"),
        (json!({"input": "z", "dimensions": 5}), "dimensions", "from 1 to 4"),
        (json!({"input": "z", "encoding_format": "hex"}), "encoding_format", "base64"),
        (json!({"input": "z", "n": 2}), "n", "an embedding job can't have it"),
        (json!({"input": "z", "normalize": false}), "normalize", "only true"),
        (json!({"input": "z", "resume": [{"index": 0, "token_ids": [1]}]}), "resume", "token_ids"),
    ] {
        let error = fleet.embed(job).await;
        assert_eq!((&error["code"], &error["param"]), (&json!(400), &json!(param)), "{error}");
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
    let endless = fleet.client().embed(MODEL, ["z".repeat(5 << 20)]).await.unwrap_err();
    assert!(endless.to_string().contains("input 0 is over"), "{endless}");
    assert!(fleet.engine.is_idle().await);
}

#[tokio::test]
async fn a_kind_that_the_engine_lacks_is_a_400_that_says_so() {
    let (sampling, embedding) = (Fleet::start(&[]).await, Fleet::embedding(vllm(), &[]).await);
    for (error, words) in [
        (sampling.embed(json!({"input": "a"})).await, "chat and completion jobs, and no embedding"),
        (embedding.bus.request(COMPLETION, &json!({"prompt": "a"})).await, "and no completion"),
        (embedding.bus.request(CHAT, &json!({"messages": []})).await, "serves embedding jobs"),
    ] {
        assert_eq!(error["code"], 400);
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
}

#[tokio::test]
async fn a_vector_that_makes_no_sense_fails_the_job() {
    let fleet = Fleet::embedding(Embedder { held: HELD, ..vllm() }, &[]).await;
    for vector in [vec![], vec![1.0; 5], vec![1.0, f32::NAN, 1.0, 1.0]] {
        let mut inbox = fleet.bus.send(EMBEDDING, r#"{"input": "z"}"#).await;
        fleet.engine.next_call().await.send_bytes(vllm().response(vector));
        assert_eq!(inbox.frame().await["kind"], "engine_failed");
    }
}

#[tokio::test]
async fn each_input_takes_a_slot_and_is_paid_for_once() {
    let flags = ["--max-concurrency", "2", "--publish-usage"];
    let fleet = Fleet::embedding(Embedder { held: HELD, ..vllm() }, &flags).await;
    let mut records = fleet.bus.nats.subscribe("llm.usage.v1.>").await.unwrap();
    let mut billed = async || {
        let record = in_time("a record", records.next()).await.unwrap();
        serde_json::from_slice::<Value>(&record.payload).unwrap()["prompt_tokens"].take()
    };
    let mut job = json!({"input": ["z", "z", "z", "z"], "stream": true});
    let mut inbox = fleet.bus.send(EMBEDDING, job.to_string()).await;
    let (first, second) = (fleet.engine.next_call().await, fleet.engine.next_call().await);
    vllm().answer(first);
    let (_start, vector) = (inbox.frame().await, inbox.frame().await);
    let _third = fleet.engine.next_call().await;
    second.fail(tonic::Status::internal("no"));
    assert_eq!(inbox.frame().await["kind"], "engine_failed");
    assert!(fleet.engine.is_idle().await);
    assert_eq!(billed().await, 3);

    job["resume"] = json!([{"index": vector["index"]}]);
    let mut inbox = fleet.bus.send(EMBEDDING, job.to_string()).await;
    for _ in 0..3 {
        vllm().answer(fleet.engine.next_call().await);
    }
    let frames = inbox.rest().await;
    assert_eq!(
        column(&frames, "type"),
        json!(["start", "embedding", "embedding", "embedding", "done"])
    );
    assert_eq!((&frames[4]["usage"]["prompt_tokens"], billed().await), (&json!(12), json!(9)));
}

#[tokio::test]
async fn a_cancel_names_the_inputs_that_have_no_vector() {
    let fleet =
        Fleet::embedding(Embedder { held: HELD, ..vllm() }, &["--max-concurrency", "1"]).await;
    let job = json!({"input": ["a", "z", "b"], "stream": true});
    let mut inbox = fleet.bus.send(EMBEDDING, job.to_string()).await;
    let call = fleet.engine.next_call().await;
    fleet.cancel(&inbox.frame().await).await;
    call.aborted().await;
    let frames = inbox.rest().await;
    assert_eq!(column(&frames, "index"), json!([0, 1, 2, null]));
    assert_eq!(column(&frames, "finish_reason"), json!([null, "cancelled", "cancelled", null]));
}

#[tokio::test]
async fn a_lost_worker_costs_only_the_vectors_that_had_not_come() {
    let mut fleet = Fleet::embedding(Embedder { held: HELD, ..vllm() }, &[]).await;
    let job = Job::embedding(["z a", "z b"]);
    let (mut frames, mut fold) =
        (fleet.client().stream(MODEL, &job).await.unwrap(), Fold::default());
    let (answered, lost) = (fleet.engine.next_call().await, fleet.engine.next_call().await);
    vllm().answer(answered);
    for _ in ["start", "embedding"] {
        assert!(fold.push(frames.try_next().await.unwrap().unwrap().event).is_none());
    }
    fleet.worker.signal("KILL");
    fleet.worker = fleet.bus.worker(INFERRY, &["--engine", &fleet.engine.url()]).await;
    let again = fleet.engine.next_call().await;
    assert_eq!(again.prompt(), lost.prompt());
    vllm().answer(again);
    let rest: Vec<Event> = frames.map_ok(|frame| frame.event).try_collect().await.unwrap();
    let answer = rest.into_iter().find_map(|event| fold.push(event)).unwrap().unwrap();
    let vectors = answer.embeddings.into_iter().map(|it| it.embedding.into_floats().unwrap());
    assert_eq!(Vec::from_iter(vectors), ["za", "zb"].map(|it| vllm().vector(&enclosed(it))));
    assert!(fleet.engine.is_idle().await);
}

#[tokio::test]
async fn the_largest_job_comes_in_frames_that_fit() {
    let embedder = Embedder { dimensions: 4096, ..vllm() };
    let fleet = Fleet::embedding(embedder, &[]).await;
    let inputs = Vec::from_iter((0..2048).map(|at| vec![at % 256, at / 256]));
    let vectors = fleet.client().embed(MODEL, inputs.clone()).await.unwrap();
    assert!(vectors.into_iter().eq(inputs.iter().map(|ids| embedder.vector(ids))));
    let whole = fleet.embed(json!({"input": inputs})).await;
    assert_eq!((&whole["code"], &whole["param"]), (&json!(413), &json!("stream")));
}

#[tokio::test]
async fn a_worker_leaves_out_an_engine_that_pools_another_way() {
    let other = Embedder { pools_first: true, ..Embedder::new(Protocol::SglangSmg) };
    let engines = [vllm(), other].map(|it| ScriptedEngine::start(it.script()));
    let (bus, urls) = (Bus::start().await, format!("{},{}", engines[0].url(), engines[1].url()));
    let mut worker = bus.worker(INFERRY, &["--engine", &urls, "--revision", "alike"]).await;
    worker.logged("its vectors are not those of the worker's other engines").await;
    let vectors = Client::new(bus.nats.clone()).embed(MODEL, ["a"; 20]).await.unwrap();
    assert_eq!(vectors, vec![vllm().vector(&enclosed("a")); 20]);
}

#[tokio::test]
async fn a_worker_with_other_vectors_waits_until_the_name_is_free() {
    let mut fleet = Fleet::embedding(vllm(), &[]).await;
    let other = Embedder { pools_first: true, ..vllm() };
    let engine = ScriptedEngine::start(other.script());
    let flags = ["worker", "--nats", &fleet.bus.server.url(), "--engine", &engine.url()];
    let mut waiting = Process::spawn(INFERRY, &flags);
    waiting.logged("another worker gives other vectors").await;
    // It keeps out no worker that agrees with the first.
    let alike = fleet.bus.worker(INFERRY, &["--engine", &fleet.engine.url()]).await;
    assert_eq!(fleet.client().models().await.unwrap().len(), 2);

    drop(alike);
    fleet.worker.signal("TERM");
    fleet.worker.exit().await;
    fleet.bus.reach(&mut waiting).await;
    assert_eq!(fleet.client().embed(MODEL, ["a"]).await.unwrap(), [other.vector(&enclosed("a"))]);
}

#[tokio::test]
async fn of_two_workers_that_missed_each_other_the_younger_stops() {
    let fleet = Fleet::embedding(vllm(), &[]).await;
    let engine = ScriptedEngine::start(Embedder { pools_first: true, ..vllm() }.script());
    fleet.worker.signal("STOP");
    let mut younger = fleet.bus.worker(INFERRY, &["--engine", &engine.url()]).await;
    fleet.worker.signal("CONT");
    younger.logged("waiting, since another worker gives other vectors").await;
    for _ in 0..10 {
        let vectors = fleet.client().embed(MODEL, ["a"]).await.unwrap();
        assert_eq!(vectors, [vllm().vector(&enclosed("a"))]);
    }
}

#[tokio::test]
async fn a_bert_model_that_a_job_could_kill_is_not_used() {
    use inferry_proto::sglang_smg::{ModelInfo, ServerInfo};
    use inferry_proto::{Struct, Value, value::Kind};

    let bus = Bus::start().await;
    let model = ModelInfo { architectures: vec!["XLMRobertaModel".into()], ..Default::default() };
    for (name, kind) in [
        ("disable_radix_cache", Kind::BoolValue(false)),
        ("chunked_prefill_size", Kind::NumberValue(2048.0)),
    ] {
        let fields = [(name.to_owned(), Value { kind: Some(kind) })].into();
        let server = ServerInfo { server_args: Some(Struct { fields }) };
        let script = Embedder::new(Protocol::SglangSmg)
            .script()
            .with("sglang.grpc.scheduler.SglangScheduler/GetModelInfo", &model)
            .with("sglang.grpc.scheduler.SglangScheduler/GetServerInfo", &server);
        let engine = ScriptedEngine::start(script);
        let flags = ["worker", "--nats", &bus.server.url(), "--engine", &engine.url()];
        let mut worker = Process::spawn(INFERRY, &flags);
        worker.logged("--disable-radix-cache --chunked-prefill-size -1").await;
    }
}
