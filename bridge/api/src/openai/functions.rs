//! `functions`, `function_call` and the role `function`, which came before tools, rewritten as those.

use inferry_schemas::{Content, Job, JobError};
use serde_json::{Value, json};

use crate::invalid;

/// Whether the request has `functions`, and so expects a `function_call` in its answer.
pub(super) fn rewrite(job: &mut Job) -> Result<bool, JobError> {
    rewrite_history(job);
    let choice = job.other.shift_remove("function_call").unwrap_or_default();
    let functions = match job.other.get_mut("functions") {
        Some(Value::Array(functions)) if !functions.is_empty() => std::mem::take(functions),
        _ if choice.is_null() || choice == "none" || choice == "auto" => return Ok(false),
        _ => return Err(invalid("function_call", "it needs a list of `functions`")),
    };
    if job.tools.as_ref().is_some_and(|tools| !tools.is_empty()) {
        return Err(invalid("functions", "a request has either these or `tools`"));
    }
    let tool = |function| json!({"type": "function", "function": function});
    job.tools = Some(functions.into_iter().map(tool).collect());
    job.tool_choice = match choice {
        Value::Null => job.tool_choice.take(),
        Value::Object(_) => Some(tool(choice)),
        _ => Some(choice),
    };
    // An answer has room for one call.
    job.parallel_tool_calls = Some(false);
    Ok(true)
}

fn rewrite_history(job: &mut Job) {
    // Some templates insist on nine letters and digits.
    let id = |call: usize| format!("call{call:05}");
    let mut calls = 0;
    for message in job.messages.iter_mut().flatten() {
        let fields = &mut message.other;
        if fields.get("tool_calls").and_then(|calls| calls.get(0)).is_none()
            && let Some(function) = fields.shift_remove("function_call").filter(|it| !it.is_null())
        {
            calls += 1;
            let call = json!({"id": id(calls), "type": "function", "function": function});
            fields.insert("tool_calls".to_owned(), vec![call].into());
        }
        if message.role == "function" {
            "tool".clone_into(&mut message.role);
            message.content.get_or_insert(Content::Text(String::new()));
            fields.insert("tool_call_id".to_owned(), id(calls).into());
        }
    }
}
