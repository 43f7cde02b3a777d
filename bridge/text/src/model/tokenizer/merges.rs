//! Merges a word's symbols, best rank first, in O(n log n).

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

/// From a pair of ids to its rank and the id that it becomes.
pub(super) type Merges = HashMap<(u32, u32), (u32, u32), foldhash::fast::RandomState>;

/// One word as a linked list. It is reused, so that a word allocates nothing.
#[derive(Default)]
pub(super) struct Symbols {
    list: Vec<Symbol>,
    /// The rank, the left symbol's position and the new id.
    queue: BinaryHeap<Reverse<(u32, u32, u32)>>,
}

#[derive(Clone, Copy)]
struct Symbol {
    id: u32,
    /// Out of range where there is none.
    previous: u32,
    next: u32,
}

impl Symbols {
    pub fn push(&mut self, id: u32) {
        let at = self.list.len() as u32;
        self.list.push(Symbol { id, previous: at.wrapping_sub(1), next: at + 1 });
    }

    /// Moves the merged word to the end of `ids`.
    pub fn merge_into(&mut self, merges: &Merges, ids: &mut Vec<u32>) {
        (0..self.list.len() as u32).for_each(|at| self.consider(merges, at));
        while let Some(Reverse((_, at, id))) = self.queue.pop() {
            // Another merge may have taken either symbol since.
            if self.merge_at(merges, at).is_none_or(|(_, current)| current != id) {
                continue;
            }
            let Symbol { previous, next: taken, .. } = self.list[at as usize];
            let next = std::mem::replace(&mut self.list[taken as usize].next, u32::MAX);
            self.list[at as usize] = Symbol { id, previous, next };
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
        if let Some((rank, id)) = self.merge_at(merges, at) {
            self.queue.push(Reverse((rank, at, id)));
        }
    }

    fn merge_at(&self, merges: &Merges, at: u32) -> Option<(u32, u32)> {
        let left = self.list.get(at as usize)?;
        merges.get(&(left.id, self.list.get(left.next as usize)?.id)).copied()
    }
}
