//! One request, from its head to the last byte of its response.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Either, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::{HeaderMap, Request, Response, StatusCode};
use inferry_api::{anthropic, http_error, openai, responses};
use inferry_client::schemas::{JobError, Tenant, TraceContext, Usage};
use inferry_tenants::Share;

use crate::Gateway;
use crate::events::Events;
use crate::handlers::{self, Reply};
use crate::meter::Meter;
use crate::route::Route;

const MAX_REQUEST_ID_BYTES: usize = 128;

pub(crate) type Body = Either<Full<Bytes>, Either<Events, UnsyncBoxBody<Bytes, JobError>>>;

/// What is known of a request. It is dropped when the request ends, however that happens.
pub(crate) struct Exchange {
    id: HeaderValue,
    pub meter: Meter,
    pub route: Route,
    pub speaks_anthropic: bool,
    /// Both are set once a worker has taken the job.
    pub model: Option<String>,
    pub job_id: Option<String>,
    /// `None` at the end if the client has hung up.
    pub outcome: Option<Result<Usage, JobError>>,
    /// The client crate keeps a job's JSON to its end, to send it again.
    pub body: Option<Share>,
    pub has_unread_body: bool,
}

pub(crate) async fn respond(gateway: Arc<Gateway>, request: Request<Incoming>) -> Response<Body> {
    let mut exchange = Exchange::begin(&gateway, &request);
    let mut headers = gateway.access.cors(request.headers());
    // OpenAI's SDKs read the first, and Anthropic's the second.
    headers.insert("x-request-id", exchange.id.clone());
    headers.insert("request-id", exchange.id.clone());

    let reply = tokio::select! {
        biased;
        reply = handlers::handle(&gateway, request, &mut exchange) => reply,
        () = gateway.stopping.cancelled() => Err(stopping()),
    };
    // hyper then ends the connection. A client that is not told sends its next request into that.
    if exchange.has_unread_body {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    let (status, media_type, body) = match reply {
        Ok(Reply::Events(frames)) => {
            headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
            // Or nginx holds the events back.
            headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
            exchange.meter.note_status(StatusCode::OK);
            let events = Events::new(*frames, exchange, gateway.stopping.clone());
            (
                StatusCode::OK,
                "text/event-stream; charset=utf-8",
                Either::Right(Either::Left(events)),
            )
        }
        Ok(Reply::File(pieces)) => {
            headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
            exchange.meter.note_status(StatusCode::OK);
            let frames = pieces.map(move |piece| {
                exchange.note_outcome(piece.as_ref().err());
                piece.map(Frame::data)
            });
            let file = StreamBody::new(frames).boxed_unsync();
            (StatusCode::OK, "application/octet-stream", Either::Right(Either::Right(file)))
        }
        Ok(Reply::Json(json)) => {
            exchange.meter.note_status(StatusCode::OK);
            exchange.outcome.get_or_insert(Ok(Usage::default()));
            (StatusCode::OK, "application/json", Either::Left(json.into()))
        }
        Err(error) => {
            let status = status_of(&error, exchange.route, &mut headers);
            let json = match exchange.speaks_anthropic {
                true => anthropic::error(&error),
                false if exchange.route == Route::Responses => responses::error(&error),
                false => openai::error(&error),
            };
            exchange.meter.note_status(status);
            exchange.outcome = Some(Err(error));
            (status, "application/json", Either::Left(json.to_string().into()))
        }
    };
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

pub(crate) fn stopping() -> JobError {
    http_error(503, "gateway_stopping", "the gateway is stopping: send the request again")
}

/// Also adds the headers that go with the status.
fn status_of(error: &JobError, route: Route, headers: &mut HeaderMap) -> StatusCode {
    let companion = match error.code {
        401 => Some((header::WWW_AUTHENTICATE, "Bearer")),
        405 => Some((header::ALLOW, route.methods())),
        _ => None,
    };
    headers.extend(companion.map(|(name, value)| (name, HeaderValue::from_static(value))));
    if matches!(error.code, 429 | 503) {
        let seconds = error.retry_after_ms.unwrap_or(0).div_ceil(1000).max(1);
        headers.insert(header::RETRY_AFTER, seconds.into());
        // OpenAI's and Anthropic's SDKs prefer this one.
        headers.extend(
            error.retry_after_ms.map(|ms| (HeaderName::from_static("retry-after-ms"), ms.into())),
        );
    }
    let status = StatusCode::from_u16(error.code).ok().filter(|_| error.code >= 400);
    status.unwrap_or(StatusCode::BAD_GATEWAY)
}

impl Exchange {
    fn begin(gateway: &Gateway, request: &Request<Incoming>) -> Self {
        let (route, headers) = (Route::of(request.uri().path()), request.headers());
        let speaks_anthropic = match route {
            Route::Messages | Route::CountTokens => true,
            Route::Chat
            | Route::Completion
            | Route::Responses
            | Route::Embeddings
            | Route::Stored(_) => false,
            _ => headers.contains_key("anthropic-version"),
        };
        Self {
            id: request_id(headers),
            meter: Meter::new(&gateway.counts, route, request.method(), headers),
            route,
            speaks_anthropic,
            model: None,
            job_id: None,
            outcome: None,
            body: None,
            has_unread_body: !request.body().is_end_stream(),
        }
    }

    fn note_outcome(&mut self, error: Option<&JobError>) {
        self.outcome = Some(error.cloned().map_or(Ok(Usage::default()), Err));
    }

    pub fn tenant(&self) -> Tenant {
        self.meter.tenant.clone().unwrap_or_default()
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let (request, route) = (self.id.to_str().unwrap_or_default(), self.route.name());
        let (model, job) = (self.model.as_deref(), self.job_id.as_deref());
        self.meter.close(model, job, self.outcome.as_ref());
        let ms = self.meter.begun.elapsed().as_millis() as u64;
        let trace_id = self.meter.trace().map(TraceContext::trace_id);
        let tenant = self.meter.tenant.as_ref().map(Tenant::as_str);
        // Not an error's message, which may quote the prompt.
        match &self.outcome {
            Some(Ok(Usage { prompt_tokens, completion_tokens, .. })) => {
                tracing::debug!(
                    request,
                    route,
                    tenant,
                    model,
                    job,
                    trace_id,
                    prompt_tokens,
                    completion_tokens,
                    ms,
                    "done"
                );
            }
            Some(Err(JobError { code: code @ 500.., kind, .. })) if self.route != Route::Ready => {
                tracing::warn!(
                    request, route, tenant, model, job, trace_id, code, kind, ms, "failed"
                );
            }
            Some(Err(JobError { code, kind, .. })) => {
                tracing::debug!(request, route, tenant, trace_id, code, kind, ms, "refused");
            }
            None => tracing::debug!(request, route, tenant, model, job, trace_id, ms, "hung up"),
        }
    }
}

/// The caller's own, if it is safe to log and to send back.
fn request_id(headers: &HeaderMap) -> HeaderValue {
    let is_plain = |id: &&HeaderValue| {
        (1..=MAX_REQUEST_ID_BYTES).contains(&id.len())
            && id.as_bytes().iter().all(u8::is_ascii_graphic)
    };
    headers.get("x-request-id").filter(is_plain).cloned().unwrap_or_else(|| {
        let id = format!("req_{}", uuid::Uuid::now_v7().simple());
        id.try_into().unwrap_or(HeaderValue::from_static("req"))
    })
}
