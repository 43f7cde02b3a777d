//! What each route does.

use std::time::SystemTime;

use hyper::body::Incoming;
use hyper::{Method, Request};
use inferry_api::{self as api, Response, anthropic, http_error, openai};
use inferry_client::schemas::{Detokenize, ErrorKind, Event, JobError, JobKind, Tokenize};
use serde_json::json;

use crate::events::Source;
use crate::exchange::{Exchange, stopping};
use crate::fleet::View;
use crate::route::{Route, model_in_path, model_in_query};
use crate::{Gateway, aside, fleet};

/// With logprobs, writing a longer answer would hold up the streams.
const SMALL_ANSWER_TOKENS: u64 = 4096;

/// As encoded frames. In memory, logprobs take several times that.
const MAX_WHOLE_ANSWER_BYTES: usize = 64 << 20;

pub(crate) enum Reply {
    Json(Vec<u8>),
    Events(Source),
}

pub(crate) async fn handle(
    gateway: &Gateway,
    request: Request<Incoming>,
    exchange: &mut Exchange,
) -> Result<Reply, JobError> {
    // A browser's preflight has no key, and needs only the CORS headers.
    if request.method() == Method::OPTIONS {
        return json(&json!({}));
    }
    let (policy, uploads) = (gateway.config.policy.get(), &gateway.uploads);
    if !matches!(exchange.route, Route::Health | Route::Ready) {
        exchange.meter.note_tenant(gateway.access.tenant(&policy, request.headers())?);
    }
    admit(gateway, &request, exchange.route)?;
    let fleet = &gateway.fleet.seen_by(exchange.tenant(), policy);
    match exchange.route {
        route @ (Route::Chat | Route::Completion) => {
            let kind = if route == Route::Chat { JobKind::Chat } else { JobKind::Completion };
            let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let read = move |body: &[u8]| openai::request(kind, body, created);
            generate(fleet, uploads.read(request, exchange, read).await?, exchange).await
        }
        Route::Messages => {
            let request = uploads.read(request, exchange, anthropic::request).await?;
            generate(fleet, request, exchange).await
        }
        Route::CountTokens => {
            let (model, text) = uploads.read(request, exchange, anthropic::count_request).await?;
            json(&anthropic::count(
                &fleet.ask(&model, |client| client.tokenize(&model, &text)).await?,
            ))
        }
        Route::Tokenize => {
            let text = uploads.read(request, exchange, Tokenize::from_json).await?;
            let model = fleet.named_or_only(text.job.model.clone()).await?;
            json(&fleet.ask(&model, |client| client.tokenize(&model, &text)).await?)
        }
        Route::Detokenize => {
            let ids = uploads.read(request, exchange, Detokenize::from_json).await?;
            let model = fleet.named_or_only(ids.model.clone()).await?;
            json(&fleet.ask(&model, |client| client.detokenize(&model, &ids)).await?)
        }
        Route::TokenizerInfo => {
            let model = fleet.named_or_only(model_in_query(request.uri().query())).await?;
            json(&fleet.ask(&model, |client| client.tokenizer_info(&model)).await?)
        }
        Route::Models => {
            let list = if exchange.speaks_anthropic { anthropic::models } else { openai::models };
            json(&list(&fleet.models().await?))
        }
        Route::Model => {
            let name = model_in_path(request.uri().path());
            let served = fleet.models().await?.into_iter().find(|served| served.model == name);
            let describe = if exchange.speaks_anthropic { anthropic::model } else { openai::model };
            json(&describe(&served.ok_or_else(|| fleet::no_such_model(&name))?))
        }
        Route::Ready if !gateway.is_ready() => Err(fleet::nats_away()),
        Route::Health | Route::Ready => json(&json!({"status": "ok"})),
        Route::Unknown => {
            let message = format!("the gateway has no route {}", request.uri().path());
            Err(http_error(404, "unknown_route", message))
        }
    }
}

/// What is refused before any of the body is read.
fn admit(gateway: &Gateway, request: &Request<Incoming>, route: Route) -> Result<(), JobError> {
    let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    if route != Route::Unknown && method != route.method() {
        let message = format!("{} takes {}", route.name(), route.method());
        return Err(http_error(405, "method_not_allowed", message));
    }
    if route != Route::Health && gateway.draining.is_cancelled() {
        return Err(stopping());
    }
    Ok(())
}

/// The way of every API's job. Nothing is sent until a worker has admitted it.
async fn generate(
    fleet: &View<'_>,
    request: api::Request<impl Response>,
    exchange: &mut Exchange,
) -> Result<Reply, JobError> {
    let api::Request { model, job, stream, response } = request;
    let (start, frames) = fleet.start(&model, &job, exchange.meter.trace()).await?;
    (exchange.model, exchange.job_id) = (Some(model), Some(start.id.clone()));
    exchange.body.drop_parsed(job);
    if stream {
        let start = Some(Box::new(Event::Start(start)));
        return Ok(Reply::Events(Source { start, frames, response: Box::new(response) }));
    }
    let answer = frames.answer_within(MAX_WHOLE_ANSWER_BYTES).await.map_err(fleet::failure)?;
    let usage = answer.usage;
    let scored = answer.choices.iter().flat_map(|choice| &choice.prompt);
    let echoed: usize = scored.map(|prompt| prompt.logprobs.len()).sum();
    let write = move || response.whole(&answer);
    let is_small = usage.completion_tokens.saturating_add(echoed as u64) <= SMALL_ANSWER_TOKENS;
    let body = if is_small { write() } else { aside(write).await }?;
    exchange.outcome = Some(Ok(usage));
    Ok(Reply::Json(body))
}

fn json(body: &impl serde::Serialize) -> Result<Reply, JobError> {
    let failed = |error: serde_json::Error| JobError::new(ErrorKind::Internal, error.to_string());
    serde_json::to_vec(body).map(Reply::Json).map_err(failed)
}
