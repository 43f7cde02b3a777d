//! Chat templates for models that ship code in place of one.

use regex::Regex;

use super::Files;
use crate::template::Constants;

/// Each `model_type` with its template, and the script that the model ships.
const DEEPSEEK: [(&str, &str, &str); 2] = [
    ("deepseek_v32", include_str!("deepseek_v32.jinja"), DEEPSEEK_SCRIPTS[0]),
    ("deepseek_v4", include_str!("deepseek_v4.jinja"), DEEPSEEK_SCRIPTS[1]),
];
pub(super) const DEEPSEEK_SCRIPTS: [&str; 2] =
    ["encoding/encoding_dsv32.py", "encoding/encoding_dsv4.py"];

/// For a model that comes without its script.
const TOOLS_IN_OUR_WORDS: &str = "## Tools\n\nTo call tools, write one block of this form:\n\n\
    <{dsml_token}BLOCK>\n<{dsml_token}invoke name=\"$TOOL_NAME\">\n\
    <{dsml_token}parameter name=\"$KEY\" string=\"true|false\">$VALUE</{dsml_token}parameter>\n\
    </{dsml_token}invoke>\n</{dsml_token}BLOCK>\n\n\
    Repeat `parameter` for each argument and `invoke` for each call. Write a string as it is, with \
    string=\"true\", and any other value as JSON, with string=\"false\".\n\n\
    These are the tools:\n\n{tool_schemas}\n";

pub(super) struct Builtin {
    pub source: &'static str,
    pub constants: Constants,
    pub warning: Option<String>,
}

pub(super) fn mistral(version: &str) -> Builtin {
    let constants = [("version", version.trim_start_matches('v').to_owned())].into();
    Builtin { source: include_str!("mistral.jinja"), constants, warning: None }
}

/// The instructions that the model was trained on are read from its script, which is never run.
pub(super) fn deepseek(model_type: &str, files: &Files) -> Option<Builtin> {
    let (_, source, name) = DEEPSEEK.into_iter().find(|(known, ..)| *known == model_type)?;
    let script = String::from_utf8_lossy(files.get(name).map_or(&[], Vec::as_slice));
    let script = script.replace("\r\n", "\n");

    let tools = Regex::new(r#"(?s)\bTOOLS_(?:SYSTEM_)?TEMPLATE\b[^=\n]*= """(.*?)""""#).ok()?;
    let tools = tools.captures(&script).map(|found| found[1].replace("\\\"", "\""));
    let warning = tools.is_none().then(|| {
        format!("the model's {name} is missing, so tools are not described in the words that it knows best")
    });
    let block = if model_type == "deepseek_v32" { "function_calls" } else { "tool_calls" };
    let tools = (tools.unwrap_or_else(|| TOOLS_IN_OUR_WORDS.replace("BLOCK", block)))
        .replace("{dsml_token}", "｜DSML｜")
        .replace("{thinking_start_token}", "<think>")
        .replace("{thinking_end_token}", "</think>");
    let (before, after) = tools.split_once("{tool_schemas}").unwrap_or((&tools, ""));
    let mut constants =
        Constants::from([("before_tools", before.into()), ("after_tools", after.into())]);

    // Each is a run of string literals, and the last is for the highest effort.
    let effort = Regex::new(r#""Reasoning Effort:.*"(?:\s+".*")*"#).ok()?;
    let joined =
        |run: &str| run.lines().map(serde_json::from_str::<String>).collect::<Result<_, _>>();
    let efforts =
        Vec::from_iter(effort.find_iter(&script).filter_map(|it| joined(it.as_str()).ok()));
    constants.extend(["max_effort", "high_effort"].into_iter().zip(efforts.into_iter().rev()));
    Some(Builtin { source, constants, warning })
}
