//! A worker on real vLLM. `./dev vllm` starts the engine and runs these.

#![cfg(test)]

use inferry_testkit::vllm_http::{PLAIN, ask, assert_same_answer, rerun};
use inferry_testkit::{Bus, Process, Recording};
use serde_json::{Value, json};

/// The model's name and its tokenizer come from the engine.
async fn fleet() -> (Bus, Process) {
    let url = std::env::var("VLLM_URL").expect("VLLM_URL, which `./dev vllm` sets");
    let bus = Bus::start().await;
    let worker = bus.worker(env!("CARGO_BIN_EXE_inferry"), &["--engine", &url]).await;
    (bus, worker)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value}"))
}

#[tokio::test]
#[ignore = "needs real vLLM: ./dev vllm"]
async fn answers_equal_those_of_vllms_http_server() {
    let (bus, _worker) = fleet().await;
    for name in PLAIN.into_iter().chain([
        "chat_n3_seed",
        "chat_choice_neg_inf",
        "chat_utf8_split",
        "cmpl_beyond_context",
    ]) {
        assert_same_answer(&bus.nats, name).await;
    }
    let (ours, theirs) = rerun(&bus.nats, "cmpl_top_p_0").await;
    let expected = &theirs["response"]["error"];
    assert_eq!((&ours["code"], &ours["param"]), (&expected["code"], &expected["param"]));
}

#[tokio::test]
#[ignore = "needs real vLLM: ./dev vllm"]
async fn answers_differ_where_the_docs_say() {
    let (bus, _worker) = fleet().await;
    let (cut, theirs) = rerun(&bus.nats, "chat_utf8_cut").await;
    assert_eq!(theirs["response"]["choices"][0]["message"]["content"], "");
    assert_eq!(cut["choices"][0]["text"], "\u{fffd}");

    let (split, _) = rerun(&bus.nats, "chat_utf8_split").await;
    assert_eq!(split["choices"][0]["logprobs"][0]["bytes"], json!([0xf0, 0x9f]));

    let (biased, _) = rerun(&bus.nats, "chat_logit_bias_top_logprobs_2").await;
    let tops = list(&biased["choices"][0]["logprobs"][0]["top_logprobs"]);
    assert_eq!(Vec::from_iter(tops.iter().map(|top| &top["token"])), ["The", "Paris"]);

    let (greedy, theirs) = rerun(&bus.nats, "cmpl_n3_greedy").await;
    let texts = Vec::from_iter(list(&greedy["choices"]).iter().map(|choice| &choice["text"]));
    assert_eq!(
        (theirs["http_status"].as_u64(), texts),
        (Some(400), vec![&json!(" Paris. Paris is the largest city in"); 3])
    );
}

#[tokio::test]
#[ignore = "needs real vLLM: ./dev vllm"]
async fn constraints_and_endings_give_the_tokens_of_a_direct_call() {
    let (bus, _worker) = fleet().await;
    for name in [
        "json_schema",
        "json_object",
        "regex",
        "grammar",
        "min_tokens",
        "ignore_eos",
        "stop_token_ids",
    ] {
        let recording = Recording::load("vllm-smg", name);
        let mut job = recording.0["request"]["sampling_params"].clone();
        job["prompt"] = recording.0["request"]["tokenized"]["input_ids"].clone();
        job["ebnf"] = job["grammar"].take();
        job["response_format"] =
            job["json_object"].take().as_bool().map(|_| json!({"type": "json_object"})).into();
        let result = ask(&bus.nats, &job).await;
        assert_eq!(
            result["choices"][0]["token_ids"],
            json!(recording.token_ids()),
            "{name}: {result}"
        );
    }
    let refusal = ask(&bus.nats, &json!({"prompt": "x", "regex": "(["})).await;
    assert_eq!((&refusal["code"], &refusal["param"]), (&json!(400), &json!("regex")));
}

#[tokio::test]
#[ignore = "needs real vLLM: ./dev vllm"]
async fn a_prompt_is_scored_up_to_the_edge_of_the_context() {
    let (bus, _worker) = fleet().await;
    let job = json!({"prompt": vec![582; 511], "echo": true, "logprobs": 20, "max_tokens": 0});
    let result = ask(&bus.nats, &job).await;
    let logprobs = list(&result["choices"][0]["prompt"]["logprobs"]);
    assert_eq!((logprobs.len(), &result["usage"]["completion_tokens"]), (511, &json!(0)));
    assert!(
        logprobs[1..].iter().all(|entry| matches!(list(&entry["top_logprobs"]).len(), 19 | 20))
    );

    let job = json!({"prompt": vec![582; 511]});
    ask(&bus.nats, &job).await;
    assert_eq!(ask(&bus.nats, &job).await["usage"]["cached_tokens"], 384);
}
