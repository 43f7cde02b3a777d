use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(expecting = "an object with a role and content")]
#[non_exhaustive]
pub struct Message {
    /// `system`, `developer`, `user`, `assistant` or `tool`.
    pub role: String,
    /// Only an assistant's may be unset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<Content>,
    /// Every other field, such as `name` or `tool_calls`. The chat template sees them.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Message {
    /// A turn of plain text.
    pub fn new(role: impl Into<String>, text: impl Into<String>) -> Self {
        Self { role: role.into(), content: Some(Content::Text(text.into())), other: Map::new() }
    }

    /// A `system` turn.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new("system", text)
    }

    /// A `user` turn.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new("user", text)
    }

    /// An `assistant` turn.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new("assistant", text)
    }
}

/// What a message says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "expected a string or a list of content parts")]
#[non_exhaustive]
pub enum Content {
    /// Plain text.
    Text(String),
    /// OpenAI's parts, such as `{"type": "text", "text": "…"}`.
    Parts(Vec<Map<String, Value>>),
}
