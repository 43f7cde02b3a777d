//! The same command again.

use crate::*;

const ONE_SLOT: [&str; 2] = ["--max-concurrency", "1"];

#[tokio::test]
async fn an_interrupted_run_resumes_and_redoes_no_row() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &ONE_SLOT).await;
    site.write("in.jsonl", rows("r", 3));
    let run = site.spawn(&RUN);
    assert_eq!(echo(engine.next_call().await), "r0");
    let second = engine.next_call().await;
    site.batch(&RUN).await.exits(1).says("another `inferry batch run`");
    run.signal("INT");
    ended(run).await.exits(130).says("the same command resumes");
    assert!(!site.path("out.jsonl").exists());

    site.write("in.jsonl", rows("r", 4));
    site.batch(&RUN).await.exits(1).says("the input has changed");

    site.write("in.jsonl", rows("r", 3));
    assert_eq!([echo(second), echo(engine.next_call().await)], ["r1", "r2"]);
    site.batch(&RUN).await.exits(0).says("Resuming");
    assert_eq!(texts(&site.read("out.jsonl")), json!(["r0", "r1", "r2"]));
    assert!(engine.is_idle().await);
    let names = std::fs::read_dir(&site.folder).unwrap().map(|entry| entry.unwrap().file_name());
    let names: std::collections::BTreeSet<_> = names.collect();
    assert_eq!(names, ["in.jsonl", "nats.conf", "out.jsonl", "store"].map(Into::into).into());
}

#[tokio::test]
async fn another_input_another_output_or_restart_is_a_new_batch() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &[]).await;
    site.write("in.jsonl", rows("r", 2));
    site.batch(&RUN).await.exits(0);
    site.batch(&["run", "in.jsonl", "--output", "other.jsonl"]).await.exits(0);
    assert_eq!(engine.calls().opened, 4);

    site.batch(&[&RUN[..], &["--restart"]].concat()).await.exits(0);
    site.batch(&RUN).await.exits(0);
    assert_eq!((engine.calls().opened, site.list().await.len()), (6, 2));

    site.write("in.jsonl", rows("s", 3));
    site.batch(&RUN).await.exits(0).says("The input has changed");
    assert_whole(&site);
}

#[tokio::test]
async fn retry_failed_runs_only_the_failures_even_once_the_batch_has_expired() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &ONE_SLOT).await;
    let retry = [&RUN[..], &["--retry-failed"]].concat();
    let reject = async |expected| {
        let call = engine.next_call().await;
        assert_eq!(prompt(&call), expected);
        call.fail(tonic::Status::invalid_argument("not today"));
    };
    site.write("in.jsonl", rows("r", 3));
    let run = site.spawn(&RUN);
    reject("r0").await;
    echo(engine.next_call().await);
    reject("r2").await;
    ended(run).await.exits(SOME_FAILED).says("failed: line 1: ").says("not today");
    site.batch(&RUN).await.exits(SOME_FAILED);

    let run = site.spawn(&retry);
    assert_eq!(echo(engine.next_call().await), "r0");
    reject("r2").await;
    ended(run).await.exits(SOME_FAILED);
    let before = site.read("out.jsonl");
    assert_eq!(statuses(&before), json!([200, 200, 400]));

    // The batch may expire under this command, so how that ends does not matter.
    site.batch(&[&RUN[..], &["--retention", "1s"]].concat()).await;
    in_time("the batch's expiry", async { while !site.list().await.is_empty() {} }).await;
    site.batch(&RUN).await.exits(SOME_FAILED).says("2 succeeded, 1 failed");
    let run = site.spawn(&retry);
    assert_eq!(echo(engine.next_call().await), "r2");
    ended(run).await.exits(0);
    let after = site.read("out.jsonl");
    assert_eq!((&after[..2], texts(&after)), (&before[..2], json!(["r0", "r1", "r2"])));
    assert!(engine.is_idle().await);
}
