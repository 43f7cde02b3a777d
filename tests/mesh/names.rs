//! Aliases, subject mappings, and a stream that records jobs.

use crate::*;

async fn served_by(gateway: &Gateway, model: &str, jobs: usize) -> Vec<Value> {
    let mut models = Vec::new();
    for _ in 0..jobs {
        let (status, mut answer) = gateway.complete(model, 1).await;
        assert_eq!(status, 200, "{answer}");
        models.push(answer["model"].take());
    }
    models
}

#[tokio::test]
async fn a_mapping_sends_a_tenth_to_a_canary_and_a_reload_rolls_that_back() {
    let (server, engine) =
        (Server::start("canary", "", "").await, PacedEngine::start(Duration::ZERO));
    let _workers = (
        worker(&server.bus, &engine, "--model old").await,
        worker(&server.bus, &engine, "--model new").await,
    );
    let gateway = Gateway::start(&server.bus, "").await;
    // Five standard deviations either way.
    let canaries = served_by(&gateway, "prod", 500).await.iter().filter(|it| **it == "new").count();
    assert!((17..=83).contains(&canaries), "{canaries}");
    let (status, ids) =
        gateway.send("/tokenize", Some(json!({"model": "prod", "prompt": "Hi"}))).await;
    assert!(status == 200 && ids["count"] == 2, "{ids}");

    let path = server.folder.path().join("nats.conf");
    let config = std::fs::read_to_string(&path).unwrap().replace("90%", "100%");
    std::fs::write(
        &path,
        Vec::from_iter(config.lines().filter(|it| !it.contains(".new"))).join("\n"),
    )
    .unwrap();
    server.signal("HUP");
    let rolled_back =
        async { while served_by(&gateway, "prod", 200).await.contains(&json!("new")) {} };
    in_time("the roll-back", rolled_back).await;
}

#[tokio::test]
async fn an_answer_under_an_alias_goes_on_at_its_own_model() {
    let bus = Bus::on(NatsServer::with_jetstream(None).await.unwrap()).await;
    let engines = [(); 3].map(|()| PacedEngine::start(Duration::from_millis(20)));
    let first = worker(&bus, &engines[0], "--model old --alias prod").await;
    let gateway = Gateway::start(&bus, "").await;
    assert_eq!(gateway.send("/tokenize", Some(json!({"prompt": "Hi"}))).await.0, 200);
    let swap = async {
        engines[0].until(|calls| calls.open == 1).await;
        let others = (
            worker(&bus, &engines[1], "--model old").await,
            worker(&bus, &engines[2], "--model new --alias prod").await,
        );
        first.signal("KILL");
        others
    };
    let ((status, answer), _others) = tokio::join!(gateway.complete("prod", 400), swap);
    assert_eq!(
        (status, &answer["model"], &answer["continuations"]),
        (200, &json!("old"), &json!(1))
    );
    assert_eq!(engines[2].calls().opened, 0);
    assert_eq!(gateway.models().await, json!(["new", "old", "prod"]));

    let job = json!({"model": "prod", "prompt": "Hi", "max_tokens": 1});
    assert_eq!(bus.request("llm.v1.completion.prod", &job).await["model"], "new");
    let input = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&input, "prompt\na\n").unwrap();
    let run =
        format!("batch run {} --model prod --set max_tokens=1 --output -", input.path().display());
    assert!(inferry(&bus, &run).await.1.contains(r#""model":"new""#));
}

#[tokio::test]
async fn jobs_for_a_mapped_name_go_around_a_paused_worker_if_they_may() {
    let narrow = r#"authorization { users: [{user: w, password: w, permissions: {subscribe: {deny: "llm.v1.*.new.*"}}}] }
        no_auth_user: w"#;
    for permissions in ["", narrow] {
        let mappings = r#"mappings { "llm.v1.*.old": "llm.v1.{{wildcard(1)}}.new" }"#;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{mappings}\n{permissions}")).unwrap();
        let server = NatsServer::start(None, &["--config", file.path().to_str().unwrap()]).await;
        let (bus, engine) = (Bus::on(server.unwrap()).await, PacedEngine::start(Duration::ZERO));
        let paused = worker(&bus, &engine, "--model new").await;
        let _others = (
            worker(&bus, &engine, "--model new").await,
            worker(&bus, &engine, "--model old").await,
        );
        let client = inferry_client::Client::connect(&bus.server.url()).await.unwrap();
        let mut job = inferry_client::schemas::Job::completion("Hi");
        job.max_tokens = Some(1);
        let mut direct = bus.nats.subscribe("llm.v1.completion.new.*").await.unwrap();
        let some = async || {
            let answers =
                futures_util::future::join_all((0..20).map(|_| client.answer("old", &job)));
            answers.await.into_iter().for_each(|answer| assert_eq!(answer.unwrap().model, "new"));
        };
        some().await;
        paused.signal("STOP");
        if permissions.is_empty() {
            some().await;
            in_time("a detour", futures_util::StreamExt::next(&mut direct)).await.unwrap();
        } else {
            let resume = async {
                tokio::time::sleep(Duration::from_secs(5)).await;
                paused.signal("CONT");
            };
            tokio::join!(some(), resume);
        }
        some().await;
    }
}

#[tokio::test]
async fn a_stream_that_records_the_jobs_is_not_taken_for_a_worker() {
    let (bus, engine) = (
        Bus::on(NatsServer::with_jetstream(None).await.unwrap()).await,
        PacedEngine::start(Duration::ZERO),
    );
    let config = json!({"name": "AUDIT", "subjects": ["llm.v1.>"]});
    assert!(bus.request("$JS.API.STREAM.CREATE.AUDIT", &config).await["error"].is_null());
    let (_worker, gateway) = (worker(&bus, &engine, "").await, Gateway::start(&bus, "").await);
    let long =
        json!({"model": MODEL, "prompt": "Hi", "max_tokens": 1, "user": "x".repeat(3 << 20)});
    assert_eq!(gateway.send("/v1/completions", Some(long)).await.0, 200);
    assert_eq!(gateway.send("/tokenize", Some(json!({"prompt": "Hi"}))).await.1["count"], 2);
    assert_eq!(
        (gateway.models().await, gateway.complete("stroy", 1).await.0),
        (json!([MODEL]), 404)
    );
    assert!(inferry(&bus, "ask Hi").await.1.starts_with("Once"));
}
