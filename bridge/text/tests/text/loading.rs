use std::collections::BTreeSet;

use inferry_testkit::Toy;
use serde_json::json;

use crate::*;

#[test]
fn truncation_and_padding_in_the_tokenizer_file_are_turned_off() {
    let mut toy = Toy::byte_level(&[]);
    toy.tokenizer["truncation"] =
        json!({"direction": "Right", "max_length": 128, "strategy": "LongestFirst", "stride": 0});
    toy.tokenizer["padding"] = json!({"strategy": {"Fixed": 128}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "</s>"});
    let plan = plan(&load(&toy.files()), &json!({"prompt": ["x".repeat(30), "x".repeat(300)]}));
    assert_eq!([0, 1].map(|index| plan.generation(index).prompt.len()), [30, 300]);
}

#[test]
fn unset_sampling_fields_come_from_generation_config_and_then_from_openai() {
    let config = json!({"temperature": 0.5, "top_k": 20, "top_p": 0.75, "max_new_tokens": 3});
    let model = load(&with_file(Toy::byte_level(&[]).files(), "generation_config.json", config));
    let sampling = plan(&model, &json!({"prompt": "x", "top_p": 0.25})).generation(0).sampling;
    assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (0.5, Some(20), 0.25));
    assert_eq!(
        (sampling.min_p, sampling.repetition_penalty, sampling.presence_penalty),
        (0.0, 1.0, 0.0)
    );
    assert_eq!(
        plan(&model, &json!({"prompt": "x", "top_k": -1})).generation(0).sampling.top_k,
        None
    );
}

#[test]
fn an_added_token_of_latin_letters_is_its_own_text() {
    let model = load(&Toy::byte_level(&[]).with_added(Toy::FIRST, "café", false).files());
    assert_eq!(answer(&model, &json!({"prompt": "x"}), one_by_one(&[Toy::FIRST])).text, "café");
}

#[test]
fn an_unusable_file_is_named() {
    let mut speech = Toy::byte_level(&[]);
    speech.tokenizer["decoder"] =
        json!({"type": "CTC", "pad_token": "<pad>", "word_delimiter_token": "|", "cleanup": true});
    let good = || Toy::byte_level(&[]).files();
    for (files, words) in [
        (Files::new(), "tokenizer.json: not found"),
        (with_file(good(), "tokenizer.json", "{"), "tokenizer.json"),
        (speech.files(), "CTC"),
        (
            with_file(good(), "tokenizer_config.json", "{\n,"),
            "tokenizer_config.json: key must be a string at line 2",
        ),
        (
            with_file(good(), "generation_config.json", json!({"top_p": 7})),
            "generation_config.json: top_p",
        ),
        (
            with_file(good(), "chat_template.jinja", "{% if %}"),
            "the chat template: unexpected end of block (line 1)",
        ),
    ] {
        let error = Model::load(&files, ModelOptions::default(), engine()).err().unwrap();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_config_may_have_a_byte_order_mark_and_pythons_infinity() {
    let config = "\u{feff}{\"eos_token_id\": 7, \"time_step_limit\": [0.0, Infinity]}";
    let model = load(&with_file(Toy::byte_level(&[]).files(), "config.json", config));
    assert_eq!(answer(&model, &json!({"prompt": "x"}), one_by_one(&[7, 97])).token_ids, [7]);
}

#[test]
fn the_fingerprint_follows_tokenizer_template_and_revision_alone() {
    let fingerprint = |files: Files, name: &str, revision: Option<&str>, template: Option<&str>| {
        let (revision, chat_template) = (revision.map(Into::into), template.map(Into::into));
        let options =
            ModelOptions { name: name.into(), revision, chat_template, ..ModelOptions::default() };
        Model::load(&files, options, engine()).unwrap().fingerprint().to_owned()
    };
    let files = || Toy::byte_level(&[]).files();
    let all = [
        fingerprint(files(), "a", None, None),
        fingerprint(files(), "b", None, None),
        fingerprint(files(), "a", Some("2"), None),
        fingerprint(files(), "a", None, Some("x")),
        fingerprint(Toy::byte_level(&[b"ab"]).files(), "a", None, None),
    ];
    assert_eq!((&all[0], BTreeSet::from_iter(&all).len()), (&all[1], 4));
}
