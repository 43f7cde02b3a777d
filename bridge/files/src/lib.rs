//! Finds a model's files: in a folder, on the Hugging Face hub, or in an engine's zip.

mod archive;
mod hub;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub use archive::from_archive;
pub use hub::{Hub, OnProgress};

/// File contents by name. A file that does not exist has no entry.
pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Debug, thiserror::Error)]
pub enum FilesError {
    #[error("{0:?} is neither a folder nor a hub id such as Qwen/Qwen3-8B")]
    NoSuchSource(String),
    #[error("can't read {path:?}")]
    Read { path: PathBuf, source: std::io::Error },
    #[error(
        "{id:?} is no folder, and the hub did not give its {name} (a private or gated model \
         needs HF_TOKEN): {cause}"
    )]
    Hub { id: String, name: String, cause: String },
    #[error("can't read the archive: {0}")]
    Archive(String),
}

/// Reads the named files from a folder, or else from the hub's model of that id.
pub async fn from_source(source: &str, names: &[&str]) -> Result<Files, FilesError> {
    let folder = Path::new(source);
    let hub = if folder.is_dir() { None } else { Some(Hub::new(source, None)?) };
    let mut files = Files::new();
    for &name in names {
        let path = match &hub {
            Some(hub) => hub.download(name).await?,
            None => Some(folder.join(name)),
        };
        let Some(path) = path else { continue };
        match std::fs::read(&path) {
            Ok(bytes) => drop(files.insert(name.to_owned(), bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(source) => return Err(FilesError::Read { path, source }),
        }
    }
    Ok(files)
}
