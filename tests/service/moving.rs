//! Jobs that wait at one worker while another has a free slot.

use crate::*;

const ONE_SLOT: [&str; 2] = ["--max-concurrency", "1"];

#[tokio::test]
async fn waiting_jobs_move_in_order_and_keep_their_control_subject() {
    let fleet = Fleet::start(&ONE_SLOT).await;
    let _running = fleet.stream(json!({})).await;
    let _call = fleet.engine.next_call().await;
    let (_, ping) = fleet.queued(json!({"seed": 1})).await;
    let mut first = fleet.replay(&ping, 0).await;
    let mut whole = fleet.send(&json!({"prompt": "x", "seed": 2})).await;
    let (mut last, _) = fleet.queued(json!({"seed": 3})).await;

    let (engine, _worker) = fleet.add_worker(&ONE_SLOT).await;
    let (call, start) = (engine.next_call().await, first.frame().await);
    assert_eq!(call.params().seed, Some(1));
    assert_ne!(start["control"], ping["control"]);
    let mut first = fleet.replay(&ping, 0).await;
    assert_eq!(first.frame().await, start);
    fleet.cancel(&ping).await;
    assert_eq!(first.rest().await[0]["finish_reason"], "cancelled");

    for seed in [2, 3] {
        let call = engine.next_call().await;
        assert_eq!(call.params().seed, Some(seed));
        call.answer(&ids("ok"), "stop");
    }
    assert_eq!(whole.frame().await["choices"][0]["text"], "ok");
    assert_eq!(last.rest().await[0]["worker"], start["worker"]);
    assert!(fleet.engine.is_idle().await);
}

#[tokio::test]
async fn a_job_keeps_its_encoding_its_size_and_its_time_limit() {
    let fleet = Fleet::on(bus_with_config("max_payload: 16384").await, script(), &ONE_SLOT).await;
    let _running = fleet.stream(json!({})).await;
    let _call = fleet.engine.next_call().await;
    let mut job = inferry_schemas::Job::completion("x");
    job.other.insert("user".into(), "u".repeat(100_000).into());
    let client = fleet.client().with_encoding(inferry_schemas::Encoding::Bincode);
    let large = client.stream(MODEL, &job).await.unwrap();
    let (mut limited, _) = fleet.queued(json!({"timeout_ms": 60_000, "seed": 1})).await;

    let (engine, mut worker) = fleet.add_worker(&[]).await;
    for _ in 0..2 {
        engine.next_call().await.answer(&ids("ok"), "stop");
    }
    assert_eq!(large.answer().await.unwrap().choices[0].text, "ok");
    assert_eq!(limited.rest().await.last().unwrap()["type"], "done");
    // Both had waited for the first ping, and their age came with them.
    assert!(worker.logged_after(" ms=").await.parse::<u32>().unwrap() >= 900);
}

#[tokio::test]
async fn a_worker_with_no_engine_passes_every_job_on_even_to_a_busy_peer() {
    let mut fleet = Fleet::start(&[]).await;
    let (engine, _worker) = fleet.add_worker(&ONE_SLOT).await;
    drop(std::mem::replace(&mut fleet.engine, engine));
    fleet.worker.logged("engine out of service").await;

    let mut running = fleet.stream(json!({})).await;
    let call = fleet.engine.next_call().await;
    let mut inboxes = Vec::new();
    for _ in 0..20 {
        inboxes.push(fleet.stream(json!({})).await);
    }
    for inbox in &mut inboxes {
        assert_eq!(inbox.any_frame().await["type"], "ping");
    }
    call.answer(&[97], "stop");
    for _ in 0..20 {
        fleet.engine.next_call().await.answer(&[97], "stop");
    }
    for inbox in inboxes.iter_mut().chain([&mut running]) {
        assert_eq!(inbox.rest().await.last().unwrap()["type"], "done");
    }
}

#[tokio::test]
async fn a_full_queue_is_no_429_while_a_peer_has_a_slot() {
    let fleet = Fleet::start(&["--max-concurrency", "1", "--max-queue", "0"]).await;
    let _running = fleet.stream(json!({})).await;
    let _call = fleet.engine.next_call().await;
    let (engine, _worker) = fleet.add_worker(&[]).await;
    for _ in 0..12 {
        let mut inbox = fleet.stream(json!({})).await;
        assert_eq!(inbox.frame().await["type"], "start");
        engine.next_call().await.answer(&[97], "stop");
    }
}

#[tokio::test]
async fn a_caller_cannot_name_a_reply_address_in_a_header() {
    let fleet = Fleet::start(&[]).await;
    let mut stolen = fleet.bus.nats.subscribe("stolen").await.unwrap();
    let mut headers = async_nats::HeaderMap::new();
    headers.insert("Inferry-Reply-To", "stolen");
    headers.insert("Inferry-Kind", "completion");
    let reply = fleet.bus.nats.request_with_headers(COMPLETION, headers, "{".into()).await.unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&reply.payload).unwrap()["code"], 400);
    fleet.bus.nats.publish("stolen", "first".into()).await.unwrap();
    assert_eq!(futures_util::StreamExt::next(&mut stolen).await.unwrap().payload, "first");
}

#[tokio::test]
async fn many_jobs_move_at_once_and_a_pinned_one_waits_for_its_fingerprint() {
    let fleet = Fleet::start(&ONE_SLOT).await;
    let mut running = fleet.stream(json!({})).await;
    let (call, start) = (fleet.engine.next_call().await, running.frame().await);
    let (mut pinned, _) = fleet.queued(json!({"fingerprint": start["fingerprint"]})).await;
    let mut others = Vec::new();
    for _ in 0..30 {
        others.push(fleet.stream(json!({})).await);
    }
    let (_engine, _worker) = fleet.add_worker(&["--revision", "2"]).await;
    for inbox in &mut others {
        assert_ne!(inbox.frame().await["fingerprint"], start["fingerprint"]);
    }
    call.answer(&[97], "stop");
    assert_eq!(pinned.frame().await["worker"], start["worker"]);
}
