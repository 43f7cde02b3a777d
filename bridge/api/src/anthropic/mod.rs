//! Anthropic's Messages.

mod blocks;
mod client_tools;
mod history;
mod request;
mod stream;
mod tools;
mod whole;

use std::borrow::Cow;

use inferry_schemas::{
    Answer, Choice, Delta, Done, ErrorKind, Event, FinishReason, Job, JobError, ServedModel,
    Tokenize, Tokens, Usage,
};
use serde_json::{Value, json};

use crate::{Request, invalid, required_model, sse, too_long};

/// A job's fields that a Messages request has under another name.
const RENAMED: [(&str, &str); 2] =
    [("stop", "stop_sequences"), ("json_schema", "output_config.format")];

/// Reads the body of a request to `/v1/messages`.
pub fn request(body: &[u8]) -> Result<Request<Response>, JobError> {
    let Request { model, mut job, links, stream, response: warnings } = read(body)?;
    if job.max_tokens.is_none() {
        return Err(invalid("max_tokens", "is required"));
    }
    // An engine must sample a token to read a prompt.
    let only_warms_cache = job.max_tokens == Some(0);
    job.max_tokens = if only_warms_cache { Some(1) } else { job.max_tokens };
    // `message_start` has the prompt's length.
    job.return_token_ids = stream.then_some(true);
    let response = Response { warnings, only_warms_cache, events: <_>::default() };
    Ok(Request { model, stream, job, links, response })
}

/// Reads the body of a request to `/v1/messages/count_tokens`. It renders as a message would.
pub fn count_request(body: &[u8]) -> Result<Request<()>, JobError> {
    let Request { model, job, links, .. } = read(body)?;
    Ok(Request { model, job, links, stream: false, response: () })
}

pub fn count_query(job: Job) -> Tokenize {
    let mut tokenize = Tokenize::from(job);
    tokenize.count_only = Some(true);
    tokenize
}

pub fn count(tokens: &Tokens) -> Value {
    json!({"input_tokens": tokens.count})
}

/// A Messages body is near enough to a job to be read as one, and then rewritten. All that its
/// response has so far is warnings.
fn read(body: &[u8]) -> Result<Request<Vec<String>>, JobError> {
    let mut job = Job::from_json(body)?;
    let model = required_model(job.model.as_deref())?;
    let mut links = Vec::new();
    let response = request::rewrite(&mut job, &mut links)?;
    Ok(Request { model, stream: job.stream == Some(true), job, links, response })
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
        None if error.is(ErrorKind::ContextExceeded) => too_long::for_anthropic(error),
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
    /// `max_tokens` is 0, so what the job samples is dropped.
    only_warms_cache: bool,
    events: stream::Events,
}

fn without_output(mut usage: Usage) -> Usage {
    (usage.completion_tokens, usage.reasoning_tokens) = (0, 0);
    usage
}

impl crate::Response for Response {
    fn whole(&self, answer: &Answer) -> Result<Vec<u8>, JobError> {
        let mut answer = Cow::Borrowed(answer);
        if self.only_warms_cache {
            let (answer, mut empty) = (answer.to_mut(), Choice::default());
            empty.finish_reason = Some(FinishReason::Length);
            (answer.choices, answer.usage) = (vec![empty], without_output(answer.usage));
        }
        Ok(sse::to_json(&self.events.with_continuations(whole::message(&answer, &self.warnings)?)))
    }

    fn event(&mut self, event: &Event, out: &mut Vec<u8>) -> Result<(), JobError> {
        let emptied = match event {
            Event::Delta(_) if self.only_warms_cache => {
                let mut empty = Delta::default();
                empty.finish_reason = Some(FinishReason::Length);
                Some(Event::Delta(empty))
            }
            Event::Done(done) if self.only_warms_cache => {
                let mut empty = Done::default();
                empty.usage = without_output(done.usage);
                Some(Event::Done(empty))
            }
            _ => None,
        };
        self.events.write(emptied.as_ref().unwrap_or(event), &self.warnings, out)
    }

    fn note_continuations(&mut self, count: usize) {
        self.events.continuations = count;
    }

    fn keep_alive(&self, out: &mut Vec<u8>) {
        self.events.ping(out);
    }

    fn error(&mut self, failure: &JobError, out: &mut Vec<u8>) {
        out.extend_from_slice(b"event: error\n");
        sse::data(out, &error(failure));
    }
}
