//! An answer comes from one set of weights.

use crate::*;

async fn fingerprint(worker: &Worker) -> Value {
    worker.bus.request("llm.v1.models", &json!({})).await["fingerprint"].take()
}

#[tokio::test]
async fn the_checkpoint_is_in_the_fingerprint_unless_a_revision_replaces_it() {
    for protocol in Protocol::ALL {
        let mut found = Vec::new();
        for flags in [&["--model", MODEL][..], &["--model", MODEL, "--revision", "1"]] {
            for checkpoint in ["/run/a", "/run/a/", "/run/b"] {
                let engine = Engine::start(Server { checkpoint, ..Server::new(protocol) });
                let worker = Worker::start(&[flags, &["--engine", &engine.url()]].concat()).await;
                found.push(fingerprint(&worker).await);
            }
        }
        let runs = Vec::from_iter(found.chunk_by(|a, b| a == b).map(<[_]>::len));
        assert_eq!(runs, [2, 1, 3], "{protocol:?}");
    }
}

#[tokio::test]
async fn a_job_with_the_fingerprint_that_names_no_checkpoint_is_served() {
    let nameless = Engine::start(Server { checkpoint: "", ..Server::new(Protocol::VllmSmg) });
    let older = fingerprint(&Worker::start(&["--engine", &nameless.url()]).await).await;
    let engine = Engine::new(Protocol::VllmSmg);
    let worker = Worker::start(&["--engine", &engine.url()]).await;
    assert_ne!(fingerprint(&worker).await, older);
    assert_eq!(worker.stream(&json!({"fingerprint": older})).await.frame().await["type"], "start");
}

#[tokio::test]
async fn new_weights_end_the_running_answers_and_are_then_served_under_a_new_fingerprint() {
    type Change = fn(Server) -> Server;
    let cases: [(_, Change); 4] = [
        (Protocol::VllmSmg, |it| Server { checkpoint: "other", ..it }),
        (Protocol::SglangSmg, |it| Server { checkpoint: "other", ..it }),
        (Protocol::SglangNative, |it| Server { weight_version: "2", ..it }),
        (Protocol::VllmNative, |it| Server { weight_version: "2", ..it }),
    ];
    let check = async |(protocol, change): (_, Change)| {
        let engine = Engine::new(protocol);
        let mut worker = Worker::start(&["--engine", &engine.url()]).await;
        let (mut inbox, open) = (worker.stream(&json!({})).await, engine.next_call().await);
        open.begin(&[97]);
        let old = inbox.frame().await["fingerprint"].take();
        engine.scripted.set_script(change(engine.server.clone()).script());
        assert_eq!(last_frame(inbox).await["retryable"], true);

        worker.process.logged_times("worker=", 2).await;
        let is_served = async || worker.bus.nats.request("llm.v1.models", "".into()).await.is_ok();
        inferry_testkit::in_time("the new worker", async { while !is_served().await {} }).await;
        assert_eq!(worker.stream(&json!({"fingerprint": old})).await.frame().await["code"], 409);
        let start = worker.stream(&json!({})).await.frame().await;
        assert!(start["type"] == "start" && start["fingerprint"] != old, "{start}");
        worker.process.signal("TERM");
        engine.next_call().await.answer(&[97], "stop", 0);
        assert!(worker.process.exit().await.success());
    };
    futures_util::future::join_all(cases.map(check)).await;
}

#[tokio::test]
async fn an_engine_whose_weights_differ_from_the_first_ones_gets_no_call() {
    let first = Engine::new(Protocol::VllmSmg);
    let other = Engine::start(Server { checkpoint: "other", ..Server::new(Protocol::SglangSmg) });
    let mut worker = Worker::start(&["--engine", &first.url(), "--engine", &other.url()]).await;
    worker.process.logged("set --revision").await;
    let (_inbox, mut open) = (worker.stream(&json!({"n": 4})).await, Vec::new());
    for _ in 0..4 {
        open.push(first.next_call().await);
    }
}

#[tokio::test]
async fn no_revision_makes_a_base_model_pass_for_an_adapter() {
    let servers =
        [Some("tuned"), None].map(|lora| Server { lora, ..Server::new(Protocol::VllmNative) });
    let engines = servers.map(Engine::start);
    let urls = engines.each_ref().map(Engine::url).join(",");
    let mut worker =
        Worker::start(&["--engine", &urls, "--model", "tuned", "--revision", "1"]).await;
    worker.process.logged("has the LoRA adapter").await;
}

#[tokio::test]
async fn prefill_servers_may_have_the_model_at_a_path_of_their_own() {
    let prefill = Engine::start(Server { checkpoint: "/mnt/x", ..Server::new(Protocol::VllmSmg) });
    let decode = Engine::new(Protocol::VllmSmg);
    let worker = Worker::start(&["--engine", &decode.url(), "--prefill", &prefill.url()]).await;
    assert_eq!(worker.stream(&json!({})).await.frame().await["type"], "start");
}

#[tokio::test]
async fn a_lora_adapter_answers_under_its_name_or_the_log_says_that_the_base_model_does() {
    let mut fingerprints = Vec::new();
    for (protocol, lora, selected) in [
        (Protocol::VllmNative, "tuned", json!("tuned")),
        (Protocol::VllmNative, "other", json!("")),
        (Protocol::SglangSmg, "tuned", Value::Null),
    ] {
        let engine = Engine::start(Server { lora: Some(lora), ..Server::new(protocol) });
        let worker = Worker::start(&["--engine", &engine.url(), "--model", "tuned"]).await;
        let _inbox = worker.bus.send("llm.v1.completion.tuned", r#"{"prompt":"x"}"#).await;
        assert_eq!(engine.next_call().await.seen.0["lora"], selected);
        assert_eq!(worker.process.stderr().contains("the base model"), selected != "tuned");
        fingerprints.push(fingerprint(&worker).await);
    }
    assert!(fingerprints[0] != fingerprints[1] && fingerprints[1] == fingerprints[2]);
}
