//! What the reader has been given, so that attempts join into one stream.

use std::collections::BTreeMap;

use inferry_schemas::{Event, FinishReason, Frame, PromptEcho, Resumed};

#[derive(Default)]
pub(crate) struct Seen {
    next_seq: u64,
    choices: BTreeMap<i64, Choice>,
    /// Tokens, finishes, vectors and pieces of long prompts. A short one comes even if the engine fails.
    count: usize,
    /// The most that `count` has been, since a job that starts again makes no progress below it.
    pub best: usize,
}

#[derive(Default)]
struct Choice {
    resumed: Resumed,
    /// The worker may leave out its prompt.
    is_begun: bool,
    /// The bytes and ids of its prompt that the reader has, and that this attempt has sent.
    prompt_given: (usize, usize),
    prompt_sent: (usize, usize),
}

impl Seen {
    pub fn new(earlier: Vec<Resumed>) -> Self {
        let begun = |resumed: Resumed| {
            (resumed.index, Choice { resumed, is_begun: true, ..Choice::default() })
        };
        Self { choices: earlier.into_iter().map(begun).collect(), ..Self::default() }
    }

    pub fn has_start(&self) -> bool {
        self.next_seq > 0
    }

    pub fn has_tokens(&self) -> bool {
        self.choices.values().any(|choice| !choice.resumed.token_ids.is_empty())
    }

    /// The `resume` of the next attempt.
    pub fn next_attempt(&mut self) -> Option<Vec<Resumed>> {
        self.choices.values_mut().for_each(|choice| choice.prompt_sent = (0, 0));
        let begun = self.choices.values().filter(|choice| choice.is_begun);
        Some(begun.map(|choice| choice.resumed.clone()).collect::<Vec<_>>())
            .filter(|resume| !resume.is_empty())
    }

    pub fn forget_choices(&mut self) {
        (self.choices, self.count) = Default::default();
    }

    /// The reader's next frame. `None` for an event that it has had from an earlier attempt.
    pub fn add(&mut self, mut event: Event) -> Option<Frame> {
        match &mut event {
            Event::Start(_) if self.has_start() => return None,
            Event::Prompt(piece) => {
                self.choice(piece.index).trim_prompt(piece)?;
                self.count += usize::from(piece.more);
            }
            Event::Delta(delta) => {
                let choice = self.choice(delta.index);
                choice.is_begun = true;
                choice.resumed.token_ids.extend(&delta.token_ids);
                choice.resumed.finish_reason = delta.finish_reason;
                self.count += delta.token_ids.len() + usize::from(delta.finish_reason.is_some());
            }
            Event::Embedding(embedding) => {
                let input = self.choice(embedding.index);
                (!std::mem::replace(&mut input.is_begun, true)).then_some(())?;
                input.resumed.finish_reason = Some(FinishReason::Stop);
                self.count += 1;
            }
            _ => {}
        }
        self.best = self.best.max(self.count);
        self.next_seq += 1;
        Some(Frame::new(self.next_seq - 1, event))
    }

    fn choice(&mut self, index: u32) -> &mut Choice {
        let choice = self.choices.entry(index.into()).or_default();
        choice.resumed.index = index.into();
        choice
    }
}

impl Choice {
    /// A prompt that was cut short comes again from its start, maybe in other pieces.
    fn trim_prompt(&mut self, piece: &mut PromptEcho) -> Option<()> {
        let (given, sent) = (self.prompt_given, self.prompt_sent);
        self.prompt_sent = (sent.0 + piece.text.len(), sent.1 + piece.token_ids.len());
        self.prompt_given = (given.0.max(self.prompt_sent.0), given.1.max(self.prompt_sent.1));
        self.is_begun |= !piece.more;

        let (old_bytes, old_ids) = (given.0 - sent.0, given.1 - sent.1);
        piece.text.drain(..piece.text.floor_char_boundary(old_bytes));
        piece.token_ids.drain(..old_ids.min(piece.token_ids.len()));
        piece.logprobs.drain(..old_ids.min(piece.logprobs.len()));
        (self.prompt_given != given || !piece.more).then_some(())
    }
}
