//! The job's prompts as token ids, each with the room that it leaves.

use std::fmt::Display;
use std::ops::Range;

use inferry_schemas::{ErrorKind, Job, JobError, JobKind, PromptItem};

use super::check::{either, invalid, whole_in};
use super::limits::{MAX_CHOICES, MAX_PROMPTS};
use super::truncation::Truncation;
use crate::model::Model;
use crate::output::Rules;
use crate::plan::Prompt;

const DEFAULT_COMPLETION_TOKENS: u32 = 16;

pub(super) enum Source<'a> {
    Rendered(String),
    Text(&'a str),
    Ids(&'a [u32]),
}

impl Source<'_> {
    /// In bytes, or in ids.
    pub fn len(&self) -> usize {
        match self {
            Self::Rendered(text) => text.len(),
            Self::Text(text) => text.len(),
            Self::Ids(ids) => ids.len(),
        }
    }

    pub fn part(&self, range: Range<usize>) -> Source<'_> {
        let within =
            |text: &str| text.floor_char_boundary(range.start)..text.floor_char_boundary(range.end);
        match self {
            Self::Rendered(text) => Source::Rendered(text[within(text)].to_owned()),
            Self::Text(text) => Source::Text(&text[within(text)]),
            Self::Ids(ids) => Source::Ids(&ids[range]),
        }
    }
}

pub(super) fn prompts(
    model: &Model,
    job: &Job,
    max_tokens: u32,
    rules: &Rules,
    samples: u32,
    rendered: Option<String>,
) -> Result<Vec<Prompt>, JobError> {
    let (field, sources) = match rendered {
        Some(chat) => ("messages", vec![Source::Rendered(chat)]),
        None if rules.vectors.is_some() => ("input", sources(job.input.as_ref())),
        None => ("prompt", completion_sources(job, samples)?),
    };
    let truncation = Truncation::of(model, job)?;
    let count = sources.len();
    let mut prompts = Vec::with_capacity(count);
    for (at, source) in sources.into_iter().enumerate() {
        let name = prompt_name(field, at, count);
        let (ids, is_cut) = match truncation {
            Some(truncation) => truncation.ids(model, &source),
            None => {
                check_length(model, &source, field, &name)?;
                ids(model, &source).map(|ids| (ids, false))
            }
        }
        .map_err(|problem| invalid(field, format!("{name} {problem}")))?;
        let room = room(model, ids.len(), rules.min_tokens, field, &name)?;
        let text = match source {
            Source::Text(text) if rules.echo && !is_cut => Some(text.to_owned()),
            _ => None,
        };
        prompts.push(Prompt { field, ids: ids.into(), text, max_tokens: max_tokens.min(room) });
    }
    Ok(prompts)
}

/// How an error speaks of one of a field's prompts.
pub(crate) fn prompt_name(field: &str, at: usize, count: usize) -> String {
    match (field, count) {
        ("input", _) => format!("input {at}"),
        (_, 1) => "the prompt".to_owned(),
        _ => format!("prompt {at}"),
    }
}

pub(super) fn max_tokens(job: &Job, kind: JobKind, min_tokens: u32) -> Result<u32, JobError> {
    let (field, asked) = either(
        ("max_tokens", job.max_tokens),
        ("max_completion_tokens", job.max_completion_tokens),
    )?;
    let may_score = job.echo == Some(true) || job.prompt_logprobs.is_some();
    if asked == Some(0) && !may_score {
        return Err(invalid(field, "must be 1 or more; 0 goes with `echo` or `prompt_logprobs`"));
    }
    let default = match kind {
        JobKind::Chat => u32::MAX,
        JobKind::Completion => DEFAULT_COMPLETION_TOKENS,
        // A vector is one step's work.
        JobKind::Embedding => 1,
    };
    let max_tokens = whole_in(field, asked, u32::from(!may_score)..=u32::MAX)?.unwrap_or(default);
    if min_tokens > max_tokens {
        let problem = format!("must be at most {field}, {max_tokens}, not {min_tokens}");
        return Err(invalid("min_tokens", problem));
    }
    Ok(max_tokens)
}

fn sources(given: Option<&inferry_schemas::Prompt>) -> Vec<Source<'_>> {
    let items = given.into_iter().flat_map(|prompt| prompt.as_slice());
    items
        .map(|item| match item {
            PromptItem::Text(text) => Source::Text(text),
            PromptItem::TokenIds(ids) => Source::Ids(ids),
            _ => Source::Ids(&[]),
        })
        .collect()
}

fn completion_sources(job: &Job, samples: u32) -> Result<Vec<Source<'_>>, JobError> {
    let sources = sources(job.prompt.as_ref());
    match sources.len() {
        0 => Err(invalid("prompt", "a completion needs a string, token ids, or a list of either")),
        count if count > MAX_PROMPTS => Err(invalid(
            "prompt",
            format!("a job takes at most {MAX_PROMPTS} prompts, not {count}"),
        )),
        count if count * samples as usize > MAX_CHOICES => {
            let problem =
                format!("prompts × n may be {MAX_CHOICES} at most, not {count} × {samples}");
            Err(invalid("n", problem))
        }
        _ => Ok(sources),
    }
}

/// Refuses what is far too long, before all of it is tokenized or copied.
fn check_length(model: &Model, source: &Source, field: &str, name: &str) -> Result<(), JobError> {
    let context = model.context_length() as usize;
    let text = match source {
        Source::Rendered(text) => text.as_str(),
        Source::Text(text) => text,
        Source::Ids(ids) => return room(model, ids.len(), 0, field, name).map(drop),
    };
    if model.tokenizer.is_far_over(text, context) {
        return Err(too_long(
            model.context_length(),
            field,
            name,
            format_args!("over {context}"),
            no_room(model),
        ));
    }
    Ok(())
}

pub(super) fn ids(model: &Model, source: &Source) -> Result<Vec<u32>, String> {
    let mut ids = match source {
        Source::Rendered(text) => encode(model, text)?,
        Source::Text("") => Vec::new(),
        Source::Text(text) => encode(model, text)?,
        Source::Ids(ids) => ids.to_vec(),
    };
    // WordPiece makes no token of white space, and a document's chunk may be just that.
    let is_blank_input = model.pooling().is_some() && source.len() > 0;
    if (!ids.is_empty() || is_blank_input) && matches!(source, Source::Text(_)) {
        model.add_special_tokens(&mut ids);
    }
    if ids.is_empty() {
        return Err("is empty, and needs at least one token".to_owned());
    }
    model.vocabulary.check_given(&ids).map_err(|problem| format!("can't be used: {problem}"))?;
    Ok(ids)
}

pub(super) fn encode(model: &Model, text: &str) -> Result<Vec<u32>, String> {
    match model.vocabulary.unspellable(text) {
        Some(character) => {
            Err(format!("the model has no token for U+{:04X}, so remove it", u32::from(character)))
        }
        None => model.tokenizer.encode(text),
    }
    .map_err(|cause| format!("can't be tokenized: {cause}"))
}

fn no_room(model: &Model) -> &'static str {
    match model.pooling() {
        Some(_) => "split it, or set truncate_prompt_tokens to -1",
        None => "it must leave room for at least one more",
    }
}

/// How many steps the context has room for after the prompt.
fn room(
    model: &Model,
    length: usize,
    min_tokens: u32,
    field: &str,
    name: &str,
) -> Result<u32, JobError> {
    let length = u32::try_from(length).unwrap_or(u32::MAX);
    let room = model.longest_prompt().saturating_add(1).saturating_sub(length);
    let (field, problem) = match room {
        0 => (field, no_room(model).to_owned()),
        _ if room < min_tokens => ("min_tokens", format!("at most {room} fit, not {min_tokens}")),
        _ => return Ok(room),
    };
    Err(too_long(model.context_length(), field, name, length, &problem))
}

/// Gateways read the two numbers out of these words, from workers of any version.
pub(crate) fn too_long(
    context: u32,
    field: &str,
    name: &str,
    length: impl Display,
    problem: &str,
) -> JobError {
    let message =
        format!("{field}: {name} has {length} tokens and the context holds {context}: {problem}");
    JobError::new(ErrorKind::ContextExceeded, message).with_param(field)
}
