//! Parsed, `{"a":0}` takes sixty times its size. So a body's values are counted before any is built.

use serde_json::Value;

use crate::{ErrorKind, Job, JobError, JsonSchema};

const FREE_VALUES: usize = 500_000;
const BYTES_PER_VALUE: usize = 32;
/// A list or an object starts with room for several values. This includes its first.
const VALUES_PER_CONTAINER: usize = 4;
/// Their numbers are read straight into `u32`s, and so are not counted.
const ID_FIELDS: [&[u8]; 3] = [b"input", b"prompt", b"resume"];

/// The JSON values that one job may have.
pub(super) struct Budget {
    body_bytes: usize,
    values: usize,
}

impl Budget {
    /// `None` for a body that is too short to spend it.
    pub fn of(body: &[u8]) -> Option<Self> {
        let budget = Self { body_bytes: body.len(), values: 0 };
        (body.len() > FREE_VALUES / VALUES_PER_CONTAINER).then_some(budget)
    }

    /// The body need not be valid.
    pub fn spend_on_body(&mut self, body: &[u8]) -> Result<(), JobError> {
        self.spend(body, &ID_FIELDS)
            .map_err(|field| self.refusal(field.and_then(|name| str::from_utf8(name).ok())))
    }

    /// For the JSON in a job's strings, which a worker parses later.
    pub fn spend_on_strings(&mut self, job: &Job) -> Result<(), JobError> {
        let messages = || job.messages.iter().flatten().map(|message| &message.other);
        let calls = messages().filter_map(|it| it.get("tool_calls").and_then(Value::as_array));
        let legacy = messages().filter_map(|it| it.get("function_call"));
        let arguments = (calls.flatten().map(|call| &call["function"]).chain(legacy))
            .filter_map(|function| Some(("messages", function["arguments"].as_str()?)));
        let named = job.response_format.as_ref().and_then(|format| format.json_schema.as_ref());
        let schemas = [
            ("response_format", named.map(|named| &named.schema)),
            ("json_schema", job.json_schema.as_ref()),
            ("structured_outputs", job.structured_outputs.as_ref().and_then(|it| it.json.as_ref())),
        ];
        let schemas = schemas.into_iter().filter_map(|(field, schema)| match schema? {
            JsonSchema::Text(text) => Some((field, text.as_str())),
            JsonSchema::Object(_) => None,
        });
        arguments.chain(schemas).try_for_each(|(field, json)| {
            self.spend(json.as_bytes(), &[]).map_err(|_| self.refusal(Some(field)))
        })
    }

    /// Fails with the top-level field in which the budget runs out.
    fn spend<'a>(&mut self, json: &'a [u8], id_fields: &[&[u8]]) -> Result<(), Option<&'a [u8]>> {
        let (most, mut rest, mut depth, mut previous) = (self.most(), json, 0usize, 0u8);
        let (mut string, mut field, mut holds_ids) = (&json[..0], None, false);
        while let [byte, after @ ..] = rest {
            rest = after;
            match byte {
                b' ' | b'\t' | b'\r' | b'\n' => continue,
                b'"' => (string, rest) = split_string(rest),
                b':' if depth == 1 => {
                    (field, holds_ids) = (Some(string), id_fields.contains(&string));
                }
                b'[' | b'{' => {
                    depth += 1;
                    self.values += VALUES_PER_CONTAINER;
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' if holds_ids && previous.is_ascii_digit() => {}
                b',' => self.values += 1,
                _ => {}
            }
            if self.values > most {
                return Err(field);
            }
            previous = *byte;
        }
        Ok(())
    }

    fn most(&self) -> usize {
        FREE_VALUES + self.body_bytes / BYTES_PER_VALUE
    }

    fn refusal(&self, field: Option<&str>) -> JobError {
        let message = format!(
            "{}: too many JSON values: a body of {} bytes may have {} at most, those in a call's \
             arguments included, and a list or an object counts as {VALUES_PER_CONTAINER}",
            field.unwrap_or("the job"),
            self.body_bytes,
            self.most(),
        );
        let error = JobError::new(ErrorKind::InvalidJob, message);
        field.into_iter().fold(error, JobError::with_param)
    }
}

/// What comes before a string's closing quote, and what comes after it.
fn split_string(text: &[u8]) -> (&[u8], &[u8]) {
    let mut rest = text;
    loop {
        match rest {
            [b'"', after @ ..] => return (&text[..text.len() - rest.len()], after),
            [b'\\', _, after @ ..] | [_, after @ ..] => rest = after,
            [] => return (text, rest),
        }
    }
}
