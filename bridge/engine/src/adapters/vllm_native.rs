//! `vllm.Inference` and `vllm.Control`, which vLLM's Rust frontend speaks.

use inferry_generation::{Constraint, Finish, Generation, Image, Sampling, Step, Token, Weights};
use inferry_proto::value::Kind;
use inferry_proto::vllm_native::control_client::ControlClient;
use inferry_proto::vllm_native::decoding::StructuredOutput as Wire;
use inferry_proto::vllm_native::finish_info::Reason;
use inferry_proto::vllm_native::inference_client::InferenceClient;
use inferry_proto::vllm_native::media::Modality;
use inferry_proto::vllm_native::{
    CandidateCount, Candidates, Choices, Decoding, Empty, GenerateRequest, GenerateResponse,
    KvCache, Media, Output, RandomSampling, ResponseOptions, Stopping, TokenIds,
};
use inferry_proto::{Struct, Value};
use tonic::transport::Channel;

use super::scores::{check_first_choice, nonsense, scored, unscored};
use super::{Adapter, Handover, Part, Profile, Target, call_id, standard_health, stream, weights};
use crate::channel::MAX_MESSAGE_BYTES;
use crate::{EngineError, Protocol, Steps};

pub(crate) struct VllmNative {
    channel: Channel,
    profile: Profile,
    /// The name that jobs ask for.
    model: Option<String>,
}

pub(crate) async fn connect(channel: Channel, target: &Target) -> Result<VllmNative, EngineError> {
    let mut control = ControlClient::new(channel.clone());
    let model = control.get_model_info(Empty {}).await?.into_inner();
    let server = control.get_server_info(Empty {}).await?.into_inner();
    let profile = Profile::new(Protocol::VllmNative, server.max_model_len.into())?.with_names(
        model.served_model_name,
        String::new(),
        &model.model_id,
    );
    let mut adapter = VllmNative { channel, profile, model: target.model.clone() };
    adapter.profile.info.weights = adapter.weights().await?;
    adapter.profile.info.capabilities.images = model.supports_multimodal;
    Ok(adapter)
}

/// `None` from a server that was not started with the feature, and so refuses the question.
fn if_enabled<T>(
    reply: Result<tonic::Response<T>, tonic::Status>,
) -> Result<Option<T>, EngineError> {
    match reply.map_err(EngineError::from) {
        Ok(reply) => Ok(Some(reply.into_inner())),
        Err(error @ (EngineError::Lost(_) | EngineError::Shed(_))) => Err(error),
        Err(_) => Ok(None),
    }
}

#[async_trait::async_trait]
impl Adapter for VllmNative {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn call(&self, generation: &Generation, part: Part, _: usize) -> Steps {
        let mut request = request(generation, &part);
        request.lora_name.extend(self.profile.info.weights.adapter.iter().map(|(name, _)| &**name));
        let client = InferenceClient::new(self.channel.clone());
        let mut client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (asked, mut has_begun) = (generation.sampling.clone(), false);
        let (request, expansion) = (stream::traced(request, generation), generation.expansion());
        stream::steps(async move { client.generate_stream(request).await }, move |response| {
            let counted = response.prompt_info.as_ref().map_or(0, |it| it.num_prompt_tokens);
            let step = Step { image_tokens: expansion(counted), ..step(response, &asked, &part)? };
            if !has_begun {
                has_begun = step.has_begun();
                check_constraint_compiled(&step, &asked)?;
            }
            Ok(step)
        })
    }

    async fn weights(&self) -> Result<Weights, EngineError> {
        let mut control = ControlClient::new(self.channel.clone());
        let path = control.get_model_info(Empty {}).await?.into_inner().model_id;
        let version = if_enabled(control.get_weight_version(Empty {}).await)?.unwrap_or_default();
        let mut weights = weights(&path, Some(&version.weight_version));
        if let Some(name) = &self.model {
            let loras = if_enabled(control.list_loras(Empty {}).await)?.unwrap_or_default();
            let lora = loras.adapters.into_iter().find(|lora| lora.lora_name == *name);
            weights.adapter = lora.map(|lora| (lora.lora_name, lora.source_path));
        }
        Ok(weights)
    }

    async fn is_healthy(&self) -> Result<bool, EngineError> {
        // Its health does not show these, and calls would wait.
        let mut control = ControlClient::new(self.channel.clone());
        if if_enabled(control.is_paused(Empty {}).await)?.is_some_and(|it| it.paused)
            || if_enabled(control.is_sleeping(Empty {}).await)?.is_some_and(|it| it.sleeping)
        {
            return Err(EngineError::Lost("it is paused or asleep".to_owned()));
        }
        Ok(standard_health(&self.channel).await?.unwrap_or(true))
    }
}

fn request(generation: &Generation, part: &Part) -> GenerateRequest {
    let Generation { ref prompt, max_tokens, min_tokens, seed, ref sampling, trace: _ } =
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
        ref allowed_token_ids,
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
        ref cache_salt,
        ref images,
    } = **sampling;
    let candidates = |count| CandidateCount { top_n: Some(count) };
    let kv_transfer_params = match part {
        Part::HandOver(_) => {
            let yes = Value { kind: Some(Kind::BoolValue(true)) };
            Some(Struct { fields: [("do_remote_decode".to_owned(), yes)].into() })
        }
        Part::TakeOver(Handover::Struct(handover)) => Some(handover.clone()),
        _ => None,
    };
    let media = |image: &Image| Media {
        modality: Modality::Image.into(),
        raw_bytes: Some(image.bytes.to_vec()),
        mime_type: image.media_type.to_owned(),
    };
    GenerateRequest {
        request_id: call_id(),
        media: images.iter().map(media).collect(),
        lora_name: String::new(),
        token_ids: Some(TokenIds { ids: prompt.to_vec() }),
        temperature: Some(temperature),
        sampling: Some(RandomSampling {
            num_sequences: 1,
            top_k: Some(top_k.unwrap_or(0)),
            top_p: Some(top_p),
            min_p: Some(min_p),
            seed,
        }),
        decoding: Some(Decoding {
            presence_penalty,
            frequency_penalty,
            repetition_penalty,
            logit_bias: logit_bias.iter().copied().collect(),
            allowed_token_ids: allowed_token_ids.clone(),
            bad_words_token_ids: (bad_words.iter().map(|word| TokenIds { ids: word.ids.clone() }))
                .collect(),
            structured_output: constraint.clone().map(|constraint| match constraint {
                Constraint::JsonSchema(schema) => Wire::Json(schema),
                Constraint::JsonObject => Wire::JsonObject(true),
                Constraint::Regex(pattern) => Wire::Regex(pattern),
                Constraint::Grammar(rules) => Wire::Grammar(rules),
                Constraint::Choice(choices) => Wire::Choice(Choices { choices }),
                Constraint::StructuralTag(tag) => Wire::StructuralTag(tag),
            }),
        }),
        stopping: Some(Stopping {
            max_new_tokens: max_tokens,
            min_new_tokens: min_tokens,
            stop_token_ids: sampling.stop_ids_beyond(&[]),
            ignore_eos,
        }),
        response: Some(ResponseOptions {
            prompt_token_ids: prompt_logprobs.is_some(),
            prompt_logprobs: prompt_logprobs.is_some(),
            prompt_candidates: prompt_logprobs.map(candidates),
            output_text: Some(false),
            output_token_ids: true,
            output_logprobs: logprobs.is_some(),
            output_candidates: logprobs.map(candidates),
        }),
        kv: Some(KvCache {
            cache_salt: cache_salt.clone().unwrap_or_default(),
            kv_transfer_params,
        })
        .filter(|kv| *kv != KvCache::default()),
    }
}

fn step(response: GenerateResponse, asked: &Sampling, part: &Part) -> Result<Step, EngineError> {
    let Output { index, token_ids, logprobs, candidate_tokens, finish_info } =
        response.outputs.unwrap_or_default();
    check_first_choice(index)?;
    let prompt = (asked.prompt_logprobs.zip(response.prompt_info))
        .map(|(count, info)| tokens(info.token_ids, info.logprobs, info.candidate_tokens, count));
    let tokens = match asked.logprobs {
        Some(count) => tokens(token_ids, logprobs, candidate_tokens, count)?,
        None => unscored(token_ids),
    };
    let end = finish_info.unwrap_or_default();
    let finish = match Reason::try_from(end.finish_reason) {
        Ok(Reason::NotFinished) => None,
        Ok(Reason::Length) => Some(Finish::Length),
        Ok(Reason::Stop) => Some(Finish::Stop),
        Ok(Reason::Aborted) => {
            return Err(EngineError::Aborted("its finish reason is ABORTED".to_owned()));
        }
        Err(_) => return Err(nonsense(format!("its finish reason is {}", end.finish_reason))),
    };
    if let (Part::HandOver(place), Some(handover)) = (part, end.kv_transfer_params) {
        let _ = place.set(Handover::Struct(handover));
    }
    let cached_tokens = end.num_cached_tokens.unwrap_or(0);
    Ok(Step { prompt: prompt.transpose()?, tokens, cached_tokens, finish, ..Step::default() })
}

fn tokens(
    ids: Vec<u32>,
    values: Vec<f32>,
    lists: Vec<Candidates>,
    count: u32,
) -> Result<Vec<Token>, EngineError> {
    let pairs =
        |list: Candidates| list.tokens.iter().map(|token| (token.id, token.logprob)).collect();
    scored(
        ids,
        values.into_iter().map(Some).collect(),
        lists.into_iter().map(pairs).collect(),
        count,
    )
}

/// This server answers a schema or a pattern that it can't compile with a lone EOS, and no error.
fn check_constraint_compiled(first: &Step, asked: &Sampling) -> Result<(), EngineError> {
    let is_lone_eos = first.finish.is_some()
        && matches!(first.tokens.as_slice(), [token] if asked.eos_token_ids.contains(&token.id));
    let needs_text = |constraint: &Constraint| match constraint {
        Constraint::JsonSchema(_) | Constraint::JsonObject => true,
        Constraint::Choice(choices) => !choices.iter().any(String::is_empty),
        Constraint::Regex(pattern) => !regex_syntax::parse(pattern)
            .is_ok_and(|regex| regex.properties().minimum_len() == Some(0)),
        Constraint::Grammar(_) | Constraint::StructuralTag(_) => false,
    };
    if is_lone_eos && asked.constraint.as_ref().is_some_and(needs_text) {
        let problem = "it ended at once, as it does when it can't compile the constraint";
        return Err(EngineError::Rejected(problem.to_owned()));
    }
    Ok(())
}
