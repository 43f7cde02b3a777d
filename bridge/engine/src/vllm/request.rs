use inferry_generation::{Constraint, Generation, Sampling};
use inferry_proto::vllm::sampling_params::Constraint as WireConstraint;
use inferry_proto::vllm::{ChoiceConstraint, GenerateRequest, SamplingParams, TokenizedInput};

use super::MAX_LIST_LENGTH;

pub(super) fn request(generation: &Generation) -> GenerateRequest {
    let Generation { prompt, max_tokens, min_tokens, seed, sampling } = generation;
    let Sampling {
        temperature,
        top_p,
        top_k,
        min_p,
        frequency_penalty,
        presence_penalty,
        repetition_penalty,
        ref logit_bias,
        vocab_size: _,
        stop_token_ids: _,
        eos_token_ids: _,
        hidden_states: _,
        ignore_eos,
        ref constraint,
        logprobs,
        prompt_logprobs,
    } = **sampling;
    let sampling_params = SamplingParams {
        temperature: Some(temperature),
        top_p,
        top_k: top_k.unwrap_or(0),
        min_p,
        frequency_penalty,
        presence_penalty,
        repetition_penalty,
        max_tokens: Some(*max_tokens),
        min_tokens: *min_tokens,
        stop_token_ids: sampling.stop_ids_beyond(&[]),
        ignore_eos,
        n: 1,
        constraint: constraint.clone().map(wire_constraint),
        logprobs: logprobs.map(list_length),
        prompt_logprobs: prompt_logprobs.map(list_length),
        seed: seed.map(|seed| seed as i32),
        logit_bias: logit_bias.iter().map(|&(id, bias)| (id.cast_signed(), bias)).collect(),
    };
    GenerateRequest {
        // Never the job's id: callers may repeat that, and vLLM mixes up calls that share one.
        request_id: uuid::Uuid::new_v4().simple().to_string(),
        tokenized: Some(TokenizedInput { input_ids: prompt.to_vec() }),
        sampling_params: Some(sampling_params),
        stream: true,
    }
}

/// The list starts with the sampled token, likely or not, so the best `count` need one more place.
fn list_length(count: u32) -> i32 {
    if count == 0 { 0 } else { (count + 1).min(MAX_LIST_LENGTH).cast_signed() }
}

fn wire_constraint(constraint: Constraint) -> WireConstraint {
    match constraint {
        Constraint::JsonSchema(schema) => WireConstraint::JsonSchema(schema),
        Constraint::JsonObject => WireConstraint::JsonObject(true),
        Constraint::Regex(pattern) => WireConstraint::Regex(pattern),
        Constraint::Grammar(rules) => WireConstraint::Grammar(rules),
        Constraint::StructuralTag(tag) => WireConstraint::StructuralTag(tag),
        Constraint::Choice(choices) => WireConstraint::Choice(ChoiceConstraint { choices }),
    }
}
