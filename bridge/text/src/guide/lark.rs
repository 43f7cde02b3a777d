//! The structural tags that `format` builds, in llguidance's Lark.
//!
//! Its lexer is greedy and never goes back. So fixed text is read a character at a time, and free
//! text is one lexeme together with the marker that ends it.

use regex_syntax::escape;
use serde_json::{Value, json};

use crate::format::PADDING;

const ANYTHING: &str = "(?s:.*)";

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
            "json_schema" => json_value(shape["json_schema"].clone()),
            "tag" => {
                let excludes = list(&shape["content"]["excludes"]).iter().filter_map(Value::as_str);
                // The scanner ends it at the marker, with or without the whitespace before that.
                let mut free = self.without(excludes.chain([text("end").trim_start()]));
                if let Some(pattern) = shape["content"]["pattern"].as_str() {
                    free = format!("{free} & {}", regex(pattern));
                }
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
