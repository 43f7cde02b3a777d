//! CSV and TSV, as spreadsheets save them.

use std::cmp::Reverse;
use std::io::{self, Read};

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
/// Read after the text. It is a row of its own unless a quote is still open.
const END: &[u8] = b"\n\x1e\n";

struct Header {
    delimiter: u8,
    /// How many rows that are not empty come before it.
    after: usize,
    names: Vec<String>,
}

/// `head` is the start of `text`.
pub(super) fn read(
    head: &[u8],
    text: impl Read,
    shape: &Shape,
    failed: &dyn Fn(io::Error) -> Error,
    sink: Sink,
) -> Result<(), Error> {
    let Header { delimiter, after, names } =
        header(head, shape.text_column()).ok_or(Error::Empty)?;
    let (text_at, id_at) = shape.columns(&names)?;
    let mut reader =
        reader(text.chain(END).take(0), if names.len() > 1 { delimiter } else { NO_DELIMITER });
    let (mut record, mut seen) = (ByteRecord::new(), 0);
    loop {
        reader.get_mut().set_limit(MAX_ROW_BYTES as u64);
        reader.read_byte_record(&mut record).map_err(|error| failed(error.into()))?;
        // The reader's own position for a row is before the blank lines above it.
        let breaks = memchr::memchr_iter(b'\n', record.as_slice()).count() as u64;
        let line = reader.position().line().saturating_sub(breaks);
        if record.as_slice() == END.trim_ascii() {
            return Ok(());
        } else if reader.get_ref().limit() == 0
            || record.as_slice().ends_with(END)
            || reader.is_done()
        {
            return Err(Error::OpenQuote(line));
        } else if is_empty(&record) {
            continue;
        }
        seen += 1;
        let Some(number @ 1..) = (seen as u64).checked_sub(after as u64 + 1) else { continue };
        let is_wide = record.iter().skip(names.len()).any(|cell| !cell.trim_ascii().is_empty());
        let problem = is_wide.then(|| {
            let (cells, columns, delimiter) = (record.len(), names.len(), char::from(delimiter));
            format!("the row has {cells} cells, and the header {columns}: quote a cell that holds {delimiter:?}")
        });
        let cell = |at| record.get(at).unwrap_or_default();
        let (text, id) = (cell(text_at), id_at.map(cell));
        sink(shape.of_cells(Cells { number, line: line - 1, text, id, problem }))?;
    }
}

/// The row that has the wanted column, under the delimiter that gives it most cells. If none has, the
/// first of the widest.
fn header(head: &[u8], wanted: &str) -> Option<Header> {
    let candidates = DELIMITERS.into_iter().flat_map(|delimiter| {
        let records = reader(head, delimiter).into_byte_records().map_while(Result::ok);
        let rows = records.filter(|record| !is_empty(record)).take(TITLE_ROWS).enumerate();
        rows.map(move |(after, record)| {
            let names = record.iter().map(|name| String::from_utf8_lossy(name).into_owned());
            Header { delimiter, after, names: names.collect() }
        })
    });
    candidates.min_by_key(|Header { after, names, .. }| {
        let has_column = names.iter().any(|name| is_same_name(name, wanted));
        let is_prose = |name: &String| name.len() > 40 || name.ends_with(['.', '?', '!']);
        let named = names.iter().filter(|name| !name.trim().is_empty()).count();
        (!has_column, names.iter().any(is_prose), Reverse(named), *after, Reverse(names.len()))
    })
}

fn reader<R: Read>(text: R, delimiter: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

fn is_empty(record: &ByteRecord) -> bool {
    record.as_slice().trim_ascii().is_empty()
}
