//! Finding and making batches.

use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::info::{Stream, smaller_sizes};
use crate::{Batch, BatchId, Error, Info, Manifest, Store, VERSION};

/// Long enough for two submitters at once. A later one looks at what is stored.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Page<T> {
    total: usize,
    streams: Option<Vec<T>>,
}

impl Store {
    /// Every batch that this inferry can read, oldest first.
    pub async fn list(&self) -> Result<Vec<Info>, Error> {
        let (mut infos, mut offset) = (Vec::new(), 0);
        loop {
            let request = json!({"subject": self.subject(">"), "offset": offset});
            let page: Page<Stream> = self.api("STREAM.LIST", request).await?;
            let streams = page.streams.unwrap_or_default();
            offset += streams.len();
            let is_last = streams.is_empty() || offset >= page.total;
            infos.extend(streams.into_iter().filter_map(|stream| self.info_of(stream)));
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
                Ok(stream) => {
                    let version = Manifest::of_stream(&stream.config).version;
                    return match self.info_of(stream) {
                        None if version != 1 => Err(Error::Newer(id.clone(), version)),
                        found => Ok(found),
                    };
                }
                Err(error) if error.is(ErrorCode::STREAM_NOT_FOUND) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    pub async fn open(&self, id: &BatchId) -> Result<Info, Error> {
        self.find(id).await?.ok_or_else(|| Error::NoBatch(id.clone()))
    }

    /// `bytes` is a guess of its size, for an account in which each stream must reserve its room.
    pub async fn create(
        &self,
        id: &BatchId,
        manifest: &Manifest,
        replicas: u8,
        bytes: u64,
    ) -> Result<Info, Error> {
        self.create_stream(id, json!(manifest).to_string(), replicas, bytes).await?;
        self.open(id).await
    }

    pub(crate) async fn create_stream(
        &self,
        id: &BatchId,
        description: String,
        replicas: u8,
        bytes: u64,
    ) -> Result<(), Error> {
        let name = self.stream_name(id);
        let mut config = json!({
            "name": name,
            "subjects": [self.subject(format_args!("{id}.>"))],
            "description": description,
            "storage": "file",
            "num_replicas": replicas,
            // Under a limit, a write must fail and not push an older one out.
            "discard": "new",
            "allow_direct": true,
            "duplicate_window": DUPLICATE_WINDOW.as_nanos() as u64,
        });
        let (method, mut sizes) = (format!("STREAM.CREATE.{name}"), smaller_sizes(bytes));
        loop {
            let error = match self.api::<IgnoredAny>(&method, config.clone()).await {
                Err(error) if !error.is(ErrorCode::STREAM_NAME_EXIST) => error,
                _ => return Ok(()),
            };
            let needs_size = error.is(ErrorCode::STREAM_MAX_BYTES_REQUIRED)
                || config["max_bytes"].is_u64() && error.is_about_size();
            config["max_bytes"] = sizes.next().filter(|_| needs_size).ok_or(error)?.into();
        }
    }

    /// `None` for a stream that only overlaps our subjects, and for a newer format.
    fn info_of(&self, stream: Stream) -> Option<Info> {
        let id = self.id_in(stream.config["subjects"][0].as_str()?)?;
        let name = stream.config["name"].as_str()?.to_owned();
        let info = Info::new(Batch { store: self.clone(), id, stream: name, version: 1 }, stream);
        (1..=VERSION).contains(&info.manifest.version).then_some(info)
    }
}
