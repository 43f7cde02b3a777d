//! An item of a response's `output`.

use inferry_schemas::{Logprob, ToolCallPiece};
use serde::{Serialize, Serializer};
use serde_with::skip_serializing_none;

use super::tools::{Tool, Tools};
use crate::openai::logprobs::Entries;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    InProgress,
    Completed,
    Incomplete,
    /// Of a response only.
    Failed,
}

pub(super) enum Kind {
    Reasoning,
    Message,
    Call { id: String, tool: Tool },
}

pub(super) struct Item {
    pub id: String,
    pub kind: Kind,
    pub status: Status,
    /// Or a function's arguments, or a custom tool's input.
    pub text: String,
    pub logprobs: Vec<Logprob>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Part<'a> {
    ReasoningText { text: &'a str },
    OutputText { text: &'a str, annotations: [(); 0], logprobs: Entries<'a> },
}

#[skip_serializing_none]
#[derive(Default, Serialize)]
struct Fields<'a> {
    r#type: &'static str,
    id: &'a str,
    status: Option<Status>,
    role: Option<&'static str>,
    summary: Option<[(); 0]>,
    content: Option<Vec<Part<'a>>>,
    call_id: Option<&'a str>,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
    arguments: Option<&'a str>,
    input: Option<&'a str>,
}

impl Kind {
    /// For a call's first piece.
    pub fn of_call(call: &ToolCallPiece, tools: &Tools) -> Self {
        let tool = tools.called(call.function.name.as_deref().unwrap_or_default());
        Self::Call { id: call.id.clone().unwrap_or_default(), tool }
    }

    pub fn is_custom(&self) -> bool {
        matches!(self, Self::Call { tool, .. } if tool.is_custom)
    }

    /// The item's `type`, and how its id starts.
    fn names(&self) -> (&'static str, &'static str) {
        match self {
            Self::Reasoning => ("reasoning", "rs"),
            Self::Message => ("message", "msg"),
            _ if self.is_custom() => ("custom_tool_call", "ctc"),
            _ => ("function_call", "fc"),
        }
    }
}

impl Item {
    /// Its id follows from the job's and its position, so no worker has a say in it.
    pub fn new(kind: Kind, job_id: &str, position: usize) -> Self {
        let unique = job_id.strip_prefix("chatcmpl-").unwrap_or(job_id);
        let id = format!("{}_{unique}_{position}", kind.names().1);
        Self { id, kind, status: Status::InProgress, text: String::new(), logprobs: Vec::new() }
    }

    /// Its one part. A call has none.
    pub fn part(&self) -> Option<Part<'_>> {
        let (text, logprobs) = (&self.text, Entries(&self.logprobs));
        match self.kind {
            Kind::Reasoning => Some(Part::ReasoningText { text }),
            Kind::Message => Some(Part::OutputText { text, annotations: [], logprobs }),
            Kind::Call { .. } => None,
        }
    }
}

impl Serialize for Item {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (r#type, id, status) = (self.kind.names().0, &self.id, Some(self.status));
        let shared = Fields { r#type, id, status, ..Fields::default() };
        // In a stream, an event of its own adds the part.
        let content =
            Some(Vec::from_iter(self.part().filter(|_| self.status != Status::InProgress)));
        match &self.kind {
            Kind::Reasoning => Fields { summary: Some([]), content, ..shared },
            Kind::Message => Fields { role: Some("assistant"), content, ..shared },
            Kind::Call { id, tool } => Fields {
                call_id: Some(id),
                namespace: tool.namespace.as_deref(),
                name: Some(&tool.name),
                arguments: (!tool.is_custom).then_some(&self.text),
                input: tool.is_custom.then_some(&self.text),
                ..shared
            },
        }
        .serialize(serializer)
    }
}
