//! A corrected file, and the wrong one.

use crate::*;

const RETRY: [&str; 5] = ["run", "in.jsonl", "--output", "out.jsonl", "--retry-failed"];

#[tokio::test]
async fn a_corrected_file_runs_only_what_failed_changed_or_is_new() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &[]).await;
    let plain = |id| row(id, json!({}));
    site.write(
        "in.jsonl",
        [plain("é"), row("bad", json!({"top_p": 7})), plain("changed"), plain("gone"), plain("z")],
    );
    site.batch(&["run", "in.jsonl", "--check"]).await.exits(SOME_FAILED).says("line 2: top_p");
    site.batch(&RUN).await.exits(SOME_FAILED);
    let before = site.read("out.jsonl");
    // The output alone is enough.
    site.batch(&["delete", site.list().await[0]["id"].as_str().unwrap()]).await.exits(0);

    // As Python would write it again.
    let rows = [
        plain("z"),
        plain("new"),
        plain("é"),
        plain("bad"),
        row("changed", json!({"max_tokens": 1})),
    ];
    let text =
        rows.map(|row| format!("{row}\n")).concat().replace("\":", "\": ").replace('é', "\\u00e9");
    std::fs::write(site.path("in.jsonl"), text).unwrap();
    site.batch(&RETRY).await.exits(0).says("2 rows keep").says("5 succeeded");
    assert_whole(&site);
    let after = site.read("out.jsonl");
    assert_eq!((&after[0], &after[2]), (&before[4], &before[0]));
    assert_eq!(after[4]["response"]["body"]["usage"]["completion_tokens"], 1);
    assert_eq!(site.read("out.jsonl.previous"), before);

    let id = site.list().await[0]["id"].take();
    assert_eq!(parse(&site.batch(&["results", id.as_str().unwrap()]).await.exits(0).stdout), after);
    for command in [&RUN[..], &RETRY] {
        site.batch(command).await.exits(0);
        assert_eq!(site.read("out.jsonl"), after);
    }
    site.batch(&["delete", id.as_str().unwrap()]).await.exits(0);
    site.batch(&RUN).await.exits(0).says("whole already");
    assert_eq!(engine.calls().opened, 4 + 3);
}

#[tokio::test]
async fn a_file_is_corrected_while_its_batch_is_unfinished() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    site.write("in.jsonl", rows("r", 3));
    let mut run = site.spawn(&RUN);
    let id = run.logged_after("Batch ").await;
    echo(engine.next_call().await);
    let running = engine.next_call().await;
    site.until_status(&id, "succeeded", 1).await;
    run.signal("KILL");
    run.exit().await;

    site.write("in.jsonl", [row("r0", json!({})), row("s", json!({}))]);
    let run = site.spawn(&RETRY);
    running.aborted().await;
    assert_eq!(echo(engine.next_call().await), "s");
    ended(run).await.exits(0);
    assert_eq!(texts(&site.read("out.jsonl")), json!(["r0", "s"]));
    assert!(engine.is_idle().await);
}

#[tokio::test]
async fn the_wrong_file_never_costs_a_good_output() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let worker = site.worker(&engine.url(), &[]).await;
    site.write("in.jsonl", rows("r", 2));
    site.batch(&RUN).await.exits(0);
    let good = site.read("out.jsonl");

    site.write("in.jsonl", [json!({"note": "no row"})]);
    for command in [&RUN[..], &RETRY, &[&RUN[..], &["--restart"]].concat()] {
        site.batch(command).await.exits(1).says("no row succeeded").says("custom_id");
        assert_eq!(site.read("out.jsonl"), good);
    }
    site.write("in.jsonl", [json!("bad"), row("other", json!({}))]);
    site.batch(&RUN).await.exits(SOME_FAILED).says("out.jsonl.previous");
    assert_eq!(site.read("out.jsonl.previous"), good);

    // The same row, which now fails.
    site.write("in.jsonl", [row("other", json!({})), row("late", json!({"model": "late"}))]);
    drop(worker);
    let _late = site.worker(&engine.url(), &["--model", "late"]).await;
    site.batch(&[&RUN[..], &["--if-unserved", "fail"]].concat()).await.exits(SOME_FAILED);
    assert_eq!(statuses(&site.read("out.jsonl.previous")), json!([400, 200]));
    assert_eq!(site.read("out.jsonl.previous.2"), good);
}

#[tokio::test]
async fn what_python_writes_for_json_is_named_with_its_place() {
    let site = Site::start().await;
    let line = |(id, value)| format!(r#"{{"custom_id":"{id}","body":{{"seed":{value}}}}}"#);
    let column = r#"{"custom_id":"a","body":{"seed":"#.len() + 1;
    let text = [("a", "NaN"), ("é", "None"), ("c", "-Infinity")].map(line).join("\r");
    std::fs::write(site.path("in.jsonl"), text).unwrap();
    let ended = site.batch(&["run", "in.jsonl", "--check"]).await.exits(SOME_FAILED);
    ended
        .says(&format!("line 1: not valid JSON: NaN at column {column}"))
        .says(&format!("line 2: not valid JSON: None at column {column}"))
        .says(&format!("line 3: not valid JSON: Infinity at column {}", column + 1));
}
