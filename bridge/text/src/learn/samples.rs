//! The turns that a template is asked to render. Their words occur in no template.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};

use crate::format::WORD;
use crate::template::ChatTemplate;
use crate::template::probe::{self, IDS, NAMES, TEXT, THOUGHT};

/// The first call's arguments, in the order of their keys.
pub(super) const STRING: [&str; 2] = ["probe_a", "plain_a"];
pub(super) const NUMBER: [&str; 2] = ["probe_b", "70707"];
/// A string that tempts a template to escape it.
pub(super) const AWKWARD: &str = "It's <b>\"é\" & \\n\n  {so}, (no)";
/// No sample is longer, unless its template writes much else after the user's message.
const MAX_BYTES: usize = 32 << 10;

pub(super) type Call = (&'static str, Value);

/// Each is all that follows the user's words, if the template renders what it was given.
pub(super) struct Samples<'a> {
    template: &'a ChatTemplate,
    /// A new turn, as the template opens it by itself, with thinking on, and with it off.
    pub prompts: [Option<String>; 3],
    pub text: Option<String>,
    pub thought_and_text: Option<String>,
    pub thought_and_call: Option<String>,
    pub text_and_call: Option<String>,
    pub one_call: Option<String>,
    pub two_calls: Option<String>,
}

impl<'a> Samples<'a> {
    pub fn of(template: &'a ChatTemplate) -> Self {
        let sample = |thought, text, calls: &[Call], thinks| {
            let rendered = turn(template, thought, text, calls, thinks)?;
            let words = [thought, text].into_iter().filter(|word| !word.is_empty());
            let mut places = words.chain(calls.iter().map(|_| NUMBER[1])).scan(0, |at, word| {
                *at += rendered[*at..].find(word)? + word.len();
                Some(())
            });
            let count =
                usize::from(!thought.is_empty()) + usize::from(!text.is_empty()) + calls.len();
            places.nth(count - 1).map(|()| anonymous(&rendered))
        };
        let calls = NAMES.map(|name| (name, arguments(STRING[1])));
        let one = &calls[..1];
        Self {
            template,
            prompts: [None, Some(true), Some(false)].map(|thinks| template.sample(None, thinks)),
            text: sample("", TEXT, &[], None),
            thought_and_text: sample(THOUGHT, TEXT, &[], Some(true)),
            thought_and_call: sample(THOUGHT, "", one, Some(true)),
            text_and_call: sample("", TEXT, one, None),
            one_call: sample("", "", one, None),
            two_calls: sample("", "", &calls, None)
                .filter(|_| template.features.takes_several_calls),
        }
    }

    pub fn render(&self, thought: &str, text: &str, calls: &[Call]) -> Option<String> {
        turn(self.template, thought, text, calls, (!thought.is_empty()).then_some(true))
    }
}

pub(super) fn arguments(string: &str) -> Value {
    json!({STRING[0]: string, NUMBER[0]: 70707})
}

fn turn(
    template: &ChatTemplate,
    thought: &str,
    text: &str,
    calls: &[Call],
    thinks: Option<bool>,
) -> Option<String> {
    let call = |((name, arguments), id): (&Call, _)| probe::call(id, name, arguments.clone());
    let mut turn = probe::calling(text.into(), calls.iter().zip(IDS).map(call));
    if !thought.is_empty() {
        turn["reasoning"] = thought.into();
    }
    template.sample(Some(turn), thinks).filter(|rendered| rendered.len() <= MAX_BYTES)
}

/// With a wildcard for each call's id and position.
fn anonymous(sample: &str) -> String {
    static POSITION: LazyLock<Result<Regex, regex::Error>> =
        LazyLock::new(|| Regex::new(r"([^0-9A-Za-z])[012]([^0-9A-Za-z_>|])"));
    let sample = IDS.iter().fold(sample.to_owned(), |sample, id| sample.replace(id, WORD));
    let Ok(position) = &*POSITION else { return sample };
    position.replace_all(&sample, format!("${{1}}{WORD}${{2}}")).into_owned()
}
