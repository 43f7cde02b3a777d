//! A chat's prompt, how its answers are to be read, and the constraint that fits both.

use inferry_generation::Constraint;
use inferry_schemas::{Content, Job, JobError};
use serde_json::Value;

use super::check::{Warnings, invalid, unsupported};
use super::tools::{self, Tool, ToolChoice};
use crate::format::{Framing, Grammar, ToolFormat, bare_call, named};
use crate::model::Model;
use crate::output::StrictTools;
use crate::split::{Opening, Syntax, Types};
use crate::template::{Rendered, Rendering, Specials};

/// A constraint, and the job's field that asks for it.
type Constrained = Option<(&'static str, Constraint)>;

pub(super) struct Chat {
    pub prompt: Rendered,
    /// `None` if all of the output is text.
    pub syntax: Option<Syntax>,
    pub strict: StrictTools,
}

/// Renders the chat, and widens or sets `constraint` to suit the model's formats.
pub(super) fn chat(
    model: &Model,
    job: &Job,
    constraint: &mut Constrained,
    warnings: &mut Warnings,
) -> Result<Chat, JobError> {
    let tools = tools::tools(job)?;
    let (choice, allowed) = tools::choice(job, &tools)?;
    let is_forced = matches!(choice, ToolChoice::Required | ToolChoice::Named);
    if is_forced && let Some((field, _)) = constraint {
        let problem = format!("a job takes one constraint, and {field} has another");
        return Err(invalid("tool_choice", problem));
    }
    let is_limited = allowed.len() < tools.len();
    let strict = tools::strict(&tools, is_forced || is_limited || constraint.is_some())?;
    if job.add_generation_prompt == Some(true) && job.continue_final_message == Some(true) {
        let problem = "it opens a new turn, so it can't be combined with continue_final_message";
        return Err(invalid("add_generation_prompt", problem));
    }
    let prompt = render(model, job, job.add_generation_prompt != Some(false), warnings)?;

    let may_call = !tools.is_empty() && choice != ToolChoice::None;
    if may_call && model.chat.parsers.tools().is_none() {
        warnings.add(
            "`tools`: the model's format for calls is unknown, so a call that is not forced comes \
             back as text: start the worker with --tool-parser",
        );
    } else if may_call && model.chat.is_unconfirmed {
        warnings.add(
            "`tools`: the chat template leaves quotes or commas out of calls, so their format is a \
             guess: confirm it with the worker's --tool-parser",
        );
    }
    let fallback = is_forced.then_some(&named::HERMES);
    let format = model.chat.parsers.tools().or(fallback).filter(|_| may_call);
    let mut syntax = syntax(model, job, &prompt.text, format, &tools);
    syntax.recipients &= choice != ToolChoice::None;

    let is_plain = format.is_none() && !syntax.channels && syntax.framing.markers.is_empty();
    let may_think = syntax.reasoning.is_some()
        && !matches!(syntax.opening, Opening::Answering | Opening::MidAnswer);
    let own = constraint.as_ref();
    let capabilities = &model.engine.capabilities;
    let may_wrap = |own| {
        capabilities.structural_tags
            && (may_think || !is_plain)
            && (syntax.channels || is_bracketed(own))
    };
    if own.is_some_and(|(_, own)| !may_wrap(own)) {
        if format.is_some() {
            warnings.add("`tools`: none can be called, since the job's constraint leaves no room");
        }
        // The constraint holds from the first token, so that is where the answer starts.
        return Ok(Chat { prompt, syntax: None, strict });
    }

    if is_forced && !capabilities.structural_tags {
        let engine = &capabilities.engine;
        warnings.add(format!(
            "`tool_choice`: {engine} forces just one call, with no reasoning before it"
        ));
        *constraint = Some(("tool_choice", bare_call(&allowed)));
        let bare = Syntax {
            reasoning: None,
            channels: false,
            recipients: false,
            dialects: &[named::LLAMA],
            framing: Framing::default(),
            opening: Opening::Fresh,
            ..syntax
        };
        return Ok(Chat { prompt, syntax: Some(bare), strict });
    }
    if is_forced || own.is_some() {
        let (grammar, field) = (Grammar(&syntax), own.map_or("tool_choice", |(field, _)| field));
        // A model that does not know the format would not know when to stop.
        let parallel = job.parallel_tool_calls != Some(false)
            && choice != ToolChoice::Named
            && model.chat.parsers.tools().is_some();
        let answer = own.map(|(_, own)| grammar.answer(own));
        let calls = format.map(|format| grammar.calls(format, &allowed, parallel));
        let endings: Result<_, _> = answer.into_iter().chain(calls).collect();
        *constraint =
            Some((field, grammar.turn(endings.map_err(|problem| invalid(field, problem))?)));
        syntax.constrained = true;
        syntax.constrains_answer = !is_forced;
    } else if let Some(format) = format.filter(|_| !strict.is_empty() || is_limited) {
        // Without this, a strict call that is not valid is still found, and fails the job.
        let loose = Vec::from_iter(allowed.iter().map(|tool| tool.if_strict(format)));
        if takes_tag(model, job) {
            let tag = Grammar(&syntax).free_calls(format, &Vec::from_iter(&loose));
            *constraint = tag.map_err(|problem| invalid("tools", problem))?.map(|it| ("tools", it));
        }
        if is_limited && constraint.is_none() {
            warnings.add("`tool_choice`: here nothing keeps the model to the allowed tools");
        }
    }
    Ok(Chat { prompt, syntax: (!is_plain || syntax.reasoning.is_some()).then_some(syntax), strict })
}

fn takes_tag(model: &Model, job: &Job) -> bool {
    let capabilities = &model.engine.capabilities;
    (capabilities.constraints && capabilities.structural_tags)
        && (job.min_tokens.unwrap_or(0) == 0 && job.ignore_eos != Some(true))
}

pub(super) fn render(
    model: &Model,
    job: &Job,
    opens_turn: bool,
    warnings: &mut Warnings,
) -> Result<Rendered, JobError> {
    let problem = "the model has no chat template: send a completion, or start the worker with \
                   --chat-template";
    let templates =
        model.chat.templates.as_ref().ok_or_else(|| unsupported("messages", problem))?;
    let rendering = Rendering { opens_turn, specials: specials(model, job) };
    templates.for_job(job).render(job, rendering, warnings)
}

fn specials<'a>(model: &'a Model, job: &Job) -> Option<&'a Specials> {
    (job.trust_special_tokens != Some(true)).then_some(&model.chat.specials)
}

fn syntax(
    model: &Model,
    job: &Job,
    prompt: &str,
    format: Option<&'static ToolFormat>,
    tools: &[Tool],
) -> Syntax {
    let keys = |tool: &Tool| tool.parameters.map(Types::of_properties).unwrap_or_default();
    let tools = tools.iter().map(|tool| (tool.name.to_owned(), keys(tool))).collect();
    let mut syntax = Syntax::new(&model.chat.parsers, tools);
    match format {
        None => syntax.dialects = &[],
        Some(format) if model.chat.parsers.tools().is_none() => {
            syntax.dialects = std::slice::from_ref(format);
        }
        Some(_) => {}
    }
    // As it stands in the prompt.
    let continued = continued_text(job)
        .map(|text| specials(model, job).and_then(|it| it.broken(&text)).unwrap_or(text));
    syntax.opening = match syntax.channels {
        true => Opening::of_channels(prompt),
        false => Opening::of(prompt, continued.as_deref(), syntax.reasoning),
    };
    syntax.is_led = continued.is_none() && prompt.trim_end().ends_with(syntax.framing.lead);
    syntax
}

fn continued_text(job: &Job) -> Option<String> {
    let last =
        job.messages.as_ref()?.last().filter(|_| job.continue_final_message == Some(true))?;
    match last.content.as_ref()? {
        Content::Text(text) => Some(text.clone()),
        Content::Parts(parts) => {
            Some(parts.iter().filter_map(|part| part.get("text")?.as_str()).collect())
        }
        _ => None,
    }
}

/// Whether all that fits starts with a bracket, which tells it from reasoning and from a marker.
fn is_bracketed(constraint: &Constraint) -> bool {
    let Constraint::JsonSchema(schema) = constraint else {
        return *constraint == Constraint::JsonObject;
    };
    let Ok(schema @ Value::Object(root)) = &serde_json::from_str(schema) else { return false };
    Types::of(schema, root).are_containers()
}
