//! The headers of rows and results. A message with one line has those of version 1.

use std::fmt::Write;
use std::str::FromStr;

use async_nats::{HeaderMap, Message};
use bytes::Bytes;

use crate::{BLOCK_ROWS, parts};

const ROW: &str = "Inferry-Row";
const LINE: &str = "Inferry-Line";
const ROUND: &str = "Inferry-Round";
const STATUS: &str = "Inferry-Status";
const PROMPT_TOKENS: &str = "Inferry-Prompt-Tokens";
const COMPLETION_TOKENS: &str = "Inferry-Completion-Tokens";
const ROWS: &str = "Inferry-Rows";
const RESULTS: &str = "Inferry-Results";
const EARLIER: &str = "Inferry-Earlier";

/// Which row a line belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Row {
    /// The row's place in the output, from 1. Without the header, its sequence in the stream.
    pub number: u64,
    /// Its line in the input file.
    pub line: Option<u64>,
    /// 0, or more for a failed row that is run again. A later round's result replaces an earlier's.
    pub round: u32,
}

/// What counting needs to know of a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// As in HTTP.
    pub status: u16,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

/// A line of the input, or with an outcome a line of the output.
#[derive(Clone, Debug)]
pub struct Record {
    pub row: Row,
    pub outcome: Option<Outcome>,
    /// Empty where only headers were read.
    pub line: Bytes,
    pub bytes: usize,
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        self.status != 200
    }
}

impl Record {
    pub fn new(row: Row, outcome: Option<Outcome>, line: Bytes) -> Self {
        Self { row, outcome, bytes: line.len(), line }
    }
}

/// `removed` tells a row that is queued again after a purge from a duplicate.
pub(crate) fn row_headers(first: Row, rows: &[Record], removed: u64) -> HeaderMap {
    let mut headers = round_headers(first.round);
    let mut id = format!("{}.{}", first.number, first.round);
    if rows.len() > 1 || removed > 0 {
        let _ = write!(id, ".{}.{removed}", rows.len());
    }
    headers.insert("Nats-Msg-Id", id);
    headers.insert(ROW, first.number.to_string());
    if rows.len() > 1 {
        let fields = |it: &Record| [it.row.number, it.row.line.unwrap_or(0), it.bytes as u64];
        headers.insert(ROWS, write_list(rows.iter().map(fields)));
    } else if let Some(line) = first.line {
        headers.insert(LINE, line.to_string());
    }
    headers
}

/// `earlier` are the rows that have a result on the same subject, that of the row `key`.
pub(crate) fn result_headers(key: Row, results: &[Record], earlier: &[u64]) -> HeaderMap {
    let mut headers = round_headers(key.round);
    let fields = |it: &Record| {
        let Outcome { status, prompt_tokens, completion_tokens } = it.outcome.unwrap_or_default();
        [it.row.number, status.into(), prompt_tokens, completion_tokens, it.bytes as u64]
    };
    match results {
        [only] if only.row.number == key.number && earlier.is_empty() => {
            let values = fields(only).into_iter().skip(1);
            for (name, value) in [STATUS, PROMPT_TOKENS, COMPLETION_TOKENS].into_iter().zip(values)
            {
                headers.insert(name, value.to_string());
            }
        }
        _ => headers.insert(RESULTS, write_list(results.iter().map(fields))),
    }
    if !earlier.is_empty() {
        headers.insert(EARLIER, write_list(earlier.iter().rev().take(BLOCK_ROWS).map(|&it| [it])));
    }
    headers
}

/// One at least.
pub(crate) fn rows_in(message: &Message, stream_seq: u64) -> Vec<Record> {
    let listed = read_list(message, ROWS).unwrap_or_else(|| {
        let number = header(message, ROW).unwrap_or(stream_seq);
        vec![[number, header(message, LINE).unwrap_or(0), parts::size(message) as u64]]
    });
    let round = round(message);
    let record = |[number, line, bytes]: [u64; 3]| Record {
        row: Row { number, line: (line > 0).then_some(line), round },
        outcome: None,
        line: Bytes::new(),
        bytes: bytes as usize,
    };
    listed.into_iter().map(record).collect()
}

/// `key` is the number in the message's subject.
pub(crate) fn results_in(message: &Message, key: u64) -> Vec<Record> {
    let listed = read_list(message, RESULTS).unwrap_or_else(|| {
        let [status, prompt, completion] =
            [STATUS, PROMPT_TOKENS, COMPLETION_TOKENS].map(|it| header(message, it).unwrap_or(0));
        vec![[key, status, prompt, completion, parts::size(message) as u64]]
    });
    let round = round(message);
    let record = |[number, status, prompt_tokens, completion_tokens, bytes]: [u64; 5]| {
        let status = status.try_into().unwrap_or(0);
        Record {
            row: Row { number, line: None, round },
            outcome: Some(Outcome { status, prompt_tokens, completion_tokens }),
            line: Bytes::new(),
            bytes: bytes as usize,
        }
    };
    listed.into_iter().map(record).collect()
}

/// The rows that have a result in this message, or before it on its subject.
pub(crate) fn finished_by(message: &Message, key: u64) -> Vec<u64> {
    let earlier = read_list::<1>(message, EARLIER).into_iter().flatten().flatten();
    earlier.chain(results_in(message, key).iter().map(|it| it.row.number)).collect()
}

pub(crate) fn join_lines(records: &[Record], headers: &mut HeaderMap) -> Bytes {
    match records {
        [only] => only.line.clone(),
        _ => parts::compress(
            Vec::from_iter(records.iter().map(|it| &it.line[..])).join(&b'\n'),
            headers,
        ),
    }
}

/// Gives each record its line. One that the payload has no room for stays empty.
pub(crate) fn split_lines(records: &mut [Record], mut payload: Bytes) {
    for record in records {
        record.line = payload.split_to(record.bytes.min(payload.len()));
        payload = payload.slice(payload.len().min(1)..);
    }
}

pub(crate) fn round(message: &Message) -> u32 {
    header(message, ROUND).unwrap_or_default()
}

fn round_headers(round: u32) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if round > 0 {
        headers.insert(ROUND, round.to_string());
    }
    headers
}

/// `1:2,3:4`.
fn write_list<const N: usize>(items: impl Iterator<Item = [u64; N]>) -> String {
    let mut text = String::new();
    for (at, number) in items.flat_map(|item| item.into_iter().enumerate()) {
        let _ = write!(text, "{}{number}", if at == 0 { ',' } else { ':' });
    }
    text.split_off(text.len().min(1))
}

fn read_list<const N: usize>(message: &Message, name: &str) -> Option<Vec<[u64; N]>> {
    let item = |text: &str| {
        let (mut numbers, mut item) = (text.split(':'), [0; N]);
        for number in &mut item {
            *number = numbers.next()?.parse().ok()?;
        }
        Some(item)
    };
    message.headers.as_ref()?.get(name)?.as_str().split(',').take(BLOCK_ROWS).map(item).collect()
}

pub(crate) fn header<T: FromStr>(message: &Message, name: &str) -> Option<T> {
    message.headers.as_ref()?.get(name)?.as_str().parse().ok()
}
