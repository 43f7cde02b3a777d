use inferry_generation::Constraint;
use inferry_testkit::Toy;
use serde_json::json;

use crate::*;

fn toy() -> Arc<Model> {
    load(&Toy::byte_level(&[]).files())
}

fn assert_refused(base: Value, cases: &[(Value, &str, &str)]) {
    let model = toy();
    for (fields, param, words) in cases {
        let error = try_plan(&model, &merged(base.clone(), fields)).err().expect(param);
        assert_eq!(
            (error.code, error.param.as_deref(), error.retryable),
            (400, Some(*param), false),
            "{error}"
        );
        assert!(error.message.contains(words), "{error}");
    }
}

#[test]
fn a_bad_value_is_refused_with_what_is_allowed() {
    assert_refused(
        json!({"prompt": "x"}),
        &[
            (json!({"temperature": -0.1}), "temperature", "from 0 to 2"),
            (json!({"temperature": 2.1}), "temperature", "from 0 to 2"),
            (json!({"top_p": -0.1}), "top_p", "from 0 to 1"),
            (json!({"prompt_logprobs": -1}), "prompt_logprobs", "from 0 to 20"),
            (json!({"prompt_logprobs": true}), "prompt_logprobs", "whole number"),
            (json!({"truncate_prompt_tokens": 0}), "truncate_prompt_tokens", "1 to 512, or -1"),
            (json!({"truncate_prompt_tokens": 513}), "truncate_prompt_tokens", "1 to 512, or -1"),
            (json!({"truncation_side": "top"}), "truncation_side", "left or right"),
            (json!({"allowed_token_ids": [258]}), "allowed_token_ids", "0 to 257"),
            (json!({"allowed_token_ids": [-1]}), "allowed_token_ids", "token id"),
            (json!({"allowed_token_ids": vec![1; 1025]}), "allowed_token_ids", "1024"),
            (json!({"bad_words": [" "]}), "bad_words", "whitespace"),
            (json!({"bad_words": ["x".repeat(257)]}), "bad_words", "256 bytes"),
            (json!({"bad_words": vec!["x"; 129]}), "bad_words", "128 words"),
            (json!({"bad_words": vec!["x".repeat(205); 5]}), "bad_words", "1024 tokens"),
            (json!({"cache_salt": "x".repeat(1025)}), "cache_salt", "1024"),
            (json!({"verbosity": "loud"}), "verbosity", "low, medium or high"),
            (json!({"top_k": -2}), "top_k", "0 or -1"),
            (json!({"min_p": 1.5}), "min_p", "from 0 to 1"),
            (json!({"frequency_penalty": 9}), "frequency_penalty", "from -2 to 2"),
            (json!({"presence_penalty": -3}), "presence_penalty", "from -2 to 2"),
            (json!({"repetition_penalty": 2e-38}), "repetition_penalty", "from 0.01"),
            (json!({"repetition_penalty": 1e300}), "repetition_penalty", "to 100"),
            (json!({"n": 0}), "n", "from 1 to 128"),
            (json!({"n": i64::MAX}), "n", "from 1 to 128"),
            (json!({"n": 128, "prompt": vec!["x"; 129]}), "n", "16384"),
            (json!({"prompt": vec!["x"; 4097]}), "prompt", "4096"),
            (json!({"max_tokens": 0}), "max_tokens", "echo"),
            (json!({"max_completion_tokens": -1}), "max_completion_tokens", "1 or more"),
            (
                json!({"max_tokens": 3, "max_completion_tokens": 4}),
                "max_completion_tokens",
                "disagrees",
            ),
            (json!({"min_tokens": 9, "max_tokens": 8}), "min_tokens", "at most max_tokens, 8"),
            (json!({"min_tokens": 17}), "min_tokens", "16"),
            (json!({"min_tokens": 512, "max_tokens": 600}), "min_tokens", "at most 511"),
            (json!({"logprobs": 21}), "logprobs", "from 0 to 20"),
            (json!({"logprobs": true}), "logprobs", "a number"),
            (json!({"stop": [""]}), "stop", "1 to 4096 bytes"),
            (json!({"stop": vec!["x"; 257]}), "stop", "256"),
            (json!({"stop_token_ids": [258]}), "stop_token_ids", "0 to 257"),
            (json!({"stop_token_ids": vec![1; 1025]}), "stop_token_ids", "1024"),
            (
                json!({"stop_token_ids": [1, 2, 3, 4], "min_tokens": 1}),
                "stop_token_ids",
                "at most 3",
            ),
            (json!({"logit_bias": {"258": 1}}), "logit_bias", "0 to 257"),
            (json!({"logit_bias": {"-1": 1}}), "logit_bias", "token id"),
            (json!({"logit_bias": {"07": 1}}), "logit_bias", "token id"),
            (json!({"logit_bias": {"7": 101}}), "logit_bias", "-100 to 100"),
            (
                json!({"logit_bias": {"1": 1, "2": 1, "3": 1, "4": 1, "5": 1}}),
                "logit_bias",
                "at most 4",
            ),
            (json!({"prompt": ""}), "prompt", "empty"),
            (json!({"prompt": []}), "prompt", "empty"),
            (json!({"prompt": ["x", ""]}), "prompt", "prompt 1 is empty"),
            (json!({"prompt": ["x", [258]]}), "prompt", "258"),
            (json!({"prompt": "x".repeat(512)}), "prompt", "512 tokens and the context holds 512"),
            (json!({"model": "other"}), "model", "\"toy\""),
            (json!({"top_logprobs": 2}), "top_logprobs", "completion"),
        ],
    );
}

#[test]
fn a_bad_chat_is_refused() {
    let user = |content| json!({"messages": [{"role": "user", "content": content}]});
    assert_refused(
        user(json!("x")),
        &[
            (json!({"messages": []}), "messages", "at least one"),
            (json!({"messages": null}), "messages", "at least one"),
            (json!({"messages": [{"role": "robot", "content": "x"}]}), "messages", "assistant"),
            (user(json!(null)), "messages", "needs content"),
            (user(json!([{"type": "image_url", "image_url": {}}])), "messages", "neither"),
            (user(json!("x".repeat(600))), "messages", "620 tokens and the context holds 512"),
            (json!({"prompt": "x"}), "prompt", "chat"),
            (json!({"echo": true}), "echo", "chat"),
            (json!({"logprobs": 3}), "logprobs", "a bool"),
            (json!({"top_logprobs": 3}), "top_logprobs", "`logprobs`"),
            (json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs", "0 to 20"),
            (json!({"tools": [{"type": "function"}]}), "tools", "function"),
            (json!({"tool_choice": "required"}), "tool_choice", "auto"),
            (
                json!({"chat_template_kwargs": {"messages": []}}),
                "chat_template_kwargs",
                "`messages`",
            ),
        ],
    );
}

#[test]
fn a_field_that_would_change_the_answer_is_refused() {
    assert_refused(
        json!({"prompt": "x"}),
        &[
            (json!({"lora_path": "a"}), "lora_path", "not supported"),
            (json!({"guided_json": {"type": "object"}}), "guided_json", "not supported"),
            (json!({"guided_json": {}}), "guided_json", "not supported"),
            (json!({"best_of": 2}), "best_of", "only 1"),
            (json!({"add_special_tokens": false}), "add_special_tokens", "only true"),
            (json!({"return_hidden_states": true}), "return_hidden_states", "hidden states"),
        ],
    );
}

#[test]
fn a_bad_constraint_is_refused() {
    assert_refused(
        json!({"prompt": "x"}),
        &[
            (json!({"regex": "a", "ebnf": "b"}), "ebnf", "one constraint"),
            (
                json!({"response_format": {"type": "json_object"}, "json_schema": {}}),
                "json_schema",
                "one constraint",
            ),
            (
                json!({"structured_outputs": {"regex": "a", "choice": ["b"]}}),
                "structured_outputs",
                "one constraint",
            ),
            (
                json!({"structured_outputs": {"whitespace_pattern": " "}}),
                "structured_outputs",
                "whitespace_pattern",
            ),
            (json!({"structured_outputs": {"choice": []}}), "structured_outputs", "at least one"),
            (json!({"response_format": {"type": "json_schema"}}), "response_format", "json_schema"),
            (json!({"response_format": {"type": "xml"}}), "response_format", "json_object"),
            (json!({"json_schema": "{nope"}), "json_schema", "an object"),
            (json!({"regex": ""}), "regex", "empty"),
            (json!({"regex": "a", "min_tokens": 2}), "min_tokens", "regex"),
            (json!({"regex": "a", "ignore_eos": true}), "ignore_eos", "regex"),
        ],
    );
}

#[test]
fn every_form_of_constraint_is_understood_with_its_key_order() {
    let text = r#"{"z":1,"a":2}"#;
    let (object, schema) = (json!({"z": 1, "a": 2}), || Some(Constraint::JsonSchema(text.into())));
    for (fields, constraint) in [
        (json!({"response_format": {"type": "text"}}), None),
        (json!({"response_format": {"type": "json_object"}}), Some(Constraint::JsonObject)),
        (
            json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "strict": true, "schema": object}}}),
            schema(),
        ),
        (
            json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n"}}}),
            Some(Constraint::JsonSchema(r#"{"type":"object"}"#.into())),
        ),
        (json!({"json_schema": object}), schema()),
        (json!({"json_schema": text, "response_format": {"type": "text"}}), schema()),
        (json!({"structured_outputs": {"json": object, "regex": null}}), schema()),
        (json!({"structured_outputs": {"regex": "a"}}), Some(Constraint::Regex("a".into()))),
        (json!({"structured_outputs": {"grammar": "g"}}), Some(Constraint::Grammar("g".into()))),
    ] {
        let plan = plan(&toy(), &merged(json!({"prompt": "x"}), &fields));
        assert_eq!(plan.generation(0).sampling.constraint, constraint, "{fields}");
    }
}

#[tokio::test]
async fn text_that_the_vocabulary_cannot_spell_is_refused_and_not_shortened() {
    let model = load(&inferry_testkit::smollm2_files().await);
    let error = try_plan(&model, &json!({"prompt": "a\u{4}b"})).err().unwrap();
    assert_eq!((error.code, error.param.as_deref()), (400, Some("prompt")));
    assert!(error.message.contains("U+0004"), "{error}");
}

#[test]
fn an_id_must_be_the_tokenizers_and_the_engines() {
    for (vocab_size, id) in [(300, 258), (200, 200)] {
        let model = load_on(
            &Toy::byte_level(&[]).files(),
            EngineInfo { vocab_size: Some(vocab_size), ..engine() },
        );
        assert!(try_plan(&model, &json!({"prompt": [id - 1]})).is_ok());
        assert_eq!(try_plan(&model, &json!({"prompt": [id]})).err().unwrap().code, 400);
    }
}

#[test]
fn only_unknown_fields_are_warned_of_and_the_list_is_bounded() {
    let harmless = json!({"prompt": "x", "user": "u", "metadata": {}, "stream_options": {}, "lora_path": null,
        "use_beam_search": false, "length_penalty": 1.0, "best_of": 1, "tools": [], "temperature": null,
        "prompt_logprobs": false, "allowed_token_ids": [], "bad_words": [], "cache_salt": ""});
    assert_eq!(plan(&toy(), &harmless).warnings(), [""; 0]);

    let nested = json!({"prompt": "x", "response_format": {"type": "json_object", "schema": {}}});
    assert!(plan(&toy(), &nested).warnings()[0].contains("response_format.schema"));

    let unknown = (0..40).map(|at| (format!("field{at}{}", "x".repeat(1000)), json!(1))).collect();
    let plan = plan(&toy(), &merged(harmless, &Value::Object(unknown)));
    assert!(plan.warnings()[0].contains("field0") && plan.warnings()[0].len() < 200);
    assert_eq!(plan.warnings()[32..], ["and 8 more"]);
}

#[test]
fn a_seed_that_the_engine_cannot_take_is_warned_of() {
    for (seed, seeds, warnings) in [
        (-5, [Some(-5), Some(-4)], 0),
        (-1, [None, Some(0)], 1),
        (i32::MAX.into(), [Some(i32::MAX.into()), Some(0)], 1),
        (i64::MAX, [Some(i32::MAX.into()), Some(0)], 1),
    ] {
        let plan = plan(&toy(), &json!({"prompt": "x", "n": 2, "seed": seed}));
        assert_eq!([0, 1].map(|index| plan.generation(index).seed), seeds);
        assert_eq!(
            plan.warnings().iter().filter(|warning| warning.contains("seed")).count(),
            warnings
        );
    }
}

#[test]
fn max_tokens_has_a_default_for_each_kind_and_is_cut_to_the_context() {
    for (job, max_tokens) in [
        (json!({"prompt": "x"}), 16),
        (json!({"prompt": "x".repeat(511)}), 1),
        (json!({"prompt": "x", "max_completion_tokens": i64::MAX}), 511),
        (json!({"prompt": "x", "max_tokens": 0, "echo": true}), 1),
        (json!({"messages": [{"role": "user", "content": "x"}]}), 512 - 21),
    ] {
        assert_eq!(plan(&toy(), &job).generation(0).max_tokens, max_tokens, "{job}");
    }
}

#[test]
fn a_bad_word_is_barred_after_a_space_too_if_that_is_as_many_other_tokens() {
    let toy = Toy::byte_level(&[]).with_added(Toy::FIRST, " a", false);
    let plan = plan(&load(&toy.files()), &json!({"prompt": "x", "bad_words": ["ab", " c"]}));
    let sampling = plan.generation(0).sampling;
    let words = Vec::from_iter(sampling.bad_words.iter().map(|it| (&*it.text, it.ids.clone())));
    assert_eq!(words, [("ab", ids("ab")), (" ab", vec![Toy::FIRST, 98]), ("c", ids("c"))]);
    assert!(!plan.can_continue_exactly());
}

#[test]
fn a_cut_prompt_keeps_the_bos_that_its_tokenizer_adds_and_is_resumed_as_cut() {
    let model = load(&Toy::sentence_piece(&["▁", "a", "b", "c"]).files());
    let [space, a, b, c] = [0, 1, 2, 3].map(|at| Toy::FIRST + at);
    for (fields, expected) in [
        (json!({}), vec![Toy::BOS, b, c]),
        (json!({"truncation_side": "right"}), vec![Toy::BOS, space, a]),
        (json!({"truncate_prompt_tokens": 1}), vec![c]),
        (json!({"truncate_prompt_tokens": 512}), vec![Toy::BOS, space, a, b, c]),
        (json!({"prompt": [Toy::BOS, a, b, c]}), vec![a, b, c]),
        (json!({"resume": [{"index": 0, "token_ids": [a]}]}), vec![Toy::BOS, b, c, a]),
    ] {
        let job = merged(json!({"prompt": "abc", "truncate_prompt_tokens": 3}), &fields);
        assert_eq!(*plan(&model, &job).generation(0).prompt, expected, "{fields}");
    }
}

#[test]
fn another_fingerprint_is_a_retryable_409() {
    let model = toy();
    assert!(try_plan(&model, &json!({"prompt": "x", "fingerprint": model.fingerprint()})).is_ok());
    let error = try_plan(&model, &json!({"prompt": "x", "fingerprint": "fp_0"})).err().unwrap();
    assert_eq!((error.code, error.retryable), (409, true));
}

#[test]
fn what_an_engine_cannot_do_is_refused_in_its_name() {
    let capabilities = Capabilities {
        constraints: false,
        min_tokens: false,
        hidden_states: false,
        seeded: false,
        max_repetition_penalty: 2,
        ..Capabilities::full("Feeble")
    };
    let model = load_on(&Toy::byte_level(&[]).files(), EngineInfo { capabilities, ..engine() });
    let fields = json!({"regex": "a", "min_tokens": 1, "return_hidden_states": true, "repetition_penalty": 2.5});
    for (field, value) in fields.as_object().unwrap() {
        let error = try_plan(&model, &json!({"prompt": "x", field: value})).err().unwrap();
        assert!(error.param.as_ref() == Some(field) && error.message.contains("Feeble"), "{error}");
    }
    assert!(
        plan(&model, &json!({"prompt": "x", "seed": 1})).warnings()[0]
            .contains("Feeble takes no seed")
    );
}
