//! Arguments between tags, rewritten as JSON. Only the tool's schema tells `3` from `"3"`.

use std::collections::BTreeSet;

use super::json::escaped;
use super::parts::Parts;
use super::python::Python;
use super::types::Types;
use super::{Keys, MAX_HELD_BYTES};
use crate::format::Tags;

/// A list or object this long goes out as it is read. A shorter one waits, so that it can still
/// become a string if it turns out malformed.
const MAX_CHECKED_BYTES: usize = 4096;

pub(super) struct Tagged<'a> {
    tags: &'static Tags,
    types: Option<&'a Keys>,
    /// Those of `types` that the call has.
    given: BTreeSet<&'a str>,
    value: Option<Value>,
}

struct Value {
    types: Types,
    form: Form,
    held: String,
    /// What is still to come of the whitespace that belongs to the opening tag.
    margin: &'static str,
    /// Whitespace that belongs to the closing tag, if that is next.
    owed: String,
}

enum Form {
    Undecided,
    String,
    Literal(Python<'static>),
}

impl<'a> Tagged<'a> {
    pub fn new(tags: &'static Tags, types: Option<&'a Keys>) -> Self {
        Self { tags, types, given: BTreeSet::new(), value: None }
    }

    /// Whether the tool has such a key, and the call has not given it yet.
    pub fn lacks(&self, is_such: impl Fn(&str) -> bool) -> bool {
        let mut keys = self.types.into_iter().flat_map(Keys::keys);
        keys.any(|key| is_such(key) && !self.given.contains(key.as_str()))
    }

    /// Whether a line's end after this key must stand for the end of its tag.
    pub fn is_unclosed_key(&self, key: &str) -> bool {
        self.tags.value_open.ends_with('\n') && self.lacks(|listed| listed == key)
    }

    pub fn start_value(&mut self, key: &str, is_json: bool, parts: &mut Parts) {
        let listed = |key: &str| self.types?.get_key_value(key);
        // What is left of a tag that was spelt in another format's way.
        let bare = key.trim().trim_start_matches("name=").trim_matches(['=', '"', '\'', ' ']);
        let listed = listed(key.trim()).or_else(|| listed(bare));
        self.given.extend(listed.map(|(key, _)| key.as_str()));
        let key = listed.map_or(bare, |(key, _)| key);
        let lead = if parts.has_arguments { ", " } else { "{" };
        parts.arguments(&format!("{lead}\"{}\": ", escaped(key)));
        let types = match (self.tags.json_open, is_json) {
            ("", _) => listed.map_or(Types::ANY, |(_, types)| *types),
            (_, true) => {
                listed.map(|it| *it.1).filter(|it| !it.allows("string")).unwrap_or(Types::ANY)
            }
            (_, false) => Types::STRING,
        };
        let (form, held) = (Form::Undecided, String::new());
        let margin = &self.tags.value_open[self.tags.value_open.trim_end().len()..];
        self.value = Some(Value { types, form, held, margin, owed: String::new() });
    }

    pub fn push(&mut self, character: char, parts: &mut Parts) {
        let Some(value) = &mut self.value else { return };
        if let Some(rest) = std::mem::take(&mut value.margin).strip_prefix(character) {
            value.margin = rest;
            return;
        }
        let close = self.tags.value_close;
        let margin = &close[..close.len() - close.trim_start().len()];
        value.owed.push(character);
        while !margin.starts_with(&value.owed) {
            value.held.push(value.owed.remove(0));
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
                parts.arguments(&python.take());
            }
        }
        self.held.clear();
    }
}
