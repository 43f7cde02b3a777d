//! No work for nobody.

use inferry_testkit::chunk;

use crate::*;

#[tokio::test]
async fn a_vanished_callers_jobs_end_whether_they_run_or_wait() {
    let fleet = Fleet::start(&["--max-concurrency", "2"]).await;
    let mut running = fleet.stream(json!({"n": 2})).await;
    let calls = [fleet.engine.next_call().await, fleet.engine.next_call().await];
    let start = running.frame().await;
    drop(fleet.stream(json!({})).await);
    let mut worker = fleet.worker;
    worker.logged("caller_gone").await;
    drop(running);
    for call in calls {
        call.aborted().await;
    }
    let fleet = Fleet { worker, ..fleet };
    let error = &fleet.replay(&start, 1).await.rest().await[0];
    assert_eq!((&error["code"], &error["retryable"]), (&json!(408), &json!(true)));
    fleet.assert_still_serves().await;
}

#[tokio::test]
async fn a_caller_that_comes_back_in_time_keeps_its_job() {
    let fleet = Fleet::start(&[]).await;
    let start = fleet.stream(json!({})).await.frame().await;
    let call = fleet.engine.next_call().await;
    // Another job's pings are the clock.
    let mut clock = fleet.stream(json!({})).await;
    let mut pass = async |seconds| {
        for _ in 0..seconds {
            while clock.any_frame().await["type"] != "ping" {}
        }
    };
    call.send(chunk(&[97]));
    pass(2).await;
    let mut inbox = fleet.replay(&start, 1).await;
    pass(4).await;
    call.answer(&[98], "stop");
    assert_eq!(inbox.rest().await.last().unwrap()["usage"]["completion_tokens"], 2);
}

#[tokio::test]
async fn a_lease_lasts_while_it_is_renewed() {
    let fleet = Fleet::start(&[]).await;
    let mut inbox = fleet.stream(json!({"lease_ms": 2500})).await;
    let (call, start) = (fleet.engine.next_call().await, inbox.frame().await);
    for _ in 0..4 {
        assert_eq!(inbox.any_frame().await["type"], "ping");
        fleet.control(&start, json!({"op": "renew"})).await;
    }
    call.aborted().await;
    let error = &inbox.rest().await[0];
    assert_eq!(
        (&error["code"], &error["kind"], &error["retryable"]),
        (&json!(408), &json!("lease_lapsed"), &json!(true))
    );
    assert_eq!(fleet.stream(json!({"lease_ms": 0})).await.rest().await[0]["param"], "lease_ms");
}
