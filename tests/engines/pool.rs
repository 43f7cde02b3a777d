//! Several engines behind one worker.

use futures_util::future::select_all;

use crate::*;

/// The next call of any of the engines, and which one got it.
async fn any_call(engines: &[Engine]) -> (usize, OpenCall) {
    let (call, at, _) = select_all(engines.iter().map(|engine| Box::pin(engine.next_call()))).await;
    (at, call)
}

async fn worker_on(engines: &[Engine]) -> Worker {
    Worker::start(&["--engine", &Vec::from_iter(engines.iter().map(Engine::url)).join(",")]).await
}

#[tokio::test]
async fn the_least_loaded_engine_gets_the_call() {
    let engines = Protocol::ALL.map(Engine::new);
    let worker = worker_on(&engines).await;
    let mut open = std::collections::BTreeMap::new();
    for _ in &engines {
        let inbox = worker.stream(&json!({})).await;
        let (at, call) = any_call(&engines).await;
        assert!(open.insert(at, (inbox, call)).is_none());
    }
    for at in [3, 3, 1] {
        let (inbox, call) = open.remove(&at).unwrap();
        call.answer(&[97], "stop", 0);
        last_frame(inbox).await;
        let inbox = worker.stream(&json!({})).await;
        let (chosen, call) = any_call(&engines).await;
        assert_eq!(chosen, at);
        open.insert(at, (inbox, call));
    }
}

#[tokio::test]
async fn a_call_moves_only_before_its_first_token_and_one_failure_takes_no_engine_out() {
    let engines = [Protocol::VllmNative, Protocol::SglangSmg].map(Engine::new);
    let worker = worker_on(&engines).await;
    type Fault = fn(OpenCall);
    let early: [Fault; 4] = [
        |open| open.call.fail(tonic::Status::unavailable("no")),
        |open| open.call.fail(tonic::Status::internal("no")),
        |open| open.call.fail(tonic::Status::resource_exhausted("no")),
        |open| open.begin(&[]),
    ];
    for fault in early {
        let mut inbox = worker.stream(&json!({"echo": true, "logprobs": 0})).await;
        let (first, call) = any_call(&engines).await;
        fault(call);
        engines[1 - first].next_call().await.answer(&[97], "stop", 0);
        let frames = inbox.rest().await;
        assert_eq!(
            frames.iter().filter_map(|frame| frame["text"].as_str()).collect::<String>(),
            "abca"
        );
        assert_eq!(frames.last().unwrap()["type"], "done");
    }
    let last: [(Fault, u16); 2] = [
        (|open| open.begin(&[97]), 502),
        (|open| open.call.fail(tonic::Status::invalid_argument("no")), 400),
    ];
    for (fault, code) in last {
        let inbox = worker.stream(&json!({})).await;
        fault(any_call(&engines).await.1);
        assert_eq!(last_frame(inbox).await["code"], code);
    }
    assert!(!worker.process.stderr().contains("out of service"));
}

#[tokio::test]
async fn an_unhealthy_engine_is_left_out_until_it_is_well() {
    let check = async |protocol| {
        let engine = Engine::new(protocol);
        let mut worker = Worker::start(&["--engine", &engine.url()]).await;
        engine.scripted.set_script(Server { is_healthy: false, ..engine.server.clone() }.script());
        worker.process.logged("engine out of service").await;
        let refusal = worker.stream(&json!({})).await.frame().await;
        assert_eq!((&refusal["code"], &refusal["retryable"]), (&json!(503), &json!(true)));

        engine.scripted.set_script(engine.server.script());
        worker.process.logged_times("engine in service", 2).await;
        let inbox = worker.stream(&json!({})).await;
        engine.next_call().await.answer(&[97], "stop", 0);
        assert_eq!(last_frame(inbox).await["type"], "done");
    };
    futures_util::future::join_all(Protocol::ALL.map(check)).await;
}

#[tokio::test]
async fn jobs_do_not_notice_a_dead_engine_beside_a_live_one() {
    let engines = [Protocol::Trtllm, Protocol::VllmSmg].map(Engine::new);
    let mut worker = worker_on(&engines).await;
    let [dead, live] = engines;
    drop(dead);
    for _ in 0..4 {
        let inbox = worker.stream(&json!({})).await;
        live.next_call().await.answer(&[97], "stop", 0);
        assert_eq!(last_frame(inbox).await["type"], "done");
    }
    worker.process.logged("engine out of service").await;
}

#[tokio::test]
async fn a_late_engine_joins_if_it_fits_and_gets_only_what_it_can_take() {
    let late = Server { context: 100, ..Server::new(Protocol::SglangSmg) };
    let engines = [
        Engine::new(Protocol::VllmSmg),
        Engine::start(Server { is_healthy: false, ..late.clone() }),
    ];
    let mut worker = worker_on(&engines).await;
    engines[1].scripted.set_script(Server { mode: "decode", ..late.clone() }.script());
    worker.process.logged("it is a decode server").await;
    engines[1].scripted.set_script(late.script());
    worker.process.logged_times("engine in service", 2).await;

    let mut open = Vec::new();
    for (job, engine) in [
        (json!({"prompt": vec![1; 100]}), 0),
        (json!({"seed": 1}), 0),
        (json!({"max_tokens": 400}), 0),
        (json!({"max_tokens": 100}), 1),
    ] {
        let inbox = worker.stream(&job).await;
        let (at, call) = any_call(&engines).await;
        assert_eq!(at, engine, "{job}");
        open.push((inbox, call));
    }
    assert_eq!(open[3].1.seen.0["max_tokens"], 97);
}

#[tokio::test]
async fn an_engine_is_judged_by_what_it_says_once_it_is_healthy() {
    let engines = [Protocol::VllmSmg, Protocol::SglangSmg].map(Engine::new);
    let (late, server) = (&engines[1].scripted, engines[1].server.clone());
    late.set_script(Server { is_healthy: false, ..server.clone() }.script());
    let mut worker = worker_on(&engines).await;

    // It describes itself as a whole server, and is a decode server when it answers as healthy.
    let mut held = server.script();
    let (check, healthy) = held.replies.remove_entry("grpc.health.v1.Health/Check").unwrap();
    held.passed.push(check);
    late.set_script(held);
    let check = late.next_call().await;
    late.set_script(Server { mode: "decode", ..server }.script());
    check.send_bytes(healthy);
    drop(check);
    worker.process.logged("it is a decode server").await;
}

#[tokio::test]
async fn a_mixed_pool_promises_only_what_all_of_it_can_do() {
    let engines = [
        Engine::new(Protocol::VllmSmg),
        Engine::start(Server { context: 100, ..Server::new(Protocol::SglangNative) }),
    ];
    let worker = worker_on(&engines).await;
    for job in [
        json!({"return_hidden_states": true}),
        json!({"repetition_penalty": 3}),
        json!({"prompt": vec![1; 100]}),
    ] {
        assert_eq!(worker.stream(&job).await.frame().await["code"], 400, "{job}");
    }
}

#[tokio::test]
async fn a_server_that_changes_its_protocol_is_detected_anew() {
    let mut engine = Engine::new(Protocol::SglangSmg);
    let mut worker = Worker::start(&["--engine", &engine.url()]).await;
    engine.server = Server::new(Protocol::SglangNative);
    engine.scripted.set_script(engine.server.script());
    assert_eq!(last_frame(worker.stream(&json!({})).await).await["retryable"], true);
    worker.process.logged("sglang-native").await;
    let _inbox = worker.stream(&json!({})).await;
    assert_eq!(engine.next_call().await.seen.prompt(), [97, 98, 99]);
}

#[tokio::test]
async fn a_call_that_waits_on_a_hung_engine_moves() {
    let engines = [Protocol::VllmSmg, Protocol::VllmSmg].map(Engine::new);
    let worker = worker_on(&engines).await;
    let inbox = worker.stream(&json!({})).await;
    let (hung, _waiting) = any_call(&engines).await;
    engines[hung]
        .scripted
        .set_script(inferry_testkit::Script { hangs: true, ..engines[hung].server.script() });
    engines[1 - hung].next_call().await.answer(&[97], "stop", 0);
    assert_eq!(last_frame(inbox).await["type"], "done");
}

#[tokio::test]
async fn a_job_that_kills_two_engines_reaches_no_third() {
    let mut engines = Vec::from([Protocol::VllmSmg; 4].map(Engine::new));
    let worker = worker_on(&engines).await;
    let inbox = worker.stream(&json!({})).await;
    for _ in 0..2 {
        let (at, call) = any_call(&engines).await;
        drop(engines.remove(at));
        // A call that is dropped first would end in good order.
        call.call.aborted().await;
    }
    assert_eq!(last_frame(inbox).await["kind"], "engine_lost");
    for engine in &engines {
        assert!(engine.scripted.is_idle().await);
    }
}

#[tokio::test]
async fn engines_that_take_no_connection_do_not_count_as_killed() {
    let mut engines = Vec::from([Protocol::VllmSmg; 4].map(Engine::new));
    let worker = worker_on(&engines).await;
    // Each engine gets a call, and only the first keeps it.
    let mut open = Vec::new();
    for _ in &engines {
        let mut inbox = worker.stream(&json!({})).await;
        let (at, call) = any_call(&engines).await;
        call.begin(&[97]);
        while inbox.frame().await["type"] != "delta" {}
        open.push((at, inbox, call));
    }
    open.sort_by_key(|(at, ..)| *at);
    for (_, inbox, call) in open.drain(1..) {
        call.answer(&[], "stop", 0);
        last_frame(inbox).await;
    }
    let addresses = Vec::from_iter(engines.drain(1..).map(|engine| engine.scripted.address));
    for address in addresses {
        while tokio::net::TcpStream::connect(address).await.is_ok() {}
    }
    // The live engine is the busiest, so it is tried last.
    let inbox = worker.stream(&json!({})).await;
    engines[0].next_call().await.answer(&[97], "stop", 0);
    assert_eq!(last_frame(inbox).await["type"], "done");
}

/// Runs a job to its end, and tells which engine got it.
async fn engine_of(worker: &Worker, engines: &[Engine], job: &Value) -> usize {
    let inbox = worker.stream(job).await;
    let (at, call) = any_call(engines).await;
    call.answer(&[97], "stop", 0);
    last_frame(inbox).await;
    at
}

#[tokio::test]
async fn a_growing_prompt_and_a_cache_key_each_keep_their_engine() {
    let engines = [Protocol::VllmSmg; 3].map(Engine::new);
    let worker = worker_on(&engines).await;
    let jobs: [fn(usize) -> Value; 4] = [
        |turn| json!({"prompt": "a".repeat(40 * turn)}),
        |turn| json!({"prompt": "b".repeat(40 * turn)}),
        |turn| json!({"prompt": turn.to_string(), "prompt_cache_key": "c"}),
        |turn| json!({"prompt": turn.to_string(), "prompt_cache_key": "d"}),
    ];
    let mut turns = Vec::new();
    for turn in 1..=4 {
        turns.push(Vec::new());
        for job in jobs {
            turns[turn - 1].push(engine_of(&worker, &engines, &job(turn)).await);
        }
    }
    turns.dedup();
    assert_eq!(turns, [[0, 1, 2, 0]]);
}

#[tokio::test]
async fn a_hot_prefix_spreads() {
    let engines = [Protocol::VllmSmg; 2].map(Engine::new);
    let worker = worker_on(&engines).await;
    let (mut open, mut chosen) = (Vec::new(), Vec::new());
    for _ in 0..10 {
        let inbox = worker.stream(&json!({"prompt": "a".repeat(300)})).await;
        let (at, call) = any_call(&engines).await;
        open.push((inbox, call));
        chosen.push(at);
    }
    assert_eq!(chosen, [[0; 5], [1; 5]].concat());
}
