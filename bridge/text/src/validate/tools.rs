//! The job's tools, and which of them it lets the model call.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use inferry_schemas::{ErrorKind, Job, JobError};
use serde_json::{Map, Value};

use super::check::invalid;
use super::limits::{MAX_STRICT_OBJECTS, MAX_TOOLS};
use super::schema;
use crate::format::{Body, ToolFormat, schema_of};
use crate::output::StrictTools;
use crate::split::{MAX_NAME_BYTES, is_name_character};

pub(crate) struct Tool<'a> {
    pub name: &'a str,
    pub parameters: Option<&'a Map<String, Value>>,
    pub strict: bool,
}

impl Tool<'_> {
    /// Itself, or one that takes any arguments. Only JSON can be read without their names.
    pub fn if_strict(&self, format: &ToolFormat) -> Self {
        let is_kept = self.strict || matches!(format.body, Body::Literal(_) | Body::Tags(_));
        static ANY: LazyLock<Map<String, Value>> =
            LazyLock::new(|| Map::from_iter([("additionalProperties".to_owned(), true.into())]));
        Self { parameters: if is_kept { self.parameters } else { Some(&ANY) }, ..*self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ToolChoice {
    None,
    Auto,
    Required,
    Named,
}

pub(super) fn tools(job: &Job) -> Result<Vec<Tool<'_>>, JobError> {
    let given = job.tools.as_deref().unwrap_or_default();
    if given.len() > MAX_TOOLS {
        let problem = format!("a job takes at most {MAX_TOOLS} tools, not {}", given.len());
        return Err(invalid("tools", problem));
    }
    let (mut tools, mut names) = (Vec::new(), BTreeSet::new());
    for (at, value) in given.iter().enumerate() {
        let refuse = |problem: String| {
            JobError::new(ErrorKind::InvalidJob, format!("tools[{at}]{problem}"))
                .with_param("tools")
        };
        let tool = tool(value).map_err(refuse)?;
        if !names.insert(tool.name) {
            return Err(refuse(format!(".function.name: an earlier tool is {:?} too", tool.name)));
        }
        tools.push(tool);
    }
    Ok(tools)
}

/// The schemas of the `strict` tools. With one of them, or under another constraint, the engine
/// may get the others' too.
pub(super) fn strict(tools: &[Tool], is_constrained: bool) -> Result<StrictTools, JobError> {
    let mut found = StrictTools::new();
    let is_compiled = is_constrained || tools.iter().any(|tool| tool.strict);
    for tool in tools.iter().filter(|_| is_compiled) {
        let schema = Value::Object(schema_of(tool));
        let refuse = |problem| invalid("tools", format!("{:?}: {problem}", tool.name));
        schema::check_size(&schema).map_err(refuse)?;
        if tool.strict && schema::objects(&schema) > MAX_STRICT_OBJECTS {
            return Err(refuse(format!(
                "a strict schema may have {MAX_STRICT_OBJECTS} objects at most"
            )));
        }
        found.extend(tool.strict.then(|| (tool.name.to_owned(), schema.into())));
    }
    Ok(found)
}

/// An error starts with the path to the fault.
fn tool(tool: &Value) -> Result<Tool<'_>, String> {
    let function = &tool["function"];
    if tool["type"] != "function" || !function.is_object() {
        return Err(r#": must be {"type": "function", "function": {"name": …}}"#.to_owned());
    }
    let is_name = |name: &&str| {
        (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_character)
    };
    let name = function["name"].as_str().filter(is_name).ok_or_else(|| {
        format!(
            ".function.name: must be 1 to {MAX_NAME_BYTES} bytes of letters, digits and _-.:/, not {}",
            function["name"]
        )
    })?;
    if !matches!(function["description"], Value::Null | Value::String(_)) {
        return Err(".function.description: must be a string".to_owned());
    }
    if !matches!(function["strict"], Value::Null | Value::Bool(_)) {
        return Err(".function.strict: must be a bool".to_owned());
    }
    let parameters = match &function["parameters"] {
        Value::Null => Ok(None),
        Value::Object(root) => schema::check_parameters(root).map(|()| Some(root)),
        _ => Err(": must be a JSON Schema object".to_owned()),
    }
    .map_err(|problem| format!(".function.parameters{problem}"))?;
    Ok(Tool { name, parameters, strict: function["strict"] == true })
}

/// The job's choice, and the tools that it leaves.
pub(super) fn choice<'a>(
    job: &Job,
    tools: &'a [Tool<'a>],
) -> Result<(ToolChoice, Vec<&'a Tool<'a>>), JobError> {
    let all = |choice| Ok((choice, tools.iter().collect()));
    let Some(choice) = &job.tool_choice else {
        return Ok((ToolChoice::Auto, tools.iter().collect()));
    };
    let only = |choice, named: &[Value]| {
        let names = BTreeSet::from_iter(named.iter().map(|it| it["function"]["name"].as_str()));
        let allowed = Vec::from_iter(tools.iter().filter(|it| names.contains(&Some(it.name))));
        let mut names = names.into_iter().map(Option::unwrap_or_default);
        match names.find(|name| !allowed.iter().any(|tool| tool.name == *name)) {
            Some(name) => Err(format!("{name:?} is not the name of any of the job's tools")),
            None => Ok((choice, allowed)),
        }
    };
    let listed = &choice["allowed_tools"];
    let some = listed["tools"].as_array().filter(|_| choice["type"] == "allowed_tools");
    match (choice.as_str(), some.map(Vec::as_slice), listed["mode"].as_str()) {
        (Some("none"), ..) | (_, Some([]), Some("auto")) => all(ToolChoice::None),
        (Some("auto"), ..) => all(ToolChoice::Auto),
        _ if tools.is_empty() => Err(r#"with no tools, it must be "none" or "auto""#.to_owned()),
        (Some("required"), ..) => all(ToolChoice::Required),
        (_, Some(some), Some("auto")) => only(ToolChoice::Auto, some),
        (_, Some(some @ [_, ..]), Some("required")) => only(ToolChoice::Required, some),
        _ if choice["type"] == "function" && choice["function"]["name"].is_string() => {
            only(ToolChoice::Named, std::slice::from_ref(choice))
        }
        _ => Err(concat!(
            r#"must be "none", "auto", "required", {"type": "function", "function": {"name": …}} "#,
            r#"or {"type": "allowed_tools", "allowed_tools": {"mode": …, "tools": […]}}"#
        )
        .to_owned()),
    }
    .map_err(|problem| invalid("tool_choice", problem))
}
