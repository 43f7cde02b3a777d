//! Whose job a message is, and what the policy says of that.

use async_nats::{HeaderMap, Message};
use inferry_schemas::{Job, JobError, Tenant};
use inferry_text::invalid;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::bus::header;
use crate::job::Runner;
use crate::reply::OTHER_ACCOUNT;

/// The server sets it on a request that comes from another account.
const REQUEST_INFO: &str = "Nats-Request-Info";

/// A tenant that may use this worker's model.
#[derive(Clone)]
pub(crate) struct Owner {
    pub tenant: Tenant,
    has_salt: bool,
}

#[derive(Deserialize)]
struct RequestInfo {
    acc: Tenant,
}

impl Owner {
    pub fn admit(runner: &Runner, tenant: Tenant) -> Result<Self, JobError> {
        let policy = runner.policy.get();
        // An answer that began under an alias goes on under the model's own name.
        if runner.model.names().all(|name| policy.check_model(&tenant, name).is_err()) {
            policy.check_model(&tenant, runner.model.name())?;
        }
        Ok(Self { has_salt: policy.rules(&tenant).cache_salt, tenant })
    }

    /// What keeps a job's prompts apart from all others in an engine's cache. The job's own salt is
    /// hashed with the tenant's name, which has no NUL, so no salt leads to another tenant's prompts.
    pub fn cache_salt(&self, job: &Job) -> Option<String> {
        let Some(own) = &job.cache_salt else {
            return self.has_salt.then(|| self.tenant.to_string());
        };
        let hash = Sha256::digest(format!("{}\0{own}", self.tenant));
        Some(hash.iter().map(|byte| format!("{byte:02x}")).collect())
    }
}

pub(crate) fn is_from_other_account(message: &Message) -> bool {
    header(message, REQUEST_INFO).is_some()
        || message.reply.as_ref().is_some_and(|it| it.starts_with(OTHER_ACCOUNT))
}

/// The caller's account, or within the fleet's own account the tenant that it names.
pub(crate) fn tenant(message: &Message) -> Result<Tenant, JobError> {
    let unclear = |problem: &str| invalid(REQUEST_INFO, problem);
    let mut info = None;
    for (name, values) in message.headers.iter().flat_map(HeaderMap::iter) {
        let (name, values) = (name.as_ref(), values.iter().map(|value| value.as_str()));
        // A server finds the header by searching the bytes, and such a twin can mislead it.
        let is_twin = |text: &str| text.contains(REQUEST_INFO);
        if name == REQUEST_INFO {
            // Server 2.9 lets a caller's second copy through, ahead of its own.
            info = values.clone().next_back();
        }
        if (name != REQUEST_INFO && is_twin(name)) || values.clone().any(is_twin) {
            return Err(unclear("must not be named in another header"));
        }
    }
    match info {
        Some(info) => match serde_json::from_str(info) {
            Ok(RequestInfo { acc }) => Ok(acc),
            Err(_) => Err(unclear("names no account that could be a tenant")),
        },
        None if message.reply.as_ref().is_some_and(|it| it.starts_with(OTHER_ACCOUNT)) => {
            Err(unclear("is missing from a request of another account"))
        }
        None => header(message, Tenant::HEADER)
            .map(|name| name.parse().map_err(|error| invalid(Tenant::HEADER, format!("{error}"))))
            .unwrap_or_else(|| Ok(Tenant::default())),
    }
}
