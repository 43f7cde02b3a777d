//! A file's bytes as lines of UTF-8, however it was saved.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const BOM: &[u8] = "\u{feff}".as_bytes();

/// The file's text from its start. Bytes that are not UTF-8 pass, and so fail only their own row.
pub(crate) fn text(mut file: &File) -> io::Result<impl BufRead> {
    file.rewind()?;
    let mut raw = BufReader::with_capacity(1 << 16, file);
    let bytes: Box<dyn Read> = if raw.fill_buf()?.starts_with(GZIP_MAGIC) {
        Box::new(MultiGzDecoder::new(raw))
    } else {
        Box::new(raw)
    };
    let decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    Ok(BufReader::with_capacity(1 << 16, decoder))
}

/// The lines that are not blank, trimmed, each with its number. One that is over `max_bytes` is cut
/// just past that.
pub(crate) fn lines(
    file: &File,
    max_bytes: usize,
) -> io::Result<impl Iterator<Item = io::Result<(u64, Vec<u8>)>>> {
    let (mut text, mut line, mut number) = (text(file)?, Vec::new(), 0);
    let mut next = move || loop {
        line.clear();
        number += 1;
        if (&mut text).take(max_bytes as u64 + 1).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        if line.len() > max_bytes && !line.ends_with(b"\n") {
            text.skip_until(b'\n')?;
            return Ok(Some((number, std::mem::take(&mut line))));
        }
        // `cat` leaves the later files' marks at the starts of lines.
        let row = line.strip_prefix(BOM).unwrap_or(&line).trim_ascii();
        if !row.is_empty() {
            return Ok(Some((number, row.to_vec())));
        }
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}
