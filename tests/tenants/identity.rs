//! Whose a job is, wherever it goes.

use inferry_client::Client;
use inferry_schemas::Job;
use inferry_testkit::{PacedEngine, chunk, roles};

use crate::*;

#[tokio::test]
async fn a_job_keeps_its_tenant_when_it_moves_comes_in_parts_or_is_continued() {
    let mut fleet = Fleet::start("", 1, 1).await;
    let mut records = fleet.records().await;
    let (_blocker, blocking) = (fleet.send("x", json!({})).await, fleet.engine.next_call().await);
    let mut job = Job::completion("abc");
    job.other.insert("user".into(), "u".repeat(3 << 20).into());
    let client = Client::new(fleet.bus.nats.clone()).with_tenant("a".parse().unwrap());
    let answer = tokio::spawn(async move { client.answer(MODEL, &job).await });
    in_time("the job", async { while !fleet.output("status").await.contains("\na ") {} }).await;

    fleet.add_worker(1).await;
    let call = fleet.engine.next_call().await;
    call.send(chunk(&[97, 98]));
    call.fail(tonic::Status::internal("a fault"));
    let first = records.next().await;
    blocking.answer(&[97], "stop");
    assert_eq!(fleet.answer_next().await, "abcab");
    assert_eq!(answer.await.unwrap().unwrap().choices[0].text, "aba");

    let mut rest = [records.next().await, records.next().await];
    rest.sort_by_key(|record| record["tenant"].to_string());
    let counts = |record: &Value| {
        let fields = ["tenant", "prompt_tokens", "resumed_tokens", "completion_tokens"];
        Value::from_iter(fields.map(|field| record[field].clone()))
    };
    assert_eq!([counts(&first), counts(&rest[0])], [json!(["a", 3, 0, 2]), json!(["a", 0, 5, 1])]);
    assert_eq!(first["job_id"], rest[0]["job_id"]);
    assert_ne!(first["worker"], rest[1]["worker"]);
}

#[tokio::test]
async fn each_way_in_names_its_tenant_and_an_http_caller_cannot() {
    let (key, table) = key("by-key").await;
    let fleet = Fleet::start(&table, 1, 1).await;
    let (mut records, gateway) = (fleet.records().await, fleet.gateway().await);
    fleet.write("in.jsonl", &rows("x", 0..1));
    let ways = async {
        gateway.call(gateway.completion("x").header("Inferry-Tenant", "posed"), &key).await;
        fleet.output("ask --tenant by-ask Hello").await;
        fleet.output("batch run in.jsonl --output out.jsonl --tenant by-batch").await;
        fleet.bus.request(JOBS, &json!({"prompt": "x"})).await;
    };
    let tenants = async {
        for tenant in ["by-key", "by-ask", "by-batch", "default"] {
            fleet.answer_next().await;
            assert_eq!(records.next().await["tenant"], tenant);
        }
    };
    tokio::join!(ways, tenants);
    let tables = fleet.output("status").await;
    let row = tables.lines().find(|line| line.starts_with("by-key")).unwrap();
    assert_eq!(Vec::from_iter(row.split_whitespace()), ["by-key", MODEL, "0", "0", "1", "1"]);
    assert!(fleet.workers[0].stderr().contains(r#"tenant="by-ask""#));

    let mut other = fleet.run("batch run in.jsonl --output out.jsonl --tenant other");
    assert!(!other.exit().await.success() && other.stderr().contains("by-batch"));
}

#[tokio::test]
async fn another_account_cannot_pose_as_any_tenant() {
    let (folder, engine) = (tempfile::tempdir().unwrap(), PacedEngine::start(Duration::ZERO));
    let server = roles::server(folder.path(), None, "").await;
    let flags = format!("--nats {} --engine {}", server.url(), engine.url());
    let line = format!("worker {flags} {}", roles::flags("worker"));
    let mut worker = Process::spawn(INFERRY, &Vec::from_iter(line.split(' ')));
    let options = roles::log_in(async_nats::ConnectOptions::new(), "partner");
    let nats = options.connect(server.url()).await.unwrap();
    let client = Client::new(nats.clone());
    in_time("the worker", async { while client.models().await.unwrap().is_empty() {} }).await;

    let (info, victim) = ("Nats-Request-Info", r#"{"acc":"victim"}"#);
    let inside = format!("{info}: {victim}");
    let attempts: [&[(&str, &str)]; 8] = [
        &[],
        &[("Inferry-Tenant", "victim")],
        &[(info, victim)],
        &[(info, victim), (info, victim), (info, victim)],
        &[("nats-request-info", victim), ("NATS-REQUEST-INFO", victim)],
        &[("X-Nats-Request-Info", victim), (info, victim)],
        &[("A", &inside), (info, victim)],
        &[("Inferry-Offer", "{}"), ("Inferry-Reply-To", "x"), ("Inferry-Tenant", "victim")],
    ];
    let mut served = 0;
    for attempt in attempts {
        let mut headers = HeaderMap::new();
        attempt.iter().for_each(|&(name, value)| headers.append(name, value));
        let job = r#"{"prompt":"x","max_tokens":1}"#;
        let mut inbox = Inbox::with_headers(&nats, "llm.v1.completion.story", headers, job).await;
        let reply = inbox.frame().await;
        assert!(reply["type"] == "result" || reply["code"] == 400, "{reply}");
        served += usize::from(reply["type"] == "result");
    }
    worker.logged_times(r#"tenant="PARTNER""#, served).await;
    assert!(served >= 5 && !worker.stderr().contains("victim"), "{}", worker.stderr());
}

#[tokio::test]
async fn a_name_is_only_text() {
    let mut fleet = Fleet::start("", 1, 1).await;
    let mut records = fleet.bus.nats.subscribe(format!("llm.usage.v1.*.{MODEL}")).await.unwrap();
    let names = ["a.b", "*", ">", "a b", "a%2Eb", "x\",y=\"z", "Équipe 7"];
    let mut subjects = std::collections::HashSet::new();
    for name in names {
        let _inbox = fleet.send(name, json!({})).await;
        fleet.answer_next().await;
        let message = in_time(name, records.next()).await.unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&message.payload).unwrap()["tenant"], name);
        assert!(
            !message.subject.contains(['*', '>']) && subjects.insert(message.subject.to_string())
        );
    }
    assert!(metrics(&mut fleet.workers[0]).await.contains(r#"tenant="x\",y=\"z""#));
    for name in ["\x1b[2J", &"x".repeat(1000)] {
        let error = fleet.send(name, json!({})).await.frame().await;
        assert!(error["code"] == 400 && error["message"].to_string().contains("Inferry-Tenant"));
    }
}

#[tokio::test]
async fn ten_thousand_names_make_few_series_and_leave_a_listed_tenant_its_own() {
    let policy = "[tenants.default]\ntokens_per_minute = 1000\n[tenants.listed]";
    let mut fleet = Fleet::start(policy, 1, 64).await;
    let names = (0..10_000).map(|number| format!("t{number}")).chain(["listed".into()]);
    let job = async |name: String| {
        let (mut inbox, _) = tokio::join!(fleet.send(&name, json!({})), fleet.answer_next());
        assert_eq!(inbox.frame().await["type"], "result");
    };
    futures_util::stream::iter(names).for_each_concurrent(64, job).await;
    let text = metrics(&mut fleet.workers[0]).await;
    let series = text.lines().filter(|line| line.starts_with("inferry_tenant_jobs_total"));
    assert_eq!(series.count(), 64 + ["other", "listed"].len());
}

async fn metrics(worker: &mut Process) -> String {
    let url = format!("http://{}/metrics", worker.logged_after("metrics at http://").await);
    http().get(url).send().await.unwrap().text().await.unwrap()
}
