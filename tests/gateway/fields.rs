//! vLLM's fields, in the shapes of its own responses.

use inferry_engine::Protocol;
use inferry_testkit::dialect::{Sampled, Seen};

use crate::*;

/// Each token has the logprob -4, and the likeliest ones are the ids 1, 2 and 3.
async fn scored(fleet: &Fleet, path: &str, fields: Value) -> Value {
    let response = fleet.gateway.post(path, fields);
    let call = fleet.engine.next_call().await;
    let sampled = Sampled { ids: ids("k"), finish: "stop", cached_tokens: 0 };
    let seen = Seen::read(Protocol::VllmSmg, &call.bytes);
    sampled.messages(Protocol::VllmSmg, &seen).into_iter().for_each(|it| call.send_bytes(it));
    whole(response.await).await.1
}

#[tokio::test]
async fn prompt_logprobs_are_on_a_completions_choice_and_on_a_chats_body() {
    let fleet = Fleet::start(&[]).await;
    let entry = |token: &str, logprob: f32, rank: Value| json!({"logprob": logprob, "rank": rank, "decoded_token": token});
    let (first, second) = (entry("\u{1}", -1.0, json!(1)), entry("\u{2}", -2.0, json!(2)));
    let expected = json!([
        null,
        {"105": entry("i", -4.0, Value::Null), "1": first, "2": second},
        {"2": entry("\u{2}", -4.0, json!(2)), "1": first},
    ]);
    for (echo, text, tops) in [(false, "k", vec![2]), (true, "Hi\u{2}k", vec![0, 2, 2, 2])] {
        let fields =
            json!({"prompt": "Hi\u{2}", "prompt_logprobs": 2, "logprobs": 1, "echo": echo});
        let choice = scored(&fleet, COMPLETIONS, fields).await["choices"][0].take();
        assert_eq!((&choice["prompt_logprobs"], &choice["text"]), (&expected, &json!(text)));
        let lists = choice["logprobs"]["top_logprobs"].as_array().unwrap().iter();
        assert_eq!(Vec::from_iter(lists.map(|it| it.as_object().map_or(0, |it| it.len()))), tops);
    }

    let body = scored(&fleet, CHAT, json!({"prompt_logprobs": 0})).await;
    let positions = body["prompt_logprobs"].as_array().unwrap();
    assert_eq!(body["usage"]["prompt_tokens"], positions.len());
    assert_eq!(positions[..2], [Value::Null, json!({"117": entry("u", -4.0, Value::Null)})]);
    let choice = &body["choices"][0];
    assert_eq!([&choice["message"]["content"], &choice["logprobs"]], [&json!("k"), &Value::Null]);
}

#[tokio::test]
async fn a_stream_has_no_prompt_logprobs_and_says_so() {
    let fleet = Fleet::start(&[]).await;
    let (status, body) =
        fleet.gateway.ask(CHAT, json!({"stream": true, "prompt_logprobs": 1})).await;
    assert_eq!((status, &body["error"]["param"]), (400, &json!("prompt_logprobs")));
    let (response, _) =
        fleet.answered(CHAT, json!({"stream": true, "prompt_logprobs": 0}), "k").await;
    assert!(joined(&events(response).await, "/warnings/0").contains("prompt_logprobs"));
}

#[tokio::test]
async fn reasoning_is_read_under_either_name_and_left_out_if_asked() {
    let fleet = Fleet::start(&[]).await;
    for (name, stream) in [("reasoning", false), ("reasoning_content", true)] {
        let messages =
            json!([{"role": "assistant", name: "Hm"}, {"role": "user", "content": "So?"}]);
        let fields = json!({"messages": messages, "include_reasoning": false, "stream": stream,
            "stream_options": {"include_usage": true}});
        let (response, prompt) = fleet.answered(CHAT, fields, "<think>Tables.</think>Six.").await;
        assert!(prompt.contains("<think>Hm</think>"), "{prompt}");
        let (bodies, content) = match stream {
            true => (events(response).await, "/choices/0/delta/content"),
            false => (vec![whole(response).await.1], "/choices/0/message/content"),
        };
        assert_eq!(joined(&bodies, content), "Six.");
        assert!(!json!(bodies).to_string().contains("\"reasoning\""), "{bodies:?}");
        assert_eq!(column(&bodies, "/usage/completion_tokens_details/reasoning_tokens"), [22]);
    }
}
