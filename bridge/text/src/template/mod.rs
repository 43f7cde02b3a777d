//! Chats to prompts, through the model's own Jinja template.

mod bounds;
mod continued;
mod fallback;
mod habits;
mod history;
mod messages;
mod python;
mod repr;
mod tojson;

use std::collections::{BTreeMap, HashSet};

use inferry_schemas::{Job, JobError};
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::json;

use crate::format::{Ids, ToolFormat};
use crate::model::LoadError;
use crate::validate::{Warnings, invalid};
use bounds::{BoundedPrompt, FUEL, SAMPLE_FUEL, too_long};
use continued::{cut_at_end_of_message, mark_end_of_message};
use habits::Habits;

const NAME: &str = "chat_template";
/// Variables that the job's own fields decide, so `chat_template_kwargs` may not.
const RESERVED: [&str; 4] =
    ["messages", "tools", "add_generation_prompt", "continue_final_message"];

type Context<'a> = BTreeMap<&'a str, Value>;
type SpecialTokens = BTreeMap<&'static str, String>;

/// A model's template, and the one named `tool_use` if it has that too.
pub(crate) struct Templates {
    usual: ChatTemplate,
    for_tools: Option<ChatTemplate>,
    evidence: String,
}

impl Templates {
    pub fn new(
        usual: Option<&str>,
        for_tools: Option<&str>,
        special_tokens: &SpecialTokens,
    ) -> Result<Option<Self>, LoadError> {
        let Some(source) = usual.or(for_tools) else { return Ok(None) };
        let mut evidence = String::new();
        let mut compile = |source| {
            let template = ChatTemplate::new(source, special_tokens.clone())?;
            evidence.extend([source, &template.habits.sample_calls]);
            Ok::<_, LoadError>(template)
        };
        let (usual, for_tools) = (compile(source)?, for_tools.map(compile).transpose()?);
        Ok(Some(Self { usual, for_tools, evidence }))
    }

    /// The text in which to look for the model's formats.
    pub fn evidence(&self) -> &str {
        &self.evidence
    }

    pub fn for_job(&self, job: &Job) -> &ChatTemplate {
        self.for_tools.as_ref().filter(|_| tools_of(job).is_some()).unwrap_or(&self.usual)
    }
}

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    special_tokens: SpecialTokens,
    variables: HashSet<String>,
    habits: Habits,
}

impl ChatTemplate {
    fn new(source: &str, special_tokens: SpecialTokens) -> Result<Self, LoadError> {
        let broken = |error| LoadError::new(LoadError::TEMPLATE, error);
        let environment = python::environment(NAME, source).map_err(broken)?;
        let variables = environment.get_template(NAME).map_err(broken)?.undeclared_variables(false);
        let mut template =
            Self { environment, special_tokens, variables, habits: Habits::default() };
        template.environment.set_fuel(Some(SAMPLE_FUEL));
        template.habits = Habits::of(source, |messages| {
            let mut context = template.usual_variables();
            context.insert("messages", Value::from(Serde(messages)));
            template.run(context).ok()
        });
        template.environment.set_fuel(Some(FUEL));
        Ok(template)
    }

    pub fn render(
        &self,
        job: &Job,
        calls: Option<&ToolFormat>,
        opens_turn: bool,
        warnings: &mut Warnings,
    ) -> Result<String, JobError> {
        let continues = job.continue_final_message == Some(true);
        let given = job.messages.as_deref().unwrap_or_default();
        let mut messages = messages::normalize(given, &self.habits, warnings)?;
        if calls.is_some_and(|format| format.ids == Ids::Numbered) {
            history::number_calls(&mut messages);
        }
        if continues && let Some(content) = messages.last_mut().and_then(|it| it.get_mut("content"))
        {
            mark_end_of_message(content);
        }

        let mut context = self.variables_of(job, warnings)?;
        // One by one, so that the chat is not held twice.
        context.insert("messages", messages.into_iter().map(|it| Value::from(Serde(it))).collect());
        context.insert("add_generation_prompt", Value::from(opens_turn && !continues));
        let prompt = (self.run(context.clone()))
            .or_else(|error| match tools_of(job).and_then(with_optional_fields) {
                Some(tools) if error.kind() != ErrorKind::OutOfFuel => {
                    context.insert("tools", Value::from(Serde(&tools)));
                    self.run(context)
                }
                _ => Err(error),
            })
            .map_err(|error| {
                let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
                invalid("messages", format!("the model's chat template refused them: {cause}"))
            })?;
        if continues { cut_at_end_of_message(&prompt) } else { Ok(prompt) }
    }

    fn run(&self, context: Context) -> Result<String, Error> {
        let mut prompt = BoundedPrompt(Vec::new());
        let template = self.environment.get_template(NAME)?;
        match template.render_captured_to(Value::from_pairs(context), &mut prompt) {
            Ok(_) => String::from_utf8(prompt.0).map_err(python::fault),
            Err(error) if error.kind() == ErrorKind::WriteFailure => Err(too_long()),
            Err(error) => Err(error),
        }
    }

    fn usual_variables<'a>(&self) -> Context<'a> {
        // transformers always defines these, and templates test the first two against `none`.
        let defined = [
            ("tools", Value::from(())),
            ("documents", ().into()),
            ("add_generation_prompt", false.into()),
        ];
        let tokens = self.special_tokens.iter().map(|(name, text)| (*name, text.as_str().into()));
        defined.into_iter().chain(tokens).collect()
    }

    fn variables_of<'a>(
        &self,
        job: &'a Job,
        warnings: &mut Warnings,
    ) -> Result<Context<'a>, JobError> {
        let mut context = self.usual_variables();
        if let Some(tools) = tools_of(job) {
            if !self.variables.contains("tools") {
                warnings.add("`tools` are ignored by the model's chat template");
            }
            context.insert("tools", Value::from(Serde(tools)));
        }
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

fn tools_of(job: &Job) -> Option<&[serde_json::Value]> {
    job.tools.as_deref().filter(|tools| !tools.is_empty())
}

/// Some templates fail without what OpenAI lets a tool leave out. `None` if nothing is left out.
fn with_optional_fields(tools: &[serde_json::Value]) -> Option<Vec<serde_json::Value>> {
    let mut filled = tools.to_vec();
    for function in filled.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut()) {
        let no_parameters = json!({"type": "object", "properties": {}});
        for (key, empty) in [("description", json!("")), ("parameters", no_parameters)] {
            if function.get(key).is_none_or(serde_json::Value::is_null) {
                function.insert(key.to_owned(), empty);
            }
        }
    }
    (filled != tools).then_some(filled)
}
