//! The header of a Harmony message, such as `<|channel|>commentary to=functions.f json`.

use super::is_name_character;
use super::reader::Reader;
use super::scanner::{Phase, Scanner};
use crate::format::harmony;

const MAX_HEADER_BYTES: usize = 512;
const RECIPIENT: &str = "to=";
const CONSTRAIN: &str = "<|constrain|>";
const CHANNELS: [&str; 3] = ["analysis", "commentary", "final"];
/// What may follow a recipient with no marker.
const CONTENT_TYPES: [&str; 2] = ["json", "code"];
/// What a header can start with. The prompt has the first one's role.
const STARTS: [&str; 3] = [harmony::START, harmony::CHANNEL, RECIPIENT];

pub(super) enum Destination<'a> {
    Reasoning,
    Text,
    Tool(&'a str),
}

impl<'a> Destination<'a> {
    pub fn of(header: &'a str) -> Self {
        let word_after = |key| {
            let (_, rest) = header.split_once(key)?;
            rest.trim_start().split(|character| !is_name_character(character)).next()
        };
        let name =
            word_after(RECIPIENT).map(|to| to.strip_prefix(harmony::NAMESPACE).unwrap_or(to));
        match (name, word_after(harmony::CHANNEL)) {
            (Some(name), _) if !name.is_empty() => Self::Tool(name),
            (_, Some("analysis")) => Self::Reasoning,
            _ => Self::Text,
        }
    }
}

impl Scanner<'_> {
    /// Returns false if there is no header after all, and the character must be read again.
    pub(super) fn read_header(&mut self, character: char) -> bool {
        self.word.push(character);
        let fits = may_be_one(&self.word);
        if !fits {
            self.word.pop();
            let is_full = self.word.len() + character.len_utf8() > MAX_HEADER_BYTES;
            if is_full && !body_of(&self.word).is_empty() {
                self.close_header_before_body();
            } else {
                self.return_header();
            }
        }
        fits
    }

    pub(super) fn close_header(&mut self) {
        let header = std::mem::take(&mut self.word);
        match Destination::of(&header) {
            Destination::Tool(name) if self.syntax.recipients => {
                self.parts.call(name);
                self.reader = Some(Reader::json());
                self.cross(Phase::Message);
            }
            Destination::Reasoning => self.cross(Phase::Reasoning),
            _ => self.cross(Phase::Text),
        }
    }

    /// A header that ends with no `<|message|>`. A limit may have cut its last word.
    pub(super) fn abandon_header(&mut self, is_cut: bool) {
        if !has_marker(&self.word) {
            return self.return_header();
        }
        let body = body_of(&self.word);
        let mut words = STARTS.iter().chain(&[CONSTRAIN]).chain(&CONTENT_TYPES);
        if is_cut && words.any(|word| word.starts_with(body)) {
            self.word.truncate(self.word.len() - body.len());
        }
        let is_call = matches!(
            Destination::of(&self.word),
            Destination::Tool(name) if !(is_cut && self.word.ends_with(name))
        );
        if is_call || !body_of(&self.word).is_empty() {
            self.close_header_before_body();
        }
    }

    fn close_header_before_body(&mut self) {
        let body = self.word.split_off(self.word.len() - body_of(&self.word).len());
        self.close_header();
        body.chars().for_each(|character| _ = self.read(character));
    }

    fn return_header(&mut self) {
        self.enter(Phase::Text);
        std::mem::take(&mut self.word).chars().for_each(|character| self.prose(character));
    }
}

/// What follows the words that a header can have.
fn body_of(header: &str) -> &str {
    let (mut rest, mut has_recipient) = (header.trim_start(), false);
    loop {
        let after = if let Some(channel) = rest.strip_prefix(harmony::CHANNEL) {
            let channel = channel.trim_start();
            let known = CHANNELS.iter().find_map(|name| channel.strip_prefix(name));
            known.unwrap_or_else(|| after_name(channel))
        } else if let Some(name) = rest.strip_prefix(RECIPIENT) {
            has_recipient = true;
            after_name(name)
        } else if let Some(name) =
            rest.strip_prefix(harmony::START).or(rest.strip_prefix(CONSTRAIN))
        {
            after_name(name)
        } else if has_recipient
            && CONTENT_TYPES.contains(&&rest[..rest.len() - after_name(rest).len()])
        {
            after_name(rest)
        } else {
            return rest;
        };
        rest = after.trim_start();
    }
}

fn after_name(text: &str) -> &str {
    text.trim_start().trim_start_matches(is_name_character)
}

fn may_be_one(text: &str) -> bool {
    let start = text.trim_start();
    text.len() <= MAX_HEADER_BYTES
        && STARTS.iter().any(|known| start.starts_with(known) || known.starts_with(start))
}

/// Whether an unfinished header is framing, which is no part of any answer.
fn has_marker(text: &str) -> bool {
    text.contains('<') || text.trim().is_empty() || text.contains(RECIPIENT)
}
