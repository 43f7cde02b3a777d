//! The tokenizer and the chat template.

use std::sync::Arc;
use std::time::Duration;

use inferry_engine::Connected;
use inferry_schemas::{Job, JobKind, Message};
use inferry_text::{LoadError, Model};
use serde_json::json;

use super::{Report, within};
use crate::engines::tokenizer_files;
use crate::model::{ModelFlags, no_engine};

const TIMEOUT: Duration = Duration::from_secs(120);

pub async fn check(
    flags: &ModelFlags,
    engines: Option<&Connected>,
    report: &mut Report,
) -> Option<Model> {
    let fetch = async {
        match (flags.named_files().await?, engines) {
            (None, Some(engines)) => tokenizer_files(engines).await.map(Some),
            (files, _) => Ok(files),
        }
    };
    let files = within(TIMEOUT, "set --tokenizer to a folder", fetch).await;
    if matches!(files, Ok(None)) {
        report.skip("tokenizer", "it needs an engine, or --tokenizer");
    }
    let files = report.need("tokenizer", files).flatten();
    let template = report.need("template", flags.template());
    let (files, template) = (files?, template?);

    let info = engines.map_or_else(no_engine, |engines| engines.info.clone());
    let loaded = flags.load(&files, template, info);
    let cause = loaded.as_ref().err().and_then(anyhow::Error::downcast_ref::<LoadError>);
    let part = if cause.is_some_and(LoadError::is_of_template) { "template" } else { "tokenizer" };
    let model = Arc::new(report.need(part, loaded)?);
    let source = flags.tokenizer.as_deref().unwrap_or("the engine");
    report.pass("tokenizer", format!("{} ids, from {source}", model.tokenizer_size()));
    let renders = check_template(&model, report);
    Arc::into_inner(model).filter(|_| renders)
}

fn check_template(model: &Arc<Model>, report: &mut Report) -> bool {
    if model.pooling().is_some() {
        report.skip("template", "the model embeds, and needs none");
        return true;
    } else if !model.has_chat_template() {
        report.warn("template", "the model has none, so chat jobs need --chat-template");
        return true;
    }
    let mut job = Job::chat([Message::user("Hello.")]);
    if let Err(error) = model.plan(JobKind::Chat, &job) {
        report.fail("template", format!("{}: mend it, or set --chat-template", error.message));
        return false;
    }
    let (tools, reasoning) = (model.tool_parser(), model.reasoning_parser());
    let parsers = format!("the tool parser is {tools}, and the reasoning parser {reasoning}");
    report.pass("template", format!("it renders a chat; {parsers}"));
    model.describe_formats().into_iter().for_each(|line| report.pass("format", line));
    model.template_warnings().iter().for_each(|warning| report.warn("template", warning));

    let parameters = json!({"type": "object", "properties": {}});
    let function = json!({"name": "now", "description": "The time", "parameters": parameters});
    job.tools = Some(vec![json!({"type": "function", "function": function})]);
    let trouble = match model.plan(JobKind::Chat, &job) {
        Ok(plan) => plan.warnings().first().cloned(),
        Err(error) => Some(error.message),
    };
    if let Some(trouble) = trouble {
        let advice = "if the model can call tools, set --chat-template or --tool-parser";
        report.warn("template", format!("{trouble}: {advice}"));
    }
    true
}
