//! A job without `stream`: its events are folded into one `result`.

use inferry_schemas::{Encoding, Event, Fold, JobError, Vector};

use super::{Caller, max_frame_bytes, too_large};

pub(crate) struct Whole {
    pub caller: Caller,
    fold: Fold,
    /// Fewer bytes than the result will have.
    least_bytes: usize,
}

impl Whole {
    pub fn new(caller: Caller) -> Self {
        Self { caller, fold: Fold::default(), least_bytes: 0 }
    }

    /// For `done`, the outbox must have room.
    pub fn send(&mut self, event: Event) -> Result<(), JobError> {
        self.least_bytes += least_bytes(&event, self.caller.encoding);
        self.check_size(self.least_bytes)?;
        let Some(answer) = self.fold.push(event) else { return Ok(()) };
        let body = self.caller.encode(0, Event::Result(answer?))?;
        self.check_size(body.len())?;
        self.caller.push(&body, None, None);
        Ok(())
    }

    fn check_size(&self, bytes: usize) -> Result<(), JobError> {
        if bytes <= max_frame_bytes(self.caller.nats()) {
            return Ok(());
        }
        let advice = r#"send the job with "stream": true"#;
        Err(too_large(self.caller.nats(), "the result", advice).with_param("stream"))
    }
}

/// Lets a hopeless result end early, and bounds the fold's memory.
pub(crate) fn least_bytes(event: &Event, encoding: Encoding) -> usize {
    let (text, ids, logprobs) = match event {
        Event::Delta(delta) => (&delta.text, &delta.token_ids, &delta.logprobs),
        Event::Prompt(prompt) => (&prompt.text, &prompt.token_ids, &prompt.logprobs),
        Event::Embedding(input) => {
            return match &input.embedding {
                Vector::Float(floats) => floats.len() * size_of::<f32>(),
                Vector::Base64(text) => text.len(),
                _ => 0,
            };
        }
        _ => return 0,
    };
    let floats = match event {
        Event::Delta(delta) => delta.hidden_states.iter().map(Vec::len).sum(),
        _ => 0,
    };
    let entries: usize = logprobs.iter().map(|entry| 1 + entry.top_logprobs.len()).sum();
    let empty_entry = match encoding {
        Encoding::Json => r#"{"id":0,"token":"","bytes":[],"logprob":0.0}"#.len(),
        _ => 3 + size_of::<f32>(),
    };
    text.len() + ids.len() + entries * empty_entry + floats * size_of::<f32>()
}
