//! HTTP APIs as mappings, with no I/O: a request's body to a job, and the job's frames to the
//! response's body.

pub mod anthropic;
mod fields;
pub mod images;
pub mod openai;
pub mod responses;
mod sse;
mod too_long;

use inferry_schemas::{Answer, Choice, ErrorKind, Event, Job, JobError};

/// A request's body, read.
pub struct Request<R, J = Job> {
    pub model: String,
    pub job: J,
    /// The images that must be fetched and put [inline](images::inline) before the job is sent.
    pub links: Vec<images::Link>,
    pub stream: bool,
    /// Writes the response, as this request asked for it.
    pub response: R,
}

impl<R, J> Request<R, J> {
    /// The same request, with its job in another form.
    pub fn map_job<K>(
        self,
        convert: impl FnOnce(J) -> Result<K, JobError>,
    ) -> Result<Request<R, K>, JobError> {
        let Self { model, job, links, stream, response } = self;
        Ok(Request { model, job: convert(job)?, links, stream, response })
    }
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
    fn error(&mut self, error: &JobError, out: &mut Vec<u8>);

    /// About how much of the request it holds.
    fn bytes(&self) -> usize {
        0
    }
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

/// Refuses the first of these fields that is set.
fn refuse_set(fields: &[(&str, bool)], problem: &str) -> Result<(), JobError> {
    let set = fields.iter().find(|(_, is_set)| *is_set);
    set.map_or(Ok(()), |(name, _)| Err(unsupported(name, problem)))
}

/// For an API that has no `n`.
fn only_choice(answer: &Answer) -> Result<&Choice, JobError> {
    let no_choice = || JobError::new(ErrorKind::Internal, "the worker's answer has no choice");
    answer.choices.first().ok_or_else(no_choice)
}

/// For an API that has no word for an answer that someone else cancelled.
fn cut_short() -> JobError {
    JobError::new(ErrorKind::WorkerUnavailable, "the answer was cut short")
}

fn required_model(model: Option<&str>) -> Result<String, JobError> {
    let model = model.filter(|model| !model.is_empty()).map(str::to_owned);
    model.ok_or_else(|| invalid("model", "is required: GET /v1/models lists the names"))
}
