//! The gateway's keys. Only their hashes are kept.

use std::fmt;

use inferry_schemas::Tenant;
use sha2::{Digest, Sha256};
use subtle::{ConditionallySelectable, ConstantTimeEq};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KeyHash([u8; 32]);

#[derive(Debug, Default)]
pub struct Keys(Vec<(KeyHash, Tenant)>);

impl KeyHash {
    pub fn of(key: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(key).into())
    }

    /// Compared by words, many keys take an eighth of the time.
    fn words(&self) -> [u64; 4] {
        std::array::from_fn(|at| u64::from_ne_bytes(self.0.as_chunks().0[at]))
    }

    pub(crate) fn from_hex(text: &str) -> Option<Self> {
        hex::FromHex::from_hex(text).ok().map(Self)
    }
}

impl fmt::Display for KeyHash {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

impl Keys {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the same time whichever key matches, and however much of it.
    pub fn tenant_of(&self, offered: KeyHash) -> Option<&Tenant> {
        let (mut found, offered) = (u64::MAX, offered.words());
        for ((key, _), at) in self.0.iter().zip(0..) {
            found.conditional_assign(&at, key.words().ct_eq(&offered));
        }
        self.0.get(usize::try_from(found).ok()?).map(|(_, tenant)| tenant)
    }
}

impl FromIterator<(KeyHash, Tenant)> for Keys {
    fn from_iter<T: IntoIterator<Item = (KeyHash, Tenant)>>(keys: T) -> Self {
        Self(Vec::from_iter(keys))
    }
}
