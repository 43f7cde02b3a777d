//! Which workers have which prompts cached. Each worker keeps the part that it is a home for.

use std::cmp::Reverse;

use inferry_affinity::{PrefixHashes, Recent, SHARED_USES};

use crate::message::{Holder, PeerId, small};

/// In one answer.
pub(crate) const MAX_HOLDERS: usize = 3;

#[derive(Default)]
pub(crate) struct Directory(Recent<Listing>);

#[derive(Clone, Copy)]
struct Listing {
    /// The last two workers that started a prompt with this mark. At first they are the same.
    holders: [PeerId; 2],
    uses: u8,
}

impl Default for Listing {
    fn default() -> Self {
        Self { holders: [PeerId(0); 2], uses: 0 }
    }
}

impl Directory {
    pub fn record(&mut self, peer: PeerId, prefix: &PrefixHashes) {
        self.0.update(prefix.all(), |Listing { holders, uses }| {
            if *uses == 0 {
                *holders = [peer; 2];
            } else if holders[0] != peer {
                *holders = [peer, holders[0]];
            }
            *uses = uses.saturating_add(1);
        });
    }

    pub fn forget(&mut self, peer: PeerId, marks: &[u64]) {
        for &mark in marks {
            let Some(listing) = self.0.get(mark) else { continue };
            match listing.holders.into_iter().find(|&holder| holder != peer) {
                None => self.0.forget(mark),
                Some(other) if listing.holders.contains(&peer) => {
                    self.0.update([mark], |listing| listing.holders = [other; 2]);
                }
                Some(_) => {}
            }
        }
    }

    /// The workers that have most of the prompt, the best first.
    pub fn holders(&self, prefix: &PrefixHashes) -> Vec<Holder> {
        let of_key = prefix.key.and_then(|key| self.0.get(key));
        let listings = Vec::from_iter(prefix.marks.iter().map_while(|&mark| self.0.get(mark)));
        let deepest_first = listings.iter().enumerate().rev().map(|(at, it)| (at + 1, it));
        let mut found: Vec<Holder> = Vec::new();
        for (marks, listing) in deepest_first.chain(of_key.iter().map(|listing| (0, listing))) {
            for peer in listing.holders {
                if found.iter().all(|holder| holder.peer != peer) {
                    let has_key = of_key.is_some_and(|it| it.holders.contains(&peer));
                    let worth = small(prefix.worth(marks, has_key));
                    let is_shared = marks == 0 || listing.uses >= SHARED_USES;
                    found.push(Holder { peer, worth, is_shared });
                }
            }
        }
        found.sort_by_key(|holder| Reverse(holder.worth));
        found.truncate(MAX_HOLDERS);
        found
    }
}
