//! The markers of a call between tags. Models drop, repeat and misspell these, so each place also
//! takes one such slip, where what is around it leaves one reading.
//!
//! Other slips are read elsewhere in the scanner: a call without its outer tags, if it names one of the
//! job's tools; a missing closing tag before the next call; an empty or `None` number, as null. JSON with
//! no opening marker stays text if the format has one.

use super::edges::{Action, Edges};
use super::marker::AHEAD;
use super::scanner::Phase;
use crate::format::{NAME, Tags, ToolFormat, WORD, pieces};

type Run = Vec<&'static str>;

impl Edges {
    pub(super) fn add_tags(&mut self, phase: Phase, format: &'static ToolFormat, tags: &Tags) {
        match phase {
            Phase::Name | Phase::Keys => {
                self.add_followers(&[], format, tags, true);
                if phase == Phase::Keys {
                    self.add(&[tags.value_close], Action::Skip);
                } else if tags.name_end.trim().is_empty() {
                    self.add(&[AHEAD, tags.value_open], Action::EndNameAndKey);
                }
            }
            Phase::Key => self.add_value_openers(tags),
            _ => self.add_value_ends(format, tags),
        }
    }

    fn add_value_openers(&mut self, tags: &Tags) {
        let string = Action::OpenValue { is_json: false };
        self.add(&[tags.value_open], string);
        self.add(&[tags.json_open], Action::OpenValue { is_json: true });
        self.add(&[tags.value_open, tags.wrapper[0]], string);
        self.add(&[tags.key_open], Action::OpenKey);
        let untyped = Action::OpenValue { is_json: !tags.json_open.is_empty() };
        match Vec::from_iter(pieces(tags.value_open))[..] {
            [key_close, open] if open.ends_with('>') && key_close.ends_with('>') => {
                let runs = [vec![key_close], vec![open], vec![key_close, open, open]];
                let slips = [
                    [misspelt(key_close), vec![open]].concat(),
                    [vec![key_close], misspelt(open)].concat(),
                    vec![key_close, key_close, open],
                ];
                runs.iter().chain(&slips).for_each(|run| self.add(run, untyped));
            }
            [only] if only.ends_with('>') => self.add(&[">"], untyped),
            _ => {}
        }
    }

    /// Nothing escapes a closing tag within a value, so what follows it must fit as well.
    fn add_value_ends(&mut self, format: &'static ToolFormat, tags: &Tags) {
        let close = tags.value_close;
        self.add_followers(&[close], format, tags, true);
        let unslashed = close.trim_start().strip_prefix("</").map(|name| vec!["<", name]);
        let slips = [vec![tags.wrapper[1], close], vec![close, close], misspelt(close)];
        for slip in slips.iter().chain(&unslashed) {
            self.add_followers(slip, format, tags, false);
        }
        // With one tag missing, only a key that the tool has and the call lacks is the next key.
        let key_close = pieces(tags.value_open).next().unwrap_or_default();
        self.add(&[tags.key_open, AHEAD, NAME], Action::OpenListedKey);
        self.add(&[close, AHEAD, NAME, key_close], Action::OpenListedKey);
        if !format.call[1].trim().is_empty() {
            for next in [format.call[0], format.section[1]] {
                self.add(&[format.call[1], AHEAD, next_or_never(next)], Action::CloseCall);
            }
        }
    }

    /// What may come after `before`: a key, or the call's end.
    fn add_followers(
        &mut self,
        before: &[&'static str],
        format: &ToolFormat,
        tags: &Tags,
        may_slip: bool,
    ) {
        let mut add = |run: &[&'static str], action| self.add(&[before, run].concat(), action);
        add(&[tags.key_open], Action::OpenKey);
        add(&[AHEAD, next_or_never(format.call[0])], Action::CloseCall);
        add(&[next_or_never(format.section[1])], Action::CloseSection);
        for closer in pieces(format.call[1]) {
            add(&[closer], Action::CloseCall);
            if may_slip {
                add(&misspelt(closer), Action::CloseCall);
            }
        }
        if may_slip {
            add(&misspelt(tags.key_open), Action::OpenKey);
            // `<parameter name="a">` for `<parameter=a>`, and the reverse.
            let stem = tags.key_open.strip_suffix(" name=\"").or(tags.key_open.strip_suffix('='));
            add(&[stem.unwrap_or(tags.key_open), " "], Action::OpenKey);
        }
    }
}

/// Any tag that starts with the same three letters.
fn misspelt(tag: &'static str) -> Run {
    let tag = tag.trim();
    let name = tag.trim_start_matches(['<', '/']);
    let is_plain = name.strip_suffix('>').is_some_and(|name| {
        name.len() > 3 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    });
    if is_plain { vec![&tag[..tag.len() - name.len() + 3], WORD, ">"] } else { vec![tag] }
}

/// An absent marker would match at once, so it stands for one that no text has.
fn next_or_never(marker: &'static str) -> &'static str {
    if marker.trim().is_empty() { "\0" } else { marker }
}
