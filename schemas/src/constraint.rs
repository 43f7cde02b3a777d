use serde::{Deserialize, Serialize};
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(
    tag = "type",
    rename_all = "snake_case",
    expecting = "an object whose type is text, json_object or json_schema"
)]
#[non_exhaustive]
pub enum ResponseFormat {
    /// No constraint.
    Text,
    /// Any JSON object.
    JsonObject,
    /// JSON that fits a schema.
    JsonSchema {
        /// The schema and its name.
        json_schema: NamedSchema,
    },
}

/// The `json_schema` of a `response_format`. The schema is enforced whatever `strict` says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(expecting = "an object with a schema")]
#[non_exhaustive]
pub struct NamedSchema {
    /// A label with no effect on the answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The schema.
    pub schema: JsonSchema,
}

impl From<JsonSchema> for NamedSchema {
    fn from(schema: JsonSchema) -> Self {
        Self { name: None, schema }
    }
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
