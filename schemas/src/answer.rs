use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    Delta, Embedding, Event, FinishReason, JobError, Logprob, MatchedStop, PromptEcho, Start,
    ToolCallPiece, Usage,
};

/// The `result` frame: a whole answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Answer {
    /// The job's `job_id`, else `chatcmpl-`, `cmpl-` or `embd-` and a UUIDv7.
    pub id: String,
    /// The model's name.
    pub model: String,
    /// A hash of the tokenizer, the chat template and the weights.
    pub fingerprint: String,
    /// What the worker did not use as it was sent.
    pub warnings: Vec<String>,
    /// The job's token counts.
    pub usage: Usage,
    /// In the order of their `index`.
    pub choices: Vec<Choice>,
    /// An embedding job's vectors, in the order of their `index`. It has no `choices`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub embeddings: Vec<Embedding>,
}

/// The sum of one choice's frames.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Choice {
    /// Prompt × `n` + sample.
    pub index: u32,
    /// The answer, without the prompt.
    #[serde(default)]
    pub text: String,
    /// The model's reasoning.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    /// Each call, whole.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCallPiece>,
    /// Every sampled token, the one that ended the choice included.
    #[serde(default)]
    pub token_ids: Vec<u32>,
    /// If asked for, one for each id.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<Logprob>,
    /// Why the choice ended.
    pub finish_reason: Option<FinishReason>,
    /// The stop string or stop token that ended the choice.
    pub matched_stop: Option<MatchedStop>,
    /// A vector for each position that the engine reports.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hidden_states: Vec<Vec<f32>>,
    /// With `echo`, `prompt_logprobs` or `return_token_ids`, the prompt.
    pub prompt: Option<PromptEcho>,
}

/// Sums a stream of events into an [`Answer`].
#[derive(Debug, Default)]
pub struct Fold {
    start: Start,
    choices: BTreeMap<u32, Choice>,
    embeddings: Vec<Embedding>,
}

impl Fold {
    /// Adds the next event. The stream's last one gives the outcome.
    pub fn push(&mut self, event: Event) -> Option<Result<Answer, JobError>> {
        match event {
            Event::Start(start) => self.start = start,
            Event::Prompt(piece) => self.choice(piece.index).add_prompt(piece),
            Event::Delta(delta) => self.choice(delta.index).add_delta(delta),
            Event::Embedding(embedding) => self.embeddings.push(embedding),
            Event::Ping(_) | Event::Unknown => {}
            Event::Done(done) => return Some(Ok(std::mem::take(self).into_answer(done.usage))),
            Event::Result(answer) => return Some(Ok(answer)),
            Event::Error(error) => return Some(Err(error)),
        }
        None
    }

    fn choice(&mut self, index: u32) -> &mut Choice {
        self.choices.entry(index).or_insert_with(|| Choice { index, ..Choice::default() })
    }

    fn into_answer(mut self, usage: Usage) -> Answer {
        let Start { id, model, fingerprint, warnings, worker: _, control: _ } = self.start;
        let choices = self.choices.into_values().collect();
        self.embeddings.sort_by_key(|embedding| embedding.index);
        Answer { id, model, fingerprint, warnings, usage, choices, embeddings: self.embeddings }
    }
}

impl Choice {
    fn add_prompt(&mut self, piece: PromptEcho) {
        let PromptEcho { index, text, token_ids, logprobs, more } = piece;
        let prompt = self.prompt.get_or_insert_default();
        prompt.index = index;
        prompt.text.push_str(&text);
        prompt.token_ids.extend(token_ids);
        prompt.logprobs.extend(logprobs);
        prompt.more = more;
    }

    fn add_delta(&mut self, delta: Delta) {
        let Delta {
            index: _,
            text,
            reasoning,
            tool_calls,
            token_ids,
            logprobs,
            finish_reason,
            matched_stop,
            hidden_states,
        } = delta;
        self.text.push_str(&text);
        self.reasoning.push_str(&reasoning);
        self.token_ids.extend(token_ids);
        self.logprobs.extend(logprobs);
        self.hidden_states.extend(hidden_states);
        self.finish_reason = finish_reason.or(self.finish_reason);
        self.matched_stop = matched_stop.or(self.matched_stop.take());
        for piece in tool_calls {
            match self.tool_calls.iter_mut().rfind(|call| call.index == piece.index) {
                Some(call) => call.function.arguments.push_str(&piece.function.arguments),
                None => self.tool_calls.push(piece),
            }
        }
    }
}
