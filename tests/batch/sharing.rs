//! Who gets a worker's slots.

use futures_util::future::{join_all, select_all};
use inferry_proto::vllm_smg::generate_response::Response;
use inferry_testkit::{chunk, scored_chunk};

use crate::*;

const LIVE: &str = "llm.v1.completion.story";

#[tokio::test]
async fn a_row_gives_its_slot_to_a_live_job_and_goes_on_from_its_tokens() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "2"]).await;
    let long = json!({"max_tokens": 99, "logprobs": 1});
    site.write("in.jsonl", [row("r0", long.clone()), row("r1", long)]);
    let run = site.spawn(&RUN);
    let mut calls = vec![engine.next_call().await, engine.next_call().await];
    let mut tokens = 0;
    // More often than a row may fail.
    for _ in 0..7 {
        calls.iter().for_each(|call| call.send(Response::Chunk(scored_chunk(&[97]))));
        tokens += 2;
        let sampled = async || {
            site.bus.request("$SRV.STATS", &json!({})).await["endpoints"][0]["data"]["completion_tokens"].take()
        };
        in_time("the tokens", async { while sampled().await != tokens {} }).await;

        let mut live = site.bus.send(LIVE, r#"{"prompt":"live"}"#).await;
        let call = engine.next_call().await;
        let paused = select_all(calls.iter().map(|call| Box::pin(call.aborted()))).await.1;
        assert_eq!(echo(call), "live");
        tokens += live.frame().await["usage"]["completion_tokens"].as_u64().unwrap();
        calls[paused] = engine.next_call().await;
        assert!(prompt(&calls[paused]).ends_with('a'));
    }
    calls.into_iter().for_each(|call| call.answer(&[98], "stop"));
    ended(run).await.exits(0);
    let lines = site.read("out.jsonl");
    assert_eq!(texts(&lines), json!(["aaaaaaab", "aaaaaaab"]));
    assert_eq!(
        column(&lines, "/response/body/choices/0/logprobs/token_logprobs/7"),
        json!([-0.5, -0.5])
    );
    assert_eq!(column(&lines, "/response/body/usage/total_tokens"), json!([10, 10]));
}

#[tokio::test]
async fn a_rows_time_limit_does_not_run_while_it_has_given_way() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    site.write("in.jsonl", [row("r0", json!({"timeout_ms": 3000}))]);
    let (run, _paused) = (site.spawn(&RUN), engine.next_call().await);
    // The live job's own limit is the clock.
    let mut live = site.bus.send(LIVE, r#"{"prompt":"live","timeout_ms":4500}"#).await;
    let _call = engine.next_call().await;
    assert_eq!(live.frame().await["code"], 504);
    assert_eq!(echo(engine.next_call().await), "r0");
    ended(run).await.exits(0);
}

#[tokio::test]
async fn a_seeded_row_starts_again_twice_and_is_then_left_to_finish() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    site.write("in.jsonl", [row("r0", json!({"seed": 1}))]);
    let run = site.spawn(&RUN);
    for _ in 0..2 {
        let call = engine.next_call().await;
        call.send(chunk(&[97]));
        let _live = site.bus.send(LIVE, r#"{"prompt":"live"}"#).await;
        call.aborted().await;
        assert_eq!(echo(engine.next_call().await), "live");
    }
    let last = engine.next_call().await;
    let mut live = site.bus.send(LIVE, r#"{"prompt":"live","stream":true}"#).await;
    assert_eq!(live.any_frame().await["type"], "ping");
    assert_eq!([echo(last), echo(engine.next_call().await)], ["r0", "live"]);
    ended(run).await.exits(0);
    assert_eq!(texts(&site.read("out.jsonl")), json!(["r0"]));
}

#[tokio::test]
async fn a_batch_that_takes_every_slot_costs_a_chat_none_of_its_cache() {
    let (site, engines) = (Site::start().await, [(); 3].map(|()| scripted()));
    let flags = ["--max-concurrency", "2", "--affinity-wait-ms", "20000", "--log", "inferry=debug"];
    let start = async |engine: &ScriptedEngine| {
        let mut worker = site.worker(&engine.url(), &flags).await;
        worker.logged_times("met a worker", 2).await;
        worker
    };
    let _workers = join_all(engines.iter().map(start)).await;
    site.write("in.jsonl", rows("r", 50));
    site.submit(&["in.jsonl"]).await;
    let next = async || select_all(engines.iter().map(|engine| Box::pin(engine.next_call()))).await;
    let mut held = Vec::new();
    for _ in 0..6 {
        held.push(next().await.0);
    }
    let mut holders = [None; 3];
    for turn in 1..=5 {
        for (user, holder) in holders.iter_mut().enumerate() {
            let job = json!({"prompt": user.to_string().repeat(400 * turn)});
            let _live = site.bus.send(LIVE, job.to_string()).await;
            let (call, at, _) = next().await;
            assert_eq!(at, *holder.get_or_insert(at));
            call.answer(&[97], "stop");
            held.push(next().await.0);
        }
    }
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
    in_time("the hand-back", futures_util::StreamExt::next(&mut naks)).await;

    let _next = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    assert_eq!(echo(engine.next_call().await), prompt(&stuck));
    assert_eq!(echo(engine.next_call().await), "r2");
    site.batch(&["results", id, "--wait", "-o", "out.jsonl"]).await.exits(0);
    assert_whole(&site);
}
