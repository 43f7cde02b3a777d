//! A home's side of `max_concurrency`. Each limited tenant has a home among the workers, which adds
//! up their reports and gives out what is left. It keeps nothing that the next reports won't restore.

use std::collections::BTreeMap;

use crate::message::{Body, PeerId, Report};
use crate::queue::Rank;
use crate::{Scheduler, TenantId};

/// Then the worker is taken for dead, and its calls with it.
const MAX_SILENT_TICKS: u32 = 6;
/// From then on it is sent a message at each tick, so that the server says if it has gone.
const SUSPECT_TICKS: u32 = 2;
/// No report has this number, so a permit for it changes nothing.
const NO_REPORT: u64 = u64::MAX;
/// For one report. A worker that wants more reports again.
const MAX_NEW_PERMITS: u32 = 64;

#[derive(Default)]
pub(crate) struct Permits(BTreeMap<TenantId, BTreeMap<PeerId, Account>>);

struct Account {
    report: Report,
    first: Option<Rank>,
    /// The permits that it was given beyond those in its report.
    new: u32,
    /// How many it was last told that it may have.
    told: Option<u32>,
    silent_ticks: u32,
}

impl Permits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The next report gives out what the worker had.
    pub fn forget(&mut self, peer: PeerId) {
        self.0.values_mut().for_each(|accounts| _ = accounts.remove(&peer));
    }
}

impl Account {
    /// Where its next job stands among all that want a permit. Only its first job's rank is known.
    fn next_want(&self) -> Option<(bool, u32, Option<Rank>)> {
        let [live, spare] = self.report.wanted;
        let wants_more = self.new < live.saturating_add(spare).min(MAX_NEW_PERMITS);
        wants_more.then_some((self.new >= live, self.new, self.first))
    }
}

impl Scheduler {
    /// The worker that counts for a tenant.
    pub(crate) fn tenant_home(&self, tenant: TenantId) -> PeerId {
        let peers = self.peers.iter().map(|(id, _)| id);
        crate::peers::home(tenant.0, peers.chain([self.config.id])).unwrap_or(self.config.id)
    }

    pub(crate) fn on_report(&mut self, peer: PeerId, report: Report) {
        let accounts = self.permits.0.entry(report.tenant).or_default();
        if accounts.get(&peer).is_some_and(|old| old.report.number >= report.number) {
            return;
        }
        let first = report.first.map(|first| first.rank(self.now));
        accounts.insert(peer, Account { report, first, new: 0, told: None, silent_ticks: 0 });
        for (peer, report, upto) in allot(accounts, report.limit) {
            self.send(peer, Body::Permit { tenant: report.tenant, report: report.number, upto });
        }
        self.start_ticking();
    }

    pub(crate) fn age_reports(&mut self) {
        let mut suspects = BTreeMap::new();
        self.permits.0.retain(|tenant, accounts| {
            for (peer, account) in accounts.iter_mut() {
                account.silent_ticks += 1;
                if account.silent_ticks >= SUSPECT_TICKS && account.told > Some(0) {
                    suspects.insert(*peer, *tenant);
                }
            }
            accounts.retain(|_, account| account.silent_ticks <= MAX_SILENT_TICKS);
            !accounts.is_empty()
        });
        for (peer, tenant) in suspects {
            self.send(peer, Body::Permit { tenant, report: NO_REPORT, upto: 0 });
        }
    }
}

/// Returns the workers that must be told how many permits they may have now.
fn allot(accounts: &mut BTreeMap<PeerId, Account>, limit: u32) -> Vec<(PeerId, Report, u32)> {
    let sum = |accounts: &BTreeMap<_, _>, count: fn(&Account) -> u32| {
        accounts.values().map(count).fold(0, u32::saturating_add)
    };
    for _ in sum(accounts, |it| it.report.held.saturating_add(it.new))..limit {
        let wanting = accounts.values_mut().filter(|account| account.next_want().is_some());
        let Some(next) = wanting.min_by_key(|account| account.next_want()) else { break };
        next.new += 1;
    }
    // Live jobs that are left over take the permits of their tenant's spare-capacity work.
    let mut short =
        sum(accounts, |it| it.report.wanted[0].min(MAX_NEW_PERMITS).saturating_sub(it.new));
    let changes = accounts.iter_mut().filter_map(|(peer, account)| {
        let taken = short.min(account.report.spare);
        short -= taken;
        let upto = account.report.held.saturating_add(account.new).saturating_sub(taken);
        (account.told.replace(upto) != Some(upto)).then_some((*peer, account.report, upto))
    });
    changes.collect()
}
