//! Renders the small chats from which a template's ways are learnt at load.

use std::sync::OnceLock;

use inferry_schemas::Message;
use minijinja::Value;
use minijinja::value::Serde;
use serde_json::Value as Json;

use super::bounds::{SAMPLE_FUEL, is_runaway};
use super::effort::Efforts;
use super::features::TemplateFeatures;
use super::probe::{self, NAMES, QUESTION, TEXT, chat_turn};
use super::{ChatTemplate, Context, cause, messages, parts};
use crate::validate::Warnings;

#[derive(Default)]
pub(super) struct Sampling {
    /// Unless the template refuses them.
    has_tools: bool,
    /// Why it does not render the simplest chat.
    fault: Option<String>,
    /// Why a sample ran away. No other is tried after that.
    runaway: OnceLock<String>,
}

impl ChatTemplate {
    pub(super) fn find_features(&mut self) {
        self.environment.set_fuel(Some(SAMPLE_FUEL));
        let question = || vec![chat_turn("user", QUESTION)];
        let shows_question = |template: &Self| {
            template.try_sample(question(), |_| {}).is_ok_and(|prompt| prompt.contains(QUESTION))
        };
        if !shows_question(self) {
            self.needs_parts = true;
            self.needs_parts = shows_question(self);
        }
        self.sampling.has_tools = true;
        if self.try_sample(question(), |_| {}).is_err() {
            self.sampling.has_tools = false;
            self.sampling.fault = self.try_sample(question(), |_| {}).err();
        }
        self.features =
            TemplateFeatures::of(&self.source, &|turns| self.try_sample(turns, |_| {}).ok());
        self.efforts = Efforts::of(&self.source, &self.variables, |name, value| {
            let variables = [(name, value), ("add_generation_prompt", true.into())];
            self.try_sample(question(), |context| context.extend(variables)).ok()
        });
    }

    /// Why it will fail jobs, if the samples show that.
    pub fn fault(&self) -> Option<&str> {
        self.sampling.runaway.get().or(self.sampling.fault.as_ref()).map(String::as_str)
    }

    /// All that follows a user's words: the assistant's `turn`, or else the opening of one.
    pub fn sample(&self, turn: Option<Json>, thinks: Option<bool>) -> Option<String> {
        let render = |turn: Option<Json>, opens_turn: bool| {
            let prompt = self.fitted_sample(
                [chat_turn("user", QUESTION)].into_iter().chain(turn),
                |context| {
                    context.insert("add_generation_prompt", opens_turn.into());
                    if let Some(thinks) = thinks {
                        self.efforts.switch(thinks, context);
                        self.efforts.apply(if thinks { "high" } else { "none" }, context);
                    }
                },
            )?;
            Some(prompt.rsplit_once(QUESTION)?.1.to_owned())
        };
        let opening = render(None, true);
        let Some(turn) = turn else { return opening };
        let mut turn = render(Some(turn), false)?;
        // Some templates open the next turn, whether asked to or not.
        if let Some(opening) = opening.filter(|it| Some(it) == render(None, false).as_ref()) {
            turn.truncate(crate::learn::without_end(&turn, &opening).len());
        }
        Some(turn)
    }

    /// A chat with each role, whose added tokens are those that open and close turns.
    pub fn plain_sample(&self) -> String {
        let turns = ["system", "user", "assistant", "user"].map(|role| chat_turn(role, TEXT));
        let plain = [("tools", Value::from(())), ("add_generation_prompt", true.into())];
        self.fitted_sample(turns, |context| context.extend(plain)).unwrap_or_default()
    }

    /// A user's turn with an image, and the same without it.
    pub fn image_samples(&self) -> Option<[String; 2]> {
        self.features.roles_with_images.contains(&"user").then_some(())?;
        let render =
            |parts: Vec<Json>| self.try_sample(vec![chat_turn("user", parts)], |_| {}).ok();
        let (image, text) = (parts::image((0, 0)), parts::text(QUESTION));
        Some([render(vec![image, text.clone()])?, render(vec![text])?])
    }

    fn fitted_sample(
        &self,
        turns: impl IntoIterator<Item = Json>,
        adjust: impl FnOnce(&mut Context),
    ) -> Option<String> {
        let given: Vec<Message> = serde_json::from_value(turns.into_iter().collect()).ok()?;
        let turns = messages::fit(&given, &self.features, &mut Warnings::default()).ok()?;
        self.try_sample(turns.into_iter().map(Json::from).collect(), adjust).ok()
    }

    fn try_sample(
        &self,
        mut turns: Vec<Json>,
        adjust: impl FnOnce(&mut Context),
    ) -> Result<String, String> {
        if let Some(cause) = self.sampling.runaway.get() {
            return Err(cause.clone());
        }
        if self.needs_parts {
            turns.iter_mut().for_each(|turn| parts::wrap(&mut turn["content"]));
        }
        let mut context = self.usual_variables();
        context.insert("messages", Value::from(Serde(turns)));
        if self.sampling.has_tools {
            context.insert("tools", Value::from(Serde(NAMES.map(probe::tool))));
        }
        adjust(&mut context);
        self.run(context).map_err(|error| {
            if is_runaway(&error) {
                self.sampling.runaway.get_or_init(|| cause(&error));
            }
            cause(&error)
        })
    }
}
