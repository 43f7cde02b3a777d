//! Arguments between tags, rewritten as JSON. Only the tool's schema tells `3` from `"3"`.

use std::collections::BTreeMap;

use super::MAX_HELD_BYTES;
use super::json::escaped;
use super::parts::Parts;
use super::python::Python;
use super::types::Types;
use crate::format::Tags;

/// A list or object this long goes out as it is read. A shorter one waits, so that it can still
/// become a string if it turns out malformed.
const MAX_CHECKED_BYTES: usize = 4096;

pub(super) struct Tagged<'a> {
    tags: &'static Tags,
    types: Option<&'a BTreeMap<String, Types>>,
    value: Option<Value>,
}

struct Value {
    types: Types,
    form: Form,
    held: String,
    is_new: bool,
    /// A newline that belongs to the closing tag, if that is next.
    owes_newline: bool,
}

enum Form {
    Undecided,
    String,
    Literal(Python),
}

impl<'a> Tagged<'a> {
    pub fn new(tags: &'static Tags, types: Option<&'a BTreeMap<String, Types>>) -> Self {
        Self { tags, types, value: None }
    }

    pub fn start_value(&mut self, key: &str, is_json: bool, parts: &mut Parts) {
        let lead = if parts.has_arguments { ", " } else { "{" };
        parts.arguments(&format!("{lead}\"{}\": ", escaped(key)));
        let types = match (self.tags.json_open, is_json) {
            ("", _) => self.types.and_then(|types| types.get(key)).copied().unwrap_or(Types::ANY),
            (_, true) => Types::ANY,
            (_, false) => Types::STRING,
        };
        let (form, held) = (Form::Undecided, String::new());
        self.value = Some(Value { types, form, held, is_new: true, owes_newline: false });
    }

    pub fn push(&mut self, character: char, parts: &mut Parts) {
        let Some(value) = &mut self.value else { return };
        let may_be_framing = character == '\n' && self.tags.value_close.starts_with('\n');
        if std::mem::take(&mut value.is_new) && may_be_framing {
            return;
        }
        if std::mem::replace(&mut value.owes_newline, may_be_framing) {
            value.held.push('\n');
        }
        if !may_be_framing {
            value.held.push(character);
        }
        if matches!(value.form, Form::Undecided) {
            if value.types.can_only_be_string(&value.held) {
                value.decide(Form::String, parts);
            } else if value.held.len() > value.most_to_hold() {
                let is_literal = value.held.trim_start().starts_with(['{', '[']);
                value.decide(
                    if is_literal { Form::Literal(Python::default()) } else { Form::String },
                    parts,
                );
            }
        }
        value.release(parts);
    }

    pub fn end_value(&mut self, parts: &mut Parts) {
        let Some(mut value) = self.value.take() else { return };
        if matches!(value.form, Form::Undecided) {
            match value.types.as_json(&value.held) {
                Some(json) => return parts.arguments(&json),
                None => value.decide(Form::String, parts),
            }
        }
        value.release(parts);
        match value.form {
            Form::Literal(mut python) => parts.arguments(&python.finish()),
            _ => parts.arguments("\""),
        }
    }

    pub fn close(mut self, parts: &mut Parts) {
        self.end_value(parts);
        if parts.has_arguments {
            parts.arguments("}");
        }
    }

    /// Sends what there is of the last value, and leaves the JSON open.
    pub fn cut(self, parts: &mut Parts) {
        if let Some(value) = self.value {
            parts.arguments(&value.held);
        }
    }
}

impl Value {
    fn most_to_hold(&self) -> usize {
        if self.types.allows("string") { MAX_HELD_BYTES } else { MAX_CHECKED_BYTES }
    }

    fn decide(&mut self, form: Form, parts: &mut Parts) {
        if matches!(form, Form::String) {
            parts.arguments("\"");
        }
        self.form = form;
    }

    fn release(&mut self, parts: &mut Parts) {
        match &mut self.form {
            Form::Undecided => return,
            Form::String => parts.arguments(&escaped(&self.held)),
            Form::Literal(python) => {
                self.held.chars().for_each(|character| _ = python.push(character));
                parts.arguments(python.json.drain(..).as_str());
            }
        }
        self.held.clear();
    }
}
