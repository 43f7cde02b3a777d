//! The lines of OpenAI's batch files. A stored row is a line of the input, and a stored result a
//! line of the output.

use bytes::Bytes;
use inferry_api::openai;
use inferry_schemas::{ErrorKind, JobError, JobKind, Usage};
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value, json};

use crate::{BatchId, Outcome, Row};

/// The largest job, and room for what surrounds it.
pub const MAX_ROW_BYTES: usize = 33 << 20;
/// It must fit a subject.
const MAX_MODEL_BYTES: usize = 512;
const ID_START: &str = "batch_req_";

/// A line of the input.
pub struct Request<'a> {
    pub kind: JobKind,
    pub model: String,
    /// The job, as it was written.
    pub body: &'a [u8],
}

/// A row's `custom_id` as it was written, so that any string or number comes back the same. It is
/// found even if the line breaks off after it.
pub fn custom_id(line: &[u8]) -> Option<&str> {
    let id = str::from_utf8(field(line, "custom_id")?).ok()?;
    id.starts_with(|first: char| matches!(first, '"' | '-' | '0'..='9')).then_some(id)
}

impl<'a> Request<'a> {
    /// Checks what surrounds the job. The job itself is the worker's to check.
    pub fn parse(line: &'a [u8]) -> Result<Self, JobError> {
        if line.len() > MAX_ROW_BYTES {
            return Err(too_large());
        }
        let not_json = |message| JobError::new(ErrorKind::InvalidJson, message);
        let text = str::from_utf8(line).map_err(|error| {
            let at = error.valid_up_to() + 1;
            not_json(format!("byte {at} is not UTF-8: save the file as UTF-8"))
        })?;
        serde_json::from_str::<IgnoredAny>(text).map_err(|error| {
            not_json(format!("not valid JSON: {error}").replace("at line 1 column", "at column"))
        })?;
        if !text.trim_start().starts_with('{') {
            let message = "a row must be a JSON object, with `custom_id`, `url` and `body`";
            return Err(JobError::new(ErrorKind::InvalidJob, message));
        }

        let text_of = |value| serde_json::from_slice::<String>(value).ok();
        let (mut method, mut url, mut body) = (Some("POST".to_owned()), None, None);
        for (name, value) in fields(line) {
            match name.as_str() {
                "method" => method = text_of(value),
                "url" => url = text_of(value),
                "body" => body = Some(value).filter(|body| body.starts_with(b"{")),
                _ => {}
            }
        }
        custom_id(line).ok_or_else(|| invalid("custom_id", "must be a string or a number"))?;
        if !method.is_some_and(|method| method.eq_ignore_ascii_case("POST")) {
            return Err(invalid("method", "must be \"POST\""));
        }
        // Azure's files leave the version out.
        let kind = match url.as_deref().map(|url| url.trim_matches('/').trim_start_matches("v1/")) {
            Some("chat/completions") => JobKind::Chat,
            Some("completions") => JobKind::Completion,
            Some("embeddings") => JobKind::Embedding,
            _ => {
                let problem = "must be /v1/chat/completions, /v1/completions or /v1/embeddings";
                return Err(invalid("url", problem));
            }
        };
        let body = body.ok_or_else(|| invalid("body", "must be a JSON object"))?;
        let model = (field(body, "model").and_then(text_of))
            .filter(|model| (1..=MAX_MODEL_BYTES).contains(&model.len()))
            .ok_or_else(|| invalid("body.model", "must be a model's name"))?;
        Ok(Self { kind, model, body })
    }
}

pub fn too_large() -> JobError {
    JobError::new(ErrorKind::TooLarge, format!("a row may have {MAX_ROW_BYTES} bytes at most"))
}

fn invalid(field: &str, problem: &str) -> JobError {
    JobError::new(ErrorKind::InvalidJob, format!("{field}: {problem}")).with_param(field)
}

fn field<'a>(object: &'a [u8], wanted: &str) -> Option<&'a [u8]> {
    fields(object).find_map(|(name, value)| (name == wanted).then_some(value))
}

/// An object's names and unparsed values, up to its end or its first fault.
fn fields<'a>(object: &'a [u8]) -> impl Iterator<Item = (String, &'a [u8])> {
    let mut rest = object.trim_ascii_start().strip_prefix(b"{").unwrap_or_default();
    let mut next = move || {
        let text: &'a [u8] = rest.trim_ascii_start();
        let mut values = Deserializer::from_slice(text).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        let (value, after) = text.split_at_checked(values.byte_offset())?;
        // Past the colon or the comma.
        rest = after.trim_ascii_start().get(1..).unwrap_or_default();
        Some(value)
    };
    std::iter::from_fn(move || Some((serde_json::from_slice(next()?).unwrap_or_default(), next()?)))
}

/// Writes the line of the output that answers one row.
pub struct Response<'a> {
    pub batch: &'a BatchId,
    pub row: Row,
    /// The row's line, or as much of it as is known.
    pub request: &'a [u8],
}

impl Response<'_> {
    pub fn success(&self, body: &[u8], usage: Usage) -> (Outcome, Bytes) {
        let Usage { prompt_tokens, completion_tokens, .. } = usage;
        let outcome = Outcome { status: 200, prompt_tokens, completion_tokens };
        (outcome, self.line(200, body, &Value::Null))
    }

    /// Programs look for a failure in `error` or in the `response`, so it is in both.
    pub fn failure(&self, error: &JobError) -> (Outcome, Bytes) {
        let body = openai::error(error);
        let message = match self.row.line {
            Some(line) => format!("line {line}: {}", error.message),
            None => error.message.clone(),
        };
        let code = &body["error"]["code"];
        let summary = json!({"code": code, "message": message, "line": self.row.line});
        let outcome = Outcome { status: error.code, ..Outcome::default() };
        (outcome, self.line(error.code, body.to_string().as_bytes(), &summary))
    }

    fn line(&self, status: u16, body: &[u8], error: &Value) -> Bytes {
        let id = format!("{}_{}", self.batch, self.row.number);
        let custom_id = custom_id(self.request).unwrap_or("null");
        let head = format!(
            r#"{{"id":"{ID_START}{id}","custom_id":{custom_id},"response":{{"status_code":{status},"request_id":"req_{id}","body":"#
        );
        [head.as_bytes(), body, format!(r#"}},"error":{error}}}"#).as_bytes()].concat().into()
    }
}

/// Which batch and row a line of the output answers, and how. `None` for any other text.
pub fn identify(line: &[u8]) -> Option<(BatchId, u64, Outcome)> {
    serde_json::from_slice::<IgnoredAny>(line).ok()?;
    let id: String = serde_json::from_slice(field(line, "id")?).ok()?;
    let (batch, row) = id.strip_prefix(ID_START)?.rsplit_once('_')?;
    let response = field(line, "response")?;
    let usage = field(response, "body").and_then(|body| field(body, "usage")).unwrap_or_default();
    let count = |name| serde_json::from_slice(field(usage, name)?).ok();
    let outcome = Outcome {
        status: serde_json::from_slice(field(response, "status_code")?).ok()?,
        prompt_tokens: count("prompt_tokens").unwrap_or(0),
        completion_tokens: count("completion_tokens").unwrap_or(0),
    };
    Some((batch.parse().ok()?, row.parse().ok()?, outcome))
}

/// The message in a line of the output that is a failure.
pub fn failure_message(line: &[u8]) -> Option<String> {
    serde_json::from_slice(field(field(line, "error")?, "message")?).ok()
}
