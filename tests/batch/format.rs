//! The stored format, through a stock JetStream client.

use std::collections::BTreeSet;

use async_nats::jetstream::{self, stream};

use crate::*;

/// A stream's settings, and then each of its messages, as version 1 wrote them. Never change it.
const VERSION_1: &str = include_str!("version-1/stream.jsonl");

#[tokio::test]
async fn a_batch_stored_by_version_1_is_read_and_finished() {
    let (site, engine) = (Site::start().await, scripted());
    let mut stored = parse(VERSION_1);
    let config = stored.remove(0);
    site.api(&format!("STREAM.CREATE.{}", config["name"].as_str().unwrap()), config.clone()).await;
    let context = jetstream::new(site.bus.nats.clone());
    for message in stored {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let mut headers = async_nats::HeaderMap::new();
        for (name, value) in message["headers"].as_object().unwrap() {
            headers.insert(name.clone(), text(value));
        }
        let (subject, payload) = (text(&message["subject"]), text(&message["payload"]));
        context
            .publish_with_headers(subject, headers, payload.into())
            .await
            .unwrap()
            .await
            .unwrap();
    }

    let id = config["name"].as_str().unwrap().rsplit('~').next().unwrap();
    let partial = site.batch(&["results", id, "--partial"]).await.exits(SOME_FAILED);
    assert_eq!(partial.stdout, include_str!("version-1/finished.jsonl"));

    // The same file is still the same batch, and only rows 3 and 6 are left to run.
    std::fs::write(site.path("in.jsonl"), include_str!("version-1/input.jsonl")).unwrap();
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    assert_eq!(site.submit(&["in.jsonl"]).await, id);
    assert_eq!([echo(engine.next_call().await), echo(engine.next_call().await)], ["six", "3"]);
    let whole = site.batch(&["results", id, "--wait"]).await.exits(SOME_FAILED);
    assert!(partial.stdout.lines().all(|line| whole.stdout.contains(line)));
    assert_eq!(statuses(&parse(&whole.stdout)), json!([200, 400, 200, 200, 200, 200]));
}

#[tokio::test]
async fn a_stock_client_enqueues_a_job_and_reads_its_result() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &[]).await;
    let context = jetstream::new(site.bus.nats.clone());
    let (name, subjects) = ("MINE".into(), vec!["llm.batch.v1.mine.>".into()]);
    let config = stream::Config { name, subjects, allow_direct: true, ..Default::default() };
    let stream = context.create_stream(config).await.unwrap();

    let mut results = Vec::new();
    for line in
        [row("a", json!({})).to_string(), "nonsense".into(), row("b", json!({})).to_string()]
    {
        let published = context.publish("llm.batch.v1.mine.row.story", line.clone().into());
        let sequence = published.await.unwrap().await.unwrap().sequence;
        if line != "nonsense" {
            echo(engine.next_call().await);
        }
        site.until_status("mine", "queued", 0).await;
        let subject = format!("llm.batch.v1.mine.result.{sequence}");
        let result = stream.get_last_raw_message_by_subject(&subject).await.unwrap();
        results.push(serde_json::from_slice(&result.payload).unwrap());
    }
    assert_eq!(
        (texts(&results), statuses(&results)),
        (json!(["a", null, "b"]), json!([200, 400, 200]))
    );
    assert_eq!(parse(&site.batch(&["results", "mine"]).await.stdout), results);
}

#[tokio::test]
#[ignore = "INFERRY_RELEASED must name the binary of an earlier release"]
async fn a_released_builds_store_is_finished_and_its_worker_leaves_blocks_alone() {
    const ROWS: usize = 1000;
    let (released, site, engine) =
        (std::env::var("INFERRY_RELEASED").unwrap(), Site::start().await, scripted());
    let flags = ["--engine", &engine.url(), "--max-concurrency", "1"];
    let mut old = site.bus.worker(&released, &flags).await;
    site.write("in.jsonl", rows("r", ROWS));
    let mut command = Command::new(&released);
    command
        .arg("batch")
        .args(RUN)
        .args(["--nats", &site.bus.server.url()])
        .current_dir(&site.folder);
    let mut run = Process::from_command(&mut command);
    let mut ran = BTreeSet::new();
    for _ in 1..ROWS / 2 {
        ran.insert(echo(engine.next_call().await));
    }
    let last = engine.next_call().await;
    old.signal("TERM");
    old.logged("draining").await;
    ran.insert(echo(last));
    run.signal("KILL");
    tokio::join!(old.exit(), run.exit());

    let (new, run) = (site.bus.worker(INFERRY, &flags).await, site.spawn(&RUN));
    while ran.len() < ROWS {
        assert!(ran.insert(echo(engine.next_call().await)), "a row ran twice");
    }
    ended(run).await.exits(0).says("Resuming");
    assert_whole(&site);
    drop(new);

    let id = &site.submit(&["in.jsonl", "--if-unserved", "wait"]).await;
    let _old = site.bus.worker(&released, &flags).await;
    site.batch(&["status", id]).await.exits(0).says("too old");
    site.write("in.jsonl", rows("s", 200));
    let run = site.spawn(&RUN);
    for _ in 0..200 {
        assert!(echo(engine.next_call().await).starts_with('s'));
    }
    ended(run).await.exits(0);
}

#[tokio::test]
async fn a_newer_format_is_named_and_left_alone() {
    let site = Site::start().await;
    let description = json!({"version": 2, "rows": {}}).to_string();
    let config =
        json!({"name": "N", "subjects": ["llm.batch.v2.new.>"], "description": description});
    site.api("STREAM.CREATE.N", config).await;
    site.batch(&["delete", "new"]).await.exits(1).says("format version 2");
    assert!(site.list().await.is_empty());
}
