//! `trtllm.TrtllmService`, which `trtllm-serve --grpc` speaks.

use inferry_generation::{Constraint, Generation, Sampling, Step, Token, Weights};
use inferry_proto::smg::{AbortRequest, Empty};
use inferry_proto::trtllm::generate_response::Response;
use inferry_proto::trtllm::guide::GuideType;
use inferry_proto::trtllm::trtllm_service_client::TrtllmServiceClient;
use inferry_proto::trtllm::{
    Chunk, Complete, GenerateRequest, GenerateResponse, Guide, Images, OutputConfig,
    SamplingConfig, TokenLogprob,
};
use tonic::transport::Channel;

use super::choice_regex::choice_regex;
use super::scores::{Candidates, check_first_choice, check_same_ids, unscored};
use super::{Adapter, Part, Profile, abort, call_id, if_implemented, probe, smg, stream, weights};
use crate::channel::MAX_MESSAGE_BYTES;
use crate::{EngineError, Protocol, Steps};

/// No vocabulary is this large, and a dense bias for it would not fit a request.
const MAX_BIAS_LENGTH: u32 = 1 << 22;

pub(crate) struct Trtllm {
    client: TrtllmServiceClient<Channel>,
    profile: Profile,
}

pub(crate) async fn connect(channel: Channel) -> Result<Trtllm, EngineError> {
    let mut client = TrtllmServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let model = client.get_model_info(Empty {}).await?.into_inner();
    let context = if model.max_seq_len > 0 { model.max_seq_len } else { model.max_input_len };
    let mut profile = Profile::new(Protocol::Trtllm, context.into())?
        .with_names(String::new(), String::new(), &model.model_id)
        .with_weights(weights(&model.model_id, None));
    let bias_length =
        u32::try_from(model.vocab_size).ok().filter(|size| (1..=MAX_BIAS_LENGTH).contains(size));
    profile.info.capabilities.biasable_ids = bias_length.unwrap_or(0);
    Ok(Trtllm { client, profile })
}

#[async_trait::async_trait]
impl Adapter for Trtllm {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn call(&self, generation: &Generation, _: Part, _: usize) -> Steps {
        let request = request(generation, self.profile.info.capabilities.biasable_ids);
        let (id, length) = (request.request_id.clone(), generation.prompt.len());
        let (mut client, asked) = (self.client.clone(), generation.sampling.clone());
        let request = stream::traced(request, generation);
        let steps = stream::steps(async move { client.generate(request).await }, move |response| {
            let step = step(response, &asked)?;
            let scored = step.prompt.as_ref().map_or(0, Vec::len);
            if step.finish.is_some() && asked.prompt_logprobs.is_some() && scored < length {
                return Err(EngineError::Nonsense(format!(
                    "it scored {scored} of the prompt's {length} tokens: set `enable_block_reuse: \
                     false` in its `kv_cache_config`"
                )));
            }
            Ok(step)
        });
        let client = self.client.clone();
        let steps = abort::on_drop(steps, move || {
            let (mut client, request) = (client.clone(), AbortRequest { request_id: id.clone() });
            async move { client.abort(request).await }
        });
        match generation.sampling.prompt_logprobs {
            Some(_) => stream::all_in_last_step(steps),
            None => steps,
        }
    }

    async fn probe(&mut self) -> Result<(), EngineError> {
        if !probe::follows_constraints(self).await? {
            let capabilities = &mut self.profile.info.capabilities;
            capabilities.engine.push_str(" without `guided_decoding_backend: xgrammar`");
            capabilities.constraints = false;
        }
        Ok(())
    }

    async fn weights(&self) -> Result<Weights, EngineError> {
        let model = self.client.clone().get_model_info(Empty {}).await?.into_inner();
        Ok(weights(&model.model_id, None))
    }

    async fn is_healthy(&self) -> Result<bool, EngineError> {
        let reply = if_implemented(self.client.clone().health_check(Empty {}).await)?;
        Ok(reply.is_none_or(|health| health.status.eq_ignore_ascii_case("ok")))
    }
}

fn request(generation: &Generation, bias_length: u32) -> GenerateRequest {
    let Generation { prompt: _, max_tokens, min_tokens, seed, ref sampling, trace: _ } =
        *generation;
    let Sampling {
        temperature,
        top_p,
        top_k,
        min_p,
        frequency_penalty,
        presence_penalty,
        repetition_penalty,
        ref logit_bias,
        allowed_token_ids: _,
        ref bad_words,
        vocab_size: _,
        stop_token_ids: _,
        eos_token_ids: _,
        ignore_eos,
        ref constraint,
        logprobs,
        prompt_logprobs,
        hidden_states: _,
        cache_key: _,
        cache_salt: _,
        ref images,
    } = **sampling;
    let (bad_tokens, bad_texts): (Vec<_>, Vec<_>) =
        bad_words.iter().partition(|word| word.ids.len() == 1);
    GenerateRequest {
        request_id: call_id(),
        tokenized: smg::tokenized(generation),
        sampling_config: Some(SamplingConfig {
            beam_width: 1,
            num_return_sequences: 1,
            top_k: Some(top_k.unwrap_or(0).cast_signed()),
            top_p: Some(top_p),
            seed: seed.map(i64::cast_unsigned),
            temperature: Some(temperature),
            min_tokens: Some(min_tokens),
            repetition_penalty: Some(repetition_penalty),
            presence_penalty: Some(presence_penalty),
            frequency_penalty: Some(frequency_penalty),
            min_p: Some(min_p),
        }),
        output_config: Some(OutputConfig {
            logprobs: logprobs.map(u32::cast_signed),
            prompt_logprobs: prompt_logprobs.map(u32::cast_signed),
            exclude_input_from_output: true,
        }),
        max_tokens,
        streaming: true,
        guided_decoding: constraint.clone().map(guide),
        embedding_bias: dense(logit_bias, bias_length),
        multimodal_input: (!images.is_empty())
            .then(|| Images { image_data: images.iter().map(|it| it.bytes.to_vec()).collect() }),
        stop_token_ids: sampling.stop_ids_beyond(&[]),
        ignore_eos,
        bad: bad_texts.iter().map(|word| word.text.clone()).collect(),
        bad_token_ids: bad_tokens.iter().flat_map(|word| &word.ids).copied().collect(),
        include_stop_token_in_output: true,
    }
}

fn guide(constraint: Constraint) -> Guide {
    let (guide_type, guide) = match constraint {
        Constraint::JsonSchema(schema) => (GuideType::JsonSchema, schema),
        // The text is not read, but an empty one turns the constraint off.
        Constraint::JsonObject => (GuideType::Json, "{}".to_owned()),
        Constraint::Regex(pattern) => (GuideType::Regex, pattern),
        Constraint::Grammar(rules) => (GuideType::EbnfGrammar, rules),
        Constraint::Choice(choices) => (GuideType::Regex, choice_regex(&choices)),
        Constraint::StructuralTag(tag) => (GuideType::StructuralTag, tag),
    };
    Guide { guide_type: guide_type.into(), guide }
}

fn dense(biases: &[(u32, f32)], length: u32) -> Vec<f32> {
    let mut dense = vec![0.0; if biases.is_empty() { 0 } else { length as usize }];
    for &(id, bias) in biases {
        if let Some(place) = dense.get_mut(id as usize) {
            *place = bias;
        }
    }
    dense
}

fn step(response: GenerateResponse, asked: &Sampling) -> Result<Step, EngineError> {
    match response.response {
        Some(Response::Chunk(Chunk { token_ids, sequence_index, cached_tokens, logprobs })) => {
            check_first_choice(sequence_index)?;
            let tokens = if asked.logprobs.is_some() {
                check_same_ids(
                    &token_ids,
                    &logprobs.iter().map(|entry| entry.token_id).collect::<Vec<_>>(),
                )?;
                let token = |entry: &TokenLogprob| Token {
                    id: entry.token_id,
                    logprob: Some(entry.logprob),
                    top: candidates(entry),
                };
                logprobs.iter().map(token).collect()
            } else {
                unscored(token_ids)
            };
            Ok(Step { tokens, cached_tokens, ..Step::default() })
        }
        Some(Response::Complete(Complete { finish_reason, cached_tokens, prompt_logprobs })) => {
            Ok(Step {
                prompt: prompt(&prompt_logprobs),
                ..smg::last_step(&finish_reason, cached_tokens)?
            })
        }
        None => Ok(Step::default()),
    }
}

/// Each entry names one token, but its list is for the next. Its `logprob` is a look-up of the
/// wrong token in that list, so the value is taken from the list before.
fn prompt(entries: &[TokenLogprob]) -> Option<Vec<Token>> {
    let later = entries.iter().zip(entries.get(1..)?).map(|(before, entry)| {
        let top = candidates(before);
        let logprob = top.iter().find(|(id, _)| *id == entry.token_id).map(|&(_, value)| value);
        Token { id: entry.token_id, logprob, top }
    });
    Some(std::iter::once(Token::from(entries.first()?.token_id)).chain(later).collect())
}

fn candidates(entry: &TokenLogprob) -> Candidates {
    entry.top_logprobs.iter().map(|top| (top.token_id, top.logprob)).collect()
}
