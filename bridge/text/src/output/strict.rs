//! The calls to `strict` tools, kept to be checked before their choice ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use inferry_schemas::{ErrorKind, JobError};
use jsonschema::Draft;
use serde_json::Value;

/// The validator recurses for each level of the arguments, through each object of the schema.
const MAX_ARGUMENTS_DEPTH: usize = 32;

/// By name.
pub(crate) type StrictTools = BTreeMap<String, Arc<Value>>;

#[derive(Default)]
pub struct StrictCalls {
    /// Each one's tool, schema and arguments.
    calls: Vec<(String, Arc<Value>, String)>,
    is_open: bool,
}

impl StrictCalls {
    pub(super) fn open(&mut self, name: &str, tools: &StrictTools) {
        let call = tools.get(name).map(|it| (name.to_owned(), Arc::clone(it), String::new()));
        self.is_open = call.is_some();
        self.calls.extend(call);
    }

    pub(super) fn add(&mut self, json: &str) {
        if let Some((.., arguments)) = self.calls.last_mut().filter(|_| self.is_open) {
            arguments.push_str(json);
        }
    }

    /// The finish reason tells that the last call may not be whole.
    pub(super) fn cut(&mut self) {
        self.calls.pop_if(|_| self.is_open);
    }

    pub(super) fn take(&mut self) -> Option<Self> {
        (!self.calls.is_empty()).then(|| std::mem::take(self))
    }

    /// A large schema makes this slow.
    pub fn check(self) -> Result<(), JobError> {
        let check_all = move || {
            self.calls.iter().try_for_each(|(name, schema, arguments)| {
                check(schema, arguments)
                    .map_err(|problem| format!("the call to {name:?} {problem}"))
            })
        };
        crate::deep::with_stack(check_all).map_err(|problem| {
            let message = format!("{problem}, and its tool is `strict`");
            JobError::new(ErrorKind::EngineFailed, message).caused_by("tools")
        })
    }
}

fn check(schema: &Value, arguments: &str) -> Result<(), String> {
    let arguments: Value = serde_json::from_str(arguments).map_err(|_| "has no valid JSON")?;
    if crate::validate::depth(&arguments) > MAX_ARGUMENTS_DEPTH {
        return Err(format!("nests over {MAX_ARGUMENTS_DEPTH} levels deep"));
    }
    // Tools are written in any draft, and seldom say which.
    let schema = without_nulls(schema);
    let build = |draft| {
        jsonschema::options().with_draft(draft).should_validate_formats(true).build(&schema)
    };
    let validator = build(Draft::Draft202012)
        .or_else(|_| build(Draft::Draft7))
        .or_else(|_| build(Draft::Draft4));
    // To say where it fails could take exponential time.
    match validator.map_err(|it| format!("can't be checked: {it}"))?.is_valid(&arguments) {
        true => Ok(()),
        false => Err("does not fit its schema".to_owned()),
    }
}

/// SDKs write null for a keyword that is unset.
fn without_nulls(schema: &Value) -> Value {
    let keyword = |(name, value): (&String, &Value)| match name.as_str() {
        "const" | "enum" => Some((name.clone(), value.clone())),
        _ => (!value.is_null()).then(|| (name.clone(), without_nulls(value))),
    };
    match schema {
        Value::Object(keywords) => keywords.iter().filter_map(keyword).collect(),
        Value::Array(schemas) => schemas.iter().map(without_nulls).collect(),
        other => other.clone(),
    }
}
