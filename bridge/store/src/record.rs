//! The headers of rows and results.

use std::str::FromStr;

use async_nats::{HeaderMap, Message};

const ROW: &str = "Inferry-Row";
const LINE: &str = "Inferry-Line";
const ROUND: &str = "Inferry-Round";
const STATUS: &str = "Inferry-Status";
const PROMPT_TOKENS: &str = "Inferry-Prompt-Tokens";
const COMPLETION_TOKENS: &str = "Inferry-Completion-Tokens";

/// Which row a message holds.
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

impl Row {
    pub(crate) fn of(message: &Message, stream_seq: u64) -> Self {
        let number = header(message, ROW).unwrap_or(stream_seq);
        Self { number, line: header(message, LINE), round: round(message) }
    }

    pub(crate) fn headers(self) -> HeaderMap {
        let mut headers = round_headers(self.round);
        headers.insert(ROW, self.number.to_string());
        if let Some(line) = self.line {
            headers.insert(LINE, line.to_string());
        }
        headers.insert("Nats-Msg-Id", format!("{}.{}", self.number, self.round));
        headers
    }
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        self.status != 200
    }

    pub(crate) fn of(message: &Message) -> Self {
        Self {
            status: header(message, STATUS).unwrap_or_default(),
            prompt_tokens: header(message, PROMPT_TOKENS).unwrap_or_default(),
            completion_tokens: header(message, COMPLETION_TOKENS).unwrap_or_default(),
        }
    }

    pub(crate) fn headers(self, round: u32) -> HeaderMap {
        let mut headers = round_headers(round);
        headers.insert(STATUS, self.status.to_string());
        headers.insert(PROMPT_TOKENS, self.prompt_tokens.to_string());
        headers.insert(COMPLETION_TOKENS, self.completion_tokens.to_string());
        headers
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

pub(crate) fn header<T: FromStr>(message: &Message, name: &str) -> Option<T> {
    message.headers.as_ref()?.get(name)?.as_str().parse().ok()
}
