//! A worker's `--metrics` port.

use inferry_local::NatsServer;
use inferry_proto::smg::Health;
use inferry_proto::vllm_smg::Complete;
use inferry_proto::vllm_smg::generate_response::Response;
use inferry_testkit::{chunk, spare_port};
use tokio::net::TcpStream;

use crate::*;

#[tokio::test]
async fn a_worker_lives_from_its_start_and_is_ready_only_while_it_can_serve() {
    let (nats, engine) = (spare_port(), format!("127.0.0.1:{}", spare_port()));
    let urls = [format!("nats://127.0.0.1:{nats}"), format!("http://{engine}")];
    let flags = ["worker", "--nats", &urls[0], "--engine", &urls[1]];
    let mut worker = inferry(&[&flags[..], &METRICS].concat(), &[]);
    let port = Port::of(&mut worker).await;
    assert_eq!(port.get("/health").await.0, 200);
    assert_eq!(port.get("/ready").await, (503, "starting\n".into()));
    assert_eq!((port.sum("ready").await, port.get("/other").await.0), (Some(0.0), 404));

    let start_nats =
        async || eventually("NATS", async || NatsServer::start(Some(nats), &[]).await.ok()).await;
    let server = start_nats().await;
    worker.logged("waiting for the engine").await;
    assert_eq!(port.get("/ready").await.0, 503);
    let engine = ScriptedEngine::start_at(script(), engine.parse().unwrap());
    port.until_ready_says(200, "ok").await;
    port.shows(&[("ready", 1), ("engine_up", 1), ("nats_connected", 1)]).await;

    drop(server);
    port.until_ready_says(503, "no NATS server").await;
    let bus = Bus::on(start_nats().await).await;
    bus.reach(&mut worker).await;
    engine.set_script(script().with("vllm.grpc.engine.VllmEngine/HealthCheck", &Health::default()));
    port.until_ready_says(503, "no healthy engine").await;
    port.shows(&[("ready", 0), ("engine_up", 0)]).await;
    engine.set_script(script());
    port.until_ready_says(200, "ok").await;

    let _running = (stream(&bus, json!({})).await, engine.next_call().await);
    worker.signal("TERM");
    port.until_ready_says(503, "draining").await;
    assert_eq!(port.get("/health").await.0, 200);
}

#[tokio::test]
async fn jobs_and_tokens_are_counted_as_they_go() {
    let bus = Bus::start().await;
    let mut node =
        Node::start(&bus, &[&METRICS[..], &["--max-concurrency", "1"]].concat(), &[]).await;
    let port = Port::of(&mut node.worker).await;

    let mut first = stream(&bus, json!({})).await;
    let (start, call) = (first.frame().await, node.engine.next_call().await);
    let mut second = stream(&bus, json!({"resume": [{"index": 0, "token_ids": [65]}]})).await;
    for ids in [&[65][..], &[66, 67]] {
        call.send(chunk(ids));
        first.frame().await;
    }
    port.shows(&[
        ("jobs_waiting", 1),
        ("jobs_running", 1),
        ("slots", 1),
        ("slots_busy", 1),
        ("engine_calls", 1),
        (r#"completion_tokens_total model="acme/Toy-2.5""#, 3),
        ("time_to_first_token_seconds_count", 1),
        ("time_between_tokens_seconds_count", 1),
        ("jobs_total", 0),
    ])
    .await;

    let control = |frame: &Value, body: Value| {
        let (bus, subject) = (&bus, frame["control"].as_str().unwrap().to_owned());
        async move { bus.send(&subject, body.to_string()).await }
    };
    let mut first = control(&start, json!({"op": "replay", "from": 0})).await;
    first.frame().await;
    control(&start, json!({"op": "replay", "from": 99})).await.frame().await;
    call.send(chunk(&[Toy::EOS]));
    let finish_reason = "stop".into();
    call.send(Response::Complete(Complete {
        finish_reason,
        cached_tokens: 2,
        ..Complete::default()
    }));
    first.rest().await;

    let (start, _call) = (second.frame().await, node.engine.next_call().await);
    control(&start, json!({"op": "cancel"})).await;
    second.rest().await;
    stream(&bus, json!({"n": 0})).await.rest().await;
    let mut broken = stream(&bus, json!({})).await;
    drop(node.engine.next_call().await);
    broken.rest().await;

    port.shows(&[
        (r#"jobs_total kind="completion" outcome="done" code="200""#, 1),
        (r#"jobs_total outcome="cancelled""#, 1),
        (r#"jobs_total outcome="invalid_job" code="400""#, 1),
        (r#"jobs_total outcome="engine_failed" code="502""#, 1),
        ("jobs_total", 4),
        ("prompt_tokens_total", 6),
        ("cached_tokens_total", 2),
        ("completion_tokens_total", 4),
        ("continuations_total", 1),
        (r#"replays_total outcome="served""#, 1),
        (r#"replays_total outcome="refused""#, 1),
        ("queue_time_seconds_count", 3),
        ("jobs_waiting", 0),
        ("jobs_running", 0),
        ("slots_busy", 0),
    ])
    .await;
}

#[tokio::test]
async fn a_models_name_stays_one_label_and_idle_connections_keep_no_scrape_out() {
    let bus = Bus::start().await;
    let flags = [&METRICS[..], &["--model", "a\"} 1\nb\\"]].concat();
    let mut node = Node::start(&bus, &flags, &[]).await;
    let port = Port::of(&mut node.worker).await;
    let mut idle = Vec::new();
    for _ in 0..100 {
        idle.push(TcpStream::connect(&port.0).await.unwrap());
    }
    let text = port.get("/metrics").await.1;
    assert!(text.contains(r#"inferry_slots{model="a\"} 1\nb\\"} 256"#), "{text}");
    assert!(text.lines().all(|line| line.starts_with("inferry_") || line.starts_with("# ")));
}
