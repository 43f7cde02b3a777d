//! Results on the submitter's disk: those of an earlier output, and those taken from the store. They
//! come in any order, and the output is written from here.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use inferry_store::line::Response;
use inferry_store::{Entry, Info, Ledger, State};

use crate::{Error, Output, Progress};

pub(crate) struct Shelf {
    /// The file's, or the folder's if the file has no name.
    path: PathBuf,
    file: BufWriter<File>,
    bytes: u64,
    places: BTreeMap<u64, Place>,
    /// It has lines that the store does not, so it must outlive a run that is broken off.
    pub is_needed: bool,
    /// How many results have come from the store.
    pub collected: u64,
}

#[derive(Clone, Copy)]
struct Place {
    offset: u64,
    bytes: u32,
    /// That of the store's result, or `EARLIER`.
    round: u32,
}

/// The round of a line that an earlier run left.
pub(crate) const EARLIER: u32 = u32::MAX;

impl Shelf {
    /// Beside an output that is a file, with what an earlier run left there.
    pub fn beside(output: &Output) -> Result<Self, Error> {
        let Some(path) = output.beside("inferry-results") else { return Self::temporary(output) };
        let file = File::options().read(true).append(true).create(true).mode(0o600).open(&path);
        Self::of(file.map_err(Error::file("write", &path))?, &path)
    }

    pub fn temporary(output: &Output) -> Result<Self, Error> {
        let folder = output.folder().map_or_else(std::env::temp_dir, Into::into);
        Self::of(tempfile::tempfile_in(&folder).map_err(Error::file("write in", &folder))?, &folder)
    }

    fn of(file: File, path: &Path) -> Result<Self, Error> {
        let bytes = file.metadata().map_err(Error::file("read", path))?.len();
        let (file, places) = (BufWriter::with_capacity(1 << 16, file), BTreeMap::new());
        Ok(Self { path: path.to_owned(), file, bytes, places, is_needed: bytes > 0, collected: 0 })
    }

    /// Before anything is added: takes up each line that is there, if `row_of` names its row.
    pub fn adopt(&mut self, mut row_of: impl FnMut(&[u8]) -> Option<u64>) -> Result<(), Error> {
        let mut offset = 0;
        for line in BufReader::new(self.file.get_ref()).split(b'\n') {
            let line = line.map_err(Error::file("read", &self.path))?;
            let place = Place { offset, bytes: line.len() as u32, round: EARLIER };
            self.places.extend(row_of(&line).map(|row| (row, place)));
            offset += line.len() as u64 + 1;
        }
        Ok(())
    }

    pub fn clear(&mut self) -> Result<(), Error> {
        (self.bytes, self.is_needed) = (0, false);
        self.file.get_ref().set_len(0).map_err(Error::file("write", &self.path))
    }

    pub fn rows(&self) -> impl Iterator<Item = u64> {
        self.places.keys().copied()
    }

    pub fn has(&self, row: u64) -> bool {
        self.places.contains_key(&row)
    }

    pub fn add(&mut self, row: u64, round: u32, line: &[u8]) -> Result<(), Error> {
        // The break goes first, since a killed run may have left half a line.
        let written = self.file.write_all(b"\n").and_then(|()| self.file.write_all(line));
        written.map_err(Error::file("write", &self.path))?;
        self.places.insert(row, Place { offset: self.bytes + 1, bytes: line.len() as u32, round });
        self.bytes += line.len() as u64 + 1;
        self.collected += u64::from(round != EARLIER);
        Ok(())
    }

    pub fn line(&mut self, row: u64) -> Result<Option<Vec<u8>>, Error> {
        let Some(&Place { offset, bytes, .. }) = self.places.get(&row) else { return Ok(None) };
        let mut line = vec![0; bytes as usize];
        let read =
            self.file.flush().and_then(|()| self.file.get_ref().read_exact_at(&mut line, offset));
        read.map(|()| Some(line)).map_err(Error::file("read", &self.path))
    }

    /// Once this returns, the store may drop what is here.
    pub fn secure(&mut self) -> Result<(), Error> {
        self.is_needed = true;
        let synced = self.file.flush().and_then(|()| self.file.get_ref().sync_all());
        synced.map_err(Error::file("write", &self.path))
    }

    /// Takes the store's results that are not here, and returns the rows that `ledger`
    /// takes for finished and that have none. A cancelled batch's other rows get an error line.
    pub async fn collect(
        &mut self,
        info: &Info,
        ledger: &Ledger,
        progress: &Progress,
    ) -> Result<Vec<u64>, Error> {
        let is_new = |row, it: Entry| self.places.get(&row).is_none_or(|own| own.round != it.round);
        let mut results = ledger.results(info, is_new);
        while let Some(records) = results.next().await? {
            for record in records {
                self.add(record.row.number, record.row.round, &record.line)?;
                if self.collected.is_multiple_of(100) {
                    progress.step("Fetching", self.places.len() as u64, ledger.counts().finished());
                }
            }
        }
        let missing = results.missing().filter(|&row| !self.has(row)).collect();
        let mut left = ledger.rows(info, |it| info.manifest.cancelled && it.state == State::Queued);
        while let Some(records) = left.next().await? {
            for record in records {
                let response =
                    Response { batch: info.batch.id(), row: record.row, request: &record.line };
                self.add(
                    record.row.number,
                    EARLIER,
                    &response.unfinished(info.manifest.api.has_expired).line,
                )?;
            }
        }
        Ok(missing)
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        if !self.is_needed && self.path.is_file() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
