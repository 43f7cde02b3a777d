//! Tenants, as far as a scheduler knows them.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};

use serde::{Deserialize, Serialize};

/// A hash of a tenant's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TenantId(pub u64);

/// One tenant's live work, or its spare-capacity work. Flows of one kind share the slots by weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Flow {
    pub is_spare: bool,
    pub tenant: TenantId,
}

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// Above zero.
    pub weight: f64,
    pub max_concurrency: Option<NonZeroU32>,
    pub tokens_per_minute: Option<NonZeroU64>,
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub listed: BTreeMap<TenantId, Rules>,
    /// For each of the others.
    pub unlisted: Rules,
}

impl TenantId {
    /// Its live flow, and the other.
    pub(crate) fn flows(self) -> [Flow; 2] {
        [false, true].map(|is_spare| Flow { is_spare, tenant: self })
    }
}

impl Default for Rules {
    fn default() -> Self {
        Self { weight: 1.0, max_concurrency: None, tokens_per_minute: None }
    }
}

impl Policy {
    pub fn rules(&self, tenant: TenantId) -> Rules {
        self.listed.get(&tenant).copied().unwrap_or(self.unlisted)
    }
}
