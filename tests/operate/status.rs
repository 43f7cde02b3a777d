//! `inferry status`.

use inferry_testkit::chunk;

use crate::*;

async fn status(flags: &[&str]) -> String {
    let mut status = inferry(&[&["status"], flags].concat(), &[]);
    assert!(status.exit().await.success(), "{}", status.stderr());
    status.stdout()
}

/// The cells of the first line that starts so.
fn row<'a>(tables: &'a str, start: &str) -> Vec<&'a str> {
    let line = tables.lines().find(|line| line.starts_with(start));
    line.unwrap_or_else(|| panic!("no {start} in {tables}")).split_whitespace().collect()
}

#[tokio::test]
async fn it_shows_the_models_workers_engines_load_and_errors_of_its_own_fleet() {
    let bus = Bus::start().await;
    let nats = ["--nats", &bus.server.url()];
    assert!(status(&nats).await.starts_with("No worker answers"));

    let dead = format!("http://127.0.0.1:{}", inferry_testkit::spare_port());
    let node = Node::start(&bus, &["--max-concurrency", "1", "--engine", &dead], &[]).await;
    let _odd = Node::start(&bus, &["--model", "z\x1b[2J\nz"], &[]).await;
    let _other_fleet = Node::start(&bus, &["--prefix", "llm.other"], &[]).await;
    stream(&bus, json!({"n": 0})).await.rest().await;
    let mut running = stream(&bus, json!({})).await;
    let (start, _call) = (running.frame().await, node.engine.next_call().await);
    let mut waiting = stream(&bus, json!({})).await;
    waiting.any_frame().await;

    let (tables, id) = (status(&nats).await, &start["worker"].as_str().unwrap()[..8]);
    let fingerprint = start["fingerprint"].as_str().unwrap();
    assert_eq!(row(&tables, MODEL), [MODEL, "1", "1", "1/1", "1", "4096", fingerprint]);
    assert!(row(&tables, id).ends_with(&["1/1", "1", "1", "1"]), "{tables}");
    let url = node.engine.url();
    assert_eq!(row(&tables, &url), [&url, id, "up", "vllm-smg", "whole", "1"]);
    assert_eq!(row(&tables, &dead), [&dead, id, "DOWN", "-", "whole", "0"]);
    assert_eq!(row(&tables, "invalid_job"), ["invalid_job", id, "1"]);
    assert_eq!(row(&tables, "z")[0], r"z\u{1b}[2J\nz");

    node.worker.signal("TERM");
    let draining = async || {
        let fleet: Value =
            serde_json::from_str(&status(&[&nats[..], &["--json"]].concat()).await).ok()?;
        (fleet["workers"][0]["state"] == "draining").then_some(fleet)
    };
    let fleet = eventually("the drain", draining).await;
    let model = json!({"model": MODEL, "workers": 1, "context_length": 4096, "fingerprints": [fingerprint],
        "policies": ["none"], "tenants": {"default": {"slots_busy": 1, "jobs_waiting": 1, "prompt_tokens": 0, "completion_tokens": 0}}});
    assert_eq!((&fleet["models"][0], fleet["workers"].as_array().unwrap().len()), (&model, 2));
    let worker = &fleet["workers"][0];
    assert_eq!((&worker["id"], &worker["errors"]), (&start["worker"], &json!({"invalid_job": 1})));
}

#[tokio::test]
async fn watching_shows_the_pace_and_outlives_the_server() {
    let bus = Bus::start().await;
    let node = Node::start(&bus, &[], &[]).await;
    let mut watch = inferry(&["status", "--watch", "--json", "--nats", &bus.server.url()], &[]);
    watch.printed(r#""tokens_per_second":null"#).await;
    let (_inbox, call) = (stream(&bus, json!({})).await, node.engine.next_call().await);
    call.send(chunk(&[65, 66]));
    let has_pace = |line: &str| {
        let fleet: Value = serde_json::from_str(line).unwrap_or_default();
        fleet["workers"][0]["tokens_per_second"].as_f64() > Some(0.0)
    };
    eventually("a pace", async || watch.stdout().lines().any(has_pace).then_some(())).await;
    drop(bus);
    watch.printed(r#"{"error":"no NATS server can be reached"}"#).await;
}

#[tokio::test]
async fn another_account_sees_the_models_and_is_told_why_no_more() {
    let site = Site::start().await;
    let _worker = site.worker().await;
    let own = site.run("status", "status", &[]).await.1;
    assert!(own.contains("vllm-smg") && !own.contains("own account"), "{own}");
    for user in ["partner", "app"] {
        let (code, tables) = site.run(user, "status", &[]).await;
        assert_eq!((code, &row(&tables, MODEL)[..3]), (0, &[MODEL, "1", "4194304"][..]));
        assert!(tables.contains("own account") && !tables.contains("http://"), "{tables}");
    }
}
