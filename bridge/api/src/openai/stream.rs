//! A job's events as chunks.

use std::collections::BTreeMap;

use inferry_schemas::{Delta, Event, PromptEcho, Start, ToolCallPiece};

use super::Form;
use super::body::{Body, Choice, Head, Message};
use super::logprobs::{Columns, Logprobs, Offsets};
use crate::sse;

#[derive(Default)]
pub(super) struct Chunks {
    start: Start,
    /// What every later chunk has before its choice. Empty until the first is written.
    opening: Vec<u8>,
    /// The pieces so far of each choice's prompt ids.
    prompt_ids: BTreeMap<u32, Vec<u32>>,
    offsets: BTreeMap<u32, Offsets>,
    /// Each choice's unfinished call of a custom tool.
    custom_calls: BTreeMap<u32, ToolCallPiece>,
}

impl Chunks {
    pub fn write(&mut self, form: &Form, event: &Event, out: &mut Vec<u8>) {
        match event {
            Event::Start(start) => {
                self.start = start.clone();
                // vLLM has the prompt's ids in the first chunk.
                if form.is_chat && !form.token_ids {
                    self.write_roles(form, None, out);
                }
            }
            Event::Prompt(piece) => self.write_prompt(form, piece, out),
            Event::Delta(delta) => self.write_delta(form, delta, out),
            Event::Done(done) => {
                if form.include_usage {
                    let (usage, continuations) =
                        (Some(Some(done.usage.into())), form.continuations);
                    sse::data(out, &Body { usage, continuations, ..self.body(form) });
                }
                out.extend_from_slice(b"data: [DONE]\n\n");
            }
            _ => {}
        }
    }

    /// Opens all choices at once: the SDK's accumulator needs to meet them in order.
    fn write_roles(&mut self, form: &Form, prompt_ids: Option<&[u32]>, out: &mut Vec<u8>) {
        for index in 0..form.samples {
            let role =
                Message { role: Some("assistant"), content: Some(Some("")), ..Message::default() };
            let choice = Choice { index, delta: Some(role), ..Choice::default() };
            match index {
                0 => self.write_first(form, choice, prompt_ids, out),
                _ => self.write_choice(form, choice, out),
            }
        }
    }

    fn write_prompt(&mut self, form: &Form, piece: &PromptEcho, out: &mut Vec<u8>) {
        let mut ids = None;
        if form.token_ids {
            self.prompt_ids.entry(piece.index).or_default().extend(&piece.token_ids);
            ids = if piece.more { None } else { self.prompt_ids.remove(&piece.index) };
        }
        if !form.is_chat {
            let logprobs = form.logprobs.then(|| {
                let mut columns = Columns::default();
                let tops = form.echoed_tops.unwrap_or(0);
                columns.add_prompt(piece, tops, self.offsets.entry(piece.index).or_default());
                Logprobs::Completion(columns)
            });
            let (index, text) = (piece.index, Some(piece.text.as_str().into()));
            let prompt_token_ids = ids.as_deref();
            let choice = Choice { index, text, logprobs, prompt_token_ids, ..Choice::default() };
            self.write_choice(form, choice, out);
        } else if ids.is_some() && self.opening.is_empty() {
            self.write_roles(form, ids.as_deref(), out);
        }
    }

    fn write_delta(&mut self, form: &Form, delta: &Delta, out: &mut Vec<u8>) {
        let Delta { index, text, reasoning, finish_reason, hidden_states, .. } = delta;
        let tool_calls = form.custom_tools.join(delta, &mut self.custom_calls);
        let is_silent = text.is_empty()
            && reasoning.is_empty()
            && tool_calls.is_empty()
            && hidden_states.is_empty()
            && finish_reason.is_none();
        if is_silent && !form.logprobs && !form.token_ids {
            return;
        }
        let matched_stop = delta.matched_stop.as_ref();
        let mut choice = Choice {
            index: *index,
            finish_reason: form.finish(*finish_reason),
            stop_reason: matched_stop,
            matched_stop,
            token_ids: form.token_ids.then_some(&delta.token_ids),
            hidden_states,
            ..Choice::default()
        };
        if form.is_chat {
            choice.delta = Some(Message {
                content: (!text.is_empty()).then_some(Some(text)),
                ..Message::piece(form, reasoning, &tool_calls)
            });
            choice.logprobs = (form.logprobs)
                .then(|| Logprobs::of_chat(&delta.logprobs, text, *finish_reason, matched_stop));
        } else {
            choice.text = Some(text.as_str().into());
            choice.logprobs = form.logprobs.then(|| {
                let mut columns = Columns::default();
                columns.add_sampled(&delta.logprobs, self.offsets.entry(*index).or_default());
                Logprobs::Completion(columns)
            });
        }
        self.write_choice(form, choice, out);
    }

    fn write_choice(&mut self, form: &Form, choice: Choice, out: &mut Vec<u8>) {
        if self.opening.is_empty() {
            return self.write_first(form, choice, None, out);
        }
        out.extend_from_slice(&self.opening);
        sse::json(out, &choice);
        out.push(b']');
        if let Some(count) = choice.finish_reason.and(form.continuations) {
            out.extend(format!(",\"continuations\":{count}").bytes());
        }
        out.extend_from_slice(if form.include_usage { b",\"usage\":null}\n\n" } else { b"}\n\n" });
    }

    fn write_first(
        &mut self,
        form: &Form,
        choice: Choice,
        prompt_token_ids: Option<&[u32]>,
        out: &mut Vec<u8>,
    ) {
        let mut opening = Vec::new();
        sse::data(&mut opening, &self.body(form));
        opening.truncate(opening.len() - "]}\n\n".len());
        self.opening = opening;

        let warnings = form.all_warnings(&self.start.warnings);
        let continuations = choice.finish_reason.and(form.continuations);
        let (choices, usage) = (vec![choice], form.include_usage.then_some(None));
        sse::data(
            out,
            &Body { choices, usage, prompt_token_ids, warnings, continuations, ..self.body(form) },
        );
    }

    /// A chunk with no choices.
    fn body(&self, form: &Form) -> Body<'_> {
        let head = Head {
            id: &self.start.id,
            object: if form.is_chat { "chat.completion.chunk" } else { "text_completion" },
            created: form.created,
            model: &self.start.model,
            system_fingerprint: &self.start.fingerprint,
        };
        Body {
            head,
            choices: Vec::new(),
            usage: None,
            prompt_token_ids: None,
            prompt_logprobs: None,
            warnings: Vec::new(),
            continuations: None,
        }
    }
}
