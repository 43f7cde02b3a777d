//! Embeddings: what a request may have, and an answer as a `list`.

use std::borrow::Cow;

use inferry_schemas::{Answer, Embedding, EncodingFormat, Job, JobError, Vector};
use serde::Serialize;
use serde_json::{Value, json};

use super::Form;
use crate::{http_error, invalid, sse, unsupported};

#[derive(Serialize)]
#[serde(tag = "object", rename = "list")]
struct List<'a> {
    id: &'a str,
    model: &'a str,
    data: Vec<Entry<'a>>,
    usage: Value,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<&'a String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    continuations: Option<std::num::NonZeroUsize>,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "embedding")]
struct Entry<'a> {
    index: u32,
    embedding: Cow<'a, Vector>,
}

pub(super) fn rewrite(job: &mut Job) -> Result<(), JobError> {
    if job.input.is_none() {
        return Err(invalid("input", "is required"));
    }
    if job.stream == Some(true) {
        return Err(unsupported("stream", "embeddings come whole: leave it out"));
    }
    // It takes less than half the room on the bus, and loses nothing.
    job.encoding_format = Some(EncodingFormat::Base64);
    Ok(())
}

pub(super) fn list(
    form: &Form,
    format: EncodingFormat,
    answer: &Answer,
) -> Result<Vec<u8>, JobError> {
    let data = answer.embeddings.iter().map(|it| entry(it, format)).collect::<Option<_>>();
    let tokens = answer.usage.prompt_tokens;
    Ok(sse::to_json(&List {
        id: &answer.id,
        model: &answer.model,
        data: data.ok_or_else(|| http_error(502, "bad_reply", "a vector is not base64"))?,
        usage: json!({"prompt_tokens": tokens, "total_tokens": tokens}),
        warnings: form.all_warnings(&answer.warnings),
        continuations: form.continuations,
    }))
}

fn entry(given: &Embedding, format: EncodingFormat) -> Option<Entry<'_>> {
    let embedding = match (&given.embedding, format) {
        (vector @ Vector::Base64(_), EncodingFormat::Base64) => Cow::Borrowed(vector),
        (vector, _) => Cow::Owned(Vector::new(vector.clone().into_floats()?, format)),
    };
    Some(Entry { index: given.index, embedding })
}
