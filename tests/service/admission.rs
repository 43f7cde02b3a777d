//! Slots, the queue and cancelling.

use inferry_testkit::chunk;

use crate::*;

#[tokio::test]
async fn max_concurrency_counts_calls_and_jobs_share_the_slots() {
    let fleet = Fleet::start(&["--max-concurrency", "2"]).await;
    let mut many = fleet.stream(json!({"n": 5, "seed": 0})).await;
    let (first, second) = (fleet.engine.next_call().await, fleet.engine.next_call().await);
    let (mut other, _) = fleet.queued(json!({"seed": 9})).await;
    assert!(fleet.engine.is_idle().await);

    // One slot stays taken, so the other goes to each waiter in turn.
    first.answer(&[97], "stop");
    for seed in [2, 9, 3, 4] {
        let call = fleet.engine.next_call().await;
        assert_eq!(call.params().seed, Some(seed));
        call.answer(&[97], "stop");
    }
    second.answer(&[97], "stop");
    assert_eq!(many.rest().await.last().unwrap()["usage"]["completion_tokens"], 5);
    assert_eq!(other.rest().await.last().unwrap()["type"], "done");
}

#[tokio::test]
async fn a_job_keeps_its_one_slot_for_all_its_choices() {
    let fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    let _many = fleet.stream(json!({"n": 2, "seed": 0})).await;
    let first = fleet.engine.next_call().await;
    let _other = fleet.queued(json!({"seed": 9})).await;
    first.answer(&[97], "stop");
    for seed in [1, 9] {
        let call = fleet.engine.next_call().await;
        assert_eq!(call.params().seed, Some(seed));
        call.answer(&[97], "stop");
    }
}

#[tokio::test]
async fn a_cancel_aborts_the_calls_and_finishes_every_open_choice() {
    let fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    let mut inbox = fleet.stream(json!({"n": 3, "stop": "bc"})).await;
    fleet.engine.next_call().await.answer(&[Toy::EOS], "stop");
    let call = fleet.engine.next_call().await;
    let start = inbox.frame().await;

    let control = start["control"].as_str().unwrap();
    for (subject, body) in
        [(control, "{"), (control, r#"{"op":"x"}"#), (&format!("{control}0"), r#"{"op":"cancel"}"#)]
    {
        fleet.bus.nats.publish(subject.to_owned(), body.to_owned().into()).await.unwrap();
    }
    fleet.bus.request("$SRV.PING", &json!({})).await;
    call.send(chunk(&ids("ab")));
    assert_eq!(inbox.frame().await["finish_reason"], "stop");
    assert_eq!(inbox.frame().await["text"], "a");

    fleet.cancel(&start).await;
    call.aborted().await;
    let frames = inbox.rest().await;
    assert_eq!(
        frames[..2],
        [
            json!({"type": "delta", "seq": 3, "index": 1, "text": "b", "finish_reason": "cancelled"}),
            json!({"type": "delta", "seq": 4, "index": 2, "finish_reason": "cancelled"}),
        ]
    );
    assert_eq!(frames[2]["usage"]["completion_tokens"], 3);
    fleet.assert_still_serves().await;
}

#[tokio::test]
async fn a_queued_job_can_be_cancelled_or_time_out_and_a_full_queue_is_a_429() {
    let fleet = Fleet::start(&["--max-concurrency", "1", "--max-queue", "1"]).await;
    let mut running = fleet.stream(json!({})).await;
    let call = fleet.engine.next_call().await;
    assert_eq!(
        column(&fleet.stream(json!({"timeout_ms": 50})).await.rest().await, "code"),
        json!([504])
    );

    let (mut waiting, ping) = fleet.queued(json!({})).await;
    let refusal = &fleet.stream(json!({})).await.rest().await[0];
    assert_eq!((&refusal["code"], &refusal["retryable"]), (&json!(429), &json!(true)));

    fleet.cancel(&ping).await;
    let frames = waiting.rest().await;
    assert_eq!(column(&frames, "type"), json!(["start", "delta", "done"]));
    assert_eq!(frames[1]["finish_reason"], "cancelled");
    call.answer(&[97], "stop");
    running.rest().await;
    fleet.assert_still_serves().await;
}

#[tokio::test]
async fn a_job_that_is_slow_to_prepare_holds_up_no_other() {
    // This template runs until its fuel is gone, which takes far longer than a small job.
    let template = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    let mut toy = Toy::byte_level(&[]);
    toy.config["chat_template"] = template.into();
    let script = Script { tokenizer: Some(toy.files()), ..script() };
    let fleet = Fleet::on(Bus::start().await, script, &[]).await;

    let mut slow =
        fleet.send(&json!({"messages": [{"role": "user", "content": "x".repeat(100_000)}]})).await;
    for _ in 0..3 {
        fleet.assert_still_serves().await;
    }
    assert!(slow.unread().is_none());
}

#[tokio::test]
async fn a_job_that_is_slow_to_prepare_lets_its_slot_go_and_gets_the_next() {
    let mut toy = Toy::byte_level(&[]);
    toy.config["chat_template"] =
        "{% for a in range(3500) %}{% for b in range(3500) %}{% endfor %}{% endfor %}slow".into();
    let script = Script { tokenizer: Some(toy.files()), ..script() };
    let fleet = Fleet::on(Bus::start().await, script, &["--max-concurrency", "1"]).await;

    let mut slow =
        fleet.send(&json!({"messages": [{"role": "user", "content": "x".repeat(20_000)}]})).await;
    fleet.assert_still_serves().await;
    let call = fleet.engine.next_call().await;
    assert_eq!(call.prompt(), ids("slow"));
    call.answer(&ids("ok"), "stop");
    assert_eq!(slow.frame().await["choices"][0]["text"], "ok");
}

#[tokio::test]
async fn a_body_of_many_small_values_waits_unparsed_and_runs_as_any_other() {
    let fleet = Fleet::start(&[]).await;
    let mut inbox = fleet.send(&json!({"prompt": "x", "metadata": vec![0; 50_000]})).await;
    fleet.engine.next_call().await.answer(&ids("ok"), "stop");
    let result = inbox.frame().await;
    assert!(
        result["choices"][0]["text"] == "ok" && result["id"].as_str().unwrap().starts_with("cmpl-")
    );
}
