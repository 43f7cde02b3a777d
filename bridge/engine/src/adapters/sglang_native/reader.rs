use std::sync::Arc;

use inferry_generation::{Finish, Sampling, Step, Token};
use inferry_proto::sglang_native::finish_reason::Kind;
use inferry_proto::sglang_native::stream_item::Item;
use inferry_proto::sglang_native::{
    FinishReason, Frame, HiddenStates, Logprob, MetaInfo, StreamItem, TopLogprobs,
};

use crate::EngineError;
use crate::adapters::scores::{check_same_ids, nonsense, scored, unscored};

/// Reads one call's frames. Unless the server is incremental, each repeats all before it.
pub(super) struct Reader {
    asked: Arc<Sampling>,
    is_incremental: bool,
    tokens_read: usize,
    states_read: usize,
    first_state: Option<HiddenStates>,
    has_prompt: bool,
}

impl Reader {
    pub fn new(asked: Arc<Sampling>, is_incremental: bool) -> Self {
        Self {
            asked,
            is_incremental,
            tokens_read: 0,
            states_read: 0,
            first_state: None,
            has_prompt: false,
        }
    }

    pub fn step(
        &mut self,
        item: StreamItem,
        expansion: impl Fn(u32) -> u32,
    ) -> Result<Step, EngineError> {
        match item.item {
            Some(Item::Frame(frame)) => self.frame(frame, expansion),
            Some(Item::Error(error)) => {
                let error = error.error.unwrap_or_default();
                Err(EngineError::from_http(error.code, error.message))
            }
            None => Ok(Step::default()),
        }
    }

    fn frame(&mut self, frame: Frame, expansion: impl Fn(u32) -> u32) -> Result<Step, EngineError> {
        let MetaInfo {
            prompt_tokens,
            finish_reason,
            output_token_logprobs,
            input_token_logprobs,
            output_top_logprobs,
            input_top_logprobs,
            hidden_states,
            cached_tokens,
        } = frame.meta_info.unwrap_or_default();
        let finish = finish_reason.map(finish).transpose()?;
        let all_ids = frame.output_ids.unwrap_or_default().ids;
        let ids: Vec<u32> =
            after(&all_ids, self.tokens_read).iter().map(|id| id.cast_unsigned()).collect();
        let tokens = match self.asked.logprobs {
            None => unscored(ids),
            Some(count) => {
                let entries = output_token_logprobs.unwrap_or_default().entries;
                let lists = after(&output_top_logprobs, self.tokens_read);
                let tokens = tokens(after(&entries, self.tokens_read), lists, count)?;
                check_same_ids(&ids, &tokens.iter().map(|token| token.id).collect::<Vec<_>>())?;
                tokens
            }
        };
        let input =
            input_token_logprobs.filter(|input| !self.has_prompt && !input.entries.is_empty());
        let prompt = (self.asked.prompt_logprobs.zip(input))
            .map(|(count, input)| self::tokens(&input.entries, &input_top_logprobs, count))
            .transpose()?;
        let hidden_states = self.new_states(&hidden_states);

        self.has_prompt |= prompt.is_some();
        if !self.is_incremental {
            self.tokens_read += tokens.len();
        }
        let image_tokens = expansion(prompt_tokens);
        Ok(Step {
            prompt,
            tokens,
            hidden_states,
            cached_tokens,
            image_tokens,
            finish,
            ..Step::default()
        })
    }

    /// SGLang 1.0.1 repeats these even when it is incremental, so the first one tells.
    fn new_states(&mut self, all: &[HiddenStates]) -> Vec<Vec<f32>> {
        let repeats = !self.is_incremental || all.first() == self.first_state.as_ref();
        let new = if repeats { after(all, self.states_read) } else { all };
        self.states_read += new.len();
        self.first_state = self.first_state.take().or_else(|| all.first().cloned());
        new.iter().map(|states| states.values.iter().map(|&value| value as f32).collect()).collect()
    }
}

fn after<T>(items: &[T], read: usize) -> &[T] {
    items.get(read..).unwrap_or_default()
}

fn finish(reason: FinishReason) -> Result<Finish, EngineError> {
    match reason.kind {
        Some(Kind::Stop(_)) => Ok(Finish::Stop),
        Some(Kind::Length(_)) => Ok(Finish::Length),
        Some(Kind::Abort(abort)) => {
            let message = abort.message.unwrap_or_else(|| "its finish reason is abort".to_owned());
            Err(match abort.status_code {
                Some(code) => EngineError::from_http(code, message),
                None => EngineError::Aborted(message),
            })
        }
        None => Err(nonsense("its finish reason is of an unknown kind")),
    }
}

fn tokens(
    entries: &[Logprob],
    lists: &[TopLogprobs],
    count: u32,
) -> Result<Vec<Token>, EngineError> {
    // No tokenizer has the id that stands in for one out of range, so it fails the job later.
    let id = |entry: &Logprob| u32::try_from(entry.token_id).unwrap_or(u32::MAX);
    let value = |entry: &Logprob| entry.logprob.map(|value| value as f32);
    let candidates = |list: &TopLogprobs| {
        let entries = list.row.iter().flat_map(|row| &row.entries);
        entries.map(|entry| (id(entry), value(entry).unwrap_or(f32::NEG_INFINITY))).collect()
    };
    let (ids, values) = entries.iter().map(|entry| (id(entry), value(entry))).unzip();
    scored(ids, values, lists.iter().map(candidates).collect(), count)
}
