//! The ids of short words that were encoded lately. A few thousand words make up most of any text,
//! and a table of those stays in the CPU's cache, which the vocabulary does not.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

const SLOTS: usize = 8192;

/// Each word has one slot, and takes it from whichever word was there.
pub(super) struct FrequentWords {
    slots: Vec<Slot>,
    hasher: RandomState,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    ends: [u64; 2],
    length: u16,
    count: u16,
    ids: [u32; 3],
}

impl FrequentWords {
    pub fn new() -> Self {
        Self { slots: vec![Slot::default(); SLOTS], hasher: RandomState::default() }
    }

    /// Appends the word's ids, by way of `encode` unless they are known.
    pub fn recall_or<E>(
        &mut self,
        word: &str,
        ids: &mut Vec<u32>,
        encode: impl FnOnce(&mut Vec<u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(ends) = ends(word.as_bytes()) else { return encode(ids) };
        let (length, start) = (word.len() as u16, ids.len());
        let slot =
            &mut self.slots[self.hasher.hash_one((ends[0], ends[1], length)) as usize % SLOTS];
        if (slot.ends, slot.length) == (ends, length) {
            // A copy of a fixed size needs no call and no branch.
            ids.extend(slot.ids);
            ids.truncate(start + usize::from(slot.count));
            return Ok(());
        }
        encode(ids)?;
        if let Some(room) = slot.ids.get_mut(..ids.len() - start) {
            room.copy_from_slice(&ids[start..]);
            (slot.ends, slot.length, slot.count) = (ends, length, room.len() as u16);
        }
        Ok(())
    }
}

/// A short word's first bytes and its last, which between them hold all of it.
fn ends(word: &[u8]) -> Option<[u64; 2]> {
    Some(match word.len() {
        1 => [word[0].into(), 0],
        2..4 => [word.first_chunk()?, word.last_chunk()?].map(|it| u16::from_le_bytes(*it).into()),
        4..8 => [word.first_chunk()?, word.last_chunk()?].map(|it| u32::from_le_bytes(*it).into()),
        8..=16 => [word.first_chunk()?, word.last_chunk()?].map(|it| u64::from_le_bytes(*it)),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_never_gets_the_ids_of_one_like_it() {
        let mut words = Vec::new();
        for (length, filler) in (0..20).flat_map(|length| [(length, "a"), (length, "\0")]) {
            words.push(filler.repeat(length));
            for (at, other) in (0..length).flat_map(|at| ('b'..='z').map(move |it| (at, it))) {
                words.push(format!(
                    "{}{other}{}",
                    filler.repeat(at),
                    filler.repeat(length - at - 1)
                ));
            }
        }
        words.sort_unstable();
        words.dedup();
        assert!(words.len() > SLOTS);
        let mut frequent = FrequentWords::new();
        for (number, word) in words.iter().enumerate() {
            let expected = vec![number as u32; number % 5];
            for is_known in [false, (1..=16).contains(&word.len()) && expected.len() <= 3] {
                let (mut ids, mut was_encoded) = (vec![7], false);
                let encode = |ids: &mut Vec<u32>| {
                    was_encoded = true;
                    ids.extend(&expected);
                    Ok::<_, ()>(())
                };
                assert_eq!(frequent.recall_or(word, &mut ids, encode), Ok(()));
                assert_eq!((&ids[1..], was_encoded), (&expected[..], !is_known), "{word:?}");
            }
        }
    }
}
