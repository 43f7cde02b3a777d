//! `inferry doctor`.

use inferry_local::NatsServer;
use inferry_testkit::{PacedEngine, folder_of, spare_port};

use crate::collector::Collector;
use crate::*;

async fn doctor(flags: &[&str]) -> (i32, String) {
    let mut doctor = inferry(&[&["doctor"], flags].concat(), &[]);
    (doctor.exit().await.code().unwrap(), doctor.stdout() + &doctor.stderr())
}

/// Each finding is a verdict, a check and some of its line's words.
#[track_caller]
fn assert_finds((code, report): &(i32, String), findings: &[(&str, &str, &str)]) {
    for (verdict, check, words) in findings {
        let start = format!("{verdict:<4}  {check} ");
        let has = report.lines().any(|line| line.starts_with(&start) && line.contains(words));
        assert!(has, "no {start}…{words} in\n{report}");
    }
    let failures = findings.iter().filter(|(verdict, ..)| *verdict == "FAIL").count();
    assert_eq!(report.matches("FAIL").count(), failures, "{report}");
    assert_eq!(*code, i32::from(failures > 0), "{report}");
    assert!(!report.contains("s3cret"), "{report}");
}

async fn server(config: &str) -> NatsServer {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config).unwrap();
    NatsServer::start(None, &["--config", file.path().to_str().unwrap()]).await.unwrap()
}

#[tokio::test]
async fn the_workers_own_user_passes_every_check() {
    let site = Site::start().await;
    let outcome = site.run("worker", "doctor", &["--engine", &site.engine.url()]).await;
    assert_finds(
        &outcome,
        &[
            ("ok", "NATS", "logged in"),
            ("ok", "max_payload", "1048576"),
            ("ok", "engine", "speaks vllm-smg and serves story"),
            ("ok", "permissions", ""),
            ("ok", "JetStream", ""),
            ("ok", "tokenizer", "from the engine"),
            ("ok", "template", "hermes"),
            ("ok", "job", "said \"Once"),
        ],
    );
    assert_eq!(site.engine.calls().opened, 1);

    let outcome = site.run("app", "doctor", &["--engine", &site.engine.url()]).await;
    assert_finds(
        &outcome,
        &[
            ("FAIL", "permissions", "subscribe to $SRV.>, llm.peer.v1.>, llm.v1.>"),
            ("FAIL", "permissions", "publish on llm.peer.v1.>"),
            ("warn", "permissions", "_INBOX.>, _R_.>"),
            ("warn", "JetStream", "$JS.API"),
            ("skip", "job", ""),
        ],
    );
}

#[tokio::test]
async fn beside_a_running_worker_it_runs_its_own_job_and_no_other() {
    let bus = Bus::start().await;
    let (node, engine) = (Node::start(&bus, &[], &[]).await, ScriptedEngine::start(script()));
    let flags = ["--nats", &bus.server.url(), "--engine", &engine.url(), "--max-queue", "9"];
    let (outcome, ()) = tokio::join!(doctor(&flags), async {
        let own = engine.next_call().await;
        for _ in 0..20 {
            let mut inbox = stream(&bus, json!({})).await;
            let call = node.engine.next_call().await;
            assert_eq!(call.prompt(), [97, 98, 99]);
            call.answer(&[Toy::EOS], "stop");
            inbox.rest().await;
        }
        own.answer(&[72, 105, Toy::EOS], "stop");
    });
    assert_finds(&outcome, &[("ok", "job", "said \"Hi\""), ("warn", "JetStream", "--jetstream")]);
}

#[tokio::test]
async fn with_nothing_up_it_still_checks_the_files() {
    let [nats, engine] = ["nats", "http"].map(|it| format!("{it}://127.0.0.1:{}", spare_port()));
    let down = [("FAIL", "NATS", "start nats-server"), ("FAIL", "engine", "start the engine")];
    let toy = folder_of(&Toy::byte_level(&[]).files());
    let file = |name, text| {
        std::fs::write(toy.path().join(name), text).unwrap();
        toy.path().join(name).to_str().unwrap().to_owned()
    };
    let (broken, refusing) = (file("a", "{% if %}"), file("b", "{{ raise_exception('no') }}"));
    let toy = toy.path().to_str().unwrap();
    for (flags, finding) in [
        (&[][..], ("skip", "tokenizer", "--tokenizer")),
        (&["--tokenizer", toy], ("ok", "template", "renders")),
        (&["--tokenizer", "/no/such"], ("FAIL", "tokenizer", "neither a folder")),
        (
            &["--tokenizer", toy, "--chat-template", &broken],
            ("FAIL", "template", "unexpected end of block (line 1)"),
        ),
        (&["--tokenizer", toy, "--chat-template", &refusing], ("FAIL", "template", "mend it")),
    ] {
        let outcome = doctor(&[&["--nats", &nats, "--engine", &engine], flags].concat()).await;
        assert_finds(&outcome, &[down[0], down[1], finding, ("skip", "job", "")]);
    }
}

#[tokio::test]
async fn each_fault_of_the_server_comes_with_its_remedy() {
    let engine = PacedEngine::start(Duration::ZERO);
    let user = |permissions| {
        format!(
            "authorization {{users: [{{user: a, password: s3cret, permissions {{{permissions}}}}}]}}"
        )
    };
    let only_in_groups = r#"subscribe: ["llm.v1.*.* inferry", "llm.v1.*.*.*", "llm.v1.models", "llm.peer.>", "llm.ops.>", "$SRV.>", "_INBOX.>"]"#;
    for (config, finding) in [
        ("authorization {user: a, password: other}".into(), ("FAIL", "NATS", "--nats-user")),
        ("max_payload: 4096".into(), ("FAIL", "max_payload", "set max_payload")),
        ("max_payload: 65536".into(), ("warn", "max_payload", "streamed")),
        (user(r#"subscribe {deny: "llm.v1.chat.story"}"#), ("FAIL", "permissions", "llm.v1.>")),
        (user(r#"subscribe {deny: "_INBOX.>"}"#), ("FAIL", "permissions", "--nats-inbox-prefix")),
        (user(r#"subscribe {deny: "llm.ops.>"}"#), ("warn", "permissions", "llm.ops.v1.*")),
        (user(only_in_groups), ("ok", "permissions", "")),
    ] {
        let server = server(&config).await;
        let nats = server.url().replace("//", "//a:s3cret@");
        assert_finds(&doctor(&["--nats", &nats, "--engine", &engine.url()]).await, &[finding]);
    }
}

#[tokio::test]
async fn it_tries_the_metrics_port_and_the_collector_where_they_are_set() {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::ZERO));
    let (up, down) =
        (Collector::default().http_url().await, format!("http://127.0.0.1:{}", spare_port()));
    let taken = engine.address().to_string();
    let flags =
        ["doctor", "--nats", &bus.server.url(), "--engine", &engine.url(), "--metrics", &taken];
    for (url, finding) in [
        (&*up, ("ok", "traces", "")),
        (&down, ("warn", "traces", "OTEL_")),
        (&down.replace("//", "//a:s3cret@"), ("FAIL", "traces", "must look like")),
    ] {
        let variables =
            [("OTEL_EXPORTER_OTLP_ENDPOINT", url), ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=s3cret")];
        let mut doctor = inferry(&flags, &variables);
        let outcome = (doctor.exit().await.code().unwrap(), doctor.stdout() + &doctor.stderr());
        assert_finds(&outcome, &[("warn", "metrics", "is taken"), finding]);
    }
}

#[tokio::test]
async fn each_fault_of_an_engine_comes_with_its_remedy() {
    let bus = Bus::start().await;
    let small = folder_of(&Toy::byte_level(&[]).files());
    let large = ModelInfo { max_context_length: 99, vocab_size: 99_999, ..ModelInfo::default() };
    let named = ["--model", "m", "--tokenizer", small.path().to_str().unwrap()];
    for (script, flags, finding) in [
        (Script::of("another/Service"), &[][..], ("FAIL", "engine", "--backend")),
        (Script { tokenizer: None, ..script() }, &[], ("FAIL", "tokenizer", "set --tokenizer")),
        (Script::new(large), &named, ("FAIL", "engine", "the model's own")),
        (script(), &["--engine-timeout", "1"], ("FAIL", "job", "the engine's log")),
    ] {
        let engine = ScriptedEngine::start(script);
        let own = ["--nats", &bus.server.url(), "--engine", &engine.url()];
        assert_finds(&doctor(&[&own, flags].concat()).await, &[finding]);
    }
}
