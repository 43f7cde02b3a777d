//! Where a worker finds its model, and what it does when something is missing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use inferry_testkit::folder_of;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::*;

#[tokio::test]
async fn a_worker_waits_for_nats_and_then_for_its_engine() {
    let [nats, engine] = [(); 2].map(|()| spare_address());
    let flags =
        ["worker", "--nats", &format!("nats://{nats}"), "--engine", &format!("http://{engine}")];
    let mut worker = Process::spawn(INFERRY, &flags);

    worker.logged("waiting for NATS").await;
    let bus = Bus::on(NatsServer::start(Some(nats.port()), &[]).await.unwrap()).await;
    worker.logged("waiting for the engine").await;
    assert_eq!(
        bus.send(CHAT, "{}").await.message().await.status,
        Some(async_nats::StatusCode::NO_RESPONDERS)
    );

    let engine = ScriptedEngine::start_at(script(), engine);
    bus.reach(&mut worker).await;
    Fleet { bus, engine, worker }.assert_still_serves().await;
}

#[tokio::test]
async fn the_tokenizer_comes_from_a_folder_or_a_hub_id_that_a_flag_or_the_engine_names() {
    let folder = folder_of(&Toy::sentence_piece(&["▁"]).files());
    let folder = folder.path().to_str().unwrap();
    let (toy_ids, real_ids) = (vec![Toy::BOS, Toy::FIRST, 84, 104, 101], vec![504]);
    for (source, expected) in [(folder, toy_ids), (inferry_local::DEMO_MODEL, real_ids)] {
        let info = ModelInfo { vocab_size: 0, ..model_info() };
        let naming = Script::new(ModelInfo { tokenizer_path: source.into(), ..info.clone() });
        let with_its_own = Script { tokenizer: script().tokenizer, ..Script::new(info) };
        for (script, flags) in [(naming, &[][..]), (with_its_own, &["--tokenizer", source])] {
            let fleet = Fleet::on(Bus::start().await, script, flags).await;
            let _inbox = fleet.stream(json!({"prompt": "The"})).await;
            assert_eq!(fleet.engine.next_call().await.prompt(), expected);
        }
    }
}

#[tokio::test]
async fn a_template_file_replaces_the_models_own() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "Q: {{ messages[0].content }}").unwrap();
    let fleet = Fleet::start(&["--chat-template", file.path().to_str().unwrap()]).await;
    let _inbox = fleet.send(&json!({"messages": [{"role": "user", "content": "Hi"}]})).await;
    assert_eq!(fleet.engine.next_call().await.prompt(), ids("Q: Hi"));
}

#[tokio::test]
async fn a_wrong_set_up_stops_the_worker_with_advice() {
    let (bus, empty) = (Bus::start().await, tempfile::tempdir().unwrap());
    let engine = ScriptedEngine::start(Script::new(model_info()));
    let (nats, url) = (bus.server.url(), engine.url());
    for (flags, words) in [
        (&["--engine", "127.0.0.1:1"][..], "http://HOST:PORT"),
        (&["--engine", &url], "set --tokenizer"),
        (&["--engine", &url, "--tokenizer", "/no/such"], "neither a folder nor a hub id"),
        (
            &["--engine", &url, "--tokenizer", empty.path().to_str().unwrap()],
            "tokenizer.json: not found",
        ),
        (&["--engine", &url, "--chat-template", "/no/such"], "--chat-template"),
    ] {
        let mut worker = Process::spawn(INFERRY, &[&["worker", "--nats", &nats], flags].concat());
        assert_eq!(worker.exit().await.code(), Some(1));
        assert!(worker.stderr().contains(words), "{}", worker.stderr());
    }
}

#[tokio::test]
async fn a_password_in_the_url_is_used_and_never_shown() {
    let server = NatsServer::start(None, &["--user", "ann", "--pass", "s3cret/!"]).await.unwrap();
    let engine = ScriptedEngine::start(script());
    for (password, outcome) in [("s3cret%2F!", "worker="), ("s3cret", "authorization violation")] {
        let nats = format!("nats://ann:{password}@127.0.0.1:{}", server.port());
        let mut worker = Process::spawn(
            INFERRY,
            &["worker", "--nats", &nats, "--engine", &engine.url(), "--log", "debug"],
        );
        worker.logged(outcome).await;
        assert!(!worker.stderr().contains("s3cret"), "{}", worker.stderr());
    }
}

/// A hub that has the toy tokenizer at the revision `v2`, and answers 429 once `is_busy`.
async fn hub(is_busy: Arc<AtomicBool>) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let files = Toy::byte_level(&[]).files();
        while let Ok((socket, _)) = listener.accept().await {
            let mut lines = BufReader::new(socket).lines();
            let request = lines.next_line().await.unwrap().unwrap();
            while lines.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
            let name = request.split(' ').nth(1).unwrap().strip_prefix("/acme/toy/resolve/v2/");
            let (status, body) = match name.and_then(|name| files.get(name)) {
                _ if is_busy.load(SeqCst) => ("429 Busy\r\nretry-after: 0", &[][..]),
                Some(body) => ("200 OK", &body[..]),
                None => ("404 No\r\nx-error-code: EntryNotFound", &[][..]),
            };
            let (size, commit) = (body.len(), "a".repeat(40));
            let head = format!(
                "HTTP/1.1 {status}\r\ncontent-length: {size}\r\netag: \"{size}\"\r\n\
                 x-repo-commit: {commit}\r\nconnection: close\r\n\r\n"
            );
            let body = if request.starts_with("GET") { body } else { &[] };
            lines.get_mut().write_all(&[head.as_bytes(), body].concat()).await.unwrap();
        }
    });
    url
}

#[tokio::test]
async fn a_hub_id_may_name_a_revision_and_a_busy_hub_falls_back_to_the_cache() {
    let (bus, engine) = (Bus::start().await, ScriptedEngine::start(Script::new(model_info())));
    let (is_busy, home) = (Arc::<AtomicBool>::default(), tempfile::tempdir().unwrap());
    let url = hub(Arc::clone(&is_busy)).await;
    for (busy, outcome) in [(true, "did not give its"), (false, "worker="), (true, "worker=")] {
        is_busy.store(busy, SeqCst);
        let mut command = tokio::process::Command::new(INFERRY);
        command.env_clear().env("HF_ENDPOINT", &url).env("HF_HOME", home.path());
        command.args(["worker", "--nats", &bus.server.url(), "--engine", &engine.url()]);
        Process::from_command(command.args(["--tokenizer", "acme/toy@v2"])).logged(outcome).await;
    }
}
