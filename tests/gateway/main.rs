//! `inferry gateway` over real HTTP, with a worker, a real NATS server and a scripted gRPC engine.

#![cfg(test)]

mod agents;
mod anthropic;
mod beginnings;
mod bodies;
mod embeddings;
mod faults;
mod fields;
mod images;
mod openai;
mod refusals;
mod responses;
mod sdks;
mod server;
mod stand_in;
mod tokenize;
mod too_long;

use inferry_proto::vllm_smg::ModelInfo;
use inferry_testkit::{Bus, Call, Process, Script, ScriptedEngine, Toy, chunk, in_time, story};
use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
const MODEL: &str = "acme/Toy-2.5";
const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";
const EMBEDDINGS: &str = "/v1/embeddings";
const ROUTES: [&str; 3] = [CHAT, COMPLETIONS, MESSAGES];
const CONTEXT: usize = 512;
/// Reasoning, text and a call, in the formats of [`story::tokenizer`].
const FULL_TURN: &str = "<think>Tables.</think>Let me see.<tool_call>\n\
    {\"name\": \"tide\", \"arguments\": {\"port\": \"Brest\"}}\n</tool_call>";

struct Gateway {
    process: Process,
    address: String,
}

impl Gateway {
    async fn spawn(nats: &str, flags: &[&str]) -> Self {
        let own = ["gateway", "--nats", nats, "--listen", "127.0.0.1:0"];
        let mut command = tokio::process::Command::new(INFERRY);
        let mut process =
            Process::from_command(command.args(own).args(flags).env("NO_PROXY", "127.0.0.1"));
        Self { address: process.logged_after("listening at http://").await, process }
    }

    async fn start(bus: &Bus, flags: &[&str]) -> Self {
        let mut gateway = Self::spawn(&bus.server.url(), flags).await;
        gateway.process.logged("ready").await;
        gateway
    }

    fn request(&self, method: &str, path: &str) -> RequestBuilder {
        // Loading the system's certificates is slow, and of no use here.
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        client.request(method.parse().unwrap(), format!("http://{}{path}", self.address))
    }

    async fn get(&self, path: &str) -> (u16, Value) {
        whole(send(self.request("GET", path)).await).await
    }

    /// Sends the route's smallest request, with these further fields. It goes out at once.
    fn post(&self, path: &str, fields: Value) -> impl Future<Output = Response> + use<> {
        let sent = tokio::spawn(send(self.request("POST", path).body(body(path, fields))));
        async { sent.await.unwrap() }
    }

    async fn ask(&self, path: &str, fields: Value) -> (u16, Value) {
        whole(self.post(path, fields).await).await
    }

    /// A connection that has sent a request's head with these further lines, and then `body`.
    async fn raw(&self, path: &str, lines: &str, body: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).await.unwrap();
        let request = format!("POST {path} HTTP/1.1\r\nhost: test\r\n{lines}\r\n\r\n{body}");
        socket.write_all(request.as_bytes()).await.unwrap();
        socket
    }

    async fn raw_post(&self, path: &str, fields: Value) -> TcpStream {
        let body = body(path, fields);
        self.raw(path, &format!("content-length: {}", body.len()), &body).await
    }
}

struct Fleet {
    bus: Bus,
    engine: ScriptedEngine,
    worker: Process,
    gateway: Gateway,
}

fn engine(toy: &Toy, context: usize) -> ScriptedEngine {
    let info = ModelInfo {
        served_model_name: MODEL.to_owned(),
        max_context_length: context.try_into().unwrap(),
        eos_token_ids: vec![Toy::EOS.cast_signed()],
        ..ModelInfo::default()
    };
    ScriptedEngine::start(Script { tokenizer: Some(toy.files()), ..Script::new(info) })
}

impl Fleet {
    async fn start(gateway_flags: &[&str]) -> Self {
        Self::with(engine(&story::tokenizer(), CONTEXT), &[], gateway_flags).await
    }

    async fn with(engine: ScriptedEngine, worker_flags: &[&str], gateway_flags: &[&str]) -> Self {
        let bus = Bus::start().await;
        let worker =
            bus.worker(INFERRY, &[&["--engine", &engine.url()], worker_flags].concat()).await;
        Self { gateway: Gateway::start(&bus, gateway_flags).await, bus, engine, worker }
    }

    async fn replace_worker(&mut self) {
        self.worker.signal("KILL");
        self.worker = self.bus.worker(INFERRY, &["--engine", &self.engine.url()]).await;
    }

    /// The response to a request whose one choice says `text`, and the prompt that the engine got.
    async fn answered(&self, path: &str, fields: Value, text: &str) -> (Response, String) {
        let response = self.gateway.post(path, fields);
        let call = self.engine.next_call().await;
        let prompt = prompt_of(&call);
        send_text(call, text);
        (response.await, prompt)
    }
}

fn body(path: &str, fields: Value) -> String {
    let hello = json!([{"role": "user", "content": "Hi"}]);
    let mut body = match path {
        COMPLETIONS | "/tokenize" => json!({"model": MODEL, "prompt": "Hi", "max_tokens": 200}),
        RESPONSES | EMBEDDINGS => json!({"model": MODEL, "input": "Hi"}),
        "/detokenize" => json!({"model": MODEL}),
        _ => json!({"model": MODEL, "messages": hello, "max_tokens": 200}),
    };
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body.to_string()
}

fn send_text(call: Call, text: &str) {
    call.answer(&[ids(text), vec![Toy::EOS]].concat(), "stop");
}

/// Says one token and then an id that nothing can decode, at which each continuation fails too.
fn garble(call: Call) {
    let is_continued = prompt_of(&call).ends_with('#');
    call.answer(&[u32::from(b'#'), 999_999][usize::from(is_continued)..], "stop");
}

fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn prompt_of(call: &Call) -> String {
    let spell = |&id: &u32| match id {
        Toy::BOS => b"<s>".to_vec(),
        Toy::EOS => b"</s>".to_vec(),
        byte => vec![u8::try_from(byte).unwrap()],
    };
    String::from_utf8_lossy(&call.prompt().iter().flat_map(spell).collect::<Vec<_>>()).into_owned()
}

async fn send(request: RequestBuilder) -> Response {
    in_time("a response", request.send()).await.unwrap()
}

async fn whole(response: Response) -> (u16, Value) {
    assert_eq!(response.headers()["content-type"], "application/json");
    let status = response.status().as_u16();
    (status, serde_json::from_slice(&response.bytes().await.unwrap()).unwrap())
}

/// The data of each event but the keep-alives. `[DONE]` becomes that string.
async fn events(response: Response) -> Vec<Value> {
    assert_eq!(response.status(), 200);
    assert!(response.headers()["content-type"].as_bytes().starts_with(b"text/event-stream"));
    let text = in_time("a stream's end", response.text()).await.unwrap();
    let read = |event: &str| {
        let (name, data) = event.split_once("data: ")?;
        let data = if data == "[DONE]" { data.into() } else { data.parse::<Value>().unwrap() };
        let expected = data["type"].as_str().map(|name| format!("event: {name}\n"));
        assert_eq!(name, expected.unwrap_or_default());
        (data["type"] != "ping").then_some(data)
    };
    text.strip_suffix("\n\n").unwrap().split("\n\n").filter_map(read).collect()
}

/// Reads on until `text` has come.
async fn read_text(response: &mut Response, text: &str) {
    let mut heard = String::new();
    while !heard.contains(text) {
        let chunk = in_time(text, response.chunk()).await.unwrap();
        heard += str::from_utf8(&chunk.unwrap_or_else(|| panic!("no {text:?}: {heard}"))).unwrap();
    }
}

async fn read_to_close(mut socket: TcpStream) -> String {
    let mut text = String::new();
    in_time("the connection's end", socket.read_to_string(&mut text)).await.unwrap();
    text
}

/// The values at a JSON pointer, in the events that have one there.
fn column(events: &[Value], pointer: &str) -> Vec<Value> {
    events
        .iter()
        .filter_map(|event| event.pointer(pointer))
        .filter(|it| !it.is_null())
        .cloned()
        .collect()
}

fn joined(events: &[Value], pointer: &str) -> String {
    column(events, pointer).iter().map(|piece| piece.as_str().unwrap()).collect()
}

fn flattened(events: &[Value], pointer: &str) -> Value {
    column(events, pointer).iter().flat_map(|list| list.as_array().unwrap().clone()).collect()
}
