//! The words in which a job is refused or warned.

use std::ops::RangeInclusive;

use inferry_schemas::{ErrorKind, JobError};

use super::limits::MAX_WARNINGS;

/// A 400 for a field whose value is wrong.
pub fn invalid(field: &str, problem: impl std::fmt::Display) -> JobError {
    JobError::new(ErrorKind::InvalidJob, format!("{field}: {problem}")).with_param(field)
}

/// A 400 for a field that is valid and can't be honoured.
pub(crate) fn unsupported(field: &str, problem: impl std::fmt::Display) -> JobError {
    JobError::new(ErrorKind::Unsupported, format!("{field}: {problem}")).with_param(field)
}

/// Checks a whole number. If the range runs to `u32::MAX`, anything larger is cut to that.
pub fn whole_in(
    field: &str,
    value: Option<i64>,
    range: RangeInclusive<u32>,
) -> Result<Option<u32>, JobError> {
    let Some(value) = value else { return Ok(None) };
    match (u32::try_from(value.min(u32::MAX.into())), *range.start(), *range.end()) {
        (Ok(value), ..) if range.contains(&value) => Ok(Some(value)),
        (_, least, u32::MAX) => {
            Err(invalid(field, format!("must be {least} or more, not {value}")))
        }
        (_, least, most) => {
            Err(invalid(field, format!("must be from {least} to {most}, not {value}")))
        }
    }
}

/// The value of a field that has two names, and the name that the job used.
pub(super) fn either<T: PartialEq>(
    first: (&'static str, Option<T>),
    second: (&'static str, Option<T>),
) -> Result<(&'static str, Option<T>), JobError> {
    match (&first.1, &second.1) {
        (Some(one), Some(other)) if one != other => {
            Err(invalid(second.0, format!("it disagrees with {}: set only one of them", first.0)))
        }
        (None, Some(_)) => Ok(second),
        _ => Ok(first),
    }
}

#[derive(Default)]
pub(crate) struct Warnings {
    listed: Vec<String>,
    unlisted: usize,
}

impl Warnings {
    pub fn add(&mut self, warning: impl Into<String>) {
        if self.listed.len() < MAX_WARNINGS {
            self.listed.push(warning.into());
        } else {
            self.unlisted += 1;
        }
    }

    pub fn add_unknown(&mut self, field: &str) {
        self.add(format!("the unknown field `{field:.100}` is ignored"));
    }

    pub fn into_list(mut self) -> Vec<String> {
        if self.unlisted > 0 {
            self.listed.push(format!("and {} more", self.unlisted));
        }
        self.listed
    }
}
