//! The adapters against the bytes of real engines.

#![cfg(test)]

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::StreamExt;
use inferry_engine::{EngineError, Engines, Expectation, Options, Protocol};
use inferry_generation::{Constraint, EngineInfo, Finish, Generation, Sampling, Step, Token};
use inferry_proto::vllm_smg::Chunk;
use inferry_proto::vllm_smg::generate_response::Response;
use inferry_testkit::dialect::{Seen, Server};
use inferry_testkit::{Call, Recording, Script, ScriptedEngine, scored_chunk};
use serde_json::Value;

const VLLM: &str = "vllm-smg";
const VLLM_RUST: &str = "vllm-smg-rust-servicer";
const VLLM_NATIVE: &str = "vllm-native";
const SGLANG: &str = "sglang-smg";
const SGLANG_NATIVE: &str = "sglang-native";
const EOS: u32 = 2;

fn protocol(folder: &str) -> Protocol {
    Protocol::ALL.into_iter().find(|protocol| folder.starts_with(protocol.name())).unwrap()
}

/// A server that describes itself in the recorded words.
fn script(folder: &str) -> Script {
    let script = Server::new(protocol(folder))
        .script()
        .with_recorded(&Recording::load(folder, "model_info"));
    match protocol(folder) {
        Protocol::VllmSmg => script,
        _ => script.with_recorded(&Recording::load(folder, "server_info")),
    }
}

/// The first value of one of these names, anywhere in the recording's JSON view of its request.
fn find<'a>(request: &'a Value, names: &[&str]) -> Option<&'a Value> {
    let fields = request.as_object()?;
    let direct = names.iter().find_map(|name| fields.get(*name));
    direct.or_else(|| fields.values().find_map(|inner| find(inner, names)))
}

fn read<T: serde::de::DeserializeOwned + Default>(value: &Value) -> T {
    serde_json::from_value::<Option<T>>(value.clone()).unwrap().unwrap_or_default()
}

/// The job that makes the recorded request.
fn generation(folder: &str, recording: &Recording) -> Generation {
    let Seen(seen) = Seen::read(protocol(folder), &recording.request_bytes());
    let request = &recording.0["request"];
    let text = |names: &[&str]| Some(find(request, names)?.as_str()?.to_owned());
    let constraint = (text(&["regex"]).map(Constraint::Regex))
        .or(text(&["grammar", "ebnf_grammar"]).map(Constraint::Grammar))
        .or(text(&["json_schema", "json"]).map(Constraint::JsonSchema))
        .or(find(request, &["choices"]).map(read).map(Constraint::Choice))
        .or(find(request, &["json_object"]).map(|_| Constraint::JsonObject));
    let sampling = Sampling {
        images: Vec::new(),
        temperature: read(&seen["temperature"]),
        top_p: 1.0,
        top_k: None,
        min_p: 0.0,
        frequency_penalty: 0.0,
        presence_penalty: 0.0,
        repetition_penalty: 1.0,
        logit_bias: read::<BTreeMap<_, _>>(&seen["logit_bias"]).into_iter().collect(),
        allowed_token_ids: Vec::new(),
        bad_words: Vec::new(),
        vocab_size: Some(49_152),
        stop_token_ids: read(&seen["stop_token_ids"]),
        eos_token_ids: vec![EOS],
        ignore_eos: read(&seen["ignore_eos"]),
        constraint,
        logprobs: read(&seen["logprobs"]),
        prompt_logprobs: read(&seen["prompt_logprobs"]),
        hidden_states: read(&seen["hidden_states"]),
        cache_key: None,
        cache_salt: None,
    };
    Generation {
        prompt: read::<Vec<u32>>(&seen["prompt"]).into(),
        max_tokens: read(&seen["max_tokens"]),
        min_tokens: read(&seen["min_tokens"]),
        seed: read(&seen["seed"]),
        sampling: Arc::new(sampling),
        trace: None,
    }
}

struct Outcome {
    info: EngineInfo,
    request: Vec<u8>,
    /// All steps up to the first error, as one.
    whole: Step,
    error: Option<EngineError>,
}

async fn run(
    script: Script,
    generation: Generation,
    respond: impl FnOnce(Call, &ScriptedEngine),
) -> Outcome {
    let server = ScriptedEngine::start(script);
    let engines = Engines::new(Options { engines: vec![server.url()], ..Options::default() });
    let connected = engines.unwrap().connect().await.unwrap();
    let info = connected.info.clone();
    let expected = Expectation { tokenizer_size: 49_152, same_name: true, same_weights: true };
    let engine = connected.serve(expected).unwrap();
    let (items, request) = tokio::join!(engine.generate(generation).collect::<Vec<_>>(), async {
        let call = server.next_call().await;
        let request = call.bytes.clone();
        respond(call, &server);
        request
    });
    let (error, mut whole) = (items.iter().find_map(|item| item.clone().err()), Step::default());
    items.into_iter().map_while(Result::ok).for_each(|step| whole.append(step));
    Outcome { info, request, whole, error }
}

async fn replay(folder: &str, name: &str) -> Outcome {
    let (recording, mut script) = (Recording::load(folder, name), script(folder));
    if recording.0["incremental"] == true {
        script = script.with_recorded(&Recording::load(folder, "incremental_server_info"));
    }
    run(script, generation(folder, &recording), |call, _| call.replay(&recording)).await
}

#[tokio::test]
async fn requests_and_tokens_equal_the_recorded_ones() {
    let of_vllm = "plain_stream eos_stream logprobs_0 logprobs_5 logprobs_sampled_outside_topk choice \
        choice_logprobs_20 regex grammar json_schema json_object logit_bias ignore_eos min_tokens \
        stop_token_ids seed_42 prompt_logprobs_2 cached_prefix";
    let cases = [
        (VLLM, format!("{of_vllm} busy_frontend")),
        (VLLM_RUST, of_vllm.to_owned()),
        (VLLM_NATIVE, format!("{of_vllm} busy_frontend mixed_batch_logprobs_1")),
        (SGLANG, "stream_plain stream_interval_3 stream_cached_prefix eos_end logprobs_top0 logprobs_top5 \
            input_logprobs_top2 logit_bias regex ebnf json_schema ignore_eos min_new_tokens stop_token_ids \
            pd_logprobs_prefill pd_logprobs_decode".to_owned()),
        (SGLANG_NATIVE, "plain_stream eos_stream regex logit_bias stop_token_ids logprobs_5 prompt_logprobs_2 \
            hidden_states incremental_logprobs_5 incremental_prompt_logprobs_2 incremental_hidden_states".to_owned()),
    ];
    for (folder, name) in
        cases.iter().flat_map(|(folder, names)| names.split(' ').map(move |name| (*folder, name)))
    {
        let (recording, outcome) = (Recording::load(folder, name), replay(folder, name).await);
        let [ours, theirs] = [outcome.request, recording.request_bytes()]
            .map(|bytes| Seen::read(protocol(folder), &bytes).0);
        for field in [
            "prompt",
            "max_tokens",
            "temperature",
            "seed",
            "logit_bias",
            "constraint",
            "logprobs",
            "prompt_logprobs",
        ] {
            assert_eq!(ours[field], theirs[field], "{folder}/{name}: {field}");
        }
        let Step { tokens, finish, .. } = outcome.whole;
        assert_eq!(outcome.error, None, "{folder}/{name}");
        assert_eq!(
            Vec::from_iter(tokens.iter().map(|token| token.id)),
            recording.token_ids(),
            "{folder}/{name}"
        );
        assert_eq!(
            Vec::from_iter(tokens.iter().filter_map(|token| token.logprob)),
            recording.logprobs(),
            "{folder}/{name}"
        );
        let reason =
            find(recording.0["responses"].as_array().unwrap().last().unwrap(), &["finish_reason"])
                .unwrap();
        let is_stop = reason.to_string().to_lowercase().contains("stop");
        assert_eq!(
            finish,
            Some(if is_stop { Finish::Stop } else { Finish::Length }),
            "{folder}/{name}"
        );
    }
}

#[tokio::test]
async fn the_model_and_its_cache_are_reported() {
    for (folder, name, context, vocab_size, cached) in [
        (VLLM, "cached_prefix", 512, Some(49_152), 384),
        (VLLM_RUST, "cached_prefix", 512, Some(49_152), 384),
        (VLLM_NATIVE, "cached_prefix", 512, None, 384),
        (SGLANG, "logprobs_top0", 506, None, 7),
        (SGLANG_NATIVE, "regex", 512, None, 36),
    ] {
        let Outcome { info, whole, .. } = replay(folder, name).await;
        assert_eq!(info.model.unwrap(), "HuggingFaceTB/SmolLM2-135M-Instruct");
        assert_eq!(
            (info.context_length, info.vocab_size, whole.cached_tokens),
            (context, vocab_size, cached),
            "{folder}"
        );
        assert_eq!(info.weights.version, None);
        assert_eq!(info.capabilities.hidden_states, folder == SGLANG_NATIVE);
    }
}

#[tokio::test]
async fn prompt_logprobs_agree_across_engines_but_the_rust_servicer_has_none() {
    for (folder, name) in [
        (VLLM, "prompt_logprobs_2"),
        (VLLM_NATIVE, "prompt_logprobs_2"),
        (SGLANG_NATIVE, "prompt_logprobs_2"),
        (SGLANG_NATIVE, "incremental_prompt_logprobs_2"),
    ] {
        let prompt = replay(folder, name).await.whole.prompt.unwrap();
        let Token { id, logprob, top } = &prompt[1];
        assert_eq!((prompt.len(), *id, top.iter().any(|(id, _)| *id == 198)), (5, 3575, true));
        assert!((logprob.unwrap() + 10.723).abs() < 1e-3, "{folder}/{name}");
    }
    assert_eq!(
        replay(SGLANG, "input_logprobs_top2").await.whole.prompt.unwrap()[1].top,
        [(198, -2.849764), (28, -3.349764)]
    );
    assert_eq!(replay(VLLM_RUST, "prompt_logprobs_2").await.whole.prompt, None);
}

#[tokio::test]
async fn hidden_states_come_once_whether_or_not_frames_repeat() {
    for name in ["hidden_states", "incremental_hidden_states"] {
        let states = replay(SGLANG_NATIVE, name).await.whole.hidden_states;
        assert_eq!(Vec::from_iter(states.iter().map(Vec::len)), [576; 3], "{name}");
        assert!(states[0] != states[1] && states[1] != states[2], "{name}");
    }
}

#[tokio::test]
async fn recorded_failures_are_told_apart() {
    use EngineError::{Aborted, FailedUnderConstraint, Lost, Rejected};
    type Kind = fn(String) -> EngineError;
    let cases: [(_, _, Kind, _); 12] = [
        (VLLM, "err_bad_regex", Rejected, "invalid regex"),
        (VLLM_RUST, "err_bad_regex", FailedUnderConstraint, "error"),
        (VLLM_NATIVE, "err_bad_regex", Rejected, "can't compile"),
        (VLLM_NATIVE, "err_schema_bad_type", Rejected, "can't compile"),
        (VLLM_NATIVE, "err_bad_grammar", FailedUnderConstraint, "failed during generation"),
        (SGLANG, "invalid_regex", Rejected, "parenthesis"),
        (SGLANG_NATIVE, "err_bad_regex", Rejected, "parenthesis"),
        (SGLANG_NATIVE, "err_beyond_context", Rejected, "exceeds"),
        (VLLM, "sigterm", Lost, ""),
        (VLLM, "abort_mid_stream", Aborted, "abort"),
        (VLLM_RUST, "abort_mid_stream", Aborted, "abort"),
        (VLLM_NATIVE, "abort_mid_stream", Aborted, "ABORTED"),
    ];
    for (folder, name, kind, words) in cases {
        let error = replay(folder, name).await.error.unwrap();
        let is_of_kind =
            std::mem::discriminant(&error) == std::mem::discriminant(&kind(String::new()));
        assert!(is_of_kind && error.to_string().contains(words), "{folder}/{name}: {error:?}");
    }
    for (folder, health) in [(VLLM, "engine_died_health"), (VLLM_NATIVE, "engine_died_health_std")]
    {
        let died = Recording::load(folder, "engine_died");
        let outcome = run(script(folder), generation(folder, &died), |call, server| {
            server.set_script(script(folder).with_recorded(&Recording::load(folder, health)));
            call.replay(&died);
        });
        assert!(matches!(outcome.await.error, Some(Lost(_))), "{folder}");
    }
}

#[tokio::test]
async fn a_lone_eos_is_an_answer_if_the_pattern_allows_one() {
    let recording = Recording::load(VLLM_NATIVE, "err_bad_regex");
    let mut generation = generation(VLLM_NATIVE, &recording);
    Arc::make_mut(&mut generation.sampling).constraint = Some(Constraint::Regex("a*".into()));
    let outcome = run(script(VLLM_NATIVE), generation, |call, _| call.replay(&recording)).await;
    assert_eq!((outcome.error, outcome.whole.tokens), (None, vec![EOS.into()]));
}

async fn send_to_vllm(logprobs: Option<u32>, chunk: Chunk) -> Outcome {
    let mut generation = generation(VLLM, &Recording::load(VLLM, "plain_stream"));
    Arc::make_mut(&mut generation.sampling).logprobs = logprobs;
    run(script(VLLM), generation, |call, _| call.send(Response::Chunk(chunk))).await
}

#[tokio::test]
async fn at_vllms_cap_a_sampled_token_of_unknown_rank_is_no_alternative() {
    for (sampled, length) in [(-30.0, 19), (-1.5, 20)] {
        let mut chunk = scored_chunk(&[0]);
        let top = &mut chunk.output_logprobs.as_mut().unwrap().top_logprobs[0];
        top.token_ids = (0..20).collect();
        top.values = [sampled].into_iter().chain((1..20).map(|rank| -rank as f32)).collect();
        assert_eq!(send_to_vllm(Some(20), chunk).await.whole.tokens[0].top.len(), length);
    }
}

#[tokio::test]
async fn logprobs_that_do_not_line_up_are_nonsense() {
    let spoilers: [fn(&mut Chunk); 6] = [
        |chunk| chunk.output_logprobs = None,
        |chunk| chunk.token_ids.reverse(),
        |chunk| chunk.index = 1,
        |chunk| chunk.output_logprobs.as_mut().unwrap().token_logprobs.push(0.0),
        |chunk| chunk.output_logprobs.as_mut().unwrap().top_logprobs.clear(),
        |chunk| chunk.output_logprobs.as_mut().unwrap().top_logprobs[1].values.clear(),
    ];
    for (at, spoil) in spoilers.into_iter().enumerate() {
        let mut chunk = scored_chunk(&[1, 2]);
        spoil(&mut chunk);
        assert!(
            matches!(send_to_vllm(Some(5), chunk).await.error, Some(EngineError::Nonsense(_))),
            "case {at}"
        );
    }
}

#[tokio::test]
async fn a_message_over_tonics_default_limit_arrives() {
    let outcome =
        send_to_vllm(None, Chunk { token_ids: vec![40_000; 2_000_000], ..Chunk::default() }).await;
    assert_eq!((outcome.error, outcome.whole.tokens.len()), (None, 2_000_000));
}
