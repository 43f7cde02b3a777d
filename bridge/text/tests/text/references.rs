//! Checks against tiktoken, mistral-common and DeepSeek's encoders, all in `ORACLE_PYTHON`.

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use serde_json::json;

use crate::families::*;
use crate::oracles::ask;
use crate::*;

fn load_answered(answer: &Value) -> Arc<Model> {
    let file = answer["file"].as_str().unwrap();
    let files = with_file(Files::new(), answer["name"].as_str().unwrap(), file);
    load_on(&files, EngineInfo { context_length: 1 << 20, ..engine() })
}

fn assert_ids(model: &Arc<Model>, jobs: &[Value], answer: &Value) {
    assert_eq!(answer["ids"].as_array().unwrap().len(), jobs.len());
    for (at, job) in jobs.iter().enumerate() {
        let ids = plan(model, job).generation(0).prompt;
        assert_eq!(
            json!(*ids),
            answer["ids"][at],
            "{} {}: {job}",
            answer["name"],
            answer["version"]
        );
    }
}

#[test]
#[ignore = "needs tiktoken and mistral-common: ./dev real vllm-smg"]
fn ranked_tokenizers_give_their_references_ids() {
    let mut runner = TestRunner::deterministic();
    let made = (0..2000).map(|_| tokenizing::text().new_tree(&mut runner).unwrap().current());
    let written = [include_str!("oracle.py"), include_str!("../../../../docs/tools.md")];
    let prose = "Привет, мир! 你好，世界abc漢字Def。こんにちは 안녕하세요 مرحبا بالعالم नमस्ते दुनिया ÇA Y'EST 1234567";
    // In a prompt, these two are Tekken's special tokens, and its reference reads them as text.
    let texts = made.chain(written.map(str::to_owned)).chain([prose.to_owned()]);
    let texts = Vec::from_iter(texts.map(|it| json!(it.replace("s>", "s >").replace('[', "[ "))));
    let jobs = Vec::from_iter(texts.iter().map(|text| json!({"prompt": text})));
    let answers = ask("tokenize", &texts);
    assert_eq!(answers.len(), 2);
    for answer in answers {
        assert_ids(&load_answered(&answer), &jobs, &answer);
    }
}

fn chats() -> Vec<Value> {
    let say = |role: &str, content: &str| json!({"role": role, "content": content});
    let (system, user) = (say("system", "Be brief."), say("user", "When is <high> tide? 🌊"));
    let call = |id, name, arguments: Value| {
        let function = json!({"name": name, "arguments": arguments.to_string()});
        json!({"id": id, "type": "function", "function": function})
    };
    let arguments = json!({"path": "a\"\né", "qty": 2, "more": {"k": [1.5, null]}});
    let calls =
        [call("call00001", "cat", arguments), call("call00002", "cat", json!({"all": true}))];
    let calling = json!({"role": "assistant", "content": "", "tool_calls": calls});
    let [one, two] = ["call00001", "call00002"]
        .map(|id| json!({"role": "tool", "tool_call_id": id, "content": "at \"six\""}));
    let answer = say("assistant", "At six.");
    vec![
        json!({"messages": [user]}),
        json!({"messages": [system, user, answer, user]}),
        tool_chat(&json!({"messages": [system, user]})),
        tool_chat(&json!({"messages": [system, user, calling, one, two]})),
        tool_chat(&json!({"messages": [system, user, calling, one, two, answer, user]})),
    ]
}

#[test]
#[ignore = "needs mistral-common: ./dev real vllm-smg"]
fn a_tekken_models_chats_equal_those_of_mistral_common() {
    let answers = ask("mistral", &chats());
    assert_eq!(answers.len(), 4);
    for answer in answers {
        assert_ids(&load_answered(&answer), &chats(), &answer);
    }
}

#[test]
#[ignore = "needs vLLM: ./dev real vllm-smg"]
fn deepseeks_chats_equal_those_of_its_encoders() {
    let with = |thinking| {
        let fields = json!({"chat_template_kwargs": {"thinking": thinking}});
        chats().into_iter().map(move |mut job| {
            for turn in job["messages"].as_array_mut().unwrap() {
                if turn["role"] == "assistant" {
                    (turn["reasoning"], turn["reasoning_content"]) = ("Hm.".into(), "Hm.".into());
                }
            }
            merged(job, &fields)
        })
    };
    let jobs = Vec::from_iter(with(false).chain(with(true)));
    let answers = ask("deepseek", &jobs);
    assert_eq!(answers.len(), 2);
    for answer in answers {
        let model = ranked::deepseek(answer["version"].as_str().unwrap(), answer["file"].as_str());
        for (at, job) in jobs.iter().enumerate() {
            assert_eq!(json!(prompt(&model, job).unwrap()), answer["prompts"][at], "job {at}");
        }
    }
}
