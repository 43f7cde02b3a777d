//! Seeded property tests, for both tokenizer families.

use inferry_generation::Finish;
use inferry_schemas::{Event, FinishReason, MatchedStop};
use inferry_testkit::Toy;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;
use tokenizers::Tokenizer;

use crate::*;

pub fn check<S: Strategy>(strategy: S, test: impl Fn(S::Value)) {
    let config = Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(2026),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        test(value);
        Ok(())
    });
    outcome.unwrap();
}

/// Both toys have the ids from `Toy::FIRST` to this one.
const LAST: u32 = Toy::FIRST + 7;

pub fn byte_level() -> Files {
    let toy =
        Toy::byte_level(&[b"ab", b" a", b"\xf0\x9f", b"\xa6\x80b", b"b\xc3", b"\xef\xbf\xbd"]);
    toy.with_added(LAST - 1, "<｜tool▁call｜>", true).with_added(LAST, "a b", false).files()
}

pub fn sentence_piece() -> Toy {
    let toy = Toy::sentence_piece(&["▁", "▁a", "ab", "▁▁", "é", "\u{fffd}"]);
    toy.with_added(LAST - 1, "[INST]", true).with_added(LAST, "a b", false)
}

/// Tokens that often form stops, and whole or broken characters.
pub fn any_id() -> impl Strategy<Value = u32> {
    prop_oneof![Toy::BOS..=LAST, select(vec![32, 97, 98, 0xc3, 0xa9, 0x80, 0xa6]), 0..256u32]
}

fn assert_decodes_as_the_tokenizer(files: &Files, sampled: impl Strategy<Value = Vec<u32>>) {
    let (model, tokenizer) =
        (load(files), Tokenizer::from_bytes(&files["tokenizer.json"]).unwrap());
    check((sampled, any::<bool>()), |(sampled, skip)| {
        let job = json!({"messages": [{"role": "user", "content": "x"}], "ignore_eos": true, "skip_special_tokens": skip});
        let text = answer(&model, &job, one_by_one(&sampled)).text;
        assert_eq!(text, tokenizer.decode(&sampled, skip).unwrap());
    });
}

#[test]
fn byte_level_text_equals_the_tokenizers_own_decoding() {
    assert_decodes_as_the_tokenizer(&byte_level(), vec(any_id(), 0..30));
}

#[test]
fn sentence_piece_text_equals_the_tokenizers_own_decoding() {
    // Whole characters only: for one bad byte, the tokenizer blanks its good neighbours too.
    let character = prop_oneof![Just(' '), any::<char>()].prop_map(|c| ids(&c.to_string()));
    let sampled = vec(prop_oneof![character, vec(Toy::BOS..=LAST, 1)], 0..20)
        .prop_map(|parts| parts.concat());
    let mut toy = sentence_piece();
    assert_decodes_as_the_tokenizer(&toy.files(), &sampled);

    // Gemma's kind adds no space before the first word, so it takes none off.
    toy.tokenizer["decoder"]["decoders"].as_array_mut().unwrap().pop();
    assert_decodes_as_the_tokenizer(&toy.files(), &sampled);

    toy.tokenizer["decoder"] = toy.tokenizer["pre_tokenizer"].clone();
    let words = select(vec![Toy::BOS, Toy::FIRST, Toy::FIRST + 1, Toy::FIRST + 2, LAST]);
    assert_decodes_as_the_tokenizer(&toy.files(), vec(words, 0..10));
}

#[tokio::test]
async fn a_real_vocabulary_decodes_as_its_tokenizer_does() {
    let files = inferry_testkit::smollm2_files().await;
    assert_decodes_as_the_tokenizer(&files, vec(prop_oneof![0..49_152u32, 0..300u32], 0..40));

    let every_id: Vec<u32> = (0..49_152).collect();
    let model = load_on(&files, EngineInfo { context_length: 50_000, ..engine() });
    let job = json!({"prompt": "x", "max_tokens": 49_152, "ignore_eos": true, "skip_special_tokens": false});
    let expected =
        Tokenizer::from_bytes(&files["tokenizer.json"]).unwrap().decode(&every_id, false);
    assert!(answer(&model, &job, vec![step(&every_id)]).text == expected.unwrap());
}

/// A completion with any mix of stops and limits.
pub fn any_job() -> impl Strategy<Value = Value> {
    (vec("[ab é🦀\u{fffd}]{1,3}", 0..3), vec(any_id(), 0..2), 0..4u32, 4..12u32, any::<[bool; 3]>())
        .prop_map(|(stop, stop_ids, min, max, [keep, skip, ignore])| {
            json!({"prompt": "x", "logprobs": 1, "stop": stop, "stop_token_ids": stop_ids,
                "min_tokens": min, "max_tokens": max, "no_stop_trim": keep,
                "skip_special_tokens": skip, "ignore_eos": ignore})
        })
}

#[test]
fn the_answer_is_the_same_under_every_chunking() {
    let job = any_job();
    for files in [byte_level(), sentence_piece().files()] {
        let model = load(&files);
        check((&job, vec(any_id(), 1..8)), |(job, sampled)| {
            let plan = plan(&model, &job);
            let expected = fold(events(&plan, one_by_one(&sampled), FRAME_BYTES)).unwrap();
            assert!(sampled.starts_with(&expected.token_ids));
            // Bit i says whether the engine's message ends after token i.
            for cuts in 0..1u32 << sampled.len() {
                let mut steps = vec![Step::default()];
                for (at, &id) in sampled.iter().enumerate() {
                    steps.last_mut().unwrap().tokens.extend(step(&[id]).tokens);
                    steps.extend((cuts >> at & 1 == 1).then(Step::default));
                }
                steps.last_mut().unwrap().finish = Some(Finish::Stop);
                let events = events(&plan, steps, FRAME_BYTES);
                for event in &events {
                    let Event::Delta(delta) = event else { panic!("{event:?}") };
                    assert!(delta.logprobs.iter().map(|entry| &entry.id).eq(&delta.token_ids));
                }
                assert_eq!(fold(events).unwrap(), expected);
            }
        });
    }
}

#[test]
fn stops_match_as_a_search_of_the_whole_text_would() {
    let model = load(&byte_level());
    check((vec("[ab]{1,5}", 1..4), "[ab]{0,16}", 0..6usize), |(stops, text, min)| {
        let job = json!({"prompt": "x", "stop": stops, "min_tokens": min, "max_tokens": 99});
        let choice = answer(&model, &job, one_by_one(&ids(&text)));
        let first = (min + 1..=text.len()).find_map(|end| {
            let ending_here = stops.iter().filter(|stop| text[..end].ends_with(*stop));
            Some((end, ending_here.max_by_key(|stop| stop.len())?.clone()))
        });
        let (end, trimmed) =
            first.as_ref().map_or((text.len(), 0), |(end, stop)| (*end, stop.len()));
        assert_eq!((choice.text.as_str(), choice.token_ids.len()), (&text[..end - trimmed], end));
        assert_eq!(choice.matched_stop, first.map(|(_, stop)| MatchedStop::Text(stop)));
        assert_eq!(choice.finish_reason, Some(FinishReason::Stop));
    });
}
