//! A gRPC engine with no model, which sends a token at a steady pace and keeps notes.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use inferry_local::DEMO_MODEL;
use inferry_proto::smg::*;
use inferry_proto::vllm_smg::generate_response::Response as Message;
use inferry_proto::vllm_smg::vllm_engine_server::{VllmEngine, VllmEngineServer};
use inferry_proto::vllm_smg::*;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tonic::codegen::BoxStream;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use crate::cache::PrefixCache;

#[derive(Clone)]
pub struct Behaviour {
    /// Between steps, which all streams take together, as in a real engine. Zero is no wait.
    pub interval: Duration,
    /// Every answer, over and over.
    pub answer: Arc<[u32]>,
    /// The tokens that its prefix cache holds.
    pub cache_tokens: usize,
    /// For each prompt token that is not cached.
    pub prefill: Duration,
    pub context_length: u32,
    pub has_events: bool,
}

impl Behaviour {
    pub fn paced(interval_ms: u64) -> Self {
        // SmolLM2's common words and word pieces.
        let answer = (0..4000).map(|position| 1000 + position * 37 % 4000).collect();
        let interval = Duration::from_millis(interval_ms);
        Self {
            interval,
            answer,
            cache_tokens: 0,
            prefill: Duration::ZERO,
            context_length: 1 << 20,
            has_events: false,
        }
    }
}

/// What an engine saw since its notes were last taken.
#[derive(Default)]
pub struct Notes {
    pub calls: usize,
    pub most_at_once: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// The sum of the prompts' hashes.
    pub prompts_hash: u64,
    /// When each token left, for calls that have a `seed`.
    pub sent: HashMap<i32, Vec<Instant>>,
}

/// Dropping it stops the server.
pub struct Engine {
    pub address: SocketAddr,
    state: Arc<State>,
    _alive: oneshot::Sender<()>,
}

struct Service(Arc<State>);

struct State {
    behaviour: Behaviour,
    tokenizer: String,
    epoch: Instant,
    notes: Mutex<Notes>,
    cache: Mutex<PrefixCache>,
    listener: Mutex<Option<mpsc::UnboundedSender<Vec<KvEvent>>>>,
    /// Each open call holds a clone.
    running: Arc<()>,
}

impl Engine {
    /// On a thread of its own, so that its steps don't wait for the callers.
    pub fn start(behaviour: &Behaviour, tokenizer: &str) -> std::io::Result<Self> {
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let state = Arc::new(State {
            behaviour: behaviour.clone(),
            tokenizer: tokenizer.to_owned(),
            epoch: Instant::now(),
            notes: Mutex::default(),
            cache: Mutex::new(PrefixCache::new(behaviour.cache_tokens)),
            listener: Mutex::default(),
            running: Arc::default(),
        });
        let (address, (alive, dropped)) = (listener.local_addr()?, oneshot::channel());
        let service = VllmEngineServer::new(Service(Arc::clone(&state)));
        crate::on_own_thread(async move || {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
            tokio::spawn(
                tonic::transport::Server::builder().serve_with_incoming(service, connections),
            );
            Ok(dropped.await?)
        });
        Ok(Self { address, state, _alive: alive })
    }

    pub fn take_notes(&self) -> Notes {
        std::mem::take(&mut self.state.notes.lock())
    }

    pub fn running(&self) -> usize {
        Arc::strong_count(&self.state.running) - 1
    }
}

#[tonic::async_trait]
impl VllmEngine for Service {
    async fn generate(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<BoxStream<GenerateResponse>>, Status> {
        let Self(state) = self;
        let GenerateRequest { tokenized, sampling_params, .. } = request.into_inner();
        let (prompt, params) =
            (tokenized.unwrap_or_default().input_ids, sampling_params.unwrap_or_default());
        let Behaviour { interval, ref answer, prefill, .. } = state.behaviour;
        let answer = answer.iter().cycle().take(params.max_tokens.unwrap_or(16) as usize);
        let answer = Vec::from_iter(answer.copied());
        let (running, cached) = (Arc::clone(&state.running), state.cache.lock().read(&prompt));
        if let Some((listener, events)) =
            state.listener.lock().as_ref().zip(state.cache.lock().events.clone())
        {
            let _ = listener.send(events);
        }
        let mut notes = state.notes.lock();
        notes.calls += 1;
        notes.most_at_once = notes.most_at_once.max(Arc::strong_count(&running) - 1);
        notes.prompt_tokens += prompt.len();
        notes.cached_tokens += cached;
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&prompt);
        notes.prompts_hash = notes.prompts_hash.wrapping_add(hash);

        let ready = state.epoch.elapsed() + prefill * (prompt.len() - cached) as u32;
        let first_step =
            ready.as_nanos().checked_div(interval.as_nanos()).map(|step| step as u32 + 1);
        let (state, seed, logprobs) = (Arc::clone(state), params.seed, params.logprobs);
        let chunks = stream::iter(answer.into_iter().zip(0..)).then(move |(id, position)| {
            // The stream owns the call's one clone.
            let (state, _running) = (Arc::clone(&state), &running);
            async move {
                if let Some(first_step) = first_step {
                    tokio::time::sleep_until(state.epoch + interval * (first_step + position))
                        .await;
                }
                if let Some(seed) = seed {
                    state.notes.lock().sent.entry(seed).or_default().push(Instant::now());
                }
                Message::Chunk(chunk(id, logprobs))
            }
        });
        let messages = chunks.chain(stream::iter([inferry_testkit::complete("length")]));
        let responses = messages.map(|message| Ok(GenerateResponse { response: Some(message) }));
        Ok(Response::new(responses.boxed()))
    }

    async fn subscribe_kv_events(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<BoxStream<KvEventBatch>>, Status> {
        if !self.0.behaviour.has_events {
            return Err(Status::unimplemented("events are off"));
        }
        let (listener, mut changes) = mpsc::unbounded_channel();
        *self.0.listener.lock() = Some(listener);
        self.0.cache.lock().events = Some(Vec::new());
        let batch = |(events, sequence_number)| {
            Ok(KvEventBatch { sequence_number, events, ..KvEventBatch::default() })
        };
        let changes = stream::poll_fn(move |context| changes.poll_recv(context));
        Ok(Response::new(changes.zip(stream::iter(0..)).map(batch).boxed()))
    }

    async fn get_model_info(&self, _: Request<Empty>) -> Result<Response<ModelInfo>, Status> {
        Ok(Response::new(ModelInfo {
            model_path: DEMO_MODEL.into(),
            served_model_name: DEMO_MODEL.into(),
            tokenizer_path: self.0.tokenizer.clone(),
            max_context_length: self.0.behaviour.context_length,
            is_generation: true,
            vocab_size: 49_152,
            eos_token_ids: vec![2],
        }))
    }

    async fn health_check(&self, _: Request<Empty>) -> Result<Response<Health>, Status> {
        Ok(Response::new(Health { healthy: true, message: String::new() }))
    }
}

fn chunk(id: u32, logprobs: Option<i32>) -> Chunk {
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
