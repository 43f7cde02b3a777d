//! The structural tags that `format` builds, in llguidance's Lark.
//!
//! Its lexer is greedy and never goes back. So fixed text is read a character at a time, and free
//! text is one lexeme together with the marker that ends it.

use regex_syntax::escape;
use serde_json::{Map, Value, json};

use crate::format::{PADDING, Tags};
use crate::split::Types;

const ANYTHING: &str = "(?s:.*)";
const SPACES: &str = r"/[ \t\n]/*";
/// With more around it, the scanner would take `null` for a string.
const MARGIN: &str = r"/[ \t\n]/{0,3}";
/// Through `$ref` and `anyOf`, for one argument's forms.
const MAX_FORMS: usize = 256;
/// Each argument between tags repeats the definitions that it may refer to.
const MAX_BYTES: usize = 16 << 20;

type Object = Map<String, Value>;

/// Like XGrammar, it then reads `oneOf` as `anyOf`.
pub(super) fn with_options(mut schema: Value) -> Value {
    if let Some(keywords) = schema.as_object_mut() {
        keywords.insert("x-guidance".into(), json!({"coerce_one_of": true}));
    }
    schema
}

pub(super) fn choice(choices: &[String]) -> String {
    let quoted = Vec::from_iter(choices.iter().map(|it| json!(it).to_string()));
    format!("start: CHOICE\nCHOICE: {}", quoted.join(" | "))
}

pub(super) fn tag(tag: &str) -> Result<String, String> {
    let tag: Value = serde_json::from_str(tag).map_err(|error| error.to_string())?;
    let mut rules = Rules::default();
    let start = rules.shape(&tag["format"])?;
    Ok(format!("start: {start}\n{}", rules.0))
}

/// Lark's text. Each method adds what it needs, and returns an expression.
#[derive(Default)]
struct Rules(String);

impl Rules {
    fn add(&mut self, kind: &str, body: &str) -> String {
        let name = format!("{kind}{}", self.0.len());
        self.0 += &format!("{name}: {body}\n");
        name
    }

    fn shape(&mut self, shape: &Value) -> Result<String, String> {
        let text = |field: &str| shape[field].as_str().unwrap_or_default();
        let mut each = |field: &str| {
            list(&shape[field]).iter().map(|it| self.shape(it)).collect::<Result<Vec<_>, _>>()
        };
        let body = match text("type") {
            "const_string" => characters(text("value")),
            "regex" if text("pattern") == PADDING => r"/[ \n]/{0,2}".to_owned(),
            "regex" => regex(text("pattern")),
            "sequence" => each("elements")?.join(" "),
            "or" => each("elements")?.join(" | "),
            "optional" => format!("{}?", self.shape(&shape["content"])?),
            "star" => format!("{}*", self.shape(&shape["content"])?),
            "json_schema" if text("style").is_empty() => json_value(shape["json_schema"].clone()),
            "json_schema" => {
                let row = Tags::of_style(text("style")).ok_or("an unknown style of tags")?;
                self.arguments(shape["json_schema"].as_object().ok_or("no schema")?, row)?
            }
            "tag" => {
                let excludes = list(&shape["content"]["excludes"]).iter().filter_map(Value::as_str);
                let free = self.without(excludes.chain([text("end")]));
                format!("{} {}", characters(text("begin")), self.then(&free, text("end")))
            }
            "triggered_tags" => {
                let (tag, trigger) = (&shape["tags"][0], shape["triggers"][0].as_str());
                let free = self.without(trigger.into_iter());
                let opened = self.then(&free, trigger.unwrap_or_default());
                let end = characters(tag["end"].as_str().unwrap_or_default());
                format!("({opened} {} {end})* {free}", self.shape(&tag["content"])?)
            }
            other => return Err(format!("a {other} in a structural tag")),
        };
        Ok(self.add("rule", &body))
    }

    /// A lexeme for any text that has none of these in it.
    fn without<'a>(&mut self, markers: impl Iterator<Item = &'a str>) -> String {
        let markers = Vec::from_iter(markers.map(escape)).join("|");
        let marked = regex(&format!("{ANYTHING}({markers}){ANYTHING}"));
        self.add("TEXT", &format!("{} & ~{marked}", regex(ANYTHING)))
    }

    fn then(&mut self, lexeme: &str, marker: &str) -> String {
        self.add("TEXT", &format!("({lexeme}) {}", json!(marker)))
    }

    /// An object's members as tags, in the schema's order.
    fn arguments(&mut self, root: &Object, row: &Tags) -> Result<String, String> {
        let required = root.get("required").map_or(&[][..], list);
        let mut parts = vec![SPACES.to_owned()];
        for (name, schema) in
            root.get("properties").and_then(Value::as_object).into_iter().flatten()
        {
            let (mut forms, mut pending, mut visits) = (Vec::new(), vec![schema], 0..MAX_FORMS);
            while let Some(schema) = pending.pop() {
                visits.next().filter(|_| self.0.len() < MAX_BYTES).ok_or("too large a schema")?;
                let target = schema["$ref"].as_str().and_then(|path| Types::resolve(path, root));
                let others = list(&schema["anyOf"]).iter().chain(list(&schema["oneOf"]));
                let count = pending.len();
                pending.extend(others.chain(target));
                if schema["type"] == "string" && schema["format"].is_string() {
                    return Err("a string's `format` between tags".to_owned());
                } else if pending.len() == count {
                    forms.extend(self.values(schema, root, row));
                }
            }
            let (key, forms) = (characters(&[row.key_open, name].concat()), forms.join(" | "));
            let argument = self.add("rule", &format!("{key} ({forms}) {SPACES}"));
            parts.push(if required.iter().any(|it| it == name) {
                argument
            } else {
                argument + "?"
            });
        }
        Ok(parts.join(" "))
    }

    /// The ways to write one value, each from the end of its key to the end of its closing tag.
    fn values(&mut self, schema: &Value, root: &Object, row: &Tags) -> Vec<String> {
        let opening = |marker: &str| {
            Vec::from_iter(marker.split('\n').map(characters)).join(&format!(" {SPACES} "))
        };
        let json_open = if row.json_open.is_empty() { row.value_open } else { row.json_open };
        let close = row.value_close.trim_start();
        let edge = if close == row.value_close { "" } else { r"\n?" };
        let listed = Vec::from_iter(list(&schema["enum"]).iter().chain(schema.get("const")));
        let types = Vec::from_iter(list(&schema["type"]).iter().chain([&schema["type"]]));
        let is_string = types.iter().any(|it| *it == "string")
            || listed.iter().any(|it| it.is_string())
            || (listed.is_empty() && schema["type"].is_null());

        let mut forms = Vec::new();
        if is_string {
            let words = Vec::from_iter(listed.iter().filter_map(|it| it.as_str()).map(escape));
            let (least, most) =
                (schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64());
            let most = most.map_or(String::new(), |it| it.to_string());
            // Or the newlines around the value would count toward its length.
            let character = if least == 0 || edge.is_empty() { "(?s:.)" } else { r"[^\n]" };
            let more = format!(r"{character}{{{least}}}(?s:.*)");
            let patterns = [
                Some(format!("(?s:.){{0,{most}}}")),
                Some(more),
                (!words.is_empty()).then(|| words.join("|")),
                schema["pattern"]
                    .as_str()
                    .map(|it| it.trim_start_matches('^').trim_end_matches('$').to_owned()),
            ];
            let patterns =
                patterns.iter().flatten().map(|it| regex(&format!("{edge}({it}){edge}")));
            let all =
                Vec::from_iter(patterns.chain([self.without([close].into_iter())])).join(" & ");
            forms.push(format!("{} {}", opening(row.value_open), self.then(&all, close)));
        }
        if !is_string || types.len() > 2 || listed.iter().any(|it| !it.is_string()) {
            let mut schema = schema.as_object().cloned().unwrap_or_default();
            let definitions =
                root.iter().filter(|(key, _)| matches!(&***key, "$defs" | "definitions"));
            schema.extend(definitions.map(|(key, value)| (key.clone(), value.clone())));
            let value = self.add("rule", &json_value(schema.into()));
            forms.push(format!(
                "{} {MARGIN} {value} {MARGIN} {}",
                opening(json_open),
                characters(close)
            ));
        }
        forms
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn json_value(schema: Value) -> String {
    format!("%json {}", with_options(schema))
}

fn regex(pattern: &str) -> String {
    format!("/{}/", llguidance::regex_to_lark(pattern, ""))
}

fn characters(text: &str) -> String {
    match text {
        "" => r#""""#.to_owned(),
        _ => Vec::from_iter(text.chars().map(|it| json!(it).to_string())).join(" "),
    }
}
