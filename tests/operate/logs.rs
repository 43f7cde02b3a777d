//! The log, and what a wrong setting says at start.

use inferry_testkit::{folder_of, spare_port};

use crate::*;

#[tokio::test]
async fn json_lines_have_the_jobs_id_and_trace_and_no_prompt() {
    let bus = Bus::start().await;
    let mut node = Node::spawn(&bus, &["--log-format", "json", "--log", "inferry=trace"], &[]);
    let ping = format!("$SRV.PING.inferry.{}", node.worker.logged_after(r#""worker":""#).await);
    eventually("the worker", async || bus.nats.request(ping.clone(), "".into()).await.ok()).await;

    let job = json!({"prompt": "my diary", "job_id": "job\n7"}).to_string();
    let mut headers = async_nats::HeaderMap::new();
    headers.insert("Traceparent", PARENT);
    let answer = bus.nats.request_with_headers(COMPLETION, headers, job.into());
    let (answer, ()) = tokio::join!(answer, async {
        node.engine.next_call().await.answer(&[65, Toy::EOS], "stop");
    });
    answer.unwrap();
    stream(&bus, json!({"n": "my diary"})).await.rest().await;
    node.worker.signal("TERM");
    node.worker.exit().await;

    let log = node.worker.stderr();
    let lines =
        Vec::<Value>::from_iter(log.lines().map(|line| serde_json::from_str(line).unwrap()));
    let done = lines.iter().find(|line| line["message"] == "done").unwrap();
    assert_eq!(
        (&done["span"]["id"], &done["span"]["trace_id"]),
        (&json!("job\n7"), &json!(TRACE_ID))
    );
    assert_eq!((&done["level"], &done["completion_tokens"]), (&json!("INFO"), &json!(2)));
    assert!(log.contains("invalid_job") && !log.contains("diary"), "{log}");
}

#[tokio::test]
async fn a_warning_names_its_job_when_nothing_else_is_logged() {
    let bus = Bus::start().await;
    let mut node = Node::spawn(&bus, &["--log", "warn"], &[]);
    eventually("the worker", async || bus.nats.request("$SRV.PING", "".into()).await.ok()).await;
    let _inbox = stream(&bus, json!({"job_id": "job-7"})).await;
    drop(node.engine.next_call().await);
    node.worker.logged(r#"id="job-7"}: failed"#).await;
}

/// Neither NATS nor the engine is up, and none of these waits for them.
#[tokio::test]
async fn a_wrong_setting_stops_the_start_with_one_line() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    let (empty, toy) = (tempfile::tempdir().unwrap(), folder_of(&Toy::byte_level(&[]).files()));
    let template = toy.path().join("broken.jinja");
    std::fs::write(&template, "{% if %}").unwrap();
    let [empty, toy, template] =
        [empty.path(), toy.path(), &template].map(|it| it.to_str().unwrap());
    let [nats, engine] = ["nats", "http"].map(|it| format!("{it}://127.0.0.1:{}", spare_port()));
    let (endpoint, with_password) =
        ("OTEL_EXPORTER_OTLP_ENDPOINT", engine.replace("//", "//a:s3cret@"));
    for (flags, variables, words) in [
        (&["--metrics", &taken][..], &[][..], "change --metrics"),
        (&["--log", "inferry=loud"], &[], "--log takes"),
        (&["--tokenizer", empty], &[], "can't use --tokenizer"),
        (&["--tokenizer", toy, "--chat-template", template], &[], "can't use --chat-template"),
        (&["--tokenizer", empty, "--log-format", "json"], &[], r#""level":"ERROR""#),
        (&[], &[(endpoint, &*with_password)], "OTEL_EXPORTER_OTLP_ENDPOINT must look like"),
        (
            &[],
            &[(endpoint, &engine), ("OTEL_EXPORTER_OTLP_PROTOCOL", "udp")],
            "grpc or http/protobuf",
        ),
        (&[], &[("OTEL_TRACES_EXPORTER", "zipkin")], "otlp or none"),
    ] {
        let own = ["worker", "--nats", &nats, "--engine", &engine];
        let variables = [variables, &[("INFERRY_LOG", "error")]].concat();
        let mut worker = inferry(&[&own, flags].concat(), &variables);
        assert_eq!(worker.exit().await.code(), Some(1));
        let said = worker.stderr();
        assert!(said.contains(words) && said.lines().count() == 1, "{said}");
        assert!(!said.contains("s3cret"), "{said}");
    }
}
