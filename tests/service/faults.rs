//! Engines that fail, stall or send nonsense.

use inferry_testkit::{Call, chunk, complete};
use tonic::Status;

use crate::*;

#[tokio::test]
async fn a_broken_call_ends_its_job_and_the_worker_goes_on() {
    let fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    type Fault = fn(Call);
    let cases: [(Fault, u16, &str); 7] = [
        (drop, 502, "no finish reason"),
        (|call| call.send(complete("abort")), 502, "abort"),
        (|call| call.send(chunk(&[300])), 502, "300"),
        (|call| call.send_bytes(vec![0xff; 9]), 502, "decode"),
        (|call| call.fail(Status::internal("boom")), 502, "boom"),
        (|call| call.fail(Status::unavailable("bye")), 503, "bye"),
        (|call| call.fail(Status::resource_exhausted("full")), 429, "full"),
    ];
    for (fault, code, words) in cases {
        let mut inbox = fleet.stream(json!({"stop": "bc"})).await;
        let call = fleet.engine.next_call().await;
        call.send(chunk(&ids("ab")));
        assert_eq!(inbox.frame().await["type"], "start");
        assert_eq!(inbox.frame().await["text"], "a");
        fault(call);
        let [error] = &inbox.rest().await[..] else { panic!("held text was released") };
        assert_eq!(
            (&error["seq"], &error["code"], &error["retryable"]),
            (&json!(2), &json!(code), &json!(true))
        );
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
        fleet.assert_still_serves().await;
    }
}

#[tokio::test]
async fn an_id_that_cannot_be_decoded_fails_both_kinds_streamed_or_whole() {
    let fleet = Fleet::start(&[]).await;
    for job in [json!({"prompt": "x"}), json!({"messages": [{"role": "user", "content": "x"}]})] {
        for stream in [true, false] {
            let mut inbox =
                fleet.send(&merged(job.clone(), &json!({"stream": stream, "n": 2}))).await;
            let (first, second) = (fleet.engine.next_call().await, fleet.engine.next_call().await);
            first.answer(&[97, 77_777, 98], "stop");
            let error =
                if stream { inbox.rest().await.pop().unwrap() } else { inbox.frame().await };
            assert_eq!((&error["type"], &error["code"]), (&json!("error"), &json!(502)));
            assert!(error["message"].as_str().unwrap().contains("77777"), "{error}");
            second.aborted().await;
        }
    }
}

#[tokio::test]
async fn a_constraint_that_the_engine_cannot_compile_is_not_retryable() {
    let fleet = Fleet::start(&[]).await;
    for (status, code) in [(Status::invalid_argument("bad"), 400), (Status::internal("bad"), 502)] {
        let mut inbox = fleet.stream(json!({"regex": "(["})).await;
        fleet.engine.next_call().await.fail(status);
        let error = &inbox.rest().await[1];
        assert_eq!(
            (&error["code"], &error["param"], &error["retryable"]),
            (&json!(code), &json!("regex"), &json!(false))
        );
    }
}

#[tokio::test]
async fn a_stalled_engine_meets_pings_and_then_a_timeout() {
    let fleet = Fleet::start(&["--engine-timeout", "2"]).await;
    let mut inbox = fleet.stream(json!({})).await;
    let call = fleet.engine.next_call().await;
    let (start, ping) = (inbox.frame().await, inbox.any_frame().await);
    assert_eq!(ping, json!({"type": "ping", "seq": 1, "control": start["control"]}));
    let error = &inbox.rest().await[0];
    assert_eq!(
        (&error["seq"], &error["code"], &error["kind"]),
        (&json!(1), &json!(503), &json!("engine_lost"))
    );
    call.aborted().await;

    let mut inbox = fleet.send(&json!({"prompt": "x", "timeout_ms": 1500})).await;
    let call = fleet.engine.next_call().await;
    let error = inbox.any_frame().await;
    assert_eq!((&error["code"], &error["retryable"]), (&json!(504), &json!(false)));
    call.aborted().await;
    fleet.assert_still_serves().await;
}

#[tokio::test]
async fn an_engine_that_dies_is_a_503_until_it_is_back() {
    let (bus, engine) = (Bus::start().await, ScriptedEngine::start_at(script(), spare_address()));
    let mut worker = bus.worker(INFERRY, &["--engine", &engine.url()]).await;
    let job = json!({"prompt": "x", "stream": true}).to_string();
    let mut running = bus.send(COMPLETION, job.clone()).await;
    let (call, address) = (engine.next_call().await, engine.address);
    call.send(chunk(&[97]));
    assert_eq!(
        (running.frame().await["seq"].take(), running.frame().await["seq"].take()),
        (json!(0), json!(1))
    );
    drop(engine);
    let errors = [
        running.rest().await.remove(0),
        bus.send(COMPLETION, job).await.rest().await.pop().unwrap(),
    ];
    assert_eq!(
        (column(&errors, "code"), column(&errors, "retryable")),
        (json!([503, 503]), json!([true, true]))
    );

    let engine = ScriptedEngine::start_at(script(), address);
    worker.logged_times("engine in service", 2).await;
    Fleet { bus, engine, worker }.assert_still_serves().await;
}

#[tokio::test]
async fn a_flood_of_small_messages_and_aborts_does_not_cost_the_connection() {
    let fleet = Fleet::start(&[]).await;
    let mut bystander = fleet.stream(json!({})).await;
    let open_call = fleet.engine.next_call().await;

    let mut inbox = fleet
        .send(&json!({"prompt": vec!["x"; 10], "n": 128, "stop": "b", "max_tokens": 99}))
        .await;
    for _ in 0..1280 {
        fleet.engine.next_call().await.answer(&ids(&format!("ab{}", "c".repeat(60))), "length");
    }
    assert_eq!(inbox.frame().await["usage"]["completion_tokens"], 2 * 1280);
    open_call.answer(&[97], "stop");
    assert_eq!(bystander.rest().await.last().unwrap()["type"], "done");
}

#[tokio::test]
async fn an_engine_that_hangs_ends_its_running_calls() {
    let fleet = Fleet::start(&["--engine-timeout", "999"]).await;
    let mut inbox = fleet.stream(json!({})).await;
    let call = fleet.engine.next_call().await;
    call.send(chunk(&[97]));
    fleet.engine.set_script(Script { hangs: true, ..script() });
    assert_eq!(column(&inbox.rest().await, "kind"), json!([null, null, "engine_lost"]));
    call.aborted().await;
}

#[tokio::test]
async fn a_whole_job_goes_on_while_nats_is_away_and_streams_have_filled_the_outbox() {
    let mut fleet = Fleet::on(Bus::restartable().await, script(), &[]).await;
    let mut floods = Vec::new();
    for _ in 0..3 {
        let inbox = fleet.stream(json!({"max_tokens": 4000})).await;
        floods.push((inbox, fleet.engine.next_call().await));
    }
    let _inbox = fleet.send(&json!({"prompt": "x", "stop": "!"})).await;
    let whole = fleet.engine.next_call().await;

    let port = fleet.bus.server.port();
    drop(fleet.bus.server);
    fleet.worker.logged("NATS: disconnected").await;
    for (_, call) in &floods {
        (0..3999).for_each(|_| call.send(chunk(&ids("a"))));
    }
    // It has waited for room in vain.
    floods[0].1.aborted().await;
    ["o", "k", "!"].into_iter().for_each(|text| whole.send(chunk(&ids(text))));
    whole.aborted().await;
    let _server = inferry_testkit::start_on(port, &[]).await;
    fleet.worker.logged("completion_tokens=3 ").await;
}
