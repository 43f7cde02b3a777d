//! What is wrong before a job starts is told by the status.

use crate::*;

#[tokio::test]
async fn a_bad_request_is_a_400_that_names_its_field_streamed_or_not() {
    let fleet = Fleet::start(&[]).await;
    let turn = |role, content| json!({"messages": [{"role": role, "content": content}]});
    let long = "x".repeat(600);
    let cases = [
        (CHAT, turn("user", json!(long)), "messages"),
        (CHAT, json!({"model": null}), "model"),
        (CHAT, json!({"messages": null, "prompt": "x"}), "messages"),
        (CHAT, json!({"temperature": "hot"}), "temperature"),
        (CHAT, json!({"n": 1_000_000_000}), "n"),
        (CHAT, json!({"lora_path": "a"}), "lora_path"),
        (CHAT, json!({"stream_options": {"include_usage": 1}}), "stream_options.include_usage"),
        (CHAT, json!({"function_call": {"name": "f"}}), "function_call"),
        (CHAT, json!({"functions": [{"name": "f"}], "tools": [{}]}), "functions"),
        (CHAT, json!({"tools": [{"type": "custom", "custom": 1}]}), "tools[0]"),
        (
            CHAT,
            json!({"tools": [{"type": "custom", "custom": {"name": "f", "format": {"type": "grammar"}}}]}),
            "tools[0].custom.format",
        ),
        (COMPLETIONS, json!({"prompt": long}), "prompt"),
        (COMPLETIONS, json!({"prompt": null}), "prompt"),
        (COMPLETIONS, json!({"messages": []}), "messages"),
        (MESSAGES, turn("user", json!(long)), "prompt is too long"),
        (MESSAGES, json!({"max_tokens": null}), "max_tokens"),
        (MESSAGES, json!({"messages": []}), "messages"),
        (MESSAGES, turn("tool", json!("x")), "messages[0].role"),
        (MESSAGES, turn("user", json!([{"type": "image"}])), "messages[0].content[0].source"),
        (
            MESSAGES,
            turn("user", json!([{"type": "tool_result"}])),
            "messages[0].content[0].tool_use_id",
        ),
        (MESSAGES, json!({"system": 1}), "system"),
        (MESSAGES, json!({"stop_sequences": [""]}), "stop_sequences"),
        (MESSAGES, json!({"tools": [{"type": "web_search_20250305"}]}), "tools[0].type"),
        (MESSAGES, json!({"tool_choice": "auto"}), "tool_choice"),
        (MESSAGES, json!({"thinking": true}), "thinking.type"),
        (MESSAGES, json!({"output_config": {"format": 1}}), "output_config.format"),
        (MESSAGES, json!({"mcp_servers": [{}]}), "mcp_servers"),
        (MESSAGES, json!({"n": 2}), "n"),
        (MESSAGES, json!({"prompt_logprobs": 0}), "prompt_logprobs"),
        (
            MESSAGES,
            turn("user", json!([{"type": "document", "source": {"type": "url"}}])),
            "messages[0].content[0].source",
        ),
    ];
    for (path, mut fields, named) in cases {
        for stream in [false, true] {
            fields["stream"] = stream.into();
            let (status, body) = fleet.gateway.ask(path, fields.clone()).await;
            let error = &body["error"];
            assert_eq!((status, &error["type"]), (400, &json!("invalid_request_error")), "{body}");
            assert!(error["message"].as_str().unwrap().starts_with(&format!("{named}:")), "{body}");
            match path {
                MESSAGES => assert_eq!(body["type"], "error"),
                _ => assert_eq!(error["param"], named.split(['.', '[']).next().unwrap()),
            }
        }
    }
    for garbage in [&b""[..], b"{", b"[1]", b"{\"model\": \"\xff\"}", &b"[".repeat(100_000)] {
        for path in ROUTES {
            let request = fleet.gateway.request("POST", path).body(garbage.to_vec());
            assert_eq!(whole(send(request).await).await.0, 400);
        }
    }
    assert!(fleet.engine.is_idle().await);
}

#[tokio::test]
async fn an_unknown_model_or_route_is_a_404_and_no_name_harms_the_connection_to_nats() {
    let fleet = Fleet::start(&[]).await;
    for model in ["nobody", ">", "*", "a b\r\nPUB x 0", "..", &"é".repeat(256), &"x".repeat(9000)]
    {
        for path in [CHAT, COMPLETIONS, "/tokenize"] {
            let (status, body) =
                fleet.gateway.ask(path, json!({"model": model, "stream": true})).await;
            assert_eq!((status, &body["error"]["code"]), (404, &json!("model_not_found")));
        }
        let (status, body) = fleet.gateway.ask(MESSAGES, json!({"model": model})).await;
        assert_eq!((status, &body["error"]["type"]), (404, &json!("not_found_error")));
    }
    assert!(!fleet.gateway.process.stderr().contains("disconnected"));
    assert_eq!(fleet.gateway.ask("/v1/moderations", json!({})).await.0, 404);
    let wrong_method = send(fleet.gateway.request("GET", CHAT)).await;
    assert_eq!(
        (wrong_method.status().as_u16(), wrong_method.headers()["allow"].as_bytes()),
        (405, &b"POST"[..])
    );
}

#[tokio::test]
async fn a_full_fleet_is_a_429_with_retry_after() {
    let flags = ["--max-concurrency", "1", "--max-queue", "0"];
    let fleet = Fleet::with(engine(&story::tokenizer(), CONTEXT), &flags, &[]).await;
    let _running = fleet.gateway.post(CHAT, json!({}));
    let _call = fleet.engine.next_call().await;
    for response in ROUTES.map(|path| fleet.gateway.post(path, json!({"stream": true}))) {
        let response = response.await;
        assert_eq!(response.headers()["retry-after"], "1");
        assert!(response.headers().contains_key("retry-after-ms"));
        let (status, body) = whole(response).await;
        assert_eq!((status, &body["error"]["type"]), (429, &json!("rate_limit_error")));
    }
}

#[tokio::test]
async fn a_body_that_is_too_large_endless_or_slow_is_cut_off() {
    let bus = Bus::start().await;
    let gateway = Gateway::start(&bus, &[]).await;
    let announced = gateway.raw(CHAT, "content-length: 99999999999", "").await;
    assert!(read_to_close(announced).await.starts_with("HTTP/1.1 413"));

    // As Python's clients do, it sends all before it reads.
    let mut endless = gateway.raw(MESSAGES, "transfer-encoding: chunked", "").await;
    let mebibyte = format!("100000\r\n{}\r\n", " ".repeat(1 << 20));
    for _ in 0..48 {
        endless.write_all(mebibyte.as_bytes()).await.unwrap();
    }
    let response = read_to_close(endless).await;
    assert!(response.starts_with("HTTP/1.1 413") && response.contains("request_too_large"));

    let gateway = Gateway::start(&bus, &["--client-timeout", "1"]).await;
    let mut slow_head = TcpStream::connect(&gateway.address).await.unwrap();
    slow_head.write_all(b"POST /v1/completions HTTP/1.1\r\nhost").await.unwrap();
    let slow_body = gateway.raw(CHAT, "content-length: 100", "{").await;
    assert!(read_to_close(slow_body).await.starts_with("HTTP/1.1 408"));
    assert_eq!(read_to_close(slow_head).await, "");
}

#[tokio::test]
async fn a_key_is_needed_in_either_header_except_for_probes() {
    let mut fleet = Fleet::start(&["--api-key", "first-key,second-key", "--log", "debug"]).await;
    let cases: [(&[(&str, &str)], u16); 8] = [
        (&[], 401),
        (&[("authorization", "Bearer first-ke")], 401),
        (&[("authorization", "Basic first-key")], 401),
        (&[("x-api-key", "")], 401),
        (&[("authorization", "Bearer first-key")], 200),
        (&[("authorization", "bearer second-key")], 200),
        (&[("x-api-key", "second-key")], 200),
        (&[("authorization", "Bearer dummy"), ("x-api-key", "first-key")], 200),
    ];
    for (headers, status) in cases {
        let request = fleet.gateway.request("POST", "/tokenize").body(body("/tokenize", json!({})));
        let request =
            headers.iter().fold(request, |request, (name, key)| request.header(*name, *key));
        assert_eq!(send(request).await.status(), status, "{headers:?}");
    }
    for path in ROUTES {
        let (status, body) = fleet.gateway.ask(path, json!({})).await;
        assert_eq!((status, &body["error"]["type"]), (401, &json!("authentication_error")));
    }
    for (path, status) in [("/v1/models", 401), ("/health", 200), ("/ready", 200)] {
        assert_eq!(fleet.gateway.get(path).await.0, status);
    }
    fleet.gateway.process.logged("/ready").await;
    assert!(!fleet.gateway.process.stderr().contains("-key"));

    let mut keyless =
        Process::spawn(INFERRY, &["gateway", "--listen", "127.0.0.1:0", "--api-key", ""]);
    assert!(!keyless.exit().await.success() && keyless.stderr().contains("can't be empty"));
}

#[tokio::test]
async fn a_reply_says_that_its_connection_ends_if_it_comes_before_the_body() {
    let gateway = Gateway::start(&Bus::start().await, &["--api-key", "key"]).await;
    for (path, lines, status) in [
        (CHAT, "x-api-key: wrong", 401),
        ("/v1/nothing", "x-api-key: key", 404),
        (CHAT, "x-api-key: key\r\ncontent-encoding: gzip", 415),
    ] {
        let socket = gateway.raw(path, &format!("{lines}\r\ncontent-length: 2"), "").await;
        let response = read_to_close(socket).await;
        assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{response}");
        assert!(response.contains("connection: close"), "{response}");
    }
    let response = send(gateway.request("POST", CHAT).bearer_auth("key").body("{")).await;
    assert!(response.status() == 400 && !response.headers().contains_key("connection"));
}
