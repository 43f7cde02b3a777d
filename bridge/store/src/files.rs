//! Uploaded files. They share one stream, since an account may have few.

use async_nats::HeaderMap;
use bytes::Bytes;
use inferry_schemas::Tenant;
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{Batch, BatchId, Error, Store, hex};

/// Where each stream must reserve its room, this one starts small and grows.
const FIRST_BYTES: u64 = 1 << 20;
const HEAD: &str = "head";

pub struct Files {
    stream: Batch,
}

/// What is stored beside a file's chunks. Times are in Unix seconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct File {
    pub id: String,
    /// A hash of its tenant's name.
    owner: String,
    pub name: String,
    pub bytes: u64,
    pub chunks: u64,
    pub created_at: i64,
    pub expires_at: i64,
    /// False while it is uploaded, and for good if its gateway died meanwhile.
    pub is_whole: bool,
}

impl File {
    /// `id` must be fit to be a batch's.
    pub fn new(tenant: &Tenant, id: String, seconds: u64) -> Self {
        let created_at = Timestamp::now().as_second();
        let expires_at = created_at.saturating_add_unsigned(seconds);
        Self { id, owner: owner(tenant), created_at, expires_at, ..Self::default() }
    }

    pub fn has_expired(&self) -> bool {
        self.expires_at <= Timestamp::now().as_second()
    }
}

impl Store {
    pub fn files(&self) -> Files {
        let id = BatchId::of_files();
        Files {
            stream: Batch { store: self.clone(), stream: self.stream_name(&id), id, version: 1 },
        }
    }
}

impl Files {
    pub async fn create_stream(&self, replicas: u8) -> Result<(), Error> {
        let Batch { store, id, .. } = &self.stream;
        match self.stream.info().await {
            Err(Error::NoBatch(_)) => {
                let description = json!({"version": 1, "holds": "uploaded files"}).to_string();
                store.create_stream(id, description, replicas, FIRST_BYTES).await
            }
            outcome => outcome.map(drop),
        }
    }

    /// The most that one chunk may have.
    pub fn chunk_bytes(&self) -> usize {
        self.stream.part_bytes()
    }

    pub async fn put(&self, file: &File) -> Result<(), Error> {
        self.write(self.subject(file, HEAD), json!(file).to_string().into()).await
    }

    pub async fn put_chunk(&self, file: &File, index: u64, chunk: Bytes) -> Result<(), Error> {
        self.write(self.subject(file, index), chunk).await
    }

    pub async fn chunk(&self, file: &File, index: u64) -> Result<Bytes, Error> {
        let message = self.stream.last(&self.subject(file, index)).await?;
        Ok(message.ok_or_else(Error::missing)?.payload)
    }

    /// Even one that has expired. `id` may be any text.
    pub async fn get(&self, tenant: &Tenant, id: &str) -> Result<Option<File>, Error> {
        match id.parse::<BatchId>() {
            Ok(id) => Ok(self.matching(&owner(tenant), &id.to_string()).await?.pop()),
            Err(_) => Ok(None),
        }
    }

    /// A tenant's files, or everyone's, expired ones too.
    pub async fn list(&self, tenant: Option<&Tenant>) -> Result<Vec<File>, Error> {
        self.matching(&tenant.map_or("*".to_owned(), owner), "*").await
    }

    pub async fn count(&self, tenant: &Tenant) -> Result<usize, Error> {
        Ok(self.heads(&owner(tenant), "*").await?.len())
    }

    pub async fn remove(&self, file: &File) -> Result<(), Error> {
        let filter = json!({"filter": self.subject(file, "*")});
        self.stream.manage::<IgnoredAny>("PURGE", filter).await?;
        self.stream.info().await?.shrink().await
    }

    async fn heads(&self, owner: &str, id: &str) -> Result<Vec<String>, Error> {
        let filter = self.stream.subject(owner, format_args!("{id}.{HEAD}"));
        match self.stream.subjects(filter).await {
            Err(Error::NoBatch(_)) => Ok(Vec::new()),
            outcome => Ok(outcome?.into_keys().collect()),
        }
    }

    async fn matching(&self, owner: &str, id: &str) -> Result<Vec<File>, Error> {
        let mut files = Vec::new();
        for subjects in self.heads(owner, id).await?.chunks(256) {
            let heads = subjects.iter().map(|subject| self.stream.last(subject));
            let heads = futures_util::future::try_join_all(heads).await?.into_iter().flatten();
            files.extend(
                heads.filter_map(|head| serde_json::from_slice::<File>(&head.payload).ok()),
            );
        }
        Ok(files)
    }

    async fn write(&self, subject: String, payload: Bytes) -> Result<(), Error> {
        loop {
            match self.stream.store.put(subject.clone(), HeaderMap::new(), payload.clone()).await {
                Err(Error::Full(_)) if self.stream.info().await?.grow().await? => {}
                outcome => return outcome.map(drop),
            }
        }
    }

    fn subject(&self, file: &File, last: impl std::fmt::Display) -> String {
        self.stream.subject(&file.owner, format_args!("{}.{last}", file.id))
    }
}

fn owner(tenant: &Tenant) -> String {
    format!("{:.32}", hex(&Sha256::digest(tenant.as_str())))
}
