mod budget;

use serde::de::{DeserializeOwned, Error as _, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use serde_path_to_error::Segment;

use crate::{ErrorKind, Job, JobError};
use budget::Budget;

/// serde's words for what it wanted or found, and a caller's.
const PLAIN_WORDS: [(&str, &str); 8] = [
    ("expected i64", "expected a whole number of at most 63 bits"),
    ("expected u32", "expected a token id"),
    ("expected f64", "expected a number"),
    ("expected a sequence", "expected a list"),
    ("expected a map", "expected an object"),
    ("recursion limit exceeded", "JSON may nest 127 levels deep at most"),
    ("invalid unicode code point", "text must be valid UTF-8"),
    ("unexpected end of hex escape", "text must be valid Unicode, with no lone surrogate"),
];

impl Job {
    /// Reads a job's body.
    ///
    /// # Errors
    /// A 400 that names the field at which reading stopped, if there is one. A body may have
    /// 500,000 JSON values besides its token ids, and one more for each 32 bytes. A list or an
    /// object counts as four.
    pub fn from_json(body: &[u8]) -> Result<Self, JobError> {
        let Some(mut budget) = Budget::of(body) else { return from_json(body) };
        budget.spend_on_body(body)?;
        let job = from_json(body)?;
        budget.spend_on_strings(&job)?;
        Ok(job)
    }

    /// Whether a body has `"stream": true`, even if the rest of it is no valid job. A refusal must
    /// end as its caller expects.
    pub fn asks_to_stream(body: &[u8]) -> bool {
        let mut streams = false;
        let _ =
            serde_json::Deserializer::from_slice(body).deserialize_map(FindStream(&mut streams));
        streams
    }
}

pub(crate) fn from_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, JobError> {
    let mut reader = serde_json::Deserializer::from_slice(body);
    let job = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        match error.path().iter().next() {
            Some(Segment::Map { key }) => {
                refusal(&error.path().to_string(), error.inner()).with_param(key)
            }
            _ => refusal("the job", error.inner()),
        }
    })?;
    reader.end().map_err(|error| refusal("the job", &error))?;
    Ok(job)
}

/// Takes `20.0` for 20, as pandas writes a column that has gaps.
pub(crate) fn whole<'de, D: Deserializer<'de>>(field: D) -> Result<Option<i64>, D::Error> {
    const EXACT_UP_TO: f64 = (1u64 << 53) as f64;
    let value = Value::deserialize(field)?;
    match value.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < EXACT_UP_TO) {
        Some(float) => Ok(Some(float as i64)),
        None => serde_json::from_value(value).map_err(D::Error::custom),
    }
}

/// Reads `false` and an empty value as unset, whatever the field's type: they ask for nothing.
pub(crate) fn unless_off<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    field: D,
) -> Result<Option<T>, D::Error> {
    match Value::deserialize(field)? {
        value if [json!(false), json!(""), json!([]), json!({})].contains(&value) => Ok(None),
        value => serde_json::from_value(value).map_err(D::Error::custom),
    }
}

pub(crate) fn whole_unless_off<'de, D: Deserializer<'de>>(
    field: D,
) -> Result<Option<i64>, D::Error> {
    whole(unless_off::<_, Value>(field)?.unwrap_or_default()).map_err(D::Error::custom)
}

struct FindStream<'a>(&'a mut bool);

impl<'de> Visitor<'de> for FindStream<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            if name == "stream" {
                *self.0 = fields.next_value()?;
                break;
            }
            fields.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}

fn refusal(place: &str, error: &serde_json::Error) -> JobError {
    let cause =
        PLAIN_WORDS.iter().fold(error.to_string(), |text, (from, to)| text.replace(from, to));
    if error.is_data() {
        JobError::new(ErrorKind::InvalidJob, format!("{place}: {cause}"))
    } else {
        JobError::new(ErrorKind::InvalidJson, format!("{place} is not valid JSON: {cause}"))
    }
}
