//! The paths that the gateway serves.

use hyper::Method;

const MODEL_PREFIX: &str = "/v1/models/";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Chat,
    Completion,
    Responses,
    Embeddings,
    Messages,
    CountTokens,
    Tokenize,
    Detokenize,
    TokenizerInfo,
    Models,
    Model,
    Health,
    Ready,
    Unknown,
}

const PATHS: [(&str, Route); 13] = [
    ("/v1/chat/completions", Route::Chat),
    ("/v1/completions", Route::Completion),
    ("/v1/responses", Route::Responses),
    ("/v1/embeddings", Route::Embeddings),
    ("/v1/messages", Route::Messages),
    ("/v1/messages/count_tokens", Route::CountTokens),
    ("/tokenize", Route::Tokenize),
    ("/detokenize", Route::Detokenize),
    ("/tokenizer_info", Route::TokenizerInfo),
    ("/v1/models", Route::Models),
    ("/v1/models/{id}", Route::Model),
    ("/health", Route::Health),
    ("/ready", Route::Ready),
];

impl Route {
    pub fn of(path: &str) -> Self {
        let path = path.strip_suffix('/').unwrap_or(path);
        match PATHS.iter().find(|(own, _)| *own == path) {
            Some((_, route)) => *route,
            None if path.starts_with(MODEL_PREFIX) => Self::Model,
            None => Self::Unknown,
        }
    }

    /// A name that holds none of a caller's text.
    pub fn name(self) -> &'static str {
        PATHS.iter().find(|(_, route)| *route == self).map_or("unknown", |(path, _)| path)
    }

    pub fn method(self) -> Method {
        match self {
            Self::TokenizerInfo | Self::Models | Self::Model | Self::Health | Self::Ready => {
                Method::GET
            }
            _ => Method::POST,
        }
    }
}

/// The `{id}` of a path. A name's slashes may be escaped or not.
pub(crate) fn model_in_path(path: &str) -> String {
    unescape(path.strip_prefix(MODEL_PREFIX).unwrap_or_default())
}

pub(crate) fn model_in_query(query: Option<&str>) -> Option<String> {
    let escaped = query?.split('&').find_map(|pair| pair.strip_prefix("model="))?;
    Some(unescape(&escaped.replace('+', " ")))
}

fn unescape(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}
