use serde_json::{Map, Value};

use super::Keys;
use super::python::Python;

/// The most schemas to look at for one argument.
const MAX_SCHEMAS: usize = 64;
/// The most bytes of references to follow for one argument. All of a tool's may share one chain.
const MAX_FOLLOWED_BYTES: usize = 4096;
/// No padded `false` or `null` is longer.
const MAX_KEYWORD_BYTES: usize = 16;

/// The JSON types that an argument may have, one bit each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Types(u8);

impl Types {
    pub const NAMES: [&str; 7] =
        ["string", "null", "boolean", "integer", "number", "array", "object"];
    pub(super) const STRING: Self = Self(1);
    const STRING_OR_KEYWORD: Self = Self(0b111);
    pub(super) const ANY: Self = Self(0b111_1111);

    /// `root` is the tool's whole schema, for references.
    pub fn of(schema: &Value, root: &Map<String, Value>) -> Self {
        let (mut bits, mut unread) = (0, vec![schema]);
        let (mut followed, mut followed_bytes) = (Vec::new(), 0);
        for _ in 0..MAX_SCHEMAS {
            let Some(schema) = unread.pop() else { break };
            let list = |key| match schema.get(key) {
                Some(Value::Array(items)) => items.as_slice(),
                other => other.map(std::slice::from_ref).unwrap_or_default(),
            };
            let names = list("type").iter().take(MAX_SCHEMAS).filter_map(Value::as_str);
            let values = list("enum").iter().take(MAX_SCHEMAS).chain(schema.get("const"));
            let nullable = (schema["nullable"] == true).then_some("null");
            let is_object = schema["type"].is_null() && schema["properties"].is_object();
            let implied = nullable.into_iter().chain(is_object.then_some("object"));
            let implied = implied.chain(values.map(type_name)).map(bit);
            bits = names.map(bit).chain(implied).fold(bits, |bits, bit| bits | bit);
            unread.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(list).take(MAX_SCHEMAS));
            if let Some(path) = schema["$ref"].as_str()
                && followed_bytes + path.len() <= MAX_FOLLOWED_BYTES
                && !followed.contains(&path)
            {
                followed.push(path);
                followed_bytes += path.len();
                unread.extend(Self::resolve(path, root));
            }
        }
        if bits == 0 { Self::ANY } else { Self(bits) }
    }

    /// Those of each of a tool's arguments.
    pub fn of_properties(root: &Map<String, Value>) -> Keys {
        let properties = root.get("properties").and_then(Value::as_object).into_iter().flatten();
        properties.map(|(name, schema)| (name.clone(), Self::of(schema, root))).collect()
    }

    pub(super) fn allows(self, name: &str) -> bool {
        self.0 & bit(name) != 0
    }

    pub fn are_containers(self) -> bool {
        self.0 & !(bit("array") | bit("object")) == 0
    }

    /// The schema that a reference such as `#/$defs/Port` names.
    pub fn resolve<'a>(reference: &str, root: &'a Map<String, Value>) -> Option<&'a Value> {
        let path = reference.strip_prefix("#/")?;
        let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        root.get(first)?.pointer(rest)
    }

    /// Whether a value that starts like this is a string, whatever follows.
    pub(super) fn can_only_be_string(self, start: &str) -> bool {
        let first = start.chars().next().unwrap_or(' ');
        let is_no_literal = !first.is_whitespace() && !"{[(-+.0123456789\"'".contains(first);
        let has_no_literal = self.0 & !Self::STRING_OR_KEYWORD.0 == 0;
        self == Self::STRING
            || (start.len() > MAX_KEYWORD_BYTES && (is_no_literal || has_no_literal))
    }

    /// The value as JSON, unless it is a string. Templates write JSON or Python.
    pub(super) fn as_json(self, text: &str) -> Option<String> {
        let parse = |json: String| Some((serde_json::from_str::<Value>(&json).ok()?, json));
        let text = text.trim();
        if text.is_empty() {
            return (!self.allows("string")).then(|| "null".to_owned());
        }
        let (value, json) = parse(text.to_owned()).or_else(|| {
            let is_python =
                text.starts_with(['{', '[']) || ["True", "False", "None"].contains(&text);
            is_python.then(|| parse(Python::literal(text)))?
        })?;
        let name = type_name(&value);
        let fits = self.allows(name) || (name == "integer" && self.allows("number"));
        (!self.allows("string") || (fits && !value.is_string())).then_some(json)
    }
}

fn bit(name: &str) -> u8 {
    Types::NAMES.iter().position(|known| *known == name).map_or(0, |at| 1 << at)
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::String(_) => "string",
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
