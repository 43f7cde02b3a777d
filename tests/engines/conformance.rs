//! One suite for every protocol and both forms of prefill/decode.

use inferry_schemas::{Event, Fold};

use crate::*;

const EOS: u32 = Toy::EOS;

struct Setup {
    name: String,
    engine: Engine,
    prefill: Option<Engine>,
    worker: Worker,
}

async fn setups() -> Vec<Setup> {
    let mut setups = Vec::new();
    for protocol in Protocol::ALL {
        let engine = Engine::new(protocol);
        let worker = Worker::start(&["--engine", &engine.url()]).await;
        setups.push(Setup { name: protocol.name().to_owned(), engine, prefill: None, worker });
        if protocol != Protocol::Trtllm {
            let [prefill, engine] = pair(protocol);
            let worker =
                Worker::start(&["--engine", &engine.url(), "--prefill", &prefill.url()]).await;
            setups.push(Setup {
                name: format!("split {}", protocol.name()),
                engine,
                prefill: Some(prefill),
                worker,
            });
        }
    }
    setups
}

impl Setup {
    /// The call that samples. A prefill server's is answered here, with a token that must not show.
    async fn next_call(&self) -> OpenCall {
        if let Some(prefill) = &self.prefill {
            prefill.next_call().await.answer(&[33], "length", 2);
        }
        self.engine.next_call().await
    }

    /// What the engine was told, and the job's frames.
    async fn run(&self, fields: &Value, sampled: &[u32]) -> (Value, Vec<Value>) {
        let mut inbox = self.worker.stream(fields).await;
        let mut frames = vec![inbox.frame().await];
        if frames[0]["type"] == "error" {
            assert!(self.engine.scripted.is_idle().await);
            return (Value::Null, frames);
        }
        let call = self.next_call().await;
        let seen = call.seen.0.clone();
        call.answer(sampled, "stop", if self.prefill.is_some() { 3 } else { 2 });
        frames.extend(inbox.rest().await);
        (seen, frames)
    }
}

fn folded(frames: Vec<Value>) -> Value {
    let mut fold = Fold::default();
    let mut events =
        frames.into_iter().map(|frame| serde_json::from_value::<Event>(frame).unwrap());
    json!(events.find_map(|event| fold.push(event)).unwrap().unwrap())
}

/// Fields that the engine must be told of: a job, and what the request must then say.
fn forwarded() -> Vec<(Value, Value)> {
    let chat = json!([{"role": "user", "content": ""}]);
    let mut cases = vec![
        (json!({"prompt": [7, 8]}), json!({"prompt": [7, 8]})),
        (json!({"messages": chat}), json!({"max_tokens": 500 - 20})),
        (json!({"messages": chat, "logprobs": true, "top_logprobs": 3}), json!({"logprobs": 3})),
        (json!({"max_completion_tokens": 7}), json!({"max_tokens": 7})),
        (json!({"max_tokens": 9999}), json!({"max_tokens": 497})),
        (json!({"stop_token_ids": [9]}), json!({"stop_token_ids": [9, EOS]})),
        (json!({"ignore_eos": true}), json!({"ignore_eos": true, "stop_token_ids": []})),
        (json!({"logprobs": 0}), json!({"logprobs": 0, "prompt_logprobs": null})),
        (json!({"prompt_logprobs": 2}), json!({"prompt_logprobs": 2})),
        (json!({"top_p": 0, "top_k": 9}), json!({"top_p": 1.0, "top_k": 1})),
        (json!({"truncate_prompt_tokens": 2}), json!({"prompt": [98, 99]})),
        (
            json!({"truncate_prompt_tokens": 2, "truncation_side": "right"}),
            json!({"prompt": [97, 98]}),
        ),
        (
            json!({"prompt": "x".repeat(600), "truncate_prompt_tokens": -1}),
            json!({"prompt": vec![120; 499], "max_tokens": 1}),
        ),
    ];
    let as_they_are = json!({
        "max_tokens": 9, "min_tokens": 1, "temperature": 0.0, "top_p": 0.25, "top_k": 3, "min_p": 0.125,
        "frequency_penalty": -1.5, "presence_penalty": 1.25, "repetition_penalty": 1.75,
        "logit_bias": {"5": -100.0, "7": 2.5},
    });
    for (field, value) in as_they_are.as_object().unwrap() {
        cases.push((json!({field: value}), json!({field: value})));
    }
    cases
}

/// Each form of constraint, and the ways in which a protocol may spell it.
fn constraints() -> Vec<(Value, Vec<&'static str>)> {
    let forced_call = json!({"messages": [{"role": "user", "content": ""}], "tool_choice": "required",
        "tools": [{"type": "function", "function": {"name": "f"}}], "parallel_tool_calls": false});
    vec![
        (forced_call, vec!["StructuralTag(", r#"Json("{\"anyOf"#]),
        (json!({"json_schema": {}}), vec![r#"JsonSchema("{}")"#, r#"Json("{}")"#]),
        (json!({"regex": "a+"}), vec![r#"Regex("a+")"#]),
        (json!({"ebnf": "g"}), vec![r#"Grammar("g")"#, r#"EbnfGrammar("g")"#, r#"Ebnf("g")"#]),
        (
            json!({"response_format": {"type": "json_object"}}),
            vec!["JsonObject(true)", r#"JsonSchema("{\"type\":\"object\"}")"#, r#"Json("{}")"#],
        ),
        (
            json!({"structured_outputs": {"choice": ["a.", "é\n"]}}),
            vec![r#"["a.", "é\n"]"#, r#"Regex("(a\\.|é\\u000a)")"#],
        ),
    ]
}

/// Fields that the worker acts on: a job, and its choice if the engine samples `ab<s>c` and EOS.
fn applied() -> Vec<(Value, Value)> {
    let entry = |id: u32, token: &str, logprob: Value| json!({"id": id, "token": token, "bytes": [id], "logprob": logprob});
    let with_top = |id, token| {
        let mut scored = entry(id, token, json!(-4.0));
        scored["top_logprobs"] =
            json!([entry(1, "\u{1}", json!(-1.0)), entry(2, "\u{2}", json!(-2.0))]);
        scored
    };
    let prompt = json!({"index": 0, "text": "xy", "token_ids": [120, 121], "more": false,
        "logprobs": [entry(120, "x", Value::Null), with_top(121, "y")]});
    let mut scores = prompt.clone();
    scores.as_object_mut().unwrap().remove("text");
    vec![
        (
            json!({"stream": true, "model": MODEL, "n": 1, "timeout_ms": 60_000}),
            json!({"text": "abc", "finish_reason": "stop"}),
        ),
        (json!({"stop": "b"}), json!({"text": "a", "matched_stop": "b"})),
        (json!({"stop": "b", "no_stop_trim": true}), json!({"text": "ab"})),
        (
            json!({"stop_token_ids": [98], "ignore_eos": true, "include_stop_str_in_output": true}),
            json!({"text": "ab", "matched_stop": 98}),
        ),
        (json!({"skip_special_tokens": false}), json!({"text": "ab<s>c"})),
        (
            json!({"return_token_ids": true}),
            json!({"prompt": {"index": 0, "token_ids": [97, 98, 99], "more": false}}),
        ),
        (
            json!({"logprobs": 0, "max_tokens": 1, "return_tokens_as_token_ids": true}),
            json!({"logprobs": [entry(97, "token_id:97", json!(-4.0))]}),
        ),
        (
            json!({"prompt": "xy", "echo": true, "logprobs": 2, "max_tokens": 1}),
            json!({"prompt": prompt, "logprobs": [with_top(97, "a")], "finish_reason": "length"}),
        ),
        (
            json!({"prompt": "xy", "echo": true, "logprobs": 2, "max_tokens": 0}),
            json!({"prompt": prompt, "token_ids": []}),
        ),
        (
            json!({"prompt": "xy", "prompt_logprobs": 2}),
            json!({"prompt": scores, "text": "abc", "logprobs": null}),
        ),
        (
            json!({"prompt": "xy", "prompt_logprobs": 2, "logprobs": 0, "max_tokens": 1}),
            json!({"prompt": scores, "logprobs": [entry(97, "a", json!(-4.0))]}),
        ),
        (
            json!({"prompt": "xy", "prompt_logprobs": 2, "max_tokens": 0}),
            json!({"prompt": scores, "token_ids": []}),
        ),
        (
            json!({"prompt_logprobs": 2, "resume": [{"index": 0, "token_ids": [120]}]}),
            json!({"prompt": null, "text": "abc"}),
        ),
        (
            json!({"prompt": "wxy", "truncate_prompt_tokens": 2, "echo": true, "logprobs": 2, "max_tokens": 0}),
            json!({"prompt": prompt}),
        ),
    ]
}

fn assert_has(actual: &Value, expected: &Value, context: &str) {
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&actual[field], value, "{context}: {field}");
    }
}

#[tokio::test]
async fn every_field_arrives_and_nothing_is_left_to_the_engines_default() {
    let defaults = json!({
        "streams": true, "n": 1, "max_tokens": 16, "min_tokens": 0, "temperature": 1.0, "top_p": 1.0,
        "top_k": 0, "min_p": 0.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "repetition_penalty": 1.0,
        "logit_bias": {}, "stop_token_ids": [EOS], "ignore_eos": false, "constraint": null, "seed": null, "logprobs": null,
    });
    for setup in setups().await {
        let mut ids = std::collections::BTreeSet::new();
        let cases = [vec![(json!({}), defaults.clone())], forwarded()].concat();
        for (job, expected) in &cases {
            let (seen, _) = setup.run(job, &[97, EOS]).await;
            assert_has(&seen, expected, &format!("{} {job}", setup.name));
            ids.insert(seen["id"].as_str().unwrap().to_owned());
        }
        assert!(ids.len() == cases.len() && ids.iter().all(|id| id.len() == 32));
        for (job, spellings) in constraints() {
            let (seen, _) = setup.run(&job, &[97, EOS]).await;
            let constraint = seen["constraint"].as_str().unwrap();
            assert!(
                spellings.iter().any(|spelling| constraint.contains(spelling)),
                "{}: {constraint}",
                setup.name
            );
        }
    }
}

#[tokio::test]
async fn the_same_tokens_give_the_same_answer() {
    let setups = setups().await;
    for (mut job, expected) in applied() {
        job["job_id"] = "same".into();
        let mut answers = Vec::new();
        for setup in &setups {
            let mut answer = folded(setup.run(&job, &[97, 98, Toy::BOS, 99, EOS]).await.1);
            assert_has(&answer["choices"][0], &expected, &format!("{} {job}", setup.name));
            // A call that is cut off never tells its cached count.
            if answer["choices"][0]["text"] == "abc" {
                assert_eq!(answer["usage"]["cached_tokens"], 2, "{}", setup.name);
            }
            answer["usage"]["cached_tokens"].take();
            answers.push(answer);
        }
        assert!(answers.iter().all(|answer| *answer == answers[0]), "{job}: {answers:#?}");
    }
}

#[tokio::test]
async fn the_same_messages_give_the_same_frames() {
    let mut streams = Vec::new();
    for setup in setups().await {
        streams.push(
            setup
                .run(&json!({"logprobs": 1, "stop": "bz"}), &[97, 98, 0xc3, 0xa9, EOS])
                .await
                .1
                .split_off(1),
        );
    }
    assert!(
        streams[0].len() == 6 && streams.iter().all(|frames| *frames == streams[0]),
        "{streams:#?}"
    );
}

#[tokio::test]
async fn what_an_engine_lacks_is_refused_or_warned_of_in_its_name() {
    for setup in setups().await {
        let protocol = setup.engine.server.protocol;
        let refusable = [
            ("return_hidden_states", json!(true), !protocol.is_sglang() || setup.prefill.is_some()),
            ("repetition_penalty", json!(2.5), protocol == Protocol::SglangNative),
        ];
        for (field, value, is_refused) in refusable {
            let (_, frames) = setup.run(&json!({field: value}), &[97, EOS]).await;
            if is_refused {
                assert_has(&frames[0], &json!({"code": 400, "param": field}), &setup.name);
                assert!(frames[0]["message"].as_str().unwrap().contains(protocol.name()));
            } else {
                let states = folded(frames)["choices"][0]["hidden_states"].take();
                assert_eq!(
                    states == json!([[97.0], [257.0]]),
                    field == "return_hidden_states",
                    "{}",
                    setup.name
                );
            }
        }
        let (seen, frames) = setup.run(&json!({"seed": 7}), &[EOS]).await;
        let is_warned =
            frames[0]["warnings"][0].as_str().is_some_and(|warning| warning.contains("sglang-smg"));
        assert_eq!(
            (seen["seed"] == 7, is_warned),
            (protocol != Protocol::SglangSmg, protocol == Protocol::SglangSmg)
        );
    }
}

#[tokio::test]
async fn masks_and_salts_reach_an_engine_that_takes_them_also_in_a_continuation() {
    use Protocol::{SglangNative, Trtllm, VllmNative};
    let cases: [(_, _, _, &[Protocol]); 3] = [
        ("allowed_token_ids", json!([97, EOS]), json!([97, EOS]), &[VllmNative]),
        ("bad_words", json!(["z", " xy"]), json!([[122], [120, 121]]), &[VllmNative, Trtllm]),
        // The SHA-256 of the tenant's name, a NUL and the salt.
        (
            "cache_salt",
            json!("s"),
            json!("0c845396216bbbd0e2d5be5e784c189ee8b6758c3022e96cd01418bd94ff151c"),
            &[VllmNative, SglangNative],
        ),
    ];
    for setup in setups().await {
        let protocol = setup.engine.server.protocol;
        for (field, value, expected, takers) in &cases {
            for resume in [Value::Null, json!([{"index": 0, "token_ids": [97]}])] {
                let job = json!({*field: value, "resume": resume});
                let (seen, frames) = setup.run(&job, &[97, EOS]).await;
                if takers.contains(&protocol) {
                    assert_eq!(seen[field], *expected, "{} {job}", setup.name);
                    assert_eq!(folded(frames)["choices"][0]["text"], "a");
                } else {
                    assert_has(&frames[0], &json!({"code": 400, "param": field}), &setup.name);
                    assert!(frames[0]["message"].as_str().unwrap().contains(protocol.name()));
                }
            }
        }
    }
}

#[tokio::test]
async fn jobs_that_kill_engines_never_reach_one() {
    for setup in setups().await {
        for job in [
            json!({"prompt": []}),
            json!({"prompt": [258]}),
            json!({"logit_bias": {"258": 1}}),
            json!({"stop_token_ids": [258]}),
            json!({"prompt": vec![1; 500]}),
            json!({"top_k": -5}),
            json!({"min_tokens": 9, "max_tokens": 8}),
            json!({"lora_path": "x"}),
            json!({"fingerprint": "other"}),
        ] {
            let (seen, frames) = setup.run(&job, &[]).await;
            assert!(
                seen.is_null() && matches!(frames[0]["code"].as_u64(), Some(400 | 409)),
                "{} {job}",
                setup.name
            );
        }
    }
}

#[tokio::test]
async fn failures_and_cancels_look_the_same() {
    type Fault = fn(OpenCall);
    let faults: [(Fault, u16); 7] = [
        (|open| open.call.fail(tonic::Status::invalid_argument("no")), 400),
        (|open| open.call.fail(tonic::Status::resource_exhausted("no")), 429),
        (|open| open.call.fail(tonic::Status::unavailable("no")), 503),
        (|open| open.call.fail(tonic::Status::unavailable("The request queue is full.")), 429),
        (|open| open.begin(&[97]), 502),
        (|open| open.answer(&[97], "abort", 0), 502),
        (|open| open.answer(&[97, 99_999], "stop", 0), 502),
    ];
    for setup in setups().await {
        for (fault, code) in faults {
            let inbox = setup.worker.stream(&json!({})).await;
            fault(setup.next_call().await);
            assert_has(
                &last_frame(inbox).await,
                &json!({"code": code, "retryable": code != 400}),
                &setup.name,
            );
        }
        let inbox = setup.worker.stream(&json!({"stop": "a"})).await;
        let open = setup.next_call().await;
        open.begin(&[97]);
        open.call.aborted().await;
        assert_eq!(last_frame(inbox).await["type"], "done");
    }
}

#[test]
fn every_job_field_has_a_case() {
    // These only shape the prompt's text, which is the same for every engine.
    let mut covered = json!({"reasoning_effort": 0,
        "chat_template_kwargs": 0, "continue_final_message": 0, "add_generation_prompt": 0,
        "trust_special_tokens": 0});
    let in_tests_of_their_own = json!({"seed": 0, "return_hidden_states": 0, "fingerprint": 0, "job_id": 0,
        "lease_ms": 0, "resume": 0, "priority": 0, "include_reasoning": 0, "allowed_token_ids": 0,
        "bad_words": 0, "cache_salt": 0, "input": 0, "dimensions": 0, "encoding_format": 0,
        "prompt_cache_key": 0, "service_tier": 0});
    let jobs = forwarded().into_iter().chain(applied()).map(|(job, _)| job);
    for job in
        jobs.chain(constraints().into_iter().map(|(job, _)| job)).chain([in_tests_of_their_own])
    {
        covered.as_object_mut().unwrap().extend(job.as_object().unwrap().clone());
    }
    let schema: Value =
        serde_json::from_str(include_str!("../../schemas/json/job.schema.json")).unwrap();
    for field in schema["properties"].as_object().unwrap().keys() {
        assert!(covered.get(field).is_some(), "no case has {field}");
    }
}

#[tokio::test]
async fn a_tenants_cache_salt_reaches_the_engine_or_the_worker_says_that_it_cannot() {
    let policy = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&policy, "[tenants.default]\ncache_salt = true\n[tenants.open]").unwrap();
    for protocol in Protocol::ALL {
        let engine = Engine::new(protocol);
        let flags = ["--engine", &engine.url(), "--policy", policy.path().to_str().unwrap()];
        let mut worker = Worker::start(&flags).await;
        if !matches!(protocol, Protocol::VllmNative | Protocol::SglangNative) {
            worker.process.logged(&format!("which {} can't carry", protocol.name())).await;
            continue;
        }
        for (tenant, salt) in [("a", json!("a")), ("b", json!("b")), ("open", Value::Null)] {
            let client = inferry_client::Client::new(worker.bus.nats.clone());
            let client = client.with_tenant(tenant.parse().unwrap());
            let _stream = client.stream(MODEL, &inferry_schemas::Job::completion("x")).await;
            assert_eq!(engine.next_call().await.seen.0["cache_salt"], salt);
        }
        // No salt of a job's own gives another tenant's, with or without one of that tenant's jobs.
        let mut salts = vec![json!("a"), json!("b"), Value::Null];
        for (tenant, own) in [("open", "a"), ("b", "a"), ("a", "a"), ("a", "bc"), ("ab", "c")] {
            let client = inferry_client::Client::new(worker.bus.nats.clone());
            let mut job = inferry_schemas::Job::completion("x");
            job.cache_salt = Some(own.to_owned());
            let _stream = client.with_tenant(tenant.parse().unwrap()).stream(MODEL, &job).await;
            let salt = engine.next_call().await.seen.0["cache_salt"].take();
            assert!(!salts.contains(&salt), "{tenant} {own}: {salt}");
            salts.push(salt);
        }
        assert!(!worker.process.stderr().contains("cache_salt"));
    }
}
