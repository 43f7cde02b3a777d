//! Engines, workers, NATS servers and clients that fail.

use async_nats::Subscriber;
use futures_util::StreamExt;
use inferry_local::NatsServer;
use inferry_testkit::{restart, spare_port};

use crate::*;

/// The stream must end with an error whose message has `cause`, and have no ordinary end.
async fn assert_fails(path: &str, response: Response, cause: &str) {
    let events = events(response).await;
    let last = events.last().unwrap();
    assert!(last["error"]["message"].as_str().is_some_and(|it| it.contains(cause)), "{events:?}");
    assert_eq!(last["type"] == "error", path == MESSAGES);
    assert!(column(&events, "/choices/0/finish_reason").is_empty());
    assert!(column(&events, "/delta/stop_reason").is_empty() && !events.contains(&json!("[DONE]")));
}

pub async fn tap(fleet: &Fleet, subject: &'static str) -> Subscriber {
    let tap = fleet.bus.nats.subscribe(subject).await.unwrap();
    // Once this is answered, the server has the subscription.
    fleet.bus.request("$SRV.PING", &json!({})).await;
    tap
}

pub async fn overhear(tap: &mut Subscriber, text: &str) {
    while !String::from_utf8_lossy(&in_time(text, tap.next()).await.unwrap().payload).contains(text)
    {
    }
}

#[tokio::test]
async fn an_id_that_cannot_be_decoded_is_an_error_event_or_a_502() {
    let fleet = Fleet::start(&[]).await;
    let babble = async {
        loop {
            garble(fleet.engine.next_call().await);
        }
    };
    let check = async {
        for path in ROUTES {
            assert_fails(path, fleet.gateway.post(path, json!({"stream": true})).await, "999999")
                .await;
            let (status, body) = fleet.gateway.ask(path, json!({})).await;
            assert!(status == 502 && body["error"]["message"].to_string().contains("999999"));
        }
    };
    tokio::select! { () = babble => {}, () = check => {} }
}

#[tokio::test]
async fn an_engine_stream_with_no_finish_reason_is_never_a_stop() {
    let fleet = Fleet::start(&[]).await;
    let fall_silent = async {
        loop {
            let call = fleet.engine.next_call().await;
            if !prompt_of(&call).ends_with("ab") {
                call.send(chunk(&ids("ab")));
            }
        }
    };
    let check = async {
        for path in ROUTES {
            assert_fails(path, fleet.gateway.post(path, json!({"stream": true})).await, "finish")
                .await;
        }
    };
    tokio::select! { () = fall_silent => {}, () = check => {} }
}

#[tokio::test]
async fn a_client_that_hangs_up_aborts_every_engine_call() {
    let fleet = Fleet::start(&[]).await;
    for stream in [false, true] {
        let mut controls = tap(&fleet, "llm.v1.control.>").await;
        let socket = fleet.gateway.raw_post(CHAT, json!({"n": 4, "stream": stream})).await;
        let mut calls = Vec::new();
        for _ in 0..4 {
            calls.push(fleet.engine.next_call().await);
        }
        drop(socket);
        // A lapsed lease would abort them too, but later.
        overhear(&mut controls, "cancel").await;
        for call in calls {
            call.aborted().await;
        }
    }
}

#[tokio::test]
async fn a_client_that_stops_reading_is_dropped_while_others_are_served() {
    let toy = Toy::byte_level(&[&[b'a'; 8192]]);
    let fleet = Fleet::with(engine(&toy, 1 << 20), &[], &["--client-timeout", "2"]).await;
    let fields = json!({"stream": true, "max_tokens": 100_000});
    let _stalled = fleet.gateway.raw_post(COMPLETIONS, fields).await;
    let call = fleet.engine.next_call().await;
    // 10 MiB, which is more than the sockets between us hold.
    (0..1280).for_each(|_| call.send(chunk(&[Toy::FIRST])));
    assert_eq!(fleet.answered(CHAT, json!({}), "ok").await.0.status(), 200);
    call.aborted().await;
}

#[tokio::test]
async fn a_whole_answer_under_a_constraint_goes_on_at_another_worker() {
    let mut fleet = Fleet::start(&[]).await;
    let mut frames = tap(&fleet, "_INBOX.>").await;
    let response = fleet.gateway.post(COMPLETIONS, json!({"regex": "[a-z]+"}));
    let call = fleet.engine.next_call().await;
    call.send(chunk(&ids("lost")));
    overhear(&mut frames, "lost").await;
    drop(frames);
    fleet.replace_worker().await;
    send_text(fleet.engine.next_call().await, "found");
    assert_eq!(whole(response.await).await.1["choices"][0]["text"], "lostfound");
}

#[tokio::test]
async fn a_paused_worker_is_waited_for() {
    let fleet = Fleet::start(&[]).await;
    let mut jobs = tap(&fleet, "llm.v1.chat.>").await;
    fleet.worker.signal("STOP");
    let response = fleet.gateway.post(CHAT, json!({}));
    for _ in 0..2 {
        overhear(&mut jobs, "messages").await;
    }
    fleet.worker.signal("CONT");
    let serve = async {
        loop {
            send_text(fleet.engine.next_call().await, "ok");
        }
    };
    tokio::select! { () = serve => {}, response = response => assert_eq!(response.status(), 200) }
}

#[tokio::test]
async fn a_time_limit_counts_from_the_request_however_often_the_job_is_sent() {
    let fleet = Fleet::start(&[]).await;
    let mut jobs = tap(&fleet, "llm.v1.chat.>").await;
    fleet.worker.signal("STOP");
    let response = fleet.gateway.post(CHAT, json!({"timeout_ms": 5000}));
    let mut limit = async || {
        let job = in_time("the job", jobs.next()).await.unwrap();
        serde_json::from_slice::<Value>(&job.payload).unwrap()["timeout_ms"].as_u64().unwrap()
    };
    assert!(limit().await == 5000 && limit().await <= 2000);
    fleet.worker.signal("CONT");
    let (status, body) = whole(response.await).await;
    assert_eq!((status, &body["error"]["param"]), (504, &json!("timeout_ms")));
}

#[tokio::test]
async fn without_nats_it_is_alive_but_not_ready_and_a_restart_is_ridden_out() {
    let port = spare_port();
    let mut gateway = Gateway::spawn(&format!("nats://127.0.0.1:{port}"), &[]).await;
    let assert_away = async |gateway: &Gateway| {
        for (path, status) in [("/health", 200), ("/ready", 503), ("/v1/models", 503)] {
            assert_eq!(gateway.get(path).await.0, status, "{path}");
        }
        for response in ROUTES.map(|path| gateway.post(path, json!({"stream": true}))) {
            let (status, body) = whole(response.await).await;
            assert!(
                status == 503 && body["error"]["message"].to_string().contains("NATS"),
                "{body}"
            );
        }
    };
    assert_away(&gateway).await;

    let bus = Bus::on(NatsServer::start(Some(port), &[]).await.unwrap()).await;
    let engine = engine(&story::tokenizer(), CONTEXT);
    let _worker = bus.worker(INFERRY, &["--engine", &engine.url()]).await;
    gateway.process.logged("ready").await;
    assert_eq!(gateway.get("/ready").await.0, 200);

    let server = restart(bus.server, &[]).await;
    let response = gateway.post(CHAT, json!({}));
    send_text(engine.next_call().await, "ok");
    assert_eq!(response.await.status(), 200);

    drop(server);
    in_time("the outage", async { while gateway.get("/ready").await.0 == 200 {} }).await;
    assert_away(&gateway).await;
}
