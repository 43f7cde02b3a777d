//! The rules of the text, case by case.

use inferry_generation::{EngineInfo, Finish, Step, Token};
use inferry_schemas::{Encoding, Event, Frame, Usage};
use inferry_testkit::Toy;
use serde_json::{Value, json};

use crate::*;

const EOS: u32 = Toy::EOS;
const A: u32 = Toy::FIRST;
const B: u32 = A + 1;
const C: u32 = A + 2;

fn completion(fields: Value) -> Value {
    merged(json!({"prompt": "x"}), &fields)
}

fn chat(fields: Value) -> Value {
    merged(json!({"messages": [{"role": "user", "content": "x"}]}), &fields)
}

fn frames(tokens: &[&[u8]], job: Value, steps: Vec<Step>) -> Value {
    let model = load(&Toy::byte_level(tokens).files());
    json!(events(&plan(&model, &job), steps, FRAME_BYTES))
}

fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[test]
fn a_character_cut_by_the_limit_is_one_replacement_and_keeps_its_bytes() {
    let model = load(&Toy::byte_level(&[b"\xe2\x9c"]).files());
    let job = completion(json!({"max_tokens": 3, "logprobs": 0}));
    let choice = json!(answer(&model, &job, one_by_one(&[0xc3, 0xb1, A])));
    assert_eq!(
        (&choice["text"], &choice["finish_reason"]),
        (&json!("ñ\u{fffd}"), &json!("length"))
    );
    assert_eq!(column(&choice["logprobs"], "bytes"), json!([[195], [177], [226, 156]]));
}

#[test]
fn a_character_of_three_bytes_and_one_has_two_logprobs_with_those_bytes() {
    let job = completion(json!({"logprobs": 0, "max_tokens": 2}));
    let frames = frames(&[b"\xf0\x9f\xa6"], job, one_by_one(&[A, 0x80]));
    assert_eq!(column(&frames, "text"), json!([null, "🦀"]));
    assert_eq!(
        column(&frames, "logprobs"),
        json!([
            [{"id": A, "token": "\u{fffd}", "bytes": [240, 159, 166], "logprob": -258.0}],
            [{"id": 128, "token": "\u{fffd}", "bytes": [128], "logprob": -128.0}],
        ])
    );
}

#[test]
fn a_token_that_is_the_replacement_character_is_sent_at_once() {
    let frames =
        frames(&["\u{fffd}".as_bytes()], completion(json!({"logprobs": 0})), vec![step(&[A])]);
    assert_eq!(frames[0]["text"], "\u{fffd}");
    assert_eq!(frames[0]["logprobs"][0]["bytes"], json!([239, 191, 189]));
}

#[test]
fn stops_end_the_text_where_the_rules_say() {
    let tokens: &[&[u8]] = &[b"xabcd", b"p=", b"=="];
    let model = load(&Toy::byte_level(tokens).files());
    let (gt, q) = (u32::from(b'>'), u32::from(b'q'));
    let cases = [
        // The one that ends first wins, then the longest.
        (json!({"stop": ["abcd", "bc"]}), vec![A], "xa", json!("bc"), 1),
        (json!({"stop": ["d", "cd"]}), vec![A], "xab", json!("cd"), 1),
        (json!({"stop": "bc", "no_stop_trim": true}), vec![A], "xabc", json!("bc"), 1),
        (
            json!({"stop": "bc", "include_stop_str_in_output": true}),
            vec![A],
            "xabc",
            json!("bc"),
            1,
        ),
        // A match may begin inside a failed one, and held text is released at another finish.
        (json!({"stop": ["==>"]}), vec![B, C, gt, q], "p=", json!("==>"), 3),
        (json!({"stop": ["==>"]}), vec![B, C, EOS], "p===", json!(null), 3),
        // Within min_tokens a stop may begin, but not end.
        (json!({"stop": "b", "min_tokens": 2}), ids("abab"), "aba", json!("b"), 4),
        (json!({"stop": "bc", "min_tokens": 2}), ids("abcd"), "a", json!("bc"), 3),
        (json!({"stop_token_ids": [98]}), ids("abc"), "a", json!(98), 2),
        (json!({"stop_token_ids": [98], "no_stop_trim": true}), ids("abc"), "ab", json!(98), 2),
        (json!({"stop_token_ids": [98], "min_tokens": 2}), ids("ababa"), "aba", json!(98), 4),
        // An engine that stops within min_tokens is believed.
        (json!({"stop_token_ids": [98], "min_tokens": 5}), ids("ab"), "a", json!(98), 2),
        // EOS is never the matched stop, and never text.
        (
            json!({"stop_token_ids": [EOS], "no_stop_trim": true, "skip_special_tokens": false}),
            vec![97, EOS],
            "a",
            json!(null),
            2,
        ),
    ];
    for (fields, sampled, text, matched_stop, count) in cases {
        let events =
            events(&plan(&model, &completion(fields.clone())), one_by_one(&sampled), FRAME_BYTES);
        let last = json!(events.last());
        assert_eq!(
            (&last["finish_reason"], &last["matched_stop"]),
            (&json!("stop"), &matched_stop),
            "{fields}"
        );
        assert_eq!(last["token_ids"], json!([sampled[count - 1]]), "{fields}");
        let choice = fold(events).unwrap();
        assert_eq!(
            (choice.text.as_str(), choice.token_ids.as_slice()),
            (text, &sampled[..count]),
            "{fields}"
        );
    }
}

#[test]
fn a_stop_inside_one_step_drops_the_rest_of_it() {
    let job = completion(json!({"stop": ["#"], "max_tokens": 4, "logprobs": 0}));
    let steps = vec![Step { finish: Some(Finish::Length), ..step(&[A, 35, B, C]) }];
    let frames = frames(&[b"up", b"on", b"in"], job, steps);
    assert_eq!(column(&frames, "text"), json!(["up"]));
    assert_eq!(
        (&frames[0]["finish_reason"], &frames[0]["token_ids"]),
        (&json!("stop"), &json!([A, 35]))
    );
    assert_eq!(column(&frames[0]["logprobs"], "id"), json!([A, 35]));
}

#[test]
fn text_is_held_only_while_it_could_be_a_stop() {
    let steps = || ids("xabab").iter().map(|&id| step(&[id])).collect();
    let held = frames(&[], completion(json!({"stop": "abc"})), steps());
    assert_eq!(column(&held, "text"), json!(["x", null, null, "ab", null]));
    let kept = frames(&[], completion(json!({"stop": "abc", "no_stop_trim": true})), steps());
    assert_eq!(column(&kept, "text"), json!(["x", "a", "b", "a", "b"]));
}

#[test]
fn eos_ids_come_from_every_file_and_from_the_engine() {
    let files = Toy::byte_level(&[]).files();
    let files = with_file(files, "generation_config.json", json!({"eos_token_id": [5, 9]}));
    let files = with_file(files, "config.json", json!({"eos_token_id": 11}));
    let model = load_on(&files, EngineInfo { eos_token_ids: vec![5, 12], ..engine() });
    for eos in [5, 9, 11, 12, EOS] {
        let choice = json!(answer(&model, &completion(json!({})), one_by_one(&[97, eos, 98])));
        assert_eq!(
            choice,
            json!({"index": 0, "text": "a", "token_ids": [97, eos], "finish_reason": "stop"})
        );
    }
    let told =
        |fields| plan(&model, &completion(fields)).generation(0).sampling.stop_ids_beyond(&[5, 12]);
    assert_eq!(told(json!({})), [9, 11, EOS]);

    let ignoring = json!({"ignore_eos": true, "stop_token_ids": [98]});
    let choice = answer(&model, &completion(ignoring.clone()), one_by_one(&[9, EOS, 98, 99]));
    assert_eq!((choice.text.as_str(), choice.token_ids), ("\t", vec![9, EOS, 98]));
    assert_eq!(told(ignoring), [98]);
}

#[test]
fn special_tokens_are_text_only_when_asked_for() {
    let model = load(&Toy::byte_level(&[]).with_added(A, "<think>", false).files());
    for (skip, text) in [(json!(null), "<think>a"), (json!(false), "<s><think>a")] {
        let job = completion(json!({"skip_special_tokens": skip}));
        assert_eq!(answer(&model, &job, one_by_one(&[Toy::BOS, A, 97])).text, text);
    }
}

#[test]
fn choices_run_prompt_by_prompt_and_each_prompt_counts_once() {
    let model = load(&Toy::byte_level(&[]).files());
    let job = json!({"prompt": ["sixsix", "ninenine9"], "n": 2, "seed": 40, "max_tokens": 5});
    let plan = plan(&model, &job);
    let calls = (0..plan.choice_count()).map(|index| plan.generation(index));
    let calls: Vec<_> = calls.map(|call| (call.prompt.len(), call.seed.unwrap())).collect();
    assert_eq!(calls, [(6, 40), (6, 41), (9, 40), (9, 41)]);

    let mut usage = Usage::default();
    for index in 0..4 {
        let mut choice = plan.choice(index, FRAME_BYTES);
        choice.accept(Step { cached_tokens: 1 + index as u32, ..step(&ids("abcde")) }).unwrap();
        assert_eq!(json!(choice.next_event().unwrap())["index"], index);
        usage += choice.usage();
    }
    assert_eq!(
        (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens),
        (15, 20, 1 + 3)
    );
}

#[test]
fn a_sentence_piece_word_keeps_its_space_only_after_text() {
    let model = load(&Toy::sentence_piece(&["▁", "▁Sir"]).files());
    let continued = json!({"messages": [{"role": "assistant", "content": "Dear"}], "continue_final_message": true});
    for (job, text) in [
        (json!({"prompt": "<s>Dear"}), " Sir Sir"),
        (chat(json!({})), "Sir Sir"),
        (continued, " Sir Sir"),
    ] {
        assert_eq!(answer(&model, &job, one_by_one(&[B, B])).text, text, "{job}");
    }
}

#[test]
fn only_a_text_prompt_gets_a_bos_and_never_a_second() {
    let mut toy = Toy::sentence_piece(&["▁"]);
    toy.config["chat_template"] = "{{ messages[0].content }}".into();
    let model = load(&toy.files());
    for (job, prompt) in [
        (json!({"prompt": "x"}), vec![Toy::BOS, A, 120]),
        (json!({"prompt": "<s>x"}), vec![Toy::BOS, 120]),
        (json!({"prompt": [120]}), vec![120]),
        (chat(json!({})), vec![A, 120]),
    ] {
        assert_eq!(*plan(&model, &job).generation(0).prompt, prompt, "{job}");
    }
}

#[test]
fn a_scored_prompt_has_a_null_first_logprob_and_no_tokens() {
    let job = json!({"prompt": "hello", "echo": true, "logprobs": 0, "max_tokens": 0});
    let scored = Step { prompt: Some(step(&ids("hello")).tokens), ..step(&[33]) };
    let frames = frames(&[], job, vec![scored, finish(Finish::Length)]);
    assert_eq!((&frames[0]["type"], &frames[0]["text"]), (&json!("prompt"), &json!("hello")));
    assert_eq!(
        column(&frames[0]["logprobs"], "logprob"),
        json!([null, -101.0, -108.0, -108.0, -111.0])
    );
    assert_eq!(
        frames.as_array().unwrap()[1..],
        [json!({"type": "delta", "index": 0, "finish_reason": "length"})]
    );
}

#[test]
fn the_prompt_frame_has_text_only_with_echo() {
    let echoed = frames(&[], json!({"prompt": [104, 105], "echo": true}), vec![]);
    assert_eq!(
        echoed,
        json!([{"type": "prompt", "index": 0, "text": "hi", "token_ids": [104, 105], "more": false}])
    );
    let ids_alone =
        frames(&[], json!({"prompt": "hi", "return_token_ids": true, "logprobs": 1}), vec![]);
    assert_eq!(
        ids_alone,
        json!([{"type": "prompt", "index": 0, "token_ids": [104, 105], "more": false}])
    );
}

#[test]
fn top_logprobs_are_sorted_cut_finite_and_named_as_asked() {
    let top = vec![(97, -9.0), (98, f32::NAN), (99, -1.0), (99, -1.0), (100, f32::NEG_INFINITY)];
    let steps = || {
        vec![Step {
            tokens: vec![Token { id: 97, logprob: Some(f32::INFINITY), top: top.clone() }],
            ..Step::default()
        }]
    };
    let job =
        chat(json!({"logprobs": true, "top_logprobs": 3, "return_tokens_as_token_ids": true}));
    assert_eq!(
        frames(&[], job, steps())[0]["logprobs"],
        json!([{"id": 97, "token": "token_id:97", "bytes": [97], "logprob": -9999.0, "top_logprobs": [
            {"id": 99, "token": "token_id:99", "bytes": [99], "logprob": -1.0},
            {"id": 97, "token": "token_id:97", "bytes": [97], "logprob": -9.0},
            {"id": 98, "token": "token_id:98", "bytes": [98], "logprob": -9999.0},
        ]}])
    );
}

#[test]
fn a_chat_with_no_top_logprobs_still_has_each_sampled_one() {
    let frames = frames(&[], chat(json!({"logprobs": true, "top_logprobs": 0})), vec![step(&[97])]);
    assert_eq!(
        frames[0]["logprobs"],
        json!([{"id": 97, "token": "a", "bytes": [97], "logprob": -97.0}])
    );
}

#[test]
fn padding_has_no_bytes_and_anything_past_it_is_an_error() {
    let files = Toy::byte_level(&[]).files();
    for (vocab_size, id, is_padding) in
        [(300, 299, true), (300, 300, false), (9000, EOS + 2048, true), (9000, EOS + 2049, false)]
    {
        let model = load_on(&files, EngineInfo { vocab_size: Some(vocab_size), ..engine() });
        let job = completion(json!({"logprobs": 0}));
        match fold(events(&plan(&model, &job), one_by_one(&[97, id]), FRAME_BYTES)) {
            Ok(choice) => {
                assert!(is_padding && choice.text == "a" && choice.logprobs[1].bytes.is_empty())
            }
            Err(error) => {
                assert!(!is_padding && error.code == 502 && error.message.contains(&id.to_string()))
            }
        }
    }
}

#[test]
fn an_error_follows_the_good_tokens_and_releases_no_held_text() {
    let frames = frames(&[], completion(json!({"stop": "bc"})), vec![step(&[97, 98, 99_999, 100])]);
    assert_eq!(column(&frames, "type"), json!(["delta", "error"]));
    assert_eq!((&frames[0]["text"], &frames[0]["token_ids"]), (&json!("a"), &json!([97, 98])));
}

#[test]
fn logprobs_that_do_not_fit_their_tokens_are_an_error() {
    let echo = || json!({"prompt": "ab", "echo": true, "logprobs": 1});
    let bare = Step { tokens: vec![97.into()], ..Step::default() };
    let foreign_top = Token { id: 97, logprob: Some(-1.0), top: vec![(99_999, -1.0)] };
    let with_prompt = |tokens| Step { prompt: Some(tokens), ..step(&[97]) };
    for (job, step, words, retryable) in [
        (completion(json!({"logprobs": 0})), bare, "no logprob", true),
        (
            completion(json!({"logprobs": 1})),
            Step { tokens: vec![foreign_top], ..Step::default() },
            "99999",
            true,
        ),
        (echo(), step(&[97]), "no logprobs for the prompt", false),
        (echo(), with_prompt(step(&[97]).tokens), "don't match", true),
        (echo(), with_prompt(vec![97.into(), 98.into()]), "don't match", true),
    ] {
        let error = &frames(&[], job, vec![step])[0];
        assert_eq!(
            (&error["code"], &error["retryable"]),
            (&json!(502), &json!(retryable)),
            "{error}"
        );
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
}

#[test]
fn a_cancel_releases_held_text() {
    let model = load(&Toy::byte_level(&[]).files());
    let plan = plan(&model, &completion(json!({"stop": "ab"})));
    let mut choice = plan.choice(0, FRAME_BYTES);
    choice.accept(step(&[97, 0xc3])).unwrap();
    assert_eq!(json!(choice.next_event().unwrap())["text"], Value::Null);
    choice.cancel();
    let last = json!(choice.next_event().unwrap());
    assert_eq!(
        last,
        json!({"type": "delta", "index": 0, "text": "a\u{fffd}", "finish_reason": "cancelled"})
    );
}

#[test]
fn events_are_split_to_fit_and_sum_to_the_same_answer() {
    let model = load(&Toy::byte_level(&[]).files());
    let prompt = "é\u{1}".repeat(80);
    let plan =
        plan(&model, &json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 200}));
    let steps = || vec![Step { prompt: Some(step(&ids(&prompt)).tokens), ..step(&[1; 200]) }];
    let split = events(&plan, steps(), 1000);
    for event in &split {
        assert!(Encoding::Json.encode(&Frame::new(u64::MAX, event.clone())).unwrap().len() <= 1000);
    }
    let more = split.iter().filter_map(|event| match event {
        Event::Prompt(piece) => Some(piece.more),
        _ => None,
    });
    assert!(
        matches!(more.collect::<Vec<_>>().split_last(), Some((false, rest)) if rest.len() > 1 && !rest.contains(&false))
    );
    assert_eq!(fold(split), fold(events(&plan, steps(), FRAME_BYTES)));
}

#[test]
fn a_prompt_whose_scoring_is_cancelled_does_not_pass_for_scored() {
    let model = load(&Toy::byte_level(&[]).files());
    let plan = plan(&model, &completion(json!({"echo": true, "logprobs": 0, "max_tokens": 0})));
    let mut choice = plan.choice(0, FRAME_BYTES);
    choice.cancel();
    assert_eq!(json!(choice.next_event().unwrap())["finish_reason"], "cancelled");
}

#[test]
fn hidden_states_come_before_the_finish_in_frames_that_fit_or_fail_the_job() {
    let engine = EngineInfo { capabilities: Capabilities::full("the engine"), ..engine() };
    let model = load_on(&Toy::byte_level(&[]).files(), engine);
    let plan = plan(&model, &completion(json!({"return_hidden_states": true})));
    let with = |hidden_states| vec![Step { hidden_states, ..step(&[97, EOS]) }];

    let split = events(&plan, with(vec![vec![0.5; 20]; 5]), 1000);
    assert_eq!(column(&json!(split), "finish_reason"), json!([null, null, "stop"]));
    assert_eq!(fold(split).unwrap().hidden_states, vec![vec![0.5; 20]; 5]);
    for hidden_states in [vec![], vec![vec![f32::NAN]]] {
        let error = fold(events(&plan, with(hidden_states), FRAME_BYTES)).unwrap_err();
        assert_eq!((error.code, error.retryable), (502, false));
    }
}
