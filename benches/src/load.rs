//! The load generator: the same streaming chats, over NATS or over HTTP.

use anyhow::ensure;
use futures_util::future::try_join_all;
use inferry_client::Client;
use inferry_local::DEMO_MODEL;
use serde_json::{Value, json};

pub enum Caller {
    Nats(Client),
    Http { client: reqwest::Client, url: String },
}

#[derive(Clone, Copy)]
pub struct Load {
    pub streams: u32,
    pub tokens: u32,
    pub top_logprobs: Option<u32>,
}

impl Load {
    /// Runs all streams to their end, and returns the text that each of them got.
    pub async fn run(self, caller: &Caller) -> anyhow::Result<String> {
        let mut texts =
            try_join_all((0..self.streams).map(|number| self.chat(caller, number))).await?;
        texts.dedup();
        ensure!(texts.len() == 1 && !texts[0].is_empty(), "the streams' texts differ or are empty");
        Ok(texts.concat())
    }

    async fn chat(self, caller: &Caller, number: u32) -> anyhow::Result<String> {
        let question = format!("Tell me story number {number}, about a lighthouse and its keeper.");
        let job = json!({
            "model": DEMO_MODEL,
            "messages": [{"role": "user", "content": question}],
            "stream": true,
            "max_tokens": self.tokens,
            "stop": ["\n\nUser:", "<|stop|>"],
            "logprobs": self.top_logprobs.is_some(),
            "top_logprobs": self.top_logprobs,
        });
        match caller {
            Caller::Nats(client) => {
                let answer = client.answer(DEMO_MODEL, &serde_json::from_value(job)?).await?;
                ensure!(answer.usage.completion_tokens == u64::from(self.tokens), "a short answer");
                Ok(answer.choices.into_iter().map(|choice| choice.text).collect())
            }
            Caller::Http { client, url } => {
                let request = client.post(url).header("content-type", "application/json");
                let response = request.body(job.to_string()).send().await?;
                let (status, body) = (response.status(), response.text().await?);
                ensure!(status.is_success(), "{status}: {body}");
                let events = body.lines().filter_map(|line| line.strip_prefix("data: "));
                let content = |event: Value| {
                    Some(event["choices"][0]["delta"]["content"].as_str()?.to_owned())
                };
                Ok(events.filter_map(|event| content(serde_json::from_str(event).ok()?)).collect())
            }
        }
    }
}
