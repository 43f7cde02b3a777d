//! The dashboard and the alerts, on a real Prometheus that scrapes a running fleet.

use std::collections::BTreeSet;

use inferry_local::NatsServer;
use inferry_testkit::{PacedEngine, spare_port};
use tokio::process::Command;

use crate::gateway::Gateway;
use crate::*;

const DASHBOARD: &str = include_str!("../../deploy/grafana/inferry.json");
const SCALING: &str = include_str!("../../deploy/kubernetes/scaling.yaml");
const MANUAL: &str = include_str!("../../docs/operations.md");
const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/prometheus");

async fn promtool(arguments: &[&str], input: Option<&std::path::Path>) {
    let mut command = Command::new("promtool");
    if let Some(input) = input {
        command.stdin(std::fs::File::open(input).unwrap());
    }
    let child = command.args(arguments).current_dir(FOLDER).output();
    let output = child.await.expect("promtool, which ./dev test fetches");
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
}

/// The words that start with `inferry_`, less a histogram's suffix.
fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names = words.filter(|word| word.len() > "inferry_".len() && word.starts_with("inferry_"));
    let suffixes = ["_bucket", "_sum", "_count"];
    names.map(|name| suffixes.iter().find_map(|it| name.strip_suffix(it)).unwrap_or(name)).collect()
}

/// As Grafana would send them, with every model chosen.
fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.filter_map(|panel| panel["targets"].as_array()).flatten();
    let fill = |query: &str| query.replace("$__rate_interval", "5m").replace("$model", ".*");
    targets.map(|target| fill(target["expr"].as_str().unwrap())).collect()
}

#[tokio::test]
async fn promtool_accepts_the_files_and_each_alert_fires_when_it_should() {
    promtool(&["check", "config", "prometheus.yml"], None).await;
    promtool(&["test", "rules", "alerts_test.yml"], None).await;
}

#[tokio::test]
async fn every_query_has_data_from_a_running_fleet() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name).to_str().unwrap().to_owned();
    let jetstream = ["--jetstream", "--store_dir", &path("store")];
    let bus = Bus::on(NatsServer::start(None, &jetstream).await.unwrap()).await;
    let engine = PacedEngine::start(Duration::from_millis(1));
    let mut worker =
        bus.worker(INFERRY, &[&METRICS[..], &["--engine", &engine.url()]].concat()).await;
    let (port, gateway) = (
        Port::of(&mut worker).await,
        Gateway::start(&bus, &[("INFERRY_HOLD_MODEL", "cold")]).await,
    );

    let config = json!({
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [format!("{FOLDER}/alerts.yml")],
        "scrape_configs": [{"job_name": "inferry", "static_configs": [{"targets": [port.0, gateway.port.0]}]}],
    });
    std::fs::write(path("config.yml"), config.to_string()).unwrap();
    let address = format!("127.0.0.1:{}", spare_port());
    let flags = [
        format!("--config.file={}", path("config.yml")),
        format!("--storage.tsdb.path={}", path("data")),
        format!("--web.listen-address={address}"),
    ];
    let mut prometheus = Process::from_command(Command::new("prometheus").args(flags));
    prometheus.logged("ready to receive web requests").await;
    let api = async |path: &str, query: &str| {
        let url = format!("http://{address}/api/v1/{path}");
        let url = reqwest::Url::parse_with_params(&url, [("query", query)]).unwrap();
        let body = port.1.get(url).send().await.unwrap().text().await.unwrap();
        let mut answer: Value = serde_json::from_str(&body).unwrap();
        assert_eq!(answer["status"], "success", "{query}: {answer}");
        answer["data"].take()
    };

    let queries = dashboard_queries();
    assert!(queries.len() > 20);
    for query in &queries {
        let has_data = async || {
            let is_number = |series: &Value| series["value"][1] != "NaN";
            if api("query", query).await["result"].as_array()?.iter().any(is_number) {
                return Some(());
            }
            gateway.chat(PacedEngine::MODEL).send().await.unwrap().text().await.unwrap();
            None
        };
        eventually(query, has_data).await;
    }
    let evaluated = async || {
        let rules = api("rules", "").await["groups"][0]["rules"].as_array()?.clone();
        rules.iter().all(|rule| rule["health"] != "unknown").then_some(rules)
    };
    let rules = eventually("the alerts' evaluation", evaluated).await;
    let tested = std::fs::read_to_string(format!("{FOLDER}/alerts_test.yml")).unwrap();
    for rule in &rules {
        let name = rule["name"].as_str().unwrap();
        assert!(rule["health"] == "ok" && rule["state"] != "firing", "{rule}");
        assert!(tested.contains(name) && MANUAL.contains(name), "{name}");
    }

    let mut served = String::new();
    for port in [&port, &gateway.port] {
        let text = port.get("/metrics").await.1;
        std::fs::write(path("metrics"), &text).unwrap();
        promtool(&["check", "metrics"], Some(path("metrics").as_ref())).await;
        served += &text;
    }
    let (served, named) = (metric_names(&served), json!(rules).to_string() + DASHBOARD + SCALING);
    assert_eq!(metric_names(&named).difference(&served).next(), None);
    assert_eq!(metric_names(MANUAL), served);
}

#[tokio::test]
async fn the_backlog_is_the_rows_that_no_worker_has_finished() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name).to_str().unwrap().to_owned();
    let jetstream = ["--jetstream", "--store_dir", &path("store")];
    let bus = Bus::on(NatsServer::start(None, &jetstream).await.unwrap()).await;
    let mut node =
        Node::start(&bus, &[&METRICS[..], &["--max-concurrency", "1"]].concat(), &[]).await;
    let port = Port::of(&mut node.worker).await;
    let body = json!({"model": MODEL, "prompt": "x"});
    let row =
        |id| json!({"custom_id": id, "method": "POST", "url": "/v1/completions", "body": body});
    std::fs::write(path("in"), ["a", "b", "c"].map(|id| row(id).to_string() + "\n").concat())
        .unwrap();
    let flags =
        ["batch", "run", &path("in"), "--output", &path("out"), "--nats", &bus.server.url()];
    let _batch = inferry(&flags, &[]);
    for left in [3, 2, 1] {
        let call = node.engine.next_call().await;
        port.shows(&[("batch_backlog_rows", left), ("jobs_waiting", 0)]).await;
        call.answer(&[Toy::EOS], "stop");
    }
    port.shows(&[("batch_backlog_rows", 0), (r#"jobs_total outcome="done""#, 3)]).await;
}
