//! Tools that Anthropic defines and the client runs. Its models know them, and others must be told.

use serde_json::{Map, Value, json};

/// The description and the input schema of a tool of this `type`.
pub(super) fn client_tool(kind: &str) -> Option<(&'static str, Value)> {
    Some(match kind.rsplit_once('_')? {
        ("bash", _) => (
            "Runs `command` in a bash session that keeps its state. `restart` starts a new session.",
            json!({"type": "object",
                "properties": {"command": {"type": "string"}, "restart": {"type": "boolean"}}}),
        ),
        ("text_editor", version) => {
            // What `insert` adds has another name in the older versions.
            let inserted = if version < "20250728" { "new_str" } else { "insert_text" };
            ("Views and edits the file or directory at `path`.", editor(inserted, &[], &[]))
        }
        ("memory", _) => (
            "Keeps notes between conversations, as files under /memories. View that directory \
             before a task. delete removes `path`, and rename moves `old_path` to `new_path`.",
            editor("insert_text", &["delete", "rename"], &["old_path", "new_path"]),
        ),
        _ => return None,
    })
}

fn editor(inserted: &str, more_commands: &[&str], more_strings: &[&str]) -> Value {
    let commands = [&["view", "create", "str_replace", "insert"], more_commands].concat();
    let usage = format!(
        "view shows all lines, or those from the first to the last of `view_range`. create writes \
         `file_text`. str_replace puts `new_str` in place of the one match of `old_str`. insert \
         adds `{inserted}` after line `insert_line`."
    );
    let command = json!({"type": "string", "enum": commands, "description": usage});
    let strings = [&["path", "file_text", "old_str", "new_str", inserted], more_strings].concat();
    let properties: Map<_, _> = [("command", command)]
        .into_iter()
        .chain(strings.into_iter().map(|name| (name, json!({"type": "string"}))))
        .chain([
            ("insert_line", json!({"type": "integer"})),
            ("view_range", json!({"type": "array", "items": {"type": "integer"}})),
        ])
        .map(|(name, schema)| (name.to_owned(), schema))
        .collect();
    json!({"type": "object", "properties": properties, "required": ["command"]})
}
