//! What only an embedding job has.

use inferry_schemas::{ErrorKind, Job, JobError, Prompt, PromptItem};

use super::check::{invalid, whole_in};
use super::limits::{MAX_INPUTS, MAX_LIBRARY_BYTES};
use crate::model::Model;
use crate::output::VectorForm;

/// `None` for a model that samples.
pub(super) fn form(model: &Model, job: &Job) -> Result<Option<VectorForm>, JobError> {
    let Some(pooling) = model.pooling() else { return Ok(None) };
    check_inputs(model, job.input.as_ref().map_or(&[], Prompt::as_slice))?;
    let most = u32::try_from(pooling.dimensions).unwrap_or(u32::MAX);
    let dimensions = whole_in("dimensions", job.dimensions, 1..=most)?;
    Ok(Some(VectorForm { dimensions, format: job.encoding_format.unwrap_or_default() }))
}

fn check_inputs(model: &Model, inputs: &[PromptItem]) -> Result<(), JobError> {
    if inputs.is_empty() {
        return Err(invalid(
            "input",
            "an embedding needs a string, token ids, or a list of either",
        ));
    } else if inputs.len() > MAX_INPUTS {
        let problem = format!("a job takes at most {MAX_INPUTS} inputs, not {}", inputs.len());
        return Err(invalid("input", problem));
    }
    // To WordPiece an endless word is one token, so the context does not bound a text's size.
    let is_huge = |input: &PromptItem| matches!(input, PromptItem::Text(text) if text.len() > MAX_LIBRARY_BYTES);
    match inputs.iter().position(is_huge).filter(|_| !model.tokenizer.is_fast()) {
        Some(at) => {
            let message = format!(
                "input: input {at} is over the {MAX_LIBRARY_BYTES} bytes that this model's \
                 tokenizer takes"
            );
            Err(JobError::new(ErrorKind::ContextExceeded, message).with_param("input"))
        }
        None => Ok(()),
    }
}
