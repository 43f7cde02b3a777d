//! The frames that are kept for `replay`, within a budget.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What a job and a frame cost beyond the frames' own bytes.
const JOB_OVERHEAD: usize = 1024;
const FRAME_OVERHEAD: usize = 32;
const BLOCK_BYTES: RangeInclusive<usize> = 512..=8192;

pub(crate) struct Budget {
    per_job: usize,
    per_worker: usize,
    used: AtomicUsize,
    histories: AtomicUsize,
}

impl Budget {
    pub fn new(per_job: usize, per_worker: usize) -> Self {
        Self { per_job, per_worker, used: 0.into(), histories: 0.into() }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Past half of the budget, ended jobs are forgotten and the rest get equal shares. The other
    /// half is room for new jobs, while old ones shrink.
    pub fn is_tight(&self) -> bool {
        self.used() > self.per_worker / 2
    }

    fn allows(&self, job_bytes: usize) -> bool {
        let share = || self.per_worker / 2 / self.histories.load(Relaxed).max(1);
        job_bytes <= self.per_job
            && (!self.is_tight() || (job_bytes <= share() && self.used() <= self.per_worker))
    }
}

/// One job's latest frames, encoded, each after its length. They lie end to end in a few blocks, so
/// that a token allocates nothing.
pub(crate) struct History {
    budget: Arc<Budget>,
    closed: VecDeque<Vec<u8>>,
    open: Vec<u8>,
    /// How much of the first block is forgotten.
    start: usize,
    first_seq: u64,
    next_seq: u64,
    bytes: usize,
}

impl History {
    pub fn new(budget: Arc<Budget>) -> Self {
        budget.histories.fetch_add(1, Relaxed);
        budget.used.fetch_add(JOB_OVERHEAD, Relaxed);
        let (closed, open) = Default::default();
        Self { budget, closed, open, start: 0, first_seq: 0, next_seq: 0, bytes: 0 }
    }

    pub fn first_seq(&self) -> u64 {
        self.first_seq
    }

    pub fn next_seq(&self) -> u64 {
        self.next_seq
    }

    pub fn push(&mut self, frame: &[u8]) {
        let bytes = size_of::<u32>() + frame.len();
        if self.open.capacity() - self.open.len() < bytes {
            // Unused room is not in the budget, so it stays a small part of what is.
            let room = (self.bytes / 8).clamp(*BLOCK_BYTES.start(), *BLOCK_BYTES.end());
            let next = Vec::with_capacity(bytes * (room / bytes).max(1));
            let mut full = std::mem::replace(&mut self.open, next);
            full.shrink_to_fit();
            self.closed.extend((!full.is_empty()).then_some(full));
        }
        self.open.extend_from_slice(&(frame.len() as u32).to_le_bytes());
        self.open.extend_from_slice(frame);
        self.next_seq += 1;
        self.bytes += frame.len() + FRAME_OVERHEAD;
        self.budget.used.fetch_add(frame.len() + FRAME_OVERHEAD, Relaxed);
        while !self.budget.allows(self.bytes) && self.first_seq < self.next_seq {
            self.forget_oldest();
        }
    }

    pub fn since(&self, seq: u64) -> impl Iterator<Item = &[u8]> {
        let starts = std::iter::once(self.start).chain(std::iter::repeat(0));
        let blocks = self.closed.iter().chain([&self.open]).zip(starts);
        let kept = blocks.flat_map(|(block, start)| frames(&block[start..]));
        kept.skip(seq.saturating_sub(self.first_seq) as usize)
    }

    fn forget_oldest(&mut self) {
        let length = self.since(0).next().map_or(0, <[u8]>::len);
        self.first_seq += 1;
        self.bytes -= length + FRAME_OVERHEAD;
        self.budget.used.fetch_sub(length + FRAME_OVERHEAD, Relaxed);
        self.start += size_of::<u32>() + length;
        if self.start == self.closed.front().unwrap_or(&self.open).len() {
            self.start = 0;
            if self.closed.pop_front().is_none() {
                self.open = Vec::new();
            } else if self.closed.len() < self.closed.capacity() / 4 {
                self.closed.shrink_to(2 * self.closed.len());
            }
        }
    }
}

fn frames(mut block: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = block.split_first_chunk()?;
        let frame;
        (frame, block) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        Some(frame)
    })
}

impl Drop for History {
    fn drop(&mut self) {
        self.budget.histories.fetch_sub(1, Relaxed);
        self.budget.used.fetch_sub(self.bytes + JOB_OVERHEAD, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_share_the_budget_and_give_it_all_back() {
        let budget = Arc::new(Budget::new(40_000, 100_000));
        let mut histories = Vec::new();
        for _ in 0..8 {
            histories.push(History::new(Arc::clone(&budget)));
            for _ in 0..1000 {
                histories.iter_mut().for_each(|history| history.push(&[0; 68]));
                assert!(budget.used() <= 100_000);
            }
            let least = (50_000 / histories.len()).min(40_000) / 100;
            for history in &histories {
                assert!((least..=400).contains(&history.since(0).count()));
            }
        }
        assert_eq!((histories[0].next_seq(), histories[7].next_seq()), (8000, 1000));
        histories.clear();
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn the_latest_frames_come_back_whole_whatever_their_sizes() {
        let mut history = History::new(Arc::new(Budget::new(5000, 1 << 20)));
        let frame = |seq: u64| {
            vec![seq as u8; [1, 70, 0, 600, 1020, 3000, 9, 6000][(seq * seq / 7 % 8) as usize]]
        };
        for seq in 0..500 {
            history.push(&frame(seq));
            let first = history.first_seq();
            assert_eq!(first > seq, frame(seq).len() > 5000);
            for from in [first, seq.max(first)] {
                assert!(history.since(from).eq((from..=seq).map(frame)));
            }
        }
    }
}
