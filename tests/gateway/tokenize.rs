//! vLLM's tokenizer routes, and the subjects behind them.

use inferry_local::NatsServer;

use crate::*;

#[tokio::test]
async fn texts_and_chats_become_the_ids_that_a_job_would_have_and_back() {
    let fleet = Fleet::with(engine(&Toy::sentence_piece(&["▁"]), CONTEXT), &[], &[]).await;
    let tokenize = async |fields| fleet.gateway.ask("/tokenize", fields).await.1;
    let (bos, space) = (Toy::BOS, Toy::FIRST);
    assert_eq!(
        tokenize(json!({"model": null, "return_token_strs": true})).await,
        json!({"count": 4, "max_model_len": CONTEXT, "tokens": [bos, space, 72, 105],
            "token_strs": ["<s>", "▁", "<0x48>", "<0x69>"]})
    );
    assert_eq!(
        tokenize(json!({"add_special_tokens": false})).await["tokens"],
        json!([space, 72, 105])
    );
    assert_eq!(tokenize(json!({"prompt": "", "add_special_tokens": false})).await["count"], 0);

    let messages = json!([{"role": "user", "content": "Hi"}]);
    let _job = fleet.gateway.post(CHAT, json!({}));
    let call = fleet.engine.next_call().await;
    assert_eq!(
        tokenize(json!({"prompt": null, "messages": messages})).await["tokens"],
        json!(call.prompt())
    );
    let closed =
        tokenize(json!({"prompt": null, "messages": messages, "add_generation_prompt": false}))
            .await;
    let (_, text) = fleet.gateway.ask("/detokenize", json!({"tokens": closed["tokens"]})).await;
    assert_eq!(text, json!({"prompt": "<s>user: Hi</s>"}));
    let (_, text) = fleet.gateway.ask("/detokenize", json!({"tokens": [space, 72, 0xc3]})).await;
    assert_eq!(text["prompt"], "H\u{fffd}");

    let (_, info) = fleet.gateway.get("/tokenizer_info").await;
    assert_eq!([&info["bos_token"], &info["eos_token"]], ["<s>", "</s>"]);
    assert!(info["chat_template"].as_str().unwrap().contains("add_generation_prompt"));

    let plain = fleet.bus.request("llm.v1.tokenize.acme/Toy-2.5", &json!({"prompt": "Hi"})).await;
    assert_eq!(plain["count"], 4);
}

#[tokio::test]
async fn what_cannot_be_tokenized_is_a_400_that_names_the_field() {
    let fleet = Fleet::start(&[]).await;
    let cases = [
        ("/tokenize", json!({"prompt": null}), "prompt"),
        ("/tokenize", json!({"prompt": [1]}), "prompt"),
        ("/tokenize", json!({"add_special_tokens": 1}), "add_special_tokens"),
        ("/tokenize", json!({"chat_template": "x"}), "chat_template"),
        ("/detokenize", json!({"tokens": [-1]}), "tokens"),
        ("/detokenize", json!({"tokens": [65, 999_999]}), "tokens"),
    ];
    for (path, fields, param) in cases {
        let (status, body) = fleet.gateway.ask(path, fields).await;
        assert_eq!((status, &body["error"]["param"]), (400, &json!(param)), "{body}");
    }
}

#[tokio::test]
async fn requests_and_replies_larger_than_a_message_go_in_parts() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "max_payload: 16384").unwrap();
    let server = NatsServer::start(None, &["--config", config.path().to_str().unwrap()]).await;
    let (bus, engine) = (Bus::on(server.unwrap()).await, engine(&story::tokenizer(), CONTEXT));
    let _worker = bus.worker(INFERRY, &["--engine", &engine.url()]).await;
    let gateway = Gateway::start(&bus, &[]).await;

    let text = "The tide, \"潮\", turns.\n".repeat(2000);
    let (_, tokenized) = gateway.ask("/tokenize", json!({"prompt": text})).await;
    assert!(tokenized["tokens"] == json!(ids(&text)));
    let (_, back) = gateway.ask("/detokenize", json!({"tokens": tokenized["tokens"]})).await;
    assert!(back["prompt"] == text);
}
