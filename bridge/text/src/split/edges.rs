//! Which markers count in each phase, and what each does.

use super::marker::{Marker, Match};
use super::scanner::{Phase, Scanner};
use crate::first_bytes::FirstBytes;
use crate::format::{Body, ToolFormat, harmony, has_tag, pieces};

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
    EndName,
    /// The end of a key that nothing has set apart from the name.
    EndNameAndKey,
    Quote,
    OpenKey,
    OpenListedKey,
    OpenValue {
        is_json: bool,
    },
    /// A marker that changes nothing: a separator, a frame, or one that is late or repeated.
    Skip,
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
        for (marker, action) in &self.list {
            match marker.at_start_of(text) {
                Match::Maybe if !is_all => return Found::Undecided,
                Match::Yes(taken, length) if length > longest => {
                    (found, longest) = (Found::Marker(taken, *action), length);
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

    /// Of two that match as much, the earlier counts.
    pub(super) fn add(&mut self, parts: &[&'static str], action: Action) {
        let marker = Marker::new(parts);
        if let Some(byte) = marker.first_byte() {
            self.first_bytes = self.first_bytes.with(byte);
            self.list.push((marker, action));
        }
    }

    /// Also with its first tag twice.
    fn add_opener(&mut self, opener: &'static str, action: Action) {
        self.add(&[opener], action);
        if let Some(first) = pieces(opener).next().filter(|first| has_tag(first)) {
            self.add(&[first, opener], action);
        }
    }

    /// Mere punctuation opens a call only where an answer starts, or within its section.
    fn add_openers(&mut self, dialects: &'static [ToolFormat], at_start: bool) {
        for format in dialects {
            let [section, call] = [format.section[0], format.call[0]];
            if at_start || section.len() > 1 {
                self.add_opener(section, Action::OpenSection(format));
            }
            if has_tag(call) || (section.is_empty() && (at_start || call.len() > 2)) {
                self.add_opener(call, Action::OpenCall(format));
            }
        }
    }

    fn add_message_ends(&mut self) {
        self.add(&[harmony::END], Action::CloseMessage);
        for end in harmony::TURN_ENDS {
            self.add(&[end], Action::EndTurn);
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
                edges.add(&[harmony::MESSAGE], Action::CloseHeader);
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
            edges.add(&[harmony::START], Action::OpenHeader);
            edges.add(&[harmony::CHANNEL], Action::OpenHeader);
        } else {
            self.turn_edges(edges);
        }
        // Within a constrained answer, a marker can only be part of a string.
        if !(self.syntax.constrains_answer && self.phase == Phase::Text) {
            edges.add_openers(self.syntax.dialects, self.phase == Phase::Start);
        }
        self.owed.iter().for_each(|closer| edges.add(&[closer], Action::Skip));
    }

    /// The markers of reasoning and of text, which count outside any call.
    fn turn_edges(&self, edges: &mut Edges) {
        let frames = self.syntax.framing.markers;
        if let Some(format) = self.syntax.reasoning {
            let at_start = matches!(self.phase, Phase::Start | Phase::Opened);
            // Where text has markers of its own, it is plain which part is which, in any order.
            if (self.may_think && at_start) || !(frames.is_empty() || self.is_reasoning()) {
                edges.add(&[format.open], Action::OpenReasoning);
            }
            if at_start || self.is_reasoning() || self.owed.contains(&format.close) {
                edges.add(&[format.close], Action::CloseReasoning);
            }
        }
        if !self.is_reasoning() {
            frames.iter().for_each(|frame| edges.add(&[frame], Action::Skip));
        }
    }

    fn call_edges(&self, edges: &mut Edges) {
        let ToolFormat { section, call, separator, body, .. } = self.format;
        let dialects = self.syntax.dialects;
        if self.syntax.channels && self.unproven.is_none() {
            edges.add_message_ends();
        }
        match (self.phase, body) {
            (Phase::Message, _) => {}
            (Phase::Between, _) if self.unproven.is_some() => {
                for format in dialects.iter().filter(|row| row.section[1] == section[1]) {
                    edges.add_opener(format.call[0], Action::OpenCall(format));
                }
            }
            (Phase::Between, _) => {
                self.closer_edges(edges, true);
                edges.add(&[separator], Action::Skip);
                edges.add(&[call[0]], Action::OpenCall(self.format));
                edges.add_openers(dialects, false);
                self.turn_edges(edges);
            }
            (Phase::Name, Body::Json { .. }) => {
                for row in dialects.iter().filter(|row| row.call[0].trim() == call[0].trim()) {
                    let Body::Json { name_end } = row.body else { continue };
                    edges.add(&[name_end], Action::EndName);
                    edges.add(&[pieces(name_end).last().unwrap_or_default()], Action::EndName);
                }
                edges.add(&[call[1]], Action::CloseCall);
            }
            (Phase::Name, Body::Literal(row)) => edges.add(&[row.brackets[0]], Action::EndName),
            (Phase::Quoted, Body::Literal(row)) => edges.add(&[row.quote], Action::Quote),
            (Phase::Name | Phase::Keys | Phase::Key | Phase::Value, Body::Tags(tags)) => {
                if self.phase == Phase::Name {
                    edges.add(&[tags.name_end], Action::EndName);
                }
                edges.add_tags(self.phase, self.format, tags);
            }
            // These end arguments whose brackets never close.
            _ if self.unproven.is_none() => {
                self.closer_edges(edges, false);
                edges.add_openers(dialects, false);
                if let Body::Literal(row) = body {
                    edges.add(&[row.quote], Action::Quote);
                }
            }
            _ => {}
        }
    }

    /// Each tag of a closer counts alone. Within arguments, a bracket is one of their own.
    fn closer_edges(&self, edges: &mut Edges, is_outside: bool) {
        let ToolFormat { section, call, .. } = self.format;
        for (closer, action) in [(call[1], Action::CloseCall), (section[1], Action::CloseSection)] {
            if is_outside || !closer.trim_start().starts_with([']', '}', ')']) {
                edges.add(&[closer], action);
            }
            for piece in pieces(closer) {
                if has_tag(piece) || (is_outside && piece.len() == 1) {
                    edges.add(&[piece], action);
                    edges.add(&[piece, piece], action);
                }
            }
        }
    }
}
