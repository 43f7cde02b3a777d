//! A small file beside an output that is not whole yet, which names its batch. By it a changed
//! input is told from a new job, and its lock keeps two runs off one output.

use std::fs::{File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use inferry_store::BatchId;
use serde_json::{Value, json};

use crate::{Error, Output};

const VERSION: u64 = 1;

pub(crate) struct Bookmark {
    path: PathBuf,
    file: File,
    /// With none, dropping the bookmark removes its file.
    pub batch: Option<BatchId>,
}

impl Bookmark {
    /// `None` for an output that is no file.
    pub fn take(output: &Output) -> Result<Option<Self>, Error> {
        let Some(path) = output.beside("inferry-batch") else { return Ok(None) };
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.map_err(Error::file("write", &path))?;
        // A file system with no locks is no reason to stop.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Error::Busy(output.path.clone()));
        }
        let kept: Value = serde_json::from_reader(&file).unwrap_or_default();
        if kept["version"].as_u64() > Some(VERSION) {
            return Err(Error::NewerBookmark(path));
        }
        let batch = kept["batch"].as_str().and_then(|id| id.parse().ok());
        Ok(Some(Self { path, file, batch }))
    }

    pub fn set(&mut self, batch: &BatchId) -> Result<(), Error> {
        let text = format!("{}\n", json!({"version": VERSION, "batch": batch.to_string()}));
        (self.file.write_all_at(text.as_bytes(), 0))
            .and_then(|()| self.file.set_len(text.len() as u64))
            .and_then(|()| self.file.sync_all())
            .map_err(Error::file("write", &self.path))?;
        self.batch = Some(batch.clone());
        Ok(())
    }
}

impl Drop for Bookmark {
    fn drop(&mut self) {
        if self.batch.is_none() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
