//! Which markers count in each phase, and what each does.

use super::marker::{Marker, Match};
use super::scanner::{Phase, Scanner};
use crate::first_bytes::FirstBytes;
use crate::format::{Body, Ids, ToolFormat, harmony};

#[derive(Clone, Copy)]
pub(super) enum Action {
    OpenReasoning,
    CloseReasoning,
    OpenHeader,
    CloseHeader,
    CloseMessage,
    EndTurn,
    OpenSection(&'static ToolFormat),
    CloseSection,
    OpenCall(&'static ToolFormat),
    CloseCall,
    /// What closes one call, though a tag is missing, together with what opens the next.
    NextCall(&'static ToolFormat),
    Separate,
    EndName,
    OpenId,
    OpenKey,
    OpenValue {
        is_json: bool,
    },
    /// A closing marker that comes late, after what it closes has ended some other way.
    Settle(&'static str),
}

impl Action {
    pub fn opens_call(self) -> bool {
        matches!(self, Self::OpenSection(_) | Self::OpenCall(_))
    }
}

#[derive(Default)]
pub(super) struct Edges {
    list: Vec<(Marker, Action)>,
    first_bytes: FirstBytes,
}

pub(super) enum Found {
    Nothing,
    /// More text may complete a marker, or a longer one.
    Undecided,
    Marker(usize, Action),
}

impl Edges {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn uses(&self, piece: &[u8]) -> bool {
        self.list.iter().any(|(marker, _)| marker.contains(piece))
    }

    /// The longest marker at the start of `text`. With `is_all`, no more text will come.
    pub fn find(&self, text: &str, is_all: bool) -> Found {
        if text.bytes().next().is_none_or(|byte| !self.first_bytes.may_hold(byte)) {
            return Found::Nothing;
        }
        let (mut found, mut longest) = (Found::Nothing, 0);
        for &(marker, action) in &self.list {
            match marker.at_start_of(text) {
                Match::Maybe if !is_all => return Found::Undecided,
                Match::Yes(length) if length > longest => {
                    (found, longest) = (Found::Marker(length, action), length);
                }
                _ => {}
            }
        }
        found
    }

    /// Whether `text` is the start of a marker that does not open a call.
    pub fn is_cut_closer(&self, text: &str) -> bool {
        (self.list.iter()).any(|(marker, action)| {
            !action.opens_call() && matches!(marker.at_start_of(text), Match::Maybe)
        })
    }

    fn add(&mut self, marker: &'static str, action: Action) {
        self.add_run([marker, "", ""], action);
    }

    fn add_run(&mut self, parts: [&'static str; 3], action: Action) {
        if let Some(byte) = Marker(parts).first_byte() {
            self.first_bytes = self.first_bytes.with(byte);
            self.list.push((Marker(parts), action));
        }
    }

    /// A lone bracket opens a call only where an answer starts.
    fn add_openers(&mut self, dialects: &[&'static ToolFormat], at_start: bool) {
        for &format in dialects {
            if at_start || format.section[0].len() > 1 {
                self.add(format.section[0], Action::OpenSection(format));
            }
            self.add(format.call[0], Action::OpenCall(format));
        }
    }

    fn add_next_calls(&mut self, closers: [&'static str; 2], dialects: &[&'static ToolFormat]) {
        for &format in dialects {
            self.add_run([closers[0], closers[1], format.call[0]], Action::NextCall(format));
        }
    }

    fn add_message_ends(&mut self) {
        self.add(harmony::END, Action::CloseMessage);
        for end in harmony::TURN_ENDS {
            self.add(end, Action::EndTurn);
        }
    }
}

impl Scanner<'_> {
    pub(super) fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        let mut edges = std::mem::take(&mut self.edges);
        edges.list.clear();
        edges.first_bytes = FirstBytes::default();
        match phase {
            Phase::Header => {
                edges.add(harmony::MESSAGE, Action::CloseHeader);
                edges.add_message_ends();
            }
            Phase::Start | Phase::Opened | Phase::Reasoning | Phase::Text => {
                self.prose_edges(&mut edges);
            }
            _ => self.call_edges(&mut edges),
        }
        self.edges = edges;
    }

    fn prose_edges(&self, edges: &mut Edges) {
        if self.syntax.channels {
            edges.add_message_ends();
            edges.add(harmony::START, Action::OpenHeader);
            edges.add(harmony::CHANNEL, Action::OpenHeader);
        } else if let Some(format) = self.syntax.reasoning {
            if self.may_think && matches!(self.phase, Phase::Start | Phase::Opened) {
                edges.add(format.open, Action::OpenReasoning);
            }
            if self.is_reasoning() {
                edges.add(format.close, Action::CloseReasoning);
            }
        }
        // Within a constrained answer, a marker can only be part of a string.
        if !(self.syntax.constrains_answer && self.phase == Phase::Text) {
            edges.add_openers(&self.syntax.dialects, self.phase == Phase::Start);
        }
        for &marker in &self.owed {
            edges.add(marker, Action::Settle(marker));
        }
    }

    fn call_edges(&self, edges: &mut Edges) {
        let ToolFormat { section, call, separator, body, ids, .. } = self.format;
        if self.syntax.channels && self.unproven.is_none() {
            edges.add_message_ends();
        }
        match (self.phase, body) {
            (Phase::Message, _) => {}
            (Phase::Between, _) if self.unproven.is_some() => {
                for &format in self.syntax.dialects.iter().filter(|row| row.section == *section) {
                    edges.add(format.call[0], Action::OpenCall(format));
                }
            }
            (Phase::Between, _) => {
                edges.add(call[1], Action::CloseCall);
                edges.add(separator, Action::Separate);
                edges.add(section[1], Action::CloseSection);
                edges.add_openers(&self.syntax.dialects, false);
            }
            (Phase::Name | Phase::Id, Body::Json { name_end }) => {
                edges.add(name_end, Action::EndName);
                if let Ids::Short(marker) = ids {
                    edges.add(marker, Action::OpenId);
                }
                edges.add(call[1], Action::CloseCall);
            }
            (Phase::Name, Body::Python) => edges.add("(", Action::EndName),
            (Phase::Name, Body::Tags(tags)) if !tags.name_end.is_empty() => {
                edges.add(tags.name_end, Action::EndName);
            }
            (Phase::Name | Phase::Keys, Body::Tags(tags)) => {
                edges.add(tags.key_open, Action::OpenKey);
                edges.add(call[1], Action::CloseCall);
                if let Some(inner) = self.format.inner_closer() {
                    edges.add_next_calls([inner, ""], &self.syntax.dialects);
                }
            }
            (Phase::Key, Body::Tags(tags)) => {
                edges.add(tags.value_open, Action::OpenValue { is_json: false });
                edges.add(tags.json_open, Action::OpenValue { is_json: true });
            }
            // Nothing escapes a closing tag within a value, so what follows it must fit as well.
            (Phase::Value, Body::Tags(tags)) => {
                edges.add_run([tags.value_close, tags.key_open, ""], Action::OpenKey);
                edges.add_run([tags.value_close, call[1], ""], Action::CloseCall);
                if let Some(inner) = self.format.inner_closer() {
                    edges.add_next_calls([tags.value_close, inner], &self.syntax.dialects);
                    edges.add_next_calls([call[1], ""], &self.syntax.dialects);
                }
            }
            // These end arguments whose brackets never close.
            _ if self.unproven.is_none() => {
                edges.add(call[1], Action::CloseCall);
                // A closer that starts with a bracket would take one of the arguments' own.
                if let Some(word) =
                    section[1].split_whitespace().last().filter(|word| word.len() > 1)
                {
                    edges.add(word, Action::CloseSection);
                }
                edges.add_openers(&self.syntax.dialects, false);
            }
            _ => {}
        }
    }
}
