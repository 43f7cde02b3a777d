//! `system` and `messages`, with their blocks, as OpenAI's turns.

use inferry_schemas::{Content, ContentPart, Job, JobError, Message};
use serde_json::{Map, Value};

use super::blocks::{Block, Reader, call, is_server_result};
use crate::fields::string;
use crate::images::{self, Link, text_of};
use crate::invalid;

/// Claude Code opens `system` with such a line. It changes with each request, so it would keep the
/// engine's prefix cache from ever matching.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// Neighbouring messages of one role, which Anthropic reads as one.
#[derive(Default)]
struct Turn {
    role: String,
    parts: Vec<ContentPart>,
    reasoning: String,
    calls: Vec<Value>,
    results: Vec<Message>,
}

/// Gives the images that are to be fetched.
pub(super) fn rewrite(job: &mut Job, warnings: &mut Vec<String>) -> Result<Vec<Link>, JobError> {
    let given = job.messages.take().filter(|messages| !messages.is_empty());
    let given = given.ok_or_else(|| invalid("messages", "expected a list of at least one"))?;
    let mut reader = Reader::default();
    let system = reader.texts(job.other.shift_remove("system").unwrap_or_default(), "system")?;
    let parts = system.into_iter().map(ContentPart::Text).collect();
    let mut turns = vec![Turn { role: "system".to_owned(), parts, ..Turn::default() }];

    for (at, Message { role, content, .. }) in given.into_iter().enumerate() {
        if !matches!(role.as_str(), "user" | "assistant" | "system") {
            let problem = format!("expected user, assistant or system, not {role:?}");
            return Err(invalid(&format!("messages[{at}].role"), problem));
        }
        let same = turns.pop_if(|last| last.role == role && !last.has_server_results());
        let mut turn = same.unwrap_or_else(|| Turn { role, ..Turn::default() });
        match content {
            Some(Content::Text(text)) => turn.parts.push(ContentPart::Text(text)),
            Some(Content::Parts(blocks)) => {
                for (position, block) in blocks.into_iter().enumerate() {
                    let path = format!("messages[{at}].content[{position}]");
                    // What the assistant says after a server tool's result is a new turn.
                    if turn.has_server_results() && !is_server_result(&block) {
                        let next = Turn { role: turn.role.clone(), ..Turn::default() };
                        turns.push(std::mem::replace(&mut turn, next));
                    }
                    turn.add(block, &path, &mut reader)?;
                }
            }
            _ => return Err(invalid(&format!("messages[{at}].content"), "is required")),
        }
        turns.push(turn);
    }

    // A last turn of the assistant's is the start of its answer.
    let is_begun =
        |turn: &Turn| turn.role == "assistant" && turn.calls.is_empty() && turn.results.is_empty();
    turns.pop_if(|turn| is_begun(turn) && turn.parts.iter().all(|it| text_of(it) == Some("")));
    if turns.last().is_some_and(is_begun) {
        job.continue_final_message.get_or_insert(true);
    }
    job.messages = Some(turns.into_iter().flat_map(Turn::into_messages).collect());
    if reader.wants_citations {
        warnings.push("`citations` are not made: the answer is plain text".to_owned());
    }
    Ok(reader.links)
}

impl Turn {
    fn has_server_results(&self) -> bool {
        self.role == "assistant" && !self.results.is_empty()
    }

    fn add(&mut self, mut block: Block, path: &str, reader: &mut Reader) -> Result<(), JobError> {
        match (block.get("type").and_then(Value::as_str), self.role.as_str()) {
            (Some("thinking"), "assistant") => {
                self.reasoning += &string(&mut block, "thinking", path)?;
            }
            // Only Anthropic's models can read it.
            (Some("redacted_thinking"), "assistant") => {}
            (Some("tool_use" | "server_tool_use" | "mcp_tool_use"), "assistant") => {
                self.calls.push(call(block, path)?)
            }
            (Some("tool_result"), "user") => self.results.push(reader.result(block, path)?),
            (_, "assistant") if is_server_result(&block) => {
                self.results.push(reader.server_result(block, path)?);
            }
            (
                Some(kind @ ("thinking" | "redacted_thinking" | "tool_use" | "tool_result")),
                role,
            ) => {
                return Err(invalid(path, format!("the role {role} can't have a {kind} block")));
            }
            (_, "user") => self.parts.push(reader.part(block, path)?),
            _ => self.parts.push(ContentPart::Text(reader.text(block, path)?)),
        }
        Ok(())
    }

    fn into_messages(self) -> Vec<Message> {
        let Self { role, parts, reasoning, calls, mut results } = self;
        let mut fields = Map::new();
        let mut message = match role.as_str() {
            "system" => {
                fields.insert("fallback_role".to_owned(), "user".into());
                let kept: Vec<_> =
                    parts.iter().filter_map(|it| without_billing(text_of(it)?)).collect();
                if kept.is_empty() {
                    return Vec::new();
                }
                Message::system(kept.join("\n"))
            }
            _ if parts.is_empty() && calls.is_empty() && !results.is_empty() => return results,
            // Its blocks are the pieces of one output.
            "assistant" => images::message(&role, parts, ""),
            _ => images::message(&role, parts, "\n"),
        };
        if !reasoning.is_empty() {
            fields.insert("reasoning_content".to_owned(), reasoning.into());
        }
        if !calls.is_empty() {
            fields.insert("tool_calls".to_owned(), calls.into());
            message.content.take_if(|content| *content == Content::Text(String::new()));
        }
        message.other = fields;
        // Results must follow their calls at once.
        results.insert(if message.role == "assistant" { 0 } else { results.len() }, message);
        results
    }
}

fn without_billing(text: &str) -> Option<&str> {
    let rest = match text.strip_prefix(BILLING_LINE) {
        Some(line) => line.split_once('\n')?.1,
        None => text,
    };
    (!rest.is_empty()).then_some(rest)
}
