//! What real engines do that their protocols don't show.

use futures_util::FutureExt;
use inferry_proto::smg::AbortRequest;
use inferry_testkit::dialect::BOOTSTRAP_PORT;
use inferry_testkit::spare_port;
use prost::Message;
use tonic::Status;

use crate::*;

#[tokio::test]
async fn every_early_end_sends_abort_and_waits_for_its_reply_before_the_drop() {
    let check = async |protocol| {
        let engine = Engine::start(Server { passes_aborts: true, ..Server::new(protocol) });
        let flags = ["--engine", &engine.url(), "--max-concurrency", "1", "--drain-timeout", "0"];
        let mut worker = Worker::start(&flags).await;
        let cancel = json!({"op": "cancel"}).to_string();
        for (way, job) in [
            ("a stop string", json!({"stop": "a"})),
            ("a deadline", json!({"timeout_ms": 1000})),
            ("a vanished caller", json!({"lease_ms": 500})),
            ("a cancel", json!({})),
            ("giving way", json!({"service_tier": "flex", "timeout_ms": 3000})),
            ("a drain", json!({})),
        ] {
            let (mut inbox, open) = (worker.stream(&job).await, engine.next_call().await);
            open.begin(&[97]);
            let (start, _delta) = (inbox.frame().await, inbox.frame().await);
            match way {
                "a cancel" => {
                    drop(worker.bus.send(start["control"].as_str().unwrap(), &*cancel).await)
                }
                "giving way" => drop(worker.stream(&json!({"prompt": "live"})).await),
                "a drain" => worker.process.signal("TERM"),
                _ => {}
            }
            let mut calls = vec![engine.scripted.next_call().await];
            if way == "giving way" {
                calls.push(engine.scripted.next_call().await);
                calls.sort_by_key(|call| call.method.ends_with("Generate"));
            }
            let abort = calls.remove(0);
            assert_eq!(open.seen.0["id"], AbortRequest::decode(&*abort.bytes).unwrap().request_id);
            assert!(open.call.aborted().now_or_never().is_none(), "{way}");
            abort.send_bytes(Vec::new());
            drop(abort);
            open.call.aborted().await;
            if let Some(live) = calls.pop() {
                drop(live);
                engine.next_call().await.answer(&[97], "stop", 0);
                assert_eq!(last_frame(inbox).await["type"], "done");
            }
        }
        assert!(worker.process.exit().await.success() && engine.scripted.is_idle().await);
    };
    tokio::join!(check(Protocol::SglangSmg), check(Protocol::Trtllm));
}

#[tokio::test]
async fn a_call_that_a_burst_has_cancelled_is_sent_again_and_costs_no_engine_its_place() {
    let engine = Engine::new(Protocol::VllmSmg);
    let worker = Worker::start(&["--engine", &engine.url()]).await;
    for (cancels, ending) in [(3, json!("done")), (7, json!("error"))] {
        let inbox = worker.stream(&json!({})).await;
        for _ in 0..cancels {
            engine.next_call().await.call.fail(Status::cancelled(""));
        }
        if ending == "done" {
            engine.next_call().await.answer(&[97], "stop", 0);
        }
        let last = last_frame(inbox).await;
        assert!(last["type"] == ending && (ending == "done" || last["code"] == 429), "{last}");
    }
    assert!(!worker.process.stderr().contains("out of service"));
}

#[tokio::test]
async fn a_paused_or_sleeping_vllm_is_out_of_service() {
    let engine = Engine::new(Protocol::VllmNative);
    let mut worker = Worker::start(&["--engine", &engine.url()]).await;
    for (round, (is_paused, is_asleep)) in [(1, (true, false)), (2, (false, true))] {
        engine
            .scripted
            .set_script(Server { is_paused, is_asleep, ..engine.server.clone() }.script());
        worker.process.logged_times("engine out of service", round).await;
        assert_eq!(worker.stream(&json!({})).await.frame().await["code"], 503);
        engine.scripted.set_script(engine.server.script());
        worker.process.logged_times("engine in service", round + 1).await;
    }
}

#[tokio::test]
async fn tensorrt_llm_is_spared_what_its_settings_and_its_vocabulary_rule_out() {
    let server =
        Server { ignores_constraints: true, vocab_size: 256, ..Server::new(Protocol::Trtllm) };
    let engine = Engine::start(server);
    let worker = Worker::start(&["--engine", &engine.url()]).await;
    for (job, words) in [
        (json!({"regex": "a"}), "guided_decoding_backend"),
        (json!({"logit_bias": {"5": 1}}), "would fail all its calls"),
    ] {
        let error = worker.stream(&job).await.frame().await;
        assert!(error["code"] == 400 && error["message"].to_string().contains(words), "{error}");
    }

    let inbox = worker.stream(&json!({"echo": true, "logprobs": 0})).await;
    let mut open = engine.next_call().await;
    // As if the first token were cached.
    open.seen.0["prompt"] = json!([98, 99]);
    open.answer(&[97], "stop", 1);
    assert!(last_frame(inbox).await["message"].to_string().contains("enable_block_reuse"));
}

#[tokio::test]
async fn doctor_names_each_setting_that_tensorrt_llm_lacks() {
    for is_set_up in [true, false] {
        let plain = Server::new(Protocol::Trtllm);
        let engine =
            Engine::start(Server { ignores_constraints: !is_set_up, context: 9000, ..plain });
        let (bus, tokenizer) = (Bus::start().await, tokenizer());
        let folder = tokenizer.path().to_str().unwrap();
        let flags = ["--nats", &bus.server.url(), "--engine", &engine.url(), "--tokenizer", folder];
        let mut doctor = Process::spawn(INFERRY, &[&["doctor"][..], &flags].concat());
        for number in 0..4 {
            let mut open = engine.next_call().await;
            if !is_set_up && number == 1 {
                open.seen.0["prompt"] = json!([100]);
            }
            match open.seen.prompt().len() > 8192 && !is_set_up {
                true => open.call.fail(Status::internal("should not exceed max_num_tokens")),
                false => open.answer(&[97], "length", 0),
            }
        }
        assert!(doctor.exit().await.success(), "{}", doctor.stdout());
        for setting in ["guided_decoding_backend", "enable_block_reuse", "enable_chunked_prefill"] {
            assert_eq!(doctor.stdout().contains(setting), !is_set_up, "{}", doctor.stdout());
        }
    }
}

#[tokio::test]
async fn each_of_sglangs_prefill_ranks_gets_calls_at_its_own_port_in_a_room_that_names_it() {
    let ports = [spare_port(), spare_port(), spare_port()];
    // The second machine of four ranks, whose last port is closed.
    let listeners = Vec::from_iter((1..).zip(ports));
    let server =
        Server { mode: "prefill", ranks: 4, listeners, ..Server::new(Protocol::SglangNative) };
    let ranks = [ports[0], ports[1]].map(|port| Engine {
        scripted: ScriptedEngine::start_at(server.script(), ([127, 0, 0, 1], port).into()),
        server: server.clone(),
    });
    let [_, decode] = pair(Protocol::SglangNative);
    let worker = Worker::start(&["--engine", &decode.url(), "--prefill", &ranks[0].url()]).await;
    let _inbox = worker.stream(&json!({"n": 8})).await;
    let mut open = Vec::new();
    for (rank, engine) in (1..).zip(&ranks) {
        for _ in 0..4 {
            open.push(engine.next_call().await);
            let bootstrap = &open[open.len() - 1].seen.0["bootstrap"];
            assert_eq!(
                (&bootstrap[1], bootstrap[2].as_u64().unwrap() % 4),
                (&json!(BOOTSTRAP_PORT), rank)
            );
        }
    }
}
