//! SIGTERM.

use async_nats::StatusCode;

use crate::*;

#[tokio::test]
async fn a_draining_worker_takes_no_new_job_finishes_its_own_and_exits() {
    let mut fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    let mut running = fleet.send(&json!({"prompt": "x"})).await;
    let call = fleet.engine.next_call().await;
    let (mut waiting, _) = fleet.queued(json!({})).await;
    fleet.worker.signal("TERM");
    fleet.worker.logged("draining").await;
    // Each of these is answered, by the worker and then by the server.
    while fleet.bus.send(CHAT, "{").await.message().await.status != Some(StatusCode::NO_RESPONDERS)
    {
    }

    call.answer(&ids("ok"), "stop");
    fleet.engine.next_call().await.answer(&ids("ok"), "stop");
    assert_eq!(running.frame().await["choices"][0]["text"], "ok");
    assert_eq!(waiting.rest().await.last().unwrap()["type"], "done");
    assert!(fleet.worker.exit().await.success());
}

#[tokio::test]
async fn the_timeout_or_a_second_signal_hands_the_jobs_back() {
    for (timeout, signals) in [("1", &["TERM"][..]), ("999", &["TERM", "INT"])] {
        let mut fleet = Fleet::start(&["--max-concurrency", "1", "--drain-timeout", timeout]).await;
        let running = fleet.stream(json!({})).await;
        let call = fleet.engine.next_call().await;
        let (waiting, _) = fleet.queued(json!({})).await;
        for signal in signals {
            fleet.worker.signal(signal);
            fleet.worker.logged("draining").await;
        }
        for mut inbox in [running, waiting] {
            let error = inbox.rest().await.pop().unwrap();
            assert_eq!((&error["code"], &error["retryable"]), (&json!(503), &json!(true)));
        }
        call.aborted().await;
        assert!(fleet.worker.exit().await.success());
    }
}
