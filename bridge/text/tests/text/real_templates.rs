use inferry_testkit::Toy;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::families::*;
use crate::*;

/// The hashes are of what transformers 5.19 renders, with today's date as `DATE`. Null is a refusal.
/// DeepSeek's template gets its arguments as text.
#[test]
fn prompts_equal_those_of_transformers() {
    let expected: Value = serde_json::from_str(include_str!("prompt_hashes.json")).unwrap();
    let date = regex::Regex::new(r"\d{4}-\d\d-\d\d").unwrap();
    let mut toy = Toy::byte_level(&[]);
    toy.config = json!({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"});
    for (name, cases) in expected["hashes"].as_object().unwrap() {
        let model = load_with(&toy, source(name), ModelOptions::default());
        for (case, hash) in cases.as_object().unwrap() {
            let prompt = prompt(&model, &expected["jobs"][case]);
            let ours = prompt.as_ref().ok().map(|prompt| {
                let hash = Sha256::digest(date.replace_all(prompt, "DATE").as_bytes());
                String::from_iter(hash[..16].iter().map(|byte| format!("{byte:02x}")))
            });
            assert_eq!(json!(ours), *hash, "{name}, {case}: {prompt:?}");
        }
    }
}

#[test]
fn system_turns_that_may_fall_back_keep_their_place_in_every_template() {
    let roles = ["system", "user", "system", "assistant", "user", "system"];
    let turn = |(at, role)| json!({"role": role, "content": format!("Part {at}"), "fallback_role": "user"});
    let job = json!({"messages": Vec::from_iter(roles.iter().enumerate().map(turn))});
    for name in FAMILIES.iter().map(|family| family.0).chain(["gemma", "gemma3", "llama3"]) {
        let prompt = prompt(&family(name), &job).unwrap_or_else(|error| panic!("{name}: {error}"));
        let places: Vec<_> =
            (0..roles.len()).map(|at| prompt.find(&format!("Part {at}"))).collect();
        assert!(places[0].is_some() && places.is_sorted(), "{name}: {prompt}");
    }
}

#[test]
fn the_parsers_follow_from_the_template() {
    let others = [
        ("smollm2", "none", "none"),
        ("llama3", "none", "none"),
        ("gemma3", "none", "none"),
        ("gemma4", "learnt", "gemma"),
        ("deepseek_r1_distill", "deepseek", "think"),
        ("mistral_medium_3_5", "mistral", "mistral"),
    ];
    for (name, tools, reasoning) in FAMILIES.into_iter().chain(others) {
        let model = family(name);
        assert_eq!((model.tool_parser(), model.reasoning_parser()), (tools, reasoning), "{name}");
    }
}

#[test]
fn flags_override_detection_and_change_the_fingerprint() {
    let options = |tools: &str, reasoning: &str| ModelOptions {
        tool_parser: Some(tools.to_owned()),
        reasoning_parser: Some(reasoning.to_owned()),
        ..ModelOptions::default()
    };
    let toy = Toy::byte_level(&[]);
    let (same, other) = (options("hermes", "think"), options("pythonic", "none"));
    let [same, other] = [same, other].map(|options| load_with(&toy, source("qwen3"), options));
    assert_eq!(same.fingerprint(), family("qwen3").fingerprint());
    assert_ne!(same.fingerprint(), other.fingerprint());
    assert_eq!(
        summary(&read(&other, &tool_chat(&json!({})), "[pwd()]<think>")),
        json!(["", "<think>", [["pwd", {}]], "tool_calls"])
    );
    let error = Model::load(&toy.files(), options("qwen9", "none"), engine()).err().unwrap();
    assert!(error.to_string().starts_with("--tool-parser") && error.to_string().contains("hermes"));
}

#[test]
fn earlier_turns_reach_each_template_in_its_own_terms() {
    let job = |arguments: &str, fields: Value| {
        let call = json!({"id": "c1", "type": "function", "function": {"name": "cat", "arguments": arguments}});
        let turn =
            merged(json!({"role": "assistant", "content": null, "tool_calls": [call]}), &fields);
        let result = json!({"role": "tool", "tool_call_id": "c1", "content": "ok"});
        tool_chat(&json!({"messages": [{"role": "user", "content": "Hej"}, turn, result]}))
    };
    let dry = r#"{"dry":true}"#;
    for (name, job, part) in [
        ("qwen2_5", job(dry, json!({})), r#""arguments": {"dry": true}"#),
        ("qwen2_5", job("", json!({})), r#""arguments": {}"#),
        ("qwen3_5_think", job(dry, json!({})), "\nTrue\n"),
        ("qwen3", job(dry, json!({"reasoning": "plan"})), "\nplan\n"),
        ("gptoss", job(dry, json!({"reasoning": "plan"})), ">plan<"),
        ("gptoss", job(dry, json!({"reasoning": "plan", "content": "Wait"})), ">Wait<"),
        (
            "gptoss",
            chat(&json!({"tools": [{"type": "function", "function": {"name": "ping"}}]})),
            "ping",
        ),
        ("kimi", job(dry, json!({})), "<|im_tool|>functions.cat:0ok"),
    ] {
        let prompt = prompt(&family(name), &job).unwrap();
        assert!(prompt.contains(part), "{name}: {prompt}");
    }
}

#[test]
fn text_parts_are_joined_by_the_template_if_it_can() {
    let with = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let part = |text| json!({"type": "text", "text": text});
    for (name, joined) in [("qwen2_5", "a\nb"), ("llama3_1", "a\nb"), ("qwen3_5_think", "ab")] {
        let prompt = |content| prompt(&family(name), &with(content));
        assert_eq!(prompt(json!([part("Hej")])), prompt(json!("Hej")), "{name}");
        assert_eq!(prompt(json!([part("a"), part("b")])), prompt(json!(joined)), "{name}");
        let error = prompt(json!([{"type": "image_url", "image_url": {"url": "x"}}])).unwrap_err();
        assert!(error.code == 400 && error.message.contains("is an image"), "{error}");
    }
}
