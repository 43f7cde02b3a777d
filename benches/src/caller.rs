//! Streams a chat, over NATS or over HTTP.

use anyhow::ensure;
use futures_util::TryStreamExt;
use inferry_client::Client;
use inferry_client::schemas::Event;
use inferry_local::DEMO_MODEL;
use serde_json::{Value, json};
use tokio::time::Instant;

#[derive(Clone)]
pub enum Address {
    Nats(String),
    Http(String),
}

pub enum Caller {
    Nats(Client),
    Http { client: reqwest::Client, url: String },
}

#[derive(Default)]
pub struct Heard {
    /// The answer, and the arguments of its calls.
    pub text: String,
    /// When the text grew, and to which length.
    pub arrivals: Vec<(Instant, usize)>,
    pub top_logprobs: usize,
}

impl Heard {
    fn add(&mut self, text: &str) {
        self.text.push_str(text);
        self.arrivals.push((Instant::now(), self.text.len()));
    }
}

pub fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// A streaming chat, with any more `fields`.
pub fn chat(messages: &[Value], max_tokens: u32, mut fields: Value) -> Value {
    (fields["model"], fields["stream"]) = (DEMO_MODEL.into(), true.into());
    (fields["messages"], fields["max_tokens"]) = (messages.into(), max_tokens.into());
    fields
}

/// A short question that differs from the others.
pub fn question(number: usize) -> [Value; 1] {
    [say("user", &format!("Tell me story number {number}, about a lighthouse and its keeper."))]
}

impl Caller {
    pub async fn connect(address: &Address) -> anyhow::Result<Self> {
        Ok(match address {
            Address::Nats(url) => Self::Nats(Client::connect(url).await?),
            Address::Http(url) => Self::Http {
                client: reqwest::Client::builder().no_proxy().build()?,
                url: format!("{url}/v1/chat/completions"),
            },
        })
    }

    pub async fn stream(&self, job: Value) -> anyhow::Result<Heard> {
        let mut heard = Heard::default();
        match self {
            Self::Nats(client) => {
                let mut frames = client.stream(DEMO_MODEL, &serde_json::from_value(job)?).await?;
                while let Some(frame) = frames.try_next().await? {
                    let Event::Delta(delta) = frame.event else { continue };
                    heard.add(&delta.text);
                    delta.tool_calls.iter().for_each(|call| heard.add(&call.function.arguments));
                    let lists = delta.logprobs.iter().map(|token| token.top_logprobs.len());
                    heard.top_logprobs += lists.sum::<usize>();
                }
            }
            Self::Http { client, url } => {
                let request = client.post(url).header("content-type", "application/json");
                let mut response = request.body(job.to_string()).send().await?;
                let status = response.status();
                ensure!(status.is_success(), "{status}: {}", response.text().await?);
                let mut unread = Vec::new();
                while let Some(bytes) = response.chunk().await? {
                    unread.extend(bytes);
                    let whole = unread.iter().rposition(|&byte| byte == b'\n').unwrap_or(0);
                    read_events(str::from_utf8(&unread[..whole])?, &mut heard)?;
                    unread.drain(..whole);
                }
            }
        }
        ensure!(!heard.text.is_empty(), "an answer is empty");
        Ok(heard)
    }
}

fn read_events(lines: &str, heard: &mut Heard) -> anyhow::Result<()> {
    let events = lines.lines().filter_map(|line| line.strip_prefix("data: "));
    for event in events.filter(|event| *event != "[DONE]") {
        let event: Value = serde_json::from_str(event)?;
        ensure!(event["error"].is_null(), "{event}");
        let choice = &event["choices"][0];
        heard.add(choice["delta"]["content"].as_str().unwrap_or_default());
        let tokens = choice["logprobs"]["content"].as_array().into_iter().flatten();
        let lists = tokens.filter_map(|token| token["top_logprobs"].as_array());
        heard.top_logprobs += lists.map(Vec::len).sum::<usize>();
    }
    Ok(())
}
