//! A call that a family's template renders reads back as the same call, however it is tokenized.

use std::collections::BTreeSet;

use inferry_testkit::Toy;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::json;

use crate::families::*;
use crate::*;

const MARKERS: [&str; 22] = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "<parameter=",
    "</parameter>",
    "</function>",
    "<arg_key>",
    "</arg_value>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_begin|>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
    "｜DSML｜",
    "</function_calls>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
];
const PIECES: [&str; 20] = [
    "\"", "'", "\\", "\n", "\t", " ", "é", "🌊", "<", "{", "}", "]", ")", ",", "=", "null", "007",
    "\\n", "```", "word",
];

fn arguments() -> impl Strategy<Value = Value> {
    // Tags have no escapes, so two that follow each other in a value can't be told from framing.
    let marker = select(&MARKERS[..]).prop_map(|marker| format!("{marker}x"));
    let piece = prop_oneof![3 => select(&PIECES[..]).prop_map(str::to_owned), 1 => marker];
    let text = || vec(piece.clone(), 0..7).prop_map(|pieces| pieces.concat());
    (text(), text(), any::<i32>(), any::<bool>()).prop_map(|(path, inner, qty, all)| {
        json!({"path": path, "qty": qty, "all": all, "more": {"k": [inner, 1.5, null, true]}})
    })
}

fn sample<T: std::fmt::Debug>(strategy: impl Strategy<Value = T>, runner: &mut TestRunner) -> T {
    strategy.new_tree(runner).unwrap().current()
}

/// Cuts anywhere, even within a character. With `whole_markers`, a marker is one piece.
fn cut(output: &str, whole_markers: bool, runner: &mut TestRunner) -> Vec<Vec<u8>> {
    let (mut rest, mut pieces) = (output.as_bytes(), Vec::new());
    let marker =
        |bytes: &[u8]| MARKERS.iter().find(|it| whole_markers && bytes.starts_with(it.as_bytes()));
    while !rest.is_empty() {
        let most = sample(1..24_usize, runner).min(rest.len());
        let plain = || (1..most).find(|&at| marker(&rest[at..]).is_some()).unwrap_or(most);
        let (piece, after) = rest.split_at(marker(rest).map_or_else(plain, |marker| marker.len()));
        pieces.push(piece.to_vec());
        rest = after;
    }
    pieces
}

/// Reads each tokenization on one model, in whose vocabulary the markers are special tokens.
fn read_all(name: &str, job: &Value, outputs: &[Vec<Vec<u8>>]) -> Vec<Choice> {
    let is_own =
        |piece: &&Vec<u8>| piece.len() > 1 && !MARKERS.iter().any(|it| it.as_bytes() == *piece);
    let own: BTreeSet<_> = outputs.iter().flatten().filter(is_own).map(Vec::as_slice).collect();
    let mut tokens = Vec::from_iter(own);
    let mut toy = Toy::byte_level(&tokens);
    for marker in MARKERS {
        toy = toy.with_added(Toy::FIRST + tokens.len() as u32, marker, true);
        tokens.push(marker.as_bytes());
    }
    let plan = plan(&load_with(&toy, source(name), ModelOptions::default()), job);
    let id = |piece: &Vec<u8>| match **piece {
        [byte] => byte.into(),
        _ => Toy::FIRST + tokens.iter().position(|token| token == piece).unwrap() as u32,
    };
    let read = |pieces: &Vec<Vec<u8>>| {
        let ids = Vec::from_iter(pieces.iter().map(id).chain([Toy::EOS]));
        fold(events(&plan, one_by_one(&ids), FRAME_BYTES)).unwrap()
    };
    outputs.iter().map(read).collect()
}

#[test]
fn rendered_calls_read_back_under_every_tokenization() {
    let (job, mut runner) = (tool_chat(&json!({})), TestRunner::deterministic());
    for (name, ..) in FAMILIES {
        let (mut cases, mut outputs) = (Vec::new(), Vec::new());
        for _ in 0..12 {
            let mut calls = vec![("cat", sample(arguments(), &mut runner))];
            if is_parallel(name) {
                calls.extend([("pwd", json!({})), ("cat", sample(arguments(), &mut runner))]);
            }
            let output = written(name, &job, &calls);
            outputs.push(output.bytes().map(|byte| vec![byte]).collect());
            outputs.extend([false, true].map(|whole| cut(&output, whole, &mut runner)));
            cases.extend(std::iter::repeat_n((output, json!(["", "", calls, "tool_calls"])), 3));
        }
        for (choice, (output, expected)) in read_all(name, &job, &outputs).iter().zip(cases) {
            assert_eq!(summary(choice), expected, "{name}: {output}");
        }
    }
}

#[test]
fn damaged_output_reads_the_same_under_every_tokenization() {
    let job = tool_chat(&json!({"skip_special_tokens": false}));
    let mut runner = TestRunner::deterministic();
    for (name, ..) in FAMILIES {
        let whole = written(name, &job, &[("cat", sample(arguments(), &mut runner))]);
        let (whole, mut texts, mut outputs) =
            (Vec::from_iter(whole.chars()), Vec::new(), Vec::new());
        for _ in 0..60 {
            let stretch = (
                0..whole.len(),
                0..90_usize,
                any::<bool>(),
                select([&MARKERS[..], &PIECES].concat()),
            );
            let text = String::from_iter(sample(vec(stretch, 1..5), &mut runner).into_iter().map(
                |(start, length, from_start, extra)| {
                    let kept = whole.iter().skip(if from_start { 0 } else { start }).take(length);
                    String::from_iter(kept) + extra
                },
            ));
            outputs.extend([false, true].map(|whole| cut(&text, whole, &mut runner)));
            texts.push(text);
        }
        for (pair, text) in read_all(name, &job, &outputs).chunks(2).zip(texts) {
            assert_eq!(summary(&pair[0]), summary(&pair[1]), "{name}: {text}");
        }
    }
}

#[test]
fn a_call_cut_anywhere_is_text_or_the_start_of_that_call() {
    let job = tool_chat(&json!({"chat_template_kwargs": {"enable_thinking": false}}));
    for (name, ..) in
        FAMILIES.into_iter().filter(|(name, ..)| !["gptoss", "deepseekv3"].contains(name))
    {
        let output = written(name, &job, &[("cat", json!({"path": "a\"b", "qty": 12}))]);
        let plan = plan(&family(name), &job);
        let read = |text: &str| {
            fold(events(&plan, vec![step(&ids(text)), finish(Finish::Length)], FRAME_BYTES))
                .unwrap()
        };
        let whole = read(&output).tool_calls.remove(0).function.arguments;
        for (at, _) in output.char_indices() {
            let (cut, choice) = (&output[..at], read(&output[..at]));
            match &choice.tool_calls[..] {
                [] => assert_eq!(choice.text, cut, "{name}"),
                [call] => assert!(
                    choice.text.is_empty() && whole.starts_with(&call.function.arguments),
                    "{name}: {cut}: {choice:?}"
                ),
                _ => panic!("{name}: {cut}"),
            }
        }
    }
}
