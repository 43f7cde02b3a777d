//! Which of several places has a prompt's start in its cache, and whether that is worth its load.
//!
//! A place is an engine to its worker, and a worker to its peers. Unless it tells its [`Blocks`],
//! a place is taken to hold what it was sent lately.

mod blocks;

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use blocks::{Blocks, TokenHashes};

/// As token ids, the 16 tokens of vLLM's smallest cached block.
const MIN_MARK_DISTANCE: usize = 64;
/// Marks thin out, so that a long prompt has few and a match is still known to a sixteenth.
const MARKS_PER_DOUBLING: usize = 16;
/// With the generation before it, about 2,000 prompts of 4,000 tokens, in 4 MiB.
const MARKS_PER_GENERATION: usize = 100_000;
/// A known `prompt_cache_key` counts as this many bytes more than the whole prompt.
const KEY_WORTH: usize = 16 << 10;
/// What an image counts as: about 1,000 tokens.
const IMAGE_BYTES: usize = 4 << 10;
/// The cached bytes, about 32 tokens, that are worth one more call beside them.
const BYTES_PER_CALL: usize = 128;
/// However much is cached, a place may lead the least loaded by only this and half of that load.
const OWN_LEAD: usize = 16;
/// A shared prefix yields sooner: to read it once more, elsewhere, serves many jobs.
const SHARED_LEAD: usize = 4;
/// A mark that this many prompts have had is shared, and not one conversation's.
pub const SHARED_USES: u8 = 4;

/// Hashes of ever longer starts of a prompt. They are the same on every machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefixHashes {
    pub marks: Vec<u64>,
    /// The hash of the job's `prompt_cache_key`.
    pub key: Option<u64>,
}

impl PrefixHashes {
    /// How many of its marks lie within this share of the prompt.
    pub fn marks_within(&self, share: f64) -> usize {
        let bytes = share * self.worth(self.marks.len(), false) as f64;
        let ends = std::iter::successors(Some(mark_after(0)), |&at| Some(mark_after(at)));
        ends.take(self.marks.len()).take_while(|&end| end as f64 <= bytes).count()
    }

    /// Its marks, and its key.
    pub fn all(&self) -> impl Iterator<Item = u64> {
        self.marks.iter().copied().chain(self.key)
    }

    /// What a place is worth to this prompt if it holds this many of its marks, and maybe its key.
    pub fn worth(&self, marks: usize, has_key: bool) -> usize {
        let span = |marks: usize| (0..marks).fold(0, |offset, _| mark_after(offset));
        let for_key = if has_key { span(self.marks.len()).saturating_add(KEY_WORTH) } else { 0 };
        span(marks).saturating_add(for_key)
    }
}

/// Makes a [`PrefixHashes`] of bytes, however they are cut.
#[derive(Default)]
pub struct PrefixHasher {
    hasher: Sha256,
    marks: Vec<u64>,
    last_mark_at: usize,
    length: usize,
}

impl PrefixHasher {
    pub fn write(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let next_mark_at = mark_after(self.last_mark_at);
            let (head, rest) = bytes.split_at(bytes.len().min(next_mark_at - self.length));
            self.hasher.update(head);
            self.length += head.len();
            if self.length == next_mark_at {
                self.marks.push(shorten(self.hasher.clone()));
                self.last_mark_at = next_mark_at;
            }
            bytes = rest;
        }
    }

    pub fn write_ids(&mut self, ids: &[u32]) {
        self.write(&Vec::from_iter(ids.iter().flat_map(|id| id.to_le_bytes())));
    }

    /// Two images differ from their first byte here, and weigh the same whatever their files' sizes.
    pub fn write_image(&mut self, hash: u64) {
        self.write(&hash.to_le_bytes().repeat(IMAGE_BYTES / size_of::<u64>()));
    }

    pub fn finish(self, key: Option<&str>) -> PrefixHashes {
        PrefixHashes { marks: self.marks, key: key.map(|key| hash(&[b"key ", key.as_bytes()])) }
    }
}

pub fn hash(parts: &[&[u8]]) -> u64 {
    shorten(parts.iter().fold(Sha256::new(), Digest::chain_update))
}

fn shorten(hasher: Sha256) -> u64 {
    hasher.finalize().iter().take(8).fold(0, |short, &byte| short << 8 | u64::from(byte))
}

fn mark_after(offset: usize) -> usize {
    let doubling = offset.checked_ilog2().map_or(0, |bits| 1 << bits);
    offset.saturating_add(MIN_MARK_DISTANCE.max(doubling / MARKS_PER_DOUBLING))
}

/// A value for each mark that was written lately.
#[derive(Default)]
pub struct Recent<T> {
    newer: HashMap<u64, T>,
    older: HashMap<u64, T>,
}

impl<T: Copy + Default> Recent<T> {
    pub fn get(&self, mark: u64) -> Option<T> {
        self.newer.get(&mark).or_else(|| self.older.get(&mark)).copied()
    }

    pub fn forget(&mut self, mark: u64) {
        self.newer.remove(&mark);
        self.older.remove(&mark);
    }

    pub fn update(&mut self, marks: impl IntoIterator<Item = u64>, change: impl Fn(&mut T)) {
        if self.newer.len() >= MARKS_PER_GENERATION {
            self.older = std::mem::take(&mut self.newer);
        }
        for mark in marks {
            let earlier = || self.older.get(&mark).copied().unwrap_or_default();
            change(self.newer.entry(mark).or_insert_with(earlier));
        }
    }
}

/// The prompts that a place was sent lately: how often each mark came.
#[derive(Default)]
pub struct Seen(Recent<u8>);

impl Seen {
    pub fn add(&mut self, prefix: &PrefixHashes) {
        self.0.update(prefix.all(), |uses| *uses = uses.saturating_add(1));
    }

    pub fn forget(&mut self, marks: &[u64]) {
        marks.iter().for_each(|&mark| self.0.forget(mark));
    }

    pub fn uses(&self, mark: u64) -> u8 {
        self.0.get(mark).unwrap_or(0)
    }

    pub fn offer(&self, prefix: &PrefixHashes, load: usize) -> Offer {
        self.offer_knowing(prefix, load, None)
    }

    /// `cached_tokens` replaces the guess at how much of the prompt is there.
    pub fn offer_knowing(
        &self,
        prefix: &PrefixHashes,
        load: usize,
        cached_tokens: Option<usize>,
    ) -> Offer {
        let longest = prefix.marks.iter().map_while(|&mark| self.0.get(mark)).zip(1..).last();
        let has_key = prefix.key.is_some_and(|key| self.uses(key) > 0);
        let worth = match cached_tokens {
            Some(tokens) => prefix.worth(0, has_key).saturating_add(tokens * size_of::<u32>()),
            None => prefix.worth(longest.map_or(0, |(_, marks)| marks), has_key),
        };
        Offer { worth, is_shared: longest.is_none_or(|(uses, _)| uses >= SHARED_USES), load }
    }
}

/// What a place has to offer for one prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// How many of the prompt's bytes are likely cached. A known key outweighs any other match.
    pub worth: usize,
    /// Many prompts end their match there, as after a system prompt, and not one conversation's.
    pub is_shared: bool,
    /// The calls that it runs now.
    pub load: usize,
}

impl Offer {
    /// The highest load at which this offer is still no worse than that of the least loaded place.
    pub fn bearable_load(self, idlest: Self) -> usize {
        let earned = self.worth.saturating_sub(idlest.worth) / BYTES_PER_CALL;
        let max_lead = idlest.load / 2 + if self.is_shared { SHARED_LEAD } else { OWN_LEAD };
        idlest.load.saturating_add(earned.min(max_lead))
    }
}

/// The position of the offer that has most cached at a bearable load. Of equals, the first.
pub fn choose(offers: &[Offer]) -> Option<usize> {
    let idlest = *offers.iter().min_by_key(|offer| (offer.load, Reverse(offer.worth)))?;
    (offers.iter().enumerate())
        .filter(|(_, offer)| offer.load <= offer.bearable_load(idlest))
        .min_by_key(|(_, offer)| (Reverse(offer.worth), offer.load))
        .map(|(at, _)| at)
}
