//! Who may ask: API keys, and for browsers CORS.

use hyper::HeaderMap;
use hyper::header::{self, HeaderValue};
use inferry_api::http_error;
use inferry_client::schemas::JobError;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::Config;

pub(crate) struct Access {
    /// Hashes, so that a comparison does not even tell a key's length.
    keys: Vec<[u8; 32]>,
    origins: Vec<String>,
}

impl Access {
    pub fn new(config: &Config) -> Self {
        Self {
            keys: config.api_keys.iter().map(|key| Sha256::digest(key).into()).collect(),
            origins: config.cors_origins.clone(),
        }
    }

    /// Either header will do: agents fill one of them with a placeholder.
    pub fn check_key(&self, headers: &HeaderMap) -> Result<(), JobError> {
        if self.keys.is_empty() {
            return Ok(());
        }
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"Bearer ").then(|| key.trim_ascii())
        });
        let offered = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        let mut is_known = Choice::from(0);
        for hash in offered.map(Sha256::digest) {
            self.keys.iter().for_each(|key| is_known |= key.ct_eq(hash.as_slice()));
        }
        let advice = "no valid API key: send `Authorization: Bearer KEY` or `x-api-key: KEY`";
        bool::from(is_known).then_some(()).ok_or_else(|| http_error(401, "invalid_api_key", advice))
    }

    /// The CORS headers of the response to a request with these headers.
    pub fn cors(&self, request: &HeaderMap) -> HeaderMap {
        let mut cors = HeaderMap::new();
        if self.origins.is_empty() {
            return cors;
        }
        let fixed = HeaderValue::from_static;
        cors.insert(header::VARY, fixed("origin"));
        let allowed = request.get(header::ORIGIN).and_then(|origin| {
            self.origins.iter().find_map(|allowed| match allowed.as_str() {
                "*" => Some(fixed("*")),
                _ => allowed
                    .as_bytes()
                    .eq_ignore_ascii_case(origin.as_bytes())
                    .then(|| origin.clone()),
            })
        });
        let Some(origin) = allowed else { return cors };
        cors.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        let exposed = "x-request-id, request-id, retry-after, retry-after-ms";
        cors.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, fixed(exposed));
        if request.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD) {
            cors.insert(header::ACCESS_CONTROL_ALLOW_METHODS, fixed("GET, POST"));
            cors.insert(header::ACCESS_CONTROL_MAX_AGE, fixed("600"));
            if let Some(asked) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
                cors.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
            }
        }
        cors
    }
}
