//! OpenAI's chat completions, completions and embeddings.

mod body;
pub(crate) mod custom;
mod embeddings;
mod functions;
pub(crate) mod logprobs;
mod prompt_logprobs;
mod stream;
mod whole;

use inferry_schemas::{
    Answer, EncodingFormat, ErrorKind, Event, Job, JobError, JobKind, Logprobs, ServedModel,
};
use serde_json::{Value, json};

use crate::{Request, images, invalid, required_model, sse, too_long, unsupported};
use custom::CustomTools;

/// Reads the body of a request to the route for `kind`. `created` is the time in Unix seconds.
pub fn request(kind: JobKind, body: &[u8], created: u64) -> Result<Request<Response>, JobError> {
    let mut job = Job::from_json(body)?;
    let model = required_model(job.model.as_deref())?;
    check_kind(kind, &job)?;
    let mut response = Response::new(&job, created);
    let form = &mut response.form;
    form.read_stream_options(job.other.get("stream_options"))?;
    form.drop_streamed_prompt_logprobs(&mut job)?;
    match kind {
        JobKind::Chat => {
            form.function_call = functions::rewrite(&mut job)?;
            form.custom_tools = CustomTools::rewrite(&mut job)?;
        }
        JobKind::Completion => {}
        JobKind::Embedding => embeddings::rewrite(&mut job)?,
    }
    let links = images::links_in(&mut job)?;
    Ok(Request { model, stream: job.stream == Some(true), job, links, response })
}

/// OpenAI's error body. Its HTTP status is the error's `code`.
pub fn error(error: &JobError) -> Value {
    let kind = match error.code {
        401 => "authentication_error",
        403 => "permission_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    // Frameworks look for this word to shorten a history.
    let (code, message) = match error.is(ErrorKind::ContextExceeded) {
        true => ("context_length_exceeded", &too_long::for_openai(error)),
        false => (error.kind.as_str(), &error.message),
    };
    json!({"error": {"message": message, "type": kind, "param": error.param, "code": code}})
}

/// `max_model_len` is vLLM's. A worker does not know when its model was made.
pub fn model(served: &ServedModel) -> Value {
    json!({
        "id": served.model,
        "object": "model",
        "created": 0,
        "owned_by": "inferry",
        "max_model_len": served.context_length,
    })
}

pub fn models(served: &[ServedModel]) -> Value {
    json!({"object": "list", "data": served.iter().map(model).collect::<Vec<_>>()})
}

/// Writes the answer to one job.
pub struct Response {
    form: Form,
    chunks: stream::Chunks,
}

impl Response {
    /// `created` is the time in Unix seconds.
    pub fn new(job: &Job, created: u64) -> Self {
        let form = Form {
            is_chat: job.kind() == JobKind::Chat,
            vectors: (job.kind() == JobKind::Embedding)
                .then(|| job.encoding_format.unwrap_or_default()),
            created,
            samples: job.n.and_then(|n| u32::try_from(n).ok()).unwrap_or(1),
            logprobs: job.logprobs.is_some_and(|asked| asked != Logprobs::Enabled(false)),
            echoed_tops: match job.logprobs {
                Some(Logprobs::Top(count)) if job.echo == Some(true) => count.try_into().ok(),
                _ => None,
            },
            prompt_logprobs: job.prompt_logprobs.is_some(),
            function_call: false,
            custom_tools: CustomTools::default(),
            token_ids: job.return_token_ids == Some(true),
            include_usage: false,
            continuations: None,
            warnings: Vec::new(),
        };
        Self { form, chunks: stream::Chunks::default() }
    }

    /// The `chat.completion` or `text_completion` object.
    pub fn body<'a>(&'a self, answer: &'a Answer) -> impl serde::Serialize + 'a {
        whole::body(&self.form, answer)
    }
}

impl crate::Response for Response {
    fn whole(&self, answer: &Answer) -> Result<Vec<u8>, JobError> {
        match self.form.vectors {
            Some(format) => embeddings::list(&self.form, format, answer),
            None => Ok(sse::to_json(&self.body(answer))),
        }
    }

    fn event(&mut self, event: &Event, out: &mut Vec<u8>) -> Result<(), JobError> {
        self.chunks.write(&self.form, event, out);
        Ok(())
    }

    fn note_continuations(&mut self, count: usize) {
        self.form.continuations = count.try_into().ok();
    }

    fn error(&mut self, failure: &JobError, out: &mut Vec<u8>) {
        sse::data(out, &error(failure));
    }
}

/// What a request says about the shape of its response.
struct Form {
    is_chat: bool,
    /// Set for an embedding job.
    vectors: Option<EncodingFormat>,
    created: u64,
    samples: u32,
    logprobs: bool,
    /// With `echo` and `logprobs`: how many alternatives a prompt's token has.
    echoed_tops: Option<usize>,
    prompt_logprobs: bool,
    /// A call is a `function_call`, and not one of `tool_calls`.
    function_call: bool,
    custom_tools: CustomTools,
    token_ids: bool,
    include_usage: bool,
    warnings: Vec<String>,
    continuations: Option<std::num::NonZeroUsize>,
}

impl Form {
    /// vLLM's chunks have no place for them. It refuses any count but 0.
    fn drop_streamed_prompt_logprobs(&mut self, job: &mut Job) -> Result<(), JobError> {
        const PROBLEM: &str = "only a request without `stream` gets them";
        match job.prompt_logprobs.take_if(|_| job.stream == Some(true)) {
            None => {}
            Some(0) => self.warnings.push(format!("`prompt_logprobs`: {PROBLEM}")),
            Some(_) => return Err(unsupported("prompt_logprobs", PROBLEM)),
        }
        self.prompt_logprobs = job.prompt_logprobs.is_some();
        Ok(())
    }

    fn read_stream_options(&mut self, options: Option<&Value>) -> Result<(), JobError> {
        let options = match options {
            None | Some(Value::Null) => return Ok(()),
            Some(Value::Object(options)) => options,
            Some(_) => return Err(invalid("stream_options", "expected an object")),
        };
        self.include_usage = match options.get("include_usage") {
            None | Some(Value::Null) => false,
            Some(Value::Bool(include)) => *include,
            Some(_) => return Err(invalid("stream_options.include_usage", "expected a bool")),
        };
        let is_unused = |(name, value): (&String, &Value)| {
            !matches!(name.as_str(), "include_usage" | "include_obfuscation")
                && !matches!(value, Value::Null | Value::Bool(false))
        };
        if options.iter().any(is_unused) {
            self.warnings.push("`stream_options`: only `include_usage` has an effect".to_owned());
        }
        Ok(())
    }
}

/// A job's fields choose its subject, so they must agree with the route.
fn check_kind(kind: JobKind, job: &Job) -> Result<(), JobError> {
    match (kind, &job.messages, &job.prompt) {
        (JobKind::Completion, Some(_), _) => {
            Err(invalid("messages", "a completion takes a `prompt`: use /v1/chat/completions"))
        }
        (JobKind::Completion, None, None) => Err(invalid("prompt", "is required")),
        (JobKind::Chat, None, _) => Err(invalid("messages", "is required")),
        (JobKind::Chat, Some(_), Some(_)) => {
            Err(invalid("prompt", "a chat takes `messages`: use /v1/completions"))
        }
        (JobKind::Embedding, Some(_), _) => {
            Err(invalid("messages", "an embedding takes an `input`"))
        }
        (JobKind::Embedding, _, Some(_)) => Err(invalid("prompt", "an embedding takes an `input`")),
        _ => Ok(()),
    }
}
