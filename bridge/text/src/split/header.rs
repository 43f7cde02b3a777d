//! The header of a Harmony message, such as `<|channel|>commentary to=functions.f json`.

use super::is_name_character;
use super::reader::Reader;
use super::scanner::{Phase, Scanner};
use crate::format::{Ids, harmony};

const MAX_HEADER_BYTES: usize = 512;
const RECIPIENT: &str = "to=";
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
        let name = word_after(RECIPIENT).map(|to| to.strip_prefix(Ids::NAMESPACE).unwrap_or(to));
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
            self.return_header();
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

    /// A header with no body. A recipient whose name is whole still makes a call.
    pub(super) fn abandon_header(&mut self) {
        if !has_marker(&self.word) {
            self.return_header();
        } else if let Destination::Tool(name) = Destination::of(&self.word)
            && !self.word.ends_with(name)
        {
            self.close_header();
        }
    }

    fn return_header(&mut self) {
        self.enter(Phase::Text);
        std::mem::take(&mut self.word).chars().for_each(|character| self.prose(character));
    }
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
