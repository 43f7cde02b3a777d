//! A real gRPC server whose every answer the test writes. It sends bytes as they are given, so it
//! can replay a recording.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::StreamExt;
use inferry_files::Files;
use inferry_proto::smg::*;
use inferry_proto::vllm_smg::generate_response::Response;
use inferry_proto::vllm_smg::*;
use prost::Message;
use sha2::{Digest, Sha256};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::codegen::BoxStream;
use tonic::metadata::MetadataMap;
use tonic::transport::ServerTlsConfig;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Status};

use crate::{Recording, in_time};

pub type Answering = Arc<dyn Fn(&[u8]) -> Option<Vec<Vec<u8>>> + Send + Sync>;

/// The answers to everything but the call that generates.
#[derive(Clone)]
pub struct Script {
    /// The method that generates, as `package.Service/Method`.
    pub generate: String,
    /// Each other method's one reply.
    pub replies: BTreeMap<String, Vec<u8>>,
    /// Further methods whose calls the test gets.
    pub passed: Vec<String>,
    /// The messages with which it answers a call by itself, if it does.
    pub answer: Option<Answering>,
    /// What `GetTokenizer` zips. Without it, that call fails.
    pub tokenizer: Option<Files>,
    pub tls: Option<ServerTlsConfig>,
    /// Every new call stays open and silent.
    pub hangs: bool,
}

impl Script {
    /// A server of this method alone.
    pub fn of(generate: &str) -> Self {
        Self {
            generate: generate.to_owned(),
            replies: BTreeMap::new(),
            passed: Vec::new(),
            answer: None,
            tokenizer: None,
            tls: None,
            hangs: false,
        }
    }

    /// A healthy `vllm serve --grpc`.
    pub fn new(info: ModelInfo) -> Self {
        Self::of("vllm.grpc.engine.VllmEngine/Generate")
            .with("vllm.grpc.engine.VllmEngine/GetModelInfo", &info)
            .with(
                "vllm.grpc.engine.VllmEngine/HealthCheck",
                &Health { healthy: true, ..Health::default() },
            )
    }

    pub fn with(mut self, method: &str, reply: &impl Message) -> Self {
        self.replies.insert(method.to_owned(), reply.encode_to_vec());
        self
    }

    pub fn with_recorded(mut self, recording: &Recording) -> Self {
        self.replies.insert(recording.method(), recording.response_bytes().remove(0));
        self
    }
}

/// Dropping it cuts its connections, as the death of a process would.
pub struct ScriptedEngine {
    pub address: SocketAddr,
    script: Arc<std::sync::Mutex<Script>>,
    calls: Mutex<mpsc::UnboundedReceiver<Call>>,
    _alive: oneshot::Sender<()>,
}

impl ScriptedEngine {
    pub fn start(script: Script) -> Self {
        Self::start_at(script, "127.0.0.1:0".parse().unwrap())
    }

    pub fn start_at(script: Script, address: SocketAddr) -> Self {
        let listener = std::net::TcpListener::bind(address).unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let (sender, calls) = mpsc::unbounded_channel();
        let (alive, dropped) = oneshot::channel();
        let mut server = tonic::transport::Server::builder();
        if let Some(tls) = script.tls.clone() {
            server = server.tls_config(tls).unwrap();
        }
        let script = Arc::new(std::sync::Mutex::new(script));
        let router = Router { script: Arc::clone(&script), calls: sender };
        // A runtime of its own, since only ending that one closes open connections.
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
                tokio::spawn(server.serve_with_incoming(router, connections));
                let _ = dropped.await;
            });
        });
        Self { address, script, calls: Mutex::new(calls), _alive: alive }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn set_script(&self, script: Script) {
        *self.script.lock().unwrap() = script;
    }

    pub async fn next_call(&self) -> Call {
        in_time("an engine call", async { self.calls.lock().await.recv().await }).await.unwrap()
    }

    /// All calls from now on, in place of [`Self::next_call`].
    pub(crate) fn take_calls(&mut self) -> mpsc::UnboundedReceiver<Call> {
        std::mem::replace(self.calls.get_mut(), mpsc::unbounded_channel().1)
    }

    /// Whether every call so far has been taken by [`Self::next_call`].
    pub async fn is_idle(&self) -> bool {
        self.calls.lock().await.is_empty()
    }
}

/// One `Generate` call. Dropping it ends the stream with the status OK.
pub struct Call {
    pub method: String,
    pub bytes: Vec<u8>,
    pub metadata: MetadataMap,
    /// Read from `bytes`, if the protocol is vLLM's `VllmEngine`.
    pub request: GenerateRequest,
    responses: mpsc::UnboundedSender<Result<Vec<u8>, Status>>,
}

impl Call {
    pub fn prompt(&self) -> &[u32] {
        &self.request.tokenized.as_ref().unwrap().input_ids
    }

    pub fn params(&self) -> &SamplingParams {
        self.request.sampling_params.as_ref().unwrap()
    }

    pub fn send(&self, response: Response) {
        self.send_bytes(GenerateResponse { response: Some(response) }.encode_to_vec());
    }

    pub fn send_bytes(&self, bytes: Vec<u8>) {
        let _ = self.responses.send(Ok(bytes));
    }

    /// Sends each id by itself, with logprobs if the call asked for them, and ends the call.
    pub fn answer(self, ids: &[u32], finish_reason: &str) {
        for &id in ids {
            self.send(match self.params().logprobs {
                Some(_) => Response::Chunk(scored_chunk(&[id])),
                None => chunk(&[id]),
            });
        }
        self.send(complete(finish_reason));
    }

    pub fn fail(self, status: Status) {
        let _ = self.responses.send(Err(status));
    }

    pub fn replay(self, recording: &Recording) {
        recording.response_bytes().into_iter().for_each(|bytes| self.send_bytes(bytes));
        if let Some(status) = recording.failure() {
            self.fail(status);
        }
    }

    /// Returns once the worker has cancelled the call.
    pub async fn aborted(&self) {
        in_time("the call's abort", self.closed()).await;
    }

    pub(crate) async fn closed(&self) {
        self.responses.closed().await;
    }
}

pub fn chunk(ids: &[u32]) -> Response {
    Response::Chunk(Chunk { token_ids: ids.to_vec(), ..Chunk::default() })
}

/// Each token has the logprob -0.5, and id 0 as its runner-up at -2.
pub fn scored_chunk(ids: &[u32]) -> Chunk {
    let top = |&id: &u32| TopLogprobs { values: vec![-0.5, -2.0], token_ids: vec![id, 0] };
    let logprobs = OutputLogprobs {
        token_logprobs: vec![-0.5; ids.len()],
        token_ids: ids.to_vec(),
        top_logprobs: ids.iter().map(top).collect(),
    };
    Chunk { token_ids: ids.to_vec(), output_logprobs: Some(logprobs), ..Chunk::default() }
}

pub fn complete(finish_reason: &str) -> Response {
    Response::Complete(Complete { finish_reason: finish_reason.to_owned(), ..Complete::default() })
}

#[derive(Clone)]
pub(crate) struct Router {
    script: Arc<std::sync::Mutex<Script>>,
    calls: mpsc::UnboundedSender<Call>,
}

impl Router {
    pub fn respond(&self, path: &str, request: Request<Vec<u8>>) -> BoxStream<Vec<u8>> {
        let (responses, stream) = mpsc::unbounded_channel();
        let (script, method) = (self.script.lock().unwrap(), path.trim_start_matches('/'));
        let messages = match (script.replies.get(method), &script.tokenizer) {
            _ if script.hangs => return futures_util::stream::pending().boxed(),
            (Some(reply), _) => vec![Ok(reply.clone())],
            (_, Some(files)) if method.ends_with("/GetTokenizer") => {
                archive_chunks(files).into_iter().map(Ok).collect()
            }
            _ if let Some(answer) =
                script.answer.as_ref().filter(|_| method == script.generate)
                && let Some(messages) = answer(request.get_ref()) =>
            {
                messages.into_iter().map(Ok).collect()
            }
            _ if method == script.generate
                || script.passed.iter().any(|it| method.ends_with(it)) =>
            {
                let (metadata, _, bytes) = request.into_parts();
                let request = GenerateRequest::decode(&*bytes).unwrap_or_default();
                let (responses, method) = (responses.clone(), method.to_owned());
                let _ = self.calls.send(Call { method, bytes, metadata, request, responses });
                Vec::new()
            }
            _ => vec![Err(Status::unimplemented(path))],
        };
        messages.into_iter().for_each(|message| responses.send(message).unwrap());
        UnboundedReceiverStream::new(stream).boxed()
    }
}

fn archive_chunks(files: &Files) -> Vec<Vec<u8>> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in files {
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(bytes).unwrap();
    }
    let mut head = zip.finish().unwrap().into_inner();
    let sha256 = Sha256::digest(&head).iter().map(|byte| format!("{byte:02x}")).collect();
    let tail = head.split_off(head.len() / 2);
    let chunks = [(head, String::new()), (tail, sha256)];
    chunks.map(|(data, sha256)| ArchiveChunk { data, sha256 }.encode_to_vec()).into()
}
