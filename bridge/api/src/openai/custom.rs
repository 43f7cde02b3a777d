//! Custom tools, whose input is any text. The model sees each as a function with one string argument.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use inferry_schemas::{Delta, Job, JobError, ToolCallPiece};
use serde::Serialize;
use serde_json::{Value, json};

use crate::unsupported;

/// The names of a request's custom tools.
#[derive(Default)]
pub(super) struct CustomTools(BTreeSet<String>);

#[derive(Serialize)]
pub(super) struct CustomCall<'a> {
    name: &'a str,
    input: String,
}

impl CustomTools {
    /// Rewrites them as functions, wherever the job has one.
    pub fn rewrite(job: &mut Job) -> Result<Self, JobError> {
        let mut names = BTreeSet::new();
        for (at, tool) in job.tools.iter_mut().flatten().enumerate() {
            let Some(function) = as_function(tool) else { continue };
            if function
                .shift_remove("format")
                .is_some_and(|it| !it.is_null() && it["type"] != "text")
            {
                let problem = "a grammar can't be enforced on a call: leave the format out";
                return Err(unsupported(&format!("tools[{at}].custom.format"), problem));
            }
            function.insert("parameters".to_owned(), parameters());
            names.extend(function.get("name").and_then(Value::as_str).map(str::to_owned));
        }
        if let Some(choice) = &mut job.tool_choice {
            as_function(choice);
            for tool in list(choice.pointer_mut("/allowed_tools/tools")) {
                as_function(tool);
            }
        }
        let messages = job.messages.iter_mut().flatten();
        let calls = messages.flat_map(|message| list(message.other.get_mut("tool_calls")));
        for function in calls.filter_map(as_function) {
            let arguments = arguments(function.shift_remove("input").unwrap_or_default());
            function.insert("arguments".to_owned(), arguments);
        }
        Ok(Self(names))
    }

    /// `None` for a call of a function.
    pub fn call<'a>(&self, call: &'a ToolCallPiece) -> Option<CustomCall<'a>> {
        Some(CustomCall { name: self.name(call)?, input: input(&call.function.arguments) })
    }

    /// A delta's pieces, with each custom call as one, once it is whole. `held` is by choice.
    pub fn join<'a>(
        &self,
        delta: &'a Delta,
        held: &mut BTreeMap<u32, ToolCallPiece>,
    ) -> Cow<'a, [ToolCallPiece]> {
        if self.0.is_empty() {
            return Cow::Borrowed(&delta.tool_calls);
        }
        let (mut pieces, mut open) = (Vec::new(), held.remove(&delta.index));
        for piece in &delta.tool_calls {
            pieces.extend(open.take_if(|call| call.index != piece.index));
            match &mut open {
                Some(call) => call.function.arguments.push_str(&piece.function.arguments),
                None if self.name(piece).is_some() => open = Some(piece.clone()),
                None => pieces.push(piece.clone()),
            }
        }
        pieces.extend(open.take_if(|_| delta.finish_reason.is_some()));
        held.extend(open.map(|call| (delta.index, call)));
        Cow::Owned(pieces)
    }

    fn name<'a>(&self, call: &'a ToolCallPiece) -> Option<&'a str> {
        call.function.name.as_deref().filter(|name| self.0.contains(*name))
    }
}

pub(crate) fn parameters() -> Value {
    json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})
}

pub(crate) fn arguments(input: Value) -> Value {
    Value::from_iter([("input", input)])
}

/// Arguments that hold no `input` are the input themselves.
pub(crate) fn input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed["input"].as_str().unwrap_or(arguments).to_owned()
}

/// Turns `{"type": "custom", "custom": {…}}` into a function, and gives that one's fields.
fn as_function(item: &mut Value) -> Option<&mut serde_json::Map<String, Value>> {
    let item = item.as_object_mut().filter(|it| it.get("type").is_some_and(|it| it == "custom"))?;
    let custom = item.shift_remove("custom")?;
    item.insert("type".to_owned(), "function".into());
    item.insert("function".to_owned(), custom);
    item.get_mut("function")?.as_object_mut()
}

fn list(value: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    value.and_then(Value::as_array_mut).into_iter().flatten()
}
