//! `tools` and `tool_choice`, as a chat's flat list of functions.

use std::collections::{BTreeMap, BTreeSet};

use inferry_schemas::{Job, JobError};
use serde_json::{Value, json};

use crate::fields::{Object, each_object, object, optional_string, string, take};
use crate::openai::custom;
use crate::{invalid, unsupported};

/// Of a name, a namespace or a type. A namespace is repeated in each of its tools' names.
const MAX_NAME_BYTES: usize = 256;
/// Of the types that a warning lists.
const MAX_LISTED: usize = 8;

/// A tool as the caller knows it.
#[derive(Clone)]
pub(super) struct Tool {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// By the name that the model sees.
#[derive(Default)]
pub(super) struct Tools(BTreeMap<String, Tool>);

impl Tools {
    /// A name that the model made up is a function's, for the caller to refuse.
    pub fn called(&self, name: &str) -> Tool {
        let made_up = || Tool { name: name.to_owned(), namespace: None, is_custom: false };
        self.0.get(name).cloned().unwrap_or_else(made_up)
    }

    pub fn bytes(&self) -> usize {
        self.0.keys().map(|name| 2 * name.len() + size_of::<(String, Tool)>()).sum()
    }
}

/// The name that the model sees. Some formats of calls give a dot a meaning of its own.
pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) if !namespace.is_empty() => format!("{namespace}__{name}"),
        _ => name.to_owned(),
    }
}

#[derive(Default)]
pub(super) struct ToolReader {
    /// Those that the model gets, as they were sent.
    pub kept: Vec<Value>,
    tools: Tools,
    functions: Vec<Value>,
    left_out: BTreeSet<String>,
    has_grammar: bool,
}

impl ToolReader {
    pub fn add(&mut self, list: Value, path: &str) -> Result<(), JobError> {
        each_object(list, path, |mut tool, path| {
            let sent = tool.clone();
            match short(&mut tool, "type", path)?.as_str() {
                "namespace" => self.add_namespace(tool, path)?,
                kind @ ("function" | "custom") => self.add_function(kind, tool, None, path)?,
                kind => {
                    self.left_out.insert(kind.to_owned());
                    return Ok(());
                }
            }
            self.kept.push(sent.into());
            Ok(())
        })
        .map(drop)
    }

    fn add_namespace(&mut self, mut namespace: Object, path: &str) -> Result<(), JobError> {
        let name = short(&mut namespace, "name", path)?;
        // A chat has no place for it but its first tool's.
        let mut description = optional_string(&mut namespace, "description", path)?;
        each_object(take(&mut namespace, "tools"), &format!("{path}.tools"), |mut tool, path| {
            let kind = string(&mut tool, "type", path)?;
            if kind != "function" && kind != "custom" {
                return Err(invalid(&format!("{path}.type"), "expected function or custom"));
            }
            let own = optional_string(&mut tool, "description", path)?;
            tool.insert("description".to_owned(), paragraphs([description.take(), own]).into());
            self.add_function(&kind, tool, Some(&name), path)
        })
        .map(drop)
    }

    fn add_function(
        &mut self,
        kind: &str,
        mut tool: Object,
        namespace: Option<&str>,
        path: &str,
    ) -> Result<(), JobError> {
        let (name, is_custom) = (short(&mut tool, "name", path)?, kind == "custom");
        let flat = flat_name(namespace, &name);
        let mut description = optional_string(&mut tool, "description", path)?;
        let mut parameters = take(&mut tool, "parameters");
        if is_custom {
            let grammar = grammar(take(&mut tool, "format"), &format!("{path}.format"))?;
            self.has_grammar |= grammar.is_some();
            (description, parameters) = (paragraphs([description, grammar]), custom::parameters());
        }
        let known = Tool { name, namespace: namespace.map(str::to_owned), is_custom };
        if self.tools.0.insert(flat.clone(), known).is_some() {
            let problem = format!("the model would see an earlier tool as {flat:?} too");
            return Err(invalid(&format!("{path}.name"), problem));
        }
        let fields = [
            ("name", flat.into()),
            ("description", description.into()),
            ("parameters", parameters),
            ("strict", take(&mut tool, "strict")),
        ];
        let fields = fields.into_iter().filter(|(_, value)| !value.is_null());
        self.functions.push(function(fields.collect()));
        Ok(())
    }

    pub fn finish(self, job: &mut Job, warnings: &mut Vec<String>) -> Result<Tools, JobError> {
        if !self.left_out.is_empty() {
            let kinds = Vec::from_iter(self.left_out.iter().take(MAX_LISTED));
            warnings.push(format!("`tools`: those of the types {kinds:?} are left out"));
        }
        if self.has_grammar {
            let warning = "`tools`: a custom tool's grammar is shown to the model, not enforced";
            warnings.push(warning.to_owned());
        }
        job.tool_choice = job.tool_choice.take().map(|it| self.choice(it)).transpose()?;
        job.tools = Some(self.functions).filter(|functions| !functions.is_empty());
        Ok(self.tools)
    }

    fn choice(&self, choice: Value) -> Result<Value, JobError> {
        const PATH: &str = "tool_choice";
        let mut choice = match choice {
            Value::Object(choice) => choice,
            mode if mode == "none" || mode == "auto" || mode == "required" => return Ok(mode),
            _ => return Err(invalid(PATH, "expected none, auto, required or an object")),
        };
        if choice.get("type").is_some_and(|kind| kind == "allowed_tools") {
            let mode = string(&mut choice, "mode", PATH)?;
            let read = |tool, path: &str| self.chosen(tool, path);
            let tools = each_object(take(&mut choice, "tools"), "tool_choice.tools", read)?;
            let allowed = json!({"mode": mode, "tools": tools.concat()});
            return Ok(json!({"type": "allowed_tools", "allowed_tools": allowed}));
        }
        let chosen = <[_; 1]>::try_from(self.chosen(choice, PATH)?).map(|[only]| only);
        chosen.map_err(|_| unsupported(PATH, "only a function or a custom tool can be forced"))
    }

    /// Nothing for a tool that is left out.
    fn chosen(&self, mut tool: Object, path: &str) -> Result<Vec<Value>, JobError> {
        if !matches!(string(&mut tool, "type", path)?.as_str(), "function" | "custom") {
            return Ok(Vec::new());
        }
        let namespace = optional_string(&mut tool, "namespace", path)?;
        let name = flat_name(namespace.as_deref(), &string(&mut tool, "name", path)?);
        // The Agents SDK writes a namespaced tool so.
        let dotted = name.split_once('.').map(|(namespace, own)| flat_name(Some(namespace), own));
        let is_known = |name: &String| self.tools.0.contains_key(name);
        let name = dotted.filter(|dotted| !is_known(&name) && is_known(dotted)).unwrap_or(name);
        Ok(vec![function(json!({"name": name}))])
    }
}

fn function(fields: Value) -> Value {
    Value::from_iter([("type", "function".into()), ("function", fields)])
}

fn short(tool: &mut Object, field: &str, path: &str) -> Result<String, JobError> {
    Some(string(tool, field, path)?)
        .filter(|text| (1..=MAX_NAME_BYTES).contains(&text.len()))
        .ok_or_else(|| {
            invalid(&format!("{path}.{field}"), format!("must have 1 to {MAX_NAME_BYTES} bytes"))
        })
}

fn paragraphs(texts: [Option<String>; 2]) -> Option<String> {
    texts.into_iter().flatten().filter(|it| !it.is_empty()).reduce(|a, b| format!("{a}\n\n{b}"))
}

/// A custom tool's grammar, as words for the model. Codex's `apply_patch` has no other description
/// of its input.
fn grammar(format: Value, path: &str) -> Result<Option<String>, JobError> {
    let mut format = object(format, path)?;
    match optional_string(&mut format, "type", path)?.as_deref() {
        None | Some("text") => Ok(None),
        Some("grammar") => {
            let syntax = string(&mut format, "syntax", path)?;
            let definition = string(&mut format, "definition", path)?;
            Ok(Some(format!("`input` must match this {syntax} grammar:\n{definition}")))
        }
        _ => Err(invalid(&format!("{path}.type"), "expected text or grammar")),
    }
}
