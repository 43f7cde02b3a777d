//! The least that any bridge can cost: it calls the engine and publishes a message for each token,
//! with no template, tokenizer, stops, replay, scheduler or metrics.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures_util::StreamExt;
use inferry_client::async_nats::{self, Message};
use inferry_client::schemas::{Job, JobKind, Subjects};
use inferry_local::DEMO_MODEL;
use inferry_proto::vllm_smg::generate_response::Response;
use inferry_proto::vllm_smg::vllm_engine_client::VllmEngineClient;
use inferry_proto::vllm_smg::{GenerateRequest, SamplingParams};
use tonic::transport::{Channel, Endpoint};

/// The benchmark starts itself as the relay with this argument, then NATS, the engine and the tokenizer.
pub const ARGUMENT: &str = "--be-the-floor";

pub async fn serve(nats: &str, engine: &str, tokenizer: &str) -> anyhow::Result<()> {
    let texts = Arc::<[String]>::from(token_texts(tokenizer)?);
    let endpoint =
        Endpoint::from_shared(engine.to_owned())?.initial_connection_window_size(1 << 30);
    let engine = VllmEngineClient::new(endpoint.connect().await?);
    let nats = async_nats::connect(nats).await?;
    let mut jobs = nats.subscribe(Subjects::default().job(JobKind::Chat, DEMO_MODEL)).await?;
    while let Some(job) = jobs.next().await {
        tokio::spawn(relay(job, nats.clone(), engine.clone(), Arc::clone(&texts)));
    }
    Ok(())
}

/// Each token's text, as a JSON string.
fn token_texts(folder: &str) -> anyhow::Result<Vec<String>> {
    let tokenizer = tokenizers::Tokenizer::from_file(format!("{folder}/tokenizer.json"))
        .map_err(|error| anyhow!(error))?;
    let text = |id| {
        let text = tokenizer.decode(&[id], true).map_err(|error| anyhow!(error))?;
        Ok(serde_json::to_string(&text)?)
    };
    (0..tokenizer.get_vocab_size(true) as u32).map(text).collect()
}

async fn relay(
    job: Message,
    nats: async_nats::Client,
    mut engine: VllmEngineClient<Channel>,
    texts: Arc<[String]>,
) -> anyhow::Result<()> {
    let max_tokens = Job::from_json(&job.payload)?.max_tokens.map(|count| count as u32);
    let sampling_params = Some(SamplingParams { max_tokens, ..SamplingParams::default() });
    let request = GenerateRequest { sampling_params, ..GenerateRequest::default() };
    let (address, mut seq) = (job.reply.context("no reply subject")?, 0);
    let mut responses = engine.generate(request).await?.into_inner();
    while let Some(Response::Chunk(chunk)) = responses.message().await?.and_then(|it| it.response) {
        for id in chunk.token_ids {
            let text = &texts[id as usize];
            seq += 1;
            let frame = format!(
                r#"{{"type":"delta","index":0,"text":{text},"token_ids":[{id}],"seq":{seq}}}"#
            );
            nats.publish(address.clone(), frame.into()).await?;
        }
    }
    Ok(nats.publish(address, "".into()).await?)
}
