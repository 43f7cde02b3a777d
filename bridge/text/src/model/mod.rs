//! What a worker knows about its model, read once at start.

mod builtin;
mod chat;
mod config;
mod ranks;
mod spelling;
mod tokenizer;
mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};

use inferry_generation::{Capabilities, EngineInfo, Pooling, Weights};
use inferry_schemas::TokenizerInfo;
use sha2::{Digest, Sha256};

use crate::format::harmony;
use crate::guide::Grammars;
use crate::validate::Knobs;
use chat::{Chat, ChatFiles};
use config::Config;
pub(crate) use tokenizer::Tokenizer;
pub(crate) use vocabulary::{Piece, Vocabulary};

const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";

/// A model needs one of these, and the first that it has is read.
pub const TOKENIZER_FILES: [&str; 3] = ["tokenizer.json", "tiktoken.model", "tekken.json"];

/// The files that [`Model::load`] reads.
pub const FILE_NAMES: [&str; 12] = [
    TOKENIZER_FILES[0],
    TOKENIZER_FILES[1],
    TOKENIZER_FILES[2],
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE_FILE,
    "generation_config.json",
    "config.json",
    builtin::DEEPSEEK_SCRIPTS[0],
    builtin::DEEPSEEK_SCRIPTS[1],
];

/// File contents by name.
pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Debug, thiserror::Error)]
#[error("{file}: {problem}")]
pub struct LoadError {
    file: &'static str,
    problem: String,
}

impl LoadError {
    pub(crate) const TEMPLATE: &str = "the chat template";

    pub fn is_of_template(&self) -> bool {
        self.file == Self::TEMPLATE
    }

    pub(crate) fn new(file: &'static str, problem: impl ToString) -> Self {
        Self { file, problem: problem.to_string() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    pub name: String,
    /// Other names that jobs may ask for.
    pub aliases: Vec<String>,
    /// Tells two sets of weights apart in the fingerprint. By default, what the engine says of them.
    pub revision: Option<String>,
    /// Replaces the template in the model's files.
    pub chat_template: Option<String>,
    /// One of [`tool_parser_names`](crate::tool_parser_names). By default, the template tells.
    pub tool_parser: Option<String>,
    /// One of [`reasoning_parser_names`](crate::reasoning_parser_names). The same default.
    pub reasoning_parser: Option<String>,
}

pub struct Model {
    name: String,
    aliases: Vec<String>,
    fingerprint: String,
    /// What a worker of release 0.1 would have, whose answers go on here. It names no checkpoint.
    pub(crate) older_fingerprint: String,
    pub(crate) engine: EngineInfo,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) tokenizer_info: TokenizerInfo,
    pub(crate) vocabulary: Vocabulary,
    pub(crate) chat: Chat,
    /// An image's placeholder, if the template writes one.
    pub(crate) image_id: Option<u32>,
    is_text_only: bool,
    pub(crate) logits_size: Option<u32>,
    pub(crate) eos_ids: BTreeSet<u32>,
    pub(crate) defaults: Knobs,
    pub(crate) grammars: Grammars,
}

impl Model {
    pub fn load(
        files: &Files,
        options: ModelOptions,
        engine: EngineInfo,
    ) -> Result<Self, LoadError> {
        let config = Config::read(files)?;
        let (tokenizer_json, tekken_version) = config.tokenizer(files)?;
        let tokenizer = Tokenizer::from_json(&tokenizer_json)?;
        let listing = tokenizer.listing();
        let added = listing.entries.iter().filter(|entry| entry.added);
        let added = Vec::from_iter(added.map(|entry| (entry.spelling.to_string(), entry.special)));
        let known_size = engine.vocab_size.or(config.vocab_size);
        let vocabulary = Vocabulary::new(listing, known_size)?;

        let (mut source, tool_source) = match options.chat_template.clone() {
            Some(source) => (Some(source), None),
            None => (config.chat_template, config.tool_template),
        };
        let builtin = match (source.as_ref().or(tool_source.as_ref()), &tekken_version) {
            (Some(_), _) => None,
            (None, Some(version)) => Some(builtin::mistral(version)),
            (None, None) => builtin::deepseek(&config.model_type, files),
        };
        source = source.or(builtin.as_ref().map(|it| it.source.to_owned()));

        let eos_token = config.special_tokens.get("eos_token").and_then(|it| tokenizer.id(it));
        let mut eos_ids =
            BTreeSet::from_iter(config.eos_ids.iter().chain(&engine.eos_token_ids).copied());
        eos_ids.extend(eos_token);
        let spelling = |id: &u32| str::from_utf8(&vocabulary.sampled(*id).ok()?.bytes).ok();
        let chat_files = ChatFiles {
            sources: [source.as_deref(), tool_source.as_deref()],
            builtin,
            constants: config.special_tokens.clone(),
            added,
            turn_ends: eos_ids
                .iter()
                .filter_map(spelling)
                .filter(|it| it.trim().len() > 1)
                .collect(),
        };
        let chat = Chat::new(chat_files, &options)?;
        let turn_ends = harmony::TURN_ENDS.into_iter().filter(|_| chat.parsers.has_channels());
        eos_ids.extend(turn_ends.filter_map(|text| tokenizer.id(text)));
        eos_ids.retain(|&id| vocabulary.is_engine_id(id));

        let Weights { checkpoint, version, adapter } = &engine.weights;
        let loaded = checkpoint.iter().chain(adapter.as_ref().map(|(_, path)| path));
        let loaded = loaded.filter(|_| options.revision.is_none());
        let loaded = Vec::from_iter(loaded.chain(adapter.as_ref().map(|(name, _)| name)));
        let revision = options.revision.or(version.clone());
        let settings = [&source, &revision].map(|text| text.as_deref().unwrap_or_default());
        // Other parsers would read the same ids as another answer.
        let overrides = chat.overrides.into_iter().flatten();
        let texts = (settings.into_iter().chain(tool_source.as_deref()).chain(overrides))
            .chain(config.special_tokens.values().map(String::as_str))
            // Engines pool the same weights in their own ways.
            .chain(engine.capabilities.pooling.as_ref().map(|pooling| pooling.protocol));
        let older = fingerprint(std::iter::once(&*tokenizer_json).chain(texts.map(str::as_bytes)));
        let fingerprint = match loaded.is_empty() {
            true => older.clone(),
            false => fingerprint([&older].into_iter().chain(loaded).map(String::as_bytes)),
        };

        let mut tokenizer_info = TokenizerInfo::default();
        tokenizer_info.chat_template = source;
        tokenizer_info.special_tokens =
            config.special_tokens.into_iter().map(|(name, text)| (name.to_owned(), text)).collect();

        Ok(Self {
            aliases: BTreeSet::from_iter(options.aliases)
                .into_iter()
                .filter(|it| *it != options.name)
                .collect(),
            name: options.name,
            fingerprint,
            older_fingerprint: older,
            image_id: chat.placeholder.as_ref().and_then(|it| tokenizer.id(it)),
            is_text_only: config.is_text_only,
            logits_size: known_size,
            engine,
            tokenizer,
            tokenizer_info,
            vocabulary,
            chat,
            eos_ids,
            defaults: config.defaults,
            grammars: Grammars::new(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its name, and then its aliases.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name).chain(&self.aliases).map(String::as_str)
    }

    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// A warning, if the name may be taken for a LoRA adapter's while the base model answers.
    pub fn name_warning(&self) -> Option<String> {
        let base = self.engine.model.as_ref().filter(|base| **base != self.name)?;
        self.engine.weights.adapter.is_none().then(|| {
            format!(
                "the base model {base:?} answers under the name {:?}, and no LoRA adapter: only \
                 vllm-native can select one, if the engine has loaded it under that name",
                self.name
            )
        })
    }

    pub fn context_length(&self) -> u32 {
        self.engine.context_length
    }

    /// Set if its engine embeds.
    pub fn pooling(&self) -> Option<&Pooling> {
        self.engine.capabilities.pooling.as_ref()
    }

    /// An answer needs room for one token, and a vector for none.
    pub(crate) fn longest_prompt(&self) -> u32 {
        self.context_length().saturating_sub(self.pooling().is_none().into())
    }

    /// A text that is to be continued gets only a BOS. One to embed is whole, and gets its end too.
    pub(crate) fn add_special_tokens(&self, ids: &mut Vec<u32>) {
        match self.pooling() {
            Some(_) => self.tokenizer.enclose(ids),
            None => self.tokenizer.ensure_bos(ids),
        }
    }

    /// How many of those come before the text, and how many after.
    pub(crate) fn special_token_counts(&self) -> (usize, usize) {
        let [before, after] = self.tokenizer.enclosure.each_ref().map(Vec::len);
        (before, self.pooling().map_or(0, |_| after))
    }

    /// Why a chat can't have images. `None` if it can.
    pub fn lack_of_images(&self) -> Option<String> {
        let Capabilities { images, engine, .. } = &self.engine.capabilities;
        if self.is_text_only {
            Some("the model reads only text".to_owned())
        } else if self.image_id.is_none() {
            Some("the model's chat template places none".to_owned())
        } else {
            (!images).then(|| format!("{engine} takes none: see docs/images.md"))
        }
    }

    pub fn takes_constraints(&self) -> bool {
        self.engine.capabilities.constraints
    }

    /// One more than the tokenizer's last id.
    pub fn tokenizer_size(&self) -> u32 {
        self.vocabulary.size()
    }

    /// If not, its `tokenizer.json` has a step that only the slower `tokenizers` crate does.
    pub fn has_fast_tokenizer(&self) -> bool {
        self.tokenizer.is_fast()
    }

    pub fn has_chat_template(&self) -> bool {
        self.chat.templates.is_some()
    }

    /// The name of the format in which tool calls are read, or `none`.
    pub fn tool_parser(&self) -> &'static str {
        self.chat.parsers.names()[0]
    }

    /// The name of the format in which reasoning is read, or `none`.
    pub fn reasoning_parser(&self) -> &'static str {
        self.chat.parsers.names()[1]
    }

    /// The markers that are read in its answers, a line for each kind.
    pub fn describe_formats(&self) -> Vec<String> {
        self.chat.describe()
    }

    /// What is amiss with its chat template.
    pub fn template_warnings(&self) -> &[String] {
        &self.chat.warnings
    }
}

fn fingerprint<'a>(parts: impl Iterator<Item = &'a [u8]>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    let hex: String = hash.finalize().iter().take(8).map(|byte| format!("{byte:02x}")).collect();
    format!("fp_{hex}")
}
