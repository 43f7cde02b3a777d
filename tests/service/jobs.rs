//! Jobs that go well, and jobs that are refused.

use inferry_proto::smg::*;
use inferry_proto::vllm_smg::generate_response::Response;
use inferry_proto::vllm_smg::sampling_params::Constraint;
use inferry_proto::vllm_smg::*;
use inferry_testkit::{chunk, complete, scored_chunk};

use crate::*;

#[tokio::test]
async fn a_streamed_chat_is_start_deltas_done_and_an_empty_message() {
    let fleet = Fleet::start(&[]).await;
    let job = json!({"messages": [{"role": "user", "content": "Hi"}], "stream": true, "mood": 1});
    let mut inbox = fleet.send(&job).await;
    let call = fleet.engine.next_call().await;
    let prompt =
        [&[Toy::BOS], &*ids("user: Hi"), &[Toy::EOS, Toy::BOS], &*ids("assistant: ")].concat();
    assert_eq!(call.prompt(), prompt);
    call.send(chunk(&ids("Yo")));
    call.send(chunk(&[]));
    call.send(chunk(&[Toy::EOS]));
    call.send(complete("stop"));
    drop(call);

    let frames = inbox.rest().await;
    let start = &frames[0];
    assert_eq!(
        (&start["type"], &start["seq"], &start["model"]),
        (&json!("start"), &json!(0), &json!(MODEL))
    );
    assert!(start["id"].as_str().unwrap().starts_with("chatcmpl-"));
    let control = format!("llm.v1.control.{}.", start["worker"].as_str().unwrap());
    assert!(start["control"].as_str().unwrap().starts_with(&control));
    assert_eq!(start["warnings"], json!(["the unknown field `mood` is ignored"]));
    assert_eq!(
        frames[1..],
        [
            json!({"type": "delta", "seq": 1, "index": 0, "text": "Yo", "token_ids": [89, 111]}),
            json!({"type": "delta", "seq": 2, "index": 0, "token_ids": [Toy::EOS], "finish_reason": "stop"}),
            json!({"type": "done", "seq": 3, "usage":
            {"prompt_tokens": 22, "completion_tokens": 3, "cached_tokens": 0, "reasoning_tokens": 0}}),
        ]
    );
}

#[tokio::test]
async fn a_job_without_stream_gets_exactly_one_message() {
    let fleet = Fleet::start(&[]).await;
    let mut inbox =
        fleet.send(&json!({"prompt": ["a", "b"], "n": 2, "seed": 40, "job_id": "mine"})).await;
    for _ in 0..4 {
        let call = fleet.engine.next_call().await;
        let answer = [call.prompt()[0], call.params().seed.unwrap().cast_unsigned()];
        call.answer(&answer, "length");
    }
    let result = inbox.any_frame().await;
    assert_eq!((&result["type"], &result["id"]), (&json!("result"), &json!("mine")));
    assert_eq!(
        column(result["choices"].as_array().unwrap(), "text"),
        json!(["a(", "a)", "b(", "b)"])
    );
    assert_eq!(
        (&result["usage"]["prompt_tokens"], &result["usage"]["completion_tokens"]),
        (&json!(2), &json!(8))
    );
    fleet.assert_still_serves().await;
    assert!(inbox.unread().is_none());
}

#[tokio::test]
async fn every_sampling_field_reaches_the_engine() {
    let fleet = Fleet::start(&[]).await;
    let _inbox = fleet
        .stream(json!({
            "max_tokens": 9, "min_tokens": 2, "seed": 7, "temperature": 0.5, "top_p": 0.25, "top_k": 3,
            "min_p": 0.125, "frequency_penalty": -1.5, "presence_penalty": 1.25,
            "repetition_penalty": 1.75, "logit_bias": {"97": -100, "98": 2.5}, "stop_token_ids": [99],
            "ignore_eos": true, "logprobs": 4, "echo": true,
        }))
        .await;
    let expected = SamplingParams {
        temperature: Some(0.5),
        top_p: 0.25,
        top_k: 3,
        min_p: 0.125,
        frequency_penalty: -1.5,
        presence_penalty: 1.25,
        repetition_penalty: 1.75,
        max_tokens: Some(9),
        min_tokens: 2,
        stop_token_ids: vec![99],
        ignore_eos: true,
        n: 1,
        logprobs: Some(5),
        prompt_logprobs: Some(5),
        seed: Some(7),
        logit_bias: [(97, -100.0), (98, 2.5)].into(),
        constraint: None,
    };
    assert_eq!(*fleet.engine.next_call().await.params(), expected);

    let choices = vec!["a".to_owned(), "b".to_owned()];
    for (fields, constraint) in [
        (
            json!({"json_schema": {"type": "null"}}),
            Constraint::JsonSchema(r#"{"type":"null"}"#.into()),
        ),
        (json!({"response_format": {"type": "json_object"}}), Constraint::JsonObject(true)),
        (json!({"regex": "a+"}), Constraint::Regex("a+".into())),
        (json!({"ebnf": "root ::= \"a\""}), Constraint::Grammar("root ::= \"a\"".into())),
        (
            json!({"structured_outputs": {"choice": choices}}),
            Constraint::Choice(ChoiceConstraint { choices }),
        ),
    ] {
        let _inbox = fleet.stream(fields).await;
        assert_eq!(fleet.engine.next_call().await.params().constraint, Some(constraint));
    }
}

#[tokio::test]
async fn a_stop_aborts_the_call_and_the_cached_count_may_come_last() {
    let fleet = Fleet::start(&[]).await;
    for fields in [json!({"stop": "b"}), json!({"stop_token_ids": [98]}), json!({"max_tokens": 2})]
    {
        let mut inbox = fleet.stream(fields).await;
        let call = fleet.engine.next_call().await;
        call.send(chunk(&ids("abc")));
        call.aborted().await;
        assert_eq!(inbox.rest().await[2]["usage"]["completion_tokens"], 2);
    }

    let mut inbox = fleet.stream(json!({"prompt": "four"})).await;
    let call = fleet.engine.next_call().await;
    call.send(chunk(&[Toy::EOS]));
    call.send(Response::Complete(Complete {
        finish_reason: "stop".into(),
        cached_tokens: 3,
        ..Complete::default()
    }));
    assert_eq!(inbox.rest().await[2]["usage"]["cached_tokens"], 3);
}

#[tokio::test]
async fn a_refused_job_gets_one_error_and_never_reaches_the_engine() {
    let fleet = Fleet::start(&[]).await;
    let deep = format!(r#""metadata":{}"#, "[".repeat(50_000));
    let long = format!(r#""prompt":"{}""#, "x".repeat(5000));
    let cases: [(&[u8], &str, &str); 11] = [
        (br#""prompt":"a" "n":1"#, "", "not valid JSON"),
        (b"\"prompt\":\"\xff\"", "prompt", "UTF-8"),
        (br#""prompt":"\ud800""#, "prompt", "surrogate"),
        (deep.as_bytes(), "metadata", "127 levels"),
        (long.as_bytes(), "prompt", "5000 tokens and the context holds 4096"),
        (br#""prompt":[258]"#, "prompt", "0 to 257"),
        (br#""messages":[]"#, "messages", "subject"),
        (br#""prompt":"a","model":"x\r\nEvil: 1""#, "model", "acme/Toy-2.5"),
        (br#""prompt":"a","structured_outputs":{"\r\n":1}"#, "structured_outputs", "\r\n"),
        (br#""prompt":"a","timeout_ms":0"#, "timeout_ms", "1 or more"),
        (br#""prompt":"a","job_id":"""#, "job_id", "1 to 256"),
    ];
    for (fields, param, words) in cases {
        for stream in [true, false] {
            let body = [format!(r#"{{"stream":{stream},"#).as_bytes(), fields, b"}"].concat();
            let mut inbox = fleet.bus.send(COMPLETION, body).await;
            let message = inbox.message().await;
            let error: Value = serde_json::from_slice(&message.payload).unwrap();
            assert_eq!(
                (&error["seq"], &error["code"], &error["retryable"]),
                (&json!(0), &json!(400), &json!(false))
            );
            assert_eq!(error["param"].as_str().unwrap_or_default(), param);
            assert!(error["message"].as_str().unwrap().contains(words), "{error}");

            let headers = message.headers.unwrap();
            assert_eq!(
                (headers.len(), headers.get("Nats-Service-Error-Code").unwrap().as_str()),
                (2, "400")
            );
            assert!(headers.get("Nats-Service-Error").unwrap().as_str().starts_with(param));
            if stream {
                assert!(inbox.message().await.payload.is_empty());
            }
            fleet.assert_still_serves().await;
            assert!(inbox.unread().is_none());
        }
    }
}

#[tokio::test]
async fn frames_are_split_to_fit_the_server_and_a_result_that_cannot_says_to_stream() {
    let fleet = Fleet::on(bus_with_config("max_payload: 65536").await, script(), &[]).await;
    let (prompt, answer) = ("p".repeat(2000), "a".repeat(2000));
    for stream in [true, false] {
        let job = json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 2000, "stream": stream});
        let mut inbox = fleet.send(&job).await;
        let scores = scored_chunk(&ids(&prompt)).output_logprobs.unwrap();
        let input_logprobs = Some(InputLogprobs {
            token_logprobs: vec![InputLogprob { value: Some(-0.5) }; 2000],
            token_ids: scores.token_ids,
            top_logprobs: scores.top_logprobs,
        });
        let step = Chunk { input_logprobs, ..scored_chunk(&ids(&answer)) };
        fleet.engine.next_call().await.send(Response::Chunk(step));
        if stream {
            let frames = inbox.rest().await;
            assert_eq!(column(&frames, "seq"), json!(Vec::from_iter(0..frames.len())));
            let text: String = frames.iter().filter_map(|frame| frame["text"].as_str()).collect();
            let logprobs = frames.iter().filter_map(|frame| frame["logprobs"].as_array()).flatten();
            assert_eq!((text, logprobs.count()), (format!("{prompt}{answer}"), 4000));
        } else {
            let error = inbox.frame().await;
            assert_eq!((&error["code"], &error["param"]), (&json!(413), &json!("stream")));
        }
    }
}

#[tokio::test]
async fn prompts_stay_out_of_the_log_and_ids_cannot_forge_a_line() {
    let mut fleet = Fleet::start(&["--log", "inferry=trace"]).await;
    fleet.stream(json!({"prompt": "secret", "temperature": "secret"})).await.rest().await;
    let mut inbox = fleet.stream(json!({"prompt": "secret", "regex": "secret("})).await;
    fleet.engine.next_call().await.fail(tonic::Status::internal("bad regex: secret("));
    inbox.rest().await;
    let _inbox = fleet.stream(json!({"prompt": "secret", "job_id": "a\nforged\u{1b}"})).await;
    fleet.engine.next_call().await.answer(&ids("secret"), "stop");
    fleet.worker.logged("completion_tokens=6").await;
    let log = fleet.worker.stderr();
    assert!(
        log.contains(r"a\nforged") && !log.contains("secret") && !log.contains('\u{1b}'),
        "{log}"
    );
}
