//! `system` and `messages`, with their blocks, as OpenAI's turns.

use inferry_schemas::{Content, Job, JobError, Message};
use serde_json::{Map, Value, json};

use crate::{invalid, unsupported};

/// Claude Code opens `system` with such a line. It changes with each request, so it would keep the
/// engine's prefix cache from ever matching.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

type Block = Map<String, Value>;

/// Neighbouring messages of one role, which Anthropic reads as one.
#[derive(Default)]
struct Turn {
    role: String,
    texts: Vec<String>,
    reasoning: String,
    calls: Vec<Value>,
    results: Vec<Message>,
}

pub(super) fn rewrite(job: &mut Job) -> Result<(), JobError> {
    let given = job.messages.take().filter(|messages| !messages.is_empty());
    let given = given.ok_or_else(|| invalid("messages", "expected a list of at least one"))?;
    let system = texts(job.other.shift_remove("system").unwrap_or_default(), "system")?;
    let mut turns = vec![Turn { role: "system".to_owned(), texts: system, ..Turn::default() }];

    for (at, Message { role, content, .. }) in given.into_iter().enumerate() {
        if !matches!(role.as_str(), "user" | "assistant" | "system") {
            let problem = format!("expected user, assistant or system, not {role:?}");
            return Err(invalid(&format!("messages[{at}].role"), problem));
        }
        let same = turns.pop_if(|last| last.role == role);
        let mut turn = same.unwrap_or_else(|| Turn { role, ..Turn::default() });
        match content {
            Some(Content::Text(text)) => turn.texts.push(text),
            Some(Content::Parts(blocks)) => {
                for (position, block) in blocks.into_iter().enumerate() {
                    turn.add(block, &format!("messages[{at}].content[{position}]"))?;
                }
            }
            _ => return Err(invalid(&format!("messages[{at}].content"), "is required")),
        }
        turns.push(turn);
    }

    // A last turn of the assistant's is the start of its answer.
    let is_begun = |turn: &Turn| turn.role == "assistant" && turn.calls.is_empty();
    turns.pop_if(|turn| is_begun(turn) && turn.texts.iter().all(String::is_empty));
    if turns.last().is_some_and(is_begun) {
        job.continue_final_message.get_or_insert(true);
    }
    job.messages = Some(turns.into_iter().flat_map(Turn::into_messages).collect());
    Ok(())
}

impl Turn {
    fn add(&mut self, mut block: Block, path: &str) -> Result<(), JobError> {
        match (block.get("type").and_then(Value::as_str), self.role.as_str()) {
            (Some("thinking"), "assistant") => {
                self.reasoning += &string(&mut block, "thinking", path)?;
            }
            // Only Anthropic's models can read it.
            (Some("redacted_thinking"), "assistant") => {}
            (Some("tool_use"), "assistant") => self.calls.push(call(block, path)?),
            (Some("tool_result"), "user") => self.results.push(result(block, path)?),
            (
                Some(kind @ ("thinking" | "redacted_thinking" | "tool_use" | "tool_result")),
                role,
            ) => {
                return Err(invalid(path, format!("the role {role} can't have a {kind} block")));
            }
            _ => self.texts.push(text(block, path)?),
        }
        Ok(())
    }

    fn into_messages(self) -> Vec<Message> {
        let Self { role, texts, reasoning, calls, mut results } = self;
        let mut fields = Map::new();
        let text = match role.as_str() {
            "system" => {
                fields.insert("fallback_role".to_owned(), "user".into());
                let kept: Vec<_> = texts.iter().filter_map(|text| without_billing(text)).collect();
                if kept.is_empty() {
                    return Vec::new();
                }
                kept.join("\n")
            }
            "user" if texts.is_empty() && !results.is_empty() => return results,
            // Its blocks are the pieces of one output.
            "assistant" => texts.concat(),
            _ => texts.join("\n"),
        };
        if !reasoning.is_empty() {
            fields.insert("reasoning_content".to_owned(), reasoning.into());
        }
        let mut message = Message::new(role, text);
        if !calls.is_empty() {
            fields.insert("tool_calls".to_owned(), calls.into());
            message.content.take_if(|content| *content == Content::Text(String::new()));
        }
        message.other = fields;
        // Results must follow their calls at once.
        results.push(message);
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

fn call(mut block: Block, path: &str) -> Result<Value, JobError> {
    let (id, name) = (string(&mut block, "id", path)?, string(&mut block, "name", path)?);
    let input = block.get("input").filter(|input| input.is_object());
    let input = input.ok_or_else(|| invalid(&format!("{path}.input"), "expected an object"))?;
    let function = json!({"name": name, "arguments": input.to_string()});
    Ok(json!({"id": id, "type": "function", "function": function}))
}

fn result(mut block: Block, path: &str) -> Result<Message, JobError> {
    let content = block.remove("content").unwrap_or_default();
    let mut text = texts(content, &format!("{path}.content"))?.join("\n");
    // Templates have no place for the flag, so the text must say it.
    let says_so = text.get(.."error".len()).is_some_and(|it| it.eq_ignore_ascii_case("error"));
    if block.get("is_error") == Some(&Value::Bool(true)) && !says_so {
        text.insert_str(0, "Error: ");
    }
    let mut message = Message::new("tool", text);
    let id = string(&mut block, "tool_use_id", path)?;
    message.other.insert("tool_call_id".to_owned(), id.into());
    Ok(message)
}

fn texts(content: Value, path: &str) -> Result<Vec<String>, JobError> {
    let read = |(at, block)| match block {
        Value::Object(block) => text(block, &format!("{path}[{at}]")),
        _ => Err(invalid(&format!("{path}[{at}]"), "expected a content block")),
    };
    match content {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => Ok(vec![text]),
        Value::Array(blocks) => blocks.into_iter().enumerate().map(read).collect(),
        _ => Err(invalid(path, "expected a string or a list of text blocks")),
    }
}

fn text(mut block: Block, path: &str) -> Result<String, JobError> {
    match string(&mut block, "type", path)?.as_str() {
        "text" => string(&mut block, "text", path),
        // Deferred tools are all in the prompt already.
        "tool_reference" => string(&mut block, "tool_name", path),
        kind => Err(unsupported(path, format!("a block of type {kind:?} is not supported here"))),
    }
}

fn string(block: &mut Block, field: &str, path: &str) -> Result<String, JobError> {
    match block.remove(field) {
        Some(Value::String(text)) => Ok(text),
        _ => Err(invalid(&format!("{path}.{field}"), "expected a string")),
    }
}
