//! A trace's way from a caller to the engine, and its spans at a collector.

use futures_util::TryStreamExt;
use inferry_client::Client;
use inferry_schemas::{Event, Job, TraceContext};
use inferry_testkit::dialect::Server;
use inferry_testkit::{Call, chunk, folder_of, spare_port};

use crate::*;

fn traced(bus: &Bus) -> Client {
    Client::new(bus.nats.clone()).with_trace(TraceContext::new(PARENT, Some("acme=7")))
}

fn context(call: &Call) -> [Option<&str>; 2] {
    ["traceparent", "tracestate"].map(|name| call.metadata.get(name)?.to_str().ok())
}

#[tokio::test]
async fn with_no_exporter_every_protocol_gets_the_callers_context_unchanged() {
    let tokenizer = folder_of(&Toy::byte_level(&[]).files());
    for protocol in inferry_engine::Protocol::ALL {
        let (bus, engine) =
            (Bus::start().await, ScriptedEngine::start(Server::new(protocol).script()));
        let flags = ["--engine", &engine.url(), "--tokenizer", tokenizer.path().to_str().unwrap()];
        let _worker = bus.worker(INFERRY, &flags).await;
        let _frames = traced(&bus).stream(MODEL, &Job::completion("abc")).await.unwrap();
        let call = engine.next_call().await;
        assert_eq!(context(&call), [Some(PARENT), Some("acme=7")], "{protocol:?}");
        let _inbox = stream(&bus, json!({})).await;
        assert_eq!(context(&engine.next_call().await), [None, None]);
    }
}

#[tokio::test]
async fn the_context_outlives_a_lost_worker_and_a_move() {
    let bus = Bus::start().await;
    let first = Node::start(&bus, &["--drain-timeout", "0"], &[]).await;
    let mut frames = traced(&bus).stream(MODEL, &Job::completion("abc")).await.unwrap();
    let call = first.engine.next_call().await;
    call.send(chunk(&[65]));
    while !matches!(frames.try_next().await.unwrap().unwrap().event, Event::Delta(_)) {}

    let mut second =
        Node::start(&bus, &[&METRICS[..], &["--max-concurrency", "1"]].concat(), &[]).await;
    first.worker.signal("TERM");
    let continued = second.engine.next_call().await;
    assert_eq!(continued.prompt(), [97, 98, 99, 65]);
    assert_eq!(context(&continued), [Some(PARENT), Some("acme=7")]);

    let port = Port::of(&mut second.worker).await;
    let _waiting = traced(&bus).stream(MODEL, &Job::completion("abc")).await.unwrap();
    port.shows(&[("jobs_waiting", 1)]).await;
    let third = Node::start(&bus, &[], &[]).await;
    // Held: a dropped call fails the job, which the client sends again, and which may move again.
    let moved = third.engine.next_call().await;
    assert_eq!(context(&moved), [Some(PARENT), Some("acme=7")]);
    port.shows(&[("moves_total", 1), ("jobs_waiting", 0), ("jobs_total", 0)]).await;
}

#[tokio::test]
async fn a_collector_that_is_down_or_hangs_holds_up_no_job_and_no_exit() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (hanging, down) = (silent.local_addr().unwrap().port(), spare_port());
    for (port, protocol) in [(hanging, "grpc"), (hanging, "http/protobuf"), (down, "grpc")] {
        let (bus, url) = (Bus::start().await, format!("http://127.0.0.1:{port}"));
        // The export outlasts the test's own patience, and the queue overflows at once.
        let timeout = if port == down { "100" } else { "1000000" };
        let variables = [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &*url),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_EXPORTER_OTLP_TIMEOUT", timeout),
            ("OTEL_EXPORTER_OTLP_HEADERS", "authorization=s3cret"),
            ("OTEL_BSP_MAX_QUEUE_SIZE", "4"),
            ("OTEL_BSP_SCHEDULE_DELAY", "1"),
        ];
        let mut node = Node::start(&bus, &["--log", "debug"], &variables).await;
        for _ in 0..10 {
            let mut inbox = stream(&bus, json!({})).await;
            node.engine.next_call().await.answer(&[Toy::EOS], "stop");
            assert_eq!(inbox.rest().await.pop().unwrap()["type"], "done");
        }
        if port == down {
            node.worker.logged("the trace collector takes no spans").await;
        }
        node.worker.signal("TERM");
        assert!(node.worker.exit().await.success());
        assert!(!node.worker.stderr().contains("s3cret"));
    }
}
