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

    /// A turn of several parts, such as text and images.
    pub fn with_parts(
        role: impl Into<String>,
        parts: impl IntoIterator<Item = ContentPart>,
    ) -> Self {
        let content = Content::Parts(parts.into_iter().map(Map::from).collect());
        Self { role: role.into(), content: Some(content), other: Map::new() }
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

/// One of [`Content::Parts`]. A message holds its parts as JSON, so that it can hold any kind.
///
/// ```
/// use inferry_schemas::{ContentPart, ImageUrl, Message};
///
/// let image = ImageUrl::from_base64("image/png", "iVBORw0KGgo=");
/// let parts = [ContentPart::ImageUrl(image), ContentPart::Text("What is this?".into())];
/// let message = Message::with_parts("user", parts);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContentPart {
    /// `{"type": "text", "text": "…"}`.
    Text(String),
    /// `{"type": "image_url", "image_url": {"url": "…"}}`.
    ImageUrl(ImageUrl),
}

impl From<ContentPart> for Map<String, Value> {
    fn from(part: ContentPart) -> Self {
        let (kind, value) = match part {
            ContentPart::Text(text) => ("text", text.into()),
            ContentPart::ImageUrl(ImageUrl { url, detail }) => {
                let mut image = Map::from_iter([("url".to_owned(), url.into())]);
                image.extend(detail.map(|detail| ("detail".to_owned(), detail.into())));
                (ImageUrl::TYPE, Value::Object(image))
            }
        };
        Self::from_iter([("type".to_owned(), kind.into()), (kind.to_owned(), value)])
    }
}

/// The `image_url` of a content part.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageUrl {
    /// A worker takes only a `data:` URL.
    pub url: String,
    /// OpenAI's `auto`, `low` or `high`.
    pub detail: Option<String>,
}

impl ImageUrl {
    /// The `type` of such a part, and the name of its other field.
    pub const TYPE: &str = "image_url";

    /// The image at this URL.
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), detail: None }
    }

    /// A `data:` URL, for an image that is in base64 already.
    pub fn from_base64(media_type: &str, base64: &str) -> Self {
        Self::new(format!("data:{media_type};base64,{base64}"))
    }

    /// The URL in a part, with no copy. `None` for a part of another type, or with no URL.
    pub fn url_in(part: &Map<String, Value>) -> Option<&str> {
        (part.get("type")? == Self::TYPE).then_some(())?;
        part.get(Self::TYPE)?.get("url")?.as_str()
    }
}
