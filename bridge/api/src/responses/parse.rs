//! A Responses body is near enough to a job to be read as one, within a job's bounds. But a job's
//! `input` is an embedding's, so this one is read under another name.

use std::ops::Range;

use inferry_schemas::{Job, JobError};
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value};

use crate::fields::take;
use crate::{invalid, unsupported};

const INPUT: &str = "input";
/// As long as the real name, so that a syntax error's column stays right.
const ALIAS: &str = "_inpt";

pub(super) fn job_and_input(mut body: Vec<u8>) -> Result<(Job, Value), JobError> {
    if let Some(name) = find_name(&body, INPUT) {
        body[name].copy_from_slice(ALIAS.as_bytes());
    }
    let mut job = Job::from_json(&body).map_err(|error| match error.param.as_deref() {
        Some("prompt") => no_prompt(),
        _ => renamed(&error, ALIAS, INPUT).unwrap_or(error),
    })?;
    if job.prompt.is_some() {
        return Err(no_prompt());
    }
    if job.input.is_some() {
        return Err(invalid(INPUT, "must be given once, and spelt with no escapes"));
    }
    let input = take(&mut job.other, ALIAS);
    Ok((job, input))
}

fn no_prompt() -> JobError {
    unsupported("prompt", "no prompts are stored: send the text as `instructions` or `input`")
}

/// The same error about the field at `path`, if it is one about the field `name`.
pub(super) fn renamed(error: &JobError, name: &str, path: &str) -> Option<JobError> {
    error.param.as_ref().filter(|param| *param == name)?;
    let mut renamed = error.clone().with_param(path.split('.').next()?);
    if let Some(rest) = error.message.strip_prefix(name) {
        renamed.message = format!("{path}{rest}");
    }
    Some(renamed)
}

/// Where an object has this name, between its quotes. No value is built.
fn find_name(object: &[u8], wanted: &str) -> Option<Range<usize>> {
    let mut rest = object.trim_ascii_start().strip_prefix(b"{")?;
    let mut next = || {
        let text = rest.trim_ascii_start();
        let mut values = Deserializer::from_slice(text).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        let (value, after) = text.split_at_checked(values.byte_offset())?;
        // Past the colon or the comma.
        rest = after.trim_ascii_start().get(1..)?;
        Some((object.len() - text.len(), value))
    };
    loop {
        let (at, name) = next()?;
        if name.strip_prefix(b"\"")?.strip_suffix(b"\"")? == wanted.as_bytes() {
            return Some(at + 1..at + 1 + wanted.len());
        }
        next()?;
    }
}
