//! JetStream beyond a leaf node, in another account, and under a host's limits.

use crate::*;

const ROWS: usize = 300;

/// An account with these limits, for whoever does not log in.
pub fn account(server_limits: &str, account_limits: &str) -> String {
    format!(
        "jetstream {{ store_dir: STORE, limits {{ {server_limits} }} }}
        accounts {{ A {{ jetstream {{ {account_limits} }}, users: [{{user: a, password: a}}] }} }}
        no_auth_user: a"
    )
}

async fn completes(site: &Site, flags: &[&str], engine: &PacedEngine) {
    // Each row a message, and then blocks.
    for count in [20, 2 * ROWS] {
        let before = engine.calls().opened;
        site.write("in.jsonl", rows("r", count));
        site.batch(&[&RUN[..], flags, &["--restart"]].concat()).await.exits(0);
        assert_whole(site);
        assert_eq!(engine.calls().opened - before, count);
        let listed = site.batch(&[&["list", "--json"], flags].concat()).await.exits(0);
        let [batch] = &parse(&listed.stdout)[..] else { panic!("{}", listed.stdout) };
        assert_eq!(batch["succeeded"], count);
        site.batch(&[&["delete", batch["id"].as_str().unwrap()], flags].concat()).await.exits(0);
    }
}

#[tokio::test]
async fn a_batch_completes_under_each_hosted_limit() {
    let all = "max_bytes_required: true, max_file: 400KB, max_ack_pending: 2, max_streams: 1, max_consumers: 1";
    for (server, own) in [
        ("", "max_bytes_required: true"),
        ("", "max_bytes_required: true, disk_max_stream_bytes: 100KB"),
        ("max_request_batch: 3", ""),
        ("max_ack_pending: 2", ""),
        ("", "max_ack_pending: 2"),
        ("", "max_streams: 1, max_consumers: 1"),
        ("max_request_batch: 3", all),
    ] {
        let (site, engine) =
            (Site::with(&account(server, own)).await, PacedEngine::start(Duration::ZERO));
        let _worker = site.worker(&engine.url(), &["--max-concurrency", "8"]).await;
        site.write("in.jsonl", rows("r", ROWS));
        site.batch(&RUN).await.exits(0);
        assert_whole(&site);
        site.batch(&["delete", site.list().await[0]["id"].as_str().unwrap()]).await.exits(0);
        site.write("in.jsonl", rows("s", 20));
        site.batch(&RUN).await.exits(0);
        assert_whole(&site);
    }
}

#[tokio::test]
async fn a_long_batch_is_read_with_no_consumer_to_spare() {
    let site = Site::with(&account("max_request_batch: 100", "max_consumers: 1")).await;
    let engine = PacedEngine::start(Duration::ZERO);
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    site.write("in.jsonl", rows("r", 1000));
    site.batch(&RUN).await.exits(0);
    assert_whole(&site);
    let stream = format!("inferry~llm~{}", site.list().await[0]["id"].as_str().unwrap());
    let state = site.api(&format!("STREAM.INFO.{stream}"), json!({})).await["state"].take();
    assert!(state["messages"].as_u64() > Some(600), "{state}");
}

#[tokio::test]
async fn a_worker_on_a_leaf_node_needs_the_domain_and_its_lack_is_named() {
    let port = spare_port();
    let hub = format!(
        "jetstream {{ store_dir: STORE, domain: hub }}\nleafnodes {{ listen: 127.0.0.1:{port} }}"
    );
    let hub = Site::with(&hub).await;
    let leaf =
        Site::with(&format!("leafnodes {{ remotes: [{{url: \"nats://127.0.0.1:{port}\"}}] }}"))
            .await;
    let engine = PacedEngine::start(Duration::ZERO);
    let mut lost = leaf.worker(&engine.url(), &[]).await;
    hub.bus.reach(&mut lost).await;
    hub.write("in.jsonl", rows("r", 3));
    let mut run = hub.spawn(&RUN);
    let id = run.logged_after("Batch ").await;
    run.logged("needs --js-domain").await;
    hub.batch(&["status", &id]).await.exits(0).says("needs --js-domain");
    leaf.batch(&["list"]).await.exits(1).says("--js-domain");

    let _worker = leaf.worker(&engine.url(), &["--js-domain", "hub"]).await;
    ended(run).await.exits(0);
    hub.batch(&["delete", &id]).await.exits(0);
    completes(&leaf, &["--js-domain", "hub"], &engine).await;
    std::fs::write(leaf.path("hub.json"), json!({"jetstream_domain": "hub"}).to_string()).unwrap();
    completes(&leaf, &["--nats-context", "hub.json"], &engine).await;
}

#[tokio::test]
async fn a_submitter_and_a_worker_use_another_accounts_jetstream() {
    let site = Site::with(
        r#"jetstream { store_dir: STORE }
        accounts {
          FLEET {
            jetstream: enabled
            users: [{user: fleet, password: pw}]
            exports: [
              {service: "$JS.API.>", response_type: stream}
              {service: "$JS.ACK.>"}
              {service: "llm.batch.v1.>"}
              {service: "llm.v1.>", response_type: stream}
            ]
          }
          TEAM {
            users: [{user: team, password: pw}]
            imports: [
              {service: {account: FLEET, subject: "$JS.API.>"}, to: "JS.fleet.API.>"}
              {service: {account: FLEET, subject: "$JS.ACK.>"}}
              {service: {account: FLEET, subject: "llm.batch.v1.>"}}
              {service: {account: FLEET, subject: "llm.v1.>"}}
            ]
          }
        }
        no_auth_user: team"#,
    )
    .await;
    let (engine, prefix) =
        (PacedEngine::start(Duration::ZERO), ["--js-api-prefix", "JS.fleet.API"]);
    let url = site.bus.server.url();
    let login =
        ["--nats", &url, "--nats-user", "fleet", "--nats-password", "pw", "--max-concurrency", "1"];
    let mut own =
        Process::spawn(INFERRY, &[&["worker", "--engine", &engine.url()], &login[..]].concat());
    own.logged("ready").await;
    let served =
        async { while site.bus.nats.request("llm.v1.models", "".into()).await.is_err() {} };
    in_time("the worker", served).await;
    completes(&site, &prefix, &engine).await;
    drop(own);

    let _worker = site.worker(&engine.url(), &prefix).await;
    completes(&site, &prefix, &engine).await;
}

#[tokio::test]
async fn the_reason_that_no_worker_takes_rows_is_said() {
    let (site, engine) = (Site::start().await, scripted());
    site.write("in.jsonl", rows("r", 3));
    let id = &site.submit(&["in.jsonl", "--if-unserved", "wait"]).await;
    site.batch(&["status", id]).await.exits(0).says(r#"no worker serves "story""#);

    let abstainer = site.worker(&engine.url(), &["--batch-share", "0"]).await;
    site.batch(&["status", id]).await.exits(0).says("--batch-share is 0");
    site.batch(&["delete", id]).await.exits(0);
    drop(abstainer);

    let _worker = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    let _live = site.bus.send("llm.v1.completion.story", r#"{"prompt":"live"}"#).await;
    let _call = engine.next_call().await;
    site.spawn(&RUN).logged("no slot to spare").await;
}
