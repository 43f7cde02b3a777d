//! A job's events as Anthropic's: each block is started, filled and stopped before the next.

use inferry_schemas::{Delta, Event, FinishReason, JobError, MatchedStop, Start, Usage};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::whole;
use crate::sse;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Block {
    Thinking,
    Text,
    ToolUse,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "content_block_delta")]
struct BlockDelta<'a> {
    index: usize,
    delta: Piece<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Piece<'a> {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'a str },
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: &'a str },
}

#[derive(Default)]
pub(super) struct Events {
    start: Start,
    prompt_tokens: u64,
    has_begun: bool,
    pub continuations: usize,
    /// The open block, or the next one if none is open.
    index: usize,
    open: Option<Block>,
    finish: Option<FinishReason>,
    matched_stop: Option<MatchedStop>,
}

impl Events {
    pub fn write(
        &mut self,
        event: &Event,
        warnings: &[String],
        out: &mut Vec<u8>,
    ) -> Result<(), JobError> {
        match event {
            Event::Start(start) => self.start = start.clone(),
            Event::Prompt(piece) => {
                self.prompt_tokens += piece.token_ids.len() as u64;
                if !piece.more {
                    self.begin(warnings, out);
                }
            }
            Event::Delta(delta) => {
                self.begin(warnings, out);
                self.write_delta(delta, out);
            }
            Event::Done(done) => self.end(done.usage, out)?,
            _ => {}
        }
        Ok(())
    }

    pub fn with_continuations(&self, mut body: Value) -> Value {
        if self.continuations > 0 {
            body["continuations"] = self.continuations.into();
        }
        body
    }

    /// No event may come before `message_start`.
    pub fn ping(&self, out: &mut Vec<u8>) {
        match self.has_begun {
            true => named(out, &json!({"type": "ping"})),
            false => sse::comment(out),
        }
    }

    fn begin(&mut self, own_warnings: &[String], out: &mut Vec<u8>) {
        if std::mem::replace(&mut self.has_begun, true) {
            return;
        }
        let Start { id, model, warnings, .. } = &self.start;
        let mut usage = Usage::default();
        usage.prompt_tokens = self.prompt_tokens;
        let message = whole::empty(id, model, usage, [warnings, own_warnings].concat());
        named(out, &json!({"type": "message_start", "message": message}));
    }

    /// A delta does not say in which order its parts came, so the open block's goes first.
    fn write_delta(&mut self, delta: &Delta, out: &mut Vec<u8>) {
        let continued = delta.tool_calls.iter().take_while(|piece| piece.id.is_none()).count();
        let (continued, begun) = delta.tool_calls.split_at(continued);
        for piece in continued {
            self.fill(Piece::Input { partial_json: &piece.function.arguments }, out);
        }
        if self.open == Some(Block::Text) {
            self.write_text(&delta.text, out);
            self.write_thinking(&delta.reasoning, out);
        } else {
            self.write_thinking(&delta.reasoning, out);
            self.write_text(&delta.text, out);
        }
        for piece in begun {
            if piece.id.is_some() {
                self.start_block(Block::ToolUse, whole::tool_use(piece, Map::new()), out);
            }
            self.fill(Piece::Input { partial_json: &piece.function.arguments }, out);
        }
        if delta.finish_reason.is_some() {
            (self.finish, self.matched_stop) = (delta.finish_reason, delta.matched_stop.clone());
        }
    }

    fn write_thinking(&mut self, thinking: &str, out: &mut Vec<u8>) {
        if thinking.is_empty() {
            return;
        }
        if self.open != Some(Block::Thinking) {
            let empty = json!({"type": "thinking", "thinking": "", "signature": ""});
            self.start_block(Block::Thinking, empty, out);
        }
        self.fill(Piece::Thinking { thinking }, out);
    }

    fn write_text(&mut self, text: &str, out: &mut Vec<u8>) {
        if text.is_empty() {
            return;
        }
        if self.open != Some(Block::Text) {
            self.start_block(Block::Text, json!({"type": "text", "text": ""}), out);
        }
        self.fill(Piece::Text { text }, out);
    }

    fn start_block(&mut self, block: Block, empty: Value, out: &mut Vec<u8>) {
        self.stop_block(out);
        self.open = Some(block);
        let index = self.index;
        named(out, &json!({"type": "content_block_start", "index": index, "content_block": empty}));
    }

    fn fill(&self, delta: Piece, out: &mut Vec<u8>) {
        out.extend_from_slice(b"event: content_block_delta\n");
        sse::data(out, &BlockDelta { index: self.index, delta });
    }

    fn stop_block(&mut self, out: &mut Vec<u8>) {
        let Some(block) = self.open.take() else { return };
        if block == Block::Thinking {
            self.fill(Piece::Signature { signature: &whole::id(&self.start.id) }, out);
        }
        named(out, &json!({"type": "content_block_stop", "index": self.index}));
        self.index += 1;
    }

    fn end(&mut self, usage: Usage, out: &mut Vec<u8>) -> Result<(), JobError> {
        let (reason, sequence) = whole::stop(self.finish, self.matched_stop.as_ref())?;
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        self.stop_block(out);
        let last = json!({"type": "message_delta", "delta": delta, "usage": whole::usage(usage)});
        named(out, &self.with_continuations(last));
        named(out, &self.with_continuations(json!({"type": "message_stop"})));
        Ok(())
    }
}

/// An event's name is its `type`.
fn named(out: &mut Vec<u8>, event: &Value) {
    let name = event["type"].as_str().unwrap_or_default();
    out.extend_from_slice(format!("event: {name}\n").as_bytes());
    sse::data(out, event);
}
