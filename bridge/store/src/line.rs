//! The lines of OpenAI's batch files. A stored row is a line of the input, and a stored result a
//! line of the output.

use inferry_api::openai;
use inferry_schemas::{ErrorKind, JobError, JobKind, Usage};
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value, json};
use sha2::{Digest, Sha256};

use crate::{BatchId, Outcome, Record, Row};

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
        serde_json::from_str::<IgnoredAny>(text).map_err(|error| not_json(fault(text, &error)))?;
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
        let kind = kind_of_url(&url.unwrap_or_default()).map_err(|it| invalid("url", it))?;
        let body = body.ok_or_else(|| invalid("body", "must be a JSON object"))?;
        let model = (field(body, "model").and_then(text_of))
            .filter(|model| (1..=MAX_MODEL_BYTES).contains(&model.len()))
            .ok_or_else(|| invalid("body.model", "must be a model's name"))?;
        Ok(Self { kind, model, body })
    }

    /// The fields that the prompt is made of, in its order and as they were written.
    pub fn prompt(&self) -> Vec<&'a [u8]> {
        let mut found = [None; 3];
        for (name, value) in fields(self.body) {
            if let Some(at) = ["tools", "messages", "prompt"].iter().position(|it| *it == name) {
                found[at] = Some(value);
            }
        }
        found.into_iter().flatten().collect()
    }

    /// Tells a row that has changed from one that is only spaced or escaped in another way.
    pub fn digest(&self) -> u64 {
        let mut plain = Vec::with_capacity(self.body.len());
        let (from, to) = (
            &mut Deserializer::from_slice(self.body),
            &mut serde_json::Serializer::new(&mut plain),
        );
        let body = if serde_transcode::transcode(from, to).is_ok() { &plain } else { self.body };
        let hash = Sha256::new().chain_update(self.kind.as_str()).chain_update(body).finalize();
        u64::from_be_bytes(std::array::from_fn(|at| hash[at]))
    }
}

pub fn url_of(kind: JobKind) -> &'static str {
    match kind {
        JobKind::Chat => "/v1/chat/completions",
        JobKind::Completion => "/v1/completions",
        JobKind::Embedding => "/v1/embeddings",
    }
}

pub fn kind_of_url(url: &str) -> Result<JobKind, &'static str> {
    // Azure's files leave the version out.
    match url.trim_matches('/').trim_start_matches("v1/") {
        "chat/completions" => Ok(JobKind::Chat),
        "completions" => Ok(JobKind::Completion),
        "embeddings" => Ok(JobKind::Embedding),
        _ => Err("must be /v1/chat/completions, /v1/completions or /v1/embeddings"),
    }
}

/// Names the word at fault, if it is one that Python or pandas writes and JSON does not have.
fn fault(text: &str, error: &serde_json::Error) -> String {
    let (before, after) = text.split_at(text.floor_char_boundary(error.column().saturating_sub(1)));
    let start = before.trim_end_matches(|c: char| c.is_ascii_alphabetic()).len();
    let end = text.len() - after.trim_start_matches(|c: char| c.is_ascii_alphabetic()).len();
    let (word, column) = (&text[start..end], text[..start].chars().count() + 1);
    let advice = match word {
        "NaN" | "nan" | "NaT" | "Infinity" | "inf" | "None" => "write null, or leave the field out",
        "True" | "False" => "write it in lower case",
        _ => return format!("not valid JSON: {error}").replace("at line 1 column", "at column"),
    };
    format!("not valid JSON: {word} at column {column}: {advice}")
}

pub fn too_large() -> JobError {
    JobError::new(ErrorKind::TooLarge, format!("a row may have {MAX_ROW_BYTES} bytes at most"))
}

fn invalid(field: &str, problem: &str) -> JobError {
    JobError::new(ErrorKind::InvalidJob, format!("{field}: {problem}")).with_param(field)
}

pub fn field<'a>(object: &'a [u8], wanted: &str) -> Option<&'a [u8]> {
    fields(object).find_map(|(name, value)| (name == wanted).then_some(value))
}

/// An object's names and unparsed values, up to its end or its first fault.
pub fn fields<'a>(object: &'a [u8]) -> impl Iterator<Item = (String, &'a [u8])> {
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
    /// The row's `digest` ends the `request_id`, so that an output alone tells which rows have changed.
    pub fn success(&self, body: &[u8], usage: Usage, digest: u64) -> Record {
        let Usage { prompt_tokens, completion_tokens, .. } = usage;
        let outcome = Outcome { status: 200, prompt_tokens, completion_tokens };
        self.record(outcome, &format!("_{digest:016x}"), body, &Value::Null)
    }

    /// Programs look for a failure in `error` or in the `response`, so it is in both.
    pub fn failure(&self, error: &JobError) -> Record {
        let body = openai::error(error);
        let message = match self.row.line {
            Some(line) => format!("line {line}: {}", error.message),
            None => error.message.clone(),
        };
        let code = &body["error"]["code"];
        let summary = json!({"code": code, "message": message, "line": self.row.line});
        let outcome = Outcome { status: error.code, ..Outcome::default() };
        self.record(outcome, "", body.to_string().as_bytes(), &summary)
    }

    /// For a row that was left when its batch was cancelled, or its time was up.
    pub fn unfinished(&self, has_expired: bool) -> Record {
        let (code, kind, message) = match has_expired {
            true => (408, "batch_expired", "the batch's time was up before this row was finished"),
            false => {
                (499, "batch_cancelled", "the batch was cancelled before this row was finished")
            }
        };
        self.failure(&inferry_api::http_error(code, kind, message))
    }

    fn record(&self, outcome: Outcome, digest: &str, body: &[u8], error: &Value) -> Record {
        let (id, status) = (format!("{}_{}", self.batch, self.row.number), outcome.status);
        let custom_id = custom_id(self.request).unwrap_or("null");
        let head = format!(
            r#"{{"id":"{ID_START}{id}","custom_id":{custom_id},"response":{{"status_code":{status},"request_id":"req_{id}{digest}","body":"#
        );
        let line = [head.as_bytes(), body, format!(r#"}},"error":{error}}}"#).as_bytes()].concat();
        Record::new(self.row, Some(outcome), line.into())
    }
}

/// Which batch and row a line of the output answers, and how.
pub struct Identity {
    pub batch: BatchId,
    pub row: u64,
    pub outcome: Outcome,
    /// That of the row. A failure has none, nor has an older worker's line.
    pub digest: Option<u64>,
}

/// `None` for any text that is no line of an output.
pub fn identify(line: &[u8]) -> Option<Identity> {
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
    let request: String = serde_json::from_slice(field(response, "request_id")?).ok()?;
    let digest = request.strip_prefix(&format!("req_{batch}_{row}_"));
    let digest = digest.and_then(|digest| u64::from_str_radix(digest, 16).ok());
    Some(Identity { batch: batch.parse().ok()?, row: row.parse().ok()?, outcome, digest })
}

/// The message in a line of the output that is a failure.
pub fn failure_message(line: &[u8]) -> Option<String> {
    serde_json::from_slice(field(field(line, "error")?, "message")?).ok()
}
