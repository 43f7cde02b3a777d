use std::collections::VecDeque;

use inferry_generation::{Finish, Step, Token};
use inferry_schemas::{
    Delta, ErrorKind, Event, FinishReason, JobError, Logprob, MatchedStop, Usage,
};

use super::answer::{Answer, TextEnd};
use super::echo::Echo;
use super::hidden::HiddenStates;
use super::{
    JSON_BYTES_PER_BYTE, JSON_BYTES_PER_CALL, JSON_BYTES_PER_ID, Rules, StrictCalls, logprobs,
};
use crate::model::{Model, Piece};
use crate::plan::{Earlier, Plan, Prompt};

/// One choice of a job: steps in, events out. It reads one token at a time, so the answer does
/// not depend on how the engine chunks them.
///
/// After each [`accept`](Self::accept), call [`next_event`](Self::next_event) until it has none.
pub struct Choice<'a> {
    model: &'a Model,
    rules: &'a Rules,
    prompt: &'a Prompt,
    index: u32,
    /// A prompt counts once, with its first sample.
    counts_prompt: bool,
    /// An event is closed once it has this many bytes.
    event_size: usize,
    echo: Option<Echo<'a>>,
    /// A cancel came before the prompt's logprobs, so even a choice of no tokens is not whole.
    lost_scores: bool,

    unread: VecDeque<Token>,
    hidden_states: HiddenStates,
    embedding: Option<Box<[f32]>>,
    /// How the choice ends if none of the unread tokens ends it.
    end_after_unread: Option<FinishReason>,
    token_count: u32,
    /// Images leave less room than the plan knew of.
    max_tokens: u32,
    cached_tokens: u32,
    image_tokens: u32,
    end: Option<End<'a>>,
    answer: Answer<'a>,
}

#[derive(Clone, Copy)]
enum End<'a> {
    Eos,
    StopToken(u32),
    Text(TextEnd<'a>),
    Other(FinishReason),
}

impl<'a> Choice<'a> {
    pub(crate) fn new(plan: &'a Plan, index: usize, max_frame_bytes: usize) -> Self {
        let (model, rules, prompt) = (&*plan.model, &plan.rules, plan.prompt(index));
        Self {
            model,
            rules,
            prompt,
            index: index as u32,
            counts_prompt: plan.is_first_sample(index),
            // The other half is room for the token that fills it.
            event_size: (max_frame_bytes / 2).max(1),
            echo: Echo::new(&model.vocabulary, rules, prompt),
            lost_scores: false,
            unread: VecDeque::new(),
            hidden_states: HiddenStates::default(),
            embedding: None,
            end_after_unread: None,
            token_count: 0,
            max_tokens: prompt.max_tokens,
            cached_tokens: 0,
            image_tokens: 0,
            end: None,
            answer: Answer::new(plan),
        }
    }

    /// Reads an earlier attempt's tokens and drops their events, which the caller has. Returns how
    /// many it read before the choice ended.
    pub(crate) fn catch_up(&mut self, earlier: &Earlier) -> usize {
        self.echo = None;
        self.unread = earlier.ids.iter().copied().map(Token::from).collect();
        self.end_after_unread = earlier.finish.map(|reason| match reason {
            FinishReason::ToolCalls => FinishReason::Stop,
            reason => reason,
        });
        let (mut seen, mut end) = (Delta::default(), None);
        while end.is_none()
            && let Some(id) = self.unread.front().map(|token| token.id)
            && let Ok(piece) = self.model.vocabulary.sampled(id)
        {
            let is_full = self.token_count + 1 == self.max_tokens;
            end = self.read(id, piece, &mut seen);
            end = end.or(is_full.then_some(End::Other(FinishReason::Length)));
        }
        match end.or(self.end_after_unread.map(End::Other)) {
            Some(end) => self.finish(end, &mut seen),
            None => self.unread = VecDeque::new(),
        }
        self.token_count as usize
    }

    /// Takes the engine's next step. A finished choice reads only its cached count.
    pub fn accept(&mut self, step: Step) -> Result<(), JobError> {
        let Step { prompt, tokens, hidden_states, embedding, cached_tokens, finish, .. } = step;
        self.cached_tokens = self.cached_tokens.max(cached_tokens);
        if step.image_tokens > self.image_tokens {
            self.image_tokens = step.image_tokens;
            let prompt = self.image_tokens.saturating_add(self.prompt.ids.len() as u32);
            let room = self.model.context_length().saturating_sub(prompt);
            self.max_tokens = self.max_tokens.min(room.max(self.token_count + 1));
        }
        if let Some(echo) = self.echo.as_mut().filter(|echo| echo.awaits_scores())
            && (prompt.is_some() || !tokens.is_empty() || finish.is_some())
        {
            echo.score(prompt)?;
        }
        if !self.is_finished() {
            if self.rules.hidden_states {
                self.hidden_states.accept(hidden_states, !tokens.is_empty())?;
            }
            self.embedding = embedding;
            self.unread.extend(tokens);
            self.end_after_unread = self.end_after_unread.or(finish.map(|finish| match finish {
                Finish::Stop => FinishReason::Stop,
                Finish::Length => FinishReason::Length,
            }));
        }
        Ok(())
    }

    /// Makes the choice's next delta its last.
    pub fn cancel(&mut self) {
        self.lost_scores = self.echo.take_if(|echo| echo.awaits_scores()).is_some();
        self.end_after_unread.get_or_insert(FinishReason::Cancelled);
    }

    /// The next `prompt`, `delta` or `embedding`, if the steps so far give one.
    pub fn next_event(&mut self) -> Result<Option<Event>, JobError> {
        match &mut self.echo {
            Some(echo) if echo.awaits_scores() => Ok(None),
            Some(echo) => {
                let piece = echo.next_piece(self.index, self.event_size)?;
                self.echo.take_if(|_| !piece.more);
                Ok(Some(Event::Prompt(piece)))
            }
            None if self.end.is_some() => Ok(None),
            None => match self.rules.vectors.zip(self.embedding.take()) {
                Some((form, values)) => {
                    self.end = Some(End::Other(FinishReason::Stop));
                    Ok(Some(form.event(self.index, values.into())))
                }
                None => Ok(self.next_delta()?.map(Event::Delta)),
            },
        }
    }

    /// Whether its vector, or the delta with the finish reason, has been given out.
    pub fn is_finished(&self) -> bool {
        self.end.is_some()
    }

    /// Once it is finished: what must be checked before its last delta is sent.
    pub fn take_strict_calls(&mut self) -> Option<StrictCalls> {
        self.end.and_then(|_| self.answer.strict_calls.take())
    }

    /// Whether the next event may be a large one.
    pub fn has_backlog(&self) -> bool {
        self.echo.is_some() || self.unread.len() > 64 || !self.hidden_states.is_empty()
    }

    /// Whether it ended on a sampled token at which the engine, which sees no text, ends as well.
    pub fn engine_ends_too(&self) -> bool {
        self.token_count > 0 && !matches!(self.end, Some(End::Text(_)))
    }

    /// This choice's share of the job's counts. The tokens of images are not in its `prompt_tokens`.
    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        usage.completion_tokens = self.token_count.into();
        usage.reasoning_tokens = self.answer.reasoning_tokens.into();
        if self.counts_prompt {
            usage.prompt_tokens = self.prompt.ids.len() as u64;
            let expanded = usage.prompt_tokens + u64::from(self.image_tokens);
            usage.cached_tokens = expanded.min(self.cached_tokens.into());
        }
        usage
    }

    fn next_delta(&mut self) -> Result<Option<Delta>, JobError> {
        let mut delta = Delta::default();
        delta.index = self.index;
        let mut size = self.hidden_states.fill(&mut delta, self.event_size);
        if !self.hidden_states.is_empty() {
            return Ok(Some(delta));
        }
        let end = loop {
            if self.token_count == self.max_tokens && !self.lost_scores {
                break Some(End::Other(FinishReason::Length));
            }
            let Some(token) = self.unread.front() else {
                break self.end_after_unread.map(End::Other);
            };
            if size >= self.event_size || self.must_wait_on(token.id) {
                break None;
            }
            let (piece, logprob) = match self.look_up(token) {
                Ok(found) => found,
                // The good tokens go out first. The next call meets the bad one again.
                Err(_) if size > 0 => break None,
                Err(error) => return Err(error),
            };
            size += JSON_BYTES_PER_ID + piece.bytes.len() * JSON_BYTES_PER_BYTE;
            let calls_before = delta.tool_calls.len();
            size += logprob.as_ref().map_or(0, logprobs::encoded_size);
            delta.logprobs.extend(logprob);
            if let Some(end) = self.read(token.id, piece, &mut delta) {
                break Some(end);
            }
            size += (delta.tool_calls.len() - calls_before) * JSON_BYTES_PER_CALL;
        };
        if let Some(end) = end {
            self.finish(end, &mut delta);
        }
        Ok((end.is_some() || size > 0).then_some(delta))
    }

    fn look_up(&self, token: &Token) -> Result<(&'a Piece, Option<Logprob>), JobError> {
        let vocabulary = &self.model.vocabulary;
        let piece = vocabulary.sampled(token.id)?;
        let logprob = match (self.rules.logprobs, token.logprob) {
            (None, _) => None,
            (Some(count), Some(_)) => Some(logprobs::entry(token, count, vocabulary, self.rules)?),
            (Some(_), None) => {
                let message = format!("the engine sent the token id {} with no logprob", token.id);
                return Err(JobError::new(ErrorKind::EngineFailed, message));
            }
        };
        Ok((piece, logprob))
    }

    fn end_by_token(&self, id: u32) -> Option<End<'a>> {
        if !self.rules.ignore_eos && self.model.eos_ids.contains(&id) {
            Some(End::Eos)
        } else {
            self.rules.stop_token_ids.contains(&id).then_some(End::StopToken(id))
        }
    }

    /// An ending token within `min_tokens` ends the choice only if the engine stops there anyway,
    /// which its next message tells.
    fn must_wait_on(&self, id: u32) -> bool {
        self.token_count < self.rules.min_tokens
            && self.unread.len() == 1
            && self.end_after_unread.is_none()
            && self.end_by_token(id).is_some()
    }

    /// Moves the first unread token into `delta`, and says whether it ends the choice.
    fn read(&mut self, id: u32, piece: &Piece, delta: &mut Delta) -> Option<End<'a>> {
        self.unread.pop_front();
        self.token_count += 1;
        delta.token_ids.push(id);

        let engine_stopped =
            self.unread.is_empty() && self.end_after_unread == Some(FinishReason::Stop);
        let end = self.end_by_token(id).filter(|_| self.is_past_min_tokens() || engine_stopped);
        match end {
            Some(End::Eos) => end,
            Some(_) if !self.rules.keep_stop => end,
            _ => self.answer.push(piece, self.is_past_min_tokens(), delta).map(End::Text).or(end),
        }
    }

    fn finish(&mut self, mut end: End<'a>, delta: &mut Delta) {
        let is_cut = matches!(end, End::Other(reason) if reason != FinishReason::Stop);
        if !matches!(end, End::Text(_)) {
            end =
                self.answer.finish(is_cut, self.is_past_min_tokens(), delta).map_or(end, End::Text);
        }
        if is_cut {
            self.answer.strict_calls.cut();
        }
        let stop =
            if self.answer.call_count > 0 { FinishReason::ToolCalls } else { FinishReason::Stop };
        let (reason, matched_stop) = match end {
            End::StopToken(id) => (stop, Some(MatchedStop::TokenId(id))),
            End::Text(TextEnd::Stop(text)) => (stop, Some(MatchedStop::Text(text.to_owned()))),
            End::Other(reason) if is_cut => (reason, None),
            _ => (stop, None),
        };
        (delta.finish_reason, delta.matched_stop) = (Some(reason), matched_stop);
        self.unread = VecDeque::new();
        self.end = Some(end);
    }

    fn is_past_min_tokens(&self) -> bool {
        self.token_count > self.rules.min_tokens
    }
}
