//! A tool's arguments as a grammar, in the formats that are not JSON.

use serde_json::{Map, Value};

use super::shapes::{
    Shape, any_of, any_text, json_value, marker, optional, padding, regex, repeated, sequence,
    text, until,
};
use super::{Literal, Tags};
use crate::split::Types;

/// For the arguments of all tools. Each is many times the size of its schema, and repeats the
/// definitions that it may refer to.
pub(super) const MAX_BYTES: usize = 8 << 20;
/// Through `$ref` and `anyOf`, for one value's forms.
const MAX_FORMS: usize = 256;
/// A value that is nested deeper is held to JSON, which the scanner reads in any format.
const MAX_DEPTH: usize = 3;
const KEY: &str = "[0-9A-Za-z_]{1,64}";

type Built<T> = Result<T, String>;

pub(super) struct Arguments<'a> {
    /// The tool's whole schema.
    pub root: &'a Value,
    /// What is left of [`MAX_BYTES`].
    pub room: &'a mut usize,
}

impl<'a> Arguments<'a> {
    pub fn tagged(&mut self, tags: &Tags) -> Built<Shape> {
        let json_open = if tags.json_open.is_empty() { tags.value_open } else { tags.json_open };
        let mut parts = Vec::new();
        for (key, schema, is_required) in properties(self.root) {
            let [open, close] = [tags.value_open, tags.value_close].map(|it| spelt(it, key));
            let mut values = Vec::new();
            for form in self.forms(schema)? {
                let (string, other) = self.kinds(form);
                values.extend(string.then(|| self::string(form, &open, &close)));
                let json = |json| sequence([marker(json_open, key), json, text(&close)]);
                values.extend(other.map(json));
                self.spend(&values)?;
            }
            let argument =
                sequence([marker(tags.key_open, key), text(key), any_of(values), padding()]);
            parts.push(if is_required { argument } else { optional(argument) });
        }
        if takes_others(self.root) && !tags.value_close.contains(super::NAME) {
            let value = until(tags.value_open, any_text(&[]), tags.value_close);
            parts.push(repeated(sequence([text(tags.key_open), regex(KEY), value, padding()])));
        }
        Ok(sequence(parts))
    }

    /// `a=1, b="x"`
    pub fn literal(&mut self, literal: &Literal, schema: &'a Value, depth: usize) -> Built<Shape> {
        let mut members = properties(schema);
        if literal.sorts_keys {
            members.sort_by_key(|(key, ..)| key.to_lowercase());
        }
        let comma = text(if literal.comma.is_empty() { ", " } else { literal.comma });
        let first_required = members.iter().position(|(.., is_required)| *is_required);
        let mut parts = Vec::new();
        for (at, (key, schema, is_required)) in members.into_iter().enumerate() {
            let value = self.value(literal, schema, depth)?;
            let member = sequence([text(&[key, literal.assign].concat()), value]);
            parts.push(match first_required {
                Some(first) if at < first => optional(sequence([member, comma.clone()])),
                Some(first) if at > first && is_required => sequence([comma.clone(), member]),
                Some(first) if at > first => optional(sequence([comma.clone(), member])),
                _ => member,
            });
        }
        if first_required.is_some() || parts.is_empty() {
            return Ok(sequence(parts));
        }
        Ok(list(any_of(parts), comma))
    }

    /// JSON, or the format's own spelling where that differs.
    fn value(&mut self, literal: &Literal, schema: &'a Value, depth: usize) -> Built<Shape> {
        let Literal { quote, comma, .. } = *literal;
        let mut values = Vec::new();
        for form in self.forms(schema)? {
            let (is_string, other) = self.kinds(form);
            let is_note =
                |key: &String| ["type", "description", "title", "default"].contains(&&**key);
            let is_plain = form.as_object().is_some_and(|keywords| keywords.keys().all(is_note));
            let is_nested = !quote.is_empty() && depth < MAX_DEPTH;
            values.extend(match form["type"].as_str() {
                _ if is_string && !quote.is_empty() => Some(string(form, quote, quote)),
                Some("string") if is_plain => Some(regex(r"'([^'\\\n]|\\['\\nrt])*'")),
                Some("boolean") if is_plain && quote.is_empty() => Some(regex("True|False")),
                Some("object") if is_nested && form["properties"].is_object() => {
                    Some(sequence([text("{"), self.literal(literal, form, depth + 1)?, text("}")]))
                }
                Some("array") if is_nested && form["items"].is_object() && !is_counted(form) => {
                    let item = self.value(literal, &form["items"], depth + 1)?;
                    Some(sequence([text("["), list(item, text(comma)), text("]")]))
                }
                _ => None,
            });
            values.extend(if quote.is_empty() { Some(self.json(form)) } else { other });
            self.spend(&values)?;
        }
        Ok(any_of(values))
    }

    /// The schemas that a value may fit, with no choice or reference at their top.
    fn forms(&self, schema: &'a Value) -> Built<Vec<&'a Value>> {
        let (mut forms, mut pending) = (Vec::new(), vec![schema]);
        for _ in 0..MAX_FORMS {
            let Some(schema) = pending.pop() else { return Ok(forms) };
            let target = schema["$ref"].as_str().zip(self.root.as_object());
            let only = items(&schema["allOf"]).iter().filter(|_| schema["allOf"][1].is_null());
            let count = pending.len();
            pending
                .extend(items(&schema["anyOf"]).iter().chain(items(&schema["oneOf"])).chain(only));
            pending.extend(target.and_then(|(path, root)| Types::resolve(path, root)));
            forms.extend((pending.len() == count).then_some(schema));
        }
        Err(format!("an argument may have {MAX_FORMS} forms at most in this format"))
    }

    /// Whether a form may be a string, and the JSON of all else that it may be.
    fn kinds(&self, form: &Value) -> (bool, Option<Shape>) {
        let mut rest = form.as_object().cloned().unwrap_or_default();
        let (key, all) = match (listed(form), &form["type"]) {
            (listed, _) if !listed.is_empty() => ("enum", listed),
            (_, Value::Null) => return (true, Some(self.json(form))),
            (_, Value::Array(types)) => ("type", types.as_slice()),
            (_, only) => ("type", std::slice::from_ref(only)),
        };
        let is_string = |it: &&Value| if key == "type" { *it == "string" } else { it.is_string() };
        let (strings, others): (Vec<_>, Vec<_>) = all.iter().partition(is_string);
        if !strings.is_empty() {
            rest.insert(key.to_owned(), Value::from_iter(others.iter().copied().cloned()));
        }
        (!strings.is_empty(), (!others.is_empty()).then(|| self.json(&rest.into())))
    }

    fn json(&self, form: &Value) -> Shape {
        let mut schema: Map<_, _> = form.as_object().cloned().unwrap_or_default();
        for key in ["$defs", "definitions"] {
            if let Some(definitions) = self.root.get(key)
                && form.to_string().contains("\"$ref\"")
            {
                schema.insert(key.to_owned(), definitions.clone());
            }
        }
        json_value(&schema)
    }

    fn spend(&mut self, values: &[Shape]) -> Built<()> {
        let bytes = values.iter().rev().take(2).map(Shape::bytes).sum();
        *self.room = (self.room.checked_sub(bytes))
            .ok_or("the tools' parameters and `$defs` are too large to enforce in this format")?;
        Ok(())
    }
}

/// A string with no quotes or escapes, between two markers.
fn string(form: &Value, open: &str, close: &str) -> Shape {
    let words = Vec::from_iter(listed(form).iter().filter_map(Value::as_str));
    if !words.is_empty() {
        return sequence([text(open), any_of(words.into_iter().map(text)), text(close)]);
    }
    let content = match (form["pattern"].as_str(), &form["minLength"], &form["maxLength"]) {
        (Some(pattern), ..) => regex(pattern.trim_start_matches('^').trim_end_matches('$')),
        (_, Value::Null, Value::Null) => any_text(&[]),
        (_, least, most) => {
            let most = most.as_u64().map_or(String::new(), |most| most.to_string());
            regex(&format!(r"[\s\S]{{{},{most}}}", least.as_u64().unwrap_or(0)))
        }
    };
    until(open, content, close)
}

fn spelt(marker: &str, key: &str) -> String {
    marker.replace(super::NAME, key).replace(super::WORD, "0")
}

fn list(item: Shape, comma: Shape) -> Shape {
    optional(sequence([item.clone(), repeated(sequence([comma, item]))]))
}

/// Each key with its schema, and whether it is required.
fn properties(schema: &Value) -> Vec<(&str, &Value, bool)> {
    let required = items(&schema["required"]).iter().filter_map(Value::as_str);
    let required = std::collections::BTreeSet::from_iter(required);
    let all = schema["properties"].as_object().into_iter().flatten();
    all.map(|(key, schema)| (key.as_str(), schema, required.contains(key.as_str()))).collect()
}

fn takes_others(schema: &Value) -> bool {
    !matches!(schema["additionalProperties"], Value::Null | Value::Bool(false))
}

fn is_counted(form: &Value) -> bool {
    ["minItems", "maxItems", "prefixItems"].iter().any(|key| form.get(key).is_some())
}

fn listed(form: &Value) -> &[Value] {
    form.get("const").map_or(items(&form["enum"]), std::slice::from_ref)
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
