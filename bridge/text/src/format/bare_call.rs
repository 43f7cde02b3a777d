//! A forced call for an engine that takes no structural tag: one JSON object, from the first token.

use inferry_generation::Constraint;
use serde_json::{Value, json};

use super::grammar::schema_of;
use crate::validate::Tool;

/// The schema of a call in [`LLAMA`](super::named::LLAMA) to one of `tools`.
pub(crate) fn bare_call(tools: &[&Tool]) -> Constraint {
    let call = |(at, tool): (usize, &&Tool)| {
        let mut parameters = Value::Object(schema_of(tool));
        move_references(&mut parameters, &format!("#/anyOf/{at}/properties/parameters"));
        json!({
            "type": "object",
            "properties": {"name": {"const": tool.name}, "parameters": parameters},
            "required": ["name", "parameters"],
            "additionalProperties": false,
        })
        .to_string()
    };
    let calls: Vec<String> = tools.iter().enumerate().map(call).collect();
    Constraint::JsonSchema(format!(r#"{{"anyOf":[{}]}}"#, calls.join(",")))
}

/// A reference starts from the root, and this schema is the root no more.
fn move_references(schema: &mut Value, root: &str) {
    if let Some(Value::String(target)) = schema.get_mut("$ref")
        && (target == "#" || target.starts_with("#/"))
    {
        target.replace_range(..1, root);
    }
    match schema {
        Value::Object(members) => {
            members.values_mut().for_each(|inner| move_references(inner, root))
        }
        Value::Array(items) => items.iter_mut().for_each(|inner| move_references(inner, root)),
        _ => {}
    }
}
