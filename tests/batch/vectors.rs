use inferry_engine::Protocol;
use inferry_testkit::{Embedder, dialect};

use crate::*;

#[tokio::test]
async fn ten_thousand_embeddings_run_and_a_row_of_another_kind_fails_alone() {
    let (site, embedder) = (Site::start().await, Embedder::new(Protocol::SglangSmg));
    let engine = ScriptedEngine::start(embedder.script());
    let _worker = site.worker(&engine.url(), &[]).await;
    let input = |at: u32| [at % 100, at / 100];
    let embedding = |at| {
        let body = json!({"model": dialect::MODEL, "input": input(at)});
        json!({"custom_id": at, "url": "/v1/embeddings", "body": body})
    };
    let completion = row("text", json!({"model": dialect::MODEL}));
    site.write("in.jsonl", (0..10_000).map(embedding).chain([completion]));
    site.batch(&RUN).await.exits(SOME_FAILED);

    let mut output = site.read("out.jsonl");
    assert_eq!(output.pop().unwrap()["response"]["status_code"], 400);
    let vectors = Value::from_iter((0..10_000).map(|at| embedder.vector(&input(at))));
    assert!(column(&output, "/response/body/data/0/embedding") == vectors, "{}", output[0]);
    assert_eq!(output[0]["response"]["body"]["usage"]["prompt_tokens"], 2);
}
