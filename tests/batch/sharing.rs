//! Who gets a worker's slots.

use crate::*;

const LIVE: &str = "llm.v1.completion.story";

#[tokio::test]
async fn a_live_job_takes_the_next_free_slot() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    site.write("in.jsonl", [row("r0", json!({})), row("r1", json!({}))]);
    site.submit(&["in.jsonl"]).await;
    let first = engine.next_call().await;

    let mut live = site.bus.send(LIVE, r#"{"prompt":"live","stream":true}"#).await;
    assert_eq!(live.any_frame().await["type"], "ping");
    echo(first);
    assert_eq!([echo(engine.next_call().await), echo(engine.next_call().await)], ["live", "r1"]);
}

#[tokio::test]
async fn rows_and_their_choices_keep_within_the_share() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker =
        site.worker(&engine.url(), &["--max-concurrency", "4", "--batch-share", "50"]).await;
    let closed = scripted();
    let _abstainer = site.worker(&closed.url(), &["--batch-share", "0", "--model", "other"]).await;
    site.write("other.jsonl", [row("o", json!({"model": "other"}))]);
    site.submit(&["other.jsonl"]).await;
    site.write("in.jsonl", (0..3).map(|number| row(&format!("r{number}"), json!({"n": 3}))));
    let run = site.spawn(&RUN);

    let mut calls = vec![engine.next_call().await];
    for _ in 1..9 {
        calls.push(engine.next_call().await);
        // A third call of the batch would come before this one.
        let mut live = site.bus.send(LIVE, r#"{"prompt":"live"}"#).await;
        assert_eq!(echo(engine.next_call().await), "live");
        live.frame().await;
        echo(calls.remove(0));
    }
    echo(calls.remove(0));
    ended(run).await.exits(0);
    assert!(closed.is_idle().await);
}

#[tokio::test]
async fn a_small_batch_is_not_stuck_behind_a_large_one() {
    let (site, engine) = (Site::start().await, scripted());
    let mut worker = site.worker(&engine.url(), &["--max-concurrency", "2"]).await;
    site.write("large.jsonl", rows("L", 200));
    site.submit(&["large.jsonl"]).await;
    let (_slow, quick) = (engine.next_call().await, engine.next_call().await);
    site.write("in.jsonl", rows("s", 3));
    let id = site.submit(&["in.jsonl"]).await;
    worker.logged(&format!("taking rows batch={id}")).await;

    echo(quick);
    for expected in ["s0", "s1", "s2", "L2"] {
        assert_eq!(echo(engine.next_call().await), expected);
    }
}

#[tokio::test]
async fn rows_slower_than_ack_wait_run_once_on_both_workers() {
    let site = Site::start().await;
    let engines = [(); 2].map(|()| PacedEngine::start(Duration::from_millis(2750)));
    let _workers = (
        site.worker(&engines[0].url(), &["--max-concurrency", "1"]).await,
        site.worker(&engines[1].url(), &["--max-concurrency", "1"]).await,
    );
    site.write("in.jsonl", rows("r", 6));
    let ran = site.batch(&RUN).await.exits(0).says("/6 rows, 0 failed, ").says(" tokens/s, ");
    assert!(!ran.stderr.contains(['\r', '\x1b']));
    assert_whole(&site);
    assert_eq!(engines.each_ref().map(|engine| engine.calls().opened), [3, 3]);

    let stream = format!("inferry~llm~{}", site.list().await[0]["id"].as_str().unwrap());
    let consumers = site.api(&format!("CONSUMER.LIST.{stream}"), json!({})).await;
    let mut consumers = consumers["consumers"].as_array().unwrap().iter();
    let queue = consumers.find(|consumer| consumer["config"]["durable_name"].is_string()).unwrap();
    assert_eq!(queue["delivered"]["consumer_seq"], 6);
    assert!(queue["config"]["ack_wait"].as_u64().unwrap() < 4 * 2_750_000_000);
}

#[tokio::test]
async fn a_draining_worker_finishes_its_rows_or_hands_them_back() {
    let (site, engine) = (Site::start().await, scripted());
    let mut worker = site.worker(&engine.url(), &["--max-concurrency", "2"]).await;
    site.write("in.jsonl", rows("r", 3));
    let id = &site.submit(&["in.jsonl"]).await;
    let (finishing, stuck) = (engine.next_call().await, engine.next_call().await);
    worker.signal("TERM");
    worker.logged("draining").await;
    echo(finishing);
    site.until_status(id, "succeeded", 1).await;
    let mut naks =
        site.bus.nats.subscribe("$JS.EVENT.ADVISORY.CONSUMER.MSG_NAKED.>").await.unwrap();
    site.status(id).await;
    worker.signal("TERM");
    assert!(worker.exit().await.success() && engine.is_idle().await);
    patiently("the hand-back", futures_util::StreamExt::next(&mut naks)).await;

    let _next = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    assert_eq!(echo(engine.next_call().await), prompt(&stuck));
    assert_eq!(echo(engine.next_call().await), "r2");
    site.batch(&["results", id, "--wait", "-o", "out.jsonl"]).await.exits(0);
    assert_whole(&site);
}
