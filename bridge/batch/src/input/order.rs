//! The order in which rows are queued. Those that share a long prefix go side by side, and in one
//! block if they fit, so that one engine reads the prefix for them all.

use std::hash::{DefaultHasher, Hasher};

use inferry_store::line::Request;

use super::{Entry, Input, Target};

/// The first mark is at this many bytes of a prompt, and each other half as far again: the last at 100 KB.
const FIRST_MARK_BYTES: usize = 512;
const MARKS: usize = 14;
const MAX_BLOCK_BYTES: u64 = 4 << 20;

/// Hashes of ever longer prefixes of a prompt, and 0 past its end.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Marks([u16; MARKS]);

impl Marks {
    pub fn of(request: &Request) -> Self {
        let mut marks = Self::default();
        if request.body.len() < FIRST_MARK_BYTES {
            return marks;
        }
        let (prompt, mut hasher) = (request.prompt().concat(), DefaultHasher::new());
        let (mut start, mut end) = (0, FIRST_MARK_BYTES);
        for mark in &mut marks.0 {
            let Some(piece) = prompt.get(start..end) else { break };
            hasher.write(piece);
            (*mark, start, end) = ((hasher.finish() as u16).max(1), end, end + end / 2);
        }
        marks
    }

    fn shared_with(&self, other: &Self) -> u8 {
        self.0.iter().zip(other.0).take_while(|&(&own, other)| own == other && own != 0).count()
            as u8
    }
}

/// By model, then by prefix, and otherwise as in the file.
pub(super) fn sort(entries: &mut [Entry], marks: &[Marks]) -> Vec<u32> {
    let mut order = Vec::from_iter(1..=entries.len() as u32);
    order.sort_by_key(|&row| {
        let model = match entries[row as usize - 1].target {
            Target::Job { model, .. } => Some(model),
            Target::BadLine | Target::BadCells => None,
        };
        (model, &marks[row as usize - 1])
    });
    for &[before, row] in order.array_windows() {
        let [before, row] = [before, row].map(|it| it as usize - 1);
        entries[row].shared = marks[row].shared_with(&marks[before]);
    }
    order
}

/// Cuts rows that are in the input's order into blocks, where neighbours have least in common.
pub(crate) fn blocks<'a>(
    input: &Input,
    mut rows: &'a [u32],
    most: usize,
) -> impl Iterator<Item = &'a [u32]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fits = rows.iter().take(most).take_while(|&&row| {
            bytes += u64::from(input.entry(row).bytes);
            bytes <= MAX_BLOCK_BYTES
        });
        let fitting = fits.count().max(1);
        let shared = |length: &usize| rows.get(*length).map_or(0, |&next| input.entry(next).shared);
        rows.split_off(..(1..=fitting).rev().min_by_key(shared)?)
    })
}
