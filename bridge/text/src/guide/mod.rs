//! A constraint, checked token by token in the worker. An engine can't take a grammar up in the
//! middle of an answer, so a continuation runs without one and is guided from here.

mod lark;

use std::sync::Arc;

use inferry_generation::Constraint;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::json;

use crate::Model;
use crate::deep::with_stack;

/// llguidance recurses through references, with no bound of its own.
const MAX_OBJECTS: usize = 10_000;

/// A model's vocabulary, as grammars read it. It is built for the first guide.
pub(crate) type Grammars = std::sync::OnceLock<Result<ParserFactory, String>>;

/// A constraint's state after an answer's tokens so far.
#[derive(Clone)]
pub struct Guide {
    matcher: Matcher,
    model: Arc<Model>,
    /// The special tokens that the constraint spells out. No other is text.
    markers: Arc<[u32]>,
    last: Option<u32>,
}

impl Model {
    /// Compiling takes milliseconds, and for the first time a pass over the vocabulary.
    pub fn guide(self: &Arc<Self>, constraint: &Constraint) -> Result<Guide, String> {
        if let Constraint::JsonSchema(text)
        | Constraint::Grammar(text)
        | Constraint::StructuralTag(text) = constraint
            && text.matches('{').count() > MAX_OBJECTS
        {
            return Err(format!("it has over {MAX_OBJECTS} objects"));
        }
        let (grammar, spelled) = match constraint {
            Constraint::JsonSchema(schema) => {
                let schema = serde_json::from_str(schema).map_err(|it| it.to_string())?;
                (TopLevelGrammar::from_json_schema(lark::with_options(schema)), "")
            }
            Constraint::JsonObject => {
                (TopLevelGrammar::from_json_schema(json!({"type": "object"})), "")
            }
            Constraint::Regex(pattern) => (TopLevelGrammar::from_regex(pattern), &**pattern),
            Constraint::Grammar(rules) => (TopLevelGrammar::from_lark(rules.clone()), &**rules),
            Constraint::Choice(choices) => (TopLevelGrammar::from_lark(lark::choice(choices)), ""),
            Constraint::StructuralTag(tag) => (TopLevelGrammar::from_lark(lark::tag(tag)?), &**tag),
        };
        let factory = self.grammars.get_or_init(|| self.factory()).as_ref()?;
        let matcher = with_stack(|| Ok(Matcher::new(factory.create_parser(grammar))))?;
        if let Some(error) = matcher.get_error() {
            return Err(error.lines().next().unwrap_or_default().to_owned());
        }
        let is_spelled = |bytes| str::from_utf8(bytes).is_ok_and(|it| spelled.contains(it));
        let specials = self.vocabulary.pieces().filter(|(_, piece)| piece.special);
        let markers = specials.filter(|(_, it)| is_spelled(&it.bytes)).map(|(id, _)| id).collect();
        Ok(Guide { matcher, model: Arc::clone(self), markers, last: None })
    }

    /// As in XGrammar, a marker's token is its spelling. The grammar's own end is an id past all others.
    fn factory(&self) -> Result<ParserFactory, String> {
        let size = self.vocabulary.size();
        let mut words = vec![Vec::new(); size as usize];
        for (id, piece) in self.vocabulary.pieces().filter(|(id, _)| !self.eos_ids.contains(id)) {
            words[id as usize] = piece.bytes.to_vec();
        }
        words.push([&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"<end>"].concat());
        let trie = TokTrie::from(&TokRxInfo::new(size + 1, size), &words);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(|it| it.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

impl Guide {
    /// Takes the token if it may come next.
    pub fn accept(&mut self, id: u32) -> bool {
        let fits = match self.ends_answer(id) {
            true => self.is_complete(),
            false => {
                self.is_text(id) && self.matcher.try_consume_tokens(&[id]).is_ok_and(|it| it == 1)
            }
        };
        self.last = if fits { Some(id) } else { self.last };
        fits
    }

    /// [`Self::allowed`], less more whitespace. A model that is kept from its own way pads for ever.
    pub fn onward(&mut self) -> Vec<u32> {
        let mut ids = self.allowed();
        let is_space =
            |id: u32| self.text(id).is_some_and(|it| !it.is_empty() && it.trim_ascii().is_empty());
        if self.last.is_some_and(is_space) && !ids.iter().copied().all(is_space) {
            ids.retain(|&id| !is_space(id));
        }
        ids
    }

    /// All that may come next, in order. None may once the grammar has run out of its budget.
    pub fn allowed(&mut self) -> Vec<u32> {
        let mut ids = self.matcher.compute_mask_or_eos().map(|it| it.to_list()).unwrap_or_default();
        ids.retain(|&id| self.is_text(id) && !self.ends_answer(id));
        if self.is_complete() {
            ids.extend(&self.model.eos_ids);
            ids.sort_unstable();
        }
        ids
    }

    /// Whether the answer may end here.
    pub fn is_complete(&mut self) -> bool {
        self.matcher.is_accepting().unwrap_or(false)
    }

    pub fn ends_answer(&self, id: u32) -> bool {
        self.model.eos_ids.contains(&id)
    }

    /// `None` for a token that is a part of a character. One that ends the answer has no text.
    pub fn text(&self, id: u32) -> Option<&str> {
        let bytes = &self.model.vocabulary.sampled(id).ok()?.bytes;
        if self.ends_answer(id) { Some("") } else { str::from_utf8(bytes).ok() }
    }

    /// The ids that a call may name in a `logit_bias`, if it may have one.
    pub fn biasable_ids(&self) -> Option<impl Iterator<Item = u32>> {
        let Model { engine, logits_size, vocabulary, .. } = &*self.model;
        engine.capabilities.takes_bias(*logits_size).then(|| vocabulary.pieces().map(|(id, _)| id))
    }

    fn is_text(&self, id: u32) -> bool {
        let piece = self.model.vocabulary.sampled(id);
        piece.is_ok_and(|it| !it.bytes.is_empty() && (!it.special || self.markers.contains(&id)))
    }
}
