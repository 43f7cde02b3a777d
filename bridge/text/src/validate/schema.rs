//! The shape of a tool's JSON Schema. Each error starts with the path to the fault.

use serde_json::{Map, Value};

use super::limits::{MAX_CONSTRAINT_BYTES, MAX_SCHEMA_DEPTH};
use crate::split::Types;

/// As deep as a job's JSON can nest.
const MAX_DEPTH: usize = 128;
const MAX_REFERENCE_BYTES: usize = 1024;

type Object = Map<String, Value>;

/// For a schema that an engine will compile. Returns its text.
pub(super) fn check_size(schema: &Value) -> Result<String, String> {
    if depth(schema) > MAX_SCHEMA_DEPTH {
        return Err(format!("a schema may nest {MAX_SCHEMA_DEPTH} levels of JSON deep at most"));
    }
    let text = schema.to_string();
    check_bytes(text.len()).map(|()| text)
}

pub(super) fn check_bytes(bytes: usize) -> Result<(), String> {
    match bytes {
        ..=MAX_CONSTRAINT_BYTES => Ok(()),
        _ => {
            Err(format!("a constraint may have {MAX_CONSTRAINT_BYTES} bytes at most, not {bytes}"))
        }
    }
}

pub(crate) fn depth(value: &Value) -> usize {
    members(value).map(|it| 1 + depth(it)).max().unwrap_or(0)
}

pub(super) fn objects(value: &Value) -> usize {
    usize::from(value.is_object()) + members(value).map(objects).sum::<usize>()
}

fn members(value: &Value) -> impl Iterator<Item = &Value> {
    value
        .as_array()
        .into_iter()
        .flatten()
        .chain(value.as_object().into_iter().flat_map(Map::values))
}

pub(super) fn check_parameters(root: &Object) -> Result<(), String> {
    check_keywords(root, root, 0)?;
    match root.get("type") {
        Some(Value::String(name)) if name != "object" => {
            Err(format!(r#".type: must be "object", not {name:?}"#))
        }
        _ => Ok(()),
    }
}

fn check(schema: &Value, root: &Object, depth: usize) -> Result<(), String> {
    match schema {
        _ if depth > MAX_DEPTH => Err(format!(": may nest {MAX_DEPTH} levels deep at most")),
        Value::Bool(_) => Ok(()),
        Value::Object(keywords) => check_keywords(keywords, root, depth),
        _ => Err(": must be a schema, which is an object".to_owned()),
    }
}

fn check_keywords(schema: &Object, root: &Object, depth: usize) -> Result<(), String> {
    schema.iter().try_for_each(|(keyword, value)| {
        check_keyword(keyword, value, root, depth + 1)
            .map_err(|problem| format!(".{keyword}{problem}"))
    })
}

fn check_keyword(keyword: &str, value: &Value, root: &Object, depth: usize) -> Result<(), String> {
    let is_type = |name: &Value| Types::NAMES.iter().any(|known| name == known);
    let must_be = |what: &str| Err(format!(": must be {what}, not {value}"));
    match (keyword, value) {
        (_, Value::Null) => Ok(()),
        ("type", Value::Array(names)) if !names.is_empty() && names.iter().all(is_type) => Ok(()),
        ("type", _) if !is_type(value) => must_be(&format!("one of {}", Types::NAMES.join(", "))),
        ("properties" | "patternProperties" | "$defs" | "definitions", _) => {
            let Some(members) = value.as_object() else { return must_be("an object of schemas") };
            members.iter().try_for_each(|(name, schema)| {
                check(schema, root, depth).map_err(|problem| format!(".{name}{problem}"))
            })
        }
        ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(schemas)) => {
            schemas.iter().enumerate().try_for_each(|(at, schema)| {
                check(schema, root, depth).map_err(|problem| format!("[{at}]{problem}"))
            })
        }
        ("anyOf" | "oneOf" | "allOf" | "prefixItems", _) => must_be("a list of schemas"),
        ("items" | "additionalProperties" | "not", _) => check(value, root, depth),
        ("required", Value::Array(names)) if names.iter().all(Value::is_string) => Ok(()),
        ("required", _) => must_be("a list of names"),
        ("enum", _) if !value.is_array() => must_be("a list"),
        ("pattern" | "$ref", _) if !value.is_string() => must_be("a string"),
        ("$ref", Value::String(path)) if path.len() > MAX_REFERENCE_BYTES => {
            Err(format!(": may have {MAX_REFERENCE_BYTES} bytes at most, not {}", path.len()))
        }
        // An anchor, or a path with escapes, is left to the engine.
        ("$ref", Value::String(path))
            if path.starts_with("#/")
                && !path.contains('%')
                && Types::resolve(path, root).is_none() =>
        {
            must_be("the path of a part of this schema")
        }
        ("minimum" | "maximum" | "multipleOf", _) if !value.is_number() => must_be("a number"),
        ("minLength" | "maxLength" | "minItems" | "maxItems", _)
            if value.as_f64().is_none_or(|count| count < 0.0) =>
        {
            must_be("0 or more")
        }
        _ => Ok(()),
    }
}
