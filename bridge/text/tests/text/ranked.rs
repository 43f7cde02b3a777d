//! Models whose files have ranks in place of a `tokenizer.json`, or a script in place of a template.
//! `references` compares them with their makers' code.

use base64::prelude::{BASE64_STANDARD, Engine};
use inferry_testkit::Toy;
use serde_json::json;

use crate::families::*;
use crate::*;

/// The bytes, then four tokens. "abc" has a lower rank than "ab", so it is made from "bc".
fn tokens() -> Vec<String> {
    let longer = ["bc", "abc", "ab", "漢字"].map(|it| it.as_bytes().to_vec());
    (0..=255).map(|byte| vec![byte]).chain(longer).map(|it| BASE64_STANDARD.encode(it)).collect()
}

fn roomy(files: &Files) -> Arc<Model> {
    load_on(files, EngineInfo { context_length: 1 << 16, ..engine() })
}

fn ids_of(model: &Arc<Model>, job: &Value) -> Vec<u32> {
    plan(model, job).generation(0).prompt.to_vec()
}

#[test]
fn a_tiktoken_file_loads_however_it_was_saved() {
    let lines = Vec::from_iter(tokens().iter().zip(0..).map(|(it, rank)| format!("{it} {rank}")));
    let added = json!({"261": {"content": "<|im_end|>", "special": true}});
    let config = json!({"added_tokens_decoder": added, "eos_token": "<|im_end|>"});
    let files = |text: String| {
        with_file(with_file(Files::new(), "tokenizer_config.json", &config), "tiktoken.model", text)
    };
    for text in [lines.join("\n"), format!("\u{feff}{}\r\n\r\n", lines.join("\r\n"))] {
        let model = roomy(&files(text));
        let job = json!({"prompt": "abcab漢字<|im_end|>"});
        assert_eq!(ids_of(&model, &job), [257, 258, 259, 261]);
        assert_eq!(answer(&model, &job, one_by_one(&[259, 257, 261, 97])).text, "漢字abc");
    }
    let broken = files(lines.join("\n").replace(" 7\n", " 70\n"));
    let error = Model::load(&broken, ModelOptions::default(), engine()).err().unwrap();
    assert!(error.to_string().starts_with("tiktoken.model: line 8 "), "{error}");
}

#[test]
fn a_tekken_file_is_a_whole_model() {
    let vocab = Vec::from_iter(tokens().into_iter().map(|it| json!({"token_bytes": it})));
    let config = json!({"pattern": r"\p{L}+|\P{L}", "default_vocab_size": 358,
        "default_num_special_tokens": 100, "version": "v3"});
    let file = json!({"config": config, "vocab": vocab});
    let model = roomy(&with_file(Files::new(), "tekken.json", file));
    assert_eq!(ids_of(&model, &json!({"prompt": "abcab"})), [1, 357, 197, 198]);
    let job = json!({"messages": [{"role": "user", "content": "abc"}]});
    assert_eq!(ids_of(&model, &job), [1, 3, 357, 4]);

    let call = ids(r#"[{"name": "pwd", "arguments": {}}]"#).into_iter().map(|byte| byte + 100);
    let output = Vec::from_iter([9].into_iter().chain(call).chain([2]));
    let choice = answer(&model, &tool_chat(&json!({})), one_by_one(&output));
    assert_eq!(summary(&choice), json!(["", "", [["pwd", {}]], "tool_calls"]));
}

pub fn deepseek(version: &str, script: Option<&str>) -> Arc<Model> {
    let mut toy = Toy::byte_level(&[]);
    toy.config["chat_template"] = Value::Null;
    let config = json!({"model_type": format!("deepseek_{version}")});
    let mut files = with_file(toy.files(), "config.json", config);
    files.extend(script.map(|it| (format!("encoding/encoding_ds{version}.py"), it.into())));
    roomy(&files)
}

#[test]
fn deepseek_models_with_no_template_chat_and_call_tools() {
    let script = "TOOLS_TEMPLATE = \"\"\"Use <{dsml_token}invoke>:\r\n{tool_schemas}\"\"\"";
    for version in ["v32", "v4"] {
        for (script, words) in [(None, "To call tools"), (Some(script), "Use <｜DSML｜invoke>:\n{")]
        {
            let (model, job) = (deepseek(version, script), tool_chat(&json!({})));
            assert_eq!(model.template_warnings().is_empty(), script.is_some());
            assert!(prompt(&model, &job).unwrap().contains(words), "{version}");
            let calls = crate::learning::sample_calls();
            let turn = crate::learning::turn_with(&model, &calls).unwrap();
            assert_eq!(summary(&read(&model, &job, &turn)), json!(["", "", calls, "tool_calls"]));
        }
    }
}
