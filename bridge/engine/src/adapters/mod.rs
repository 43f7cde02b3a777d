//! One adapter for each protocol: what its server says of itself, `Generation` to request, and
//! response to `Step`. Each request builder names every field of `Sampling`, with no `..`, so a new
//! field does not compile until every protocol has a place for it.

mod abort;
mod choice_regex;
mod embedding;
mod probe;
mod scores;
mod sglang;
pub(crate) mod sglang_native;
pub(crate) mod sglang_smg;
mod smg;
mod stream;
pub(crate) mod trtllm;
pub(crate) mod vllm_native;
pub(crate) mod vllm_smg;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use inferry_generation::{EngineInfo, Generation, Weights};
use inferry_proto::health::check_response::Status as Health;
use inferry_proto::health::health_client::HealthClient;
use inferry_proto::smg::KvEventBatch;
use inferry_proto::{Struct, health};
use parking_lot::Mutex;
use tonic::transport::{Channel, Uri};
use tonic::{Status, Streaming};

use crate::roster::Shared;
use crate::{EngineError, Protocol, Steps};
pub use abort::aborts_sent;

/// Of one server.
const MAX_RANKS: u32 = 256;

#[async_trait::async_trait]
pub(crate) trait Adapter: Send + Sync {
    fn profile(&self) -> &Profile;

    /// `rank` is a position in the profile's `ranks`.
    fn call(&self, generation: &Generation, part: Part, rank: usize) -> Steps;

    /// Completes the profile with what only calls show. They wait their turn in the engine's queue.
    async fn probe(&mut self) -> Result<(), EngineError> {
        Ok(())
    }

    /// What it has loaded now.
    async fn weights(&self) -> Result<Weights, EngineError>;

    async fn cache_events(&self) -> Result<Streaming<KvEventBatch>, Status> {
        Err(Status::unimplemented("its protocol has no events"))
    }

    async fn is_healthy(&self) -> Result<bool, EngineError>;

    /// A server whose health check takes longer counts as silent.
    fn health_timeout(&self) -> Duration {
        Duration::from_secs(10)
    }

    /// A zip of the model's tokenizer files.
    async fn tokenizer_archive(&self) -> Result<Vec<u8>, EngineError> {
        Err(EngineError::Unimplemented("its protocol can't send a tokenizer".to_owned()))
    }
}

/// What the flags say of a server.
pub(crate) struct Target {
    pub uri: Uri,
    /// The name that jobs ask for, which may be a LoRA adapter's.
    pub model: Option<String>,
    pub shared: Arc<Mutex<Shared>>,
}

impl Target {
    /// A new connection, under the certificates that are trusted now.
    pub fn channel(&self, url: &str) -> Result<Channel, String> {
        let mut shared = self.shared.lock();
        Ok(shared.endpoint(url)?.connect_lazy())
    }

    /// To another port of the same machine, unless that is a server in its own right.
    fn channel_at(&self, port: u16) -> Option<Channel> {
        let url = format!("{}://{}:{port}", self.uri.scheme_str()?, self.uri.host()?);
        let members = self.shared.lock().members.clone();
        let is_member = members.iter().any(|member| member.trim_end_matches('/') == url);
        self.channel(&url).ok().filter(|_| !is_member)
    }
}

/// What a server says of itself.
pub(crate) struct Profile {
    pub protocol: Protocol,
    pub info: EngineInfo,
    /// Unset where the protocol doesn't tell.
    pub role: Option<Role>,
    /// Where an SGLang prefill server meets its decode servers.
    pub bootstrap_port: u16,
    /// The data-parallel ranks that a call can choose among, and how many the engine has in all.
    pub ranks: Vec<u32>,
    pub rank_count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Whole,
    Prefill,
    Decode,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

/// A call's part in an answer.
#[derive(Clone)]
pub(crate) enum Part {
    Whole,
    /// Either side of an SGLang pair.
    Meet(Bootstrap),
    /// vLLM's prefill, which leaves its handover here.
    HandOver(Arc<OnceLock<Handover>>),
    /// vLLM's decode.
    TakeOver(Handover),
}

#[derive(Clone)]
pub(crate) struct Bootstrap {
    pub host: String,
    pub port: u16,
    pub room: i32,
}

/// vLLM's `kv_transfer_params`, which go from prefill to decode untouched.
#[derive(Clone)]
pub(crate) enum Handover {
    Json(String),
    Struct(Struct),
}

impl Profile {
    /// A profile with nothing but what every protocol has.
    fn new(protocol: Protocol, context_length: i64) -> Result<Self, EngineError> {
        let context_length = u32::try_from(context_length).ok().filter(|&length| length > 1);
        let info = EngineInfo {
            model: None,
            tokenizer: None,
            context_length: context_length
                .ok_or_else(|| EngineError::Nonsense("it reports no context length".to_owned()))?,
            vocab_size: None,
            eos_token_ids: Vec::new(),
            weights: Weights::default(),
            capabilities: protocol.capabilities(),
        };
        Ok(Self { protocol, info, role: None, bootstrap_port: 0, ranks: vec![0], rank_count: 1 })
    }

    pub fn embeds(&self) -> bool {
        self.info.capabilities.pooling.is_some()
    }

    /// A server that names no model or no tokenizer means its `path`.
    fn with_names(mut self, model: String, tokenizer: String, path: &str) -> Self {
        let or_path = |name| [name, path.to_owned()].into_iter().find(|name| !name.is_empty());
        (self.info.model, self.info.tokenizer) = (or_path(model), or_path(tokenizer));
        self
    }

    fn with_weights(mut self, weights: Weights) -> Self {
        self.info.weights = weights;
        self
    }

    fn with_eos(mut self, ids: &[i32]) -> Self {
        self.info.eos_token_ids = ids.iter().filter_map(|&id| id.try_into().ok()).collect();
        self
    }
}

fn weights(path: &str, version: Option<&str>) -> Weights {
    let checkpoint = Some(path.trim_end_matches('/')).filter(|path| !path.is_empty());
    // "default" is what engines say when nobody has set one.
    let version = version.filter(|version| !matches!(*version, "" | "default"));
    Weights {
        checkpoint: checkpoint.map(str::to_owned),
        version: version.map(str::to_owned),
        adapter: None,
    }
}

/// Never the job's id, which callers may repeat. Of one length, since SGLang matches ids by prefix.
fn call_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// `None` if the server lacks the call.
fn if_implemented<T>(reply: Result<tonic::Response<T>, Status>) -> Result<Option<T>, EngineError> {
    match reply {
        Ok(reply) => Ok(Some(reply.into_inner())),
        Err(status) if status.code() == tonic::Code::Unimplemented => Ok(None),
        Err(status) => Err(status.into()),
    }
}

/// What gRPC's standard health service says, if the server has it.
async fn standard_health(channel: &Channel) -> Result<Option<bool>, EngineError> {
    let reply = HealthClient::new(channel.clone()).check(health::CheckRequest {}).await;
    Ok(if_implemented(reply)?.map(|reply| reply.status() == Health::Serving))
}
