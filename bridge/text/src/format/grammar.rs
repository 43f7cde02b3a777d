//! Structural tags, in XGrammar's format, that leave reasoning free and constrain the answer.

use std::collections::BTreeSet;

use inferry_generation::Constraint;
use serde_json::{Map, Value, json};

use super::shapes::{
    Shape, any_object, any_of, json_value, marker, optional, padding, regex, repeated, sequence,
    tags, text, triggered,
};
use super::{Body, Ids, ToolFormat, harmony};
use crate::split::{Opening, Syntax};
use crate::validate::Tool;

/// For the pythonic arguments of all tools. Each is many times the size of its schema, and repeats
/// the definitions that it may refer to.
const MAX_KEYWORDS_BYTES: usize = 8 << 20;

pub(crate) struct Grammar<'a>(pub &'a Syntax);

impl Grammar<'_> {
    /// A whole turn: reasoning, if the model may, then one of `endings`.
    pub fn turn(&self, endings: Vec<Shape>) -> Constraint {
        let Syntax { reasoning, channels, opening, .. } = *self.0;
        let ending = any_of(endings);
        let format = match (reasoning, opening) {
            (Some(row), Opening::Fresh) if channels => {
                let analysis = self.free_text(row.open, row.close);
                sequence([optional(sequence([analysis, text(harmony::NEXT_MESSAGE)])), ending])
            }
            (Some(row), Opening::Fresh) => {
                let thought = sequence([padding(), self.free_text(row.open, row.close), padding()]);
                sequence([optional(thought), ending])
            }
            // The answer may come at once, as it must on an engine that waits for the end of
            // reasoning by itself. Its first character tells it from a thought.
            (Some(row), Opening::Thinking) => {
                let thought = sequence([regex(r"[^ \t\r\n{\[<◁]"), self.free_text("", row.close)]);
                let closed = sequence([padding(), any_of([text(row.close), thought]), padding()]);
                sequence([optional(closed), ending])
            }
            (Some(row), Opening::MidThought) => {
                let next = if channels { text(harmony::NEXT_MESSAGE) } else { padding() };
                sequence([self.free_text("", row.close), next, ending])
            }
            _ => ending,
        };
        Constraint::StructuralTag(format.into_tag())
    }

    /// An answer in text, under the job's own constraint.
    pub fn answer(&self, constraint: &Constraint) -> Result<Shape, String> {
        let answer = match constraint {
            Constraint::JsonSchema(schema) => {
                json_value(&serde_json::from_str::<Value>(schema).map_err(|it| it.to_string())?)
            }
            Constraint::JsonObject => json_value(&any_object()),
            Constraint::Regex(pattern) => regex(pattern),
            Constraint::Grammar(rules) => json!({"type": "grammar", "grammar": rules}).into(),
            Constraint::Choice(choices) => any_of(choices.iter().map(|choice| text(choice))),
            Constraint::StructuralTag(_) => return Err("structural tags don't nest".to_owned()),
        };
        let needs_header = self.0.channels && self.0.opening != Opening::MidAnswer;
        Ok(if needs_header { sequence([text(harmony::FINAL), answer]) } else { answer })
    }

    /// One call to any of `tools`, or more if `parallel`.
    pub fn calls(
        &self,
        format: &ToolFormat,
        tools: &[&Tool],
        parallel: bool,
    ) -> Result<Shape, String> {
        if format.name == harmony::NAME {
            return Ok(self.message_to(tools, format));
        }
        let call = sequence([text(format.call[0]), after_opener(format, tools)?]);
        // Without the padding, a newline after the last call would force one more.
        let calls = series(format, call, parallel);
        Ok(sequence([
            padding(),
            marker(format.section[0]),
            calls,
            marker(format.section[1]),
            padding(),
        ]))
    }

    /// Any text, in which a call that opens must be to one of `tools`. `None` if no marker opens one.
    pub fn free_calls(format: &ToolFormat, tools: &[&Tool]) -> Result<Option<Constraint>, String> {
        let first_line = |marker: &'static str| {
            let word =
                marker.split(['\n', '\t']).next().map(str::trim).filter(|it| it.len() > 1)?;
            Some((word, marker.split_once(word)?.1))
        };
        let shape = if format.name == harmony::NAME {
            let header = r"(<\|channel\|>commentary)? ?(<\|constrain\|>)? ?(json)?";
            let message = |tool: &&Tool| {
                sequence([
                    text(tool.name),
                    regex(header),
                    text(harmony::MESSAGE),
                    json_value(&schema_of(tool)),
                ])
            };
            triggered(&format!(" to={}", Ids::NAMESPACE), any_of(tools.iter().map(message)), "")
        } else if let Some((trigger, rest)) = first_line(format.call[0]) {
            triggered(trigger, sequence([text(rest), after_opener(format, tools)?]), "")
        } else if let Some((trigger, rest)) = first_line(format.section[0]) {
            let call = sequence([text(format.call[0]), after_opener(format, tools)?]);
            // XGrammar wants the end of a part that repeats named apart.
            let (close, end) =
                format.section[1].split_at(format.section[1].rfind('\t').map_or(0, |at| at + 1));
            triggered(
                trigger,
                sequence([marker(rest), series(format, call, true), marker(close)]),
                end,
            )
        } else {
            return Ok(None);
        };
        Ok(Some(Constraint::StructuralTag(shape.into_tag())))
    }

    /// A Harmony call, whose recipient may come before or after its channel.
    fn message_to(&self, tools: &[&Tool], format: &ToolFormat) -> Shape {
        let message = |tool: &&Tool| {
            let to = format!(" to={}{}", Ids::NAMESPACE, tool.name);
            let headers = [format!("{}{to}", harmony::COMMENTARY), to + harmony::COMMENTARY];
            let kind = any_of([" <|constrain|>json", " json"].map(text));
            let header = any_of(headers.iter().map(|header| text(header)));
            sequence([header, kind, text(harmony::MESSAGE), json_value(&schema_of(tool))])
        };
        let resumed = [harmony::END, harmony::NEXT_MESSAGE].concat();
        let lead = if self.0.opening == Opening::MidAnswer { &resumed } else { "" };
        // An engine that knows the closing token as a stop takes it only after the grammar's end.
        sequence([text(lead), any_of(tools.iter().map(message)), optional(text(format.call[1]))])
    }

    /// Anything that the scanner reads as reasoning to its end.
    fn free_text(&self, begin: &str, end: &str) -> Shape {
        let openers = self.0.dialects.iter().flat_map(|format| [format.section[0], format.call[0]]);
        let mut excludes: Vec<_> = (openers.filter_map(|opener| opener.split_whitespace().next()))
            .filter(|opener| opener.len() > 1)
            .collect();
        if self.0.channels {
            excludes.extend([harmony::START, harmony::CHANNEL]);
            excludes.extend(harmony::TURN_ENDS);
        }
        excludes.sort_unstable();
        excludes.dedup();
        let content = json!({"type": "any_text", "excludes": excludes});
        json!({"type": "tag", "begin": begin, "content": content, "end": end}).into()
    }
}

/// One call, from the end of its opening marker.
fn after_opener(format: &ToolFormat, tools: &[&Tool]) -> Result<Shape, String> {
    let mut room = MAX_KEYWORDS_BYTES;
    let bodies: Result<Vec<_>, _> = tools.iter().map(|it| body(format, it, &mut room)).collect();
    let close = match format.body {
        // XGrammar's tags may or may not end in a newline of their own.
        Body::Tags(_) => sequence([padding(), text(format.call[1].trim_start())]),
        _ => marker(format.call[1]),
    };
    Ok(sequence([any_of(bodies?), close]))
}

fn series(format: &ToolFormat, call: Shape, parallel: bool) -> Shape {
    let separator =
        if format.separator.trim().is_empty() { padding() } else { text(format.separator) };
    let more = parallel.then(|| repeated(sequence([separator, call.clone()])));
    sequence([call].into_iter().chain(more))
}

pub(crate) fn schema_of(tool: &Tool) -> Map<String, Value> {
    let mut schema = tool.parameters.cloned().unwrap_or_default();
    schema.insert("type".to_owned(), "object".into());
    schema
}

fn body(format: &ToolFormat, tool: &Tool, room: &mut usize) -> Result<Shape, String> {
    let (name, schema) = (tool.name, schema_of(tool));
    Ok(match &format.body {
        Body::Object { key } => {
            let head = format!(r#"{{"name": "{name}", "{key}": "#);
            sequence([text(&head), json_value(&schema), text("}")])
        }
        Body::Json { name_end } if format.ids == Ids::Numbered => {
            let head = text(&format!("{}{name}:", Ids::NAMESPACE));
            sequence([head, regex("[0-9]{1,6}"), text(name_end), json_value(&schema)])
        }
        Body::Json { name_end } => {
            sequence([text(&format!("{name}{name_end}")), json_value(&schema)])
        }
        Body::Python => sequence([text(&format!("{name}(")), keywords(&schema, room)?, text(")")]),
        Body::Tags(row) => {
            let head = text(&format!("{name}{}", row.name_end.trim_end()));
            sequence([head, padding(), tags(&schema, row.style)])
        }
    })
}

/// `a=1, b="x"`: the required arguments, then any others.
fn keywords(schema: &Map<String, Value>, room: &mut usize) -> Result<Shape, String> {
    let definitions =
        schema.iter().filter(|(key, _)| matches!(key.as_str(), "$defs" | "definitions"));
    let definitions: Map<_, _> =
        definitions.map(|(key, value)| (key.clone(), value.clone())).collect();
    let required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let required: BTreeSet<_> = required.filter_map(Value::as_str).collect();

    let (mut parts, mut others) = (Vec::new(), Vec::new());
    for (key, property) in schema.get("properties").and_then(Value::as_object).into_iter().flatten()
    {
        let mut property = property.clone();
        if property.to_string().contains("\"$ref\"")
            && let Some(property) = property.as_object_mut()
        {
            property.extend(definitions.clone());
        }
        let argument = sequence([text(&format!("{key}=")), python_value(&property)]);
        *room = (room.checked_sub(argument.bytes()))
            .ok_or("the tools' parameters and `$defs` are too large to enforce in this format")?;
        if required.contains(key.as_str()) {
            parts.extend([text(if parts.is_empty() { "" } else { ", " }), argument]);
        } else {
            others.push(argument);
        }
    }
    if others.is_empty() {
        return Ok(sequence(parts));
    }
    let other = any_of(others);
    let more = repeated(sequence([text(", "), other.clone()]));
    Ok(if parts.is_empty() {
        optional(sequence([other, more]))
    } else {
        sequence([sequence(parts), more])
    })
}

/// JSON, which the scanner reads as it does Python. A plain string or bool may be Python's own.
fn python_value(schema: &Value) -> Shape {
    let is_note =
        |key: &String| matches!(key.as_str(), "type" | "description" | "title" | "default");
    let is_plain = schema.as_object().is_some_and(|keywords| keywords.keys().all(is_note));
    let native = match schema["type"].as_str().filter(|_| is_plain) {
        Some("string") => Some(regex(r"'([^'\\\n]|\\['\\nrt])*'")),
        Some("boolean") => Some(regex("True|False")),
        _ => None,
    };
    any_of(native.into_iter().chain([json_value(schema)]))
}
