//! The scanner inside a call.

use super::draft::Draft;
use super::edges::Action;
use super::object::{CallObject, Progress};
use super::python::Python;
use super::reader::Reader;
use super::scanner::{Phase, Scanner};
use super::tags::Tagged;
use super::{Keys, MAX_HELD_BYTES, MAX_NAME_BYTES, is_name_character};
use crate::format::{Body, ToolFormat, has_tag, pieces};

/// What may be a call, until its name is whole.
pub(super) struct Unproven {
    /// All of it, to give back if it is none.
    text: String,
    pub in_reasoning: bool,
    /// The reasoning was the model's, and not just opened for it.
    follows_thought: bool,
}

impl Scanner<'_> {
    /// Whether a marker that has been found counts, with `ahead` after it.
    pub(super) fn applies(&self, action: Action, ahead: &str) -> bool {
        match (action, &self.reader) {
            (Action::OpenListedKey, Some(Reader::Tagged(tagged))) => {
                let mut words = ahead.trim_start().split(|it| !is_name_character(it));
                let key = words.next().unwrap_or_default();
                tagged.lacks(|listed| listed == key)
            }
            (Action::EndNameAndKey, _) => self.name_before_key().is_some(),
            _ => true,
        }
    }

    /// Where a word that is a tool's name and one of its keys divides.
    fn name_before_key(&self) -> Option<usize> {
        let mut tools = self.syntax.tools.iter();
        let fits = |name, keys: &Keys| {
            self.word.strip_prefix(name).is_some_and(|key: &str| keys.contains_key(key.trim()))
        };
        tools.find(|(name, keys)| fits(name.as_str(), keys)).map(|(name, _)| name.len())
    }

    pub(super) fn act_in_call(&mut self, action: Action, marker: &str) -> bool {
        let at = matches!(action, Action::EndNameAndKey).then(|| self.name_before_key()).flatten();
        let key = at.map(|at| self.word.split_off(at));
        if self.phase == Phase::Name && !self.commit_named() {
            return false;
        }
        self.owed.retain(|owed| !marker.contains(owed));
        match (action, &mut self.reader) {
            (Action::OpenSection(format), _) => {
                self.suspect_call(format, marker);
                self.enter(Phase::Between);
            }
            (Action::OpenCall(format), _) => self.open_call(format, marker),
            (Action::CloseCall | Action::CloseSection, _) => {
                self.end_call(false);
                let is_call = matches!(action, Action::CloseCall);
                self.cross(if is_call { Phase::Between } else { Phase::Text });
            }
            (Action::EndNameAndKey, _) => {
                self.word = key.unwrap_or_default();
                self.enter(Phase::Key);
            }
            (Action::Quote, Some(Reader::Python(python))) => {
                let is_open = python.toggle_raw_string();
                self.parts.arguments(&python.take());
                self.enter(if is_open { Phase::Quoted } else { Phase::Arguments });
            }
            (Action::EndName, Some(Reader::Tagged(_))) => self.enter(Phase::Keys),
            (Action::EndName, _) => self.enter(Phase::Arguments),
            (Action::OpenKey | Action::OpenListedKey, Some(Reader::Tagged(tagged))) => {
                self.word.clear();
                tagged.end_value(&mut self.parts);
                self.enter(Phase::Key);
            }
            (Action::OpenValue { is_json }, Some(Reader::Tagged(tagged))) => {
                tagged.start_value(&std::mem::take(&mut self.word), is_json, &mut self.parts);
                self.enter(Phase::Value);
            }
            _ => {}
        }
        true
    }

    pub(super) fn open_call(&mut self, format: &'static ToolFormat, marker: &str) {
        self.suspect_call(format, marker);
        self.word.clear();
        if let Body::Object(object) = &format.body {
            self.reader = Some(Reader::Object(CallObject::new(object, format.short_ids)));
            self.enter(Phase::Object);
        } else {
            self.enter(Phase::Name);
        }
    }

    fn suspect_call(&mut self, format: &'static ToolFormat, marker: &str) {
        self.end_call(false);
        self.format = format;
        let (in_reasoning, follows_thought) = (self.is_reasoning(), self.phase == Phase::Reasoning);
        let fresh = || Unproven { text: String::new(), in_reasoning, follows_thought };
        self.unproven.get_or_insert_with(fresh).text.push_str(marker);
    }

    pub(super) fn read_in_call(&mut self, character: char) -> bool {
        if self.unproven.as_ref().is_some_and(|call| call.text.len() >= MAX_HELD_BYTES) {
            return self.leave_call();
        }
        let is_read = self.advance(character);
        if is_read && let Some(call) = &mut self.unproven {
            call.text.push(character);
        }
        is_read
    }

    fn advance(&mut self, character: char) -> bool {
        let is_space = character.is_whitespace();
        let mut is_over = false;
        match (self.phase, &mut self.reader) {
            (Phase::Between | Phase::Keys, _) if is_space => {}
            (Phase::Between, _) if self.format.call[0].is_empty() => {
                self.open_call(self.format, "");
                return false;
            }
            (Phase::Name, _) => return self.read_name(character),
            (Phase::Keys, Some(Reader::Tagged(it)))
                if it.lacks(|key| key.starts_with(character)) =>
            {
                self.enter(Phase::Key);
                return false;
            }
            (Phase::Key, Some(Reader::Tagged(tagged)))
                if character == '\n' && tagged.is_unclosed_key(&self.word) =>
            {
                self.act_in_call(Action::OpenValue { is_json: false }, "");
                return false;
            }
            (Phase::Key, _) if self.word.len() < MAX_NAME_BYTES => self.word.push(character),
            (Phase::Value, Some(Reader::Tagged(tagged))) => tagged.push(character, &mut self.parts),
            (Phase::Arguments | Phase::Message, Some(Reader::Json(json))) => {
                // A message's body need not be JSON, so only its marker ends it.
                is_over = json.push(character) && self.phase == Phase::Arguments;
                self.parts.arguments(json.ready.drain(..).as_str());
            }
            (Phase::Arguments | Phase::Quoted, Some(Reader::Python(python))) => {
                is_over = python.push(character);
                self.parts.arguments(&python.take());
            }
            (Phase::Object, Some(Reader::Object(object))) => {
                match object.push(character, &mut self.parts) {
                    Progress::Reading => {}
                    Progress::Named(name) if self.commit(&name) => {
                        if let Some(Reader::Object(object)) = &mut self.reader {
                            object.release(&mut self.parts);
                        }
                        self.enter(Phase::Object);
                    }
                    Progress::Closed if self.unproven.is_none() => is_over = true,
                    _ => return self.leave_call(),
                }
            }
            _ => return self.leave_call(),
        }
        if is_over {
            self.end_call(false);
            self.enter(Phase::Between);
        }
        true
    }

    fn read_name(&mut self, character: char) -> bool {
        let has_ended = self.word.ends_with(' ');
        match &self.format.body {
            _ if character.is_whitespace() && self.word.is_empty() => {}
            Body::Tags(tags) if tags.name_end.trim().is_empty() && character == '\n' => {
                if self.commit_named() {
                    self.enter(Phase::Keys);
                }
                return false;
            }
            Body::Tags(tags) if character == '"' && !tags.name_end.trim().is_empty() => {}
            Body::Json { .. } if character == '{' => {
                if self.commit_named() {
                    self.enter(Phase::Arguments);
                }
                return false;
            }
            _ if character.is_whitespace() => self.word.extend((!has_ended).then_some(' ')),
            _ if is_name_character(character)
                && !has_ended
                && self.word.len() < 2 * MAX_NAME_BYTES =>
            {
                self.word.push(character);
            }
            _ => return self.leave_call(),
        }
        true
    }

    /// Makes a call of the name that has been read, or else gives it back.
    fn commit_named(&mut self) -> bool {
        let word = std::mem::take(&mut self.word);
        let name = word.trim_end();
        if !self.commit(name) {
            return self.leave_call();
        }
        self.reader = Some(match &self.format.body {
            Body::Literal(_) => Reader::Python(Python::in_call(self.syntax.tools.get(name))),
            Body::Tags(tags) => Reader::Tagged(Tagged::new(tags, self.syntax.tools.get(name))),
            _ => Reader::json(),
        });
        true
    }

    fn commit(&mut self, name: &str) -> bool {
        let is_foreign = self.format.listed_only && !self.syntax.tools.contains_key(name);
        if is_foreign || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return false;
        }
        let call = self.unproven.take().filter(|call| call.in_reasoning && !self.syntax.channels);
        let reasoning = self.syntax.reasoning.filter(|_| call.is_some());
        if let Some(call) = call.filter(|call| call.follows_thought) {
            self.draft = Some(Draft::new(self.padding.clone() + &call.text, &self.parts));
        }
        let closers = [self.format.call[1], self.format.section[1]].into_iter().flat_map(pieces);
        for closer in closers.filter(|it| has_tag(it)).chain(reasoning.map(|format| format.close)) {
            if !self.owed.contains(&closer) {
                self.owed.push(closer);
            }
        }
        self.padding.clear();
        (self.after_marker, self.lead) = (true, 0);
        self.parts.call(name);
        true
    }

    /// What comes next does not fit the format. Always false, since that is still to be read.
    pub(super) fn leave_call(&mut self) -> bool {
        if !self.give_up_call() {
            self.end_call(false);
            self.enter(Phase::Text);
            std::mem::take(&mut self.word).chars().for_each(|character| self.prose(character));
        }
        false
    }

    /// Gives back a call that has no name yet, if there is one.
    pub(super) fn give_up_call(&mut self) -> bool {
        let Some(Unproven { text, in_reasoning, .. }) = self.unproven.take() else { return false };
        self.reader = None;
        self.word.clear();
        self.enter(if in_reasoning { Phase::Reasoning } else { Phase::Text });
        text.chars().for_each(|character| self.prose(character));
        true
    }

    pub(super) fn end_call(&mut self, is_cut: bool) {
        match self.reader.take() {
            Some(reader) if is_cut => reader.cut(&mut self.parts),
            Some(reader) => reader.close(&mut self.parts),
            None => {}
        }
    }

    /// Whether the output's last bytes are the start of a call's own framing.
    pub(super) fn is_cut_marker(&self, rest: &str, is_cut: bool) -> bool {
        let is_framing = match (self.phase, &self.format.body) {
            (Phase::Start | Phase::Opened | Phase::Reasoning | Phase::Text, _) => {
                is_cut && self.after_marker && self.owed.iter().any(|it| it.starts_with(rest))
            }
            (Phase::Value, Body::Tags(tags)) => {
                let mut closers = pieces(self.format.call[1]).chain([tags.value_close]);
                is_cut || closers.any(|closer| rest.starts_with(closer.trim()))
            }
            _ => self.unproven.is_none(),
        };
        is_framing && self.edges.is_cut_closer(rest)
    }
}
