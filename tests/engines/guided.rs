//! Constrained answers that go on with no grammar in the engine, and `strict` calls.

use crate::*;

/// A model that wants to say `x` for ever, and after that likes the lowest id best. It takes a bias.
fn stubborn(seen: &Seen) -> u32 {
    let score = |id: &u32| {
        let bias = seen.0["logit_bias"][id.to_string()].as_f64().unwrap_or(0.0);
        let liking = if *id == u32::from(b'x') { 1.0 } else { -f64::from(id.abs_diff(34)) / 10.0 };
        ((liking + bias) * 100.0) as i64
    };
    (0..=Toy::EOS).max_by_key(score).unwrap()
}

fn resuming(mut job: Value, text: &str) -> Value {
    (job["resume"], job["max_tokens"]) =
        (json!([{"index": 0, "token_ids": text.as_bytes()}]), 99.into());
    job
}

#[tokio::test]
async fn a_model_that_strays_is_led_to_a_valid_end_from_every_token_on_every_protocol() {
    let schema = json!({"properties": {"a": {"type": "string", "maxLength": 3}, "b": {"enum": [1, 22]}},
        "type": "object", "required": ["a", "b"], "additionalProperties": false});
    let whole = r#"{"a":"é","b":22}"#;
    let check = async |protocol| {
        let engine = Engine::new(protocol);
        let worker = Worker::start(&["--engine", &engine.url()]).await;
        let model = async {
            loop {
                let open = engine.next_call().await;
                assert!(open.seen.0["constraint"].is_null());
                let ids = vec![
                    stubborn(&open.seen);
                    open.seen.0["max_tokens"].as_u64().unwrap() as usize
                ];
                open.answer(&ids, "length", 0);
            }
        };
        let jobs = async {
            for cut in (1..=whole.len()).filter(|&cut| whole.is_char_boundary(cut)) {
                let job = resuming(json!({"json_schema": schema, "logprobs": 1}), &whole[..cut]);
                let frames = worker.stream(&job).await.rest().await;
                let rest = String::from_iter(frames.iter().filter_map(|it| it["text"].as_str()));
                let text = whole[..cut].to_owned() + &rest;
                assert_eq!(
                    frames[frames.len() - 2]["finish_reason"],
                    "stop",
                    "{protocol:?}: {text}"
                );
                let object: Value = serde_json::from_str(&text).unwrap();
                let length = object["a"].as_str().unwrap().chars().count();
                assert!(length <= 3 && [json!(1), json!(22)].contains(&object["b"]), "{text}");
            }
        };
        tokio::select! { () = model => {}, () = jobs => {} }
    };
    futures_util::future::join_all(Protocol::ALL.map(check)).await;
}

#[tokio::test]
async fn a_model_that_keeps_to_the_constraint_costs_one_call() {
    let engine = Engine::new(Protocol::VllmSmg);
    let worker = Worker::start(&["--engine", &engine.url()]).await;
    let inbox = worker.stream(&resuming(json!({"regex": "a[0-9]+"}), "a")).await;
    engine.next_call().await.answer(&[49, 50, Toy::EOS], "stop", 0);
    assert_eq!(last_frame(inbox).await["usage"]["completion_tokens"], 4);
    assert!(engine.scripted.is_idle().await);
}

#[tokio::test]
async fn an_engine_that_takes_no_bias_gets_a_choice_and_one_that_ignores_it_fails_the_job() {
    let engine = Engine::start(Server { vocab_size: 256, ..Server::new(Protocol::Trtllm) });
    let worker = Worker::start(&["--engine", &engine.url()]).await;
    for (answer, calls, ending) in [(b'c', 1, "done"), (b'x', 7, "error")] {
        let inbox = worker.stream(&resuming(json!({"regex": "a[bc]d"}), "a")).await;
        engine.next_call().await.answer(&[Toy::EOS], "stop", 0);
        for _ in 0..calls {
            let open = engine.next_call().await;
            assert_eq!(open.seen.0["constraint"], r#"Regex("(b|c)")"#);
            open.answer(&[answer.into()], "length", 0);
        }
        assert_eq!(last_frame(inbox).await["type"], ending);
    }
}

#[tokio::test]
async fn an_engine_that_refuses_a_bias_gets_a_choice() {
    let engine = Engine::new(Protocol::SglangSmg);
    let worker = Worker::start(&["--engine", &engine.url()]).await;
    let inbox = worker.stream(&resuming(json!({"regex": "a[bc]"}), "a")).await;
    engine.next_call().await.answer(&[Toy::EOS], "stop", 0);
    engine.next_call().await.call.fail(tonic::Status::invalid_argument("no logit_bias"));
    let open = engine.next_call().await;
    assert_eq!(open.seen.0["constraint"], r#"Regex("(b|c)")"#);
    open.answer(&[98], "length", 0);
    assert_eq!(last_frame(inbox).await["type"], "done");
}

#[tokio::test]
async fn a_strict_call_with_wrong_arguments_never_ends_well() {
    let parameters = json!({"properties": {"a": {"type": "integer"}}});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": true}}]);
    let job = json!({"messages": [{"role": "user", "content": ""}], "tools": tools});
    for protocol in [Protocol::VllmSmg, Protocol::VllmNative] {
        let engine = Engine::new(protocol);
        let worker = Worker::start(&["--engine", &engine.url(), "--tool-parser", "hermes"]).await;
        for (value, code) in [("1", Value::Null), ("true", json!(502))] {
            let (mut inbox, mut open) = (worker.stream(&job).await, engine.next_call().await);
            assert_eq!(open.seen.0["constraint"].is_null(), protocol == Protocol::VllmNative);
            if protocol == Protocol::VllmSmg && value == "true" {
                open.call.fail(tonic::Status::invalid_argument("no such grammar"));
                open = engine.next_call().await;
                assert!(open.seen.0["constraint"].is_null());
            }
            let call =
                format!(r#"<tool_call>{{"name": "f", "arguments": {{"a": {value}}}}}</tool_call>"#);
            open.answer(&Vec::from_iter(call.bytes().map(u32::from).chain([Toy::EOS])), "stop", 0);
            let frames = inbox.rest().await;
            assert_eq!(frames.last().unwrap()["code"], code);
            assert_eq!(frames.iter().any(|it| it["finish_reason"].is_string()), code.is_null());
        }
    }
}
