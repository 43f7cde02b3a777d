//! HTTP APIs as mappings, with no I/O: a request's body to a job, and the job's frames to the
//! response's body.

pub mod anthropic;
pub mod openai;
mod sse;
mod too_long;

use inferry_schemas::{Answer, ErrorKind, Event, Job, JobError};

/// A request's body, read.
pub struct Request<R> {
    pub model: String,
    pub job: Job,
    pub stream: bool,
    /// Writes the response, as this request asked for it.
    pub response: R,
}

/// The mapping from a job's frames to an API's response.
pub trait Response: Send + Unpin + 'static {
    /// The body that answers a request without `stream`.
    fn whole(&self, answer: &Answer) -> Result<Vec<u8>, JobError>;

    /// Appends the server-sent events that the job's next event gives, if any.
    fn event(&mut self, event: &Event, out: &mut Vec<u8>) -> Result<(), JobError>;

    /// Before the end: how often the answer has gone on after a fault.
    fn note_continuations(&mut self, count: usize);

    /// Appends something that keeps a silent stream open, and that readers skip.
    fn keep_alive(&self, out: &mut Vec<u8>) {
        sse::comment(out);
    }

    /// Appends the event that ends a stream which failed.
    fn error(&self, error: &JobError, out: &mut Vec<u8>);
}

/// An error that no worker sends, such as a 401.
pub fn http_error(code: u16, kind: &str, message: impl AsRef<str>) -> JobError {
    let mut error = JobError::new(ErrorKind::Internal, message);
    (error.code, error.kind, error.retryable) = (code, kind.to_owned(), matches!(code, 408 | 503));
    error
}

/// A 400 for the value at `path`, such as `messages[0].content`.
fn invalid(path: &str, problem: impl std::fmt::Display) -> JobError {
    refusal(ErrorKind::InvalidJob, path, problem)
}

fn unsupported(path: &str, problem: impl std::fmt::Display) -> JobError {
    refusal(ErrorKind::Unsupported, path, problem)
}

fn refusal(kind: ErrorKind, path: &str, problem: impl std::fmt::Display) -> JobError {
    let field = path.split(['.', '[']).next().unwrap_or(path);
    JobError::new(kind, format!("{path}: {problem}")).with_param(field)
}

fn required_model(model: Option<&str>) -> Result<String, JobError> {
    let model = model.filter(|model| !model.is_empty()).map(str::to_owned);
    model.ok_or_else(|| invalid("model", "is required: GET /v1/models lists the names"))
}
