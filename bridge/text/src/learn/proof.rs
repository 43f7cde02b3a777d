//! Reads sample turns back with the scanner, as if the model had written them.

use serde_json::{Value, json};

use super::common::{split_end, split_start};
use super::derive::Derived;
use super::samples::{AWKWARD, Call, NUMBER, STRING, Samples, arguments};
use crate::format::{Body, Parsers};
use crate::split::{Part, Scanner, Syntax, Types};
use crate::template::probe::{self, NAMES, TEXT, THOUGHT};

#[derive(Default)]
struct Read {
    reasoning: String,
    text: String,
    calls: Vec<(String, String)>,
}

pub(super) fn reads_reasoning(parsers: &Parsers, samples: &Samples, derived: &Derived) -> bool {
    match &samples.thought_and_text {
        Some(turn) => {
            let Read { reasoning, text, .. } =
                read(parsers, turn, &derived.header, &derived.ends[1]);
            reasoning.trim() == THOUGHT && text.trim_start().starts_with(TEXT)
        }
        None => samples.thought_and_call.as_ref().is_some_and(|turn| {
            read(parsers, turn, &derived.header, "").reasoning.trim() == THOUGHT
        }),
    }
}

/// Turns with each kind of argument, with two calls, and with reasoning or text before a call.
pub(super) struct Proof<'a> {
    derived: &'a Derived,
    turns: Vec<(String, Vec<Call>)>,
}

impl<'a> Proof<'a> {
    pub fn new(samples: &Samples, derived: &'a Derived) -> Self {
        let mut values = vec![
            json!({}),
            json!({STRING[0]: "00420"}),
            json!({NUMBER[0]: -3}),
            json!({"probe_c": 1.5}),
            json!({"probe_d": true}),
            json!({"probe_e": {"inner": [false, "word"]}}),
            json!({"probe_f": [1, 2]}),
        ];
        // Some templates for Python's calls leave out the escapes or commas that their models write.
        let awkward = samples.render("", "", &[(NAMES[0], arguments(AWKWARD))]).unwrap_or_default();
        let is_lossy = matches!(derived.calls.map(|it| it.body), Some(Body::Literal(row))
            if row.quote.is_empty() && (row.comma.is_empty() || awkward.contains(r"& \n")));
        values.extend((!is_lossy).then(|| arguments(AWKWARD)));

        let mut turns = Vec::from_iter(values.into_iter().map(|it| ("", "", vec![(NAMES[0], it)])));
        let calls =
            |count| Vec::from_iter(NAMES[..count].iter().map(|it| (*it, json!({NUMBER[0]: 7}))));
        turns.extend(samples.two_calls.as_ref().map(|_| ("", "", calls(2))));
        turns.extend(samples.thought_and_call.as_ref().map(|_| (THOUGHT, "", calls(1))));
        turns.extend(samples.text_and_call.as_ref().map(|_| ("", TEXT, calls(1))));
        // A template that refuses a kind of value shows nothing of how the model writes one.
        let render = |(thought, text, calls): (_, _, Vec<_>)| {
            Some((samples.render(thought, text, &calls)?, calls))
        };
        Self { derived, turns: turns.into_iter().filter_map(render).collect() }
    }

    /// A call that can't be read if its template leaves out quotes or commas.
    pub fn of_commas(samples: &Samples, derived: &'a Derived) -> Self {
        let calls = vec![(NAMES[0], arguments("one, two"))];
        let turn = samples.render("", "", &calls).map(|turn| (turn, calls));
        Self { derived, turns: Vec::from_iter(turn) }
    }

    /// Whether the calls that went in come out, with no marker left over as text.
    pub fn holds(&self, parsers: &Parsers) -> bool {
        let Some(format) = parsers.tools().filter(|_| !self.turns.is_empty()) else { return false };
        self.turns.iter().all(|(turn, calls)| {
            let has_prose =
                turn.contains(TEXT) || (turn.contains(THOUGHT) && parsers.reasoning.is_none());
            // A call with no marker must start the answer.
            if has_prose && format.listed_only {
                return true;
            }
            let read = read(parsers, turn, &self.derived.header, &self.derived.ends[0]);
            let parsed =
                read.calls.iter().map(|(name, json)| (&**name, serde_json::from_str(json).ok()));
            parsed
                .eq(calls.iter().map(|(name, arguments)| (*name, Some::<Value>(arguments.clone()))))
                && (has_prose || read.text.trim().is_empty())
        })
    }
}

fn read(parsers: &Parsers, turn: &str, header: &str, end: &str) -> Read {
    let tool = probe::tool(NAMES[0]);
    let root = tool["function"]["parameters"].as_object().cloned().unwrap_or_default();
    let keys = Types::of_properties(&root);
    let syntax = Syntax::new(parsers, NAMES.map(|name| (name.to_owned(), keys.clone())).into());
    let mut scanner = Scanner::new(&syntax);
    scanner.push(split_end(split_start(turn, header).1, end).0);
    scanner.finish(false);

    let mut read = Read::default();
    for part in scanner.take_parts() {
        match (part, read.calls.last_mut()) {
            (Part::Reasoning(text), _) => read.reasoning += &text,
            (Part::Text(text), _) => read.text += &text,
            (Part::Call(name), _) => read.calls.push((name, String::new())),
            (Part::Arguments(json), Some((_, arguments))) => *arguments += &json,
            _ => {}
        }
    }
    read
}
