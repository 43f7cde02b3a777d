//! The adapter against the bytes of real vLLM, from both of its servicers.

#![cfg(test)]

use std::sync::Arc;

use futures_util::StreamExt;
use inferry_engine::{Engine, EngineError, Vllm};
use inferry_generation::{Constraint, Finish, Generation, Sampling, Step, Token};
use inferry_proto::vllm_smg::generate_response::Response;
use inferry_proto::vllm_smg::{Chunk, GenerateRequest, ModelInfo, SamplingParams};
use inferry_testkit::{Call, Recording, Script, ScriptedEngine, scored_chunk};
use serde_json::Value;

const PYTHON: &str = "vllm-smg";
const RUST: &str = "vllm-smg-rust-servicer";

/// The recorded request, read from its JSON and so not through our `.proto`.
fn generation(recording: &Recording) -> Generation {
    let request = &recording.0["request"];
    let params = &request["sampling_params"];
    fn read<T: serde::de::DeserializeOwned + Default>(value: &Value) -> T {
        serde_json::from_value::<Option<T>>(value.clone()).unwrap().unwrap_or_default()
    }
    let constraint = (read::<Option<_>>(&params["regex"]).map(Constraint::Regex))
        .or(read::<Option<_>>(&params["grammar"]).map(Constraint::Grammar))
        .or(read::<Option<_>>(&params["json_schema"]).map(Constraint::JsonSchema))
        .or(read::<Option<_>>(&params["choice"]["choices"]).map(Constraint::Choice))
        .or(read::<bool>(&params["json_object"]).then_some(Constraint::JsonObject));
    let sampling = Sampling {
        temperature: read(&params["temperature"]),
        top_p: 1.0,
        top_k: None,
        min_p: 0.0,
        frequency_penalty: 0.0,
        presence_penalty: 0.0,
        repetition_penalty: 1.0,
        logit_bias: read::<std::collections::BTreeMap<_, _>>(&params["logit_bias"])
            .into_iter()
            .collect(),
        stop_token_ids: read(&params["stop_token_ids"]),
        ignore_eos: read(&params["ignore_eos"]),
        vocab_size: 49_152,
        eos_token_ids: Vec::new(),
        hidden_states: false,
        constraint,
        logprobs: read(&params["logprobs"]),
        prompt_logprobs: read(&params["prompt_logprobs"]),
    };
    Generation {
        prompt: read::<Vec<u32>>(&request["tokenized"]["input_ids"]).into(),
        max_tokens: read(&params["max_tokens"]),
        min_tokens: read(&params["min_tokens"]),
        seed: read(&params["seed"]),
        sampling: Arc::new(sampling),
    }
}

struct Outcome {
    request: GenerateRequest,
    steps: Vec<Step>,
    error: Option<EngineError>,
}

impl Outcome {
    fn tokens(&self) -> Vec<Token> {
        self.steps.iter().flat_map(|step| step.tokens.clone()).collect()
    }
}

async fn run(script: Script, generation: Generation, respond: impl FnOnce(Call)) -> Outcome {
    let engine = ScriptedEngine::start(script);
    let items = Vllm::new(&engine.url()).unwrap().generate(&generation).collect::<Vec<_>>();
    let (items, request) = tokio::join!(items, async {
        let call = engine.next_call().await;
        let request = call.request.clone();
        respond(call);
        request
    });
    let error = items.iter().find_map(|item| item.clone().err());
    Outcome { request, steps: items.into_iter().map_while(Result::ok).collect(), error }
}

async fn replay(servicer: &str, name: &str) -> Outcome {
    let recording = Recording::load(servicer, name);
    let script = Script::new(ModelInfo::default());
    run(script, generation(&recording), |call| call.replay(&recording)).await
}

#[tokio::test]
async fn requests_and_tokens_equal_the_recorded_ones() {
    let names = [
        "plain_stream",
        "eos_stream",
        "logprobs_0",
        "logprobs_5",
        "logprobs_sampled_outside_topk",
        "choice",
        "choice_logprobs_20",
        "regex",
        "grammar",
        "json_schema",
        "json_object",
        "logit_bias",
        "ignore_eos",
        "min_tokens",
        "stop_token_ids",
        "seed_42",
        "utf8_split",
        "prompt_logprobs_0",
        "prompt_logprobs_2",
        "cached_prefix",
    ];
    let cases = [PYTHON, RUST].into_iter().flat_map(|servicer| names.map(|name| (servicer, name)));
    for (servicer, name) in cases.chain([(PYTHON, "busy_frontend")]) {
        let (recording, outcome) = (Recording::load(servicer, name), replay(servicer, name).await);

        // We spell out the defaults, and ask for one more alternative than the job does.
        let mut expected = recording.request();
        let recorded = expected.sampling_params.unwrap();
        let one_more = |count: i32| if matches!(count, 0 | 20) { count } else { count + 1 };
        expected.sampling_params = Some(SamplingParams {
            top_p: 1.0,
            repetition_penalty: 1.0,
            n: 1,
            logprobs: recorded.logprobs.map(one_more),
            prompt_logprobs: recorded.prompt_logprobs.map(one_more),
            ..recorded
        });
        expected.request_id.clone_from(&outcome.request.request_id);
        assert_eq!(outcome.request, expected, "{servicer}/{name}");

        assert_eq!(outcome.error, None, "{servicer}/{name}");
        let tokens = outcome.tokens();
        assert_eq!(Vec::from_iter(tokens.iter().map(|token| token.id)), recording.token_ids());
        assert_eq!(
            Vec::from_iter(tokens.iter().filter_map(|token| token.logprob)),
            recording.logprobs()
        );
        let reason = &recording.0["responses"].as_array().unwrap().last().unwrap()["complete"]["finish_reason"];
        let finish = if reason == "stop" { Finish::Stop } else { Finish::Length };
        assert_eq!(outcome.steps.last().unwrap().finish, Some(finish), "{servicer}/{name}");
    }
}

#[tokio::test]
async fn the_model_and_its_cache_are_reported() {
    for servicer in [PYTHON, RUST] {
        let model_info = Recording::load(servicer, "model_info").response_bytes().remove(0);
        let engine =
            ScriptedEngine::start(Script { model_info, ..Script::new(ModelInfo::default()) });
        let info = Vllm::new(&engine.url()).unwrap().describe().await.unwrap();
        assert_eq!(info.model.unwrap(), "HuggingFaceTB/SmolLM2-135M-Instruct");
        assert_eq!(
            (info.context_length, info.vocab_size, info.eos_token_ids),
            (512, Some(49_152), vec![2])
        );
        assert!(
            replay(servicer, "cached_prefix")
                .await
                .steps
                .iter()
                .all(|step| step.cached_tokens == 384)
        );
    }
}

#[tokio::test]
async fn prompt_logprobs_come_only_from_the_python_servicer() {
    let prompt = replay(PYTHON, "prompt_logprobs_2").await.steps.remove(0).prompt.unwrap();
    assert_eq!((prompt.len(), &prompt[0]), (5, &Token::from(504)));
    let top = vec![(3575, -10.723056), (198, -3.2183707)];
    assert_eq!(prompt[1], Token { id: 3575, logprob: Some(-10.723056), top });
    assert!(replay(RUST, "prompt_logprobs_2").await.steps.iter().all(|step| step.prompt.is_none()));
}

#[tokio::test]
async fn at_the_cap_a_sampled_token_of_unknown_rank_is_no_alternative() {
    for (sampled, length) in [(-30.0, 19), (-1.5, 20)] {
        let mut chunk = scored_chunk(&[0]);
        let top = &mut chunk.output_logprobs.as_mut().unwrap().top_logprobs[0];
        top.token_ids = (0..20).collect();
        top.values = [sampled].into_iter().chain((1..20).map(|rank| -rank as f32)).collect();
        let generation = generation(&Recording::load(PYTHON, "choice_logprobs_20"));
        let script = Script::new(ModelInfo::default());
        let outcome = run(script, generation, |call| call.send(Response::Chunk(chunk))).await;
        assert_eq!(outcome.tokens()[0].top.len(), length);
    }
}

#[tokio::test]
async fn recorded_failures_are_told_apart() {
    use EngineError::{Aborted, Failed, Lost, Rejected};
    assert!(
        matches!(replay(PYTHON, "err_bad_regex").await.error, Some(Rejected(why)) if why.contains("invalid regex"))
    );
    assert!(matches!(replay(RUST, "err_bad_regex").await.error, Some(Failed(_))));
    assert!(matches!(replay(PYTHON, "sigterm").await.error, Some(Lost(_))));
    for servicer in [PYTHON, RUST] {
        assert!(matches!(replay(servicer, "abort_mid_stream").await.error, Some(Aborted(_))));
    }

    let died = Recording::load(PYTHON, "engine_died");
    let health = Recording::load(PYTHON, "engine_died_health").response_bytes().remove(0);
    let script = Script { health, ..Script::new(ModelInfo::default()) };
    assert!(matches!(
        run(script, generation(&died), |call| call.replay(&died)).await.error,
        Some(Lost(_))
    ));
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
        let generation = generation(&Recording::load(PYTHON, "logprobs_5"));
        let script = Script::new(ModelInfo::default());
        let outcome = run(script, generation, |call| call.send(Response::Chunk(chunk))).await;
        assert!(matches!(outcome.error, Some(EngineError::Nonsense(_))), "case {at}");
    }
}

#[tokio::test]
async fn a_message_over_tonics_default_limit_arrives() {
    let ids = vec![40_000; 2_000_000];
    let generation = generation(&Recording::load(PYTHON, "plain_stream"));
    let script = Script::new(ModelInfo::default());
    let outcome = run(script, generation, |call| call.send(inferry_testkit::chunk(&ids))).await;
    assert_eq!((outcome.error, outcome.steps[0].tokens.len()), (None, ids.len()));
}
