//! A job's events as a response's: each item is added, filled and done before the next.

use std::mem::discriminant;

use inferry_schemas::{
    Delta, ErrorKind, Event, FinishReason, JobError, Logprob, Start, ToolCallPiece, Usage,
};

use super::Form;
use super::body::{self, Body};
use super::event::Writer;
use super::item::{Item, Kind, Status};
use super::logprobs::{self, Unclaimed};
use crate::openai::custom;
use crate::openai::logprobs::{Entries, without_eos};

/// The last event repeats the whole output, so it is kept until then.
const MAX_OUTPUT_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Events {
    writer: Writer,
    start: Start,
    /// Only the last may be open.
    output: Vec<Item>,
    output_bytes: usize,
    unclaimed: Unclaimed,
    finish: Option<FinishReason>,
}

impl Events {
    pub fn write(&mut self, form: &Form, event: &Event, out: &mut Vec<u8>) -> Result<(), JobError> {
        match event {
            Event::Start(start) => {
                self.start = start.clone();
                self.write_response(".created", form, (Status::InProgress, None, None), out);
                self.write_response(".in_progress", form, (Status::InProgress, None, None), out);
            }
            Event::Delta(delta) => self.write_delta(form, delta, out)?,
            Event::Done(done) => self.end(form, done.usage, out)?,
            _ => {}
        }
        Ok(())
    }

    /// The SDKs raise at the first of these events, and Codex reads the second.
    pub fn fail(&mut self, form: &Form, error: &JobError, out: &mut Vec<u8>) {
        self.writer.error(super::error(error), out);
        if let Some(open) = self.output.last_mut().filter(|it| it.status == Status::InProgress) {
            open.status = Status::Incomplete;
        }
        self.write_response(".failed", form, (Status::Failed, None, Some(error)), out);
    }

    /// A delta does not say in which order its parts came, so the open item's goes first.
    fn write_delta(
        &mut self,
        form: &Form,
        delta: &Delta,
        out: &mut Vec<u8>,
    ) -> Result<(), JobError> {
        let Delta { text, reasoning, tool_calls, finish_reason, matched_stop, .. } = delta;
        self.output_bytes += text.len() + reasoning.len() + logprobs::bytes(&delta.logprobs);
        self.output_bytes += tool_calls.iter().map(|it| it.function.arguments.len()).sum::<usize>();
        if self.output_bytes > MAX_OUTPUT_BYTES {
            let message = format!("max_tokens: the output is over {} MiB", MAX_OUTPUT_BYTES >> 20);
            return Err(JobError::new(ErrorKind::TooLarge, message).with_param("max_tokens"));
        }
        self.finish = finish_reason.or(self.finish);
        self.unclaimed.extend(without_eos(
            &delta.logprobs,
            text,
            *finish_reason,
            matched_stop.as_ref(),
        ));

        let continued = tool_calls.iter().take_while(|piece| piece.id.is_none()).count();
        let (continued, begun) = tool_calls.split_at(continued);
        continued.iter().for_each(|piece| self.write_call(form, piece, out));
        let mut texts = [(Kind::Reasoning, reasoning), (Kind::Message, text)];
        if self.is_open(&Kind::Message) {
            texts.reverse();
        }
        for (kind, text) in texts.into_iter().filter(|(_, text)| !text.is_empty()) {
            let mut logprobs = self.unclaimed.claim(text);
            logprobs.retain(|_| matches!(kind, Kind::Message));
            if !self.is_open(&kind) {
                self.open(kind, out);
            }
            self.fill(text, logprobs, out);
        }
        begun.iter().for_each(|piece| self.write_call(form, piece, out));
        if !tool_calls.is_empty() {
            self.unclaimed.clear();
        }
        Ok(())
    }

    fn write_call(&mut self, form: &Form, piece: &ToolCallPiece, out: &mut Vec<u8>) {
        if piece.id.is_some() {
            self.open(Kind::of_call(piece, &form.tools), out);
        }
        match self.output.last_mut() {
            // Its input is known only once its arguments are whole.
            Some(call) if call.kind.is_custom() => call.text += &piece.function.arguments,
            _ => self.fill(&piece.function.arguments, Vec::new(), out),
        }
    }

    fn is_open(&self, kind: &Kind) -> bool {
        self.output.last().is_some_and(|last| discriminant(&last.kind) == discriminant(kind))
    }

    fn open(&mut self, kind: Kind, out: &mut Vec<u8>) {
        self.close(Status::Completed, out);
        let item = Item::new(kind, &self.start.id, self.output.len());
        self.output_bytes += size_of::<Item>() + item.id.len();
        self.writer.added(self.output.len(), &item, out);
        self.output.push(item);
    }

    fn fill(&mut self, text: &str, logprobs: Vec<Logprob>, out: &mut Vec<u8>) {
        let last = self.output.iter_mut().enumerate().next_back();
        let Some((at, item)) = last.filter(|_| !text.is_empty()) else { return };
        self.writer.delta(at, item, text, Entries(&logprobs), out);
        item.text += text;
        item.logprobs.extend(logprobs);
    }

    fn close(&mut self, status: Status, out: &mut Vec<u8>) {
        if let Some(call) = self.output.last_mut().filter(|last| last.kind.is_custom()) {
            let input = custom::input(&std::mem::take(&mut call.text));
            self.fill(&input, Vec::new(), out);
        }
        if let Some((at, item)) = self.output.iter_mut().enumerate().next_back() {
            item.status = status;
            self.writer.done(at, item, out);
        }
    }

    fn end(&mut self, form: &Form, usage: Usage, out: &mut Vec<u8>) -> Result<(), JobError> {
        let status = body::status(self.finish)?;
        let is_whole = status == Status::Completed;
        // As in a whole response.
        if is_whole && self.output.iter().all(|item| matches!(item.kind, Kind::Reasoning)) {
            self.open(Kind::Message, out);
        }
        self.close(status, out);
        let stage = if is_whole { ".completed" } else { ".incomplete" };
        self.write_response(stage, form, (status, Some(usage), None), out);
        Ok(())
    }

    fn write_response(
        &mut self,
        stage: &str,
        form: &Form,
        (status, usage, error): (Status, Option<Usage>, Option<&JobError>),
        out: &mut Vec<u8>,
    ) {
        let Start { id: job_id, model, warnings, .. } = &self.start;
        let body = Body { job_id, model, warnings, status, output: &self.output, usage, error };
        self.writer.response(stage, body, form, out);
    }
}
