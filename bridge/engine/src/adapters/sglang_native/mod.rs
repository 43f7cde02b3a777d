//! `sglang.api.v1.SglangService`, which SGLang's Rust server speaks.

mod reader;

use std::time::Duration;

use futures_util::future::join_all;
use inferry_generation::{Constraint, Generation, Image, Sampling, Weights};
use inferry_proto::sglang_native::sampling_params::Constraint as Wire;
use inferry_proto::sglang_native::sglang_service_client::SglangServiceClient;
use inferry_proto::sglang_native::{
    Empty, GenerateRequest, IntList, Listener, MediaInput, MediaItem, MediaItems, OneBool, OneInt,
    OneOptionalInt, OneOptionalString, OneSamplingParams, OneString, OneTokenIds,
    OptionalMediaItem, SamplingParams, TokenIds,
};
use tokio::time::timeout;
use tonic::transport::Channel;

use super::choice_regex::choice_regex;
use super::sglang::{ANY_OBJECT, logprob_start};
use super::{Adapter, MAX_RANKS, Part, Profile, Target, call_id, if_implemented, stream, weights};
use crate::channel::MAX_MESSAGE_BYTES;
use crate::{EngineError, Protocol, Steps};
use reader::Reader;

const RANK_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct SglangNative {
    /// One for each rank, each of which has its own port.
    clients: Vec<SglangServiceClient<Channel>>,
    profile: Profile,
    /// Whether a frame has only what is new, and not everything so far.
    is_incremental: bool,
}

pub(crate) async fn connect(
    channel: Channel,
    target: &Target,
) -> Result<SglangNative, EngineError> {
    let mut client = SglangServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let model = client.get_model_info(Empty {}).await?.into_inner();
    let server = client.get_server_info(Empty {}).await?.into_inner();
    // A request must also fit the cache, and leave room for speculative drafts.
    let context =
        u64::from(server.max_context_length).min(server.max_total_num_tokens.unwrap_or(u64::MAX));
    let context = context.saturating_sub(server.num_reserved_tokens);
    let deployment = server.deployment_info.unwrap_or_default();
    let port = deployment.disaggregation_bootstrap_port();
    let mut profile = Profile::new(Protocol::SglangNative, context.cast_signed())?
        .with_names(model.served_model_name, model.tokenizer_path, &model.model_path)
        .with_weights(weights(&model.model_path, model.weight_version.as_deref()))
        .with_sglang_settings(&server.disaggregation_mode, port, server.skip_tokenizer_init);
    let own_port = target.uri.port_u16().map_or(0, u32::from);
    let listeners = &deployment.node_listeners;
    let own = listeners.iter().position(|it| it.grpc_port == own_port);
    profile.ranks = vec![listeners.get(own.unwrap_or(0)).map_or(0, |it| it.dp_rank)];
    profile.rank_count = deployment.dp_size.clamp(1, u16::MAX.into());
    let mut clients = vec![client];
    // The first rank's address stands for all of its machine, as far as they can be reached.
    let others = listeners.iter().take(if own == Some(0) { MAX_RANKS as usize } else { 0 }).skip(1);
    let reach = async |listener: &Listener| {
        let channel = target.channel_at(listener.grpc_port.try_into().ok()?)?;
        let mut client =
            SglangServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let other = timeout(RANK_TIMEOUT, client.get_model_info(Empty {})).await.ok()?.ok()?;
        (other.get_ref().model_path == model.model_path).then_some((listener.dp_rank, client))
    };
    for (rank, client) in join_all(Vec::from_iter(others.map(reach))).await.into_iter().flatten() {
        profile.ranks.push(rank);
        clients.push(client);
    }
    Ok(SglangNative { clients, profile, is_incremental: server.incremental_streaming_output })
}

#[async_trait::async_trait]
impl Adapter for SglangNative {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn call(&self, generation: &Generation, part: Part, rank: usize) -> Steps {
        let context = self.profile.info.context_length;
        let (mut client, request) =
            (self.clients[rank].clone(), request(generation, part, context));
        let mut reader = Reader::new(generation.sampling.clone(), self.is_incremental);
        let (request, expansion) = (stream::traced(request, generation), generation.expansion());
        stream::steps(async move { client.generate(request).await }, move |item| {
            reader.step(item, expansion)
        })
    }

    async fn weights(&self) -> Result<Weights, EngineError> {
        let model = self.clients[0].clone().get_model_info(Empty {}).await?.into_inner();
        Ok(weights(&model.model_path, model.weight_version.as_deref()))
    }

    async fn is_healthy(&self) -> Result<bool, EngineError> {
        let reply = if_implemented(self.clients[0].clone().health_check(Empty {}).await)?;
        Ok(reply.is_none_or(|health| health.healthy))
    }

    /// The check waits up to 20 s for the model to take a step.
    fn health_timeout(&self) -> Duration {
        Duration::from_secs(25)
    }
}

fn request(generation: &Generation, part: Part, context: u32) -> GenerateRequest {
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
        ref cache_salt,
        ref images,
    } = **sampling;
    // One switch and one count serve for the prompt and the answer.
    let logprobs = logprobs.max(prompt_logprobs);
    let stop_ids = sampling.stop_ids_beyond(&[]).into_iter().map(i64::from);
    // SGLang refuses a limit past the context, and only it knows what room the images leave.
    let is_open = !images.is_empty() && prompt.len() + max_tokens as usize >= context as usize;
    let sampling_params = SamplingParams {
        max_new_tokens: (!is_open).then_some(max_tokens.into()),
        use_remaining_context: is_open.then_some(true),
        stop_token_ids: Some(IntList { items: stop_ids.collect() }),
        temperature: Some(widen(temperature)),
        top_p: Some(widen(top_p)),
        top_k: Some(top_k.map_or(-1, i64::from)),
        min_p: Some(widen(min_p)),
        frequency_penalty: Some(widen(frequency_penalty)),
        presence_penalty: Some(widen(presence_penalty)),
        repetition_penalty: Some(widen(repetition_penalty)),
        min_new_tokens: Some(min_tokens.into()),
        n: Some(1),
        constraint: constraint.clone().map(|constraint| match constraint {
            Constraint::JsonSchema(schema) => Wire::JsonSchema(schema),
            Constraint::JsonObject => Wire::JsonSchema(ANY_OBJECT.to_owned()),
            Constraint::Regex(pattern) => Wire::Regex(pattern),
            Constraint::Grammar(rules) => Wire::Ebnf(rules),
            Constraint::Choice(choices) => Wire::Regex(choice_regex(&choices)),
            Constraint::StructuralTag(tag) => Wire::StructuralTag(tag),
        }),
        ignore_eos: Some(ignore_eos),
        logit_bias: logit_bias.iter().map(|&(id, bias)| (id.to_string(), widen(bias))).collect(),
        sampling_seed: seed,
    };
    let ids = prompt.iter().map(|id| id.cast_signed()).collect();
    let flag = |value| Some(OneBool { one: Some(value) });
    let whole = |value: i64| Some(OneInt { one: Some(value) });
    let text = |value| Some(OneString { one: Some(value) });
    let bootstrap = if let Part::Meet(at) = part { Some(at) } else { None };
    GenerateRequest {
        rid: text(call_id()),
        input_ids: Some(OneTokenIds { one: Some(TokenIds { ids }) }),
        stream: Some(true),
        sampling_params: Some(OneSamplingParams { one: Some(sampling_params) }),
        return_logprob: flag(logprobs.is_some()),
        logprob_start_len: whole(logprob_start(prompt_logprobs).into()),
        top_logprobs_num: whole(logprobs.unwrap_or(0).into()),
        return_hidden_states: flag(hidden_states),
        bootstrap_port: bootstrap.as_ref().map(|at| OneOptionalInt { one: whole(at.port.into()) }),
        bootstrap_room: bootstrap.as_ref().map(|at| OneOptionalInt { one: whole(at.room.into()) }),
        bootstrap_host: bootstrap.map(|at| OneOptionalString { one: text(at.host) }),
        cache_salt: cache_salt.clone().and_then(text),
        image_data: (!images.is_empty()).then(|| media(images)),
    }
}

fn media(images: &[Image]) -> MediaInput {
    let item = |image: &Image| MediaItem { source: Some(image.data_url()) };
    let items = images.iter().map(|image| OptionalMediaItem { value: Some(item(image)) });
    MediaInput { many: Some(MediaItems { items: items.collect() }) }
}

/// The caller's 0.7 as 0.7, and not as 0.699999988.
fn widen(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}
