//! `vllm.grpc.engine.VllmEngine`, which `vllm serve --grpc` speaks.

mod request;
mod response;

use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, future};
use inferry_generation::{Capabilities, EngineInfo, Generation};
use inferry_proto::vllm::Empty;
use inferry_proto::vllm::vllm_engine_client::VllmEngineClient;
use sha2::{Digest, Sha256};
use tonic::transport::Channel;

use crate::channel::{self, InvalidUrl, MAX_MESSAGE_BYTES};
use crate::{Engine, EngineError, Steps};

const MAX_LIST_LENGTH: u32 = 20;
const MAX_ARCHIVE_BYTES: usize = 256 << 20;
const HEALTH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Vllm {
    client: VllmEngineClient<Channel>,
}

impl Vllm {
    /// Does not connect yet. Needs a Tokio runtime.
    pub fn new(url: &str) -> Result<Self, InvalidUrl> {
        let client = VllmEngineClient::new(channel::open(url)?);
        Ok(Self { client: client.max_decoding_message_size(MAX_MESSAGE_BYTES) })
    }
}

#[async_trait::async_trait]
impl Engine for Vllm {
    async fn describe(&self) -> Result<EngineInfo, EngineError> {
        let info = self.client.clone().get_model_info(Empty {}).await?.into_inner();
        if info.max_context_length == 0 {
            return Err(EngineError::Nonsense("it reports a context of 0 tokens".to_owned()));
        }
        let or_model_path = |text: String| {
            [text, info.model_path.clone()].into_iter().find(|text| !text.is_empty())
        };
        Ok(EngineInfo {
            model: or_model_path(info.served_model_name),
            tokenizer: or_model_path(info.tokenizer_path),
            context_length: info.max_context_length,
            vocab_size: Some(info.vocab_size).filter(|&size| size > 0),
            eos_token_ids: info.eos_token_ids.iter().filter_map(|&id| id.try_into().ok()).collect(),
            weight_version: None,
            capabilities: Capabilities {
                hidden_states: false,
                seeds: i32::MIN.into()..=i32::MAX.into(),
                unset_seed: Some(-1),
                ..Capabilities::full("vLLM")
            },
        })
    }

    async fn tokenizer_archive(&self) -> Result<Vec<u8>, EngineError> {
        let mut chunks = self.client.clone().get_tokenizer(Empty {}).await?.into_inner();
        let (mut archive, mut claimed_hash) = (Vec::new(), String::new());
        while let Some(chunk) = chunks.message().await? {
            archive.extend(chunk.data);
            claimed_hash = chunk.sha256;
            if archive.len() > MAX_ARCHIVE_BYTES {
                let problem = format!("its tokenizer is over {MAX_ARCHIVE_BYTES} bytes");
                return Err(EngineError::Nonsense(problem));
            }
        }
        let hash: String =
            Sha256::digest(&archive).iter().map(|byte| format!("{byte:02x}")).collect();
        if !hash.eq_ignore_ascii_case(&claimed_hash) {
            return Err(EngineError::Nonsense("its tokenizer does not match its hash".to_owned()));
        }
        Ok(archive)
    }

    fn generate(&self, generation: &Generation) -> Steps {
        let request = request::request(generation);
        let sampling = generation.sampling.clone();
        let (mut client, prober) = (self.client.clone(), self.client.clone());
        async move { Ok(client.generate(request).await?.into_inner()) }
            .try_flatten_stream()
            .or_else(move |status| Box::pin(diagnose(status, prober.clone()).map(Err)))
            .and_then(move |response| future::ready(response::step(response, &sampling)))
            .boxed()
    }
}

/// A dead vLLM still listens, and fails each call just as it does a call that is at fault.
async fn diagnose(status: tonic::Status, mut client: VllmEngineClient<Channel>) -> EngineError {
    let error = EngineError::from(status);
    let EngineError::Failed(message) = &error else { return error };
    let is_alive = match tokio::time::timeout(HEALTH_TIMEOUT, client.health_check(Empty {})).await {
        Ok(Ok(health)) => health.get_ref().healthy,
        Ok(Err(status)) => !matches!(status.into(), EngineError::Lost(_)),
        Err(_) => false,
    };
    if is_alive { error } else { EngineError::Lost(message.clone()) }
}
