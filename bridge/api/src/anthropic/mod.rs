//! Anthropic's Messages.

mod history;
mod request;
mod stream;
mod whole;

use inferry_schemas::{Answer, ErrorKind, Event, Job, JobError, ServedModel, Tokenize, Tokens};
use serde_json::{Value, json};

use crate::{Request, invalid, required_model, sse};

/// A job's fields that a Messages request has under another name.
const RENAMED: [(&str, &str); 2] =
    [("stop", "stop_sequences"), ("json_schema", "output_config.format")];

/// Reads the body of a request to `/v1/messages`.
pub fn request(body: &[u8]) -> Result<Request<Response>, JobError> {
    let (model, mut job, warnings) = read(body)?;
    if job.max_tokens.is_none() {
        return Err(invalid("max_tokens", "is required"));
    }
    let stream = job.stream == Some(true);
    // `message_start` has the prompt's length.
    job.return_token_ids = stream.then_some(true);
    Ok(Request { model, stream, job, response: Response { warnings, events: <_>::default() } })
}

/// Reads the body of a request to `/v1/messages/count_tokens`. It renders as a message would.
pub fn count_request(body: &[u8]) -> Result<(String, Tokenize), JobError> {
    let (model, job, _) = read(body)?;
    let mut tokenize = Tokenize::from(job);
    tokenize.count_only = Some(true);
    Ok((model, tokenize))
}

pub fn count(tokens: &Tokens) -> Value {
    json!({"input_tokens": tokens.count})
}

/// A Messages body is near enough to a job to be read as one, and then rewritten.
fn read(body: &[u8]) -> Result<(String, Job, Vec<String>), JobError> {
    let mut job = Job::from_json(body)?;
    let model = required_model(job.model.as_deref())?;
    let warnings = request::rewrite(&mut job)?;
    Ok((model, job, warnings))
}

/// Anthropic's error body. Its HTTP status is the error's `code`.
pub fn error(error: &JobError) -> Value {
    let kind = match error.code {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        408 | 504 => "timeout_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let renamed = RENAMED.iter().find_map(|(ours, theirs)| {
        Some(format!("{theirs}:{}", error.message.strip_prefix(ours)?.strip_prefix(':')?))
    });
    let message = match renamed {
        Some(message) => message,
        // Agents look for these words to shorten a history.
        None if error.is(ErrorKind::ContextExceeded) => {
            format!("prompt is too long: {}", error.message)
        }
        None => error.message.clone(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message}})
}

pub fn model(served: &ServedModel) -> Value {
    json!({
        "type": "model",
        "id": served.model,
        "display_name": served.model,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": served.context_length,
    })
}

pub fn models(served: &[ServedModel]) -> Value {
    let data: Vec<_> = served.iter().map(model).collect();
    let [first, last] = [served.first(), served.last()].map(|it| it.map(|it| &it.model));
    json!({"data": data, "has_more": false, "first_id": first, "last_id": last})
}

/// Writes the answer to one job.
pub struct Response {
    warnings: Vec<String>,
    events: stream::Events,
}

impl crate::Response for Response {
    fn whole(&self, answer: &Answer) -> Result<Vec<u8>, JobError> {
        Ok(sse::to_json(&self.events.with_continuations(whole::message(answer, &self.warnings)?)))
    }

    fn event(&mut self, event: &Event, out: &mut Vec<u8>) -> Result<(), JobError> {
        self.events.write(event, &self.warnings, out)
    }

    fn note_continuations(&mut self, count: usize) {
        self.events.continuations = count;
    }

    fn keep_alive(&self, out: &mut Vec<u8>) {
        self.events.ping(out);
    }

    fn error(&self, failure: &JobError, out: &mut Vec<u8>) {
        out.extend_from_slice(b"event: error\n");
        sse::data(out, &error(failure));
    }
}
