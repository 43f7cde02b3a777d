//! An answer as one `response`.

use inferry_schemas::{Answer, JobError};

use super::Form;
use super::body::{self, Body};
use super::item::{Item, Kind, Status};
use super::logprobs::Unclaimed;
use crate::only_choice;
use crate::openai::custom;
use crate::openai::logprobs::without_eos;

pub(super) fn response(form: &Form, answer: &Answer) -> Result<Vec<u8>, JobError> {
    let choice = only_choice(answer)?;
    let (finish, stop) = (choice.finish_reason, choice.matched_stop.as_ref());
    let status = body::status(finish)?;
    let mut unclaimed = Unclaimed::default();
    unclaimed.extend(without_eos(&choice.logprobs, &choice.text, finish, stop));

    let mut output = Vec::new();
    let mut add = |kind, text, logprobs| {
        let empty = Item::new(kind, &answer.id, output.len());
        output.push(Item { status: Status::Completed, text, logprobs, ..empty });
    };
    if !choice.reasoning.is_empty() {
        unclaimed.claim(&choice.reasoning);
        add(Kind::Reasoning, choice.reasoning.clone(), Vec::new());
    }
    // Agents take a turn with no message and no call for one that must go on.
    if !choice.text.is_empty() || (choice.tool_calls.is_empty() && status == Status::Completed) {
        add(Kind::Message, choice.text.clone(), unclaimed.claim(&choice.text));
    }
    for call in &choice.tool_calls {
        let (kind, arguments) = (Kind::of_call(call, &form.tools), &call.function.arguments);
        let text = if kind.is_custom() { custom::input(arguments) } else { arguments.clone() };
        add(kind, text, Vec::new());
    }
    if let Some(last) = output.last_mut() {
        last.status = status;
    }

    let Answer { id: job_id, model, warnings, usage, .. } = answer;
    let (output, usage, mut out) = (&output, Some(*usage), Vec::new());
    Body { job_id, model, warnings, status, output, usage, error: None }.write(form, &mut out);
    Ok(out)
}
