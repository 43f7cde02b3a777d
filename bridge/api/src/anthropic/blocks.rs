//! Content blocks, as the text, images, calls and results that a chat template takes.

use inferry_schemas::{ContentPart, ImageUrl, JobError, Message};
use serde_json::{Value, json};

use crate::fields::{Object, each_object, string, take};
use crate::images::{self, Link};
use crate::{invalid, unsupported};

pub(super) type Block = Object;

const MEDIA_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/webp", "image/gif"];

#[derive(Default)]
pub(super) struct Reader {
    pub wants_citations: bool,
    pub links: Vec<Link>,
}

impl Reader {
    pub fn texts(&mut self, content: Value, path: &str) -> Result<Vec<String>, JobError> {
        each_block(content, path, |block, path| self.text(block, path))
    }

    /// Text or an image.
    pub fn part(&mut self, mut block: Block, path: &str) -> Result<ContentPart, JobError> {
        if block.get("type").is_none_or(|kind| kind != "image") {
            return self.text(block, path).map(ContentPart::Text);
        }
        self.image(take(&mut block, "source"), &format!("{path}.source")).map(ContentPart::ImageUrl)
    }

    fn image(&mut self, source: Value, path: &str) -> Result<ImageUrl, JobError> {
        let Value::Object(mut source) = source else {
            return Err(invalid(path, "expected an object"));
        };
        match string(&mut source, "type", path)?.as_str() {
            "base64" => {
                let media_type = string(&mut source, "media_type", path)?;
                if !MEDIA_TYPES.contains(&media_type.as_str()) {
                    let problem = format!("expected one of {MEDIA_TYPES:?}");
                    return Err(invalid(&format!("{path}.media_type"), problem));
                }
                Ok(ImageUrl::from_base64(&media_type, &string(&mut source, "data", path)?))
            }
            "url" => {
                let url = string(&mut source, "url", path)?;
                images::note(&mut self.links, &url, || format!("{path}.url"))?;
                Ok(ImageUrl::new(url))
            }
            _ => Err(unsupported(path, "only an image of the type base64 or url is supported")),
        }
    }

    pub fn text(&mut self, mut block: Block, path: &str) -> Result<String, JobError> {
        self.wants_citations |= block.get("citations").is_some_and(|it| it["enabled"] == true);
        match block.get("type").and_then(Value::as_str) {
            // Deferred tools are all in the prompt already.
            Some("tool_reference") => string(&mut block, "tool_name", path),
            Some("search_result") => {
                let body = plain_texts(take(&mut block, "content"), &format!("{path}.content"))?;
                Ok(quoted("search_result", &block, &body))
            }
            Some("document") => {
                let body = document(take(&mut block, "source"), &format!("{path}.source"))?;
                Ok(quoted("document", &block, &body))
            }
            Some("browser_state") => {
                block.shift_remove("cache_control");
                Ok(Value::Object(block).to_string())
            }
            _ => plain_text(block, path),
        }
    }

    pub fn result(&mut self, mut block: Block, path: &str) -> Result<Message, JobError> {
        let content = take(&mut block, "content");
        let mut parts =
            each_block(content, &format!("{path}.content"), |block, path| self.part(block, path))?;
        let text = parts.first().and_then(images::text_of).unwrap_or_default();
        // Templates have no place for the flag, so the text must say it.
        let says_so = text.get(.."error".len()).is_some_and(|it| it.eq_ignore_ascii_case("error"));
        if (take(&mut block, "is_error") == true || take(&mut block, "status") == "failed")
            && !says_so
        {
            match parts.first_mut() {
                Some(ContentPart::Text(text)) => text.insert_str(0, "Error: "),
                _ => parts.insert(0, ContentPart::Text("Error: ".to_owned())),
            }
        }
        tool_message(block, parts, path)
    }

    /// What one of Anthropic's own tools gave, earlier in the conversation.
    pub fn server_result(&mut self, mut block: Block, path: &str) -> Result<Message, JobError> {
        let mut content = take(&mut block, "content");
        let text = if content["type"] == "web_fetch_result"
            && let Some(Value::Object(page)) = content.get_mut("content").map(Value::take)
        {
            self.text(page, &format!("{path}.content.content"))?
        } else {
            drop_encrypted(&mut content);
            content.to_string()
        };
        tool_message(block, vec![ContentPart::Text(text)], path)
    }
}

pub(super) fn is_server_result(block: &Block) -> bool {
    block.get("type").and_then(Value::as_str).is_some_and(|kind| kind.ends_with("_tool_result"))
}

pub(super) fn call(mut block: Block, path: &str) -> Result<Value, JobError> {
    let (id, name) = (string(&mut block, "id", path)?, string(&mut block, "name", path)?);
    let input = block.get("input").filter(|input| input.is_object());
    let input = input.ok_or_else(|| invalid(&format!("{path}.input"), "expected an object"))?;
    let function = json!({"name": name, "arguments": input.to_string()});
    Ok(json!({"id": id, "type": "function", "function": function}))
}

fn tool_message(
    mut block: Block,
    parts: Vec<ContentPart>,
    path: &str,
) -> Result<Message, JobError> {
    let mut message = images::message("tool", parts, "\n");
    let id = string(&mut block, "tool_use_id", path)?;
    message.other.insert("tool_call_id".to_owned(), id.into());
    Ok(message)
}

/// Only Anthropic's models can read those fields.
fn drop_encrypted(content: &mut Value) {
    match content {
        Value::Array(items) => items.iter_mut().for_each(drop_encrypted),
        Value::Object(fields) => fields.retain(|name, _| !name.starts_with("encrypted_")),
        _ => {}
    }
}

fn document(source: Value, path: &str) -> Result<String, JobError> {
    let Value::Object(mut source) = source else { return Err(invalid(path, "expected an object")) };
    match string(&mut source, "type", path)?.as_str() {
        "text" => string(&mut source, "data", path),
        "content" => plain_texts(take(&mut source, "content"), &format!("{path}.content")),
        _ => Err(unsupported(path, "only a document of the type text or content is supported")),
    }
}

/// Tags set it apart from the user's own words.
fn quoted(tag: &str, block: &Block, body: &str) -> String {
    let line = |name| Some(format!("{name}: {}\n", block.get(name)?.as_str()?));
    let head: String = ["title", "source", "context"].into_iter().filter_map(line).collect();
    format!("<{tag}>\n{head}{body}\n</{tag}>")
}

fn plain_texts(content: Value, path: &str) -> Result<String, JobError> {
    Ok(each_block(content, path, plain_text)?.join("\n"))
}

fn plain_text(mut block: Block, path: &str) -> Result<String, JobError> {
    match string(&mut block, "type", path)?.as_str() {
        "text" => string(&mut block, "text", path),
        kind => Err(unsupported(path, format!("a block of type {kind:?} is not supported here"))),
    }
}

/// A bare string is one block of text.
fn each_block<T>(
    content: Value,
    path: &str,
    mut read: impl FnMut(Block, &str) -> Result<T, JobError>,
) -> Result<Vec<T>, JobError> {
    match content {
        Value::String(_) => {
            let fields = [("type".to_owned(), "text".into()), ("text".to_owned(), content)];
            Ok(vec![read(Block::from_iter(fields), path)?])
        }
        Value::Null | Value::Array(_) => each_object(content, path, read),
        _ => Err(invalid(path, "expected a string or a list of text blocks")),
    }
}
