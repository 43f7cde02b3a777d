//! `/v1/responses`: the job that a request becomes, and what the SDK's tests can't see of its answer.

use inferry_proto::vllm_smg::generate_response;
use inferry_testkit::scored_chunk;

use crate::stand_in::StandIn;
use crate::*;

fn function(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

#[tokio::test]
async fn items_become_turns() {
    let mut fleet = StandIn::start(&[]).await;
    let said = |kind, text| json!([{"type": kind, "text": text}]);
    let input = json!([
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": said("input_text", "Tides?")},
        {"type": "web_search_call", "id": "ws_1"},
        {"type": "reasoning", "summary": said("summary_text", "Hm."), "content": said("reasoning_text", "Tables.")},
        {"type": "function_call", "call_id": "1", "namespace": "sea", "name": "tide", "arguments": "{}"},
        {"type": "message", "id": "msg_1", "role": "assistant", "content": said("output_text", "And:")},
        {"type": "custom_tool_call", "call_id": "2", "name": "sql", "input": "SELECT 1"},
        {"type": "function_call_output", "call_id": "1", "output": "06:12"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": said("input_text", "1 row")},
        {"type": "reasoning", "summary": said("summary_text", "Hm."), "encrypted_content": "x"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "late"}]},
        {"role": "user", "content": "Why?"},
    ]);
    let job = fleet.job_of(RESPONSES, json!({"instructions": "Sail.", "input": input})).await;
    let call = |id, name, arguments| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let calls =
        [call("1", "sea__tide", json!("{}")), call("2", "sql", json!({"input": "SELECT 1"}))];
    let messages = json!([
        {"role": "system", "content": "Sail.", "fallback_role": "user"},
        {"role": "developer", "content": "Be brief.", "fallback_role": "user"},
        {"role": "user", "content": "Tides?"},
        {"role": "assistant", "content": "And:", "reasoning_content": "Tables.", "tool_calls": calls},
        {"role": "tool", "content": "06:12", "tool_call_id": "1"},
        {"role": "tool", "content": "1 row", "tool_call_id": "2"},
        {"role": "assistant", "content": "No.", "reasoning_content": "Hm."},
        {"role": "user", "content": "Why?"},
    ]);
    assert_eq!((&job["messages"], &job["tools"]), (&messages, &json!([function("late")])));
}

#[tokio::test]
async fn fields_become_a_chats() {
    let mut fleet = StandIn::start(&[]).await;
    let grammar = json!({"type": "grammar", "syntax": "regex", "definition": "a+"});
    let tools = json!([
        {"type": "web_search"},
        {"type": "namespace", "name": "sea", "description": "The sea.", "tools": [
            {"type": "function", "name": "tide", "description": "Its tides.", "strict": true},
            {"type": "custom", "name": "hum", "format": grammar},
        ]},
    ]);
    let schema = json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]});
    let functions = json!([
        {"type": "function", "function": {"name": "sea__tide", "description": "The sea.\n\nIts tides.", "strict": true}},
        {"type": "function", "function": {"name": "sea__hum",
            "description": "`input` must match this regex grammar:\na+", "parameters": schema}},
    ]);
    let tide = json!({"type": "function", "name": "sea.tide"});
    let allowed = json!({"type": "allowed_tools", "mode": "auto", "tools": [tools[0], tide]});
    let only_tide = json!({"mode": "auto", "tools": [function("sea__tide")]});
    let format = json!({"type": "json_schema", "name": "any", "schema": schema, "strict": true});
    for (mut fields, pointer, expected) in [
        (json!({}), "/tools", functions),
        (json!({"tool_choice": "required"}), "/tool_choice", json!("required")),
        (json!({"tool_choice": tide}), "/tool_choice", function("sea__tide")),
        (
            json!({"tool_choice": {"type": "custom", "namespace": "sea", "name": "hum"}}),
            "/tool_choice",
            function("sea__hum"),
        ),
        (json!({"tool_choice": allowed}), "/tool_choice/allowed_tools", only_tide),
        (json!({"text": {"format": format}}), "/response_format/json_schema/schema", schema),
        (
            json!({"text": {"format": {"type": "json_object"}}}),
            "/response_format/type",
            json!("json_object"),
        ),
        (json!({"reasoning": {"effort": "low"}}), "/reasoning_effort", json!("low")),
        (json!({"max_output_tokens": 9}), "/max_tokens", json!(9)),
        (json!({"top_logprobs": 2}), "/logprobs", json!(true)),
        (json!({"prompt_cache_key": "k"}), "/prompt_cache_key", json!("k")),
        (json!({"seed": 5}), "/seed", json!(5)),
    ] {
        fields["tools"] = tools.clone();
        assert_eq!(fleet.job_of(RESPONSES, fields).await.pointer(pointer), Some(&expected));
    }
}

#[tokio::test]
async fn a_bad_request_is_a_400_that_names_its_field_streamed_or_not() {
    let fleet = Fleet::start(&[]).await;
    let item = |item| json!({"input": [item]});
    let tool = json!({"type": "function", "name": "a__b"});
    let twin =
        json!({"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "b"}]});
    let cases = [
        (
            json!({"previous_response_id": "resp_1"}),
            "previous_response_id",
            "whole conversation as `input`",
        ),
        (json!({"conversation": "conv_1"}), "conversation", "whole conversation"),
        (json!({"background": true}), "background", "stream"),
        (json!({"prompt": {"id": "pmpt_1"}}), "prompt", "instructions"),
        (json!({"model": null}), "model", "required"),
        (json!({"input": null}), "input", "required"),
        (json!({"input": 1}), "input", "a string or a list"),
        (json!({"input": "x".repeat(600)}), "input", "maximum context length is 512"),
        (json!({"input": vec![0; 600_000]}), "input", "too many JSON values"),
        (item(json!("Hi")), "input[0]", "object"),
        (item(json!({"id": "msg_1"})), "input[0]", "store: false"),
        (item(json!({"type": "compaction"})), "input[0]", "compaction"),
        (item(json!({"role": "tool", "content": ""})), "input[0].role", "user"),
        (
            item(json!({"role": "user", "content": [{"type": "input_file"}]})),
            "input[0].content[0]",
            "input_file",
        ),
        (item(json!({"type": "function_call_output", "output": ""})), "input[0].call_id", "string"),
        (json!({"instructions": []}), "instructions", "string"),
        (json!({"messages": []}), "input", "/v1/chat/completions"),
        (json!({"n": 2}), "n", "/v1/chat/completions"),
        (json!({"max_output_tokens": 0}), "max_output_tokens", "at least 1"),
        (json!({"temperature": 9}), "temperature", "2"),
        (json!({"tools": [function("chat")]}), "tools[0].name", "string"),
        (json!({"tools": [tool, twin]}), "tools[1].tools[0].name", "a__b"),
        (json!({"tools": [tool], "tool_choice": {"type": "web_search"}}), "tool_choice", "forced"),
        (
            json!({"tools": [tool], "tool_choice": {"type": "function", "name": "c"}}),
            "tool_choice",
            "\"c\"",
        ),
        (json!({"text": {"format": {"type": "json_schema"}}}), "text.format", "schema"),
        (json!({"text": {"verbosity": "loud"}}), "text.verbosity", "medium"),
        (json!({"reasoning": {"effort": "some"}}), "reasoning.effort", "medium"),
        (json!({"include": "all"}), "include", "list"),
    ];
    for (mut fields, named, words) in cases {
        for stream in [false, true] {
            fields["stream"] = stream.into();
            let (status, body) = fleet.gateway.ask(RESPONSES, fields.clone()).await;
            let message = body["error"]["message"].as_str().unwrap();
            assert!(message.starts_with(&format!("{named}:")) && message.contains(words), "{body}");
            let field = named.split(['.', '[']).next().unwrap();
            assert_eq!((status, &body["error"]["param"]), (400, &json!(field)));
        }
    }
    for garbage in ["", "{", "[1]", r#"{"input"#, r#"{"input": ["#, r#"{"input": "", "input": ""}"#]
    {
        assert_eq!(
            send(fleet.gateway.request("POST", RESPONSES).body(garbage)).await.status(),
            400
        );
    }
    assert!(fleet.engine.is_idle().await);
}

#[tokio::test]
async fn logprobs_are_those_of_the_text_however_the_engine_chunks_it() {
    let fleet = Fleet::start(&[]).await;
    let said = ids(&FULL_TURN.replace("Tables.", "Let me see.").replace("see.<tool", "sée.<tool"));
    let tools = json!([{"type": "function", "name": "tide"}]);
    for (stream, size) in [(false, 1), (true, 1), (true, 7), (true, said.len())] {
        let fields = json!({"tools": tools, "top_logprobs": 1, "stream": stream});
        let response = fleet.gateway.post(RESPONSES, fields);
        let call = fleet.engine.next_call().await;
        for ids in said.chunks(size) {
            call.send(generate_response::Response::Chunk(scored_chunk(ids)));
        }
        send_text(call, "");
        let body = match stream {
            true => events(response.await).await.pop().unwrap()["response"].take(),
            false => whole(response.await).await.1,
        };
        let part = &body["output"][1]["content"][0];
        assert_eq!(part["text"], "Let me sée.");
        assert_eq!(
            flattened(part["logprobs"].as_array().unwrap(), "/bytes"),
            json!(ids("Let me sée."))
        );
    }
}

#[tokio::test]
async fn an_answer_of_nothing_is_an_empty_message() {
    let fleet = Fleet::start(&[]).await;
    let (whole_one, _) = fleet.answered(RESPONSES, json!({}), "").await;
    let (stream, _) = fleet.answered(RESPONSES, json!({"stream": true}), "").await;
    for body in [whole(whole_one).await.1, events(stream).await.pop().unwrap()["response"].take()] {
        assert_eq!(column(body["output"].as_array().unwrap(), "/content/0/text"), [""]);
    }
}

#[tokio::test]
async fn a_stream_that_fails_ends_with_an_error_and_a_failed_response() {
    let fleet = Fleet::start(&[]).await;
    let babble = async {
        loop {
            garble(fleet.engine.next_call().await);
        }
    };
    let response =
        async { events(fleet.gateway.post(RESPONSES, json!({"stream": true})).await).await };
    let events = tokio::select! { () = babble => unreachable!(), events = response => events };
    let [.., error, failed] = events.as_slice() else { panic!("{events:?}") };
    assert_eq!((&error["type"], &error["code"]), (&json!("error"), &json!("undecodable_token")));
    assert_eq!(failed["type"], "response.failed");
    assert_eq!(
        failed["response"]["error"],
        json!({"code": "server_error", "message": error["message"]})
    );
    assert_eq!(failed["response"]["output"][0]["status"], "incomplete");
    assert_eq!(
        column(&events, "/sequence_number"),
        Vec::from_iter((0..events.len()).map(Value::from))
    );
}
