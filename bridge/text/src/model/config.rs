use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Files, LoadError, TOKENIZER_FILES, TOOL_TEMPLATE_FILE, ranks};
use crate::validate::{Knobs, KnobsAsked};

/// The names under which a chat template finds special tokens.
const SPECIAL_TOKEN_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// What the optional files beside `tokenizer.json` say.
pub(super) struct Config {
    pub special_tokens: BTreeMap<&'static str, String>,
    pub chat_template: Option<String>,
    /// Takes the place of `chat_template` for a job with tools.
    pub tool_template: Option<String>,
    pub eos_ids: Vec<u32>,
    pub vocab_size: Option<u32>,
    pub defaults: Knobs,
    pub model_type: String,
    /// A family's text models share the template of those that see.
    pub is_text_only: bool,
    /// For a tokenizer's file that does not name them.
    added_tokens: Value,
}

impl Config {
    pub fn read(files: &Files) -> Result<Self, LoadError> {
        let tokenizer = json(files, "tokenizer_config.json")?;
        let token_map = json(files, "special_tokens_map.json")?;
        let generation = json(files, "generation_config.json")?;
        let model = json(files, "config.json")?;

        // A `tekken.json` may come with no other file.
        let [usual, _, tekken] = TOKENIZER_FILES.map(|name| files.contains_key(name));
        let implied = serde_json::json!({"bos_token": "<s>", "eos_token": "</s>"});
        let token_map = if token_map.is_null() && tekken && !usual { implied } else { token_map };
        let special_tokens = SPECIAL_TOKEN_NAMES
            .into_iter()
            .filter_map(|name| {
                let text = token_text(&tokenizer[name]).or(token_text(&token_map[name]))?;
                Some((name, text.to_owned()))
            })
            .collect();

        let legacy = json(files, "chat_template.json")?;
        let named = |name| named_template(&tokenizer, name).or(named_template(&legacy, name));
        let file = |name| files.get(name).map(|bytes| text(bytes, name).map(str::to_owned));
        let tool_file = file(TOOL_TEMPLATE_FILE).transpose()?;
        let (chat_template, tool_template) = match file("chat_template.jinja").transpose()? {
            Some(template) => (Some(template), tool_file),
            None => (named("default"), tool_file.or(named("tool_use"))),
        };

        let eos_ids = [&generation, &model, &model["text_config"]]
            .into_iter()
            .flat_map(|config| one_or_many(&config["eos_token_id"]))
            .filter_map(|id| u32::try_from(id.as_u64()?).ok())
            .collect();

        let vocab_size = [&model, &model["text_config"]]
            .into_iter()
            .find_map(|config| u32::try_from(config["vocab_size"].as_u64()?).ok());

        let unusable = |problem| LoadError::new("generation_config.json", problem);
        let asked = Option::<KnobsAsked>::deserialize(&generation)
            .map_err(|error| unusable(error.to_string()))?
            .unwrap_or_default();
        let defaults = asked.over(Knobs::OPENAI).map_err(|error| unusable(error.message))?;

        let settings = model.to_string();
        let mentions = |word: &&str| settings.contains(word);
        Ok(Self {
            special_tokens,
            chat_template,
            tool_template,
            eos_ids,
            vocab_size,
            defaults,
            model_type: model["model_type"].as_str().unwrap_or_default().to_owned(),
            is_text_only: !model.is_null() && !["vision", "visual", "image"].iter().any(mentions),
            added_tokens: tokenizer["added_tokens_decoder"].clone(),
        })
    }

    /// The model's tokenizer as a `tokenizer.json`, and its version if it is Mistral's.
    pub fn tokenizer<'a>(
        &self,
        files: &'a Files,
    ) -> Result<(Cow<'a, [u8]>, Option<String>), LoadError> {
        let [usual, tiktoken, tekken] = TOKENIZER_FILES;
        if let Some(json) = files.get(usual) {
            Ok((json.into(), None))
        } else if let Some(file) = files.get(tiktoken) {
            let json = ranks::from_tiktoken(text(file, tiktoken)?, &self.added_tokens);
            Ok((json.map_err(|problem| LoadError::new(tiktoken, problem))?.into(), None))
        } else if let Some(file) = files.get(tekken) {
            let (json, version) =
                ranks::from_tekken(text(file, tekken)?).map_err(|it| LoadError::new(tekken, it))?;
            Ok((json.into(), Some(version)))
        } else {
            let problem = format!(
                "not found, nor {tiktoken} or {tekken}; transformers' `save_pretrained` writes it"
            );
            Err(LoadError::new(usual, problem))
        }
    }
}

fn text<'a>(bytes: &'a [u8], name: &'static str) -> Result<&'a str, LoadError> {
    let text = str::from_utf8(bytes).map_err(|error| LoadError::new(name, error))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

/// Null for a file that is absent.
fn json(files: &Files, name: &'static str) -> Result<Value, LoadError> {
    let Some(bytes) = files.get(name) else { return Ok(Value::Null) };
    let text = text(bytes, name)?;
    serde_json::from_str(text).or_else(|error| {
        // Python writes these where JSON has no number, and some real config.json files hold one.
        let mended = text.replace("-Infinity", "null").replace("Infinity", "null");
        serde_json::from_str(&mended).map_err(|_| LoadError::new(name, error))
    })
}

fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// `chat_template` is a template, or a list of named ones.
fn named_template(config: &Value, name: &str) -> Option<String> {
    let template = match &config["chat_template"] {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == name)?["template"],
        Value::Object(named) => named.get(name)?,
        only => Some(only).filter(|_| name == "default")?,
    };
    template.as_str().map(str::to_owned)
}
