//! An answer that is cut at any token and continued is the undisturbed answer.

use inferry_schemas::{FinishReason, Usage};
use inferry_testkit::Toy;
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::json;

use crate::families::*;
use crate::properties::{any_id, any_job, byte_level, check, sentence_piece};
use crate::*;

/// One choice's events and counts, when the engine samples `sampled` and then stops or is lost.
fn attempt(plan: &Plan, index: usize, sampled: &[u32], stops: bool) -> (Vec<Event>, Usage) {
    let (mut choice, mut events) = (plan.choice(index, FRAME_BYTES), Vec::new());
    let steps = [Step::default()].into_iter().chain(one_by_one(sampled));
    for step in steps.take(1 + sampled.len() + usize::from(stops)) {
        choice.accept(step).unwrap();
        events.extend(std::iter::from_fn(|| choice.next_event().unwrap()));
    }
    (events, choice.usage())
}

fn assert_continues(model: &Arc<Model>, job: &Value, index: usize, sampled: &[u32]) {
    let whole_plan = plan(model, job);
    let (whole, usage) = attempt(&whole_plan, index, sampled, true);
    let (whole, original) = (fold(whole).unwrap(), whole_plan.generation(index));
    for cut in 0..=sampled.len() + 1 {
        let stopped = cut > sampled.len();
        let (mut events, _) =
            attempt(&whole_plan, index, &sampled[..cut.min(sampled.len())], stopped);
        let Choice { token_ids: seen, finish_reason, .. } = match events.is_empty() {
            true => Choice::default(),
            false => fold(events.clone()).unwrap(),
        };
        // The ids alone tell of every finish but the engine's own.
        let entry = json!({"index": index, "token_ids": seen, "finish_reason": finish_reason.filter(|_| stopped)});
        let rest_plan = plan(model, &merged(job.clone(), &json!({"resume": [entry]})));
        let (rest, rest_usage) = attempt(&rest_plan, index, &sampled[seen.len()..], true);
        if finish_reason.is_some() {
            assert_eq!(rest, []);
        } else {
            let generation = rest_plan.generation(index);
            assert_eq!(*generation.prompt, [&original.prompt, &seen[..]].concat());
            assert_eq!(generation.max_tokens + seen.len() as u32, original.max_tokens);
            assert_eq!(generation.seed, original.seed);
        }
        events.extend(rest);
        assert_eq!((&fold(events).unwrap(), rest_usage), (&whole, usage), "cut at {cut}");
    }
}

#[test]
fn any_completion_continues_from_any_token() {
    for files in [byte_level(), sentence_piece().files()] {
        let model = load(&files);
        let cases = (any_job(), 0..4usize, any::<bool>(), vec(any_id(), 1..14));
        check(cases, |(job, index, ids, sampled)| {
            let more = json!({"prompt": ["x", "yz"], "n": 2, "seed": 7, "return_token_ids": ids});
            assert_continues(&model, &merged(job, &more), index, &sampled);
        });
    }
}

#[test]
fn every_family_continues_within_reasoning_and_calls() {
    let job = tool_chat(&json!({"job_id": "same", "logprobs": true, "stop": "never"}));
    for (name, ..) in FAMILIES {
        let calls = written(name, &job, &[("cat", json!({"path": "é🌊", "qty": 3}))]);
        let thought = if name == "gptoss" { "" } else { "<think>\nhm é\n</think>\n\n" };
        let sampled = [ids(thought), ids(&calls), vec![Toy::EOS]].concat();
        assert_continues(&family(name), &job, 0, &sampled);
    }
}

#[test]
fn limits_cover_the_whole_job_and_the_prompt_is_not_scored_again() {
    let job = json!({"prompt": "xy", "max_tokens": 25, "min_tokens": 12, "n": 2, "echo": true,
        "logprobs": 1, "resume": [{"index": 1, "token_ids": vec![97; 10]}]});
    let plan = plan(&load(&byte_level()), &job);
    let asked = |index| {
        let it = plan.generation(index);
        (it.prompt.len(), it.max_tokens, it.min_tokens, it.sampling.prompt_logprobs)
    };
    assert_eq!([asked(0), asked(1)], [(2, 25, 12, Some(1)), (12, 15, 2, None)]);
}

#[test]
fn a_scored_prompt_still_gets_the_finish_that_its_caller_has_not_seen() {
    let model = load(&byte_level());
    for (seen, expected) in [(None, vec![Some(FinishReason::Length)]), (Some("length"), vec![])] {
        let resume = json!([{"index": 0, "finish_reason": seen}]);
        let job = json!({"prompt": "x", "echo": true, "max_tokens": 0, "resume": resume});
        let finish = |event| match event {
            Event::Delta(delta) => delta.finish_reason,
            _ => None,
        };
        let (events, _) = attempt(&plan(&model, &job), 0, &[], false);
        assert_eq!(Vec::from_iter(events.into_iter().map(finish)), expected);
    }
}

#[test]
fn a_resume_that_no_attempt_could_have_made_is_a_400() {
    let mut padded = EngineInfo { vocab_size: Some(300), ..engine() };
    padded.capabilities.hidden_states = true;
    let model = load_on(&byte_level(), padded);
    let with = |ids: &[u32]| json!([{"index": 0, "token_ids": ids}]);
    let job =
        |resume, more| merged(json!({"prompt": "x", "max_tokens": 3, "resume": resume}), &more);
    for (resume, more, words) in [
        (with(&[300]), json!({}), "token id 300"),
        (with(&[97; 4]), json!({}), "allows 3 tokens, not 4"),
        (with(&[Toy::EOS, 97]), json!({}), "ends at token 1"),
        (with(&[97, 98]), json!({"stop": "a"}), "ends at token 1"),
        (with(&[98]), json!({"regex": "a+"}), "regex"),
        (with(&[97]), json!({"return_hidden_states": true}), "hidden states"),
        (json!([{"index": 1}]), json!({}), "from 0 to 0, not 1"),
        (json!([{"index": -1}]), json!({}), "not -1"),
        (json!([{"index": 0}, {"index": 0}]), json!({}), "twice"),
        (json!([{"token_ids": []}]), json!({}), "index"),
        (json!([{"index": 0, "token_ids": [-1]}]), json!({}), "token id"),
    ] {
        let error = try_plan(&model, &job(resume, more)).err().unwrap();
        assert_eq!((error.code, error.param.as_deref()), (400, Some("resume")), "{error}");
        assert!(error.message.contains(words), "{error}");
    }
    // The engine may have sampled its padding, and a constraint has no state before its first token.
    assert_eq!(*plan(&model, &job(with(&[299]), json!({}))).generation(0).prompt, [120, 299]);
    assert!(try_plan(&model, &job(with(&[]), json!({"regex": "a+"}))).is_ok());
    assert!(try_plan(&load(&byte_level()), &job(with(&[299]), json!({}))).is_err());
}
