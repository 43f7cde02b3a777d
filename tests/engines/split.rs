//! What prefill/decode does beyond the conformance suite.

use inferry_testkit::dialect::{BOOTSTRAP_PORT, HANDOVER};

use crate::*;

async fn start(protocol: Protocol) -> (Engine, Engine, Worker) {
    let [prefill, decode] = pair(protocol);
    let worker = Worker::start(&["--engine", &decode.url(), "--prefill", &prefill.url()]).await;
    (prefill, decode, worker)
}

#[tokio::test]
async fn sglangs_servers_meet_in_a_fresh_room_for_each_choice() {
    for protocol in [Protocol::SglangSmg, Protocol::SglangNative] {
        let (prefill, decode, worker) = start(protocol).await;
        let _inbox = worker.stream(&json!({"n": 2})).await;
        let rooms = async |engine: &Engine| {
            let calls = [engine.next_call().await, engine.next_call().await];
            let mut places = calls.each_ref().map(|call| call.seen.0["bootstrap"].clone());
            places.sort_by_key(|place| place[2].as_u64().unwrap());
            (places, calls)
        };
        let (([one, other], _prefills), (of_decode, _decodes)) =
            (rooms(&prefill).await, rooms(&decode).await);
        assert_eq!((&one[0], &one[1]), (&json!("127.0.0.1"), &json!(BOOTSTRAP_PORT)));
        assert_ne!(one[2], other[2]);
        assert_eq!(of_decode, [one, other]);
    }
}

#[tokio::test]
async fn sglangs_decode_may_answer_first_and_the_prompt_still_comes_first() {
    let (prefill, decode, worker) = start(Protocol::SglangSmg).await;
    let mut inbox = worker.stream(&json!({"echo": true, "logprobs": 0})).await;
    let mut open = decode.next_call().await;
    open.seen.0["prompt_logprobs"].take();
    open.answer(&[97, Toy::EOS], "stop", 3);
    assert_eq!(
        (inbox.frame().await["type"].take(), inbox.any_frame().await["type"].take()),
        (json!("start"), json!("ping"))
    );

    prefill.next_call().await.answer(&[33], "length", 1);
    let frames = inbox.rest().await;
    assert_eq!(frames[0]["logprobs"][2]["logprob"], -4.0);
    assert_eq!(
        (&frames[3]["usage"]["completion_tokens"], &frames[3]["usage"]["cached_tokens"]),
        (&json!(2), &json!(1))
    );
}

#[tokio::test]
async fn when_either_of_sglangs_calls_fails_or_the_job_ends_both_close() {
    let (prefill, decode, worker) = start(Protocol::SglangSmg).await;
    for failing in [0, 1] {
        for has_begun in [false, true] {
            let mut inbox = worker.stream(&json!({})).await;
            let mut calls = vec![prefill.next_call().await, decode.next_call().await];
            inbox.frame().await;
            if has_begun {
                calls.iter().for_each(|call| call.begin(&[97]));
                assert_eq!(inbox.frame().await["text"], "a");
            }
            calls.remove(failing).call.fail(tonic::Status::internal("no"));
            calls[0].call.aborted().await;
            assert_eq!(last_frame(inbox).await["code"], 502);
        }
    }
    let mut inbox = worker.stream(&json!({})).await;
    let calls = [prefill.next_call().await, decode.next_call().await];
    let control = inbox.frame().await["control"].as_str().unwrap().to_owned();
    worker.bus.nats.publish(control, r#"{"op":"cancel"}"#.into()).await.unwrap();
    for open in calls {
        open.call.aborted().await;
    }
}

#[tokio::test]
async fn vllms_prefill_runs_first_and_its_handover_reaches_decode() {
    for protocol in [Protocol::VllmSmg, Protocol::VllmNative] {
        let (prefill, decode, worker) = start(protocol).await;
        let _inbox = worker
            .stream(&json!({"max_tokens": 9, "min_tokens": 5, "echo": true, "logprobs": 1}))
            .await;
        let told = |open: &OpenCall| {
            json!(
                ["max_tokens", "min_tokens", "prompt_logprobs", "handover"]
                    .map(|field| &open.seen.0[field])
            )
        };
        let first = prefill.next_call().await;
        assert_eq!(told(&first), json!([1, 0, 1, {"do_remote_decode": true}]));
        assert!(decode.scripted.is_idle().await);
        first.answer(&[33], "length", 0);
        assert_eq!(told(&decode.next_call().await), json!([9, 5, 1, {HANDOVER: true}]));

        let inbox = worker.stream(&json!({})).await;
        let mut forgetful = prefill.next_call().await;
        forgetful.seen.0["handover"].take();
        forgetful.answer(&[33], "length", 0);
        assert!(
            last_frame(inbox).await["message"].as_str().unwrap().contains("--kv-transfer-config")
        );
    }
}

#[tokio::test]
async fn a_prefill_server_is_replaced_whichever_side_reports_its_fault() {
    for reporter in [0, 1] {
        let ([one, decode], [other, _]) = (pair(Protocol::SglangSmg), pair(Protocol::SglangSmg));
        let worker = Worker::start(&[
            "--engine",
            &decode.url(),
            "--prefill",
            &one.url(),
            "--prefill",
            &other.url(),
        ])
        .await;
        let inbox = worker.stream(&json!({"regex": "a"})).await;
        let mut calls = vec![one.next_call().await, decode.next_call().await];
        calls.remove(reporter).call.fail(tonic::Status::internal("transfer failed"));
        calls[0].call.aborted().await;
        other.next_call().await.answer(&[33], "length", 0);
        decode.next_call().await.answer(&[97], "stop", 0);
        assert_eq!(last_frame(inbox).await["usage"]["completion_tokens"], 1);
    }
}
