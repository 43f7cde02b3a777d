//! A call that is one JSON object, with its members in any order.
//!
//! With no `arguments` member, the other members are the arguments, except `"type": "function"` and
//! Mistral's `id`.

use super::json::{Json, Nesting};
use super::parts::Parts;
use super::{MAX_HELD_BYTES, MAX_NAME_BYTES};
use crate::format::Object;

const ARGUMENT_KEYS: [&str; 3] = ["\"arguments\"", "\"parameters\"", "\"args\""];

pub(super) enum Progress {
    Reading,
    Named(String),
    Closed,
    Broken,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Expect {
    #[default]
    Brace,
    Key,
    Colon,
    Value,
}

#[derive(Default)]
pub(super) struct CallObject {
    /// The format's own, beside the usual ones.
    keys: [&'static str; 2],
    expect: Expect,
    /// Set while the member's value is an object of arguments.
    json: Option<Json>,
    nesting: Nesting,
    key: String,
    /// What has not been sent of the member's value.
    value: String,
    /// The member's value is the arguments, and goes out as it is read.
    streams: bool,
    is_named: bool,
    /// Arguments that are whole, and wait for the name.
    early_arguments: String,
    /// Other members, which are the arguments if the call has none.
    loose: String,
    /// The value of a member `id`, which is one of those unless it is the call's own.
    id: Option<String>,
    id_is_framing: bool,
}

impl CallObject {
    pub fn new(format: &Object, writes_ids: bool) -> Self {
        Self { keys: format.keys, id_is_framing: writes_ids, ..Self::default() }
    }

    pub fn quotes(&self, next: char) -> bool {
        self.json.as_ref().map_or(self.nesting.in_string(), |json| json.quotes(next))
    }

    pub fn push(&mut self, character: char, parts: &mut Parts) -> Progress {
        let is_outside = self.nesting.is_outside() && self.json.is_none();
        let has_value = self.streams || !self.value.is_empty();
        match (self.expect, character) {
            (Expect::Value, ',' | '}') if is_outside && has_value => {
                let progress = self.end_member(parts);
                return if character == '}' { Progress::Closed } else { progress };
            }
            _ if is_outside && !has_value && character.is_whitespace() => {}
            (Expect::Brace, '{') => self.expect = Expect::Key,
            (Expect::Key, ',') if is_outside => {}
            (Expect::Key | Expect::Value, '}') if is_outside => return Progress::Closed,
            (Expect::Key, _)
                if (character == '"' || !is_outside) && self.key.len() < MAX_NAME_BYTES =>
            {
                self.key.push(character);
                if self.nesting.push(character) {
                    self.expect = Expect::Colon;
                }
            }
            (Expect::Colon, ':') => self.expect = Expect::Value,
            (Expect::Value, '<') if !self.is_named && !self.quotes('<') => return Progress::Broken,
            (Expect::Value, _) => return self.read_value(character, parts),
            _ => return Progress::Broken,
        }
        Progress::Reading
    }

    /// Sends the arguments that came before the name.
    pub fn release(&mut self, parts: &mut Parts) {
        parts.arguments(&std::mem::take(&mut self.early_arguments));
    }

    pub fn close(mut self, parts: &mut Parts) {
        self.value.extend(self.json.take().map(|json| json.finish(false)));
        if self.streams {
            parts.arguments(self.value.drain(..).as_str());
        }
        self.end_member(parts);
        if let Some(id) = self.id.take().filter(|_| !self.id_is_framing) {
            self.add_loose("\"id\"", &id);
        }
        if !parts.has_arguments && !self.loose.is_empty() {
            parts.arguments(&format!("{{{}}}", self.loose));
        }
    }

    /// Sends what is held of the arguments, as it is.
    pub fn cut(mut self, parts: &mut Parts) {
        self.value.extend(self.json.take().map(|json| json.finish(true)));
        if self.holds_arguments() {
            parts.arguments(&self.value);
        }
    }

    fn read_value(&mut self, character: char, parts: &mut Parts) -> Progress {
        let is_full = self.value.len() + self.loose.len() >= MAX_HELD_BYTES;
        if self.holds_arguments() && !self.streams {
            let opens = self.value.is_empty() && matches!(character, '{' | '[');
            self.streams = self.is_named && !parts.has_arguments && (is_full || opens);
            if opens {
                self.json = Some(Json::default());
            }
        }
        if is_full && !self.streams {
            return Progress::Broken;
        }
        let is_over = if let Some(json) = &mut self.json {
            let is_over = json.push(character);
            self.value.push_str(json.ready.drain(..).as_str());
            is_over
        } else {
            self.value.push(character);
            self.nesting.push(character)
        };
        if self.streams {
            parts.arguments(self.value.drain(..).as_str());
        }
        if is_over { self.end_member(parts) } else { Progress::Reading }
    }

    fn holds_arguments(&self) -> bool {
        self.key == self.keys[1] || ARGUMENT_KEYS.contains(&self.key.as_str())
    }

    fn end_member(&mut self, parts: &mut Parts) -> Progress {
        let holds_arguments = self.holds_arguments();
        let (key, value) = (std::mem::take(&mut self.key), std::mem::take(&mut self.value));
        (self.expect, self.streams, self.json) = (Expect::Key, false, None);
        let string = serde_json::from_str::<String>(&value);
        if (key == self.keys[0] || key == "\"name\"") && !self.is_named {
            self.is_named = true;
            return string.map_or(Progress::Broken, Progress::Named);
        }
        self.id_is_framing |= holds_arguments;
        if holds_arguments && value.trim() != "null" {
            // Some models write the arguments as OpenAI's API does, as JSON within a string.
            self.early_arguments = string.unwrap_or(value);
            if self.is_named && !parts.has_arguments {
                self.release(parts);
            }
        } else if !holds_arguments && !value.is_empty() {
            match (key.as_str(), string.as_deref()) {
                ("\"type\"", Ok("function")) => {}
                ("\"id\"", _) => self.id = Some(value),
                _ => self.add_loose(&key, &value),
            }
        }
        Progress::Reading
    }

    fn add_loose(&mut self, key: &str, value: &str) {
        let comma = if self.loose.is_empty() { "" } else { ", " };
        self.loose.extend([comma, key, ": ", value]);
    }
}
