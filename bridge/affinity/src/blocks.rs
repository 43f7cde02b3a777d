//! What an engine's cache holds, by its own events.
//!
//! A block is known by a hash of the 64 tokens that end with it, and not of all before it. So events
//! are of use even if the prompt's start was cached before anyone listened.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::Recent;

/// Of one cache. They take about 60 MiB, and further ones are not followed.
const MAX_BLOCKS: usize = 1 << 20;
/// Blocks are looked up only where they end at a multiple of this many tokens.
const STEP: usize = 16;

/// A hash for each `STEP` of a prompt.
#[derive(Default)]
pub struct TokenHashes(Vec<u64>);

#[derive(Default)]
pub struct Blocks {
    /// By the engine's own hash: ours, and how many copies it has.
    stored: HashMap<i64, (u64, u32)>,
    /// How many of the engine's blocks have each of our hashes.
    held: HashMap<u64, u32>,
    /// Blocks that were sent, with no event since. They are on their way, or were there before.
    expected: Recent<bool>,
    /// The most tokens that a block has had.
    size: usize,
}

impl TokenHashes {
    pub fn of(ids: &[u32]) -> Self {
        let step = |hash: &mut u64, &id| {
            *hash = roll(*hash, id);
            Some(*hash)
        };
        Self(ids.iter().scan(0, step).skip(STEP - 1).step_by(STEP).collect())
    }

    pub fn hashes(&self) -> usize {
        self.0.len()
    }
}

fn roll(hash: u64, id: u32) -> u64 {
    let spread = (u64::from(id) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (hash << 1).wrapping_add(spread ^ spread >> 29)
}

impl Blocks {
    pub fn store(&mut self, parent: Option<i64>, block: i64, ids: &[u32]) {
        let before = parent.and_then(|parent| self.stored.get(&parent)).map_or(0, |it| it.0);
        let is_full = self.stored.len() >= MAX_BLOCKS;
        match self.stored.entry(block) {
            Entry::Occupied(mut known) => known.get_mut().1 = known.get().1.saturating_add(1),
            Entry::Vacant(_) if is_full || ids.is_empty() => {}
            Entry::Vacant(new) => {
                let (hash, _) =
                    *new.insert((ids.iter().fold(before, |hash, &id| roll(hash, id)), 1));
                *self.held.entry(hash).or_default() += 1;
                self.expected.forget(hash);
                self.size = self.size.max(ids.len());
            }
        }
    }

    pub fn remove(&mut self, block: i64) {
        let Entry::Occupied(mut known) = self.stored.entry(block) else { return };
        known.get_mut().1 -= 1;
        if known.get().1 == 0
            && let Entry::Occupied(mut count) = self.held.entry(known.remove().0)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    /// The engine gets this prompt now.
    pub fn expect(&mut self, prompt: &TokenHashes) {
        let new = Vec::from_iter(self.ends(prompt).filter(|hash| !self.held.contains_key(hash)));
        self.expected.update(new, |is_expected| *is_expected = true);
    }

    /// How many of the prompt's first tokens it has. `None` until it has stored a block.
    pub fn cached_tokens(&self, prompt: &TokenHashes) -> Option<usize> {
        let has = |hash: &u64| self.held.contains_key(hash) || self.expected.get(*hash).is_some();
        (self.size > 0).then(|| self.ends(prompt).take_while(has).count() * self.stride() * STEP)
    }

    /// The same, as a share of the prompt's whole blocks.
    pub fn cached_share(&self, prompt: &TokenHashes) -> Option<f64> {
        let whole = prompt.0.len() / self.stride() * self.stride() * STEP;
        self.cached_tokens(prompt).map(|tokens| (tokens + 1) as f64 / (whole + 1) as f64)
    }

    fn ends<'a>(&self, prompt: &'a TokenHashes) -> impl Iterator<Item = u64> + use<'a> {
        prompt.0.iter().copied().skip(self.stride() - 1).step_by(self.stride())
    }

    /// In steps.
    fn stride(&self) -> usize {
        let size = self.size.max(1);
        size >> size.trailing_zeros().min(STEP.trailing_zeros())
    }
}
