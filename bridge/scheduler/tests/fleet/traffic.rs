//! Chat traffic, and the cache hits that a placement of it gets.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::LazyLock;

use inferry_affinity::PrefixHashes;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use crate::ledger::Record;
use crate::scenario::{Job, ms};

const BLOCK_BYTES: usize = 512 * 4;
const TOKEN_MS: u64 = 25;
/// About a million tokens for each engine.
const CACHE_BLOCKS: usize = 2000;

/// Where each mark ends.
static OFFSETS: LazyLock<Vec<usize>> =
    LazyLock::new(|| (1..200).map(|marks| PrefixHashes::default().worth(marks, false)).collect());

/// As if the blocks' bytes had been hashed.
pub fn prefix_of(blocks: &[u64]) -> PrefixHashes {
    let mark = |&offset: &usize| {
        let block = blocks.get((offset - 1) / BLOCK_BYTES)?;
        Some(BuildHasherDefault::<DefaultHasher>::default().hash_one((block, offset)))
    };
    PrefixHashes { marks: OFFSETS.iter().map_while(mark).collect(), key: None }
}

/// Reads a trace in Mooncake's format.
pub fn read(path: &str) -> Vec<Job> {
    let text = std::fs::read_to_string(path).unwrap();
    let lines =
        Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let number = |line: &Value, field: &str| line[field].as_u64().unwrap();
    let job = |line: &Value| Job {
        blocks: serde_json::from_value(line["hash_ids"].clone()).unwrap(),
        ..Job::new(
            ms(number(line, "timestamp") - number(&lines[0], "timestamp")),
            ms(TOKEN_MS * number(line, "output_length").max(1)),
        )
    };
    lines.iter().map(job).collect()
}

/// Conversations of up to six turns, which all start with the same `common` blocks.
pub fn conversations(count: u64, common: u64, span_ms: u64) -> Vec<Job> {
    let (mut random, mut jobs) = (StdRng::seed_from_u64(count), Vec::new());
    for conversation in 1..=count {
        let (mut at, mut blocks) = (random.random_range(0..span_ms), Vec::from_iter(0..common));
        for _ in 0..random.random_range(1..=6) {
            for _ in 0..random.random_range(1..8) {
                blocks.push(conversation << 16 | blocks.len() as u64);
            }
            let length = ms(TOKEN_MS * random.random_range(20..660));
            jobs.push(Job { blocks: blocks.clone(), ..Job::new(ms(at), length) });
            at += random.random_range(30_000..90_000);
        }
    }
    jobs.sort_by_key(|job| job.at);
    jobs
}

/// The hits on an engine for each worker, as a share of those of one pooled cache, and the busiest
/// engine's calls over the mean.
pub fn hits_and_balance(records: &[Record], engines: usize) -> (f64, f64) {
    let live = records.iter().filter(|record| !record.is_row);
    let mut calls = Vec::from_iter(live.map(|it| (it.start.unwrap(), &it.job.blocks)));
    calls.sort();
    let (mut pooled, mut own) = (Cache::default(), vec![Cache::default(); engines]);
    for ((_, engine), blocks) in &calls {
        pooled.read(blocks, CACHE_BLOCKS * engines);
        own[*engine].read(blocks, CACHE_BLOCKS);
    }
    let hits: usize = own.iter().map(|cache| cache.hits).sum();
    let busiest = own.iter().map(|cache| cache.calls).max().unwrap();
    (hits as f64 / pooled.hits as f64, (busiest * engines) as f64 / calls.len() as f64)
}

/// The least recently used block goes first.
#[derive(Clone, Default)]
struct Cache {
    last_use: HashMap<u64, (usize, usize)>,
    by_last_use: BTreeMap<(usize, usize), u64>,
    calls: usize,
    hits: usize,
}

impl Cache {
    fn read(&mut self, blocks: &[u64], capacity: usize) {
        self.calls += 1;
        self.hits += blocks.iter().take_while(|block| self.last_use.contains_key(block)).count();
        for (from_end, &block) in blocks.iter().rev().enumerate() {
            if let Some(before) = self.last_use.insert(block, (self.calls, from_end)) {
                self.by_last_use.remove(&before);
            }
            self.by_last_use.insert((self.calls, from_end), block);
        }
        while self.last_use.len() > capacity {
            self.last_use.remove(&self.by_last_use.pop_first().unwrap().1);
        }
    }
}
