//! Chats to prompts, through the model's own Jinja template.

mod bounds;
mod calls;
mod context;
mod continued;
mod effort;
mod features;
mod messages;
mod parts;
pub(crate) mod probe;
mod python;
mod repr;
mod roles;
mod sample;
mod specials;
mod tojson;

use std::collections::{BTreeMap, HashSet};

use inferry_schemas::{Job, JobError, Message};
use minijinja::{Environment, Error, ErrorKind, Value};

use crate::model::LoadError;
use crate::validate::{Warnings, invalid};
use bounds::{BoundedPrompt, FUEL, too_long};
use continued::{cut_at_end_of_message, mark_end_of_message};
use effort::Efforts;
use features::TemplateFeatures;
pub(crate) use parts::Place;
pub(crate) use specials::{Specials, breaker};

const NAME: &str = "chat_template";

type Context<'a> = BTreeMap<&'a str, Value>;
/// What the model's files give every render, such as `bos_token`.
pub(crate) type Constants = BTreeMap<&'static str, String>;

/// A model's template, and the one named `tool_use` if it has that too.
pub(crate) struct Templates {
    usual: ChatTemplate,
    for_tools: Option<ChatTemplate>,
}

impl Templates {
    pub fn new(
        usual: Option<&str>,
        for_tools: Option<&str>,
        constants: &Constants,
    ) -> Result<Option<Self>, LoadError> {
        let Some(source) = usual.or(for_tools) else { return Ok(None) };
        let compile = |source| ChatTemplate::new(source, constants.clone());
        Ok(Some(Self { usual: compile(source)?, for_tools: for_tools.map(compile).transpose()? }))
    }

    pub fn all(&self) -> impl Iterator<Item = &ChatTemplate> {
        [&self.usual].into_iter().chain(&self.for_tools)
    }

    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.all().map(|template| template.source.as_str())
    }

    pub fn for_tools(&self) -> &ChatTemplate {
        self.for_tools.as_ref().unwrap_or(&self.usual)
    }

    pub fn for_job(&self, job: &Job) -> &ChatTemplate {
        if context::tools_of(job).is_some() { self.for_tools() } else { &self.usual }
    }

    /// Once nothing more is to be learnt from them.
    pub fn end_sampling(&mut self) {
        for template in [&mut self.usual].into_iter().chain(&mut self.for_tools) {
            template.environment.set_fuel(Some(FUEL));
        }
    }
}

pub(crate) struct ChatTemplate {
    source: String,
    environment: Environment<'static>,
    constants: Constants,
    variables: HashSet<String>,
    sampling: sample::Sampling,
    /// It shows no content that is a plain string, as some of those for images.
    needs_parts: bool,
    pub features: TemplateFeatures,
    efforts: Efforts,
}

/// How a job's chat is to be rendered.
#[derive(Clone, Copy)]
pub(crate) struct Rendering<'a> {
    pub opens_turn: bool,
    /// The spellings that must stay text.
    pub specials: Option<&'a Specials>,
}

pub(crate) struct Rendered {
    pub text: String,
    /// In the order that the template got them.
    pub images: Vec<Place>,
}

impl ChatTemplate {
    fn new(source: &str, constants: Constants) -> Result<Self, LoadError> {
        let broken = |error| LoadError::new(LoadError::TEMPLATE, cause(&error));
        let environment = python::environment(NAME, source).map_err(broken)?;
        let mut template = Self {
            source: source.to_owned(),
            variables: environment.get_template(NAME).map_err(broken)?.undeclared_variables(false),
            environment,
            constants,
            sampling: sample::Sampling::default(),
            needs_parts: false,
            features: TemplateFeatures::default(),
            efforts: Efforts::default(),
        };
        template.find_features();
        Ok(template)
    }

    pub fn render(
        &self,
        job: &Job,
        rendering: Rendering,
        warnings: &mut Warnings,
    ) -> Result<Rendered, JobError> {
        let continues = job.continue_final_message == Some(true);
        let given = job.messages.as_deref().unwrap_or_default();
        let (turns, images) = self.turns(given, continues, rendering.specials, warnings)?;
        let mut context = self.variables_of(job, rendering.specials, warnings)?;
        context.insert("messages", turns);
        context.insert("add_generation_prompt", Value::from(rendering.opens_turn && !continues));

        let mut outcome = self.run(context.clone());
        if outcome.as_ref().is_err_and(|error| !bounds::is_runaway(error))
            && let Some(tools) = context::with_optional_fields(job, rendering.specials)
        {
            context.insert("tools", tools);
            outcome = self.run(context.clone());
        }
        let error = match outcome {
            Ok(text) if continues => {
                return Ok(Rendered { text: cut_at_end_of_message(&text)?, images });
            }
            Ok(text) => return Ok(Rendered { text, images }),
            Err(error) => error,
        };
        // The message at fault is the last of the shortest chat that fails in the same way.
        let counts = Vec::from_iter((1..given.len()).filter(|_| !bounds::is_runaway(&error)));
        let is_same = |other: Error| cause(&other) == cause(&error);
        let at = counts.partition_point(|&count| {
            let turns = self.turns(&given[..count], false, rendering.specials, warnings);
            context.insert("messages", turns.unwrap_or_default().0);
            !self.run(context.clone()).is_err_and(is_same)
        });
        let what = if bounds::is_runaway(&error) { "them".into() } else { format!("message {at}") };
        let cause = cause(&error).replace(breaker(), "");
        Err(invalid("messages", format!("the model's chat template refused {what}: {cause}")))
    }

    fn turns(
        &self,
        given: &[Message],
        continues: bool,
        specials: Option<&Specials>,
        warnings: &mut Warnings,
    ) -> Result<(Value, Vec<Place>), JobError> {
        let turns = messages::fit(given, &self.features, warnings)?;
        let (last, images) = (turns.len().saturating_sub(1), parts::images_in(&turns));
        let finish = |(at, turn): (usize, messages::Turn)| {
            let mut turn = serde_json::Value::from(turn);
            if continues && at == last {
                mark_end_of_message(&mut turn["content"]);
            }
            if self.needs_parts {
                parts::wrap(&mut turn["content"]);
            }
            specials::as_text(&turn, specials)
        };
        // One by one, so that the chat is not held twice.
        Ok((turns.into_iter().enumerate().map(finish).collect(), images))
    }

    fn run(&self, context: Context) -> Result<String, Error> {
        let mut prompt = BoundedPrompt::new();
        let template = self.environment.get_template(NAME)?;
        match template.render_captured_to(Value::from_pairs(context), &mut prompt) {
            Ok(_) => String::from_utf8(prompt.0).map_err(python::fault),
            Err(error) if error.kind() == ErrorKind::WriteFailure => Err(too_long()),
            Err(error) => Err(error),
        }
    }
}

/// What went wrong, in a user's words, and on which line.
fn cause(error: &Error) -> String {
    let words = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => bounds::ENDLESS.to_owned(),
        (_, Some(detail)) => detail.to_owned(),
        (kind, None) => kind.to_string(),
    };
    match error.line() {
        Some(line) => format!("{words} (line {line})"),
        None => words,
    }
}
