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
    Stored(Stored),
    Health,
    Ready,
    Unknown,
}

/// The routes of what is kept in JetStream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stored {
    Files,
    File,
    FileContent,
    Batches,
    Batch,
    CancelBatch,
}

const GET: &str = "GET, HEAD";
const POST: &str = "POST";

/// Each with its methods, as an `Allow` header lists them.
const PATHS: [(&str, &str, Route); 19] = [
    ("/v1/chat/completions", POST, Route::Chat),
    ("/v1/completions", POST, Route::Completion),
    ("/v1/responses", POST, Route::Responses),
    ("/v1/embeddings", POST, Route::Embeddings),
    ("/v1/messages", POST, Route::Messages),
    ("/v1/messages/count_tokens", POST, Route::CountTokens),
    ("/tokenize", POST, Route::Tokenize),
    ("/detokenize", POST, Route::Detokenize),
    ("/tokenizer_info", GET, Route::TokenizerInfo),
    ("/v1/models", GET, Route::Models),
    ("/v1/models/{id}", GET, Route::Model),
    ("/v1/files", "GET, HEAD, POST", Route::Stored(Stored::Files)),
    ("/v1/files/{id}", "GET, HEAD, DELETE", Route::Stored(Stored::File)),
    ("/v1/files/{id}/content", GET, Route::Stored(Stored::FileContent)),
    ("/v1/batches", "GET, HEAD, POST", Route::Stored(Stored::Batches)),
    ("/v1/batches/{id}", GET, Route::Stored(Stored::Batch)),
    ("/v1/batches/{id}/cancel", POST, Route::Stored(Stored::CancelBatch)),
    ("/health", GET, Route::Health),
    ("/ready", GET, Route::Ready),
];

impl Route {
    pub fn of(path: &str) -> Self {
        let path = path.strip_suffix('/').unwrap_or(path);
        let fits = |own: &str| {
            let mut words = path.split('/');
            own.split('/').all(|own| words.next().is_some_and(|word| own == word || own == "{id}"))
                && words.next().is_none()
        };
        match PATHS.iter().find(|(own, ..)| fits(own)) {
            Some((.., route)) => *route,
            None if path.starts_with(MODEL_PREFIX) => Self::Model,
            None => Self::Unknown,
        }
    }

    /// A name that holds none of a caller's text.
    pub fn name(self) -> &'static str {
        PATHS.iter().find(|(.., route)| *route == self).map_or("unknown", |(path, ..)| path)
    }

    pub fn methods(self) -> &'static str {
        PATHS.iter().find(|(.., route)| *route == self).map_or("", |(_, methods, _)| methods)
    }

    pub fn takes(self, method: &Method) -> bool {
        self.methods().split(", ").any(|own| own == method)
    }
}

/// The `{id}` of a model's path. A name's slashes may be escaped or not.
pub(crate) fn model_in_path(path: &str) -> String {
    unescape(path.strip_prefix(MODEL_PREFIX).unwrap_or_default())
}

/// The `{id}` of a file's or a batch's path.
pub(crate) fn id_in_path(path: &str) -> String {
    unescape(path.split('/').nth(3).unwrap_or_default())
}

pub(crate) fn in_query(query: Option<&str>, name: &str) -> Option<String> {
    let escaped = query?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
    Some(unescape(&escaped.replace('+', " ")))
}

fn unescape(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}
