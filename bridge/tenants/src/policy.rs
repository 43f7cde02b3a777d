//! The rules for each tenant.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::{Arc, OnceLock};

use globset::GlobMatcher;
use inferry_schemas::{ErrorKind, JobError, Tenant};
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use crate::Keys;

/// The default is that of a process with no policy file.
#[derive(Debug, Default)]
pub struct Policy {
    pub listed: BTreeMap<Tenant, Rules>,
    /// For each other tenant by itself, and so for `default`.
    pub unlisted: Rules,
    pub keys: Keys,
    pub(crate) digest: OnceLock<String>,
}

#[derive(Debug)]
pub struct Rules {
    pub weight: f64,
    pub max_concurrency: Option<NonZeroU32>,
    pub tokens_per_minute: Option<NonZeroU64>,
    pub(crate) models: Option<Vec<GlobMatcher>>,
    pub cache_salt: bool,
}

/// The policy that a process holds now. A reload replaces it.
#[derive(Clone, Debug)]
pub struct CurrentPolicy(watch::Receiver<Arc<Policy>>);

impl Default for Rules {
    fn default() -> Self {
        let (max_concurrency, tokens_per_minute, models, cache_salt) = Default::default();
        Self { weight: 1.0, max_concurrency, tokens_per_minute, models, cache_salt }
    }
}

impl Policy {
    pub fn rules(&self, tenant: &Tenant) -> &Rules {
        self.listed.get(tenant).unwrap_or(&self.unlisted)
    }

    pub fn check_model(&self, tenant: &Tenant, model: &str) -> Result<(), JobError> {
        let patterns = self.rules(tenant).models.as_ref();
        if patterns.is_none_or(|patterns| patterns.iter().any(|it| it.is_match(model))) {
            return Ok(());
        }
        let message = format!("the tenant {:?} may not use the model {model:?}", tenant.as_str());
        Err(JobError::new(ErrorKind::ModelNotAllowed, message).with_param("model"))
    }

    pub fn wants_cache_salt(&self) -> bool {
        self.listed.values().chain([&self.unlisted]).any(|rules| rules.cache_salt)
    }

    /// The same for any two files with the same rules, and `none` if there are no rules. Keys don't
    /// count, since workers have no use for them.
    pub fn digest(&self) -> String {
        self.digest.get_or_init(|| self.hash_rules()).clone()
    }

    fn hash_rules(&self) -> String {
        let (mut text, no_rules) = (self.unlisted.describe(), Rules::default().describe());
        for (tenant, rules) in &self.listed {
            if rules.describe() != self.unlisted.describe() {
                text += &format!("\n{tenant}\n{}", rules.describe());
            }
        }
        if text == no_rules { "none".to_owned() } else { hex::encode(&Sha256::digest(text)[..4]) }
    }
}

impl Rules {
    fn describe(&self) -> String {
        let Self { weight, max_concurrency, tokens_per_minute, models, cache_salt } = self;
        let mut models =
            models.as_ref().map(|it| Vec::from_iter(it.iter().map(|it| it.glob().glob())));
        models.iter_mut().for_each(|patterns| patterns.sort_unstable());
        format!("{weight} {max_concurrency:?} {tokens_per_minute:?} {models:?} {cache_salt}")
    }
}

impl CurrentPolicy {
    /// Also returns what replaces it.
    pub fn new(policy: Policy) -> (Self, watch::Sender<Arc<Policy>>) {
        let (sender, receiver) = watch::channel(Arc::new(policy));
        (Self(receiver), sender)
    }

    pub fn get(&self) -> Arc<Policy> {
        Arc::clone(&self.0.borrow())
    }

    /// Waits for a policy that this handle has not seen.
    pub async fn next(&mut self) -> Arc<Policy> {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
        self.get()
    }
}

impl Default for CurrentPolicy {
    fn default() -> Self {
        Self::new(Policy::default()).0
    }
}
