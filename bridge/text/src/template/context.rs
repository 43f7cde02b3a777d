//! The variables that a template sees, besides the messages.

use inferry_schemas::{Job, JobError};
use minijinja::Value;
use serde_json::json;

use super::specials::as_text;
use super::{ChatTemplate, Context, Specials};
use crate::validate::{Warnings, invalid};

/// Variables that the job's own fields decide, so `chat_template_kwargs` may not.
const RESERVED: [&str; 4] =
    ["messages", "tools", "add_generation_prompt", "continue_final_message"];

impl ChatTemplate {
    pub(super) fn usual_variables<'a>(&self) -> Context<'a> {
        // transformers always defines these, and templates test the first two against `none`.
        let defined = [
            ("tools", Value::from(())),
            ("documents", ().into()),
            ("add_generation_prompt", false.into()),
        ];
        let constants = self.constants.iter().map(|(name, text)| (*name, text.as_str().into()));
        defined.into_iter().chain(constants).collect()
    }

    pub(super) fn variables_of<'a>(
        &self,
        job: &'a Job,
        specials: Option<&Specials>,
        warnings: &mut Warnings,
    ) -> Result<Context<'a>, JobError> {
        let mut context = self.usual_variables();
        if let Some(tools) = tools_of(job) {
            if !self.variables.contains("tools") {
                warnings.add("`tools` are ignored by the model's chat template");
            }
            context.insert("tools", tools.iter().map(|tool| as_text(tool, specials)).collect());
        }
        for (name, value) in job.chat_template_kwargs.iter().flatten() {
            if RESERVED.contains(&name.as_str()) {
                let problem = format!("it can't set `{name}`, which the job's own fields decide");
                return Err(invalid("chat_template_kwargs", problem));
            }
            context.insert(name, as_text(value, specials));
        }
        if let Some(effort) = &job.reasoning_effort {
            let broken = specials.and_then(|specials| specials.broken(effort));
            if !self.efforts.apply(broken.as_ref().unwrap_or(effort), &mut context) {
                warnings
                    .add("`reasoning_effort`: its level is ignored by the model's chat template");
            }
        }
        Ok(context)
    }
}

pub(super) fn tools_of(job: &Job) -> Option<&[serde_json::Value]> {
    job.tools.as_deref().filter(|tools| !tools.is_empty())
}

/// Some templates fail without what OpenAI lets a tool leave out. `None` if nothing is left out.
pub(super) fn with_optional_fields(job: &Job, specials: Option<&Specials>) -> Option<Value> {
    let tools = tools_of(job)?;
    let mut filled = tools.to_vec();
    for function in filled.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut()) {
        let no_parameters = json!({"type": "object", "properties": {}});
        for (key, empty) in [("description", json!("")), ("parameters", no_parameters)] {
            if function.get(key).is_none_or(serde_json::Value::is_null) {
                function.insert(key.to_owned(), empty);
            }
        }
    }
    (filled != tools).then(|| as_text(&filled.into(), specials))
}
