//! The scanner's loop, and all that is not inside a call.

use super::calls::Unproven;
use super::draft::Draft;
use super::edges::{Action, Edges, Found};
use super::parts::{Part, Parts};
use super::reader::Reader;
use super::{MAX_PADDING_BYTES, Opening, Syntax};
use crate::format::{ToolFormat, named};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// The answer has no text yet.
    Start,
    /// The template has opened the reasoning, which has no text yet.
    Opened,
    Reasoning,
    Text,
    /// A Harmony message's header.
    Header,
    /// The body of a Harmony message that has a recipient.
    Message,
    /// In a section, or after a call.
    Between,
    Name,
    /// A JSON object that holds both name and arguments.
    Object,
    /// JSON or Python.
    Arguments,
    /// A string between markers, within those.
    Quoted,
    /// Before the first argument between tags.
    Keys,
    Key,
    Value,
}

/// Reads each character a bounded number of times, and gives the same parts however the text is
/// cut.
pub(crate) struct Scanner<'a> {
    pub(super) syntax: &'a Syntax,
    pub(super) phase: Phase,
    pub(super) edges: Edges,
    pub(super) parts: Parts,
    /// The start of what may be a marker.
    unread: String,
    /// The characters at the start of `unread` that the prompt had, and so are no text.
    pub(super) lead: usize,
    /// Whitespace that is dropped if a marker follows.
    pub(super) padding: String,
    pub(super) after_marker: bool,
    pub(super) may_think: bool,
    /// Reasoning, or a marker of it, has been read since the last time that anyone asked.
    has_thought: bool,
    /// Closing markers that have not come, though what they close is over.
    pub(super) owed: Vec<&'static str>,

    /// The dialect of the last call to open.
    pub(super) format: &'static ToolFormat,
    pub(super) unproven: Option<Unproven>,
    pub(super) draft: Option<Draft>,
    /// The header, name or key so far.
    pub(super) word: String,
    /// Set from a call's start to its end.
    pub(super) reader: Option<Reader<'a>>,
}

impl<'a> Scanner<'a> {
    pub fn new(syntax: &'a Syntax) -> Self {
        let lead = if syntax.is_led { syntax.framing.lead } else { "" };
        let mut scanner = Self {
            syntax,
            phase: Phase::Start,
            edges: Edges::default(),
            parts: Parts::default(),
            unread: lead.to_owned(),
            lead: lead.chars().count(),
            padding: String::new(),
            after_marker: matches!(syntax.opening, Opening::Thinking | Opening::Answering),
            may_think: syntax.opening != Opening::MidAnswer,
            has_thought: false,
            owed: Vec::new(),
            format: &named::HERMES,
            unproven: None,
            draft: None,
            word: String::new(),
            reader: None,
        };
        scanner.enter(match syntax.opening {
            Opening::Fresh if syntax.channels => Phase::Header,
            Opening::Fresh | Opening::Answering => Phase::Start,
            Opening::Thinking => Phase::Opened,
            Opening::MidThought => Phase::Reasoning,
            // A constraint starts afresh, so a call with no marker may come first.
            Opening::MidAnswer if syntax.constrained => Phase::Start,
            Opening::MidAnswer => Phase::Text,
        });
        scanner
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.phase, Phase::Opened | Phase::Reasoning)
    }

    pub fn take_has_thought(&mut self) -> bool {
        std::mem::take(&mut self.has_thought)
    }

    /// Whether what is being read may yet turn out to be reasoning, or to open it.
    pub fn is_undecided(&self) -> bool {
        matches!(self.phase, Phase::Start | Phase::Header)
            || self.is_reasoning()
            || self.unproven.is_some()
            || self.draft.is_some()
    }

    /// Held whitespace that is the answer's text, unless a marker follows.
    pub fn answer_padding(&self) -> Option<&str> {
        let may_open =
            self.phase == Phase::Start && self.may_think && self.syntax.reasoning.is_some();
        let in_reasoning = self.is_reasoning()
            || self.draft.is_some()
            || self.unproven.as_ref().is_some_and(|call| call.in_reasoning);
        (!self.padding.is_empty() && !may_open && !in_reasoning).then_some(&self.padding)
    }

    /// Whether a special token means something here. A call keeps them all.
    pub fn needs(&self, special: &[u8]) -> bool {
        let in_prose = self.is_reasoning() || matches!(self.phase, Phase::Start | Phase::Text);
        let after_call = self.phase == Phase::Between && self.unproven.is_none();
        !(in_prose || after_call) || self.edges.uses(special)
    }

    pub fn push(&mut self, text: &str) {
        self.unread.push_str(text);
        self.scan(None);
    }

    /// Releases all that is held. A call that `is_cut` keeps its arguments unfinished.
    pub fn finish(&mut self, is_cut: bool) {
        self.scan(Some(is_cut));
        if self.phase == Phase::Header {
            self.abandon_header(is_cut);
        }
        self.give_up_call();
        if is_cut {
            self.take_back_draft();
        } else if self.phase == Phase::Key {
            self.leave_call();
        }
        self.end_call(is_cut);
        self.release_padding();
        self.draft = None;
    }

    pub fn take_parts(&mut self) -> impl Iterator<Item = Part> {
        let is_held = self.draft.is_some();
        self.parts.list.drain(..if is_held { 0 } else { self.parts.list.len() })
    }

    /// `end` is set once no more text will come, to whether a limit cut it.
    fn scan(&mut self, end: Option<bool>) {
        let mut unread = std::mem::take(&mut self.unread);
        let mut rest = unread.as_str();
        while let Some(character) = rest.chars().next() {
            let in_string = self.reader.as_ref().is_some_and(|reader| reader.quotes(character));
            let found =
                if in_string { Found::Nothing } else { self.edges.find(rest, end.is_some()) };
            let length = match found {
                Found::Undecided => break,
                _ if end == Some(true) && self.phase == Phase::Key => rest.len(),
                Found::Marker(length, action) if self.applies(action, &rest[length..]) => {
                    let is_taken = self.act(action, &rest[..length]);
                    if is_taken { length } else { 0 }
                }
                _ if end.is_some_and(|is_cut| self.is_cut_marker(rest, is_cut)) => rest.len(),
                _ if self.read(character) => character.len_utf8(),
                _ => 0,
            };
            self.extend_draft(&rest[..length]);
            rest = &rest[length..];
        }
        unread.drain(..unread.len() - rest.len());
        self.unread = unread;
    }

    /// Returns false if the phase has changed, and the marker must be read again.
    fn act(&mut self, action: Action, marker: &str) -> bool {
        let closes_reasoning = matches!(action, Action::CloseReasoning);
        if (closes_reasoning || action.opens_call()) && self.take_back_draft() {
            return false;
        }
        self.owed.retain(|owed| !marker.contains(owed));
        match action {
            Action::OpenReasoning => self.cross(Phase::Reasoning),
            Action::CloseReasoning => {
                self.end_call(false);
                (self.may_think, self.draft) = (false, None);
                self.cross(if self.phase == Phase::Text { Phase::Text } else { Phase::Start });
            }
            Action::Skip => self.cross(self.phase),
            Action::OpenHeader => {
                marker.clone_into(&mut self.word);
                self.cross(Phase::Header);
            }
            Action::CloseHeader => self.close_header(),
            Action::CloseMessage | Action::EndTurn => {
                if self.phase == Phase::Header {
                    self.abandon_header(false);
                }
                self.end_call(false);
                self.word.clear();
                self.cross(Phase::Header);
                if matches!(action, Action::EndTurn) {
                    self.parts.list.push(Part::EndOfTurn);
                }
            }
            _ => return self.act_in_call(action, marker),
        }
        true
    }

    /// Moves past a marker, and drops the whitespace on both sides of it.
    pub(super) fn cross(&mut self, phase: Phase) {
        self.padding.clear();
        (self.after_marker, self.lead) = (true, 0);
        self.has_thought |= self.is_reasoning() || phase == Phase::Reasoning;
        self.enter(phase);
    }

    /// Returns false if the phase has changed, and the character must be read again.
    pub(super) fn read(&mut self, character: char) -> bool {
        match self.phase {
            Phase::Reasoning | Phase::Text => self.prose(character),
            Phase::Start | Phase::Opened if character.is_whitespace() => self.prose(character),
            Phase::Opened => {
                let is_answer = self.syntax.constrained && matches!(character, '{' | '[');
                self.enter(if is_answer { Phase::Start } else { Phase::Reasoning });
                return false;
            }
            Phase::Start => {
                let mut dialects = self.syntax.dialects.iter();
                match dialects.find(|row| row.section[0].is_empty() && row.call[0].is_empty()) {
                    Some(unmarked) => self.open_call(unmarked, ""),
                    None => self.enter(Phase::Text),
                }
                return false;
            }
            Phase::Header => return self.read_header(character),
            _ => return self.read_in_call(character),
        }
        true
    }

    pub(super) fn prose(&mut self, character: char) {
        if self.lead > 0 {
            self.lead -= 1;
            return;
        }
        self.has_thought |= self.phase == Phase::Reasoning;
        let is_space = character.is_whitespace();
        if is_space && self.after_marker {
            return;
        }
        self.after_marker = false;
        self.padding.push(character);
        if !is_space || self.edges.is_empty() || self.padding.len() > MAX_PADDING_BYTES {
            self.release_padding();
        }
    }

    pub fn release_padding(&mut self) {
        let is_reasoning = self.is_reasoning();
        self.parts.prose(&self.padding, is_reasoning);
        self.padding.clear();
    }
}
