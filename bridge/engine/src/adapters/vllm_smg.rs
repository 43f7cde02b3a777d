//! `vllm.grpc.engine.VllmEngine`, which `vllm serve --grpc` speaks.

use inferry_generation::{Constraint, Generation, Image, Sampling, Step, Token, Weights};
use inferry_proto::smg::{Empty, KvEventBatch};
use inferry_proto::vllm_smg::generate_response::Response;
use inferry_proto::vllm_smg::media_ref::Modality;
use inferry_proto::vllm_smg::sampling_params::Constraint as Wire;
use inferry_proto::vllm_smg::vllm_engine_client::VllmEngineClient;
use inferry_proto::vllm_smg::{
    ChoiceConstraint, Chunk, Complete, EmbedRequest, GenerateRequest, GenerateResponse, MediaRef,
    MediaRefs, SamplingParams,
};
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use super::scores::check_first_choice;
use super::{
    Adapter, Handover, MAX_RANKS, Part, Profile, call_id, embedding, if_implemented, probe, smg,
    stream, weights,
};
use crate::channel::MAX_MESSAGE_BYTES;
use crate::{EngineError, Protocol, Steps};

/// The most entries in a list of alternatives, which always starts with the sampled token.
const MAX_LIST_LENGTH: u32 = 20;

pub(crate) struct VllmSmg {
    client: VllmEngineClient<Channel>,
    profile: Profile,
    says_it_generates: bool,
}

pub(crate) async fn connect(channel: Channel) -> Result<VllmSmg, EngineError> {
    let mut client = VllmEngineClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let model = client.get_model_info(Empty {}).await?.into_inner();
    let mut profile = Profile::new(Protocol::VllmSmg, model.max_context_length.into())?
        .with_names(model.served_model_name, model.tokenizer_path, &model.model_path)
        .with_weights(weights(&model.model_path, None))
        .with_eos(&model.eos_token_ids);
    profile.info.vocab_size = Some(model.vocab_size).filter(|&size| size > 0);
    let server = if_implemented(client.get_server_info(Empty {}).await)?.unwrap_or_default();
    profile.ranks = (0..server.data_parallel_size.max(1).cast_unsigned().min(MAX_RANKS)).collect();
    profile.info.capabilities.images = !server.mm_processor.is_empty();
    Ok(VllmSmg { client, profile, says_it_generates: model.is_generation })
}

impl VllmSmg {
    fn embed(&self, generation: &Generation) -> Steps {
        let request = EmbedRequest { request_id: call_id(), tokenized: smg::tokenized(generation) };
        let (mut client, request) = (self.client.clone(), stream::traced(request, generation));
        let call = async move { Ok(client.embed(request).await?.into_inner().embedding) };
        embedding::steps(&self.profile, call)
    }
}

#[async_trait::async_trait]
impl Adapter for VllmSmg {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn call(&self, generation: &Generation, part: Part, rank: usize) -> Steps {
        if self.profile.embeds() {
            return self.embed(generation);
        }
        let mut request = request(generation, &part, &self.profile.info.eos_token_ids);
        request.data_parallel_rank = (self.profile.ranks.len() > 1).then_some(rank as i32);
        let (mut client, asked) = (self.client.clone(), generation.sampling.clone());
        let (request, expansion) = (stream::traced(request, generation), generation.expansion());
        stream::steps(async move { client.generate(request).await }, move |response| {
            step(response, &asked, &part, expansion)
        })
    }

    async fn probe(&mut self) -> Result<(), EngineError> {
        if !self.says_it_generates {
            let pooling = embedding::pooling(&self.profile, |call| self.embed(call)).await?;
            self.profile.info.capabilities.pooling = pooling;
        }
        // `Embed` has no field for a rank.
        let last = self.profile.ranks.len() - 1;
        if last > 0 && (self.profile.embeds() || !probe::reaches_rank(self, last).await?) {
            self.profile.ranks.truncate(1);
        }
        Ok(())
    }

    async fn weights(&self) -> Result<Weights, EngineError> {
        let model = self.client.clone().get_model_info(Empty {}).await?.into_inner();
        Ok(weights(&model.model_path, None))
    }

    async fn cache_events(&self) -> Result<Streaming<KvEventBatch>, Status> {
        let mut client = self.client.clone().max_decoding_message_size(smg::MAX_EVENT_BYTES);
        Ok(client.subscribe_kv_events(Empty {}).await?.into_inner())
    }

    async fn is_healthy(&self) -> Result<bool, EngineError> {
        let reply = if_implemented(self.client.clone().health_check(Empty {}).await)?;
        Ok(reply.is_none_or(|health| health.healthy))
    }

    async fn tokenizer_archive(&self) -> Result<Vec<u8>, EngineError> {
        smg::archive(self.client.clone().get_tokenizer(Empty {}).await?.into_inner()).await
    }
}

fn request(generation: &Generation, part: &Part, known_eos: &[u32]) -> GenerateRequest {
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
        bad_words: _,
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
    let sampling_params = SamplingParams {
        temperature: Some(temperature),
        top_p,
        top_k: top_k.unwrap_or(0),
        min_p,
        frequency_penalty,
        presence_penalty,
        repetition_penalty,
        max_tokens: Some(max_tokens),
        min_tokens,
        stop_token_ids: sampling.stop_ids_beyond(known_eos),
        ignore_eos,
        n: 1,
        constraint: constraint.clone().map(|constraint| match constraint {
            Constraint::JsonSchema(schema) => Wire::JsonSchema(schema),
            Constraint::JsonObject => Wire::JsonObject(true),
            Constraint::Regex(pattern) => Wire::Regex(pattern),
            Constraint::Grammar(rules) => Wire::Grammar(rules),
            Constraint::Choice(choices) => Wire::Choice(ChoiceConstraint { choices }),
            Constraint::StructuralTag(tag) => Wire::StructuralTag(tag),
        }),
        logprobs: logprobs.map(list_length),
        prompt_logprobs: prompt_logprobs.map(list_length),
        seed: seed.map(|seed| seed as i32),
        logit_bias: logit_bias.iter().map(|&(id, bias)| (id.cast_signed(), bias)).collect(),
    };
    let media = |it: &Image| MediaRef { modality: Modality::Image.into(), url: it.data_url() };
    GenerateRequest {
        request_id: call_id(),
        tokenized: smg::tokenized(generation),
        sampling_params: Some(sampling_params),
        stream: true,
        data_parallel_rank: None,
        media_refs: (!images.is_empty())
            .then(|| MediaRefs { items: images.iter().map(media).collect() }),
        kv_transfer_params_json: match part {
            Part::HandOver(_) => Some(r#"{"do_remote_decode":true}"#.to_owned()),
            Part::TakeOver(Handover::Json(handover)) => Some(handover.clone()),
            _ => None,
        },
    }
}

/// The sampled token takes a place, likely or not, so the best `count` need one more.
fn list_length(count: u32) -> i32 {
    if count == 0 { 0 } else { (count + 1).min(MAX_LIST_LENGTH).cast_signed() }
}

fn step(
    response: GenerateResponse,
    asked: &Sampling,
    part: &Part,
    expansion: impl Fn(u32) -> u32,
) -> Result<Step, EngineError> {
    match response.response {
        Some(Response::Chunk(Chunk {
            token_ids,
            prompt_tokens,
            cached_tokens,
            output_logprobs,
            input_logprobs,
            index,
        })) => {
            check_first_choice(index)?;
            let mut step = smg::chunk_step(token_ids, output_logprobs, input_logprobs, asked)?;
            if asked.logprobs == Some(MAX_LIST_LENGTH) {
                step.tokens.iter_mut().for_each(drop_unranked);
            }
            if asked.prompt_logprobs == Some(MAX_LIST_LENGTH) {
                step.prompt.iter_mut().flatten().for_each(drop_unranked);
            }
            Ok(Step { cached_tokens, image_tokens: expansion(prompt_tokens), ..step })
        }
        Some(Response::Complete(Complete {
            finish_reason,
            cached_tokens,
            kv_transfer_params_json,
        })) => {
            if let (Part::HandOver(place), Some(handover)) = (part, kv_transfer_params_json) {
                let _ = place.set(Handover::Json(handover));
            }
            smg::last_step(&finish_reason, cached_tokens)
        }
        None => Ok(Step::default()),
    }
}

/// A full list has no spare place for the sampled token. If that one comes last it may be the 20th
/// or the 2,000th, so it is left out.
fn drop_unranked(token: &mut Token) {
    if let [(_, sampled), rest @ ..] = token.top.as_slice()
        && rest.len() + 1 == MAX_LIST_LENGTH as usize
        && rest.iter().all(|(_, other)| other > sampled)
    {
        token.top.remove(0);
    }
}
