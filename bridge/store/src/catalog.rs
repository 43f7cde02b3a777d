//! Finding, making and changing batches. A batch's manifest is its stream's description, so one
//! listing shows them all, and a batch can be cancelled while the store is full.

use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use inferry_schemas::Tenant;
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Batch, BatchId, Error, Store, VERSION};

/// Long enough for two submitters at once. A later one looks at what is stored.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(10);

/// A stream that another program made may have none of this.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub version: u32,
    /// The input's name, for people.
    pub input: Option<String>,
    /// The SHA-256 of the input's rows.
    pub digest: Option<String>,
    pub rows: Option<u64>,
    /// Workers delete the batch once nothing has been written to it for this long.
    pub retention_seconds: Option<u64>,
    pub cancelled: bool,
    /// Text, so that a bad name from another program does not void the rest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// A later inferry's fields, which a change must keep.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Default for Manifest {
    fn default() -> Self {
        Self {
            version: VERSION,
            input: None,
            digest: None,
            rows: None,
            retention_seconds: None,
            cancelled: false,
            tenant: None,
            other: Map::new(),
        }
    }
}

impl Manifest {
    pub fn tenant(&self) -> Tenant {
        self.tenant.as_ref().and_then(|name| name.parse().ok()).unwrap_or_default()
    }
}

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
    /// Whole, since an update resets whatever it leaves out.
    config: Value,
}

#[derive(Deserialize)]
struct Stream {
    config: Value,
    created: String,
    state: StreamState,
}

#[derive(Deserialize)]
struct StreamState {
    bytes: u64,
    last_seq: u64,
    last_ts: String,
}

#[derive(Deserialize)]
struct Page<T> {
    total: usize,
    streams: Option<Vec<T>>,
}

impl Store {
    /// Every batch of this version, oldest first.
    pub async fn list(&self) -> Result<Vec<Info>, Error> {
        let (mut infos, mut offset) = (Vec::new(), 0);
        loop {
            let request = json!({"subject": self.subject(">"), "offset": offset});
            let page: Page<Stream> = self.api("STREAM.LIST", request).await?;
            let streams = page.streams.unwrap_or_default();
            offset += streams.len();
            let is_last = streams.is_empty() || offset >= page.total;
            infos.extend(streams.into_iter().filter_map(|stream| self.info_of(stream)?.ok()));
            if is_last {
                infos.sort_by_key(|info| info.created);
                return Ok(infos);
            }
        }
    }

    /// Looks in every version's subjects, so that a newer batch is not taken for a missing one.
    pub async fn find(&self, id: &BatchId) -> Result<Option<Info>, Error> {
        let subject = format!("{}.batch.*.{id}.>", self.subjects.prefix());
        let page: Page<String> = self.api("STREAM.NAMES", json!({"subject": subject})).await?;
        for name in page.streams.unwrap_or_default() {
            match self.api::<Stream>(&format!("STREAM.INFO.{name}"), Value::Null).await {
                Ok(stream) => match manifest_of(&stream.config).version {
                    VERSION => return self.info_of(stream).transpose(),
                    version => return Err(Error::Newer(id.clone(), version)),
                },
                Err(error) if error.is(ErrorCode::STREAM_NOT_FOUND) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    pub async fn open(&self, id: &BatchId) -> Result<Info, Error> {
        self.find(id).await?.ok_or_else(|| Error::NoBatch(id.clone()))
    }

    pub async fn create(
        &self,
        id: &BatchId,
        manifest: &Manifest,
        replicas: u8,
    ) -> Result<Info, Error> {
        let name = self.stream_name(id);
        let config = json!({
            "name": name,
            "subjects": [self.subject(format_args!("{id}.>"))],
            "description": json!(manifest).to_string(),
            "storage": "file",
            "num_replicas": replicas,
            // Under a limit, a write must fail and not push an older one out.
            "discard": "new",
            "allow_direct": true,
            "duplicate_window": DUPLICATE_WINDOW.as_nanos() as u64,
        });
        match self.api::<IgnoredAny>(&format!("STREAM.CREATE.{name}"), config).await {
            Err(error) if !error.is(ErrorCode::STREAM_NAME_EXIST) => Err(error),
            _ => self.open(id).await,
        }
    }

    /// `None` for a stream that only overlaps our subjects.
    fn info_of(&self, stream: Stream) -> Option<Result<Info, Error>> {
        let Stream { config, created, state } = stream;
        let id = self.id_in(config["subjects"][0].as_str()?)?;
        let manifest = manifest_of(&config);
        if manifest.version != VERSION {
            return Some(Err(Error::Newer(id, manifest.version)));
        }
        let created: Timestamp = created.parse().ok()?;
        Some(Ok(Info {
            batch: Batch { store: self.clone(), id, stream: config["name"].as_str()?.to_owned() },
            manifest,
            created,
            last_write: state.last_ts.parse().map_or(created, |last| created.max(last)),
            bytes: state.bytes,
            last_seq: state.last_seq,
            config,
        }))
    }
}

fn manifest_of(config: &Value) -> Manifest {
    let description = config["description"].as_str().unwrap_or_default();
    let fields: Value = serde_json::from_str(description).unwrap_or_default();
    // Of another version, only this field is known.
    match fields["version"].as_u64().and_then(|version| version.try_into().ok()) {
        Some(version) if version != VERSION => Manifest { version, ..Manifest::default() },
        _ => serde_json::from_value(fields).unwrap_or_default(),
    }
}

impl Info {
    pub fn replicas(&self) -> u8 {
        self.config["num_replicas"].as_u64().map_or(1, |replicas| replicas as u8)
    }

    /// Whether single messages can be read, which every user of a batch needs.
    pub fn allows_direct(&self) -> bool {
        self.config["allow_direct"] == true
    }

    pub fn has_expired(&self) -> bool {
        let idle = Timestamp::now().duration_since(self.last_write).as_secs();
        let retention = self.manifest.retention_seconds;
        retention.is_some_and(|seconds| u64::try_from(idle).is_ok_and(|idle| idle >= seconds))
    }

    /// Stores these settings, unless they are there already.
    pub async fn update(&mut self, manifest: Manifest, replicas: u8) -> Result<(), Error> {
        if manifest == self.manifest && replicas == self.replicas() && self.allows_direct() {
            return Ok(());
        }
        let mut config = self.config.clone();
        config["description"] = json!(manifest).to_string().into();
        config["num_replicas"] = replicas.into();
        config["allow_direct"] = true.into();
        let Batch { store, stream, .. } = &self.batch;
        store.api::<IgnoredAny>(&format!("STREAM.UPDATE.{stream}"), config.clone()).await?;
        (self.config, self.manifest) = (config, manifest);
        store.announce_change().await;
        Ok(())
    }

    /// Workers stop the batch's rows, and take no more. Its results stay.
    pub async fn cancel(&mut self) -> Result<(), Error> {
        self.update(Manifest { cancelled: true, ..self.manifest.clone() }, self.replicas()).await
    }

    pub async fn delete(&self) -> Result<(), Error> {
        let Batch { store, stream, .. } = &self.batch;
        match store.api::<IgnoredAny>(&format!("STREAM.DELETE.{stream}"), Value::Null).await {
            Err(error) if !error.is(ErrorCode::STREAM_NOT_FOUND) => return Err(error),
            _ => store.announce_change().await,
        }
        Ok(())
    }
}
