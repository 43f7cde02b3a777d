//! The frames that are kept for `replay`, within a budget.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What a job and a frame cost beyond the frames' own bytes.
const JOB_OVERHEAD: usize = 1024;
const FRAME_OVERHEAD: usize = 32;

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

/// One job's latest frames, encoded.
pub(crate) struct History {
    budget: Arc<Budget>,
    frames: VecDeque<Box<[u8]>>,
    first_seq: u64,
    bytes: usize,
}

impl History {
    pub fn new(budget: Arc<Budget>) -> Self {
        budget.histories.fetch_add(1, Relaxed);
        budget.used.fetch_add(JOB_OVERHEAD, Relaxed);
        Self { budget, frames: VecDeque::new(), first_seq: 0, bytes: 0 }
    }

    pub fn first_seq(&self) -> u64 {
        self.first_seq
    }

    pub fn next_seq(&self) -> u64 {
        self.first_seq + self.frames.len() as u64
    }

    pub fn push(&mut self, frame: &[u8]) {
        self.frames.push_back(frame.into());
        self.bytes += frame.len() + FRAME_OVERHEAD;
        self.budget.used.fetch_add(frame.len() + FRAME_OVERHEAD, Relaxed);
        while !self.budget.allows(self.bytes)
            && let Some(oldest) = self.frames.pop_front()
        {
            self.first_seq += 1;
            self.bytes -= oldest.len() + FRAME_OVERHEAD;
            self.budget.used.fetch_sub(oldest.len() + FRAME_OVERHEAD, Relaxed);
            if self.frames.len() < self.frames.capacity() / 4 {
                self.frames.shrink_to(2 * self.frames.len());
            }
        }
    }

    pub fn since(&self, seq: u64) -> impl Iterator<Item = &[u8]> {
        self.frames.iter().skip(seq.saturating_sub(self.first_seq) as usize).map(AsRef::as_ref)
    }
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
}
