//! Chats to prompts, through the model's own Jinja template.

mod messages;
mod python;
mod tojson;

use std::collections::{BTreeMap, HashSet};

use inferry_schemas::{Job, JobError};
use minijinja::value::Serde;
use minijinja::{Environment, Value};

use crate::model::LoadError;
use crate::validate::{Warnings, invalid};

const NAME: &str = "chat_template";
/// Variables that the job's own fields decide, so `chat_template_kwargs` may not.
const RESERVED: [&str; 4] =
    ["messages", "tools", "add_generation_prompt", "continue_final_message"];
/// Marks where a continued message ends, to find that place in the rendered prompt.
const END_OF_MESSAGE: &str = "\u{e000}inferry-end-of-message\u{e000}";

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    special_tokens: BTreeMap<&'static str, String>,
    variables: HashSet<String>,
    knows_developer_role: bool,
}

impl ChatTemplate {
    pub fn new(
        source: &str,
        special_tokens: BTreeMap<&'static str, String>,
    ) -> Result<Self, LoadError> {
        let broken = |error| LoadError::new("the chat template", error);
        let environment = python::environment(NAME, source).map_err(broken)?;
        let variables = environment.get_template(NAME).map_err(broken)?.undeclared_variables(false);
        let knows_developer_role =
            ["'developer'", "\"developer\""].iter().any(|quoted| source.contains(quoted));
        Ok(Self { environment, special_tokens, variables, knows_developer_role })
    }

    pub fn render(&self, job: &Job, warnings: &mut Warnings) -> Result<String, JobError> {
        let continues = job.continue_final_message == Some(true);
        let given = job.messages.as_deref().unwrap_or_default();
        let mut messages = messages::normalize(given, self.knows_developer_role, warnings)?;
        if continues
            && let Some(last) = messages.last_mut()
            && let Some(serde_json::Value::String(content)) = last.get_mut("content")
        {
            content.extend([END_OF_MESSAGE, " "]);
        }

        let mut context = self.variables_of(job, warnings)?;
        context.insert("messages", Value::from(Serde(&messages)));
        context.insert("add_generation_prompt", Value::from(!continues));
        let prompt = (self.environment.get_template(NAME))
            .and_then(|template| template.render(Value::from_pairs(context)))
            .map_err(|error| {
                let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
                invalid("messages", format!("the model's chat template refused them: {cause}"))
            })?;
        if continues { cut_at_end_of_message(&prompt) } else { Ok(prompt) }
    }

    fn variables_of<'a>(
        &self,
        job: &'a Job,
        warnings: &mut Warnings,
    ) -> Result<BTreeMap<&'a str, Value>, JobError> {
        // transformers always defines these two, and templates test them against `none`.
        let mut context = BTreeMap::from([("tools", Value::from(())), ("documents", ().into())]);
        context
            .extend(self.special_tokens.iter().map(|(name, text)| (*name, text.as_str().into())));
        for (name, value) in job.chat_template_kwargs.iter().flatten() {
            if RESERVED.contains(&name.as_str()) {
                let problem = format!("it can't set `{name}`, which the job's own fields decide");
                return Err(invalid("chat_template_kwargs", problem));
            }
            context.insert(name, Value::from(Serde(value)));
        }
        if let Some(effort) = &job.reasoning_effort {
            if !self.variables.contains("reasoning_effort") {
                warnings.add("`reasoning_effort` is ignored by the model's chat template");
            }
            context.insert("reasoning_effort", effort.as_str().into());
        }
        Ok(context)
    }
}

fn cut_at_end_of_message(prompt: &str) -> Result<String, JobError> {
    let (before, after) = prompt.rsplit_once(END_OF_MESSAGE).ok_or_else(|| {
        invalid("continue_final_message", "the model's chat template leaves the last message out")
    })?;
    // A template that trimmed the space after the mark would have trimmed the message's too.
    Ok(if after.starts_with(' ') { before } else { before.trim_end() }.to_owned())
}
