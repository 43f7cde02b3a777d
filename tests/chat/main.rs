//! Reasoning and tool calls through the `inferry` binary, on a scripted engine and on real vLLM.

#![cfg(test)]

use inferry_proto::vllm_smg::ModelInfo;
use inferry_proto::vllm_smg::sampling_params::Constraint;
use inferry_testkit::vllm_http::ask;
use inferry_testkit::{Bus, Script, ScriptedEngine, Toy, chunk};
use serde_json::{Value, json};

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
const TEMPLATE: &str = "{{ tools | tojson }} in <tool_call> tags: {{ messages[0].content }}<think>";
const CALL: &str =
    "<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"Brest\"}}\n</tool_call>";

fn job() -> Value {
    let properties = json!({
        "port": {"type": "string", "enum": ["Brest", "Cork"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    });
    let parameters =
        json!({"type": "object", "properties": properties, "required": ["port", "days"]});
    json!({
        "messages": [{"role": "user", "content": "When is high tide in Brest?"}],
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": parameters}}],
        "tool_choice": "required",
        "parallel_tool_calls": false,
    })
}

fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

#[tokio::test]
async fn each_choice_reasons_and_calls_and_a_second_call_aborts_the_engine() {
    let mut toy = Toy::byte_level(&[]);
    toy.config["chat_template"] = TEMPLATE.into();
    let info = ModelInfo {
        served_model_name: "toy".to_owned(),
        max_context_length: 4096,
        ..ModelInfo::default()
    };
    let engine =
        ScriptedEngine::start(Script { tokenizer: Some(toy.files()), ..Script::new(info) });
    let bus = Bus::start().await;
    let worker = bus.worker(INFERRY, &["--engine", &engine.url()]).await;
    assert!(worker.stderr().contains("tool_parser=hermes reasoning_parser=think"));

    let mut job = job();
    job["n"] = 2.into();
    let mut call_ids = std::collections::BTreeSet::new();
    for _ in 0..2 {
        let mut inbox = bus.send("llm.v1.chat.toy", job.to_string()).await;
        for _ in 0..2 {
            let call = engine.next_call().await;
            assert!(matches!(call.params().constraint, Some(Constraint::StructuralTag(_))));
            call.send(chunk(&ids(&format!("Hm</think>{CALL}{CALL}"))));
            call.aborted().await;
        }
        let result = inbox.frame().await;
        assert_eq!(result["usage"]["reasoning_tokens"], 2 * "Hm</think>".len());
        for choice in result["choices"].as_array().unwrap() {
            let [call] = &choice["tool_calls"].as_array().unwrap()[..] else { panic!("{choice}") };
            assert_eq!(
                call["function"],
                json!({"name": "tide", "arguments": r#"{"port": "Brest"}"#})
            );
            assert_eq!(
                [&choice["reasoning"], &choice["text"], &choice["finish_reason"]],
                ["Hm", "", "tool_calls"]
            );
            call_ids.insert(call["id"].to_string());
        }
    }
    assert_eq!(call_ids.len(), 4);
}

#[tokio::test]
#[ignore = "needs real vLLM: ./dev real vllm-smg"]
async fn a_required_call_is_valid_in_every_format() {
    let url = std::env::var("VLLM_URL").expect("VLLM_URL, which `./dev real vllm-smg` sets");
    let mut job = job();
    (job["temperature"], job["max_tokens"]) = (0.into(), 200.into());
    // A model this small would pad its call with whitespace, or think, up to the limit.
    job["frequency_penalty"] = 1.into();
    for parser in inferry_text::tool_parser_names().into_iter().filter(|name| *name != "learnt") {
        let bus = Bus::start().await;
        let _worker = bus
            .worker(
                INFERRY,
                &["--engine", &url, "--tool-parser", parser, "--reasoning-parser", "none"],
            )
            .await;
        let result = ask(&bus.nats, &job).await;
        let choice = &result["choices"][0];
        assert_eq!(
            [&choice["finish_reason"], &choice["text"]],
            ["tool_calls", ""],
            "{parser}: {result}"
        );
        let function = &choice["tool_calls"][0]["function"];
        let arguments: Value =
            serde_json::from_str(function["arguments"].as_str().unwrap()).unwrap();
        let is_valid = function["name"] == "tide"
            && matches!(arguments["port"].as_str(), Some("Brest" | "Cork"))
            && matches!(arguments["days"].as_u64(), Some(1..=9));
        assert!(is_valid, "{parser}: {function}");
    }
}
