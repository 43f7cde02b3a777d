//! What gateways do for batches with no request: they queue files' rows, take that over from a gateway
//! that died, and remove what has expired.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use inferry_batch::Error;
use inferry_batch::hosted::{self, HEARTBEAT, Standing};
use inferry_store::{Error as StoreError, File, Info};
use tokio::time::{sleep, timeout};

use super::Batches;

const SWEEP_EVERY: Duration = Duration::from_secs(5);
/// Listing costs the server more with each batch and file that it keeps.
const PAUSE_PER_ITEM: Duration = Duration::from_millis(10);
const LOOKS_AT_ONCE: usize = 8;
/// A loader that is stuck then leaves its batch to the next.
const LONGEST_LOAD: Duration = Duration::from_secs(1800);

/// Never ends.
pub(crate) async fn keep(batches: Arc<Batches>) {
    loop {
        let items = match batches.sweep().await {
            // Without permission, each attempt is an error in the server's log.
            Err(Error::Store(StoreError::Silent)) if !batches.has_answered.load(Relaxed) => {
                batches.first_answer.notified().await;
                0
            }
            outcome => outcome
                .inspect_err(|error| tracing::debug!(%error, "can't look after batches"))
                .unwrap_or(0),
        };
        sleep(SWEEP_EVERY.max(PAUSE_PER_ITEM * items as u32)).await;
    }
}

/// A file's chunks outlast its deletion until the batches that run it have ended.
pub(super) fn is_in_use(file: &File, batches: &[Info]) -> bool {
    let mut states = batches.iter().map(|info| &info.manifest.api);
    states.any(|api| api.file.as_ref() == Some(&file.id) && api.counts.is_none())
}

impl Batches {
    /// Returns how many batches and files there are.
    async fn sweep(self: &Arc<Self>) -> Result<usize, Error> {
        let batches = self.store.list().await?;
        self.note_answer();
        let own =
            Vec::from_iter(batches.iter().filter(|it| it.manifest.api.file.is_some()).cloned());
        let look = |info: Info| async move {
            match info.has_expired() {
                true => drop(info.delete().await),
                false => drop(Arc::clone(self).look_at(info).await),
            }
        };
        stream::iter(own).for_each_concurrent(LOOKS_AT_ONCE, look).await;

        for (model, backlog) in &self.held {
            let mut rows = 0;
            for info in batches
                .iter()
                .filter(|it| !it.manifest.cancelled && it.manifest.api.counts.is_none())
            {
                rows = info.queue(model).rows_left().await.unwrap_or(0).saturating_add(rows);
            }
            backlog.set(rows.try_into().unwrap_or(i64::MAX));
        }

        let files = self.store.files();
        let all = files.list(None).await?;
        for file in &all {
            if file.has_expired() && !is_in_use(file, &batches) {
                files.remove(file).await?;
            }
        }
        Ok(batches.len() + all.len())
    }

    pub(super) async fn look_at(
        self: Arc<Self>,
        mut info: Info,
    ) -> Result<(Info, Standing), Error> {
        let standing = hosted::look_at(&mut info).await?;
        if standing.needs_loading && self.loading.lock().insert(info.batch.id().clone()) {
            tokio::spawn(Arc::clone(&self).load(info.clone()));
        }
        Ok((info, standing))
    }

    async fn load(self: Arc<Self>, info: Info) {
        let beat = async {
            loop {
                let _ = hosted::beat(&info).await;
                sleep(HEARTBEAT).await;
            }
        };
        let (client, policy, own) = (self.client.clone(), self.policy.get(), info.clone());
        let held = Vec::from_iter(self.held.iter().map(|(model, _)| model.clone()));
        let runtime = tokio::runtime::Handle::current();
        // Reading a file would hold up the streams.
        let work = move || {
            let tenant = own.manifest.tenant();
            let (client, check) =
                (client.with_tenant(tenant.clone()), |it: &str| policy.check_model(&tenant, it));
            runtime.block_on(async {
                timeout(LONGEST_LOAD, hosted::load(&client, own, &held, check)).await
            })
        };
        let load = async {
            let _turn = self.loaders.acquire().await;
            tokio::task::spawn_blocking(work).await
        };
        let outcome = tokio::select! {
            outcome = load => outcome,
            never = beat => never,
        };
        if let Ok(Ok(Err(error))) = outcome {
            tracing::warn!(batch = %info.batch.id(), %error, "can't queue a file's rows yet");
        }
        self.loading.lock().remove(info.batch.id());
    }
}
