//! An answer as one `chat.completion` or `text_completion`.

use std::borrow::Cow;

use inferry_schemas::{self as wire, Answer};

use super::Form;
use super::body::{Body, Choice, Head, Message, ToolCall};
use super::logprobs::{Columns, Logprobs, Offsets};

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
        warnings: form.all_warnings(&answer.warnings),
        continuations: form.continuations,
    }
}

fn choice<'a>(form: &Form, choice: &'a wire::Choice) -> Choice<'a> {
    let matched_stop = choice.matched_stop.as_ref();
    let shared = Choice {
        index: choice.index,
        finish_reason: choice.finish_reason,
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
        return Choice { message: Some(message(choice)), logprobs, ..shared };
    }
    let text = match &choice.prompt {
        Some(prompt) => Cow::Owned(format!("{}{}", prompt.text, choice.text)),
        None => Cow::Borrowed(choice.text.as_str()),
    };
    Choice {
        text: Some(text),
        logprobs: form.logprobs.then(|| Logprobs::Completion(columns(choice))),
        prompt_token_ids: prompt_ids(form, choice),
        ..shared
    }
}

fn message(choice: &wire::Choice) -> Message<'_> {
    let only_calls = choice.text.is_empty() && !choice.tool_calls.is_empty();
    Message {
        role: Some("assistant"),
        content: Some((!only_calls).then_some(&choice.text)),
        refusal: Some(()),
        reasoning_content: &choice.reasoning,
        tool_calls: choice.tool_calls.iter().map(ToolCall::whole).collect(),
    }
}

fn columns(choice: &wire::Choice) -> Columns<'_> {
    let (mut columns, mut offsets) = (Columns::default(), Offsets::default());
    if let Some(prompt) = &choice.prompt {
        columns.add_prompt(prompt, &mut offsets);
    }
    columns.add_sampled(&choice.logprobs, &mut offsets);
    columns
}

fn prompt_ids<'a>(form: &Form, choice: &'a wire::Choice) -> Option<&'a [u32]> {
    choice.prompt.as_ref().filter(|_| form.token_ids).map(|prompt| prompt.token_ids.as_slice())
}
