//! Takes an object's fields apart, with errors that give the path to the fault.

use inferry_schemas::JobError;
use serde_json::{Map, Value};

use crate::invalid;

pub(crate) type Object = Map<String, Value>;

/// Null if it is absent.
pub(crate) fn take(object: &mut Object, field: &str) -> Value {
    object.shift_remove(field).unwrap_or_default()
}

pub(crate) fn string(object: &mut Object, field: &str, path: &str) -> Result<String, JobError> {
    optional_string(object, field, path)?.ok_or_else(|| no_string(field, path))
}

pub(crate) fn optional_string(
    object: &mut Object,
    field: &str,
    path: &str,
) -> Result<Option<String>, JobError> {
    match take(object, field) {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text)),
        _ => Err(no_string(field, path)),
    }
}

fn no_string(field: &str, path: &str) -> JobError {
    invalid(&format!("{path}.{field}"), "expected a string")
}

/// Null is an empty one.
pub(crate) fn object(value: Value, path: &str) -> Result<Object, JobError> {
    match value {
        Value::Null => Ok(Object::new()),
        Value::Object(object) => Ok(object),
        _ => Err(invalid(path, "expected an object")),
    }
}

/// Reads each object of a list, given with its own path. Null is an empty list.
pub(crate) fn each_object<T>(
    list: Value,
    path: &str,
    mut read: impl FnMut(Object, &str) -> Result<T, JobError>,
) -> Result<Vec<T>, JobError> {
    let read = |(at, item)| match item {
        Value::Object(item) => read(item, &format!("{path}[{at}]")),
        _ => Err(invalid(&format!("{path}[{at}]"), "expected an object")),
    };
    match list {
        Value::Null => Ok(Vec::new()),
        Value::Array(items) => items.into_iter().enumerate().map(read).collect(),
        _ => Err(invalid(path, "expected a list")),
    }
}
