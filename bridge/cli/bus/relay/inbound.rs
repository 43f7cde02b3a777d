//! Cuts what a server sends into operations, and tells which of them async-nats can read. The rules
//! are those of its `Connection::try_read_op`.

use std::io;

use async_nats::StatusCode;
use tokio_util::bytes::BytesMut;
use tokio_util::codec::Decoder;

/// Headers that start so have a meaning here, and are never mended.
const OWN_HEADERS: [&str; 2] = ["Nats-", "Inferry-"];

pub(super) enum Op {
    Readable(BytesMut),
    Info(BytesMut),
    Unreadable,
}

/// It holds one operation at a time, which the server's `max_payload` bounds.
pub(super) struct Ops;

impl Decoder for Ops {
    type Item = Op;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Op>> {
        // The server ends a caller's line at its first LF, so no subject has one.
        let Some(line) = buffer.iter().position(|&byte| byte == b'\n').map(|at| &buffer[..=at])
        else {
            return Ok(None);
        };
        let (line_bytes, has_headers) = (line.len(), line.starts_with(b"HMSG "));
        if !has_headers && !line.starts_with(b"MSG ") {
            let op = if line.starts_with(b"INFO ") { Op::Info } else { Op::Readable };
            return Ok(Some(op(buffer.split_to(line_bytes))));
        }
        let mut sizes = line.trim_ascii_end().rsplit(|&byte| byte == b' ');
        let total_bytes = size(sizes.next())?;
        let header_bytes = if has_headers { size(sizes.next())? } else { 0 };
        let end = line_bytes + total_bytes + "\r\n".len();
        if buffer.len() < end {
            return Ok(None);
        }
        let mut message = buffer.split_to(end);
        let (line, rest) = message.split_at_mut(line_bytes);
        let is_readable = is_readable_line(line, has_headers)
            && (!has_headers || rest[..total_bytes].get_mut(..header_bytes).is_some_and(mend));
        Ok(Some(if is_readable { Op::Readable(message) } else { Op::Unreadable }))
    }
}

fn size(word: Option<&[u8]>) -> io::Result<usize> {
    let size = word.and_then(|word| str::from_utf8(word).ok()?.parse::<u32>().ok());
    size.map(|size| size as usize).ok_or_else(|| io::Error::other("a message has no size"))
}

/// The crate splits the line of an `HMSG` at any of Unicode's spaces.
fn is_readable_line(line: &[u8], has_headers: bool) -> bool {
    let Ok(line) = str::from_utf8(line) else { return false };
    let words = line.split(' ').filter(|word| !word.is_empty()).count();
    match has_headers {
        true => words <= 6 && !line.trim_end().contains(|it: char| it != ' ' && it.is_whitespace()),
        false => words <= 5,
    }
}

/// Puts a `?` for each byte that is not ASCII in the value of a foreign header that is not UTF-8.
/// Returns whether the headers can now be read.
fn mend(headers: &mut [u8]) -> bool {
    for line in headers.split_mut(|&byte| byte == b'\n') {
        if str::from_utf8(line).is_err() && name(line).is_some_and(is_foreign) {
            line.iter_mut().filter(|byte| !byte.is_ascii()).for_each(|byte| *byte = b'?');
        }
    }
    str::from_utf8(headers).is_ok_and(are_readable)
}

fn name(line: &[u8]) -> Option<&[u8]> {
    let name = &line[..line.iter().position(|&byte| byte == b':')?];
    name.iter().all(u8::is_ascii_graphic).then_some(name)
}

fn is_foreign(name: &[u8]) -> bool {
    let starts_with =
        |own: &str| name.get(..own.len()).is_some_and(|it| it.eq_ignore_ascii_case(own.as_bytes()));
    !OWN_HEADERS.into_iter().any(starts_with)
}

fn are_readable(headers: &str) -> bool {
    let mut lines = headers.lines();
    let Some(rest) = lines.next().and_then(|it| it.strip_prefix("NATS/1.0")) else { return false };
    let status = rest.trim().split(' ').next().unwrap_or_default().trim();
    let mut follows_header = false;
    (status.is_empty() || status.parse::<StatusCode>().is_ok())
        && lines.all(|line| {
            let goes_on = follows_header && line.starts_with(char::is_whitespace);
            follows_header = goes_on || name(line.as_bytes()).is_some();
            follows_header || line.is_empty()
        })
}
