//! Merges a word's symbols, best rank first, in O(n log n).

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

/// From a pair of ids to its rank and the id that it becomes.
pub(super) type Merges = HashMap<(u32, u32), (u32, u32), foldhash::fast::RandomState>;

/// Up to this many symbols, looking at each is quicker than keeping a queue.
const FEW_SYMBOLS: usize = 32;
const NO_MERGE: (u32, u32) = (u32::MAX, 0);

/// One word as a linked list. It is reused, so that a word allocates nothing.
#[derive(Default)]
pub(super) struct Symbols {
    list: Vec<Symbol>,
    /// The rank, and the left symbol's position.
    queue: BinaryHeap<Reverse<(u32, u32)>>,
}

#[derive(Clone, Copy)]
struct Symbol {
    id: u32,
    /// Out of range where there is none.
    previous: u32,
    next: u32,
    /// With the next one.
    merge: (u32, u32),
}

impl Symbols {
    pub fn push(&mut self, id: u32) {
        let at = self.list.len() as u32;
        self.list.push(Symbol { id, previous: at.wrapping_sub(1), next: at + 1, merge: NO_MERGE });
    }

    /// Moves the merged word to the end of `ids`.
    pub fn merge_into(&mut self, merges: &Merges, ids: &mut Vec<u32>) {
        (0..self.list.len() as u32).for_each(|at| self.consider(merges, at));
        while let Some(at) = self.best() {
            let Symbol { previous, next: taken, merge: (_, id), .. } = self.list[at as usize];
            let next = self.list[taken as usize].next;
            self.list[taken as usize].merge = NO_MERGE;
            self.list[at as usize] = Symbol { id, previous, next, merge: NO_MERGE };
            if let Some(symbol) = self.list.get_mut(next as usize) {
                symbol.previous = at;
            }
            self.consider(merges, previous);
            self.consider(merges, at);
        }
        let symbols =
            std::iter::successors(self.list.first(), |symbol| self.list.get(symbol.next as usize));
        ids.extend(symbols.map(|symbol| symbol.id));
        self.list.clear();
    }

    fn consider(&mut self, merges: &Merges, at: u32) {
        let Some(left) = self.list.get(at as usize) else { return };
        let Some(right) = self.list.get(left.next as usize) else { return };
        let merge = merges.get(&(left.id, right.id)).copied().unwrap_or(NO_MERGE);
        self.list[at as usize].merge = merge;
        if self.list.len() > FEW_SYMBOLS && merge != NO_MERGE {
            self.queue.push(Reverse((merge.0, at)));
        }
    }

    /// The position of the merge with the best rank, and of the leftmost among equals.
    fn best(&mut self) -> Option<u32> {
        if self.list.len() <= FEW_SYMBOLS {
            let ranks = self.list.iter().map(|symbol| symbol.merge.0);
            let (rank, at) = ranks.zip(0..).min_by_key(|&(rank, _)| rank)?;
            return (rank != NO_MERGE.0).then_some(at);
        }
        // Another merge may have taken either symbol since it was queued.
        std::iter::from_fn(|| self.queue.pop())
            .find_map(|Reverse((rank, at))| (self.list[at as usize].merge.0 == rank).then_some(at))
    }
}
