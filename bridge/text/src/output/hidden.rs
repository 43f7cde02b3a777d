use std::collections::VecDeque;

use inferry_schemas::{Delta, ErrorKind, JobError};

use super::JSON_BYTES_PER_FLOAT;

/// The hidden states of a job that asked for them, on their way into deltas.
#[derive(Default)]
pub(super) struct HiddenStates {
    unsent: VecDeque<Vec<f32>>,
    any_came: bool,
}

impl HiddenStates {
    pub fn accept(&mut self, vectors: Vec<Vec<f32>>, with_tokens: bool) -> Result<(), JobError> {
        self.any_came |= !vectors.is_empty();
        let problem = if with_tokens && !self.any_came {
            "the engine sent no hidden states: start it with --return-hidden-states-mode full"
        } else if !vectors.iter().flatten().all(|value| value.is_finite()) {
            "the engine sent a hidden state that is not finite"
        } else {
            self.unsent.extend(vectors);
            return Ok(());
        };
        Err(JobError::new(ErrorKind::EngineFailed, problem).caused_by("return_hidden_states"))
    }

    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Moves vectors into `delta` until it has `size` bytes, and returns how many it has.
    pub fn fill(&mut self, delta: &mut Delta, size: usize) -> usize {
        let mut used = 0;
        while used < size
            && let Some(vector) = self.unsent.pop_front()
        {
            used += (vector.len() + 1) * JSON_BYTES_PER_FLOAT;
            delta.hidden_states.push(vector);
        }
        used
    }
}
