//! Blocks of rows, polls, shared prefixes, and a batch that is larger than the store.

use std::collections::HashSet;

use futures_util::StreamExt;
use futures_util::future::select_all;

use crate::*;

const SMALL_STORE: &str = "jetstream { store_dir: STORE, max_file_store: 200KB }";

#[tokio::test]
async fn a_batch_larger_than_the_store_runs_through_it_and_resumes() {
    const ROWS: usize = 3000;
    let (site, engine) = (Site::with(SMALL_STORE).await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "8"]).await;
    site.write("in.jsonl", rows("r", ROWS));
    let mut run = site.spawn(&RUN);
    let id = &run.logged_after("Batch ").await;
    run.logged("in parts").await;
    engine.until(|calls| calls.opened >= ROWS / 2).await;
    run.signal("KILL");
    run.exit().await;
    assert!(site.status(id).await["succeeded"].as_u64() > Some(ROWS as u64 / 3));
    site.batch(&["results", id]).await.exits(1).says("no longer in the store");

    site.batch(&RUN).await.exits(0).says("3,000 succeeded");
    assert_whole(&site);
    assert!(!site.path("out.jsonl.inferry-results").exists());
    assert_eq!(site.status(id).await["state"], "finished");
    let calls = engine.calls().opened;
    assert!(calls <= ROWS + ROWS / 20, "{calls} calls");
    site.batch(&RUN).await.exits(0).says("whole already");
}

#[tokio::test]
async fn a_result_larger_than_the_store_is_an_error() {
    let site =
        Site::with("max_payload: 8192, jetstream { store_dir: STORE, max_file_store: 30KB }").await;
    let engine = PacedEngine::start(Duration::ZERO);
    let _worker = site.worker(&engine.url(), &[]).await;
    site.write(
        "in.jsonl",
        [row("a", json!({"max_tokens": 3000, "ignore_eos": true, "logprobs": 1}))],
    );
    site.batch(&RUN).await.exits(1).says("store is full");
}

#[tokio::test]
async fn a_blocks_rows_fail_and_are_retried_one_by_one() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "3"]).await;
    site.write("in.jsonl", rows("r", 320));
    let run = site.spawn(&RUN);
    let mut seen = HashSet::new();
    for _ in 0..320 + 1 {
        let call = engine.next_call().await;
        match (prompt(&call).as_str(), seen.insert(prompt(&call))) {
            ("r7", true) => call.fail(tonic::Status::internal("once")),
            ("r5" | "r8", true) => call.fail(tonic::Status::invalid_argument("not today")),
            _ => drop(echo(call)),
        }
    }
    ended(run).await.exits(SOME_FAILED).says("318 succeeded, 2 failed").says("line 9: ");

    let run = site.spawn(&[&RUN[..], &["--retry-failed"]].concat());
    let again = [echo(engine.next_call().await), echo(engine.next_call().await)];
    assert_eq!(HashSet::from(again), ["r5", "r8"].map(String::from).into());
    ended(run).await.exits(0);
    assert_eq!(texts(&site.read("out.jsonl")), column(&site.read("in.jsonl"), "/custom_id"));
    assert!(engine.is_idle().await);
}

#[tokio::test]
async fn a_row_is_retried_while_the_rest_of_its_block_still_runs() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &[]).await;
    site.write("in.jsonl", rows("r", 128));
    let id = &site.submit(&["in.jsonl"]).await;
    let mut slow = Vec::new();
    for _ in 0..128 {
        match engine.next_call().await {
            call if prompt(&call) == "r0" => call.fail(tonic::Status::invalid_argument("not yet")),
            call => slow.push(call),
        }
    }
    site.until_status(id, "failed", 1).await;
    site.submit(&["in.jsonl", "--retry-failed"]).await;
    assert_eq!(echo(engine.next_call().await), "r0");
    site.until_status(id, "succeeded", 1).await;
    slow.into_iter().for_each(|call| drop(echo(call)));
    site.batch(&["results", id, "--wait", "-o", "out.jsonl"]).await.exits(0);
    assert_whole(&site);
}

#[tokio::test]
async fn a_poll_reads_only_what_is_new() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    site.write("in.jsonl", rows("r", 1000));
    let id = &site.submit(&["in.jsonl"]).await;
    engine.until(|calls| calls.opened == 1000).await;
    site.until_status(id, "succeeded", 1000).await;

    let mut calls = site.bus.nats.subscribe("$JS.API.>").await.unwrap();
    site.bus.nats.flush().await.unwrap();
    assert_eq!(site.status(id).await["completion_tokens"], 4000);
    site.bus.nats.publish("$JS.API.END", "".into()).await.unwrap();
    let mut reads = 0;
    while let subject = calls.next().await.unwrap().subject
        && subject.as_str() != "$JS.API.END"
    {
        assert!(!subject.contains("CONSUMER.CREATE"));
        reads += usize::from(subject.contains("DIRECT.GET"));
    }
    assert!((1..20).contains(&reads), "{reads} reads");
}

#[tokio::test]
async fn rows_that_share_a_long_prefix_reach_one_engine() {
    const DOCUMENTS: usize = 64;
    const QUESTIONS: usize = 6;
    let (site, engines) = (Site::start().await, [(); 3].map(|()| scripted()));
    let mut workers = Vec::new();
    for engine in &engines {
        workers.push(site.worker(&engine.url(), &["--max-concurrency", "2"]).await);
    }
    let ask = |number: usize| {
        let document = format!("{:03} ", number % DOCUMENTS).repeat(300);
        row(
            &number.to_string(),
            json!({"prompt": format!("{}{document}{number}?", "Rules. ".repeat(100))}),
        )
    };
    site.write("in.jsonl", (0..DOCUMENTS * QUESTIONS).map(ask));
    let run = site.spawn(&RUN);
    let mut cached = HashSet::new();
    for _ in 0..DOCUMENTS * QUESTIONS {
        let (call, at, _) =
            select_all(engines.iter().map(|engine| Box::pin(engine.next_call()))).await;
        cached.insert((at, call.prompt()[..1000].to_vec()));
        call.answer(&[97], "stop");
    }
    ended(run).await.exits(0);
    assert_whole(&site);
    assert_eq!(cached.len(), DOCUMENTS);
    assert_eq!(HashSet::<_>::from_iter(cached.iter().map(|(at, _)| at)).len(), engines.len());
}

#[tokio::test]
async fn a_batch_has_the_newest_format_that_its_workers_read() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &[]).await;
    let version = async |name, count| {
        site.write("in.jsonl", rows(name, count));
        let id = site.submit(&["in.jsonl"]).await;
        let stream = site.api(&format!("STREAM.INFO.inferry~llm~{id}"), json!({})).await;
        parse(stream["config"]["description"].as_str().unwrap())[0]["version"].take()
    };
    assert_eq!([version("a", 127).await, version("b", 128).await], [1, 2]);

    // A worker that names no format, as those that read only version 1.
    let (nats, mut questions) =
        (site.bus.nats.clone(), site.bus.nats.subscribe("llm.v1.models").await.unwrap());
    site.api("INFO", json!({})).await;
    let older = async {
        while let Some(question) = questions.next().await {
            let served = json!({"model": MODEL, "worker": "old"}).to_string();
            nats.publish(question.reply.unwrap(), served.into()).await.unwrap();
        }
    };
    tokio::select! {
        version = version("c", 128) => assert_eq!(version, 1),
        () = older => unreachable!(),
    }
}
