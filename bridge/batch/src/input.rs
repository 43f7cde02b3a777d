//! The input file, read and checked before anything runs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use inferry_store::line::{self, MAX_ROW_BYTES, Request};
use sha2::{Digest, Sha256};

use crate::lines::{lines, text};
use crate::{Error, Output};

/// The submitter keeps about 60 bytes for each row, and the server a few hundred.
const MAX_ROWS: usize = 10_000_000;
const MAX_MODELS: usize = 1000;
const FAULTS_KEPT: usize = 20;
const SHOWN_ID_CHARS: usize = 200;

pub struct Input {
    pub(crate) path: PathBuf,
    /// A copy, so that a pipe can be read again and a file can't change between two readings.
    copy: File,
    /// Of the rows alone, so that saving the file another way is no change.
    pub(crate) digest: String,
    pub rows: u64,
    pub bad_rows: u64,
    /// What is wrong with the first few bad rows.
    pub faults: Vec<String>,
    /// Each model, with the first line that names it.
    pub models: BTreeMap<String, u64>,
}

impl Input {
    /// `-` is standard input.
    pub fn read(path: &Path, output: Option<&Output>) -> Result<Self, Error> {
        let source = match path.to_str() {
            Some("-") => io::stdin().as_fd().try_clone_to_owned().map(File::from),
            _ => File::open(path),
        };
        let mut source = source.map_err(Error::file("read", path))?;
        if let Some(output) = output {
            output.check_is_not(&source)?;
        }
        // The system's temporary folder may be memory.
        let folder = output.and_then(Output::folder).map_or_else(std::env::temp_dir, Into::into);
        let mut copy = tempfile::tempfile_in(&folder).map_err(Error::file("write in", &folder))?;
        io::copy(&mut source, &mut copy).map_err(Error::file("copy", path))?;

        let mut input = Self {
            path: path.to_owned(),
            copy,
            digest: String::new(),
            rows: 0,
            bad_rows: 0,
            faults: Vec::new(),
            models: BTreeMap::new(),
        };
        if input.is_array().map_err(Error::file("read", path))? {
            return Err(Error::Array);
        }
        input.check_rows()?;
        Ok(input)
    }

    /// Each row's line number and text.
    pub(crate) fn rows(
        &self,
    ) -> Result<impl Iterator<Item = Result<(u64, Vec<u8>), Error>>, Error> {
        let failed = Error::file("read", &self.path);
        let rows = lines(&self.copy, MAX_ROW_BYTES).map_err(&failed)?;
        Ok(rows.map(move |row| row.map_err(&failed)))
    }

    /// A first row that is an array, with other rows after it, is only a bad row.
    fn is_array(&self) -> io::Result<bool> {
        let first = lines(&self.copy, 1 << 10)?.next().transpose()?;
        Ok(first.is_some_and(|(_, line)| line.trim_ascii_start().starts_with(b"["))
            && serde_json::from_reader::<_, serde::de::IgnoredAny>(text(&self.copy)?).is_ok())
    }

    fn check_rows(&mut self) -> Result<(), Error> {
        let (mut digest, mut ids) = (Sha256::new(), Vec::new());
        let (mut rows, mut bad_rows) = (0, 0);
        let (mut faults, mut models) = (Vec::new(), BTreeMap::new());
        for row in self.rows()? {
            let (number, text) = row?;
            rows += 1;
            digest.update(&text);
            digest.update(b"\n");
            let line = u32::try_from(number).unwrap_or(u32::MAX);
            ids.extend(line::custom_id(&text).map(|id| (id_hash(id), line)));
            match Request::parse(&text) {
                Ok(request) => drop(models.entry(request.model).or_insert(number)),
                Err(error) => {
                    bad_rows += 1;
                    if faults.len() < FAULTS_KEPT {
                        faults.push(format!("line {number}: {}", error.message));
                    }
                }
            }
            if rows > MAX_ROWS {
                return Err(Error::TooMany { what: "rows", limit: MAX_ROWS });
            } else if models.len() > MAX_MODELS {
                return Err(Error::TooMany { what: "models", limit: MAX_MODELS });
            }
        }
        if rows == 0 {
            return Err(Error::Empty);
        }
        self.check_unique(ids)?;
        self.digest = inferry_store::hex(&digest.finalize());
        (self.rows, self.bad_rows, self.faults, self.models) =
            (rows as u64, bad_rows, faults, models);
        Ok(())
    }

    fn check_unique(&self, mut ids: Vec<([u8; 12], u32)>) -> Result<(), Error> {
        ids.sort_unstable();
        let repeats = ids.array_windows().filter(|[a, b]| a.0 == b.0).map(|[a, b]| (b.1, a.1));
        let Some((second, first)) = repeats.min() else { return Ok(()) };
        let row = self.rows()?.flatten().find(|(number, _)| *number == u64::from(second));
        let id = row.as_ref().and_then(|(_, text)| line::custom_id(text)).unwrap_or_default();
        Err(Error::RepeatedId { id: id.chars().take(SHOWN_ID_CHARS).collect(), first, second })
    }
}

/// `"é"` and `"\u00e9"` are one id. `7` and `"7"` are two.
fn id_hash(id: &str) -> [u8; 12] {
    let hash = match serde_json::from_str::<String>(id) {
        Ok(text) => Sha256::new().chain_update(b"text:").chain_update(text).finalize(),
        Err(_) => Sha256::digest(id),
    };
    std::array::from_fn(|at| hash[at])
}
