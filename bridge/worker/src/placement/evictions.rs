//! Tells the scheduler which prompts the engines have dropped. They name blocks of tokens, while
//! workers know a prompt by its text, so the two are kept side by side.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use inferry_affinity::{PrefixHashes, TokenHashes};
use inferry_engine::Engine;
use inferry_scheduler::Event;

/// About as many prompts as the directory has, in 8 MiB. Older ones stay a guess.
const MAX_HASHES: usize = 1 << 20;
/// Caches drop what is oldest, so a look ends after so many prompts that are still there.
const MAX_KEPT_IN_LOOK: usize = 8;
const MAX_IN_LOOK: usize = 256;
/// An engine's first events may come after the answer. Without them by then, a prompt stays a guess.
const EVENTS_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Evictions {
    prompts: VecDeque<(PrefixHashes, TokenHashes, Instant)>,
    hashes: usize,
}

impl Evictions {
    pub fn watch(&mut self, prefix: PrefixHashes, token_hashes: TokenHashes) {
        self.hashes += size(&prefix, &token_hashes);
        self.prompts.push_back((prefix, token_hashes, Instant::now()));
        while self.hashes > MAX_HASHES {
            self.next();
        }
    }

    pub fn look(&mut self, engine: &dyn Engine) -> Vec<Event> {
        let (mut dropped, mut kept) = (Vec::new(), 0);
        for _ in 0..self.prompts.len().min(MAX_IN_LOOK) {
            let Some((prefix, token_hashes, since)) =
                self.prompts.front().filter(|_| kept < MAX_KEPT_IN_LOOK)
            else {
                break;
            };
            let assumed = || (since.elapsed() < EVENTS_WAIT).then_some(1.0);
            match engine.cached_share(token_hashes).or_else(assumed) {
                Some(1.0..) => {
                    kept += 1;
                    self.prompts.rotate_left(1);
                }
                share => {
                    let marks = share.map(|share| prefix.marks_within(share));
                    dropped.extend(
                        self.next().zip(marks).map(|(prefix, marks)| Event::Evicted(prefix, marks)),
                    );
                }
            }
        }
        dropped
    }

    fn next(&mut self) -> Option<PrefixHashes> {
        let (prefix, token_hashes, _) = self.prompts.pop_front()?;
        self.hashes -= size(&prefix, &token_hashes);
        Some(prefix)
    }
}

fn size(prefix: &PrefixHashes, token_hashes: &TokenHashes) -> usize {
    16 + prefix.marks.len() + token_hashes.hashes()
}
