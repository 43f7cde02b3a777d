//! Processes that die, engines that fail, and a store that is full.

use inferry_testkit::signal;

use crate::*;

const JETSTREAM: &str = "jetstream { store_dir: STORE }";

#[tokio::test]
async fn the_output_is_whole_after_workers_the_submitter_and_the_server_are_killed() {
    const ROWS: usize = 1500;
    const SLOTS: usize = 8;
    let (mut site, engine) = (Site::start().await, PacedEngine::start(Duration::from_millis(5)));
    let (url, flags) = (engine.url(), ["--max-concurrency", &SLOTS.to_string()]);
    let mut workers = vec![site.worker(&url, &flags).await, site.worker(&url, &flags).await];
    site.write("in.jsonl", rows("r", ROWS));
    let after = async |more| {
        let count = engine.calls().opened + more;
        engine.until(|calls| calls.opened >= count).await;
    };

    let mut run = site.spawn(&RUN);
    after(1).await;
    for _ in 0..2 {
        run.signal("KILL");
        run.exit().await;
        run = site.spawn(&RUN);
        run.logged("Resuming").await;
        after(50).await;
        workers.remove(0).signal("KILL");
        workers.push(site.worker(&url, &flags).await);
        after(50).await;
        assert!(!site.path("out.jsonl").exists());
        site = site.restart(JETSTREAM).await;
        after(50).await;
    }
    ended(run).await.exits(0);

    assert_whole(&site);
    // Two workers' slots were lost with them, and each restart found two workers' slots in use.
    let repeats = engine.calls().opened - ROWS;
    assert!(repeats <= 6 * SLOTS, "{repeats} calls were repeated");
    for (row, line) in site.read("in.jsonl").iter().zip(site.read("out.jsonl")).step_by(100) {
        let live = site.bus.request("llm.v1.completion.story", &row["body"]).await;
        assert_eq!(texts(&[line])[0], live["choices"][0]["text"]);
    }
}

#[tokio::test]
async fn workers_pull_again_after_a_restart_and_finish_what_they_had() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    site.write("in.jsonl", rows("r", 50));
    let run = site.spawn(&RUN);
    let mut prompts = Vec::new();
    for _ in 0..10 {
        prompts.push(echo(engine.next_call().await));
    }
    let running = engine.next_call().await;
    let site = site.restart(JETSTREAM).await;
    prompts.push(echo(running));
    while prompts.len() < 50 {
        prompts.push(echo(engine.next_call().await));
    }
    ended(run).await.exits(0);
    assert_whole(&site);
    assert_eq!(texts(&site.read("out.jsonl")), column(&site.read("in.jsonl"), "/custom_id"));
    assert!(engine.is_idle().await);
}

#[tokio::test]
async fn a_row_that_keeps_failing_becomes_an_error_line() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &[]).await;
    site.write("in.jsonl", ["doomed", "unlucky"].map(|id| row(id, json!({}))));
    let run = site.spawn(&RUN);
    let mut prompts = Vec::new();
    for _ in 0..5 + 2 {
        let call = engine.next_call().await;
        prompts.push(prompt(&call));
        if prompts.iter().filter(|prompt| *prompt == "unlucky").count() == 2
            && prompt(&call) == "unlucky"
        {
            echo(call);
        } else {
            call.fail(tonic::Status::internal("out of luck"));
        }
    }
    ended(run).await.exits(SOME_FAILED).says("out of luck");
    assert_eq!(statuses(&site.read("out.jsonl")), json!([502, 200]));
    assert!(engine.is_idle().await);
}

#[tokio::test]
async fn a_full_store_is_a_clear_error_that_loses_nothing() {
    let limited = |size| format!("jetstream {{ store_dir: STORE, max_file_store: {size} }}");
    let (site, engine) = (Site::with(&limited("10KB")).await, PacedEngine::start(Duration::ZERO));
    site.write("in.jsonl", rows("r", 100));
    let run = [&RUN[..], &["--if-unserved", "wait"]].concat();
    site.batch(&run).await.exits(1).says("store is full");

    site.batch(&["delete", site.list().await[0]["id"].as_str().unwrap()]).await.exits(0);

    // The rows fit now, and not all their results.
    let site = site.restart(&limited("50KB")).await;
    let id = &site.submit(&["in.jsonl", "--if-unserved", "wait"]).await;
    let mut worker = site.worker(&engine.url(), &["--max-concurrency", "4"]).await;
    worker.logged("holding a row").await;
    site.batch(&["status", id]).await.exits(0).says("store is full");
    site.batch(&["results", id, "--wait", "-o", "out.jsonl"]).await.exits(1).says("store is full");
    assert!(!site.path("out.jsonl").exists());

    let site = site.restart(JETSTREAM).await;
    site.batch(&["results", id, "--wait", "-o", "out.jsonl"]).await.exits(0);
    assert_whole(&site);
    assert_eq!(engine.calls().opened, 100);
}

#[tokio::test]
async fn a_slow_row_that_ends_while_the_submitter_looks_for_a_cause_is_not_taken_for_lost() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &[]).await;
    site.write("in.jsonl", rows("r", 1));
    let run = site.spawn(&RUN);
    let call = engine.next_call().await;
    let mut questions = site.bus.nats.subscribe("llm.v1.models").await.unwrap();
    in_time("the submitter's question", futures_util::StreamExt::next(&mut questions)).await;
    echo(call);
    ended(run).await.exits(0);
    let id = site.list().await[0]["id"].as_str().unwrap().to_owned();
    let rows = json!({"subjects_filter": format!("llm.batch.v1.{id}.row.>")});
    let info = site.api(&format!("STREAM.INFO.inferry~llm~{id}"), rows).await;
    assert_eq!(Vec::from_iter(info["state"]["subjects"].as_object().unwrap().values()), [1]);
}

#[tokio::test]
async fn a_result_that_the_server_confirmed_and_lost_is_made_again() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &[]).await;
    site.write("in.jsonl", rows("r", 3));
    site.batch(&RUN).await.exits(0);
    std::fs::remove_file(site.path("out.jsonl")).unwrap();
    let id = site.list().await[0]["id"].as_str().unwrap().to_owned();
    let lost = json!({"filter": format!("llm.batch.v1.{id}.result.2")});
    site.api(&format!("STREAM.PURGE.inferry~llm~{id}"), lost).await;

    site.batch(&RUN).await.exits(0);
    assert_whole(&site);
    assert_eq!(engine.calls().opened, 4);
}

#[tokio::test]
async fn a_batch_with_three_replicas_outlives_its_leading_server() {
    let ports = [(); 3].map(|()| spare_port());
    let routes = ports.map(|port| format!("nats://127.0.0.1:{port}"));
    let mut sites = Vec::new();
    for (name, port) in ports.iter().enumerate() {
        let cluster =
            format!("cluster {{ name: c, listen: 127.0.0.1:{port}, routes: {routes:?} }}");
        sites.push(Site::with(&format!("server_name: n{name}\n{JETSTREAM}\n{cluster}")).await);
    }
    let (site, engine) = (&sites[0], PacedEngine::start(Duration::from_millis(5)));
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "8"]).await;
    // The servers take a while to elect a leader and to learn of each other.
    site.write("bad.jsonl", [json!("bad")]);
    let submit = ["submit", "bad.jsonl", "--replicas", "3"];
    in_time("the cluster", async { while site.batch(&submit).await.code != 0 {} }).await;
    site.submit(&["bad.jsonl", "--retry-failed"]).await;

    site.write("in.jsonl", rows("r", 1000));
    let mut run = site.spawn(&[&RUN[..], &["--replicas", "3"]].concat());
    let id = run.logged_after("Batch ").await;
    engine.until(|calls| calls.opened >= 100).await;
    let stream = site.api(&format!("STREAM.INFO.inferry~llm~{id}"), json!({})).await;
    assert_eq!(stream["config"]["num_replicas"], 3);
    let leader: usize = stream["cluster"]["leader"].as_str().unwrap()[1..].parse().unwrap();
    signal(sites[leader].bus.server.process_id().unwrap(), "KILL");

    ended(run).await.exits(0);
    assert_whole(site);
    assert!(engine.calls().opened <= 1000 + 16, "{:?}", engine.calls());
}
