//! A batch as seen from another machine.

use crate::*;

#[tokio::test]
async fn a_batch_is_submitted_watched_cancelled_resumed_and_deleted() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    site.write("in.jsonl", rows("r", 3));
    let id = &site.submit(&["in.jsonl", "--retention", "7d"]).await;
    assert_eq!(site.submit(&["in.jsonl"]).await, *id);
    echo(engine.next_call().await);
    let running = engine.next_call().await;
    site.until_status(id, "succeeded", 1).await;

    let status = site.status(id).await;
    let fields = ["state", "rows", "queued", "completion_tokens", "retention_seconds", "input"];
    let expected = json!(["running", 3, 2, 2, 7 * 86_400, "in.jsonl"]);
    assert_eq!(json!(fields.map(|name| &status[name])), expected);
    let shown = site.batch(&["status", id]).await.exits(0).stdout;
    assert!(shown.contains("3 rows, 1 succeeded, 0 failed, 2 to go"), "{shown}");
    let listed = site.batch(&["list"]).await.exits(0).stdout;
    assert!(listed.contains(id) && listed.contains("1/3"), "{listed}");

    site.batch(&["results", id, "-o", "out.jsonl"]).await.exits(1).says("--partial");
    assert!(!site.path("out.jsonl").exists());
    let partial = site.batch(&["results", id, "--partial"]).await.exits(SOME_FAILED);
    assert_eq!(texts(&parse(&partial.stdout)), json!(["r0"]));

    let waiting = site.spawn(&["results", id, "--wait"]);
    site.batch(&["cancel", id]).await.exits(0);
    running.aborted().await;
    let output = parse(&ended(waiting).await.exits(SOME_FAILED).says("2 cancelled").stdout);
    assert_eq!(column(&output, "/custom_id"), json!(["r0", "r1", "r2"]));
    assert_eq!(column(&output, "/error/code"), json!([null, "batch_cancelled", "batch_cancelled"]));
    assert!(engine.is_idle().await);

    site.submit(&["in.jsonl", "--retry-failed"]).await;
    for _ in 0..2 {
        echo(engine.next_call().await);
    }
    site.batch(&["results", id, "--wait", "-o", "out.jsonl"]).await.exits(0);
    assert_whole(&site);

    let other = site.submit(&["in.jsonl", "--name", "again"]).await;
    let running = engine.next_call().await;
    site.batch(&["delete", id, &other]).await.exits(0);
    running.aborted().await;
    site.batch(&["status", id]).await.exits(1).says("there is no batch");
    assert!(site.list().await.is_empty());
}

#[tokio::test]
async fn fleets_with_other_prefixes_keep_their_batches_apart() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let stranger = scripted();
    let _workers = (
        site.worker(&engine.url(), &["--prefix", "eu.llm"]).await,
        site.worker(&stranger.url(), &[]).await,
    );
    site.write("in.jsonl", rows("r", 5));
    site.batch(&[&RUN[..], &["--prefix", "eu.llm"]].concat()).await.exits(0);
    assert_whole(&site);
    assert!(site.list().await.is_empty() && stranger.is_idle().await);
}

#[tokio::test]
async fn a_server_without_jetstream_is_named_and_workers_notice_when_it_comes() {
    let (site, engine) = (Site::with("").await, PacedEngine::start(Duration::ZERO));
    let mut worker = site.worker(&engine.url(), &[]).await;
    site.write("in.jsonl", rows("r", 3));
    site.batch(&RUN).await.exits(1).says("--jetstream");
    site.batch(&["list"]).await.exits(1).says("--jetstream");

    let site = site.restart("jetstream { store_dir: STORE }").await;
    site.bus.reach(&mut worker).await;
    site.batch(&[&RUN[..], &["--replicas", "3"]].concat()).await.exits(1).says("replicas");
    site.batch(&RUN).await.exits(0);
    assert_whole(&site);
}
