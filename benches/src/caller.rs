//! Streams a chat, over NATS or over HTTP.

use anyhow::{Context, bail, ensure};
use futures_util::{StreamExt, TryStreamExt};
use inferry_client::schemas::{Encoding, Event, JobKind, Subjects, Tenant};
use inferry_client::{Client, async_nats};
use inferry_local::DEMO_MODEL;
use serde_json::{Value, json};
use tokio::time::Instant;

const TENANT: &str = "bench";
pub const KEY: &str = "bench";
const KEY_SHA256: &str = "1b32c28cb38c05480eccc1bd60ff97029b57a05c96718b96dad7e9d84894f549";

/// A tenant with a key, and with a limit that is counted and never reached.
pub fn policy() -> String {
    format!(
        "[tenants.{TENANT}]\nkey_sha256 = [\"{KEY_SHA256}\"]\ntokens_per_minute = 2_000_000_000"
    )
}

#[derive(Clone)]
pub enum Address {
    /// As any NATS library would call, with an inbox for each job.
    Plain(String),
    Nats(String),
    Http(String),
}

pub enum Caller {
    Plain(async_nats::Client),
    Nats(Client),
    Http { client: reqwest::Client, url: String },
}

#[derive(Default)]
pub struct Received {
    /// The answer, and the arguments of its calls.
    pub text: String,
    /// When the text grew, and to which length.
    pub arrivals: Vec<(Instant, usize)>,
    pub top_logprobs: usize,
}

impl Received {
    fn add(&mut self, text: &str) {
        self.text.push_str(text);
        self.arrivals.push((Instant::now(), self.text.len()));
    }

    fn add_event(&mut self, event: Event) -> anyhow::Result<()> {
        match event {
            Event::Delta(delta) => {
                self.add(&delta.text);
                delta.tool_calls.iter().for_each(|call| self.add(&call.function.arguments));
                let lists = delta.logprobs.iter().map(|token| token.top_logprobs.len());
                self.top_logprobs += lists.sum::<usize>();
            }
            Event::Error(error) => bail!(error),
            _ => {}
        }
        Ok(())
    }
}

pub fn message(role: &str, content: &str) -> Value {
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
    [message("user", &format!("Tell me story number {number}, about a lighthouse and its keeper."))]
}

impl Caller {
    pub async fn connect(address: &Address) -> anyhow::Result<Self> {
        Ok(match address {
            Address::Plain(url) => Self::Plain(async_nats::connect(url).await?),
            Address::Nats(url) => {
                Self::Nats(Client::connect(url).await?.with_tenant(TENANT.parse()?))
            }
            Address::Http(url) => Self::Http {
                client: reqwest::Client::builder().no_proxy().build()?,
                url: format!("{url}/v1/chat/completions"),
            },
        })
    }

    pub async fn stream(&self, job: Value) -> anyhow::Result<Received> {
        let mut received = Received::default();
        match self {
            Self::Plain(nats) => {
                let (address, mut headers) = (nats.new_inbox(), async_nats::HeaderMap::new());
                headers.insert(Tenant::HEADER, TENANT);
                let mut inbox = nats.subscribe(address.clone()).await?;
                let (subject, body) =
                    (Subjects::default().job(JobKind::Chat, DEMO_MODEL), job.to_string());
                nats.publish_with_reply_and_headers(subject, address, headers, body.into()).await?;
                while let frame @ [_, ..] = &*inbox.next().await.context("NATS has gone")?.payload {
                    received.add_event(Encoding::Json.decode(frame)?.event)?;
                }
            }
            Self::Nats(client) => {
                let mut frames = client.stream(DEMO_MODEL, &serde_json::from_value(job)?).await?;
                while let Some(frame) = frames.try_next().await? {
                    received.add_event(frame.event)?;
                }
            }
            Self::Http { client, url } => {
                let request =
                    client.post(url).bearer_auth(KEY).header("content-type", "application/json");
                let mut response = request.body(job.to_string()).send().await?;
                let status = response.status();
                ensure!(status.is_success(), "{status}: {}", response.text().await?);
                let mut unread = Vec::new();
                while let Some(bytes) = response.chunk().await? {
                    unread.extend(bytes);
                    let whole = unread.iter().rposition(|&byte| byte == b'\n').unwrap_or(0);
                    read_events(str::from_utf8(&unread[..whole])?, &mut received)?;
                    unread.drain(..whole);
                }
            }
        }
        ensure!(!received.text.is_empty(), "an answer is empty");
        Ok(received)
    }
}

fn read_events(lines: &str, received: &mut Received) -> anyhow::Result<()> {
    let events = lines.lines().filter_map(|line| line.strip_prefix("data: "));
    for event in events.filter(|event| *event != "[DONE]") {
        let event: Value = serde_json::from_str(event)?;
        ensure!(event["error"].is_null(), "{event}");
        let choice = &event["choices"][0];
        received.add(choice["delta"]["content"].as_str().unwrap_or_default());
        let tokens = choice["logprobs"]["content"].as_array().into_iter().flatten();
        let lists = tokens.filter_map(|token| token["top_logprobs"].as_array());
        received.top_logprobs += lists.map(Vec::len).sum::<usize>();
    }
    Ok(())
}
