//! Anthropic's requests as prompts, and the shapes of its responses.

use inferry_proto::vllm_smg::generate_response::Response::Chunk;
use inferry_proto::vllm_smg::sampling_params::Constraint;
use inferry_testkit::complete;

use crate::*;

fn tools() -> Value {
    json!([{"name": "tide", "input_schema": {"type": "object"}, "cache_control": {"type": "ephemeral"}}])
}

#[tokio::test]
async fn blocks_are_started_filled_and_stopped_in_turn_however_the_engine_chunks() {
    let fleet = Fleet::start(&[]).await;
    for size in [1, 7, FULL_TURN.len()] {
        let response = fleet.gateway.post(MESSAGES, json!({"tools": tools(), "stream": true}));
        let call = fleet.engine.next_call().await;
        ids(FULL_TURN).chunks(size).for_each(|piece| call.send(chunk(piece)));
        let prompt_tokens = call.prompt().len();
        send_text(call, "");
        let events = events(response.await).await;

        let outline = |event: &Value| {
            let parts = ["/type", "/index", "/content_block/type", "/delta/type"];
            let parts = parts.iter().filter_map(|pointer| event.pointer(pointer));
            parts.map(Value::to_string).collect::<Vec<_>>().join(" ").replace('"', "")
        };
        let mut outline: Vec<_> = events.iter().map(outline).collect();
        outline.dedup();
        let expected = [
            "message_start",
            "content_block_start 0 thinking",
            "content_block_delta 0 thinking_delta",
            "content_block_delta 0 signature_delta",
            "content_block_stop 0",
            "content_block_start 1 text",
            "content_block_delta 1 text_delta",
            "content_block_stop 1",
            "content_block_start 2 tool_use",
            "content_block_delta 2 input_json_delta",
            "content_block_stop 2",
            "message_delta",
            "message_stop",
        ];
        assert_eq!(outline, expected);
        assert_eq!(events[0]["message"]["usage"]["input_tokens"], prompt_tokens);
        assert_eq!(joined(&events, "/delta/thinking"), "Tables.");
        assert_eq!(joined(&events, "/delta/text"), "Let me see.");
        assert_eq!(joined(&events, "/delta/partial_json"), r#"{"port": "Brest"}"#);
        assert_eq!(column(&events, "/delta/stop_reason"), ["tool_use"]);
    }
}

#[tokio::test]
async fn the_matched_stop_sequence_is_named_and_cached_tokens_are_counted_apart() {
    let fleet = Fleet::start(&[]).await;
    for stream in [false, true] {
        let messages = json!([{"role": "user", "content": "x".repeat(70)}]);
        let fields =
            json!({"messages": messages, "stop_sequences": ["Whoa", "Halt"], "stream": stream});
        let response = fleet.gateway.post(MESSAGES, fields);
        let call = fleet.engine.next_call().await;
        assert_eq!(call.prompt().len(), 90);
        let Chunk(mut said) = chunk(&ids("Go. Halt! On")) else { unreachable!() };
        said.cached_tokens = 64;
        call.send(Chunk(said));

        let (stop, usage) = if stream {
            let last = events(response.await).await.into_iter().nth_back(1).unwrap();
            (last["delta"].clone(), last["usage"].clone())
        } else {
            let (_, message) = whole(response.await).await;
            assert_eq!(message["content"], json!([{"type": "text", "text": "Go. "}]));
            (message.clone(), message["usage"].clone())
        };
        assert_eq!([&stop["stop_reason"], &stop["stop_sequence"]], ["stop_sequence", "Halt"]);
        let counts = ["input_tokens", "cache_read_input_tokens", "output_tokens"];
        assert_eq!(counts.map(|name| usage[name].clone()), [26, 64, 8]);
    }
}

#[tokio::test]
async fn a_history_gives_the_prompt_of_its_openai_twin_and_is_counted_alike() {
    let fleet = Fleet::start(&[]).await;
    let theirs = json!({
        "system": [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}],
        "tools": tools(),
        "metadata": {"user_id": "u"},
        "messages": [
            {"role": "user", "content": "Tide?"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm", "signature": "s"},
                {"type": "redacted_thinking", "data": "d"},
                {"type": "tool_use", "id": "t1", "name": "tide", "input": {"port": "Cork"}},
            ]},
            {"role": "user", "content": [
                {"type": "text", "text": "Well?", "cache_control": {"type": "ephemeral"}},
                {"type": "tool_result", "tool_use_id": "t1", "is_error": true,
                    "content": [{"type": "text", "text": "no port"}]},
            ]},
            {"role": "user", "content": "Hurry."},
            {"role": "assistant", "content": "At"},
        ],
    });
    let function = json!({"name": "tide", "arguments": r#"{"port": "Cork"}"#});
    let twin = json!({
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}],
        "continue_final_message": true,
        "messages": [
            {"role": "system", "content": "Be brief.\nBe kind."},
            {"role": "user", "content": "Tide?"},
            {"role": "assistant", "reasoning_content": "Hm",
                "tool_calls": [{"id": "t1", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "t1", "content": "Error: no port"},
            {"role": "user", "content": "Well?\nHurry."},
            {"role": "assistant", "content": "At"},
        ],
    });
    let (response, prompt) = fleet.answered(MESSAGES, theirs.clone(), " six.").await;
    assert_eq!(prompt, fleet.answered(CHAT, twin, "").await.1);
    let (_, message) = whole(response).await;
    assert_eq!([&message["content"][0]["text"], &message["stop_reason"]], [" six.", "end_turn"]);
    assert_eq!(message.get("warnings"), None);
    let (_, count) = fleet.gateway.ask("/v1/messages/count_tokens?beta=true", theirs).await;
    assert_eq!(count, json!({"input_tokens": message["usage"]["input_tokens"]}));
}

#[tokio::test]
async fn documents_and_the_results_of_anthropics_own_tools_become_text() {
    let fleet = Fleet::start(&[]).await;
    let text = |text| json!({"type": "text", "text": text});
    let page = json!({"type": "document", "source": {"type": "text", "data": "Page"}});
    let messages = json!([
        {"role": "user", "content": [
            {"type": "document", "title": "T", "source": {"type": "content", "content": [text("a"), text("b")]}},
            {"type": "search_result", "source": "S", "title": "U", "content": [text("c")]},
        ]},
        {"role": "assistant", "content": [
            {"type": "server_tool_use", "id": "1", "name": "s", "input": {}},
            {"type": "server_tool_use", "id": "2", "name": "f", "input": {}},
            {"type": "web_search_tool_result", "tool_use_id": "1", "content": [{"url": "u", "encrypted_content": "x"}]},
            {"type": "web_fetch_tool_result", "tool_use_id": "2", "content": {"type": "web_fetch_result", "content": page}},
            text("Found."),
        ]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "3", "status": "failed", "content": [page]}]},
    ]);
    let (_, prompt) = fleet.answered(MESSAGES, json!({"messages": messages}), "").await;
    let mut turns = Vec::from_iter(prompt.split("</s><s>"));
    let calls = turns.remove(1);
    assert!(
        calls.starts_with("assistant: [") && calls.matches("arguments").count() == 2,
        "{calls}"
    );
    let expected = [
        "<s>user: <document>\ntitle: T\na\nb\n</document>\n\
         <search_result>\ntitle: U\nsource: S\nc\n</search_result>",
        r#"tool: [{"url":"u"}]"#,
        "tool: <document>\nPage\n</document>",
        "assistant: Found.",
        "tool: Error: <document>\nPage\n</document>",
        "assistant: ",
    ];
    assert_eq!(turns, expected);
}

#[tokio::test]
async fn a_tool_that_anthropic_defines_reaches_the_model_with_its_arguments() {
    let fleet = Fleet::with(engine(&story::tokenizer(), 4096), &[], &[]).await;
    for (kind, has, lacks) in [
        ("bash_20250124", "restart", "path"),
        ("text_editor_20250429", "old_str", "insert_text"),
        ("text_editor_20250728", "insert_text", "rename"),
        ("memory_20250818", "new_path", "restart"),
    ] {
        let search = json!({"type": "tool_search_tool_regex", "name": "tool_search_tool_regex"});
        let tools = json!({"tools": [search, {"type": kind, "name": "own"}]});
        let (_, prompt) = fleet.answered(MESSAGES, tools, "").await;
        assert!(
            prompt.contains(has) && !prompt.contains(lacks) && !prompt.contains("search"),
            "{prompt}"
        );
    }
}

#[tokio::test]
async fn an_agents_billing_line_and_system_turns_leave_the_prompts_start_alone() {
    let plain = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let strict = "{% for m in messages %}{% if m.role == 'system' and not loop.first %}\
        {{ raise_exception('system must be first') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let hoisting = "{% for m in messages if m.role == 'system' %}[system]{{ m.content }}{% endfor %}\
        {% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let demoted = "[system]Code.[user]Hi\n\nPlan mode.\n\nGo.";
    let kept = "[system]Code.[user]Hi[system]Plan mode.[user]Go.";
    for (template, expected) in [(plain, kept), (strict, demoted), (hoisting, demoted)] {
        let mut toy = Toy::byte_level(&[]);
        toy.config["chat_template"] = template.into();
        let fleet = Fleet::with(engine(&toy, CONTEXT), &[], &[]).await;
        let line = "x-anthropic-billing-header: cc_version=2.1; cch=";
        let blocks = json!([{"type": "text", "text": format!("{line}1;")}, {"type": "text", "text": "Code."}]);
        for system in [blocks, json!(format!("{line}2;\nCode."))] {
            let messages = json!([
                {"role": "user", "content": "Hi"},
                {"role": "system", "content": [{"type": "text", "text": "Plan mode."}]},
                {"role": "user", "content": "Go."},
            ]);
            let fields = json!({"system": system, "messages": messages});
            assert_eq!(fleet.answered(MESSAGES, fields, "").await.1, expected);
        }
    }
}

#[tokio::test]
async fn thinking_formats_and_forced_tools_reach_the_template_and_the_engine() {
    let mut toy = Toy::byte_level(&[]);
    toy.config["chat_template"] =
        "{{ tools and '<tool_call>' }} {{ enable_thinking }} {{ reasoning_effort }}".into();
    let fleet = Fleet::with(engine(&toy, CONTEXT), &[], &[]).await;
    let fields = json!({"thinking": {"type": "enabled", "budget_tokens": 99}, "output_config": {"effort": "max"}});
    let (response, prompt) = fleet.answered(MESSAGES, fields, "").await;
    assert_eq!(prompt, "None True max");
    assert!(whole(response).await.1["warnings"][0].as_str().unwrap().contains("budget_tokens"));
    let (_, prompt) = fleet.answered(MESSAGES, json!({"thinking": {"type": "disabled"}}), "").await;
    assert_eq!(prompt, "None False ");

    let format = json!({"type": "json_schema", "schema": {"type": "object"}});
    let _formatted = fleet.gateway.post(MESSAGES, json!({"output_config": {"format": format}}));
    assert!(matches!(
        fleet.engine.next_call().await.params().constraint,
        Some(Constraint::JsonSchema(_))
    ));
    let _forced =
        fleet.gateway.post(MESSAGES, json!({"tools": tools(), "tool_choice": {"type": "any"}}));
    let is_forced =
        |call: &Call| matches!(call.params().constraint, Some(Constraint::StructuralTag(_)));
    while !is_forced(&fleet.engine.next_call().await) {}
}

#[tokio::test]
async fn a_call_that_the_limit_cuts_has_an_empty_input_and_a_warning() {
    let fleet = Fleet::start(&[]).await;
    let response = fleet.gateway.post(MESSAGES, json!({"tools": tools()}));
    let call = fleet.engine.next_call().await;
    call.send(chunk(&ids(FULL_TURN.split_once("est").unwrap().0)));
    call.send(complete("length"));
    let (_, message) = whole(response.await).await;
    assert_eq!([&message["stop_reason"], &message["content"][2]["name"]], ["max_tokens", "tide"]);
    assert_eq!(message["content"][2]["input"], json!({}));
    assert!(message["warnings"][0].as_str().unwrap().contains("no whole JSON"));
}
