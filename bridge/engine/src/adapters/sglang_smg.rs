//! `sglang.grpc.scheduler.SglangScheduler`, which SGLang speaks with `--smg-grpc-mode`, before 1.0.

use inferry_generation::{Constraint, Generation, Sampling, Step, Weights};
use inferry_proto::sglang_smg::generate_response::Response;
use inferry_proto::sglang_smg::sampling_params::Constraint as Wire;
use inferry_proto::sglang_smg::sglang_scheduler_client::SglangSchedulerClient;
use inferry_proto::sglang_smg::{
    Bootstrap, Chunk, Complete, EmbedRequest, GenerateRequest, GenerateResponse, SamplingParams,
};
use inferry_proto::smg::{AbortRequest, Empty, KvEventBatch};
use inferry_proto::value::Kind;
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use super::choice_regex::choice_regex;
use super::scores::check_first_choice;
use super::sglang::{ANY_OBJECT, logprob_start};
use super::{
    Adapter, Part, Profile, Role, abort, call_id, embedding, if_implemented, smg, standard_health,
    stream, weights,
};
use crate::channel::MAX_MESSAGE_BYTES;
use crate::{EngineError, Protocol, Steps};

pub(crate) struct SglangSmg {
    channel: Channel,
    client: SglangSchedulerClient<Channel>,
    profile: Profile,
    says_it_generates: bool,
}

pub(crate) async fn connect(channel: Channel) -> Result<SglangSmg, EngineError> {
    let client = SglangSchedulerClient::new(channel.clone());
    let mut client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
    let model = client.get_model_info(Empty {}).await?.into_inner();
    let server = if_implemented(client.get_server_info(Empty {}).await)?.unwrap_or_default();
    let arguments = server.server_args.unwrap_or_default().fields;
    let argument = |name| arguments.get(name).and_then(|value| value.kind.as_ref());
    let mode = match argument("disaggregation_mode") {
        Some(Kind::StringValue(mode)) => mode,
        _ => "",
    };
    let port = match argument("disaggregation_bootstrap_port") {
        Some(&Kind::NumberValue(port)) => port as u32,
        _ => 0,
    };
    let skips_tokenizer = argument("skip_tokenizer_init") == Some(&Kind::BoolValue(true));
    // These models take token types, and their scheduler dies if it computes a part of an input.
    let is_bert = model.architectures.iter().any(|it| it.to_lowercase().contains("bert"));
    let splits_inputs = argument("disable_radix_cache") == Some(&Kind::BoolValue(false))
        || matches!(argument("chunked_prefill_size"), Some(Kind::NumberValue(1.0..)));
    if is_bert && splits_inputs {
        let advice = "start SGLang with --disable-radix-cache --chunked-prefill-size -1, without \
                      which a job can kill a BERT model's engine";
        return Err(EngineError::Failed(advice.to_owned()));
    }
    let mut profile = Profile::new(Protocol::SglangSmg, model.max_req_input_len.into())?
        .with_names(model.served_model_name, model.tokenizer_path, &model.model_path)
        .with_eos(&model.eos_token_ids)
        .with_weights(weights(&model.model_path, Some(&model.weight_version)))
        .with_sglang_settings(mode, port, skips_tokenizer);
    let has_states = matches!(argument("return_hidden_states_mode"), Some(Kind::StringValue(_)))
        || argument("enable_return_hidden_states") != Some(&Kind::BoolValue(false));
    profile.info.capabilities.hidden_states &= has_states;
    Ok(SglangSmg { channel, client, profile, says_it_generates: model.is_generation })
}

impl SglangSmg {
    fn embed(&self, generation: &Generation) -> Steps {
        let request = EmbedRequest {
            request_id: call_id(),
            tokenized: smg::tokenized(generation),
            // Its scheduler dies unless each token has one.
            token_type_ids: vec![0; generation.prompt.len()],
        };
        let (mut client, request) = (self.client.clone(), stream::traced(request, generation));
        let call = async move { Ok(client.embed(request).await?.into_inner().embedding) };
        embedding::steps(&self.profile, call)
    }
}

#[async_trait::async_trait]
impl Adapter for SglangSmg {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn call(&self, generation: &Generation, part: Part, _: usize) -> Steps {
        if self.profile.embeds() {
            return self.embed(generation);
        }
        let request = request(generation, part, &self.profile.info.eos_token_ids);
        let (mut client, asked) = (self.client.clone(), generation.sampling.clone());
        let (id, mut chunks_had_states) = (request.request_id.clone(), false);
        let request = stream::traced(request, generation);
        let steps = stream::steps(async move { client.generate(request).await }, move |response| {
            let mut step = step(response, &asked)?;
            if step.finish.is_some() && chunks_had_states {
                step.hidden_states.clear();
            }
            chunks_had_states |= !step.hidden_states.is_empty();
            Ok(step)
        });
        let client = self.client.clone();
        let steps = abort::on_drop(steps, move || {
            let (mut client, request) = (client.clone(), AbortRequest { request_id: id.clone() });
            async move { client.abort(request).await }
        });
        if generation.sampling.hidden_states { stream::all_in_last_step(steps) } else { steps }
    }

    async fn probe(&mut self) -> Result<(), EngineError> {
        if !self.says_it_generates && self.profile.role == Some(Role::Whole) {
            let pooling = embedding::pooling(&self.profile, |call| self.embed(call)).await?;
            self.profile.info.capabilities.pooling = pooling;
        }
        Ok(())
    }

    async fn weights(&self) -> Result<Weights, EngineError> {
        let model = self.client.clone().get_model_info(Empty {}).await?.into_inner();
        Ok(weights(&model.model_path, Some(&model.weight_version)))
    }

    async fn cache_events(&self) -> Result<Streaming<KvEventBatch>, Status> {
        let mut client = self.client.clone().max_decoding_message_size(smg::MAX_EVENT_BYTES);
        Ok(client.subscribe_kv_events(Empty {}).await?.into_inner())
    }

    async fn is_healthy(&self) -> Result<bool, EngineError> {
        // Its own check runs the model, so it comes second.
        if let Some(is_healthy) = standard_health(&self.channel).await? {
            return Ok(is_healthy);
        }
        let reply = if_implemented(self.client.clone().health_check(Empty {}).await)?;
        Ok(reply.is_none_or(|health| health.healthy))
    }

    async fn tokenizer_archive(&self) -> Result<Vec<u8>, EngineError> {
        smg::archive(self.client.clone().get_tokenizer(Empty {}).await?.into_inner()).await
    }
}

fn request(generation: &Generation, part: Part, known_eos: &[u32]) -> GenerateRequest {
    let Generation { prompt: _, max_tokens, min_tokens, seed: _, ref sampling, trace: _ } =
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
        hidden_states,
        cache_key: _,
        cache_salt: _,
        images: _,
    } = **sampling;
    // One switch and one count serve for the prompt and the answer.
    let logprobs = logprobs.max(prompt_logprobs);
    let sampling_params = SamplingParams {
        temperature,
        top_p,
        top_k: top_k.map_or(-1, u32::cast_signed),
        min_p,
        frequency_penalty,
        presence_penalty,
        repetition_penalty,
        max_new_tokens: Some(max_tokens),
        stop_token_ids: sampling.stop_ids_beyond(known_eos),
        constraint: constraint.clone().map(|constraint| match constraint {
            Constraint::JsonSchema(schema) => Wire::JsonSchema(schema),
            Constraint::JsonObject => Wire::JsonSchema(ANY_OBJECT.to_owned()),
            Constraint::Regex(pattern) => Wire::Regex(pattern),
            Constraint::Grammar(rules) => Wire::EbnfGrammar(rules),
            Constraint::Choice(choices) => Wire::Regex(choice_regex(&choices)),
            Constraint::StructuralTag(tag) => Wire::StructuralTag(tag),
        }),
        n: 1,
        min_new_tokens: min_tokens,
        ignore_eos,
        logit_bias: logit_bias.iter().map(|&(id, bias)| (id.to_string(), bias)).collect(),
    };
    GenerateRequest {
        request_id: call_id(),
        tokenized: smg::tokenized(generation),
        sampling_params: Some(sampling_params),
        return_logprob: logprobs.is_some(),
        logprob_start_len: logprob_start(prompt_logprobs),
        top_logprobs_num: logprobs.unwrap_or(0).cast_signed(),
        return_hidden_states: hidden_states,
        disaggregated_params: match part {
            Part::Meet(at) => Some(Bootstrap {
                bootstrap_host: at.host,
                bootstrap_port: at.port.into(),
                bootstrap_room: at.room,
            }),
            _ => None,
        },
        stream: true,
    }
}

fn step(response: GenerateResponse, asked: &Sampling) -> Result<Step, EngineError> {
    match response.response {
        Some(Response::Chunk(Chunk {
            token_ids,
            cached_tokens,
            output_logprobs,
            hidden_states,
            input_logprobs,
            index,
        })) => {
            check_first_choice(index)?;
            let step = smg::chunk_step(token_ids, output_logprobs, input_logprobs, asked)?;
            let hidden_states =
                if hidden_states.is_empty() { Vec::new() } else { vec![hidden_states] };
            Ok(Step { cached_tokens, hidden_states, ..step })
        }
        Some(Response::Complete(Complete { finish_reason, cached_tokens, all_hidden_states })) => {
            let hidden_states = all_hidden_states.into_iter().map(|states| states.values).collect();
            Ok(Step { hidden_states, ..smg::last_step(&finish_reason, cached_tokens)? })
        }
        None => Ok(Step::default()),
    }
}
