use std::path::PathBuf;
use std::sync::Arc;

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};

use crate::FilesError;

/// Told a file's name, the bytes so far and the bytes in all, while that file downloads.
pub type OnProgress = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

/// One model on the hub. It shares the cache and the `HF_*` variables of Hugging Face's own tools.
pub struct Hub {
    id: String,
    client: HFClient,
    offline: bool,
    on_progress: Option<OnProgress>,
}

impl Hub {
    pub fn new(id: &str, on_progress: Option<OnProgress>) -> Result<Self, FilesError> {
        if !is_hub_id(id) {
            return Err(FilesError::NoSuchSource(id.to_owned()));
        }
        let client = HFClient::new().map_err(|error| failure(id, "files", &error))?;
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "true", "yes"].contains(&value.to_lowercase().as_str()));
        Ok(Self { id: id.to_owned(), client, offline, on_progress })
    }

    /// The file's path in the cache, or `None` if the model has no such file.
    pub async fn download(&self, name: &str) -> Result<Option<PathBuf>, FilesError> {
        let (owner, model) = hf_hub::split_id(&self.id);
        let progress =
            self.on_progress.clone().map(|report| Reporter { name: name.into(), report });
        let repository = self.client.model(owner, model);
        let download = repository
            .download_file()
            .filename(name)
            .local_files_only(self.offline)
            .maybe_progress(progress.map(Progress::new));
        match download.send().await {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(failure(&self.id, name, &error)),
        }
    }
}

fn failure(id: &str, name: &str, error: &HFError) -> FilesError {
    FilesError::Hub { id: id.to_owned(), name: name.to_owned(), cause: error.to_string() }
}

/// Tells an id from the path of a folder that is missing.
fn is_hub_id(text: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split('/').count() <= 2 && text.split('/').all(is_name)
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
