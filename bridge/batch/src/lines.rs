//! A file's bytes as lines of UTF-8, however it was saved.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

pub(crate) const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const BOM: &[u8] = "\u{feff}".as_bytes();

/// The file's bytes from its start, unzipped.
pub(crate) fn unpacked(mut file: File) -> io::Result<Box<dyn Read>> {
    file.rewind()?;
    let mut raw = BufReader::with_capacity(1 << 16, file);
    let is_zipped = raw.fill_buf()?.starts_with(GZIP_MAGIC);
    Ok(if is_zipped { Box::new(MultiGzDecoder::new(raw)) } else { Box::new(raw) })
}

/// Its text, with LF at each line's end. Bytes that are not UTF-8 pass, and so fail only their own row.
pub(crate) fn text(file: File) -> io::Result<impl BufRead> {
    let bytes = unpacked(file)?;
    let inner = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    Ok(BufReader::with_capacity(1 << 16, LineEnds { inner, after_cr: false }))
}

/// The lines that are not blank, trimmed, each with its number. One that is over `max_bytes` is cut
/// just past that.
pub(crate) fn lines(
    mut text: impl BufRead,
    max_bytes: usize,
) -> impl Iterator<Item = io::Result<(u64, Vec<u8>)>> {
    let (mut line, mut number) = (Vec::new(), 0);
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
    std::iter::from_fn(move || next().transpose())
}

/// Reads CRLF and a lone CR as LF.
struct LineEnds<R> {
    inner: R,
    after_cr: bool,
}

impl<R: Read> Read for LineEnds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.inner.read(buffer)?, 0);
            if count == 0 || !self.after_cr && memchr::memchr(b'\r', &buffer[..count]).is_none() {
                return Ok(count);
            }
            for at in 0..count {
                let byte = buffer[at];
                if !(std::mem::replace(&mut self.after_cr, byte == b'\r') && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 {
                return Ok(kept);
            }
        }
    }
}
