//! The `tojson` filter, with the output of Python's `json.dumps`.

use std::fmt::Write as _;

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, Value};

use super::bounds::{MAX_PROMPT_BYTES, too_long};
use super::python::fault;
use super::repr::{self, MAX_DEPTH};

const MAX_INDENT: usize = 64;

pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(MAX_INDENT));
    let separators: Option<Vec<String>> = options.get("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        Some(_) => return Err(fault("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let mut writer = Writer {
        json: String::new(),
        indent,
        comma,
        colon,
        sort_keys: flag("sort_keys")?,
        ensure_ascii: flag("ensure_ascii")?,
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.json)
}

/// With no options.
pub(super) fn plain(value: &serde_json::Value) -> String {
    let options = Kwargs::from_iter(std::iter::empty::<(&str, Value)>());
    tojson(&Value::from(Serde(value)), options).unwrap_or_else(|_| value.to_string())
}

struct Writer<'a> {
    json: String,
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    sort_keys: bool,
    ensure_ascii: bool,
}

impl Writer<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(fault("tojson got a value that holds itself")),
            // An indent makes a deep value hundreds of times its size.
            _ if self.json.len() > MAX_PROMPT_BYTES => return Err(too_long()),
            ValueKind::None => self.json.push_str("null"),
            ValueKind::Bool => write!(self.json, "{}", value.is_true())?,
            ValueKind::Number if value.is_integer() => write!(self.json, "{value}")?,
            ValueKind::Number => {
                let number = repr::float(value.clone().try_into()?);
                self.json.push_str(&number.replace("inf", "Infinity"));
            }
            ValueKind::String => self.string(value.as_str().unwrap_or_default())?,
            ValueKind::Map => self.container(value, ['{', '}'], depth)?,
            ValueKind::Seq | ValueKind::Iterable => self.container(value, ['[', ']'], depth)?,
            kind => return Err(fault(format!("tojson can't write a value that is {kind}"))),
        }
        Ok(())
    }

    fn container(&mut self, value: &Value, brackets: [char; 2], depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.json.push(brackets[0]);
        for (at, item) in items.iter().enumerate() {
            if at > 0 {
                self.json.push_str(self.comma);
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string())?;
                self.json.push_str(self.colon);
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.json.push(brackets[1]);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(width) = self.indent {
            self.json.push('\n');
            self.json.extend(std::iter::repeat_n(' ', width * depth));
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        for character in serde_json::to_string(text).map_err(fault)?.chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    write!(self.json, "\\u{unit:04x}")?;
                }
            } else {
                self.json.push(character);
            }
        }
        Ok(())
    }
}
