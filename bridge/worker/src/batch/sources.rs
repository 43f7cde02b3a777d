//! Which batches have rows for this worker's model, and whose turn it is.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use inferry_schemas::Tenant;
use inferry_store::{BatchId, Error, Info, Queue};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Rows;

/// Submitters announce their changes, so this is for other programs, and for a late JetStream.
const LIST_EVERY: Duration = Duration::from_secs(2);
/// Listing costs the server more with each batch that it keeps.
const LIST_PAUSE_PER_BATCH: Duration = Duration::from_millis(10);
/// Without permission to use JetStream, each attempt is an error in the server's log.
const LONGEST_LIST_PAUSE: Duration = Duration::from_secs(30);
const LEAST_LIST_PAUSE: Duration = Duration::from_millis(50);
const EMPTY_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
/// A scrape waits for it.
const BACKLOG_TIMEOUT: Duration = Duration::from_secs(2);
const CHECKS_AT_ONCE: usize = 16;

/// A batch, and which of the model's names its rows ask for.
type Key = (BatchId, usize);

#[derive(Default)]
pub(crate) struct Sources {
    all: Mutex<HashMap<Key, Arc<Source>>>,
    /// Those with rows that wait, or that run somewhere and may come back.
    awake: Mutex<HashMap<Key, Arc<Source>>>,
    needs_listing: Notify,
    obstacle: Mutex<Option<&'static str>>,
}

pub(super) struct Source {
    key: Key,
    pub queue: Queue,
    pub tenant: Tenant,
    /// Fires when the batch is cancelled or deleted.
    pub ended: CancellationToken,
    /// Has a clone for each of its rows that has a slot here, or is about to.
    pub running: Arc<()>,
    /// A batch may be deleted and made again.
    created: Timestamp,
    state: Mutex<State>,
}

/// The batch that a tenant's next rows come from.
pub(super) struct Turn {
    pub source: Arc<Source>,
    /// How many of its batches are ready.
    pub among: usize,
    /// None of them had a row when it was last asked.
    pub is_doubtful: bool,
}

struct State {
    last_take: Instant,
    was_empty: bool,
    /// The stream's last sequence when the queue was found drained, and since when it has been so.
    drained: Option<(u64, Instant)>,
    checked: Instant,
}

impl Source {
    pub fn note_taken(&self, rows: usize) {
        let mut state = self.state.lock();
        (state.last_take, state.was_empty) = (Instant::now(), rows == 0);
    }

    /// A drained queue is checked ever less often, and not never, since a replica may have lagged.
    fn needs_check(&self, info: &Info) -> bool {
        let state = self.state.lock();
        match state.drained {
            Some((seq, since)) if seq == info.last_seq => {
                state.checked.elapsed() >= (state.checked - since).min(LONGEST_SLEEP)
            }
            _ => state.was_empty,
        }
    }
}

impl Sources {
    /// Why this worker takes no rows at all, for a submitter to tell its user.
    pub fn obstacle(&self) -> Option<&'static str> {
        *self.obstacle.lock()
    }

    pub(super) fn set_obstacle(&self, obstacle: Option<&'static str>) {
        *self.obstacle.lock() = obstacle;
    }

    pub fn any_awake(&self, tenant: &Tenant) -> bool {
        self.awake.lock().values().any(|source| source.tenant == *tenant)
    }

    /// The rows that no worker has finished. `None` if JetStream does not tell in time.
    pub async fn backlog(&self) -> Option<u64> {
        let awake = Vec::from_iter(self.awake.lock().values().cloned());
        let counts = awake.into_iter().map(|source| async move { source.queue.rows_left().await });
        let counts = stream::iter(Vec::from_iter(counts)).buffer_unordered(CHECKS_AT_ONCE);
        let sum = counts.try_fold(0, |sum, rows| std::future::ready(Ok(rows.saturating_add(sum))));
        timeout(BACKLOG_TIMEOUT, sum).await.ok()?.ok()
    }

    /// The tenant's batch with the fewest rows here. So its batches share its slots evenly, however
    /// long their rows take.
    pub(super) fn next(&self, tenant: &Tenant) -> Option<Turn> {
        let awake = self.awake.lock();
        let ready: Vec<_> = (awake.values().filter(|source| source.tenant == *tenant))
            .filter_map(|source| {
                let State { last_take, was_empty, .. } = *source.state.lock();
                let is_ready = !was_empty || last_take.elapsed() >= EMPTY_PAUSE;
                is_ready
                    .then(|| ((Arc::strong_count(&source.running), last_take), source, was_empty))
            })
            .collect();
        let (_, source, _) = ready.iter().min_by_key(|(order, ..)| order)?;
        let is_doubtful = ready.iter().all(|&(.., was_empty)| was_empty);
        Some(Turn { source: Arc::clone(source), among: ready.len(), is_doubtful })
    }

    /// Until it answers a check. Waiting for a stream that is down would hold up the others.
    pub(super) fn set_aside(&self, source: &Source) {
        self.awake.lock().remove(&source.key);
        self.needs_listing.notify_one();
    }

    fn end(&self, id: &BatchId) {
        self.awake.lock().retain(|key, _| key.0 != *id);
        self.all
            .lock()
            .extract_if(|key, _| key.0 == *id)
            .for_each(|(_, source)| source.ended.cancel());
    }

    fn source(&self, info: &Info, (at, model): (usize, &str)) -> Arc<Source> {
        let key = (info.batch.id().clone(), at);
        if self.all.lock().get(&key).is_some_and(|source| source.created != info.created) {
            self.end(&key.0);
        }
        let now = Instant::now();
        let new = || Source {
            key: key.clone(),
            queue: info.queue(model),
            tenant: info.manifest.tenant(),
            ended: CancellationToken::new(),
            running: Arc::default(),
            created: info.created,
            state: State { last_take: now, was_empty: true, drained: None, checked: now }.into(),
        };
        Arc::clone(self.all.lock().entry(key.clone()).or_insert_with(|| Arc::new(new())))
    }
}

/// Keeps the sources up to date. Never ends.
pub(super) async fn watch(rows: Arc<Rows>) {
    let store = &rows.store;
    let mut changes = stream::iter(store.changes().await).flatten().chain(stream::pending());
    let (mut backoff, mut complaints) = (LEAST_LIST_PAUSE, BTreeSet::new());
    loop {
        let listed = store.list().await;
        rows.sources.set_obstacle(listed.as_ref().err().and_then(obstacle));
        let pause = match listed {
            Ok(batches) => {
                let pause = LIST_EVERY.max(LIST_PAUSE_PER_BATCH * batches.len() as u32);
                let troubles = update(&rows, batches).await;
                for (batch, cause) in troubles.difference(&complaints) {
                    tracing::warn!(%batch, cause, "can't take rows");
                }
                (backoff, complaints) = (LEAST_LIST_PAUSE, troubles);
                pause
            }
            Err(error) => {
                tracing::debug!(%error, "can't list batches");
                let is_connected = rows.runner.replies.bus.is_connected();
                let is_ignored = is_connected && matches!(error, Error::Silent);
                backoff =
                    (backoff * 2).min(if is_ignored { LONGEST_LIST_PAUSE } else { LIST_EVERY });
                backoff
            }
        };
        sleep(LEAST_LIST_PAUSE).await;
        tokio::select! {
            () = sleep(pause) => {}
            _ = changes.next() => {}
            () = rows.sources.needs_listing.notified() => {}
        }
        while changes.next().now_or_never().is_some() {}
    }
}

fn obstacle(error: &Error) -> Option<&'static str> {
    match error {
        Error::NoJetStream => Some(
            "it finds no JetStream. On a leaf node it needs --js-domain, and in another account \
             --js-api-prefix",
        ),
        Error::Silent => Some(
            "JetStream does not answer it. Its user may lack permission, or its --js-domain or \
             --js-api-prefix may be wrong",
        ),
        _ => None,
    }
}

/// Returns what went wrong with which batch.
async fn update(rows: &Arc<Rows>, batches: Vec<Info>) -> BTreeSet<(BatchId, String)> {
    let mut unlisted: BTreeSet<_> =
        rows.sources.all.lock().keys().map(|key| key.0.clone()).collect();
    batches.iter().for_each(|info| _ = unlisted.remove(info.batch.id()));
    for id in unlisted {
        // A listing also leaves out a stream that is electing a leader.
        if matches!(rows.store.find(&id).await, Ok(None)) {
            rows.sources.end(&id);
        }
    }
    let checks = batches.into_iter().rev().map(|info| async move {
        let error = check(rows, &info).await.err()?;
        if let Error::Full(cause) = &error {
            info.batch.announce_full(cause).await;
        }
        Some((info.batch.id().clone(), error.to_string()))
    });
    let checks: Vec<_> = checks.collect();
    stream::iter(checks)
        .buffer_unordered(CHECKS_AT_ONCE)
        .filter_map(std::future::ready)
        .collect()
        .await
}

async fn check(rows: &Arc<Rows>, info: &Info) -> Result<(), Error> {
    let (sources, id) = (&rows.sources, info.batch.id());
    if info.has_expired() {
        sources.end(id);
        info.delete().await?;
        tracing::info!(batch = %id, "deleted a batch that had outlived its retention");
        return Ok(());
    } else if info.manifest.cancelled {
        sources.end(id);
        return Ok(());
    } else if info.manifest.is_unread() {
        return Ok(());
    } else if !info.allows_direct() {
        return Err(Error::Unavailable("the batch's stream needs `allow_direct`".to_owned()));
    }
    for name in Vec::from_iter(rows.runner.model.names().enumerate()) {
        wake_if_due(rows, info, sources.source(info, name)).await?;
    }
    Ok(())
}

async fn wake_if_due(rows: &Arc<Rows>, info: &Info, source: Arc<Source>) -> Result<(), Error> {
    let (sources, id) = (&rows.sources, info.batch.id());
    if !source.needs_check(info) {
        return Ok(());
    }
    let has_work = source.queue.has_rows().await? && source.queue.join().await?;
    let (mut state, now) = (source.state.lock(), Instant::now());
    let since = state.drained.filter(|(seq, _)| *seq == info.last_seq).map_or(now, |(_, at)| at);
    (state.drained, state.checked) = ((!has_work).then_some((info.last_seq, since)), now);
    state.was_empty = !has_work;
    drop(state);
    if !has_work {
        sources.awake.lock().remove(&source.key);
    } else if sources.awake.lock().insert(source.key.clone(), Arc::clone(&source)).is_none() {
        tracing::info!(batch = %id, "taking rows");
        rows.wake(&source.tenant);
    }
    Ok(())
}
