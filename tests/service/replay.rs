//! `replay`, as a caller that knows only the protocol sees it.

use inferry_testkit::chunk;

use crate::*;

#[tokio::test]
async fn frames_come_again_from_any_seq_and_later_ones_go_there_alone() {
    let fleet = Fleet::start(&[]).await;
    let mut first = fleet.stream(json!({})).await;
    let call = fleet.engine.next_call().await;
    let mut frames = vec![first.frame().await];
    for id in ids("abc") {
        call.send(chunk(&[id]));
        frames.push(first.frame().await);
    }
    let start = frames[0].clone();

    let ping = fleet.replay(&start, 4).await.any_frame().await;
    assert_eq!(ping, json!({"type": "ping", "seq": 4, "control": start["control"]}));
    let mut second = fleet.replay(&start, 2).await;
    assert_eq!([second.frame().await, second.frame().await], frames[2..]);
    while first.unread().is_some() {}
    call.answer(&[Toy::EOS], "stop");
    frames.extend(second.rest().await);
    assert!(first.unread().is_none());

    for from in 0..frames.len() {
        assert_eq!(fleet.replay(&start, from as u64).await.rest().await, frames[from..]);
    }
    assert!(fleet.replay(&start, frames.len() as u64).await.message().await.payload.is_empty());

    fleet.holds_no("replay_bytes").await;
    let refusal = &fleet.replay(&start, 0).await.rest().await[0];
    assert_eq!((&refusal["code"], &refusal["retryable"]), (&json!(410), &json!(false)));
}

#[tokio::test]
async fn an_error_is_replayed_with_its_headers() {
    let fleet = Fleet::start(&[]).await;
    let mut inbox = fleet.stream(json!({})).await;
    drop(fleet.engine.next_call().await);
    let frames = inbox.rest().await;
    let message = fleet.replay(&frames[0], 1).await.message().await;
    assert_eq!(serde_json::from_slice::<Value>(&message.payload).unwrap(), frames[1]);
    assert_eq!(message.headers.unwrap().get("Nats-Service-Error-Code").unwrap().as_str(), "502");
}

#[tokio::test]
async fn past_the_budget_it_is_a_410_and_the_stream_stays_where_it_is() {
    let fleet = Fleet::start(&["--replay-job-mib", "1"]).await;
    let job = json!({"prompt": "x".repeat(4090), "echo": true, "n": 128, "max_tokens": 0});
    let mut inbox = fleet.stream(job).await;
    let frames = inbox.rest().await;
    assert_eq!(fleet.replay(&frames[0], 0).await.rest().await[0]["code"], 410);
    assert_eq!(fleet.replay(&frames[0], 150).await.rest().await, frames[150..]);
}

#[tokio::test]
async fn a_malformed_or_misaddressed_control_message_changes_nothing() {
    let fleet = Fleet::start(&[]).await;
    let mut inbox = fleet.stream(json!({})).await;
    let (call, start) = (fleet.engine.next_call().await, inbox.frame().await);
    let control = start["control"].as_str().unwrap();
    let mut ignored = Vec::new();
    for body in [
        json!({"op": "replay"}),
        json!({"op": "replay", "from": -1}),
        json!({"op": "replay", "from": "0"}),
        json!({"op": 7}),
        json!(["cancel"]),
        json!(null),
    ] {
        ignored.push(fleet.control(&start, body).await);
    }
    let replay = r#"{"op":"replay","from":0}"#;
    fleet.bus.nats.publish(control.to_owned(), replay.into()).await.unwrap();
    for reply in ["$JS.API.X", COMPLETION, "a.*"] {
        fleet.bus.nats.publish_with_reply(control.to_owned(), reply, replay.into()).await.unwrap();
    }
    let guess = fleet.bus.send(&format!("{control}0"), replay).await.rest().await;
    assert_eq!(column(&guess, "code"), json!([410]));
    assert_eq!(fleet.replay(&start, 2).await.rest().await[0]["param"], "from");

    call.answer(&[97, Toy::EOS], "stop");
    let frames = inbox.rest().await;
    assert_eq!(frames[frames.len() - 2]["finish_reason"], "stop");
    assert!(ignored.iter_mut().all(|inbox| inbox.unread().is_none()));
}
