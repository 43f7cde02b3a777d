use super::json::Json;
use super::object::CallObject;
use super::parts::Parts;
use super::python::Python;
use super::tags::Tagged;

/// Turns what a call's body holds into JSON arguments.
pub(super) enum Reader<'a> {
    Json(Json),
    Object(CallObject),
    Python(Python<'a>),
    Tagged(Tagged<'a>),
}

impl Reader<'_> {
    pub fn json() -> Self {
        Self::Json(Json::default())
    }

    /// Whether the next character is within quotes, where no marker counts.
    pub fn quotes(&self, next: char) -> bool {
        match self {
            Self::Json(json) => json.quotes(next),
            Self::Object(object) => object.quotes(next),
            Self::Python(python) => python.quotes(next),
            Self::Tagged(_) => false,
        }
    }

    pub fn close(self, parts: &mut Parts) {
        match self {
            Self::Json(json) => parts.arguments(&json.finish(false)),
            Self::Object(object) => object.close(parts),
            Self::Python(mut python) => parts.arguments(&python.finish()),
            Self::Tagged(tagged) => tagged.close(parts),
        }
        if !parts.has_arguments {
            parts.arguments("{}");
        }
    }

    /// Ends a call that a limit has cut, and leaves its JSON open.
    pub fn cut(self, parts: &mut Parts) {
        match self {
            Self::Json(json) => parts.arguments(&json.finish(true)),
            Self::Python(_) => {}
            Self::Object(object) => object.cut(parts),
            Self::Tagged(tagged) => tagged.cut(parts),
        }
    }
}
