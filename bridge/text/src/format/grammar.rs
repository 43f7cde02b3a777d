//! Structural tags, in XGrammar's format, that leave reasoning free and constrain the answer.

use inferry_generation::Constraint;
use serde_json::{Map, Value, json};

use super::arguments::{self, Arguments};
use super::shapes::{
    Shape, any_object, any_of, any_text, json_value, marker, optional, padding, regex, repeated,
    sequence, text, triggered, until,
};
use super::{Body, NAME, Object, ToolFormat, WORD, harmony, has_tag, pieces};
use crate::split::{Opening, Syntax};
use crate::validate::Tool;

pub(crate) struct Grammar<'a>(pub &'a Syntax);

impl Grammar<'_> {
    /// A whole turn: reasoning, if the model may, then one of `endings`.
    pub fn turn(&self, endings: Vec<Shape>) -> Constraint {
        let Syntax { reasoning, channels, opening, .. } = *self.0;
        let (ending, lead) = (any_of(endings), self.0.framing.lead);
        let gap = || sequence([padding(), text(lead)]);
        let format = match (reasoning, opening) {
            (Some(row), Opening::Fresh) if channels => {
                let analysis = self.free_text(row.open, row.close);
                sequence([optional(sequence([analysis, text(harmony::NEXT_MESSAGE)])), ending])
            }
            (Some(row), Opening::Fresh) => {
                let thought = self.free_text(self.after_lead(row.open), row.close);
                sequence([optional(sequence([padding(), thought, gap()])), ending])
            }
            // The answer may come at once, as it must on an engine that waits for the end of
            // reasoning by itself. Its first character tells it from a thought.
            (Some(row), Opening::Thinking) => {
                let thought = sequence([regex(r"[^ \t\r\n{\[<◁]"), self.free_text("", row.close)]);
                let closed = sequence([padding(), any_of([text(row.close), thought]), gap()]);
                sequence([optional(closed), ending])
            }
            (Some(row), Opening::MidThought) => {
                let next = if channels { text(harmony::NEXT_MESSAGE) } else { gap() };
                sequence([self.free_text("", row.close), next, ending])
            }
            _ => ending,
        };
        Constraint::StructuralTag(format.into_tag())
    }

    /// An answer in text, under the job's own constraint.
    pub fn answer(&self, constraint: &Constraint) -> Result<Shape, String> {
        let answer = match constraint {
            Constraint::JsonSchema(schema) => {
                json_value(&serde_json::from_str::<Value>(schema).map_err(|it| it.to_string())?)
            }
            Constraint::JsonObject => json_value(&any_object()),
            Constraint::Regex(pattern) => regex(pattern),
            Constraint::Grammar(rules) => json!({"type": "grammar", "grammar": rules}).into(),
            Constraint::Choice(choices) => any_of(choices.iter().map(|choice| text(choice))),
            Constraint::StructuralTag(_) => return Err("structural tags don't nest".to_owned()),
        };
        let [open, close] = self.0.framing.text;
        Ok(match self.0.opening {
            Opening::MidAnswer => answer,
            _ if self.0.channels => sequence([text(harmony::FINAL), answer]),
            _ if open.is_empty() => answer,
            _ => sequence([text(self.after_lead(open)), answer, optional(text(close))]),
        })
    }

    /// One call to any of `tools`, or more if `parallel`.
    pub fn calls(
        &self,
        format: &ToolFormat,
        tools: &[&Tool],
        parallel: bool,
    ) -> Result<Shape, String> {
        if format.name == harmony::NAME {
            return Ok(self.message_to(tools, format));
        }
        let opener = self.after_lead(format.call[0]);
        let lead = &format.call[0][..format.call[0].len() - opener.len()];
        let calls = series(format, lead, call(format, opener, tools)?, parallel);
        let [open, close] = format.section.map(|it| marker(it, ""));
        // Without the padding, a newline after the last call would force one more.
        Ok(sequence([padding(), open, calls, close, padding()]))
    }

    /// Any text, in which a call that opens must be to one of `tools`. `None` if no marker opens one.
    pub fn free_calls(
        &self,
        format: &ToolFormat,
        tools: &[&Tool],
    ) -> Result<Option<Constraint>, String> {
        // A trigger has no wildcard, and no other part of a turn starts with it.
        let split = |marker: &'static str| {
            let Syntax { framing, reasoning, .. } = self.0;
            let others = || framing.markers.iter().chain(reasoning.map(|it| &it.open));
            let start = &marker[marker.rfind(NAME).map_or(0, |at| at + NAME.len())..];
            let trigger = pieces(start).find(|it| {
                has_tag(it) && !it.contains(WORD) && !others().any(|other| other.contains(it))
            })?;
            Some((trigger, start.split_once(trigger)?.1))
        };
        let shape = if format.name == harmony::NAME {
            let header = r"(<\|channel\|>commentary)? ?(<\|constrain\|>)? ?(json)?";
            let message = |tool: &&Tool| {
                sequence([
                    text(tool.name),
                    regex(header),
                    text(harmony::MESSAGE),
                    json_value(&schema_of(tool)),
                ])
            };
            triggered(&format!(" to={}", harmony::NAMESPACE), any_of(tools.iter().map(message)), "")
        } else if let Some((trigger, rest)) = split(format.call[0]) {
            triggered(trigger, call(format, rest, tools)?, "")
        } else if let Some((trigger, rest)) = split(format.section[0]) {
            let calls = series(format, "", call(format, format.call[0], tools)?, true);
            // XGrammar wants the end of a part that repeats named apart.
            let end = pieces(format.section[1]).last().unwrap_or_default();
            let close = format.section[1].strip_suffix(end).unwrap_or_default();
            triggered(trigger, sequence([marker(rest, ""), calls, marker(close, "")]), end)
        } else {
            return Ok(None);
        };
        Ok(Some(Constraint::StructuralTag(shape.into_tag())))
    }

    /// A Harmony call, whose recipient may come before or after its channel.
    fn message_to(&self, tools: &[&Tool], format: &ToolFormat) -> Shape {
        let message = |tool: &&Tool| {
            let to = format!(" to={}{}", harmony::NAMESPACE, tool.name);
            let headers = [format!("{}{to}", harmony::COMMENTARY), to + harmony::COMMENTARY];
            let kind = any_of([" <|constrain|>json", " json"].map(text));
            let header = any_of(headers.iter().map(|header| text(header)));
            sequence([header, kind, text(harmony::MESSAGE), json_value(&schema_of(tool))])
        };
        let resumed = [harmony::END, harmony::NEXT_MESSAGE].concat();
        let lead = if self.0.opening == Opening::MidAnswer { &resumed } else { "" };
        // An engine that knows the closing token as a stop takes it only after the grammar's end.
        sequence([text(lead), any_of(tools.iter().map(message)), optional(text(format.call[1]))])
    }

    /// Anything that the scanner reads as reasoning to its end.
    fn free_text(&self, begin: &str, end: &str) -> Shape {
        let openers = self.0.dialects.iter().flat_map(|format| [format.section[0], format.call[0]]);
        let mut excludes: Vec<_> = (openers.filter_map(|opener| pieces(opener).next()))
            .filter(|opener| has_tag(opener) && !opener.contains(NAME) && !end.contains(opener))
            .collect();
        if self.0.channels {
            excludes.extend([harmony::START, harmony::CHANNEL]);
            excludes.extend(harmony::TURN_ENDS);
        }
        excludes.sort_unstable();
        excludes.dedup();
        until(begin, any_text(&excludes), end)
    }

    /// The prompt has the lead of a turn's first part, so the others' go after what is before them.
    fn after_lead(&self, marker: &'static str) -> &'static str {
        marker.strip_prefix(self.0.framing.lead).unwrap_or(marker)
    }
}

/// One call to any of `tools`, from `opener` on.
fn call(format: &ToolFormat, opener: &str, tools: &[&Tool]) -> Result<Shape, String> {
    let mut room = arguments::MAX_BYTES;
    let mut to = |tool: &&Tool| {
        let (name, root) = (tool.name, &Value::Object(schema_of(tool)));
        let (spelt, mut close) = (|spelling| marker(spelling, name), format.call[1]);
        let mut arguments = Arguments { root, room: &mut room };
        let body = match &format.body {
            Body::Object(Object { frame, .. }) => {
                [spelt(frame[0]), json_value(root), spelt(frame[1])]
            }
            Body::Json { name_end } => [text(name), spelt(name_end), json_value(root)],
            Body::Literal(literal) => {
                let head = text(&[name, literal.brackets[0]].concat());
                [head, arguments.literal(literal, root, 0)?, text(literal.brackets[1])]
            }
            Body::Tags(tags) => {
                close = close.trim_start();
                let head = sequence([text(name), spelt(tags.name_end.trim_end())]);
                [head, padding(), arguments.tagged(tags)?]
            }
        };
        Ok(sequence([spelt(opener), sequence(body), spelt(close)]))
    };
    tools.iter().map(&mut to).collect::<Result<Vec<_>, _>>().map(any_of)
}

fn series(format: &ToolFormat, lead: &str, call: Shape, parallel: bool) -> Shape {
    let separator =
        if format.separator.trim().is_empty() { padding() } else { text(format.separator) };
    let more = parallel.then(|| repeated(sequence([separator, text(lead), call.clone()])));
    sequence([call].into_iter().chain(more))
}

pub(crate) fn schema_of(tool: &Tool) -> Map<String, Value> {
    let mut schema = tool.parameters.cloned().unwrap_or_default();
    schema.insert("type".to_owned(), "object".into());
    schema
}
