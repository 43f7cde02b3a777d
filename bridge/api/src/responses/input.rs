//! `instructions` and `input`, with its items, as a chat's turns.

use inferry_schemas::{ContentPart, ImageUrl, JobError, Message};
use serde_json::{Value, json};

use super::tools::{ToolReader, flat_name};
use crate::fields::{Object, each_object, optional_string, string, take};
use crate::images::{self, Link};
use crate::openai::custom;
use crate::{invalid, unsupported};

/// Tools that ran on OpenAI's side, earlier in the conversation. What they found is not in the item.
const SKIPPED: [&str; 5] = [
    "file_search_call",
    "mcp_list_tools",
    "tool_search_call",
    "tool_search_output",
    "web_search_call",
];

struct History<'a> {
    messages: Vec<Message>,
    /// The assistant's neighbouring items, which are one turn.
    texts: Vec<ContentPart>,
    reasoning: Vec<String>,
    calls: Vec<Value>,
    has_skipped: bool,
    tools: &'a mut ToolReader,
    links: &'a mut Vec<Link>,
}

pub(super) fn messages(
    instructions: Value,
    input: Value,
    tools: &mut ToolReader,
    links: &mut Vec<Link>,
    warnings: &mut Vec<String>,
) -> Result<Vec<Message>, JobError> {
    let (messages, texts, reasoning, calls) = Default::default();
    let mut history =
        History { messages, texts, reasoning, calls, has_skipped: false, tools, links };
    match instructions {
        Value::Null => {}
        Value::String(text) if text.is_empty() => {}
        Value::String(text) => history.push(Message::system(text)),
        _ => return Err(invalid("instructions", "expected a string")),
    }
    match input {
        Value::String(text) => history.push(Message::user(text)),
        Value::Null | Value::Array(_) => {
            each_object(input, "input", |item, path| history.add(item, path))?;
        }
        _ => return Err(invalid("input", "expected a string or a list of items")),
    }
    history.end_turn();
    if history.has_skipped {
        warnings.push("`input`: earlier searches and tool lists are left out".to_owned());
    }
    match history.messages.is_empty() {
        true => Err(invalid("input", "is required: a string, or a list of at least one item")),
        false => Ok(history.messages),
    }
}

impl History<'_> {
    fn add(&mut self, mut item: Object, path: &str) -> Result<(), JobError> {
        let is_reference = item.contains_key("id") && !item.contains_key("role");
        let usual = if is_reference { "item_reference" } else { "message" };
        match optional_string(&mut item, "type", path)?.as_deref().unwrap_or(usual) {
            "message" => self.add_message(item, path)?,
            "reasoning" => self.add_reasoning(item, path)?,
            "function_call" => {
                let arguments = string(&mut item, "arguments", path)?;
                self.add_call(item, arguments.into(), path)?;
            }
            "custom_tool_call" => {
                let input = string(&mut item, "input", path)?;
                self.add_call(item, custom::arguments(input.into()), path)?;
            }
            "function_call_output" | "custom_tool_call_output" => {
                let parts = self.parts(&mut item, "output", path)?;
                let mut result = images::message("tool", parts, "\n");
                let id = string(&mut item, "call_id", path)?;
                result.other.insert("tool_call_id".to_owned(), id.into());
                self.push(result);
            }
            "additional_tools" => {
                self.tools.add(take(&mut item, "tools"), &format!("{path}.tools"))?;
            }
            "item_reference" => {
                let problem = "no items are stored: send the item itself, as clients do with \
                               `store: false`";
                return Err(unsupported(path, problem));
            }
            kind if SKIPPED.contains(&kind) => self.has_skipped = true,
            kind => {
                return Err(unsupported(
                    path,
                    format!("an item of type {kind:?} is not supported"),
                ));
            }
        }
        Ok(())
    }

    fn add_message(&mut self, mut item: Object, path: &str) -> Result<(), JobError> {
        let role = string(&mut item, "role", path)?;
        let parts = self.parts(&mut item, "content", path)?;
        match role.as_str() {
            "assistant" => self.texts.extend(parts),
            "user" | "system" | "developer" => self.push(images::message(&role, parts, "\n")),
            _ => {
                let problem = "expected user, assistant, system or developer";
                return Err(invalid(&format!("{path}.role"), problem));
            }
        }
        Ok(())
    }

    /// Another server's item may have only a summary. Its `encrypted_content` can't be read here.
    fn add_reasoning(&mut self, mut item: Object, path: &str) -> Result<(), JobError> {
        let has_content = item.get("content").is_some_and(|it| !it.is_null() && *it != json!([]));
        let field = if has_content { "content" } else { "summary" };
        let text = |mut part, path: &str| string(&mut part, "text", path);
        let texts = each_object(take(&mut item, field), &format!("{path}.{field}"), text)?;
        self.reasoning.extend(texts);
        Ok(())
    }

    fn add_call(&mut self, mut item: Object, arguments: Value, path: &str) -> Result<(), JobError> {
        let namespace = optional_string(&mut item, "namespace", path)?;
        let name = flat_name(namespace.as_deref(), &string(&mut item, "name", path)?);
        let id = string(&mut item, "call_id", path)?;
        let function = json!({"name": name, "arguments": arguments});
        self.calls.push(json!({"id": id, "type": "function", "function": function}));
        Ok(())
    }

    fn parts(
        &mut self,
        item: &mut Object,
        field: &str,
        path: &str,
    ) -> Result<Vec<ContentPart>, JobError> {
        let path = format!("{path}.{field}");
        match take(item, field) {
            Value::String(text) => Ok(vec![ContentPart::Text(text)]),
            list @ Value::Array(_) => each_object(list, &path, |part, path| self.part(part, path)),
            _ => Err(invalid(&path, "expected a string or a list of parts")),
        }
    }

    fn part(&mut self, mut part: Object, path: &str) -> Result<ContentPart, JobError> {
        match string(&mut part, "type", path)?.as_str() {
            "input_text" | "output_text" => string(&mut part, "text", path).map(ContentPart::Text),
            "refusal" => string(&mut part, "refusal", path).map(ContentPart::Text),
            "input_image" if !take(&mut part, "file_id").is_null() => {
                Err(unsupported(&format!("{path}.file_id"), "no files are stored: use `image_url`"))
            }
            "input_image" => {
                let mut image = ImageUrl::new(string(&mut part, "image_url", path)?);
                images::note(self.links, &image.url, || format!("{path}.image_url"))?;
                // A chat has no `original`.
                let in_chat = |it| if it == "original" { "high".to_owned() } else { it };
                image.detail = optional_string(&mut part, "detail", path)?.map(in_chat);
                Ok(ContentPart::ImageUrl(image))
            }
            kind => Err(unsupported(path, format!("a part of type {kind:?} is not supported"))),
        }
    }

    fn push(&mut self, mut message: Message) {
        self.end_turn();
        if matches!(message.role.as_str(), "system" | "developer") {
            // Agents add such turns as they go. Moved to the start, they would spoil the cache.
            message.other.insert("fallback_role".to_owned(), "user".into());
        }
        self.messages.push(message);
    }

    fn end_turn(&mut self) {
        let (texts, calls) = (std::mem::take(&mut self.texts), std::mem::take(&mut self.calls));
        let reasoning = std::mem::take(&mut self.reasoning).join("\n");
        if texts.is_empty() && calls.is_empty() && reasoning.is_empty() {
            return;
        }
        let only_calls = texts.is_empty() && !calls.is_empty();
        let mut message = images::message("assistant", texts, "\n");
        message.content.take_if(|_| only_calls);
        if !reasoning.is_empty() {
            message.other.insert("reasoning_content".to_owned(), reasoning.into());
        }
        if !calls.is_empty() {
            message.other.insert("tool_calls".to_owned(), calls.into());
        }
        self.messages.push(message);
    }
}
