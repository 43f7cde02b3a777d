use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use serde_with::{DeserializeFromStr, SerializeDisplay};

const DEFAULT: &str = "default";

/// The name of a team or an application that shares a fleet with others. A clone is cheap.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr,
)]
pub struct Tenant(Arc<str>);

/// A name that a header could not carry unchanged.
#[derive(Debug, thiserror::Error)]
#[error(
    "a tenant's name has 1 to {} bytes, no control characters, and no space at either end",
    Tenant::MAX_BYTES
)]
#[non_exhaustive]
pub struct InvalidTenant;

impl Tenant {
    /// The header in which a caller in the fleet's own account names its tenant.
    pub const HEADER: &str = "Inferry-Tenant";
    /// The longest name.
    pub const MAX_BYTES: usize = 128;

    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is the tenant of the jobs that name none.
    pub fn is_default(&self) -> bool {
        self.as_str() == DEFAULT
    }
}

impl Default for Tenant {
    fn default() -> Self {
        static NAME: LazyLock<Arc<str>> = LazyLock::new(|| DEFAULT.into());
        Self(Arc::clone(&NAME))
    }
}

impl FromStr for Tenant {
    type Err = InvalidTenant;

    fn from_str(name: &str) -> Result<Self, InvalidTenant> {
        let is_valid = (1..=Self::MAX_BYTES).contains(&name.len())
            && name.trim() == name
            && !name.contains(char::is_control);
        is_valid.then(|| Self(name.into())).ok_or(InvalidTenant)
    }
}

impl fmt::Display for Tenant {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
