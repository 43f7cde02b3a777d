//! A batch's stream: what the server says of it, and changes to its settings.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_nats::jetstream::ErrorCode;
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::OwnedMutexGuard;

use crate::{Batch, Error, Manifest};

/// The least room that is worth reserving.
const LEAST_BYTES: u64 = 16 << 10;

/// A batch as it was when it was looked up.
#[derive(Clone, Debug)]
pub struct Info {
    pub batch: Batch,
    pub manifest: Manifest,
    pub created: Timestamp,
    pub last_write: Timestamp,
    pub bytes: u64,
    /// It changes with each write.
    pub last_seq: u64,
    pub(crate) first_seq: u64,
    pub(crate) messages: u64,
    /// Whole, since an update resets whatever it leaves out.
    config: Value,
}

#[derive(Deserialize)]
pub(crate) struct Stream {
    pub config: Value,
    created: String,
    state: StreamState,
}

#[derive(Deserialize)]
struct StreamState {
    messages: u64,
    bytes: u64,
    first_seq: u64,
    last_seq: u64,
    last_ts: String,
    subjects: Option<BTreeMap<String, u64>>,
}

impl Batch {
    pub async fn info(&self) -> Result<Info, Error> {
        Ok(Info::new(self.clone(), self.manage("INFO", Value::Null).await?))
    }

    /// The first 100,000 of the stream's subjects that match `filter`, and how many messages each has.
    pub(crate) async fn subjects(&self, filter: String) -> Result<BTreeMap<String, u64>, Error> {
        let stream: Stream = self.manage("INFO", json!({"subjects_filter": filter})).await?;
        Ok(stream.state.subjects.unwrap_or_default())
    }

    /// Removes the messages up to and including `seq`.
    pub async fn purge(&self, seq: u64) -> Result<(), Error> {
        self.manage::<IgnoredAny>("PURGE", json!({"seq": seq + 1})).await.map(drop)
    }

    pub(crate) async fn manage<T: DeserializeOwned>(
        &self,
        action: &str,
        body: Value,
    ) -> Result<T, Error> {
        match self.store.api(&format!("STREAM.{action}.{}", self.stream), body).await {
            Err(error) if error.is(ErrorCode::STREAM_NOT_FOUND) => {
                Err(Error::NoBatch(self.id.clone()))
            }
            outcome => outcome,
        }
    }
}

impl Info {
    pub(crate) fn new(batch: Batch, Stream { config, created, state }: Stream) -> Self {
        let created: Timestamp = created.parse().unwrap_or_default();
        let manifest = Manifest::of_stream(&config);
        Self {
            batch: Batch { version: manifest.version, ..batch },
            manifest,
            created,
            last_write: state.last_ts.parse().map_or(created, |last| created.max(last)),
            bytes: state.bytes,
            last_seq: state.last_seq,
            first_seq: state.first_seq,
            messages: state.messages,
            config,
        }
    }

    pub async fn refresh(&mut self) -> Result<(), Error> {
        *self = self.batch.info().await?;
        Ok(())
    }

    pub fn replicas(&self) -> u8 {
        self.config["num_replicas"].as_u64().map_or(1, |replicas| replicas as u8)
    }

    /// Whether single messages can be read, which every user of a batch needs.
    pub fn allows_direct(&self) -> bool {
        self.config["allow_direct"] == true
    }

    /// Whether a submitter has taken results out, to make room for more rows.
    pub fn was_purged(&self) -> bool {
        self.first_seq > 1 && self.manifest.digest.is_some()
    }

    /// How many messages were stored and are gone.
    pub(crate) fn removed(&self) -> u64 {
        self.last_seq.saturating_sub(self.messages)
    }

    pub fn idle_seconds(&self) -> u64 {
        Timestamp::now().duration_since(self.last_write).as_secs().try_into().unwrap_or(0)
    }

    /// In Unix seconds. A gateway's batch may end long after its last write.
    pub fn expires_at(&self) -> Option<i64> {
        let from = self.last_write.as_second().max(self.manifest.api.ended_at.unwrap_or(0));
        Some(from.saturating_add_unsigned(self.manifest.retention_seconds?))
    }

    pub fn has_expired(&self) -> bool {
        self.expires_at().is_some_and(|at| at < Timestamp::now().as_second())
    }

    /// Stores these settings, unless they are there already.
    pub async fn update(&mut self, manifest: Manifest, replicas: u8) -> Result<(), Error> {
        if manifest == self.manifest && replicas == self.replicas() && self.allows_direct() {
            return Ok(());
        }
        let description = json!(manifest).to_string();
        self.set(
            json!({"description": description, "num_replicas": replicas, "allow_direct": true}),
        )
        .await?;
        self.manifest = manifest;
        self.batch.store.announce_change().await;
        Ok(())
    }

    /// Changes the manifest as it is now.
    pub async fn change(&mut self, change: impl FnOnce(&mut Manifest)) -> Result<(), Error> {
        let _turn = self.turn().await?;
        let mut manifest = self.manifest.clone();
        change(&mut manifest);
        self.update(manifest, self.replicas()).await
    }

    /// Workers stop the batch's rows, and take no more. Its results stay.
    pub async fn cancel(&mut self) -> Result<(), Error> {
        self.change(|manifest| manifest.cancelled = true).await
    }

    pub async fn delete(&self) -> Result<(), Error> {
        match self.batch.manage::<IgnoredAny>("DELETE", Value::Null).await {
            Ok(_) | Err(Error::NoBatch(_)) => self.batch.store.announce_change().await,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Only where an account makes each stream reserve its room.
    fn reserved(&self) -> Option<u64> {
        self.config["max_bytes"].as_u64().filter(|&bytes| bytes > 0)
    }

    pub fn is_filling(&self) -> bool {
        self.manifest.digest.is_some() && self.reserved().is_some_and(|room| self.bytes > room / 2)
    }

    /// Reserves up to twice the room. False if there is no more.
    pub async fn grow(&mut self) -> Result<bool, Error> {
        let _turn = self.turn().await?;
        let Some(room) = self.reserved() else { return Ok(false) };
        for more in smaller_sizes(room) {
            match self.set(json!({"max_bytes": room.saturating_add(more)})).await {
                Err(error) if error.is_about_size() => {}
                outcome => return outcome.map(|()| true),
            }
        }
        Ok(false)
    }

    /// Leaves the room that the stream does not use to others.
    pub async fn shrink(&mut self) -> Result<(), Error> {
        let needed = self.bytes + LEAST_BYTES;
        if self.reserved().is_some_and(|room| room > needed) {
            let _turn = self.turn().await?;
            self.set(json!({"max_bytes": needed.max(self.bytes + LEAST_BYTES)})).await?;
        }
        Ok(())
    }

    /// Looks the batch up again, and keeps this process's other changes out meanwhile. JetStream can't
    /// make an update depend on what it replaces.
    async fn turn(&mut self) -> Result<OwnedMutexGuard<()>, Error> {
        let turn = Arc::clone(&self.batch.store.changing).lock_owned().await;
        self.refresh().await.map(|()| turn)
    }

    async fn set(&mut self, mut settings: Value) -> Result<(), Error> {
        let mut config = self.config.clone();
        for (name, value) in settings.as_object_mut().into_iter().flatten() {
            config[name] = value.take();
        }
        self.batch.manage::<IgnoredAny>("UPDATE", config.clone()).await?;
        self.config = config;
        Ok(())
    }
}

/// The sizes to ask for in turn. No call tells how much room a server has left.
pub(crate) fn smaller_sizes(bytes: u64) -> impl Iterator<Item = u64> {
    let halve = |bytes: &u64| Some(bytes / 2).filter(|&half| half >= LEAST_BYTES);
    std::iter::successors(Some(bytes.max(LEAST_BYTES)), halve)
}
