//! `tokens_per_minute`. Each worker counts for itself, and tells the others what it has spent.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::message::{Body, PeerId, small};
use crate::peers::mix;
use crate::queue::Entry;
use crate::{Recipient, Scheduler, TenantId, Timer};

const MINUTE: Duration = Duration::from_secs(60);
/// Tokens that are spent within this time come back together.
const STEP: Duration = Duration::from_secs(1);
const MAX_STEPS: usize = 64;
/// The pause between two words of what was spent, for each peer.
const NEWS_PAUSE: Duration = Duration::from_millis(5);
const TELLERS: usize = 4;
const MAX_TENANTS_IN_MESSAGE: usize = 1024;
/// Tenants with tokens spent in the last minute. Past this, further unlisted ones are not counted.
const MAX_WINDOWS: usize = 65_536;

pub(crate) struct Quota {
    windows: BTreeMap<TenantId, Window>,
    untold: BTreeMap<TenantId, u64>,
    next_news: Instant,
    next_sweep: Instant,
}

/// A token comes back a minute after it was spent. An answer is never cut short, so a tenant may
/// spend more than it has, and pays that debt with the tokens that come back first.
#[derive(Default)]
struct Window {
    /// When how many come back.
    steps: VecDeque<(Instant, u64)>,
    debt: u64,
}

impl Quota {
    pub fn new(now: Instant) -> Self {
        let (windows, untold) = Default::default();
        Self { windows, untold, next_news: now, next_sweep: now }
    }
}

impl Window {
    fn out(&self) -> u64 {
        self.steps.iter().fold(0, |sum, (_, tokens)| sum.saturating_add(*tokens))
    }

    fn total(&self) -> u64 {
        self.out().saturating_add(self.debt)
    }

    fn advance(&mut self, now: Instant, limit: u64) {
        while let Some((at, _)) = self.steps.pop_front_if(|(at, _)| *at <= now) {
            self.pay(at, limit);
        }
        self.pay(now, limit);
    }

    fn pay(&mut self, now: Instant, limit: u64) {
        let tokens = self.debt.min(limit.saturating_sub(self.out()));
        self.debt -= tokens;
        match self.steps.back_mut() {
            _ if tokens == 0 => {}
            Some((at, sum)) if now + MINUTE < *at + STEP => *sum += tokens,
            _ => self.steps.push_back((now + MINUTE, tokens)),
        }
    }

    /// `None` if the tenant has a token now.
    fn wait(&self, now: Instant, limit: u64) -> Option<Duration> {
        let over = self.total().checked_sub(limit)?;
        let (minutes, mut owed) = (small(over / limit), over % limit);
        let (at, _) = self
            .steps
            .iter()
            .find(|(_, tokens)| owed.checked_sub(*tokens).inspect(|left| owed = *left).is_none())?;
        Some(MINUTE * minutes + (*at - now))
    }
}

impl Scheduler {
    /// How long the job's tenant has no tokens. A job that has begun here is left to finish.
    pub(crate) fn quota_wait(&mut self, entry: &Entry) -> Option<Duration> {
        let Entry { ticket, is_placeholder, .. } = entry;
        let is_new = ticket.movable.is_some() || *is_placeholder;
        let limit = self.policy.rules(ticket.tenant).tokens_per_minute.filter(|_| is_new)?.get();
        let window = self.quota.windows.get_mut(&ticket.tenant)?;
        window.advance(self.now, limit);
        window.wait(self.now, limit)
    }

    pub(crate) fn on_spent(&mut self, tenant: TenantId, tokens: u64) {
        if !self.spend(tenant, tokens) || self.peers.len() == 0 {
            return;
        }
        if self.quota.untold.is_empty() {
            self.set_timer(self.quota.next_news - self.now, Timer::Spent);
        }
        let untold = self.quota.untold.entry(tenant).or_default();
        *untold = untold.saturating_add(tokens);
    }

    /// Returns whether the tenant's tokens are counted.
    pub(crate) fn spend(&mut self, tenant: TenantId, tokens: u64) -> bool {
        let now = self.now;
        let Some((window, limit)) = self.window(tenant) else { return false };
        window.debt = window.debt.saturating_add(tokens);
        window.pay(now, limit);
        true
    }

    pub(crate) fn send_spent(&mut self) {
        self.quota.next_news = self.now + NEWS_PAUSE * small(self.peers.len());
        for tokens in
            Vec::from_iter(std::mem::take(&mut self.quota.untold)).chunks(MAX_TENANTS_IN_MESSAGE)
        {
            self.outbox.push((Recipient::All, Body::Spent { tokens: tokens.to_vec() }));
        }
    }

    /// So that a new worker is no new quota. Of each tenant a few peers tell it, since some of them
    /// may have gone.
    pub(crate) fn send_windows(&mut self, stranger: PeerId) {
        for (&tenant, Window { steps, debt }) in &self.quota.windows {
            let rank = |id: PeerId| mix(id.0 ^ tenant.0);
            let others = self.peers.iter().filter(|(id, _)| *id != stranger);
            if others.filter(|(id, _)| rank(*id) < rank(self.config.id)).nth(TELLERS - 1).is_none()
            {
                let steps = steps.iter().map(|&(at, it)| (small((at - self.now).as_millis()), it));
                let body = Body::Window { tenant, steps: steps.collect(), debt: *debt };
                self.outbox.push((Recipient::Peer(stranger), body));
            }
        }
    }

    pub(crate) fn on_window(&mut self, tenant: TenantId, steps: &[(u32, u64)], debt: u64) {
        let now = self.now;
        let back = |millis: u32| now + MINUTE.min(Duration::from_millis(millis.into()));
        let steps = steps.iter().take(MAX_STEPS).map(|&(millis, tokens)| (back(millis), tokens));
        let told = Window { steps: steps.collect(), debt };
        if let Some((own, _)) = self.window(tenant).filter(|(own, _)| own.total() < told.total()) {
            *own = told;
        }
    }

    /// A limited tenant's window as it is now, and its limit.
    fn window(&mut self, tenant: TenantId) -> Option<(&mut Window, u64)> {
        let limit = self.policy.rules(tenant).tokens_per_minute?.get();
        let Quota { windows, next_sweep, .. } = &mut self.quota;
        if *next_sweep <= self.now {
            *next_sweep = self.now + MINUTE / 6;
            windows.retain(|tenant, window| {
                let Some(limit) = self.policy.rules(*tenant).tokens_per_minute else {
                    return false;
                };
                window.advance(self.now, limit.get());
                !window.steps.is_empty()
            });
        }
        if windows.len() >= MAX_WINDOWS && !self.policy.listed.contains_key(&tenant) {
            windows.get(&tenant)?;
        }
        let window = windows.entry(tenant).or_default();
        window.advance(self.now, limit);
        Some((window, limit))
    }
}
