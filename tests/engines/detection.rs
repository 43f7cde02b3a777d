use inferry_testkit::Script;
use tonic::transport::{Identity, ServerTlsConfig};

use crate::*;

async fn assert_stops(flags: &[&str], words: &str) {
    let mut worker = Worker::spawn(flags).await;
    assert_eq!(worker.process.exit().await.code(), Some(1));
    assert!(worker.process.stderr().contains(words), "{}", worker.process.stderr());
}

#[tokio::test]
async fn the_address_alone_gives_the_name_the_context_and_one_fingerprint() {
    let mut fingerprints = Vec::new();
    let versioned = Server { weight_version: "step-9", ..Server::new(Protocol::SglangNative) };
    for server in Protocol::ALL.map(Server::new).into_iter().chain([versioned]) {
        let engine = Engine::start(server);
        let worker = Worker::start(&["--engine", &engine.url()]).await;
        let served = worker.bus.request("llm.v1.models", &json!({})).await;
        assert_eq!((&served["model"], &served["context_length"]), (&json!(MODEL), &json!(500)));
        assert!(worker.process.stderr().contains(engine.server.protocol.name()));
        fingerprints.push(served["fingerprint"].clone());
    }
    fingerprints.dedup();
    assert_eq!(fingerprints.len(), 2, "only a weight version changes it");
}

#[tokio::test]
async fn backend_picks_among_the_protocols_that_a_server_speaks() {
    let mut both = Server::new(Protocol::Trtllm).script();
    both.replies.extend(Server::new(Protocol::VllmSmg).script().replies);
    let engine =
        Engine { server: Server::new(Protocol::Trtllm), scripted: ScriptedEngine::start(both) };
    let worker = Worker::start(&["--engine", &engine.url(), "--backend", "trtllm"]).await;
    let _inbox = worker.stream(&json!({})).await;
    assert_eq!(engine.next_call().await.seen.prompt(), [97, 98, 99]);
    assert_stops(
        &["--engine", &engine.url(), "--backend", "sglang"],
        "none of sglang-smg, sglang-native",
    )
    .await;
}

#[tokio::test]
async fn a_server_that_does_not_fit_stops_the_start() {
    let plain = Engine::new(Protocol::SglangSmg);
    let of_vllm =
        |server: fn(Server) -> Server| Engine::start(server(Server::new(Protocol::VllmSmg)));
    let large = of_vllm(|server| Server { vocab_size: 32_000, ..server });
    let small = of_vllm(|server| Server { vocab_size: 100, ..server });
    let other = of_vllm(|server| Server { model: "other", ..server });
    let ([prefill, decode], [native, _]) =
        (pair(Protocol::SglangSmg), pair(Protocol::SglangNative));
    let trtllm = Engine::new(Protocol::Trtllm);
    for (servers, words) in [
        (vec![("--engine", &large)], "32000 ids and the tokenizer 258"),
        (vec![("--engine", &small)], "100 ids and the tokenizer 258"),
        (vec![("--engine", &plain), ("--engine", &other)], "set --model"),
        (vec![("--engine", &prefill)], "name it with --prefill"),
        (vec![("--engine", &decode)], "add its prefill server"),
        (vec![("--engine", &plain), ("--prefill", &prefill)], "--disaggregation-mode"),
        (vec![("--engine", &decode), ("--prefill", &native)], "prefill speaks sglang-native"),
        (vec![("--engine", &trtllm), ("--prefill", &trtllm)], "can't split"),
    ] {
        let flags: Vec<String> =
            servers.iter().map(|(flag, engine)| format!("{flag}={}", engine.url())).collect();
        assert_stops(&Vec::from_iter(flags.iter().map(String::as_str)), words).await;
    }
}

#[tokio::test]
async fn sglang_without_its_tokenizer_is_not_sent_what_needs_one() {
    for protocol in [Protocol::SglangSmg, Protocol::SglangNative] {
        let engine = Engine::start(Server { skips_tokenizer: true, ..Server::new(protocol) });
        let worker = Worker::start(&["--engine", &engine.url()]).await;
        for job in [json!({"regex": "a"}), json!({"min_tokens": 1})] {
            let error = worker.stream(&job).await.frame().await;
            assert!(
                error["code"] == 400
                    && error["message"].as_str().unwrap().contains("--skip-tokenizer-init")
            );
        }
    }
}

#[tokio::test]
async fn an_https_engine_is_trusted_only_with_its_ca() {
    let mut ca = rcgen::CertificateParams::default();
    ca.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    ca.distinguished_name.push(rcgen::DnType::CommonName, "test CA");
    let ca = rcgen::CertifiedIssuer::self_signed(ca, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = rcgen::CertificateParams::new(["127.0.0.1".to_owned()])
        .unwrap()
        .signed_by(&key, &ca)
        .unwrap();
    let ca_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&ca_file, ca.pem()).unwrap();

    let server = Server::new(Protocol::VllmSmg);
    let tls = Some(
        ServerTlsConfig::new().identity(Identity::from_pem(certificate.pem(), key.serialize_pem())),
    );
    let engine =
        Engine { scripted: ScriptedEngine::start(Script { tls, ..server.script() }), server };
    let url = engine.url().replace("http:", "https:");
    Worker::spawn(&["--engine", &url]).await.process.logged("UnknownIssuer").await;

    let worker =
        Worker::start(&["--engine", &url, "--engine-ca", ca_file.path().to_str().unwrap()]).await;
    let inbox = worker.stream(&json!({})).await;
    engine.next_call().await.answer(&[97], "stop", 0);
    assert_eq!(last_frame(inbox).await["type"], "done");
}
