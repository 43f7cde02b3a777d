//! OpenAI's Responses, with no stored state.

mod body;
mod event;
mod input;
mod item;
mod logprobs;
mod parse;
mod request;
mod stream;
mod tools;
mod whole;

use inferry_schemas::{Answer, Event, JobError};
use serde_json::Value;

use crate::{Request, openai, required_model};
use tools::Tools;

/// A job's fields that a Responses request has under another name.
const RENAMED: [(&str, &str); 5] = [
    ("messages", "input"),
    ("max_tokens", "max_output_tokens"),
    ("reasoning_effort", "reasoning.effort"),
    ("response_format", "text.format"),
    ("verbosity", "text.verbosity"),
];

/// Reads the body of a request to `/v1/responses`. `created` is the time in Unix seconds.
pub fn request(body: Vec<u8>, created: u64) -> Result<Request<Response>, JobError> {
    let (mut job, input) = parse::job_and_input(body)?;
    let model = required_model(job.model.as_deref())?;
    let mut links = Vec::new();
    let form = request::rewrite(&mut job, input, created, &mut links)?;
    let response = Response { form, events: <_>::default() };
    Ok(Request { model, stream: job.stream == Some(true), job, links, response })
}

/// OpenAI's error body, with a job's fields under this API's names.
pub fn error(error: &JobError) -> Value {
    let renamed = RENAMED.iter().find_map(|(ours, theirs)| parse::renamed(error, ours, theirs));
    openai::error(renamed.as_ref().unwrap_or(error))
}

/// Writes the answer to one job.
pub struct Response {
    form: Form,
    events: stream::Events,
}

/// What a request says about the shape of its response.
struct Form {
    /// The request's fields that a response repeats, as a JSON object.
    echo: Vec<u8>,
    tools: Tools,
    warnings: Vec<String>,
    continuations: usize,
}

impl crate::Response for Response {
    fn whole(&self, answer: &Answer) -> Result<Vec<u8>, JobError> {
        whole::response(&self.form, answer)
    }

    fn event(&mut self, event: &Event, out: &mut Vec<u8>) -> Result<(), JobError> {
        self.events.write(&self.form, event, out)
    }

    fn note_continuations(&mut self, count: usize) {
        self.form.continuations = count;
    }

    fn error(&mut self, failure: &JobError, out: &mut Vec<u8>) {
        self.events.fail(&self.form, failure, out);
    }

    fn bytes(&self) -> usize {
        self.form.echo.len() + self.form.tools.bytes()
    }
}
