//! `Abort`, for the servers that need it.

#![cfg(test)]

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt};
use inferry_engine::{Engines, Expectation, Options, Protocol};
use inferry_generation::{Generation, Sampling};
use inferry_testkit::ScriptedEngine;
use inferry_testkit::dialect::Server;

/// The first may have overtaken the call, and the server can't abort one that was dropped.
#[tokio::test]
async fn a_call_with_no_answer_yet_gets_a_second_abort_before_the_drop() {
    for protocol in [Protocol::Trtllm, Protocol::SglangSmg] {
        drop_unanswered(protocol).await;
    }
}

async fn drop_unanswered(protocol: Protocol) {
    let server = Server { passes_aborts: true, ..Server::new(protocol) };
    let server = ScriptedEngine::start(server.script());
    let engines = Engines::new(Options { engines: vec![server.url()], ..Options::default() });
    let expected = Expectation { tokenizer_size: 300, same_name: true, same_weights: true };
    let engine = engines.unwrap().connect().await.unwrap().serve(expected).unwrap();
    let mut steps = engine.generate(Generation {
        prompt: [97].into(),
        max_tokens: 100,
        min_tokens: 0,
        seed: None,
        sampling: Arc::new(Sampling::greedy()),
        trace: None,
    });
    let call = tokio::select! {
        call = server.next_call() => call,
        step = steps.next() => panic!("{step:?}"),
    };
    drop(steps);
    for _ in 0..2 {
        let abort = server.next_call().await;
        assert!(abort.method.ends_with("Abort") && call.aborted().now_or_never().is_none());
        abort.send_bytes(Vec::new());
    }
    call.aborted().await;
}
