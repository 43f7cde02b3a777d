//! The demo, with its real model.

use inferry_testkit::vllm_http;

use crate::*;

#[tokio::test]
async fn the_demo_answers_as_vllm_does_and_leaves_nothing_running() {
    let mut demo = Process::spawn(INFERRY, &["demo", "--serve", "What is the capital of France?"]);
    let url = demo.logged_after("NATS is at ").await;
    demo.printed("ask --nats").await;
    assert!(demo.stdout().starts_with("The capital of France is Paris.\n"), "{}", demo.stdout());

    let printed = demo.stdout();
    let curl = printed.lines().find_map(|line| line.strip_prefix("  curl ")).unwrap();
    let (address, body) = (curl.split(' ').next().unwrap(), curl.split('\'').nth(3).unwrap());
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let answer =
        http.post(address).body(body.to_owned()).send().await.unwrap().text().await.unwrap();
    assert!(answer.contains(r#""role":"assistant","content":"Hello"#), "{answer}");

    let nats = async_nats::connect(&url).await.unwrap();
    for name in vllm_http::PLAIN {
        vllm_http::assert_same_answer(&nats, name).await;
    }

    let ask = async |fields| {
        vllm_http::ask(&nats, &merged(json!({"prompt": "Once", "max_tokens": 4}), &fields)).await
    };
    let sampled = ask(json!({"n": 2, "seed": 5, "temperature": 1.5})).await;
    let second = ask(json!({"seed": 6, "temperature": 1.5})).await;
    assert_ne!(sampled["choices"][0]["token_ids"], sampled["choices"][1]["token_ids"]);
    assert_eq!(second["choices"][0]["token_ids"], sampled["choices"][1]["token_ids"]);

    let schema = json!({"const": {"ok": true}});
    let constrained = ask(json!({"json_schema": schema, "max_tokens": 40, "temperature": 0})).await;
    let text = constrained["choices"][0]["text"].as_str().unwrap();
    assert_eq!(serde_json::from_str::<Value>(text).unwrap(), schema["const"]);
    assert_eq!(ask(json!({"regex": "("})).await["code"], 400);

    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/batch.jsonl");
    let mut batch = Process::spawn(INFERRY, &["batch", "run", example, "-o", "-", "--nats", &url]);
    assert!(batch.exit().await.success(), "{}", batch.stderr());
    assert!(batch.stdout().lines().count() == 3 && batch.stdout().contains("is Paris."));

    demo.signal("INT");
    assert!(demo.exit().await.success());
    let gone = async { while async_nats::connect(&url).await.is_ok() {} };
    inferry_testkit::in_time("the NATS server's end", gone).await;
}
