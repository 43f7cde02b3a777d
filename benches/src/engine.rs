//! A gRPC engine with no model, which sends a token at a steady pace.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use inferry_local::DEMO_MODEL;
use inferry_proto::smg::*;
use inferry_proto::vllm_smg::generate_response::Response as Message;
use inferry_proto::vllm_smg::vllm_engine_server::{VllmEngine, VllmEngineServer};
use inferry_proto::vllm_smg::*;
use tokio::net::TcpListener;
use tokio::time::Instant;
use tonic::codegen::BoxStream;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

#[derive(Clone, Copy)]
pub struct Pace {
    pub interval: Duration,
    /// A real engine steps all its sequences together. Staggered streams are the worst case.
    pub staggered: bool,
}

struct PacedEngine {
    pace: Pace,
    epoch: Instant,
    calls: AtomicU32,
    tokenizer: String,
}

pub async fn start(pace: Pace, tokenizer: &str) -> std::io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let engine =
        PacedEngine { pace, epoch: Instant::now(), calls: 0.into(), tokenizer: tokenizer.into() };
    let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
    let server = tonic::transport::Server::builder();
    tokio::spawn(server.serve_with_incoming(VllmEngineServer::new(engine), connections));
    Ok(address)
}

#[tonic::async_trait]
impl VllmEngine for PacedEngine {
    async fn generate(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<BoxStream<GenerateResponse>>, Status> {
        let params = request.into_inner().sampling_params.unwrap_or_default();
        let Pace { interval, staggered } = self.pace;
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        let phase = if staggered { interval * (call % 100) / 100 } else { Duration::ZERO };
        let next_step = self.epoch.elapsed().div_duration_f64(interval) as u32 + 1;
        let first = self.epoch + interval * next_step + phase;

        let chunks =
            stream::iter(0..params.max_tokens.unwrap_or(16)).then(move |position| async move {
                tokio::time::sleep_until(first + interval * position).await;
                Message::Chunk(chunk(position, params.logprobs))
            });
        let messages = chunks.chain(stream::iter([inferry_testkit::complete("length")]));
        let responses = messages.map(|message| Ok(GenerateResponse { response: Some(message) }));
        Ok(Response::new(responses.boxed()))
    }

    async fn get_model_info(&self, _: Request<Empty>) -> Result<Response<ModelInfo>, Status> {
        Ok(Response::new(ModelInfo {
            model_path: DEMO_MODEL.into(),
            served_model_name: DEMO_MODEL.into(),
            tokenizer_path: self.tokenizer.clone(),
            max_context_length: 8192,
            vocab_size: 49_152,
            eos_token_ids: vec![2],
        }))
    }

    async fn health_check(&self, _: Request<Empty>) -> Result<Response<Health>, Status> {
        Ok(Response::new(Health { healthy: true, message: String::new() }))
    }
}

fn chunk(position: u32, logprobs: Option<i32>) -> Chunk {
    // SmolLM2's common words and word pieces.
    let id = 1000 + position * 37 % 4000;
    let output_logprobs = logprobs.map(|count| {
        let ranks = 0..count.unsigned_abs();
        let top = TopLogprobs {
            values: ranks.clone().map(|rank| -0.756_475_15 - rank as f32).collect(),
            token_ids: ranks.map(|rank| id + rank).collect(),
        };
        OutputLogprobs {
            token_logprobs: vec![-0.756_475_15],
            token_ids: vec![id],
            top_logprobs: vec![top],
        }
    });
    Chunk { token_ids: vec![id], output_logprobs, ..Chunk::default() }
}
