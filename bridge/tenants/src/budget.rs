//! Memory that no tenant can use up.

use std::collections::HashMap;
use std::sync::Arc;

use inferry_schemas::Tenant;
use parking_lot::Mutex;

/// A tenant may hold as much as it leaves free. So one alone gets half of the total, two get a third
/// each, and there is always room for a newcomer.
#[derive(Clone)]
pub struct Budget(Arc<Mutex<State>>);

struct State {
    total: usize,
    used: usize,
    held: HashMap<Tenant, usize>,
}

/// Dropping it gives its bytes back.
pub struct Share {
    budget: Budget,
    tenant: Tenant,
    bytes: usize,
}

impl Budget {
    /// The total is twice what one tenant may hold.
    pub fn new(for_one: usize) -> Self {
        Self(Arc::new(Mutex::new(State { total: 2 * for_one, used: 0, held: HashMap::new() })))
    }

    pub fn used(&self) -> usize {
        self.0.lock().used
    }

    pub fn take(&self, tenant: &Tenant, bytes: usize) -> Option<Share> {
        let mut share = Share { budget: self.clone(), tenant: tenant.clone(), bytes: 0 };
        share.grow(bytes).then_some(share)
    }
}

impl Share {
    /// Returns whether there was room.
    pub fn grow(&mut self, bytes: usize) -> bool {
        let State { total, used, held } = &mut *self.budget.0.lock();
        let own = held.get(&self.tenant).unwrap_or(&0).saturating_add(bytes);
        let has_room = own <= (*total - *used).saturating_sub(bytes);
        if has_room {
            held.insert(self.tenant.clone(), own);
            (*used, self.bytes) = (*used + bytes, self.bytes + bytes);
        }
        has_room
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let State { used, held, .. } = &mut *self.budget.0.lock();
        *used -= self.bytes;
        if let Some(own) = held.remove(&self.tenant).filter(|&own| own > self.bytes) {
            held.insert(self.tenant.clone(), own - self.bytes);
        }
    }
}
