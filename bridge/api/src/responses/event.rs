//! The wire form of a stream's events, which are numbered.

use serde::Serialize;
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::Form;
use super::body::Body;
use super::item::{Item, Kind, Part};
use crate::openai::logprobs::Entries;
use crate::sse;

#[derive(Default)]
pub(super) struct Writer {
    sequence_number: u64,
}

/// What an event about an item may have. It borrows, since one is built for each token.
#[skip_serializing_none]
#[derive(Default, Serialize)]
struct Fields<'a> {
    output_index: usize,
    item_id: Option<&'a str>,
    content_index: Option<usize>,
    item: Option<&'a Item>,
    part: Option<Part<'a>>,
    delta: Option<&'a str>,
    text: Option<&'a str>,
    name: Option<&'a str>,
    arguments: Option<&'a str>,
    input: Option<&'a str>,
    logprobs: Option<Entries<'a>>,
}

impl<'a> Fields<'a> {
    fn within(output_index: usize, item: &'a Item) -> Self {
        let content_index = item.part().map(|_| 0);
        Self { output_index, item_id: Some(&item.id), content_index, ..Self::default() }
    }
}

/// What the events about an item's text are named for.
fn subject(kind: &Kind) -> &'static str {
    match kind {
        Kind::Reasoning => "response.reasoning_text",
        Kind::Message => "response.output_text",
        _ if kind.is_custom() => "response.custom_tool_call_input",
        _ => "response.function_call_arguments",
    }
}

impl Writer {
    pub fn added(&mut self, output_index: usize, item: &Item, out: &mut Vec<u8>) {
        let whole = Fields { output_index, item: Some(item), ..Fields::default() };
        self.write(["response.output_item", ".added"], &whole, out);
        self.part(".added", output_index, item, out);
    }

    pub fn delta(&mut self, at: usize, item: &Item, text: &str, new: Entries, out: &mut Vec<u8>) {
        let logprobs = matches!(item.kind, Kind::Message).then_some(new);
        let fields = Fields { delta: Some(text), logprobs, ..Fields::within(at, item) };
        self.write([subject(&item.kind), ".delta"], &fields, out);
    }

    pub fn done(&mut self, output_index: usize, item: &Item, out: &mut Vec<u8>) {
        let (text, within) = (Some(item.text.as_str()), Fields::within(output_index, item));
        let fields = match &item.kind {
            Kind::Reasoning => Fields { text, ..within },
            Kind::Message => Fields { text, logprobs: Some(Entries(&item.logprobs)), ..within },
            Kind::Call { tool, .. } if tool.is_custom => Fields { input: text, ..within },
            Kind::Call { tool, .. } => Fields { name: Some(&tool.name), arguments: text, ..within },
        };
        self.write([subject(&item.kind), ".done"], &fields, out);
        self.part(".done", output_index, item, out);
        let whole = Fields { output_index, item: Some(item), ..Fields::default() };
        self.write(["response.output_item", ".done"], &whole, out);
    }

    pub fn response(&mut self, stage: &str, body: Body, form: &Form, out: &mut Vec<u8>) {
        self.write_with(["response", stage], out, |out| {
            out.extend_from_slice(b"{\"response\":");
            body.write(form, out);
            out.push(b'}');
        });
    }

    /// `body` is an error's. The event's type has the fields flat, but the SDKs raise only if they
    /// find `error`, so it has both.
    pub fn error(&mut self, mut body: Value, out: &mut Vec<u8>) {
        for field in ["code", "message", "param"] {
            body[field] = body["error"][field].clone();
        }
        self.write(["error", ""], &body, out);
    }

    fn part(&mut self, stage: &str, at: usize, item: &Item, out: &mut Vec<u8>) {
        if let part @ Some(_) = item.part() {
            let fields = Fields { part, ..Fields::within(at, item) };
            self.write(["response.content_part", stage], &fields, out);
        }
    }

    fn write(&mut self, name: [&str; 2], fields: &impl Serialize, out: &mut Vec<u8>) {
        self.write_with(name, out, |out| sse::json(out, fields));
    }

    fn write_with(
        &mut self,
        [subject, stage]: [&str; 2],
        out: &mut Vec<u8>,
        fields: impl FnOnce(&mut Vec<u8>),
    ) {
        let head = ["event: ", subject, stage, "\ndata: {\"type\":\"", subject, stage];
        head.iter().for_each(|text| out.extend_from_slice(text.as_bytes()));
        out.extend_from_slice(b"\",\"sequence_number\":");
        sse::json(out, &self.sequence_number);
        out.push(b'}');
        sse::merge(out, fields);
        out.extend_from_slice(b"\n\n");
        self.sequence_number += 1;
    }
}
