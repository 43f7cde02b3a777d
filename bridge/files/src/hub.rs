use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};

use crate::FilesError;

/// Told a file's name, the bytes so far and the bytes in all, while that file downloads.
pub type OnProgress = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

/// One model on the hub. It shares the cache and the `HF_*` variables of Hugging Face's own tools.
pub struct Hub {
    id: String,
    revision: String,
    client: HFClient,
    offline: bool,
    /// It has asked for fewer requests.
    is_busy: AtomicBool,
    on_progress: Option<OnProgress>,
}

impl Hub {
    /// `source` is an id, with any `@REVISION`: a branch, a tag or a commit.
    pub fn new(source: &str, on_progress: Option<OnProgress>) -> Result<Self, FilesError> {
        let (id, revision) = source.split_once('@').unwrap_or((source, "main"));
        if id.split('/').count() > 2 || !is_hub_path(id) || !is_hub_path(revision) {
            return Err(FilesError::NoSuchSource(source.to_owned()));
        }
        let client = HFClient::new().map_err(|error| failure(id, "files", &error))?;
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "true", "yes"].contains(&value.to_lowercase().as_str()));
        Ok(Self {
            id: id.to_owned(),
            revision: revision.to_owned(),
            client,
            offline,
            is_busy: false.into(),
            on_progress,
        })
    }

    /// The file's path in the cache, or `None` if the model has no such file.
    pub async fn download(&self, name: &str) -> Result<Option<PathBuf>, FilesError> {
        let mut outcome = self.fetch(name, self.offline || self.is_busy.load(Relaxed)).await;
        if matches!(outcome, Err(HFError::RateLimited { .. })) {
            self.is_busy.store(true, Relaxed);
            outcome = self.fetch(name, true).await;
        }
        match outcome {
            // The cache may lack a file that the model has.
            Err(HFError::LocalEntryNotFound { .. }) if !self.offline => {
                Err(failure(&self.id, name, &"it answers 429, and the cache does not have it"))
            }
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(failure(&self.id, name, &error)),
        }
    }

    async fn fetch(&self, name: &str, from_cache: bool) -> Result<PathBuf, HFError> {
        let (owner, model) = hf_hub::split_id(&self.id);
        let progress =
            self.on_progress.clone().map(|report| Reporter { name: name.into(), report });
        let repository = self.client.model(owner, model);
        let download = repository
            .download_file()
            .filename(name)
            .revision(&self.revision)
            .local_files_only(from_cache)
            .maybe_progress(progress.map(Progress::new));
        download.send().await
    }
}

fn failure(id: &str, name: &str, error: &dyn std::fmt::Display) -> FilesError {
    FilesError::Hub { id: id.to_owned(), name: name.to_owned(), cause: error.to_string() }
}

/// Tells an id from the path of a folder that is missing.
fn is_hub_path(text: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split('/').all(is_name)
}

struct Reporter {
    name: String,
    report: OnProgress,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                for file in files {
                    (self.report)(&self.name, file.bytes_completed, file.total_bytes);
                }
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (self.report)(&self.name, *bytes_completed, *total_bytes),
            _ => {}
        }
    }
}
