//! Who may ask: API keys, and for browsers CORS.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hyper::HeaderMap;
use hyper::header::{self, HeaderValue};
use inferry_api::http_error;
use inferry_client::schemas::{JobError, Tenant};
use inferry_tenants::{KeyHash, Keys, Policy};

use crate::Config;

pub(crate) struct Access {
    /// Those of `--api-key`.
    keys: Keys,
    /// A policy that has lost its last key must not open the gateway to all.
    needs_key: AtomicBool,
    origins: Vec<String>,
}

impl Access {
    pub fn new(config: &Config) -> Self {
        let keys =
            Keys::from_iter(config.api_keys.iter().map(|it| (KeyHash::of(it), Tenant::default())));
        let needs_key = !(keys.is_empty() && config.policy.get().keys.is_empty());
        Self { keys, needs_key: needs_key.into(), origins: config.cors_origins.clone() }
    }

    /// The tenant of the request's key. Either header will do: agents fill one with a placeholder.
    pub fn tenant(&self, policy: &Policy, headers: &HeaderMap) -> Result<Tenant, JobError> {
        if !policy.keys.is_empty() {
            self.needs_key.store(true, Relaxed);
        } else if !self.needs_key.load(Relaxed) {
            return Ok(Tenant::default());
        }
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"Bearer ").then(|| key.trim_ascii())
        });
        let offered = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        let owner = |key| policy.keys.tenant_of(key).or(self.keys.tenant_of(key)).cloned();
        let advice = "no valid API key: send `Authorization: Bearer KEY` or `x-api-key: KEY`";
        offered
            .map(KeyHash::of)
            .find_map(owner)
            .ok_or_else(|| http_error(401, "invalid_api_key", advice))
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
            cors.insert(header::ACCESS_CONTROL_ALLOW_METHODS, fixed("GET, POST, DELETE"));
            cors.insert(header::ACCESS_CONTROL_MAX_AGE, fixed("600"));
            if let Some(asked) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
                cors.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
            }
        }
        cors
    }
}
