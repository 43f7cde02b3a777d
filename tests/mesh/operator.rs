//! `jobs`, `cancel` and `drain`, and who may use them.

use inferry_testkit::{Inbox, roles};

use crate::*;

#[tokio::test]
async fn an_operator_finds_and_cancels_jobs_and_drains_a_worker_and_no_caller_can() {
    let (folder, engine) =
        (tempfile::tempdir().unwrap(), PacedEngine::start(Duration::from_millis(20)));
    let server = roles::server(folder.path(), None, "").await;
    let spawn = |user: &str, line: &str| {
        let line = format!("{line} --nats {} {}", server.url(), roles::flags(user));
        Process::spawn(INFERRY, &Vec::from_iter(line.split(' ')))
    };
    let run = async |user: &str, line: &str| {
        let mut process = spawn(user, line);
        (process.exit().await.code().unwrap(), process.stdout() + &process.stderr())
    };
    let mut worker =
        spawn("worker", &format!("worker --engine {} --max-concurrency 1", engine.url()));
    let id = worker.logged_after("worker=\"").await;
    in_time("the worker", async { while run("operator", "jobs").await.0 != 0 {} }).await;

    let app = roles::log_in(async_nats::ConnectOptions::new(), "app")
        .connect(server.url())
        .await
        .unwrap();
    let job = |id: &str, stream: bool| {
        json!({"job_id": id, "prompt": "s3cret", "max_tokens": 99_999, "ignore_eos": true, "stream": stream}).to_string()
    };
    let mut runaway = Inbox::of(&app, "llm.v1.completion.story", job("runaway", true)).await;
    let control = runaway.frame().await["control"].take();
    runaway.frame().await;
    let mut queued = Inbox::of(&app, "llm.v1.completion.story", job("queued", false)).await;

    // A job is listed once it is parsed.
    let both = async {
        loop {
            let (_, listed) = run("operator", "jobs --json").await;
            if listed.lines().count() > 1 {
                return listed;
            }
        }
    };
    let listed = in_time("both jobs", both).await;
    let jobs =
        Vec::from_iter(listed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let fields = |job: &Value| {
        json!(["id", "tenant", "model", "worker", "state", "prompt_tokens"].map(|it| &job[it]))
    };
    assert_eq!(fields(&jobs[0]), json!(["runaway", "default", MODEL, id, "running", 6]));
    assert_eq!(fields(&jobs[1]), json!(["queued", "default", MODEL, id, "waiting", 0]));
    assert!(jobs.len() == 2 && jobs[0]["completion_tokens"].as_u64() > Some(0));
    let (shown, secret) =
        (run("operator", "jobs").await.1, control.as_str().unwrap().rsplit('.').next().unwrap());
    assert!(
        shown.contains("runaway")
            && [listed, shown].iter().all(|it| !it.contains("s3cret") && !it.contains(secret))
    );

    for user in ["app", "partner", "batch", "status"] {
        let lines = ["jobs".to_owned(), "cancel runaway".to_owned(), format!("drain {id}")];
        for (code, said) in
            futures_util::future::join_all(lines.iter().map(|line| run(user, line))).await
        {
            assert!(code == 1 && said.contains("no operator"), "{user}: {said}");
        }
    }
    for line in ["cancel nothing", "drain 12345678", "drain "] {
        let (code, said) = run("operator", line).await;
        assert!(code == 1 && said.contains("no worker"), "{line}: {said}");
    }
    assert_eq!(run("operator", "cancel queued").await.0, 0);
    assert_eq!(queued.frame().await["choices"][0]["finish_reason"], "cancelled");
    assert_eq!(run("operator", &format!("drain {}", &id[..8])).await.0, 0);
    worker.logged("draining").await;
    assert_eq!(run("operator", "cancel runaway").await.0, 0);
    assert_eq!(runaway.rest().await.pop().unwrap()["type"], "done");
    assert!(worker.exit().await.success());

    let log = worker.stderr();
    let line =
        log.lines().find(|line| line.contains("id=\"runaway\"") && line.contains("done")).unwrap();
    for field in [
        "tenant=\"default\"",
        "engine=\"http",
        "queue_ms=",
        "first_token_ms=",
        "finish_reason=\"cancelled\"",
    ] {
        assert!(line.contains(field), "{line}");
    }
}

#[tokio::test]
async fn a_worker_that_may_not_subscribe_to_its_jobs_is_not_ready() {
    let (folder, engine) = (tempfile::tempdir().unwrap(), PacedEngine::start(Duration::ZERO));
    let config = folder.path().join("nats.conf");
    let user = r#"{user: w, password: w, permissions: {subscribe: {deny: ["llm.v1.chat.story", "llm.ops.>"]}}}"#;
    std::fs::write(&config, format!("authorization {{ users: [{user}] }}\nno_auth_user: w"))
        .unwrap();
    let bus =
        Bus::on(NatsServer::start(None, &["--config", config.to_str().unwrap()]).await.unwrap())
            .await;
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    for (model, status) in [(MODEL, 503), ("other", 200)] {
        let port = spare_port();
        let mut worker =
            worker(&bus, &engine, &format!("--model {model} --metrics 127.0.0.1:{port}")).await;
        worker.logged("llm.ops").await;
        assert_eq!(
            client.get(format!("http://127.0.0.1:{port}/ready")).send().await.unwrap().status(),
            status
        );
        assert_eq!(worker.stderr().contains("llm.v1.chat.story"), status == 503);
        let ping = format!("$SRV.INFO.inferry.{}", worker.logged_after("worker=\"").await);
        assert_eq!(
            bus.request(&ping, &json!({})).await["endpoints"][0]["metadata"],
            json!({"model": model})
        );
    }
}
