//! The client crate, when a worker, an engine, a server or a frame is lost.

use std::time::Duration;

use async_nats::{Message, Subscriber};
use futures_util::{StreamExt, TryStreamExt};
use inferry_client::{Error, Frames};
use inferry_schemas::{Event, FinishReason, Frame, Job};
use inferry_testkit::{Call, chunk, in_time};
use tonic::Status;

use crate::*;

fn job(fields: Value) -> Job {
    serde_json::from_value(merged(json!({"prompt": "x", "max_tokens": 25}), &fields)).unwrap()
}

/// Has the engine send `text`, and reads until the reader has its ids.
async fn send_text(call: &Call, text: &[u8], frames: &mut Frames, read: &mut Vec<Frame>) {
    call.send(chunk(&text.iter().copied().map(u32::from).collect::<Vec<_>>()));
    loop {
        read.push(frames.try_next().await.unwrap().unwrap());
        if matches!(read.last().unwrap().event, Event::Delta(_)) {
            return;
        }
    }
}

/// The text of a whole stream, which must be well formed.
async fn text_of(mut read: Vec<Frame>, frames: Frames) -> String {
    read.extend(in_time("the rest", frames.try_collect::<Vec<_>>()).await.unwrap());
    assert!(read.iter().map(|frame| frame.seq).eq(0..read.len() as u64));
    let (mut text, mut tokens) = (String::new(), 0);
    for frame in read {
        match frame.event {
            Event::Start(_) => assert_eq!(frame.seq, 0),
            Event::Delta(delta) => {
                (text, tokens) = (text + &delta.text, tokens + delta.token_ids.len() as u64);
            }
            Event::Done(done) => {
                assert_eq!((done.usage.prompt_tokens, done.usage.completion_tokens), (1, tokens));
            }
            event => panic!("{event:?}"),
        }
    }
    text
}

#[tokio::test]
async fn an_answer_outlives_a_killed_a_paused_and_a_stopping_worker_and_its_engine() {
    let fleet = Fleet::start(&["--drain-timeout", "0"]).await;
    let job = job(json!({"stop": "ñ!", "min_tokens": 3}));
    let (mut frames, mut read) = (fleet.client().stream(MODEL, &job).await.unwrap(), Vec::new());
    let mut call = fleet.engine.next_call().await;
    let (mut workers, mut sampled) = (vec![fleet.worker], b"x".to_vec());
    for (text, signal) in [(&b"a\xc3"[..], "KILL"), (b"\xb1", "TERM"), (b"b\xc3\xb1", "STOP")] {
        send_text(&call, text, &mut frames, &mut read).await;
        workers.last().unwrap().signal(signal);
        let flags = ["--engine", &fleet.engine.url(), "--drain-timeout", "0"];
        workers.push(fleet.bus.worker(INFERRY, &flags).await);

        call = fleet.engine.next_call().await;
        sampled.extend(text);
        assert!(call.prompt().iter().copied().eq(sampled.iter().copied().map(u32::from)));
        let earlier = sampled.len() as u32 - 1;
        assert_eq!(call.params().max_tokens, Some(25 - earlier));
        assert_eq!(call.params().min_tokens, 3u32.saturating_sub(earlier));
    }
    workers.remove(2);
    call.fail(Status::unavailable("gone"));
    fleet.engine.next_call().await.answer(&ids("!?"), "length");
    assert_eq!(text_of(read, frames).await, "añb");
}

#[tokio::test]
async fn a_nats_restart_costs_no_engine_call_even_under_a_constraint() {
    let mut fleet = Fleet::on(Bus::restartable().await, script(), &[]).await;
    let job = job(json!({"regex": "[a-z]+"}));
    let (mut frames, mut read) = (fleet.client().stream(MODEL, &job).await.unwrap(), Vec::new());
    let call = fleet.engine.next_call().await;
    send_text(&call, b"ab", &mut frames, &mut read).await;

    let (port, nats) = (fleet.bus.server.port(), fleet.bus.nats);
    drop(fleet.bus.server);
    call.send(chunk(&ids("cd")));
    fleet.worker.logged("NATS: disconnected").await;
    call.answer(&ids("ef"), "stop");
    let _server = inferry_testkit::start_on(port, &[]).await;
    assert_eq!(text_of(read, frames).await, "abcdef");
    assert!(fleet.engine.is_idle().await);
    drop(nats);
}

#[tokio::test]
async fn a_job_under_an_unreadable_grammar_starts_again_only_if_its_reader_has_seen_no_token() {
    let fleet = Fleet::start(&[]).await;
    let job = job(json!({"ebnf": "root ::= [a-z]+"}));
    let fail_after = async |text| {
        let call = fleet.engine.next_call().await;
        assert_eq!(call.prompt(), ids("x"));
        call.send(chunk(&ids(text)));
        call.fail(Status::unavailable("gone"));
    };
    let engine = async {
        fail_after("ab").await;
        fleet.engine.next_call().await.answer(&ids("cd"), "stop");
    };
    let client = fleet.client();
    let answer = tokio::join!(client.answer(MODEL, &job), engine).0.unwrap();
    assert_eq!((answer.choices[0].text.as_str(), answer.usage.completion_tokens), ("cd", 2));
    assert!(answer.id.starts_with("cmpl-"));

    let frames = client.stream(MODEL, &job).await.unwrap();
    fail_after("").await;
    fail_after("ab").await;
    let items: Vec<_> = frames.collect().await;
    assert!(matches!(&items[..], [Ok(_), Ok(_), Err(Error::Job(error))] if error.code == 503));
    fleet.assert_still_serves().await;
}

#[tokio::test]
async fn a_job_that_kills_engines_is_given_up_but_a_busy_engine_is_waited_for() {
    let fleet = Fleet::start(&[]).await;
    for (fields, calls) in
        [(json!({}), &["a", "", "", ""]), (json!({"ebnf": "root ::= [a]+"}), &["a"; 4])]
    {
        let engine = async {
            for _ in 0..4 {
                fleet.engine.next_call().await.fail(Status::resource_exhausted("full"));
            }
            for text in calls {
                let call = fleet.engine.next_call().await;
                call.send(chunk(&ids(text)));
                call.fail(Status::unavailable("gone"));
            }
        };
        let (client, job) = (fleet.client(), job(fields));
        let (outcome, ()) = tokio::join!(in_time("the end", client.answer(MODEL, &job)), engine);
        assert!(matches!(outcome, Err(Error::Job(error)) if error.code == 503));
        fleet.assert_still_serves().await;
    }
}

#[tokio::test]
async fn two_fingerprints_are_never_joined() {
    let mut fleet = Fleet::start(&["--drain-timeout", "0"]).await;
    let client = fleet.client().with_patience(Duration::from_secs(1));
    let mut frames = client.stream(MODEL, &job(json!({}))).await.unwrap();
    let call = fleet.engine.next_call().await;
    send_text(&call, b"a", &mut frames, &mut Vec::new()).await;
    let (upgraded, _worker) = fleet.add_worker(&["--revision", "2"]).await;
    fleet.worker.signal("TERM");
    assert!(matches!(frames.try_next().await, Err(Error::Job(error)) if error.code == 409));
    assert!(upgraded.is_idle().await && fleet.worker.exit().await.success());
}

#[tokio::test]
async fn a_stalled_reader_costs_nothing_and_loses_nothing() {
    let fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    let fields =
        json!({"prompt": vec!["y".repeat(4000); 6], "n": 100, "echo": true, "max_tokens": 1});
    let stalled = fleet.client().stream(MODEL, &job(fields)).await.unwrap();
    let Fleet { bus, engine, mut worker } = fleet;
    let answer_calls = async |count: usize| {
        for _ in 0..count {
            engine.next_call().await.answer(&[97], "length");
        }
        std::future::pending::<()>().await;
    };
    // The last call gets no answer, so only the worker can end the job.
    tokio::select! { () = worker.logged("code=408") => {}, () = answer_calls(599) => {} }
    let engine_runs = answer_calls(usize::MAX);
    let reader = async {
        let other = Client::new(bus.nats.clone()).answer(MODEL, &job(json!({}))).await.unwrap();
        assert_eq!(other.choices[0].text, "a");
        stalled.answer().await.unwrap()
    };
    let answer = tokio::select! { answer = reader => answer, () = engine_runs => unreachable!() };
    assert_eq!((answer.choices.len(), answer.usage.completion_tokens), (600, 600));
    for choice in answer.choices {
        let prompt = choice.prompt.unwrap();
        assert_eq!((prompt.text.len(), prompt.token_ids.len()), (4000, 4000));
        assert_eq!((choice.text.as_str(), choice.finish_reason), ("a", Some(FinishReason::Length)));
    }
}

#[tokio::test]
async fn a_quiet_job_outlasts_its_lease() {
    let fleet = Fleet::start(&[]).await;
    let frames = fleet.client().stream(MODEL, &job(json!({"lease_ms": 1500}))).await.unwrap();
    let call = fleet.engine.next_call().await;
    // Another job's timeout is the clock.
    fleet.stream(json!({"timeout_ms": 4000})).await.rest().await;
    call.answer(&[97], "stop");
    assert_eq!(text_of(Vec::new(), frames).await, "a");
}

/// A worker whose every frame the test writes.
struct Puppet {
    bus: Bus,
    inbox: Subscriber,
}

impl Puppet {
    async fn start(job: &Job) -> (Self, Frames) {
        let bus = Bus::start().await;
        let inbox = bus.nats.subscribe("llm.v1.>").await.unwrap();
        let frames = Client::new(bus.nats.clone()).stream(MODEL, job).await.unwrap();
        (Self { bus, inbox }, frames)
    }

    /// Answers the next message that is no `renew`, and returns its body.
    async fn answer(&mut self, frames: &[Value]) -> Value {
        loop {
            let Message { payload, reply, .. } =
                in_time("the client", self.inbox.next()).await.unwrap();
            let body: Value = serde_json::from_slice(&payload).unwrap();
            if body["op"] != "renew" {
                for frame in frames {
                    let frame = frame.to_string().into();
                    self.bus.nats.publish(reply.clone().unwrap(), frame).await.unwrap();
                }
                return body;
            }
        }
    }
}

fn start() -> Value {
    json!({"type": "start", "seq": 0, "id": "id", "fingerprint": "fp", "control": "llm.v1.control.w.s"})
}

#[tokio::test]
async fn a_gap_is_replayed_and_a_duplicate_is_dropped_and_an_unknown_frame_counts() {
    let (mut worker, frames) = Puppet::start(&job(json!({}))).await;
    let delta = |seq| json!({"type": "delta", "seq": seq, "index": 0, "token_ids": [seq]});
    worker
        .answer(&[start(), json!({"type": "novel", "seq": 1}), delta(2), delta(2), delta(5)])
        .await;
    let ping = json!({"type": "ping", "seq": 5, "control": "llm.v1.control.w.s"});
    assert_eq!(worker.answer(&[delta(3), ping]).await, json!({"op": "replay", "from": 3}));
    let done = json!({"type": "done", "seq": 6, "usage": {}});
    assert_eq!(worker.answer(&[delta(3), delta(4), delta(5), done]).await["from"], 4);
    assert_eq!(frames.answer().await.unwrap().choices[0].token_ids, [2, 3, 4, 5]);
}

#[tokio::test]
async fn too_late_for_a_replay_the_job_is_cancelled_and_goes_on_within_a_prompt() {
    let (mut worker, frames) = Puppet::start(&job(json!({"timeout_ms": 99_000}))).await;
    let prompt = |seq, index, text: &str, more| json!({"type": "prompt", "seq": seq, "index": index, "text": text, "token_ids": ids(text), "more": more});
    let end =
        |seq, index| json!({"type": "delta", "seq": seq, "index": index, "finish_reason": "stop"});
    let first =
        [prompt(1, 0, "a", false), end(2, 0), prompt(3, 1, "b", false), prompt(4, 2, "cde", true)];
    worker.answer(&[&[start()], &first[..], &[end(9, 1)]].concat()).await;
    worker.answer(&[json!({"type": "error", "seq": 5, "code": 410, "kind": "replay_gone"})]).await;
    assert_eq!(worker.answer(&[]).await, json!({"op": "cancel"}));

    let rest = [prompt(1, 2, "cd", true), prompt(2, 2, "ef", false), end(3, 1), end(4, 2)];
    let done = json!({"type": "done", "seq": 5, "usage": {}});
    let again = worker.answer(&[&[start()], &rest[..], &[done]].concat()).await;
    assert_eq!(
        again["resume"],
        json!([{"index": 0, "token_ids": [], "finish_reason": "stop"}, {"index": 1, "token_ids": []}])
    );
    assert_eq!((&again["job_id"], &again["fingerprint"]), (&json!("id"), &json!("fp")));
    assert!(again["timeout_ms"].as_u64().unwrap() < 99_000);
    let prompt = frames.answer().await.unwrap().choices.remove(2).prompt.unwrap();
    assert_eq!((prompt.text.as_str(), prompt.token_ids), ("cdef", ids("cdef")));
}

fn engine_lost(seq: u64) -> Value {
    json!({"type": "error", "seq": seq, "code": 503, "kind": "engine_lost", "retryable": true})
}

#[tokio::test]
async fn a_retryable_error_is_followed_by_a_cancel_to_the_last_subject_named() {
    let (mut worker, _frames) = Puppet::start(&job(json!({}))).await;
    worker.answer(&[start(), json!({"type": "ping", "seq": 1}), engine_lost(1)]).await;
    assert_eq!(worker.answer(&[]).await, json!({"op": "cancel"}));
    assert_eq!(worker.answer(&[]).await["job_id"], "id");
}

#[tokio::test]
async fn an_echoed_prompt_buys_no_fourth_attempt() {
    let fleet = Fleet::start(&[]).await;
    let (client, job) = (fleet.client(), job(json!({"echo": true})));
    let mut calls = 0;
    let engine = async {
        loop {
            let call = fleet.engine.next_call().await;
            calls += 1;
            call.fail(Status::unavailable("gone"));
        }
    };
    let outcome =
        tokio::select! { end = client.answer(MODEL, &job) => end, never = engine => never };
    assert!(matches!(outcome, Err(Error::Job(error)) if error.code == 503));
    assert_eq!(calls, 3);
}

#[tokio::test]
async fn a_reconnect_of_long_ago_buys_a_dead_worker_no_time() {
    let (mut worker, mut frames) = Puppet::start(&job(json!({}))).await;
    worker.answer(&[start()]).await;
    frames.try_next().await.unwrap();
    worker.bus.nats.force_reconnect().await.unwrap();
    // The silence before each replay is the clock. The last ping shows a gap.
    for seq in [1, 1, 2] {
        let ping = json!({"type": "ping", "seq": seq, "control": start()["control"]});
        assert_eq!(worker.answer(&[ping]).await["op"], "replay");
    }
    assert_eq!(worker.answer(&[]).await["op"], "replay");
    assert_eq!(worker.answer(&[]).await["op"], "cancel");
}

#[tokio::test]
async fn the_deadline_holds_even_if_the_worker_misses_it() {
    let (mut worker, frames) = Puppet::start(&job(json!({"timeout_ms": 1500}))).await;
    worker.answer(&[start()]).await;
    assert_eq!(worker.answer(&[]).await, json!({"op": "cancel"}));
    assert!(matches!(frames.answer().await, Err(Error::Job(error)) if error.code == 504));
}

#[tokio::test]
async fn a_slow_worker_gets_more_time_once_it_was_given_up_and_a_slow_caller_a_longer_lease() {
    let (mut worker, frames) = Puppet::start(&job(json!({}))).await;
    let lapsed =
        json!({"type": "error", "seq": 0, "code": 408, "kind": "lease_lapsed", "retryable": true});
    assert_eq!(worker.answer(&[lapsed]).await["lease_ms"], 5000);
    assert_eq!(worker.answer(&[start()]).await["lease_ms"], 10_000);
    assert_eq!(
        [worker.answer(&[]).await["op"].take(), worker.answer(&[]).await["op"].take()],
        ["replay", "cancel"]
    );

    worker.answer(&[start()]).await;
    let mut next = async || in_time("the client", worker.inbox.next()).await.unwrap();
    let mut replay = next().await;
    while replay.reply.is_none() {
        replay = next().await;
    }
    // The next renewal is the clock: it comes after 1.5 s, by when the first replay had been given up.
    assert_eq!(next().await.payload, r#"{"op":"renew"}"#);
    let done = json!({"type": "done", "seq": 1, "usage": {}}).to_string();
    worker.bus.nats.publish(replay.reply.unwrap(), done.into()).await.unwrap();
    frames.answer().await.unwrap();
}

#[tokio::test]
async fn a_worker_that_only_falls_silent_costs_a_job_none_of_its_three_attempts() {
    let (mut worker, frames) = Puppet::start(&job(json!({}))).await;
    for _ in 0..2 {
        worker.answer(&[start(), engine_lost(1)]).await;
        assert_eq!(worker.answer(&[]).await["op"], "cancel");
    }
    worker.answer(&[start()]).await;
    assert_eq!(
        [worker.answer(&[]).await["op"].take(), worker.answer(&[]).await["op"].take()],
        ["replay", "cancel"]
    );
    worker.answer(&[start(), json!({"type": "done", "seq": 1, "usage": {}})]).await;
    frames.answer().await.unwrap();
}
