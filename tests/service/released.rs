//! This build beside a released one, which `INFERRY_RELEASED` names.

use std::time::Duration;

use futures_util::future::join_all;
use inferry_schemas::Job;
use inferry_testkit::{PacedEngine, chunk};

use crate::*;

fn released() -> String {
    std::env::var("INFERRY_RELEASED").expect("INFERRY_RELEASED")
}

#[tokio::test]
#[ignore = "needs a released binary"]
async fn an_answer_goes_on_from_either_kind_of_worker_to_the_other_for_either_caller() {
    let programs = [released(), INFERRY.to_owned()];
    for (first, next) in [(0, 1), (1, 0)] {
        let (bus, engine) = (Bus::start().await, ScriptedEngine::start(script()));
        let worker = bus.worker(&programs[first], &["--engine", &engine.url()]).await;
        let ask = ["ask", "--completion", "x", "--nats", &bus.server.url()];
        let mut caller = Process::spawn(&programs[next], &ask);
        let call = engine.next_call().await;
        call.send(chunk(&ids("a")));
        caller.printed("a").await;
        worker.signal("KILL");
        let _worker = bus.worker(&programs[next], &["--engine", &engine.url()]).await;
        let call = engine.next_call().await;
        assert_eq!(call.prompt(), ids("xa"));
        call.answer(&ids("b"), "stop");
        assert!(caller.exit().await.success() && caller.stdout().trim() == "ab");
    }
}

#[tokio::test]
#[ignore = "needs a released binary"]
async fn a_full_fleet_of_both_kinds_runs_each_job_once() {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::from_millis(5)));
    let (flags, mut workers) = (["--engine", &engine.url(), "--max-concurrency", "2"], Vec::new());
    for program in [&released(), INFERRY].repeat(2) {
        workers.push(bus.worker(program, &flags).await);
    }
    let (client, job) = (Client::new(bus.nats.clone()), Job::completion("x".repeat(600)));
    for answer in join_all((0..200).map(|_| client.answer(PacedEngine::MODEL, &job))).await {
        answer.unwrap();
    }
    assert_eq!(engine.calls().opened, 200);
}

#[tokio::test]
#[ignore = "needs a released binary"]
async fn a_released_gateway_reads_a_429_that_says_when_to_come_back() {
    let fleet = Fleet::start(&["--max-concurrency", "1", "--max-queue", "0"]).await;
    let (_running, _call) = (fleet.stream(json!({})).await, fleet.engine.next_call().await);
    let flags = ["gateway", "--listen", "127.0.0.1:0", "--nats", &fleet.bus.server.url()];
    let mut gateway = Process::spawn(&released(), &flags);
    let url =
        format!("http://{}/v1/completions", gateway.logged_after("listening at http://").await);
    gateway.logged("ready").await;
    let request = reqwest::Client::builder().no_proxy().build().unwrap().post(url);
    let response = request.body(json!({"model": MODEL, "prompt": "x"}).to_string()).send().await;
    assert_eq!(response.unwrap().status(), 429);
}
