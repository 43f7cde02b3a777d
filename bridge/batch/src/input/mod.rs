//! The input file, read and checked before anything runs. Whatever its format, it becomes rows of
//! OpenAI's batch format in a temporary file.

mod delimited;
mod formats;
mod order;
mod parquet;
mod shape;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use inferry_schemas::{ErrorKind, JobError, JobKind};
use inferry_store::line::{self, Request};
use sha2::{Digest, Sha256};

use order::Marks;
pub(crate) use order::blocks;
pub use shape::Shape;

use crate::{Error, Output};

/// The submitter keeps about 100 bytes for each row.
const MAX_ROWS: usize = 10_000_000;
const MAX_MODELS: usize = 1000;
const FAULTS_KEPT: usize = 20;
const SHOWN_ID_CHARS: usize = 200;

type Check = fn(&Request) -> Result<(), JobError>;

/// How an input is read.
#[derive(Default)]
pub struct Reading {
    pub shape: Shape,
    /// Looks for bad values in each job. Without it, they are left to the workers.
    pub check: Option<Check>,
    /// Of a compressed file, once it is unpacked. By default it depends on the file's size.
    pub max_bytes: Option<u64>,
}

pub struct Input {
    pub(crate) path: PathBuf,
    lines: File,
    entries: Vec<Entry>,
    /// The rows' numbers, in the order in which they are queued.
    pub(crate) order: Vec<u32>,
    /// Each id's hash, with its row's number. Sorted.
    ids: Vec<([u8; 12], u32)>,
    /// Of the rows alone, so that saving the file another way is no change.
    pub(crate) digest: String,
    pub(crate) bytes: u64,
    pub rows: u64,
    pub bad_rows: u64,
    /// What is wrong with the first few bad rows.
    pub faults: Vec<String>,
    /// What the user should know of how the file was read.
    pub note: Option<String>,
    /// Each model, with the first line that names it.
    pub models: Vec<(String, u64)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    offset: u64,
    pub bytes: u32,
    pub line: u32,
    pub target: Target,
    /// How long a prefix it shares with the row that is queued before it, in marks.
    shared: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    /// The model is an index into the input's.
    Job {
        model: u16,
        kind: JobKind,
    },
    BadLine,
    /// A table's row that gives no job. Its line holds its `custom_id` and its `problem`.
    BadCells,
}

/// A row, as a format's reader gives it.
struct Raw {
    line: u64,
    text: Vec<u8>,
    has_bad_cells: bool,
}

impl Input {
    /// `-` is standard input.
    pub fn read(path: &Path, output: Option<&Output>, reading: &Reading) -> Result<Self, Error> {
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
        // A pipe can't be read twice.
        if !source.metadata().is_ok_and(|it| it.is_file()) || path == "-" {
            let mut copy =
                tempfile::tempfile_in(&folder).map_err(Error::file("write in", &folder))?;
            io::copy(&mut source, &mut copy).map_err(Error::file("copy", path))?;
            source = copy;
        }
        Self::of_file(&source, path, &folder, reading)
    }

    pub(crate) fn of_file(
        source: &File,
        path: &Path,
        folder: &Path,
        reading: &Reading,
    ) -> Result<Self, Error> {
        let failed = Error::file("write in", folder);
        let mut input = Self {
            path: path.to_owned(),
            lines: tempfile::tempfile_in(folder).map_err(&failed)?,
            entries: Vec::new(),
            order: Vec::new(),
            ids: Vec::new(),
            digest: String::new(),
            bytes: 0,
            rows: 0,
            bad_rows: 0,
            faults: Vec::new(),
            note: None,
            models: Vec::new(),
        };
        let mut lines =
            BufWriter::with_capacity(1 << 16, input.lines.try_clone().map_err(&failed)?);
        let (mut digest, mut models, mut marks) = (Sha256::new(), BTreeMap::new(), Vec::new());
        input.note = formats::read(source, path, reading, &mut |raw| {
            digest.update(&raw.text);
            digest.update(b"\n");
            marks.push(input.add(&raw, &mut models, reading)?);
            lines.write_all(&raw.text).map_err(&failed)
        })?;
        lines.flush().map_err(&failed)?;
        if input.rows == 0 {
            return Err(Error::Empty);
        }
        input.check_unique()?;
        input.digest = inferry_store::hex(&digest.finalize());
        input.order = order::sort(&mut input.entries, &marks);
        Ok(input)
    }

    fn add(
        &mut self,
        Raw { line, text, has_bad_cells }: &Raw,
        models: &mut BTreeMap<String, u16>,
        reading: &Reading,
    ) -> Result<Marks, Error> {
        let request = if *has_bad_cells { Err(cells_error(text)) } else { Request::parse(text) };
        let (target, marks, fault) = match request {
            Ok(request) => {
                let model = *models.entry(request.model.clone()).or_insert_with(|| {
                    self.models.push((request.model.clone(), *line));
                    self.models.len() as u16 - 1
                });
                let fault = reading.check.and_then(|check| check(&request).err());
                (Target::Job { model, kind: request.kind }, Marks::of(&request), fault)
            }
            Err(error) if *has_bad_cells => (Target::BadCells, Marks::default(), Some(error)),
            Err(error) => (Target::BadLine, Marks::default(), Some(error)),
        };
        self.bad_rows += u64::from(fault.is_some());
        if let Some(fault) = fault.filter(|_| self.faults.len() < FAULTS_KEPT) {
            self.faults.push(format!("line {line}: {}", fault.message));
        }
        let (line, bytes) = (u32::try_from(*line).unwrap_or(u32::MAX), text.len() as u32);
        self.entries.push(Entry { offset: self.bytes, bytes, line, target, shared: 0 });
        (self.rows, self.bytes) = (self.rows + 1, self.bytes + u64::from(bytes));
        self.ids.extend(line::custom_id(text).map(|id| (id_hash(id), self.rows as u32)));
        if self.entries.len() > MAX_ROWS {
            Err(Error::TooMany { what: "rows", limit: MAX_ROWS })
        } else if self.models.len() > MAX_MODELS {
            Err(Error::TooMany { what: "models", limit: MAX_MODELS })
        } else {
            Ok(marks)
        }
    }

    fn check_unique(&mut self) -> Result<(), Error> {
        self.ids.sort_unstable();
        let repeats = self.ids.array_windows().filter(|[a, b]| a.0 == b.0).map(|[a, b]| (b.1, a.1));
        let Some((second, first)) = repeats.min() else { return Ok(()) };
        let text = self.line(second)?;
        let id = line::custom_id(&text).unwrap_or_default().chars().take(SHOWN_ID_CHARS).collect();
        Err(Error::RepeatedId {
            id,
            first: self.entry(first).line,
            second: self.entry(second).line,
        })
    }

    /// Rows are numbered from 1.
    pub(crate) fn entry(&self, row: u32) -> Entry {
        self.entries[row as usize - 1]
    }

    pub(crate) fn line(&self, row: u32) -> Result<Vec<u8>, Error> {
        let Entry { offset, bytes, .. } = self.entry(row);
        let mut line = vec![0; bytes as usize];
        self.lines.read_exact_at(&mut line, offset).map_err(Error::file("read", &self.path))?;
        Ok(line)
    }

    /// The row that has this `custom_id`, as JSON.
    pub(crate) fn row_with(&self, id: &str) -> Option<u32> {
        let at = self.ids.binary_search_by_key(&id_hash(id), |(hash, _)| *hash).ok()?;
        Some(self.ids[at].1)
    }
}

impl Target {
    /// Why the row, whose text is `line`, gives no job.
    pub fn error(self, line: &[u8]) -> Option<JobError> {
        match self {
            Self::Job { .. } => None,
            Self::BadLine => Request::parse(line).err(),
            Self::BadCells => Some(cells_error(line)),
        }
    }
}

fn cells_error(line: &[u8]) -> JobError {
    let problem: Option<String> =
        line::field(line, "problem").and_then(|it| serde_json::from_slice(it).ok());
    JobError::new(ErrorKind::InvalidJob, problem.unwrap_or_default())
}

/// `"é"` and `"\u00e9"` are one id. `7` and `"7"` are two.
fn id_hash(id: &str) -> [u8; 12] {
    let hash = match serde_json::from_str::<String>(id) {
        Ok(text) => Sha256::new().chain_update(b"text:").chain_update(text).finalize(),
        Err(_) => Sha256::digest(id),
    };
    std::array::from_fn(|at| hash[at])
}
