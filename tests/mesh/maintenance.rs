//! Restarts under load, and a fleet with no worker.

use crate::*;

#[tokio::test]
async fn every_server_and_worker_restarts_and_the_model_is_swapped_and_no_request_fails() {
    let ports = [(); 3].map(|()| spare_port());
    let routes = ports.map(|port| format!("nats://127.0.0.1:{port}"));
    let mut servers = Vec::new();
    for (name, port) in ports.iter().enumerate() {
        let variables =
            format!("NAME: n{name}\nROUTE_LISTEN: \"127.0.0.1:{port}\"\nROUTES: {routes:?}");
        servers.push(Server::start("cluster", &variables, "").await);
    }
    let (old, new) = (
        PacedEngine::start(Duration::from_millis(5)),
        PacedEngine::start(Duration::from_millis(5)),
    );
    let mut workers = Vec::new();
    for server in &servers[1..] {
        let mut worker = worker(&server.bus, &old, "--model old --alias prod").await;
        servers[0].bus.reach(&mut worker).await;
        workers.push(worker);
    }
    let gateway = Gateway::start(&servers[0].bus, "").await;
    let load = Load::start(&gateway, "prod", 8, 20);

    for _ in 0..3 {
        load.more(20).await;
        let Server { bus, folder } = servers.remove(0);
        let (port, id) = (bus.server.port(), bus.server.process_id().unwrap());
        signal(id, "USR2");
        // Its port closes at once, so only the end of this connection shows its own.
        let closed = async {
            while bus.nats.connection_state() == async_nats::connection::State::Connected
                && bus.nats.server_info().port == port
            {
                load.more(1).await;
            }
        };
        in_time("the server's end", closed).await;
        drop(bus);
        servers.push(Server::on(port, folder).await);
    }
    for log in workers.iter().map(Process::stderr) {
        assert!(log.contains("lame duck"), "{log}");
    }
    for (engine, flags) in [(&old, "--model old --alias prod"), (&new, "--model new --alias prod")]
    {
        for _ in 0..2 {
            load.more(20).await;
            let mut stopped = workers.remove(0);
            stopped.signal("TERM");
            assert!(stopped.exit().await.success());
            workers.push(worker(&servers[0].bus, engine, flags).await);
        }
    }
    load.more(20).await;
    let answers = load.finish().await;
    assert_eq!([&answers[0]["model"], &answers[answers.len() - 1]["model"]], ["old", "new"]);
}

#[tokio::test]
async fn a_lame_duck_is_left_before_it_closes() {
    let ports = [(); 2].map(|()| spare_port());
    let routes = ports.map(|port| format!("nats://127.0.0.1:{port}"));
    let mut servers = Vec::new();
    for (name, port) in ports.iter().enumerate() {
        let variables =
            format!("NAME: n{name}\nROUTE_LISTEN: \"127.0.0.1:{port}\"\nROUTES: {routes:?}");
        let patient = "lame_duck_grace_period: \"5m\"\nlame_duck_duration: \"6m\"";
        servers.push(Server::start("cluster", &variables, patient).await);
    }
    let engine = PacedEngine::start(Duration::ZERO);
    let mut worker = worker(&servers[0].bus, &engine, "").await;
    servers[1].bus.reach(&mut worker).await;
    let client = inferry_client::Client::connect(&servers[0].bus.server.url()).await.unwrap();
    servers[0].signal("USR2");
    let moved = async {
        while client.nats().server_info().server_name != "n1" {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    in_time("the client's move", moved).await;
    worker.logged("NATS: disconnected").await;
}

#[tokio::test]
async fn a_model_that_was_just_served_is_waited_for_and_a_misspelt_one_is_not() {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::ZERO));
    let (mut first, gateway) = (worker(&bus, &engine, "").await, Gateway::start(&bus, "").await);
    let (status, body) = gateway.complete("stroy", 1).await;
    assert!(
        status == 404 && body["error"]["message"].as_str().unwrap().contains(r#"["story"]"#),
        "{body}"
    );
    assert!(inferry(&bus, "ask --model stroy Hi").await.1.contains("story"));

    assert_eq!(gateway.complete(MODEL, 1).await.0, 200);
    first.signal("TERM");
    first.exit().await;
    assert_eq!(gateway.complete(MODEL, 1).await.0, 503);
    let (answer, _second) = tokio::join!(gateway.complete(MODEL, 1), worker(&bus, &engine, ""));
    assert_eq!(answer.0, 200);
}

#[tokio::test]
async fn a_held_models_jobs_and_rows_are_counted_until_a_worker_comes() {
    let bus = Bus::on(NatsServer::with_jetstream(None).await.unwrap()).await;
    let metrics = format!("127.0.0.1:{}", spare_port());
    let gateway = Gateway::start(&bus, &format!("--hold-model story --metrics {metrics}")).await;
    let shows = async |line: &str| {
        let scrape = async || {
            gateway
                .client
                .get(format!("http://{metrics}/metrics"))
                .send()
                .await
                .unwrap()
                .text()
                .await
        };
        in_time(line, async { while !scrape().await.unwrap().contains(line) {} }).await;
    };
    assert_eq!(
        (gateway.models().await, gateway.complete("other", 1).await.0),
        (json!([MODEL]), 404)
    );
    let input = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&input, "prompt\na\nb\nc\n").unwrap();
    let submit =
        format!("batch submit {} --model story --if-unserved wait", input.path().display());
    assert_eq!(inferry(&bus, &submit).await.0, 0);

    let engine = PacedEngine::start(Duration::ZERO);
    let scale_up = async {
        shows("inferry_gateway_jobs_waiting{model=\"story\"} 2\n").await;
        shows("inferry_gateway_batch_backlog_rows{model=\"story\"} 3\n").await;
        worker(&bus, &engine, "").await
    };
    let (first, second, _worker) =
        tokio::join!(gateway.complete(MODEL, 1), gateway.complete(MODEL, 1), scale_up);
    assert_eq!([first.0, second.0], [200, 200]);
    shows("inferry_gateway_jobs_waiting{model=\"story\"} 0\n").await;
    shows("inferry_gateway_batch_backlog_rows{model=\"story\"} 0\n").await;

    let brief = Gateway::start(&bus, "--hold-model cold --hold-timeout 1").await;
    assert_eq!(brief.complete("cold", 1).await.0, 503);
}
