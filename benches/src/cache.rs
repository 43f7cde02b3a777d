//! A prefix cache like vLLM's: blocks of 16 tokens, each named by a hash of all before it, of which
//! the least recently used goes first.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use inferry_proto::smg::kv_event::Data;
use inferry_proto::smg::{KvBlock, KvEvent, KvRemoved, KvStored};

const BLOCK_TOKENS: usize = 16;

#[derive(Default)]
pub struct PrefixCache {
    capacity: usize,
    clock: u64,
    last_use: HashMap<u64, u64>,
    by_last_use: BTreeMap<u64, u64>,
    /// What the last prompt has changed, if anyone wants to know.
    pub events: Option<Vec<KvEvent>>,
}

impl PrefixCache {
    pub fn new(tokens: usize) -> Self {
        Self { capacity: tokens / BLOCK_TOKENS, ..Self::default() }
    }

    /// Tells how many of the prompt's tokens were cached, and caches it.
    pub fn read(&mut self, prompt: &[u32]) -> usize {
        let mut hasher = DefaultHasher::new();
        let name = |block: &[u32]| {
            block.hash(&mut hasher);
            hasher.finish()
        };
        let blocks =
            Vec::from_iter(prompt.chunks_exact(BLOCK_TOKENS).take(self.capacity).map(name));
        let cached = blocks.iter().take_while(|block| self.last_use.contains_key(block)).count();
        // A prompt's end is evicted before its start.
        for &block in blocks.iter().rev() {
            self.clock += 1;
            if let Some(before) = self.last_use.insert(block, self.clock) {
                self.by_last_use.remove(&before);
            }
            self.by_last_use.insert(self.clock, block);
        }
        let mut block_hashes = Vec::new();
        while self.last_use.len() > self.capacity
            && let Some((_, oldest)) = self.by_last_use.pop_first()
        {
            self.last_use.remove(&oldest);
            block_hashes.push(oldest.cast_signed());
        }
        if let Some(events) = &mut self.events {
            let block = |(hash, ids): (&u64, &[u32])| KvBlock {
                block_hash: hash.cast_signed(),
                token_ids: ids.to_vec(),
            };
            let stored = KvStored {
                blocks: blocks
                    .iter()
                    .zip(prompt.chunks(BLOCK_TOKENS))
                    .skip(cached)
                    .map(block)
                    .collect(),
                parent_block_hash: blocks[..cached].last().map(|hash| hash.cast_signed()),
            };
            let changes = [Data::Stored(stored), Data::Removed(KvRemoved { block_hashes })];
            *events = changes.map(|data| KvEvent { data: Some(data) }).into();
        }
        cached * BLOCK_TOKENS
    }
}
