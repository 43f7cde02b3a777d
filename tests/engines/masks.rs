//! `bad_words` and `allowed_token_ids`, where an engine alone would not keep to them.

use crate::*;

const TAKERS: [Protocol; 2] = [Protocol::VllmNative, Protocol::Trtllm];

fn resuming(text: &str) -> Value {
    json!([{"index": 0, "token_ids": text.as_bytes()}])
}

#[tokio::test]
async fn a_continuation_goes_token_by_token_while_it_may_be_inside_a_bad_word() {
    for protocol in TAKERS {
        let engine = Engine::new(protocol);
        let worker = Worker::start(&["--engine", &engine.url()]).await;
        let job = json!({"bad_words": ["q", "xyz"], "max_tokens": 9, "resume": resuming("x")});
        let mut inbox = worker.stream(&job).await;
        for (prompt, max_tokens, barred, sampled, finish) in [
            ("abcx", 1, json!([b"q"]), b'y', "length"),
            ("abcxy", 1, json!([b"q", b"z"]), b'!', "length"),
            ("abcxy!", 6, json!([b"q", b"xyz"]), b'z', "stop"),
        ] {
            let open = engine.next_call().await;
            let seen = ["prompt", "max_tokens", "bad_words"].map(|it| open.seen.0[it].clone());
            assert_eq!(seen, [json!(prompt.as_bytes()), json!(max_tokens), barred]);
            open.answer(&[sampled.into()], finish, 0);
        }
        let frames = inbox.rest().await;
        assert_eq!(String::from_iter(frames.iter().filter_map(|it| it["text"].as_str())), "y!z");
        assert_eq!(frames[frames.len() - 2]["finish_reason"], "stop");

        let job = json!({"bad_words": ["xyz"], "max_tokens": 2, "resume": resuming("x")});
        let mut inbox = worker.stream(&job).await;
        engine.next_call().await.answer(&[b'y'.into()], "length", 0);
        assert_eq!(inbox.rest().await.iter().nth_back(1).unwrap()["finish_reason"], "length");
        assert!(engine.scripted.is_idle().await);
    }
}

#[tokio::test]
async fn a_bad_word_that_an_engine_samples_anyway_is_an_error_and_is_not_sent() {
    let engine = Engine::new(Protocol::Trtllm);
    let worker = Worker::start(&["--engine", &engine.url()]).await;
    let mut inbox = worker.stream(&json!({"bad_words": ["xy"]})).await;
    engine.next_call().await.answer(&b"yxy".map(u32::from), "stop", 0);
    let frames = inbox.rest().await;
    assert_eq!(String::from_iter(frames.iter().filter_map(|it| it["text"].as_str())), "yx");
    let error = frames.last().unwrap();
    assert!(error["code"] == 502 && error["message"].as_str().unwrap().contains("bad_words"));
}

#[tokio::test]
async fn a_constrained_answer_with_a_mask_can_only_start_again() {
    let engine = Engine::new(Protocol::VllmNative);
    let worker = Worker::start(&["--engine", &engine.url()]).await;
    for (field, value) in [("bad_words", json!(["b"])), ("allowed_token_ids", json!([97]))] {
        let job = json!({field: value, "regex": "a[ab]", "resume": resuming("a")});
        let error = last_frame(worker.stream(&job).await).await;
        assert_eq!((&error["code"], &error["param"]), (&json!(400), &json!("resume")));
        assert!(error["message"].as_str().unwrap().contains(field));
    }
}
