//! `tools` and `tool_choice`, as OpenAI's.

use inferry_schemas::{Job, JobError};
use serde_json::{Map, Value, json};

use super::client_tools::client_tool;
use crate::{invalid, unsupported};

pub(super) fn rewrite(job: &mut Job, warnings: &mut Vec<String>) -> Result<(), JobError> {
    if let Some(tools) = &mut job.tools {
        let is_search = |tool: &Value| {
            tool["type"].as_str().is_some_and(|kind| kind.starts_with("tool_search_tool_"))
        };
        if tools.iter().any(is_search) {
            warnings.push("`tools`: there is no search, since the model sees them all".to_owned());
        }
        *tools = (tools.drain(..).enumerate().filter(|(_, tool)| !is_search(tool)))
            .map(|(at, tool)| function(tool, &format!("tools[{at}]")))
            .collect::<Result<_, _>>()?;
    }
    tool_choice(job)
}

fn function(tool: Value, path: &str) -> Result<Value, JobError> {
    let Value::Object(mut tool) = tool else { return Err(invalid(path, "expected an object")) };
    if let Some(kind) = tool.get("type").filter(|kind| !kind.is_null() && *kind != "custom") {
        let (description, schema) =
            client_tool(kind.as_str().unwrap_or_default()).ok_or_else(|| {
                let problem =
                    format!("{kind} is not supported: send it as a tool with an `input_schema`");
                unsupported(&format!("{path}.type"), problem)
            })?;
        tool.insert("description".to_owned(), description.into());
        tool.insert("input_schema".to_owned(), schema);
    }
    if !tool.get("name").is_some_and(Value::is_string) {
        return Err(invalid(&format!("{path}.name"), "expected a string"));
    }
    if !tool.get("input_schema").is_some_and(Value::is_object) {
        return Err(invalid(&format!("{path}.input_schema"), "expected a JSON Schema object"));
    }
    let names = [
        ("name", "name"),
        ("description", "description"),
        ("input_schema", "parameters"),
        ("strict", "strict"),
        ("input_examples", "input_examples"),
    ];
    let function: Map<_, _> = (names.into_iter())
        .filter_map(|(theirs, ours)| Some((ours.to_owned(), tool.remove(theirs)?)))
        .collect();
    Ok(json!({"type": "function", "function": function}))
}

fn tool_choice(job: &mut Job) -> Result<(), JobError> {
    let Some(choice) = job.tool_choice.take() else { return Ok(()) };
    job.tool_choice = Some(match (choice["type"].as_str(), choice["name"].as_str()) {
        (Some(kind @ ("auto" | "none")), _) => kind.into(),
        (Some("any"), _) => "required".into(),
        (Some("tool"), Some(name)) => json!({"type": "function", "function": {"name": name}}),
        _ => {
            let problem = "expected an object whose type is auto, none, any, or tool with a name";
            return Err(invalid("tool_choice", problem));
        }
    });
    match choice["disable_parallel_tool_use"] {
        Value::Null => {}
        Value::Bool(is_disabled) => job.parallel_tool_calls = Some(!is_disabled),
        _ => return Err(invalid("tool_choice.disable_parallel_tool_use", "expected a bool")),
    }
    Ok(())
}
