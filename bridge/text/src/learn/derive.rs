//! The markers around calls, reasoning and text, from what the samples share and where they differ.

use std::collections::BTreeSet;

use super::common::{after, after_markers, atoms, before, between, split_end, split_start};
use super::samples::Samples;
use super::{body, keep, proof};
use crate::format::named::{LEARNT, REASONING};
use crate::format::{Body, Framing, NAME, Parsers, ReasoningFormat, ToolFormat, has_tag, pieces};
use crate::template::probe::{NAMES, TEXT, THOUGHT};

#[derive(Default)]
pub(super) struct Derived {
    /// What all turns start with, and the model does not write.
    pub header: String,
    /// What follows a turn's last call, and what follows its text, that the model does not write.
    pub ends: [String; 2],
    pub calls: Option<ToolFormat>,
    pub reasoning: Option<&'static ReasoningFormat>,
    pub framing: Framing,
}

/// The markers that each call has, and what is left on both sides of the calls.
struct Around {
    row: ToolFormat,
    head: String,
    tail: String,
}

impl Derived {
    /// `mentioned` serves if the template renders no reasoning.
    pub fn of(
        samples: &Samples,
        mentioned: Option<&'static ReasoningFormat>,
        turn_ends: &[&str],
    ) -> Self {
        let around = around(samples, turn_ends);
        let mut header = header(samples);
        let lead = around.as_ref().map_or("", |around| lead(header, around.row.call[0]));
        header = header.strip_suffix(lead).unwrap_or(header);

        let own = reasoning(samples, &mut header);
        let mut derived = Self { header: header.to_owned(), ..Self::default() };
        derived.frame(samples, around.as_ref(), own.or(mentioned), lead, turn_ends);
        let parsers = Parsers { dialects: &[], reasoning: own, framing: derived.framing };
        if own.is_some() && !proof::reads_reasoning(&parsers, samples, &derived) {
            derived.frame(samples, around.as_ref(), mentioned, lead, turn_ends);
        }
        derived
    }

    /// With the markers of reasoning known, all else that stands around text and calls.
    fn frame(
        &mut self,
        samples: &Samples,
        around: Option<&Around>,
        reasoning: Option<&'static ReasoningFormat>,
        lead: &'static str,
        turn_ends: &[&str],
    ) {
        let mut known = Vec::from_iter(reasoning.iter().flat_map(|row| [row.open, row.close]));
        let opening = |sample: &Option<String>| {
            let head = before(sample.as_deref()?, TEXT)?;
            Some(keep(after_markers(split_start(head, &self.header).1, &known)))
        };
        let is_marker = |it: &&str| has_tag(it) || (!lead.is_empty() && it.starts_with(lead));
        let [open, other_open] = [&samples.text, &samples.text_and_call].map(opening);
        let opens = Vec::from_iter([open, other_open].into_iter().flatten().filter(is_marker));

        let text_tail = samples.text.as_deref().and_then(|it| after(it, TEXT)).unwrap_or_default();
        let last_tag = || text_tail.split_at(atoms(text_tail).pop().map_or(0, |last| last.start));
        let (close, end) = around.map_or_else(last_tag, |it| split_end(text_tail, &it.tail));
        let close = keep(until_any(close, turn_ends).trim());
        known.extend(opens.iter().copied().chain([close]));

        self.calls = around.map(|Around { row, head, tail }| {
            let opener = keep(after_markers(split_start(head, &self.header).1, &known));
            let closer = until_any(split_end(tail, text_tail).0, turn_ends).trim_end();
            // What is more than it takes to close the opener just ends the turn.
            let last = pieces(closer).take(pieces(opener).count()).last();
            let closer = keep(last.map_or("", |last| &closer[..end_in(closer, last)]));
            tail[closer.len()..].clone_into(&mut self.ends[0]);
            let mut row = *row;
            *(if samples.two_calls.is_some() { &mut row.section } else { &mut row.call }) =
                [opener, closer];
            row.listed_only = !has_tag(row.section[0]) && !has_tag(row.call[0]);
            row
        });
        end.clone_into(&mut self.ends[1]);
        self.reasoning = reasoning;
        self.framing = Framing::default();
        let Some(&open) = opens.first() else { return };

        // What ends text before a call, and what the model writes before its turn's last token.
        let gap = samples.text_and_call.as_deref().and_then(|it| between(it, TEXT, NAMES[0]));
        let gap = gap.zip(self.calls).map(|(gap, row)| {
            let opener = [row.section[0], row.call[0]].concat();
            // A name within an object comes after the opener's end.
            let object = gap.find('{').filter(|_| matches!(row.body, Body::Object(_)));
            split_end(&gap[..object.unwrap_or(gap.len())], before(&opener, NAME).unwrap_or(&opener))
                .0
        });
        let last = atoms(end).pop().map_or(0, |last| last.start);
        let others = [Some(close), gap, Some(until_any(&end[..last], turn_ends))];
        let others = others.into_iter().flatten().filter(is_marker).map(|it| keep(it.trim()));
        let markers = BTreeSet::from_iter(opens.iter().copied().chain(others));
        let markers = Vec::from_iter(markers).leak();
        self.framing = Framing { lead, text: [open, close], markers };
    }
}

fn around(samples: &Samples, turn_ends: &[&str]) -> Option<Around> {
    let sample = samples.two_calls.as_ref().or(samples.one_call.as_ref())?;
    // Tools that are listed after the user's message have the samples' names too.
    let header = header(samples);
    let first = body::find(split_start(sample, header).1, NAMES[0], samples)?;
    let head = [header, &first.head].concat();
    let mut row = ToolFormat {
        name: LEARNT,
        section: ["", ""],
        call: ["", ""],
        separator: "",
        body: first.body,
        listed_only: false,
        short_ids: false,
    };
    if samples.two_calls.is_none() {
        return Some(Around { row, head, tail: first.rest.to_owned() });
    }
    let second = body::find(first.rest, NAMES[1], samples)?;
    let (gap, tail) = (second.head.replace(NAMES[0], NAME), second.rest.replace(NAMES[1], NAME));
    let closer = until_any(split_start(&gap, &tail).0, turn_ends);
    let (separator, opener) = split_end(&gap[closer.len()..], &head);
    (row.call, row.separator) = ([opener, closer].map(keep), keep(separator));
    let tail = split_start(&tail, closer).1.to_owned();
    Some(Around { row, head: split_end(&head, opener).0.to_owned(), tail })
}

fn header<'a>(samples: &'a Samples) -> &'a str {
    let turns = [&samples.text, &samples.one_call, &samples.thought_and_text];
    let turns = turns.into_iter().flatten().map(String::as_str);
    let header = turns.reduce(|shared, turn| split_start(shared, turn).0).unwrap_or_default();
    // The prompt may put more after the user's words, such as a switch or instructions.
    let is_longer =
        |prompt: &str| prompt.len() > header.len() && !split_end(header, prompt).1.is_empty();
    if samples
        .prompts
        .iter()
        .flatten()
        .all(|prompt| is_longer(prompt) && !prompt.starts_with(header))
    {
        return header;
    }
    let shared = samples.prompts.iter().flatten().map(|prompt| split_start(header, prompt).0);
    shared.filter(|it| !it.is_empty()).min_by_key(|it| it.len()).unwrap_or_default()
}

/// The longest start of a call's opener that the header ends in.
fn lead(header: &str, opener: &'static str) -> &'static str {
    let mut starts = atoms(opener).into_iter().rev().map(|atom| &opener[..atom.end]);
    starts.find(|start| header.ends_with(start)).unwrap_or_default()
}

/// If the header has taken the opening marker, it gives that back.
fn reasoning(samples: &Samples, header: &mut &str) -> Option<&'static ReasoningFormat> {
    let sample = samples.thought_and_text.as_ref().or(samples.thought_and_call.as_ref())?;
    let (head, rest) = sample.split_once(THOUGHT)?;
    let first_tag = |text: &str| Some(keep(&text[atoms(text).first()?.clone()]));
    // What also stands before a text with no reasoning opens the text.
    let plain = samples.text.as_deref().and_then(|text| before(text, TEXT)).unwrap_or_default();
    let close = before(rest, TEXT).map(|gap| split_end(gap, split_start(plain, header).1).0.trim());
    let close = close.filter(|it| !it.is_empty()).map(keep).or_else(|| first_tag(rest))?;

    let prompt = samples.prompts[1].as_deref().unwrap_or_default();
    let mut opens = [head, prompt].into_iter().map(|it| split_start(it, header).1.trim());
    let open = match opens.find(|open| !open.is_empty() && !open.contains(close)) {
        Some(open) => open,
        None => {
            let (rest, open) = header.split_at(header.rfind(['<', '['])?);
            *header =
                Some(rest).filter(|_| has_tag(close) && !open.contains(char::is_whitespace))?;
            open
        }
    };
    let named = REASONING.iter().find(|row| [row.open, row.close] == [open, close]);
    let name =
        named.filter(|row| row.name != crate::format::harmony::NAME).map_or(LEARNT, |row| row.name);
    has_tag(close).then(|| &*Box::leak(ReasoningFormat { name, open: keep(open), close }.into()))
}

/// Where a part of `text` ends.
fn end_in(text: &str, part: &str) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr() + part.len()
}

fn until_any<'a>(text: &'a str, turn_ends: &[&str]) -> &'a str {
    &text[..turn_ends.iter().filter_map(|end| text.find(end)).min().unwrap_or(text.len())]
}
