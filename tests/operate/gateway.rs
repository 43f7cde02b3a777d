//! The gateway's metrics and probes, and a trace through all three hops.

use inferry_testkit::{chunk, spare_port};

use crate::collector::Collector;
use crate::*;

pub struct Gateway {
    pub process: Process,
    pub port: Port,
    url: String,
}

impl Gateway {
    async fn spawn(nats: &str, variables: &[(&str, &str)]) -> Self {
        let flags =
            ["gateway", "--nats", nats, "--listen", "127.0.0.1:0", "--log", "inferry=debug"];
        let mut process = inferry(&[&flags[..], &METRICS].concat(), variables);
        let url = process.logged_after("listening at ").await;
        Self { port: Port::of(&mut process).await, process, url }
    }

    pub async fn start(bus: &Bus, variables: &[(&str, &str)]) -> Self {
        let gateway = Self::spawn(&bus.server.url(), variables).await;
        gateway.port.until_ready_says(200, "ok").await;
        gateway
    }

    pub fn chat(&self, model: &str) -> reqwest::RequestBuilder {
        let messages = json!([{"role": "user", "content": "my diary"}]);
        let body = json!({"model": model, "messages": messages, "stream": true, "max_tokens": 9});
        self.port.1.post(format!("{}/v1/chat/completions", self.url)).body(body.to_string())
    }
}

fn assert_has(span: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&span[key], value, "{key} of {span:#}");
    }
}

#[tokio::test]
async fn one_trace_runs_through_the_gateway_the_worker_and_the_engine() {
    let (bus, collector) = (Bus::start().await, Collector::default());
    let (grpc, http) = (collector.grpc_url().await, collector.http_url().await);
    let both = [("OTEL_BSP_SCHEDULE_DELAY", "20"), ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=s3cret")];
    let by_grpc = [
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", &*grpc),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
    ];
    let by_http = [("OTEL_EXPORTER_OTLP_ENDPOINT", &*http), ("OTEL_SERVICE_NAME", "front")];
    let mut node = Node::start(&bus, &[], &[&both[..], &by_grpc].concat()).await;
    let mut gateway = Gateway::start(&bus, &[both, by_http].concat()).await;
    let ask = async |parent: &str| {
        let request = gateway.chat(MODEL).header("traceparent", parent);
        let request = request.header("tracestate", "a=1").header("tracestate", "b=2");
        (request.send().await.unwrap(), node.engine.next_call().await)
    };

    let unsampled = format!("00-{}-00f067aa0ba902b7-00", "7".repeat(32));
    let (response, call) = ask(&unsampled).await;
    let passed_on = call.metadata.get("traceparent").unwrap().to_str().unwrap();
    assert!(passed_on.starts_with(&unsampled[..36]) && passed_on.ends_with("-00"));
    call.answer(&[Toy::EOS], "stop");
    response.text().await.unwrap();

    let (response, call) = ask(PARENT).await;
    let (metadata, prompt_tokens) = (call.metadata.clone(), call.prompt().len());
    call.answer(&[72, 105, Toy::EOS], "stop");
    let events = response.text().await.unwrap();

    let caller = json!({"trace": TRACE_ID, "id": "00f067aa0ba902b7"});
    let request = collector.child(&caller, "POST /v1/chat/completions").await;
    let job = collector.child(&request, &format!("chat {MODEL}")).await;
    let call = collector.child(&job, "generate").await;
    collector.child(&job, "prepare").await;
    collector.child(&job, "queue").await;
    let at_engine = format!("00-{TRACE_ID}-{}-01", call["id"].as_str().unwrap());
    assert_eq!(metadata.get("traceparent").unwrap(), &at_engine);
    assert_eq!(metadata.get("tracestate").unwrap(), "a=1,b=2");

    assert_has(&request, json!({"service.name": "front", "http.response.status_code": 200}));
    assert_has(
        &call,
        json!({"kind": "SPAN_KIND_CLIENT", "server.port": node.engine.address.port()}),
    );
    let expected = json!({
        "service.name": "inferry-worker",
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": MODEL,
        "gen_ai.request.max_tokens": 9,
        "gen_ai.response.id": request["gen_ai.response.id"],
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": prompt_tokens,
        "gen_ai.usage.output_tokens": 3,
        "failed": false,
    });
    assert_has(&job, expected);
    assert!(events.contains(job["gen_ai.response.id"].as_str().unwrap()));
    let spans = collector.spans();
    assert!(spans.len() == 5 && !json!(spans).to_string().contains("diary"), "{spans:#?}");

    // With no parent a trace begins here, and a failure marks it.
    let mut inbox = stream(&bus, json!({})).await;
    node.engine.next_call().await.fail(tonic::Status::internal("my diary"));
    inbox.rest().await;
    let is_root = |span: &Value| span["parent"] == "";
    let job = eventually("a root", async || collector.spans().into_iter().find(is_root)).await;
    let failed = json!({"failed": true, "error.type": "engine_failed"});
    assert_has(&job, failed.clone());
    assert_has(&collector.child(&job, "generate").await, failed);
    gateway.process.logged(TRACE_ID).await;
    node.worker.logged(TRACE_ID).await;
}

#[tokio::test]
async fn requests_are_counted_under_no_name_that_a_caller_made_up() {
    let bus = Bus::start().await;
    let (node, gateway) = (Node::start(&bus, &[], &[]).await, Gateway::start(&bus, &[]).await);
    assert_eq!(gateway.chat("made-up").send().await.unwrap().status(), 404);
    for path in ["/made-up", "/v1/models/made-up", "/health"] {
        http().get(format!("{}{path}", gateway.url)).send().await.unwrap();
    }
    let response = gateway.chat(MODEL).header("traceparent", PARENT).send().await.unwrap();
    let call = node.engine.next_call().await;
    assert_eq!(call.metadata.get("traceparent").unwrap(), PARENT);
    call.answer(&[72, 105, Toy::EOS], "stop");
    response.text().await.unwrap();

    let response = gateway.chat(MODEL).send().await.unwrap();
    let call = node.engine.next_call().await;
    gateway.port.shows(&[("gateway_requests_open", 1)]).await;
    drop(response);
    call.send(chunk(&[72]));
    call.aborted().await;
    let expected = [
        (r#"gateway_requests_total model="" outcome="model_not_found" code="404""#, 2),
        (r#"gateway_requests_total model="acme/Toy-2.5" outcome="done""#, 1),
        (r#"gateway_requests_total outcome="hung_up""#, 1),
        ("gateway_requests_total", 5),
        ("gateway_requests_open", 0),
        ("gateway_completion_tokens_total", 3),
        ("gateway_time_per_token_seconds_count", 1),
    ];
    gateway.port.shows(&expected).await;
    assert!(!gateway.port.get("/metrics").await.1.contains("made-up"));

    let _open = gateway.chat(MODEL).send().await.unwrap();
    gateway.process.signal("TERM");
    gateway.port.until_ready_says(503, "draining").await;
}

#[tokio::test]
async fn a_gateway_without_nats_lives_and_is_not_ready() {
    let gateway = Gateway::spawn(&format!("nats://127.0.0.1:{}", spare_port()), &[]).await;
    gateway.port.until_ready_says(503, "no NATS server").await;
    assert_eq!(gateway.port.get("/health").await.0, 200);
}
