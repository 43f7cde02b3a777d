//! Images, on each protocol.

use inferry_testkit::dialect::IMAGE_TOKENS;
use inferry_testkit::{picture, png};

use crate::*;

const TAKERS: [Protocol; 4] =
    [Protocol::VllmSmg, Protocol::VllmNative, Protocol::SglangNative, Protocol::Trtllm];

async fn seeing(engines: &[&Engine]) -> Worker {
    let flags = Vec::from_iter(engines.iter().map(|it| format!("--engine={}", it.url())));
    let mut files = Toy::seeing().files();
    files.insert("config.json".into(), r#"{"vocab_size": 300, "vision_config": {}}"#.into());
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    let mut worker = Worker::spawn_with(folder_of(&files), &flags).await;
    worker.bus.reach(&mut worker.process).await;
    worker
}

fn showing(shades: &[u8]) -> Value {
    let parts = Value::from_iter(shades.iter().map(|&shade| picture(&png(64, [shade; 3]))));
    json!({"messages": [{"role": "user", "content": parts}]})
}

#[tokio::test]
async fn every_call_of_an_answer_has_its_images_and_usage_counts_them_once() {
    for protocol in TAKERS {
        let engine = Engine::new(protocol);
        let (worker, mut job) = (seeing(&[&engine]).await, showing(&[1, 2]));
        let parts = job["messages"][0]["content"].as_array().unwrap();
        let urls = Value::from_iter(parts.iter().map(|it| it["image_url"]["url"].clone()));
        job["n"] = 2.into();
        job["resume"] = json!([{"index": 1, "token_ids": b"a"}]);
        let inbox = worker.stream(&job).await;
        let prompt = [&b"[user]".map(u32::from)[..], &[Toy::FIRST; 2]].concat();
        for _ in 0..2 {
            let open = engine.next_call().await;
            assert_eq!(open.seen.0["images"], urls, "{protocol:?}");
            assert!(open.seen.prompt().starts_with(&prompt));
            open.answer(&[b'b'.into()], "stop", 0);
        }
        let told = if protocol == Protocol::Trtllm { 0 } else { 2 * IMAGE_TOKENS };
        assert_eq!(last_frame(inbox).await["usage"]["prompt_tokens"], 8 + told, "{protocol:?}");
    }
}

#[tokio::test]
async fn sglang_is_left_to_find_the_room_that_images_leave() {
    let engine = Engine::new(Protocol::SglangNative);
    let worker = seeing(&[&engine]).await;
    for (max_tokens, expected) in [(9, json!([9, null])), (9999, json!([null, true]))] {
        let mut job = showing(&[1]);
        job["max_tokens"] = max_tokens.into();
        let _inbox = worker.stream(&job).await;
        let seen = engine.next_call().await.seen.0;
        assert_eq!(json!([seen["max_tokens"], seen["fills_context"]]), expected);
    }
}

#[tokio::test]
async fn an_engine_that_would_ignore_images_gets_none() {
    let engine = Engine::new(Protocol::SglangSmg);
    let worker = seeing(&[&engine]).await;
    let error = last_frame(worker.stream(&showing(&[1])).await).await;
    assert!(error["code"] == 400 && error["message"].as_str().unwrap().contains("takes none"));
    assert!(engine.scripted.is_idle().await);
}

#[tokio::test]
async fn affinity_tells_images_apart() {
    let engines = [(); 2].map(|()| Engine::new(Protocol::VllmNative));
    let worker = seeing(&engines.each_ref()).await;
    let place = async |shade| {
        let mut job = showing(&[shade]);
        let words = json!({"type": "text", "text": "What is this? ".repeat(25)});
        job["messages"][0]["content"].as_array_mut().unwrap().push(words);
        let inbox = worker.stream(&job).await;
        let calls = engines.iter().map(|engine| Box::pin(engine.next_call()));
        let (open, at, _) = futures_util::future::select_all(calls).await;
        open.begin(&[b'b'.into()]);
        (at, open, inbox)
    };
    // The first call stays open, so only a match leads another to its engine.
    let (first, same, other) = (place(1).await, place(1).await, place(2).await);
    assert!(same.0 == first.0 && other.0 != first.0);
}
