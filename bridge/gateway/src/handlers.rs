//! What each route does.

use std::time::SystemTime;

use hyper::body::Incoming;
use hyper::{Method, Request};
use inferry_api::{self as api, Response, anthropic, http_error, openai, responses};
use inferry_client::schemas::{
    Answer, Choice, Detokenize, ErrorKind, Job, JobError, JobKind, Tokenize, TokenizerQuery, Vector,
};
use inferry_client::{Error, PreparedJob};
use serde_json::json;

use crate::events::Source;
use crate::exchange::{Exchange, stopping};
use crate::fleet::View;
use crate::route::{Route, in_query, model_in_path};
use crate::{Gateway, batches, fleet, jobs};

const BYTES_PER_NUMBER: usize = 8;
const BYTES_PER_LOGPROB: usize = 256;
/// As encoded frames. In memory, logprobs take several times that.
const MAX_WHOLE_ANSWER_BYTES: usize = 64 << 20;

pub(crate) enum Reply {
    Json(Vec<u8>),
    Events(Box<Source>),
    File(batches::Download),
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
    let (policy, bodies) = (gateway.config.policy.get(), &gateway.bodies);
    if !matches!(exchange.route, Route::Health | Route::Ready) {
        exchange.meter.note_tenant(gateway.access.tenant(&policy, request.headers())?);
    }
    admit(gateway, &request, exchange.route)?;
    let fleet = &gateway.fleet.seen_by(exchange.tenant(), policy);
    match exchange.route {
        route @ (Route::Chat | Route::Completion | Route::Embeddings) => {
            let kind = match route {
                Route::Chat => JobKind::Chat,
                Route::Completion => JobKind::Completion,
                _ => JobKind::Embedding,
            };
            let read = move |body: Vec<u8>| openai::request(kind, &body, now());
            generate(gateway, fleet, request, exchange, read).await
        }
        Route::Responses => {
            let read = |body| responses::request(body, now());
            generate(gateway, fleet, request, exchange, read).await
        }
        Route::Messages => {
            let read = |body: Vec<u8>| anthropic::request(&body);
            generate(gateway, fleet, request, exchange, read).await
        }
        Route::CountTokens => {
            let read = |body: Vec<u8>| anthropic::count_request(&body);
            let write = |mut job: Job, _: &()| {
                job.model = None;
                let body = to_json(&anthropic::count_query(job))?;
                let bytes = body.len();
                Ok((body, bytes))
            };
            let api::Request { model, job: body, .. } =
                jobs::read(gateway, request, exchange, read, write).await?;
            let reply = fleet.query(TokenizerQuery::Tokenize, &model, body).await?;
            let unread = |error: serde_json::Error| fleet::failure(Error::Protocol(error.into()));
            json(&anthropic::count(&serde_json::from_slice(&reply).map_err(unread)?))
        }
        route @ (Route::Tokenize | Route::Detokenize) => {
            let prepare = move |body: Vec<u8>| {
                // The subject names the model, and a server may map that to another model's.
                let (query, model, body) = match route {
                    Route::Tokenize => {
                        let mut request = Tokenize::from_json(&body)?;
                        (TokenizerQuery::Tokenize, request.job.model.take(), to_json(&request)?)
                    }
                    _ => {
                        let mut request = Detokenize::from_json(&body)?;
                        (TokenizerQuery::Detokenize, request.model.take(), to_json(&request)?)
                    }
                };
                let bytes = body.len();
                Ok(((query, model, body), bytes))
            };
            let (query, model, body) = bodies.read(request, exchange, prepare).await?;
            let model = fleet.named_or_only(model).await?;
            fleet.query(query, &model, body).await.map(Reply::Json)
        }
        Route::TokenizerInfo => {
            let model = fleet.named_or_only(in_query(request.uri().query(), "model")).await?;
            fleet.query(TokenizerQuery::Info, &model, "null".into()).await.map(Reply::Json)
        }
        Route::Models => {
            let list = if exchange.speaks_anthropic { anthropic::models } else { openai::models };
            json(&list(&fleet.models().await?))
        }
        Route::Model => {
            let name = model_in_path(request.uri().path());
            let served = fleet.models().await?.into_iter().find(|served| served.model == name);
            let describe = if exchange.speaks_anthropic { anthropic::model } else { openai::model };
            json(&describe(&served.ok_or_else(|| fleet::no_such_model(&name, &[]))?))
        }
        Route::Stored(route) => {
            Box::pin(batches::handle(gateway, fleet, route, request, exchange)).await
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
    if route != Route::Unknown && !route.takes(request.method()) {
        let message = format!("{} takes {}", route.name(), route.methods());
        return Err(http_error(405, "method_not_allowed", message));
    }
    if route != Route::Health && gateway.draining.is_cancelled() {
        return Err(stopping());
    }
    Ok(())
}

/// The way of every API's job. Nothing is sent until a worker has admitted it.
async fn generate<R: Response>(
    gateway: &Gateway,
    fleet: &View<'_>,
    request: Request<Incoming>,
    exchange: &mut Exchange,
    read: impl FnOnce(Vec<u8>) -> Result<api::Request<R>, JobError> + Send + 'static,
) -> Result<Reply, JobError> {
    let write = |job, response: &R| {
        let job = PreparedJob::new(job).map_err(fleet::failure)?;
        let bytes = job.bytes() + response.bytes();
        Ok((job, bytes))
    };
    let api::Request { model, job, stream, mut response, .. } =
        jobs::read(gateway, request, exchange, read, write).await?;
    let (start, mut frames) = fleet.start(&model, job, exchange.meter.trace()).await?;
    (exchange.model, exchange.job_id) = (Some(model), Some(start.id.clone()));
    if stream {
        return Source::open(start, frames, Box::new(response))
            .await
            .map(Box::new)
            .map(Reply::Events);
    }
    let answer = frames.fold_within(MAX_WHOLE_ANSWER_BYTES).await;
    let answer = answer.map_err(|error| advised(fleet::failure(error), exchange.route))?;
    response.note_continuations(frames.continuations());
    let (usage, bytes) = (answer.usage, rough_bytes(&answer));
    let body =
        gateway.bodies.run(&exchange.tenant(), bytes, move || response.whole(&answer)).await?;
    exchange.outcome = Some(Ok(usage));
    Ok(Reply::Json(body))
}

/// The client's advice for an answer that is too large is to stream it, which embeddings can't be.
fn advised(error: JobError, route: Route) -> JobError {
    if route != Route::Embeddings
        || !error.is(ErrorKind::TooLarge)
        || error.param.as_deref() != Some("stream")
    {
        return error;
    }
    let most = MAX_WHOLE_ANSWER_BYTES >> 20;
    let message = format!("input: the vectors are over {most} MiB: send fewer inputs at a time");
    JobError::new(ErrorKind::TooLarge, message).with_param("input")
}

/// In Unix seconds.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// An answer's size as JSON, with the prompts that it echoes.
fn rough_bytes(answer: &Answer) -> usize {
    let of_choice = |choice: &Choice| {
        let prompts = choice.prompt.iter();
        let echoed = prompts.map(|it| it.text.len() + tokens(&it.token_ids, &it.logprobs));
        let hidden = choice.hidden_states.iter().map(|it| it.len() * BYTES_PER_NUMBER);
        tokens(&choice.token_ids, &choice.logprobs) + echoed.chain(hidden).sum::<usize>()
    };
    let vectors = answer.embeddings.iter().map(|it| match &it.embedding {
        Vector::Base64(text) => 2 * text.len(),
        Vector::Float(numbers) => numbers.len() * BYTES_PER_NUMBER,
        _ => 0,
    });
    answer.choices.iter().map(of_choice).chain(vectors).sum()
}

fn tokens<T>(ids: &[u32], logprobs: &[T]) -> usize {
    ids.len() * BYTES_PER_NUMBER + logprobs.len() * BYTES_PER_LOGPROB
}

pub(crate) fn json(body: &impl serde::Serialize) -> Result<Reply, JobError> {
    to_json(body).map(Reply::Json)
}

pub(crate) fn to_json(body: &impl serde::Serialize) -> Result<Vec<u8>, JobError> {
    serde_json::to_vec(body).map_err(|error| JobError::new(ErrorKind::Internal, error.to_string()))
}
