//! The shapes of OpenAI's responses.

use inferry_proto::smg::{InputLogprob, InputLogprobs};
use inferry_proto::vllm_smg::generate_response::Response::Chunk;
use inferry_testkit::{complete, scored_chunk};

use crate::*;

fn tools() -> Value {
    json!([{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}])
}

#[tokio::test]
async fn a_whole_chat_has_reasoning_calls_details_and_warnings() {
    let fleet = Fleet::start(&[]).await;
    let (response, prompt) =
        fleet.answered(CHAT, json!({"tools": tools(), "colour": 1}), FULL_TURN).await;
    let (status, body) = whole(response).await;
    assert_eq!(
        (status, &body["object"], &body["model"]),
        (200, &json!("chat.completion"), &json!(MODEL))
    );
    assert!(body["id"].as_str().unwrap().starts_with("chatcmpl-"));
    assert!(body["system_fingerprint"].as_str().unwrap().starts_with("fp_"));
    assert!(body["created"].as_u64().unwrap() > 1_700_000_000);
    assert_eq!(body["warnings"], json!(["the unknown field `colour` is ignored"]));

    let call_id = body["choices"][0]["message"]["tool_calls"][0]["id"].as_str().unwrap();
    let function = json!({"name": "tide", "arguments": r#"{"port": "Brest"}"#});
    let message = json!({
        "role": "assistant", "content": "Let me see.", "refusal": null, "reasoning_content": "Tables.",
        "reasoning": "Tables.",
        "tool_calls": [{"id": call_id, "type": "function", "function": function}],
    });
    assert_eq!(
        body["choices"],
        json!([{"index": 0, "message": message, "logprobs": null, "finish_reason": "tool_calls"}])
    );
    let (asked, said) =
        (prompt.replace("<s>", "_").replace("</s>", "_").len(), FULL_TURN.len() + 1);
    assert_eq!(
        body["usage"],
        json!({
            "prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": "<think>Tables.</think>".len()},
        })
    );
}

#[tokio::test]
async fn a_stream_names_each_role_and_call_once_and_has_usage_only_if_asked() {
    let fleet = Fleet::start(&[]).await;
    for include_usage in [false, true] {
        let options = json!({"include_usage": include_usage});
        let fields = json!({"stream": true, "n": 2, "tools": tools(), "stream_options": options, "colour": 1});
        let response = fleet.gateway.post(CHAT, fields);
        for _ in 0..2 {
            send_text(fleet.engine.next_call().await, FULL_TURN);
        }
        let mut chunks = events(response.await).await;
        assert_eq!(chunks.pop().unwrap(), "[DONE]");
        assert_eq!(column(&chunks, "/warnings").len(), 1);
        for field in ["id", "object", "created", "model", "system_fingerprint"] {
            assert!(chunks.iter().all(|it| !it[field].is_null() && it[field] == chunks[0][field]));
        }
        if include_usage {
            let last = chunks.pop().unwrap();
            assert_eq!(last["choices"], json!([]));
            assert_eq!(last["usage"]["completion_tokens"], 2 * (FULL_TURN.len() + 1));
        }
        assert!(chunks.iter().all(|it| it.get("usage") == include_usage.then_some(&Value::Null)));

        for index in 0..2 {
            let mut own = column(&chunks, "/choices/0");
            own.retain(|choice| choice["index"] == index);
            assert_eq!(own[0]["delta"]["role"], "assistant");
            assert_eq!(column(&own, "/delta/role").len(), 1);
            assert_eq!(joined(&own, "/delta/reasoning_content"), "Tables.");
            assert_eq!(joined(&own, "/delta/reasoning"), "Tables.");
            assert_eq!(joined(&own, "/delta/content"), "Let me see.");
            assert_eq!(column(&own, "/delta/tool_calls/0/id").len(), 1);
            assert_eq!(column(&own, "/delta/tool_calls/0/type"), ["function"]);
            assert_eq!(column(&own, "/delta/tool_calls/0/function/name"), ["tide"]);
            assert_eq!(
                joined(&own, "/delta/tool_calls/0/function/arguments"),
                r#"{"port": "Brest"}"#
            );
            assert_eq!(column(&own, "/finish_reason"), ["tool_calls"]);
        }
    }
}

#[tokio::test]
async fn a_chats_logprobs_leave_out_the_ending_eos_and_its_token_ids_keep_it() {
    let fleet = Fleet::start(&[]).await;
    let entry = |byte: u8| {
        let mut entry = json!({"token": char::from(byte), "logprob": -0.5, "bytes": [byte]});
        entry["top_logprobs"] = json!([entry.clone()]);
        entry
    };
    let prompt_ids =
        [&[Toy::BOS], &ids("user: Hi")[..], &[Toy::EOS, Toy::BOS], &ids("assistant: ")].concat();
    for (stop, token_ids) in
        [(json!(null), json!([111, 107, Toy::EOS])), (json!("k"), json!([111, 107]))]
    {
        let mut fields =
            json!({"logprobs": true, "top_logprobs": 1, "return_token_ids": true, "stop": stop});
        let (_, body) = whole(fleet.answered(CHAT, fields.clone(), "ok").await.0).await;
        fields["stream"] = true.into();
        let chunks = events(fleet.answered(CHAT, fields, "ok").await.0).await;
        for bodies in [vec![body], chunks] {
            assert_eq!(
                flattened(&bodies, "/choices/0/logprobs/content"),
                json!([entry(b'o'), entry(b'k')])
            );
            assert_eq!(flattened(&bodies, "/choices/0/token_ids"), token_ids);
            assert_eq!(bodies[0]["prompt_token_ids"], json!(prompt_ids));
            assert_eq!(json!(column(&bodies, "/choices/0/stop_reason").first()), stop);
        }
    }
}

#[tokio::test]
async fn echoed_logprobs_have_offsets_into_the_text_despite_a_bos_and_split_characters() {
    let fleet = Fleet::with(engine(&Toy::sentence_piece(&["▁"]), CONTEXT), &[], &[]).await;
    for stream in [false, true] {
        let fields = json!({"prompt": "aé b", "echo": true, "logprobs": 0, "max_tokens": 3,
            "return_token_ids": true, "stream": stream});
        let response = fleet.gateway.post(COMPLETIONS, fields);
        let call = fleet.engine.next_call().await;
        let token_ids = call.prompt().to_vec();
        let token_logprobs = vec![InputLogprob { value: Some(-1.0) }; token_ids.len()];
        let mut first = scored_chunk(&ids("ñ"));
        first.input_logprobs =
            Some(InputLogprobs { token_logprobs, token_ids, ..InputLogprobs::default() });
        call.send(Chunk(first));
        call.send(Chunk(scored_chunk(&ids("!"))));
        call.send(complete("length"));

        let response = response.await;
        let bodies = if stream { events(response).await } else { vec![whole(response).await.1] };
        assert_eq!(bodies[0]["object"], "text_completion");
        assert_eq!(joined(&bodies, "/choices/0/text"), "aé bñ!");
        assert_eq!(flattened(&bodies, "/choices/0/prompt_token_ids"), json!(call.prompt()));
        let of = |name| flattened(&bodies, &format!("/choices/0/logprobs/{name}"));
        assert_eq!(of("tokens"), json!(["<s>", " ", "a", "�", "�", " ", "b", "�", "�", "!"]));
        assert_eq!(of("text_offset"), json!([0, 0, 0, 1, 1, 2, 3, 4, 4, 5]));
        assert_eq!([&of("token_logprobs")[0], &of("top_logprobs")[0]], [&Value::Null; 2]);
        assert_eq!(
            [&of("top_logprobs")[2], &of("top_logprobs")[9]],
            [&json!({"a": -1.0}), &json!({"!": -0.5})]
        );
    }
}

#[tokio::test]
async fn a_request_and_an_answer_may_be_larger_than_a_nats_message() {
    let fleet = Fleet::with(engine(&Toy::byte_level(&[&[b'a'; 256]]), 8192), &[], &[]).await;
    let fields = json!({"user": "u".repeat(3 << 20), "max_tokens": 5000});
    let response = fleet.gateway.post(COMPLETIONS, fields);
    fleet.engine.next_call().await.send(chunk(&[Toy::FIRST; 5000]));
    assert!(whole(response.await).await.1["choices"][0]["text"] == "a".repeat(256 * 5000));
}

#[tokio::test]
async fn each_model_is_listed_once_and_found_by_its_name() {
    let fleet = Fleet::start(&[]).await;
    let url = fleet.engine.url();
    let _twin = fleet.bus.worker(INFERRY, &["--engine", &url]).await;
    let _other = fleet.bus.worker(INFERRY, &["--engine", &url, "--model", "other one"]).await;
    let listed = async {
        // On a busy machine, a worker may answer too late for one list.
        loop {
            let (_, list) = fleet.gateway.get("/v1/models").await;
            if !list["data"][1].is_null() {
                return list["data"].as_array().unwrap().clone();
            }
        }
    };
    let listed = in_time("both models", listed).await;
    assert_eq!(column(&listed, "/id"), [MODEL, "other one"]);
    assert_eq!(listed[0]["max_model_len"], CONTEXT);
    for path in ["/v1/models/acme/Toy-2.5", "/v1/models/acme%2FToy-2.5"] {
        assert_eq!(fleet.gateway.get(path).await, (200, listed[0].clone()));
    }
    assert_eq!(fleet.gateway.get("/v1/models/acme").await.0, 404);
}
