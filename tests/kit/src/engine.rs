//! A real gRPC server whose every answer the test writes. It sends bytes as they are given, so it
//! can replay a recording.

use std::io::{Cursor, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::StreamExt;
use inferry_files::Files;
use inferry_proto::vllm_smg::generate_response::Response;
use inferry_proto::vllm_smg::*;
use prost::Message;
use sha2::{Digest, Sha256};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;
use tonic::codegen::BoxStream;
use tonic::transport::server::TcpIncoming;

use crate::{Recording, patiently};

/// The answers to everything but `Generate`.
#[derive(Clone)]
pub struct Script {
    pub model_info: Vec<u8>,
    pub health: Vec<u8>,
    /// What `GetTokenizer` zips. Without it, that call fails.
    pub tokenizer: Option<Files>,
}

impl Script {
    pub fn new(info: ModelInfo) -> Self {
        let health = Health { healthy: true, ..Health::default() }.encode_to_vec();
        Self { model_info: info.encode_to_vec(), health, tokenizer: None }
    }
}

/// Dropping it cuts its connections, as the death of a process would.
pub struct ScriptedEngine {
    pub address: SocketAddr,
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
        // A runtime of its own, since only ending that one closes open connections.
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
                let router = Router { script: Arc::new(script), calls: sender };
                let server = tonic::transport::Server::builder();
                tokio::spawn(server.serve_with_incoming(router, connections));
                let _ = dropped.await;
            });
        });
        Self { address, calls: Mutex::new(calls), _alive: alive }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub async fn next_call(&self) -> Call {
        patiently("an engine call", async { self.calls.lock().await.recv().await }).await.unwrap()
    }

    /// Whether every call so far has been taken by [`Self::next_call`].
    pub async fn is_idle(&self) -> bool {
        self.calls.lock().await.is_empty()
    }
}

/// One `Generate` call. Dropping it ends the stream with the status OK.
pub struct Call {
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
        patiently("the call's abort", self.responses.closed()).await;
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
    Response::Complete(Complete { finish_reason: finish_reason.to_owned(), cached_tokens: 0 })
}

#[derive(Clone)]
pub(crate) struct Router {
    script: Arc<Script>,
    calls: mpsc::UnboundedSender<Call>,
}

impl Router {
    pub fn respond(&self, path: &str, request: &[u8]) -> BoxStream<Vec<u8>> {
        let (responses, stream) = mpsc::unbounded_channel();
        let messages = match path.strip_prefix("/vllm.grpc.engine.VllmEngine/") {
            Some("GetModelInfo") => vec![Ok(self.script.model_info.clone())],
            Some("HealthCheck") => vec![Ok(self.script.health.clone())],
            Some("GetTokenizer") if self.script.tokenizer.is_some() => {
                self.script.tokenizer.iter().flat_map(archive_chunks).map(Ok).collect()
            }
            Some("Generate") => {
                let request = GenerateRequest::decode(request).unwrap();
                let _ = self.calls.send(Call { request, responses: responses.clone() });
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
