//! A model's chat templates, and what is learnt from them.

use std::collections::BTreeSet;

use super::builtin::Builtin;
use super::{LoadError, ModelOptions};
use crate::format::Parsers;
use crate::learn::Learnt;
use crate::template::{Constants, Specials, Templates};

pub(crate) struct Chat {
    pub templates: Option<Templates>,
    pub parsers: Parsers,
    /// The spellings that only a template may write.
    pub specials: Specials,
    /// The token that a template writes once for each image.
    pub(super) placeholder: Option<String>,
    /// The parsers' names, if the flags have changed them.
    pub(super) overrides: Option<[&'static str; 2]>,
    pub(super) warnings: Vec<String>,
    pub(super) renders_calls: bool,
    /// The format of calls is not fully proved, and no flag has confirmed it.
    pub is_unconfirmed: bool,
}

/// What the model's files say of its chats.
pub(super) struct ChatFiles<'a> {
    /// The usual template, and the one for jobs with tools.
    pub sources: [Option<&'a str>; 2],
    pub builtin: Option<Builtin>,
    pub constants: Constants,
    /// Each added token, and whether it is special.
    pub added: Vec<(String, bool)>,
    pub turn_ends: Vec<&'a str>,
}

impl Chat {
    pub(super) fn new(files: ChatFiles, options: &ModelOptions) -> Result<Self, LoadError> {
        let ChatFiles { sources: [usual, for_tools], builtin, mut constants, added, turn_ends } =
            files;
        let mut warnings = Vec::new();
        if let Some(builtin) = builtin {
            constants.extend(builtin.constants);
            warnings.extend(builtin.warning);
        }
        let mut templates = Templates::new(usual, for_tools, &constants)?;
        let learnt = templates.as_ref().map(|it| Learnt::of(it, &turn_ends)).unwrap_or_default();
        let parsers = learnt
            .overridden(options.tool_parser.as_deref(), options.reasoning_parser.as_deref())?;

        // DeepSeek's tokens for roles are not marked special, and open a turn all the same.
        let all = || templates.iter().flat_map(Templates::all);
        let plain = String::from_iter(all().map(|template| template.plain_sample()));
        let thinking = parsers.reasoning.map(|row| [row.open, row.close]).unwrap_or_default();
        let frames_turn = |spelling: &str| {
            spelling.starts_with(['<', '['])
                && plain.contains(spelling)
                && !thinking.contains(&spelling)
        };
        let [with_image, without] = all().find_map(|it| it.image_samples()).unwrap_or_default();
        let marks_image = |spelling: &str| {
            spelling.starts_with(['<', '['])
                && with_image.matches(spelling).count() == 1
                && !without.contains(spelling)
        };
        let placeholder = added.iter().map(|(it, _)| it).find(|it| marks_image(it)).cloned();
        let guarded = (added.into_iter())
            .filter(|(it, is_special)| *is_special || frames_turn(it) || marks_image(it));
        let specials = Specials::new(guarded.map(|(spelling, _)| spelling))
            .map_err(|problem| LoadError::new("tokenizer.json", problem))?;

        let faults = BTreeSet::from_iter(all().filter_map(|template| template.fault()));
        warnings.extend(faults.iter().map(|fault| {
            format!("the chat template fails on a sample chat, and may on jobs: {fault}")
        }));
        templates.iter_mut().for_each(Templates::end_sampling);
        let overrides = Some(parsers.names()).filter(|names| *names != learnt.parsers.names());
        Ok(Self {
            templates,
            parsers,
            specials,
            placeholder,
            overrides,
            warnings,
            renders_calls: learnt.renders_calls,
            is_unconfirmed: learnt.is_loose && options.tool_parser.is_none(),
        })
    }

    /// Whether a call's id must have nine letters and digits, to be taken back as it is.
    pub fn has_short_ids(&self) -> bool {
        self.parsers.tools().is_some_and(|row| row.short_ids)
            || self.templates.as_ref().is_some_and(|it| it.for_tools().features.refuses_long_ids)
    }

    /// What has been learnt, for a person to read: a line for each kind of marker.
    pub fn describe(&self) -> Vec<String> {
        let Parsers { reasoning, framing, .. } = self.parsers;
        let origin = match (self.overrides, self.renders_calls) {
            (Some(_), _) => "with the flags",
            _ if self.is_unconfirmed => "a guess, since the template leaves out quotes or commas",
            (None, true) => "proved on the template's own calls",
            (None, false) => "a guess, since the template renders no call",
        };
        let calls =
            self.parsers.tools().map(|row| format!("a call is {:?} ({origin})", row.example()));
        let reasoning =
            reasoning.map(|row| format!("reasoning is from {:?} to {:?}", row.open, row.close));
        let frames =
            (!framing.markers.is_empty()).then(|| format!("text is within {:?}", framing.markers));
        [calls, reasoning, frames].into_iter().flatten().collect()
    }
}
