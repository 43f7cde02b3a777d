//! One of a server's data-parallel ranks, or the whole server if calls can't choose: what its cache
//! holds, and how busy it is.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use inferry_affinity::{Blocks, Offer, PrefixHashes, Seen, TokenHashes};
use inferry_proto::smg::kv_event::Data;
use inferry_proto::smg::{EngineLoad, KvEventBatch};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tonic::Code;

use crate::adapters::Adapter;

const RESUBSCRIBE_AFTER: Duration = Duration::from_secs(1);
/// What was cached before a gap is unknown, so the guess serves for this long after one.
const GUESS_TIME: Duration = Duration::from_secs(60);
/// An engine tells its load at least every 5 s.
const LOAD_LIFETIME: Duration = Duration::from_secs(15);
/// With this much of its cache in use by running calls, a further one must wait or push others out.
const FULL: f64 = 0.9;
const MAX_SOURCES: usize = 1024;

#[derive(Default)]
pub(crate) struct Rank {
    /// This worker's.
    pub calls: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The guess: it holds what it was sent lately.
    seen: Seen,
    /// `None` while no events come.
    blocks: Option<Blocks>,
    last_gap: Option<Instant>,
    pressure: Option<(Instant, usize)>,
}

/// A prompt, in the two forms that caches are looked up by.
#[derive(Default)]
pub(crate) struct Wanted {
    pub prefix: PrefixHashes,
    /// `None` if the engine makes other tokens of it, for its images.
    pub token_hashes: Option<TokenHashes>,
}

impl State {
    fn sure_blocks(&self) -> Option<&Blocks> {
        self.blocks.as_ref().filter(|_| self.last_gap.is_none_or(|at| at.elapsed() > GUESS_TIME))
    }
}

impl Rank {
    pub fn offer(&self, prompt: &Wanted) -> Offer {
        let (load, state) =
            (self.calls.load(Relaxed).saturating_add(self.pressure()), self.state.lock());
        let blocks = state.sure_blocks().zip(prompt.token_hashes.as_ref());
        let known = blocks.and_then(|(blocks, token_hashes)| blocks.cached_tokens(token_hashes));
        state.seen.offer_knowing(&prompt.prefix, load, known)
    }

    pub fn cached_share(&self, prompt: &TokenHashes) -> Option<f64> {
        self.state.lock().sure_blocks()?.cached_share(prompt)
    }

    pub fn expect(&self, prompt: &Wanted) {
        let state = &mut *self.state.lock();
        state.seen.add(&prompt.prefix);
        state
            .blocks
            .iter_mut()
            .zip(&prompt.token_hashes)
            .for_each(|(blocks, token_hashes)| blocks.expect(token_hashes));
    }

    /// How many calls busier it is than this worker's own calls show.
    pub fn pressure(&self) -> usize {
        let told = self.state.lock().pressure.filter(|(at, _)| at.elapsed() < LOAD_LIFETIME);
        told.map_or(0, |(_, pressure)| pressure)
    }

    /// Others' calls count, waiting ones count twice, and a full cache as half as many again.
    fn note_load(&self, load: &EngineLoad) {
        let (running, waiting) = (load.running_requests as usize, load.waiting_requests as usize);
        let others = (running + waiting).saturating_sub(self.calls.load(Relaxed));
        let full = if load.token_usage >= FULL { running / 2 + 4 } else { 0 };
        self.state.lock().pressure = Some((Instant::now(), others + waiting + full));
    }

    fn note_gap(&self) {
        let state = &mut *self.state.lock();
        if state.blocks.take().is_some() {
            state.last_gap = Some(Instant::now());
        }
    }

    fn apply(&self, events: impl Iterator<Item = Data>) {
        let State { seen, blocks, .. } = &mut *self.state.lock();
        let blocks = blocks.get_or_insert_default();
        for event in events {
            match event {
                Data::Stored(stored) => {
                    let mut parent = stored.parent_block_hash;
                    for block in stored.blocks {
                        let hash = block.block_hash;
                        blocks.store(parent.replace(hash), hash, &block.token_ids);
                    }
                }
                Data::Removed(gone) => gone.block_hashes.iter().for_each(|it| blocks.remove(*it)),
                Data::Cleared(_) => (*seen, *blocks) = Default::default(),
            }
        }
    }
}

/// Keeps the ranks up to date. It ends if the server has no events.
pub(crate) async fn follow(adapter: &dyn Adapter, ranks: &[Rank]) {
    loop {
        match adapter.cache_events().await {
            Ok(mut batches) => {
                let mut numbers = BTreeMap::new();
                let end = loop {
                    match batches.next().await {
                        Some(Ok(batch)) => read(batch, ranks, &mut numbers),
                        end => break end,
                    }
                    tokio::task::coop::consume_budget().await;
                };
                ranks.iter().for_each(Rank::note_gap);
                if matches!(end, Some(Err(status)) if status.code() == Code::Unimplemented) {
                    return;
                }
            }
            Err(status) if status.code() == Code::Unimplemented => return,
            Err(_) => {}
        }
        sleep(RESUBSCRIBE_AFTER).await;
    }
}

/// `numbers` has the last batch's number from each of the engine's ranks.
fn read(batch: KvEventBatch, ranks: &[Rank], numbers: &mut BTreeMap<usize, u64>) {
    let source = usize::try_from(batch.dp_rank()).unwrap_or(usize::MAX);
    let rank = ranks.get(if ranks.len() == 1 { 0 } else { source });
    let Some(rank) = rank.filter(|_| source < MAX_SOURCES) else { return };
    // Where calls can't choose, the first rank's load stands for all.
    if let Some(load) = batch.load.as_ref().filter(|_| source < ranks.len()) {
        rank.note_load(load);
    }
    if batch.load.is_some_and(|load| load.load_only) {
        return;
    }
    let number = batch.sequence_number;
    if numbers.insert(source, number).is_some_and(|last| last.wrapping_add(1) != number) {
        rank.note_gap();
    }
    rank.apply(batch.events.into_iter().filter_map(|event| event.data));
}
