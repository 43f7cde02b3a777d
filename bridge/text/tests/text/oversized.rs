//! What is too long is refused without being built or tokenized whole, and what fits is not.

use inferry_schemas::{ErrorKind, Tokenize};
use inferry_testkit::Toy;
use serde_json::json;

use crate::families::*;
use crate::*;

/// On the fast path and through the crate.
fn both_paths() -> [Arc<Model>; 2] {
    let fast = Toy::byte_level(&[]);
    let mut library = fast.clone();
    library.tokenizer["normalizer"] = json!({"type": "NFKC"});
    let models = [fast, library].map(|toy| load(&toy.files()));
    assert_eq!(models.each_ref().map(|model| model.has_fast_tokenizer()), [true, false]);
    models
}

/// A token of 20 bytes, which a cut turns into as many.
fn rule() -> String {
    format!("<{}>", "-".repeat(18))
}

fn tokenize(model: &Model, query: &Value) -> Result<u64, JobError> {
    Ok(model.tokenize(Tokenize::from_json(query.to_string().as_bytes())?)?.count)
}

#[test]
fn a_prompt_that_is_far_too_long_is_refused_on_its_start() {
    for model in both_paths() {
        for unit in ["the sea ", "x", " ", "潮", "</s>"] {
            let text = unit.repeat(300_000);
            for (field, job) in [
                ("prompt", json!({"prompt": text})),
                ("prompt", json!({"prompt": ["a", text]})),
                ("messages", json!({"messages": [{"role": "user", "content": text}]})),
            ] {
                let error = try_plan(&model, &job).err().unwrap();
                assert!(error.is(ErrorKind::ContextExceeded), "{error}");
                assert_eq!(error.param.as_deref(), Some(field));
                assert!(error.message.contains("has over 512 tokens"), "{error}");
            }
        }
    }
}

#[test]
fn a_prompt_is_cut_without_reading_what_is_dropped() {
    // The fast path refuses a word this long, if it meets it.
    let endless = "x".repeat(5 << 20);
    for model in both_paths() {
        let chat = json!([{"role": "user", "content": format!("{endless}潮")}]);
        for (fields, kept) in [
            (json!({"prompt": format!("{endless}{}", "潮".repeat(9000))}), ids(&"潮".repeat(5))),
            (
                json!({"prompt": format!("a {endless}"), "truncation_side": "right"}),
                ids("a xxxxxxxxxxxxx"),
            ),
            (
                json!({"messages": chat, "truncate_prompt_tokens": 17}),
                [ids("x潮"), vec![Toy::EOS, Toy::BOS], ids("assistant: ")].concat(),
            ),
        ] {
            let job = merged(json!({"truncate_prompt_tokens": 15}), &fields);
            assert_eq!(*plan(&model, &job).generation(0).prompt, kept);
        }
    }
}

#[test]
fn a_cut_prompt_of_long_tokens_has_as_many_as_asked() {
    let toy = Toy::byte_level(&[]).with_added(Toy::FIRST, &rule(), false);
    let model = load_on(&toy.files(), EngineInfo { context_length: 20_000, ..engine() });
    let job = json!({"prompt": rule().repeat(90_000), "truncate_prompt_tokens": -1});
    assert_eq!(*plan(&model, &job).generation(0).prompt, [Toy::FIRST; 19_999]);
}

#[test]
fn a_prompt_of_long_tokens_fits_to_the_last_one() {
    let mut toy = Toy::byte_level(&[]).with_added(Toy::FIRST, &rule(), false);
    for normalizer in [Value::Null, json!({"type": "NFKC"})] {
        toy.tokenizer["normalizer"] = normalizer;
        let model = load_on(&toy.files(), EngineInfo { context_length: 20_000, ..engine() });
        let job = |count| json!({"prompt": rule().repeat(count)});
        assert_eq!(*plan(&model, &job(19_999)).generation(0).prompt, [Toy::FIRST; 19_999]);
        let error = try_plan(&model, &job(20_000)).err().unwrap();
        assert!(error.message.contains("has 20000 tokens"), "{error}");
    }
}

#[test]
fn a_query_counts_past_the_context_but_takes_no_endless_text() {
    let [fast, library] = both_paths();
    for model in [&fast, &library] {
        assert_eq!(tokenize(model, &json!({"prompt": "a ".repeat(50_000)})), Ok(100_000));
    }
    let endless = json!({"prompt": "x".repeat((4 << 20) + 1)});
    assert!(tokenize(&fast, &endless).unwrap_err().message.contains("no break between words"));
    assert_eq!(tokenize(&library, &endless).unwrap_err().code, 413);
}

#[test]
fn pythonic_arguments_share_one_bound_across_tools() {
    let properties = (0..100).map(|at| (format!("p{at}"), json!({"$ref": "#/$defs/A"})));
    let parameters = json!({"properties": serde_json::Map::from_iter(properties),
        "$defs": {"A": {"description": "x".repeat(5000)}}});
    let tool = |at| json!({"type": "function", "function": {"name": format!("f{at}"), "parameters": parameters}});
    let job =
        tool_chat(&json!({"tools": Vec::from_iter((0..20).map(tool)), "tool_choice": "required"}));
    let error = try_plan(&family("pythonic"), &job).err().unwrap();
    assert_eq!((error.code, error.param.as_deref()), (400, Some("tool_choice")));
    assert!(error.message.contains("too large to enforce"), "{error}");
}

#[test]
fn results_do_not_multiply_the_name_of_their_call() {
    let call = json!({"id": "a", "function": {"name": "f".repeat(100_000)}});
    let mut messages = vec![json!({"role": "assistant", "tool_calls": [call]})];
    messages.extend(vec![json!({"role": "tool", "tool_call_id": "a", "content": ""}); 10]);
    assert!(tokenize(&family("kimi"), &json!({"messages": messages})).unwrap() < 10_000);
}

#[test]
fn an_indent_does_not_multiply_a_deep_value() {
    let mut toy = Toy::byte_level(&[]);
    toy.config["chat_template"] = "{{ deep | default(0) | tojson(indent=64) | length }}".into();
    let deep = (0..100).fold(json!(vec![0; 20_000]), |inner, _| json!([inner]));
    let job = chat(&json!({"chat_template_kwargs": {"deep": deep}}));
    let error = try_plan(&load(&toy.files()), &job).err().unwrap();
    assert!(error.message.contains("bytes at most"), "{error}");
}
