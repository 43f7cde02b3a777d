use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

/// A JSON Schema.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "expected a JSON Schema: an object, or a string holding one")]
#[non_exhaustive]
pub enum JsonSchema {
    /// The schema itself.
    Object(Map<String, Value>),
    /// The schema as JSON text.
    Text(String),
}

/// OpenAI's `response_format`.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(expecting = "an object whose type is text, json_object or json_schema")]
#[non_exhaustive]
pub struct ResponseFormat {
    /// `text`, which is no constraint, `json_object` or `json_schema`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The schema, for the type `json_schema`.
    pub json_schema: Option<NamedSchema>,
    /// Every other field.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl ResponseFormat {
    /// Any JSON object.
    pub fn json_object() -> Self {
        Self { kind: "json_object".to_owned(), json_schema: None, other: Map::new() }
    }

    /// JSON that fits a schema.
    pub fn json_schema(schema: JsonSchema) -> Self {
        let json_schema = Some(NamedSchema { schema, other: Map::new() });
        Self { kind: "json_schema".to_owned(), json_schema, other: Map::new() }
    }
}

/// The `json_schema` of a `response_format`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(expecting = "an object with a schema")]
#[non_exhaustive]
pub struct NamedSchema {
    /// The schema, which is enforced whatever `strict` says. Unset, it is any JSON object.
    #[serde(default = "any_object", deserialize_with = "or_any_object")]
    pub schema: JsonSchema,
    /// `name`, `description` and `strict`, which have no effect.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

fn any_object() -> JsonSchema {
    JsonSchema::Object(Map::from_iter([("type".to_owned(), "object".into())]))
}

fn or_any_object<'de, D: Deserializer<'de>>(field: D) -> Result<JsonSchema, D::Error> {
    Ok(Option::deserialize(field)?.unwrap_or_else(any_object))
}

/// vLLM's `structured_outputs`. Set exactly one field.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(expecting = "an object with one of json, json_object, regex, choice and grammar")]
#[non_exhaustive]
pub struct StructuredOutputs {
    /// JSON that fits this schema.
    pub json: Option<JsonSchema>,
    /// Any JSON object.
    pub json_object: Option<bool>,
    /// Text that matches this regular expression.
    pub regex: Option<String>,
    /// One of these strings.
    pub choice: Option<Vec<String>>,
    /// Text that fits this grammar.
    pub grammar: Option<String>,
    /// vLLM's other options, which a worker refuses.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}
