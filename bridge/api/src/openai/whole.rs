//! An answer as one `chat.completion` or `text_completion`.

use std::borrow::Cow;

use inferry_schemas::{self as wire, Answer};

use super::Form;
use super::body::{Body, Choice, Head, Message};
use super::logprobs::{Columns, Logprobs, Offsets};
use super::prompt_logprobs::PromptLogprobs;

pub(super) fn body<'a>(form: &'a Form, answer: &'a Answer) -> Body<'a> {
    let head = Head {
        id: &answer.id,
        object: if form.is_chat { "chat.completion" } else { "text_completion" },
        created: form.created,
        model: &answer.model,
        system_fingerprint: &answer.fingerprint,
    };
    let first = answer.choices.first().filter(|_| form.is_chat);
    Body {
        head,
        choices: answer.choices.iter().map(|it| choice(form, it)).collect(),
        usage: Some(Some(answer.usage.into())),
        prompt_token_ids: first.and_then(|choice| prompt_ids(form, choice)),
        prompt_logprobs: first.and_then(|choice| prompt_logprobs(form, choice)),
        warnings: form.all_warnings(&answer.warnings),
        continuations: form.continuations,
    }
}

fn choice<'a>(form: &Form, choice: &'a wire::Choice) -> Choice<'a> {
    let matched_stop = choice.matched_stop.as_ref();
    let shared = Choice {
        index: choice.index,
        finish_reason: form.finish(choice.finish_reason),
        stop_reason: matched_stop,
        matched_stop,
        token_ids: form.token_ids.then_some(&choice.token_ids),
        hidden_states: &choice.hidden_states,
        ..Choice::default()
    };
    if form.is_chat {
        let logprobs = form.logprobs.then(|| {
            Logprobs::of_chat(&choice.logprobs, &choice.text, choice.finish_reason, matched_stop)
        });
        return Choice { message: Some(message(form, choice)), logprobs, ..shared };
    }
    let text = match &choice.prompt {
        Some(prompt) => Cow::Owned(format!("{}{}", prompt.text, choice.text)),
        None => Cow::Borrowed(choice.text.as_str()),
    };
    Choice {
        text: Some(text),
        logprobs: form.logprobs.then(|| Logprobs::Completion(columns(form, choice))),
        prompt_token_ids: prompt_ids(form, choice),
        prompt_logprobs: prompt_logprobs(form, choice),
        ..shared
    }
}

fn message<'a>(form: &Form, choice: &'a wire::Choice) -> Message<'a> {
    let only_calls = choice.text.is_empty() && !choice.tool_calls.is_empty();
    Message {
        content: Some((!only_calls).then_some(&choice.text)),
        ..Message::whole(form, &choice.reasoning, &choice.tool_calls)
    }
}

fn columns<'a>(form: &Form, choice: &'a wire::Choice) -> Columns<'a> {
    let (mut columns, mut offsets) = (Columns::default(), Offsets::default());
    if let (Some(prompt), Some(tops)) = (&choice.prompt, form.echoed_tops) {
        columns.add_prompt(prompt, tops, &mut offsets);
    }
    columns.add_sampled(&choice.logprobs, &mut offsets);
    columns
}

fn prompt_logprobs<'a>(form: &Form, choice: &'a wire::Choice) -> Option<PromptLogprobs<'a>> {
    choice.prompt.as_ref().filter(|_| form.prompt_logprobs).map(|it| PromptLogprobs(&it.logprobs))
}

fn prompt_ids<'a>(form: &Form, choice: &'a wire::Choice) -> Option<&'a [u32]> {
    choice.prompt.as_ref().filter(|_| form.token_ids).map(|prompt| prompt.token_ids.as_slice())
}
