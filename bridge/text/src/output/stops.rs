//! Stop strings in streamed text. Knuth-Morris-Pratt reads each byte once, and its state is the
//! number of bytes to hold back, which a multi-pattern automaton does not tell.

use crate::first_bytes::FirstBytes;

pub(crate) struct StopString {
    text: String,
    /// For each length of a partial match, the next shorter one that could still succeed.
    fallback: Vec<u16>,
}

impl StopString {
    /// `text` must have 1 to 65,535 bytes.
    pub fn new(text: &str) -> Self {
        let mut stop = Self { text: text.to_owned(), fallback: vec![0, 0] };
        let mut matched = 0;
        for byte in text.bytes().skip(1) {
            matched = stop.advance(matched, byte);
            stop.fallback.push(matched as u16);
        }
        stop
    }

    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        while self.text.as_bytes().get(matched) != Some(&byte) {
            if matched == 0 {
                return 0;
            }
            matched = self.fallback[matched].into();
        }
        matched + 1
    }
}

pub(super) struct StopScanner<'a> {
    /// Each stop, and how many of its bytes the text now ends in.
    stops: Vec<(&'a StopString, usize)>,
    first_bytes: FirstBytes,
    keep_stop: bool,
    /// How many bytes at the text's end could be the start of a stop.
    possible_stop: usize,
    held: String,
}

impl<'a> StopScanner<'a> {
    pub fn new(stops: &'a [StopString], keep_stop: bool) -> Self {
        Self {
            stops: stops.iter().map(|stop| (stop, 0)).collect(),
            first_bytes: (stops.iter().map(|stop| stop.text.as_bytes()[0]))
                .fold(FirstBytes::default(), FirstBytes::with),
            keep_stop,
            possible_stop: 0,
            held: String::new(),
        }
    }

    /// Moves what is certain to be in the answer to `answer`. If `armed`, returns the stop that
    /// ends first in `text`, and of those the longest.
    pub fn push(&mut self, text: &str, armed: bool, answer: &mut String) -> Option<&'a str> {
        if self.possible_stop == 0 && !text.bytes().any(|byte| self.first_bytes.may_hold(byte)) {
            answer.push_str(text);
            return None;
        }
        let start = self.held.len();
        self.held.push_str(text);
        for (at, byte) in text.bytes().enumerate() {
            let mut longest = "";
            for (stop, matched) in &mut self.stops {
                *matched = stop.advance(*matched, byte);
                if *matched == stop.text.len() {
                    if *matched > longest.len() {
                        longest = &stop.text;
                    }
                    *matched = stop.fallback[*matched].into();
                }
            }
            if armed && !longest.is_empty() {
                let trimmed = if self.keep_stop { 0 } else { longest.len() };
                self.held.truncate(start + at + 1 - trimmed);
                self.finish(answer);
                return Some(longest);
            }
        }
        self.possible_stop = self.stops.iter().map(|(_, matched)| *matched).max().unwrap_or(0);
        let released = self.held.len() - if self.keep_stop { 0 } else { self.possible_stop };
        answer.push_str(self.held.drain(..released).as_str());
        None
    }

    /// Whether a stop would end within `text`, if that came next.
    pub fn would_match(&self, text: &str) -> bool {
        self.stops.iter().any(|&(stop, mut matched)| {
            text.bytes().any(|byte| {
                matched = stop.advance(matched, byte);
                matched == stop.text.len()
            })
        })
    }

    /// Releases what is held. Any later text is matched afresh.
    pub fn finish(&mut self, answer: &mut String) {
        if std::mem::take(&mut self.possible_stop) > 0 {
            self.stops.iter_mut().for_each(|(_, matched)| *matched = 0);
        }
        answer.push_str(&std::mem::take(&mut self.held));
    }
}
