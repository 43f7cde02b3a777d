//! Tells an input's format, and reads JSON lines.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use inferry_store::line::{self, MAX_ROW_BYTES};
use serde::de::IgnoredAny;

use super::{Raw, Reading, delimited, parquet};
use crate::Error;
use crate::lines::{GZIP_MAGIC, lines, text, unpacked};

/// A compressed file may unpack to the larger of these.
const UNPACKED_BYTES: u64 = 1 << 30;
const UNPACKED_TIMES: u64 = 500;
/// How much of its start tells a text's format and its columns.
const HEAD_BYTES: u64 = 1 << 20;

const MAX_FIELDS: usize = 10_000;

pub(super) type Sink<'a> = &'a mut dyn FnMut(Raw) -> Result<(), Error>;

/// Returns what the user should know of how the file was read.
pub(super) fn read(
    file: &File,
    path: &Path,
    reading: &Reading,
    sink: Sink,
) -> Result<Option<String>, Error> {
    let failed = Error::file("read", path);
    let (shape, size) = (&reading.shape, file.metadata().map_err(&failed)?.len());
    let most = reading.max_bytes.unwrap_or(size.saturating_mul(UNPACKED_TIMES).max(UNPACKED_BYTES));
    let again = || file.try_clone().map_err(&failed);
    let mut magic = [0; 4];
    file.read_at(&mut magic, 0).map_err(&failed)?;
    if magic.starts_with(GZIP_MAGIC) {
        let mut bytes = unpacked(again()?).map_err(&failed)?.take(most + 1);
        if io::copy(&mut bytes, &mut io::sink()).map_err(&failed)? > most {
            return Err(Error::TooLarge(most));
        }
    }
    let (open, mut head) = (|| text(again()?).map_err(&failed), Vec::new());
    open()?.take(HEAD_BYTES).read_to_end(&mut head).map_err(&failed)?;

    let name = path.to_string_lossy().to_lowercase();
    let is_named =
        |endings: &[&str]| endings.iter().any(|it| name.trim_end_matches(".gz").ends_with(it));
    // A table's title may start with a bracket too.
    let looks_like_json = match head.trim_ascii_start() {
        [b'{' | b'[', rest @ ..] if is_named(&[".csv", ".tsv"]) => {
            matches!(rest.trim_ascii_start().first(), Some(b'"' | b'{'))
        }
        start => matches!(start.first(), None | Some(b'{' | b'[')),
    };
    let is_delimited = match &shape.model {
        Some(_) => !looks_like_json && !is_named(&[".jsonl", ".ndjson"]),
        None => !looks_like_json && is_named(&[".csv", ".tsv"]),
    };
    if &magic == b"PK\x03\x04" {
        Err(Error::Zip)
    } else if (&magic == b"PAR1" || is_delimited) && shape.model.is_none() {
        Err(Error::NeedsModel)
    } else if &magic == b"PAR1" {
        parquet::read(again()?, shape, most, sink).map(|()| None)
    } else if is_delimited {
        delimited::read(&head, open, shape, &failed, sink)
    } else if head.trim_ascii_start().starts_with(b"[")
        // A first row that is an array, with other rows after it, is only a bad row.
        && serde_json::from_reader::<_, IgnoredAny>(open()?).is_ok()
    {
        Err(Error::Array)
    } else {
        let (mut names, mut bytes) = (Vec::new(), 0);
        let mut first_lines = lines(open()?, MAX_ROW_BYTES).map_while(Result::ok);
        while bytes < HEAD_BYTES
            && let Some((_, text)) = first_lines.next()
        {
            names.extend(line::fields(&text).take(MAX_FIELDS).map(|(name, _)| name));
            bytes += text.len() as u64;
        }
        let columns = shape.json_columns(names.into_iter())?;
        for (number, row) in (1..).zip(lines(open()?, MAX_ROW_BYTES)) {
            let (line, text) = row.map_err(&failed)?;
            sink(shape.of_json(&columns, number, line, text))?;
        }
        Ok(None)
    }
}
