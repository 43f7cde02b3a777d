//! CSV and TSV, as spreadsheets save them.

use std::cmp::Reverse;
use std::io::{self, BufRead, Read};

use csv::{ByteRecord, Reader, ReaderBuilder};
use inferry_store::line::MAX_ROW_BYTES;

use super::formats::Sink;
use super::shape::{Cells, Shape, is_same_name};
use crate::Error;

const DELIMITERS: [u8; 4] = *b",\t;|";
/// For a table of one column, whose cells may hold any of those unquoted.
const NO_DELIMITER: u8 = 0x1f;
/// The header is among so many rows that are not empty.
const TITLE_ROWS: usize = 20;

#[derive(Clone)]
struct Header {
    delimiter: u8,
    /// How many rows that are not empty come before it.
    after: usize,
    names: Vec<String>,
}

/// `open` gives the text, of which `head` is the start. Returns a note, if rows above the header were skipped.
pub(super) fn read<R: BufRead>(
    head: &[u8],
    open: impl Fn() -> Result<R, Error>,
    shape: &Shape,
    failed: &dyn Fn(io::Error) -> Error,
    sink: Sink,
) -> Result<Option<String>, Error> {
    let Header { delimiter, after, names } =
        header(head, shape.text_column()).ok_or(Error::Empty)?;
    let (text_at, id_at) = shape.columns(&names)?;
    let delimiter = if names.len() > 1 { delimiter } else { NO_DELIMITER };
    let fault = |quoting| first_fault(open()?, delimiter, quoting).map_err(failed);
    let quoting = match fault(true)? {
        None => true,
        // Many programs write TSV with no quoting, so a quote in it is text.
        Some(_) if delimiter == b'\t' && fault(false)?.is_none() => false,
        Some(line) => return Err(Error::OpenQuote(line)),
    };
    let mut reader = reader(open()?.chain(&b"\n"[..]), delimiter, quoting);
    let (mut record, mut seen, mut note) = (ByteRecord::new(), 0, None);
    while reader.read_byte_record(&mut record).map_err(|error| failed(error.into()))? {
        // The reader's own position for a row is before the blank lines above it.
        let breaks = memchr::memchr_iter(b'\n', record.as_slice()).count() as u64;
        let line = reader.position().line().saturating_sub(breaks + 1);
        seen += usize::from(!is_empty(&record));
        if after > 0 && seen == after + 1 {
            note.get_or_insert(format!(
                "The header is on line {line}, and what is above it is skipped."
            ));
        }
        if is_empty(&record) || seen <= after + 1 {
            continue;
        }
        let is_wide = record.iter().skip(names.len()).any(|cell| !cell.trim_ascii().is_empty());
        let problem = is_wide.then(|| {
            let (cells, columns, delimiter) = (record.len(), names.len(), char::from(delimiter));
            format!("the row has {cells} cells, and the header {columns}: quote a cell that holds {delimiter:?}")
        });
        // In a file that is typed with a space after each delimiter, that is not the cell's.
        let cell = |at: usize| {
            let cell = record.get(at).unwrap_or_default();
            cell.strip_prefix(b" ").filter(|_| names[at].starts_with(' ')).unwrap_or(cell)
        };
        let (number, text, id) = ((seen - after - 1) as u64, cell(text_at), id_at.map(cell));
        sink(shape.of_cells(Cells { number, line, text, id, problem }))?;
    }
    Ok(note)
}

/// The first row that has the wanted column, unless a row above it is more like a header than a title.
/// Else the likeliest row, so that its names can be shown.
fn header(head: &[u8], wanted: &str) -> Option<Header> {
    let rows = DELIMITERS.into_iter().flat_map(|delimiter| {
        let records = reader(head, delimiter, true).into_byte_records().map_while(Result::ok);
        let rows = records.filter(|record| !is_empty(record)).take(TITLE_ROWS).enumerate();
        rows.map(move |(after, record)| {
            let names = record.iter().map(|name| String::from_utf8_lossy(name).into_owned());
            Header { delimiter, after, names: names.collect() }
        })
    });
    let rows = Vec::from_iter(rows);
    let width = |row: &Header| row.names.iter().filter(|name| !name.trim().is_empty()).count();
    let is_name = |name: &String| {
        name.starts_with(char::is_alphabetic)
            && name.chars().all(|c| c.is_alphanumeric() || c == '_')
    };
    let with_column =
        rows.iter().filter(|row| row.names.iter().any(|name| is_same_name(name, wanted)));
    let Some(found) = with_column.min_by_key(|row| (row.after, Reverse(row.names.len()))) else {
        let is_prose = |name: &String| name.len() > 40 || name.ends_with(['.', '?', '!']);
        let likeliest =
            |row: &&Header| (row.names.iter().any(is_prose), Reverse(width(row)), row.after);
        return rows.iter().min_by_key(likeliest).cloned();
    };
    let mut above =
        rows.iter().filter(|row| row.delimiter == found.delimiter && row.after < found.after);
    let rival =
        above.find(|row| width(row) >= width(found).max(2) && row.names.iter().all(is_name));
    Some(rival.unwrap_or(found).clone())
}

/// The line of the first row that is too long, or has a quoted cell that does not end at a quote. The
/// reader would join such a row to the next ones, and say nothing.
fn first_fault(mut text: impl BufRead, delimiter: u8, quoting: bool) -> io::Result<Option<u64>> {
    #[derive(Clone, Copy, PartialEq)]
    enum Place {
        CellStart,
        Plain,
        Quoted,
        AfterQuote,
        AfterSpace,
    }
    let (mut place, mut line, mut row_line, mut row_bytes) = (Place::CellStart, 1, 1, 0);
    while let piece @ [_, ..] = text.fill_buf()? {
        for &byte in piece {
            place = match (place, byte) {
                (Place::CellStart | Place::AfterQuote, b'"') if quoting => Place::Quoted,
                (Place::Quoted, b'"') => Place::AfterQuote,
                (Place::Quoted, _) => Place::Quoted,
                _ if byte == delimiter || byte == b'\n' => Place::CellStart,
                (Place::AfterQuote | Place::AfterSpace, b' ') => Place::AfterSpace,
                (Place::AfterQuote | Place::AfterSpace, _) => return Ok(Some(row_line)),
                _ => Place::Plain,
            };
            (line, row_bytes) = (line + u64::from(byte == b'\n'), row_bytes + 1);
            if byte == b'\n' && place == Place::CellStart {
                (row_line, row_bytes) = (line, 0);
            } else if row_bytes > MAX_ROW_BYTES {
                return Ok(Some(row_line));
            }
        }
        let count = piece.len();
        text.consume(count);
    }
    Ok((place == Place::Quoted).then_some(row_line))
}

fn reader<R: Read>(text: R, delimiter: u8, quoting: bool) -> Reader<R> {
    let mut builder = ReaderBuilder::new();
    builder
        .delimiter(delimiter)
        .quoting(quoting)
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

fn is_empty(record: &ByteRecord) -> bool {
    record.as_slice().trim_ascii().is_empty()
}
