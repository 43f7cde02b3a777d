//! The ids of passages that were encoded lately. A chat's next turn repeats all but its last few.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

/// Two generations are kept. What is used again moves to the newer one.
const GENERATION_BYTES: usize = 16 << 20;
/// A shorter one is as quickly encoded, and a longer one would push out too many.
const PASSAGE_BYTES: RangeInclusive<usize> = 96..=(GENERATION_BYTES / 8);
/// An entry's place in the table, and its allocations' headers.
const ENTRY_BYTES: usize = 96;

type Passages = HashMap<Box<str>, Arc<[u32]>, foldhash::fast::RandomState>;

#[derive(Default)]
pub(super) struct Recent(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    newer: Passages,
    newer_bytes: usize,
    older: Passages,
}

impl Recent {
    /// Appends the passage's ids, if they are known.
    pub fn recall(&self, passage: &str, ids: &mut Vec<u32>) -> bool {
        let known = self.lock_for(passage).and_then(|mut generations| generations.get(passage));
        known.inspect(|known| ids.extend_from_slice(known)).is_some()
    }

    pub fn keep(&self, passage: &str, ids: &[u32]) {
        if let Some(mut generations) = self.lock_for(passage) {
            generations.insert(passage.into(), ids.into());
        }
    }

    fn lock_for(&self, passage: &str) -> Option<MutexGuard<'_, Generations>> {
        PASSAGE_BYTES.contains(&passage.len()).then(|| self.0.lock())
    }
}

impl Generations {
    fn get(&mut self, passage: &str) -> Option<Arc<[u32]>> {
        self.newer.get(passage).cloned().or_else(|| {
            let (passage, ids) = self.older.remove_entry(passage)?;
            self.insert(passage, Arc::clone(&ids));
            Some(ids)
        })
    }

    fn insert(&mut self, passage: Box<str>, ids: Arc<[u32]>) {
        let bytes = ENTRY_BYTES + passage.len() + size_of_val(&*ids);
        if self.newer_bytes + bytes > GENERATION_BYTES {
            (self.older, self.newer_bytes) = (std::mem::take(&mut self.newer), 0);
        }
        self.newer_bytes += bytes;
        self.newer.insert(passage, ids);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_passages_that_stay_in_use_outlive_two_generations() {
        let (recent, mut ids) = (Recent::default(), Vec::new());
        let passage = |number: u32| format!("{number:>1000}").repeat(1000);
        recent.keep(&passage(0), &[7]);
        for number in 1..40 {
            recent.keep(&passage(number), &[number]);
            assert!(recent.recall(&passage(0), &mut ids));
        }
        assert!(!recent.recall(&passage(1), &mut ids) && recent.recall(&passage(30), &mut ids));
        assert_eq!(ids[38..], [7, 30]);
    }
}
