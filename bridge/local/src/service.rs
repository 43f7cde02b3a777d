//! The CPU engine as a gRPC service. It speaks vLLM's protocol, so a worker treats it as any other.

use std::path::Path;
use std::sync::Arc;

use inferry_generation::Constraint;
use inferry_proto::smg::{Empty, Health};
use inferry_proto::vllm_smg::sampling_params::Constraint as Wire;
use inferry_proto::vllm_smg::vllm_engine_server::{VllmEngine, VllmEngineServer};
use inferry_proto::vllm_smg::{GenerateRequest, GenerateResponse, ModelInfo};
use inferry_text::Model;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use crate::generate::generate;
use crate::llama::Llama;

/// Less than the model's, since a CPU takes minutes to fill more.
const CONTEXT_LENGTH: u32 = 2048;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("can't read the model")]
    Read(#[from] std::io::Error),
    #[error("the model's config.json does not describe a Llama")]
    Config(#[from] serde_json::Error),
    #[error("can't load the model's weights")]
    Weights(#[from] candle_core::Error),
}

pub struct LocalEngine {
    name: String,
    model: Arc<Llama>,
    /// For its vocabulary, which constraints need.
    text: Arc<Model>,
}

impl LocalEngine {
    /// Loads a Llama whose output layer is tied to its embedding. It blocks for about a second.
    pub fn load(text: Model, config: &Path, safetensors: &Path) -> Result<Self, LoadError> {
        let config = serde_json::from_slice(&std::fs::read(config)?)?;
        let model = Llama::load(config, std::fs::read(safetensors)?)?;
        Ok(Self { name: text.name().to_owned(), model: Arc::new(model), text: Arc::new(text) })
    }

    pub async fn serve(self, listener: TcpListener) -> Result<(), tonic::transport::Error> {
        let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
        let server = tonic::transport::Server::builder();
        server.serve_with_incoming(VllmEngineServer::new(self), connections).await
    }
}

fn constraint(wire: Wire) -> Constraint {
    match wire {
        Wire::JsonSchema(schema) => Constraint::JsonSchema(schema),
        Wire::JsonObject(_) => Constraint::JsonObject,
        Wire::Regex(pattern) => Constraint::Regex(pattern),
        Wire::Grammar(rules) => Constraint::Grammar(rules),
        Wire::Choice(list) => Constraint::Choice(list.choices),
        Wire::StructuralTag(tag) => Constraint::StructuralTag(tag),
    }
}

#[tonic::async_trait]
impl VllmEngine for LocalEngine {
    async fn generate(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<BoxStream<GenerateResponse>>, Status> {
        let request = request.into_inner();
        let prompt = request.tokenized.unwrap_or_default().input_ids;
        let params = request.sampling_params.unwrap_or_default();
        let room = CONTEXT_LENGTH.saturating_sub(prompt.len().try_into().unwrap_or(u32::MAX));
        let max_tokens = params.max_tokens.unwrap_or(room).min(room);
        let is_foreign = |&id: &u32| id as usize >= self.model.config.vocab_size;
        if prompt.is_empty() || prompt.iter().any(is_foreign) || max_tokens == 0 {
            return Err(Status::invalid_argument(
                "the prompt is empty, too long or has a foreign id",
            ));
        }

        let (caller, responses) = mpsc::channel(16);
        let (model, text) = (Arc::clone(&self.model), Arc::clone(&self.text));
        tokio::task::spawn_blocking(move || {
            let guide = params.constraint.clone().map(|it| text.guide(&constraint(it))).transpose();
            let outcome = guide.map_err(Status::invalid_argument).and_then(|guide| {
                generate(&model, &prompt, &params, guide, max_tokens, &caller)
                    .map_err(|error| Status::internal(error.to_string()))
            });
            if let Err(status) = outcome {
                let _ = caller.blocking_send(Err(status));
            }
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(responses))))
    }

    async fn get_model_info(&self, _: Request<Empty>) -> Result<Response<ModelInfo>, Status> {
        Ok(Response::new(ModelInfo {
            model_path: self.name.clone(),
            served_model_name: self.name.clone(),
            tokenizer_path: self.name.clone(),
            is_generation: true,
            max_context_length: CONTEXT_LENGTH,
            vocab_size: self.model.config.vocab_size as u32,
            eos_token_ids: vec![self.model.config.eos_token_id.cast_signed()],
        }))
    }

    async fn health_check(&self, _: Request<Empty>) -> Result<Response<Health>, Status> {
        Ok(Response::new(Health { healthy: true, message: String::new() }))
    }
}
