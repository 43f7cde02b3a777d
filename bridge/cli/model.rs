//! The flags that describe a worker's model, and the model that they make.

use std::path::PathBuf;

use anyhow::Context;
use clap::builder::NonEmptyStringValueParser;
use inferry_engine::Expectation;
use inferry_generation::{Capabilities, EngineInfo};
use inferry_text::{FILE_NAMES, Files, Model, ModelOptions};

use crate::parsers::Parsers;

#[derive(clap::Args)]
pub struct ModelFlags {
    /// The name that jobs ask for [default: the engine's]
    #[arg(long, env = "INFERRY_MODEL", value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub model: Option<String>,
    /// Another name to serve the model under, which workers of other models may share. Repeatable
    #[arg(long, env = "INFERRY_ALIAS", value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    alias: Vec<String>,
    /// A folder with tokenizer.json, or a Hugging Face model id with any @REVISION [default: the engine's]
    #[arg(long, env = "INFERRY_TOKENIZER", value_name = "DIR|HUB_ID")]
    pub tokenizer: Option<String>,
    /// A Jinja file that replaces the model's chat template
    #[arg(long, env = "INFERRY_CHAT_TEMPLATE", value_name = "FILE")]
    chat_template: Option<PathBuf>,
    #[command(flatten)]
    parsers: Parsers,
    /// A label for the model's weights, which goes into the fingerprint [default: the engine's]
    #[arg(long, env = "INFERRY_REVISION", value_name = "LABEL")]
    revision: Option<String>,
}

/// Stands in for an engine, to try a model's files without one.
pub fn no_engine() -> EngineInfo {
    EngineInfo {
        model: Some("unknown".into()),
        tokenizer: None,
        context_length: 1 << 20,
        vocab_size: None,
        eos_token_ids: Vec::new(),
        weights: Default::default(),
        capabilities: Capabilities::full("the engine"),
    }
}

impl ModelFlags {
    pub fn template(&self) -> anyhow::Result<Option<String>> {
        let read = |path| {
            std::fs::read_to_string(path)
                .with_context(|| format!("--chat-template {path:?} must name a readable text file"))
        };
        self.chat_template.as_ref().map(read).transpose()
    }

    pub async fn named_files(&self) -> anyhow::Result<Option<Files>> {
        let Some(source) = &self.tokenizer else { return Ok(None) };
        Ok(Some(inferry_files::from_source(source, &FILE_NAMES).await.context("--tokenizer")?))
    }

    pub fn load(
        &self,
        files: &Files,
        chat_template: Option<String>,
        engine: EngineInfo,
    ) -> anyhow::Result<Model> {
        let name = self.model.clone().or(engine.model.clone());
        let options = ModelOptions {
            name: name.context("the engine names no model: set --model")?,
            aliases: self.alias.clone(),
            revision: self.revision.clone(),
            chat_template,
            tool_parser: self.parsers.tool_parser.clone(),
            reasoning_parser: self.parsers.reasoning_parser.clone(),
        };
        Model::load(files, options, engine).map_err(|error| {
            let advice = match (error.is_of_template(), &self.chat_template, &self.tokenizer) {
                (true, Some(path), _) => format!("can't use --chat-template {path:?}"),
                (true, None, _) => "can't use the model's template, so set --chat-template".into(),
                (false, _, Some(source)) => format!("can't use --tokenizer {source:?}"),
                (false, _, None) => "can't use the engine's tokenizer, so set --tokenizer".into(),
            };
            anyhow::Error::new(error).context(advice)
        })
    }

    pub fn expectation(&self, model: &Model) -> Expectation {
        Expectation {
            tokenizer_size: model.tokenizer_size(),
            same_name: self.model.is_none(),
            same_weights: self.revision.is_none(),
        }
    }
}
