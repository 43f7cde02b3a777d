//! Which kinds of job a model serves, and which fields each kind has.

use inferry_schemas::{ErrorKind, Job, JobError, JobKind};

use super::check::{Warnings, invalid};
use crate::model::Model;

/// Each field's name, and whether the job has it.
macro_rules! given {
    ($job:ident: $($field:ident)+) => { [$((stringify!($field), $job.$field.is_some())),+] };
}

impl Model {
    /// An engine either samples or embeds.
    pub fn kinds(&self) -> &'static [JobKind] {
        match self.pooling() {
            Some(_) => &[JobKind::Embedding],
            None => &[JobKind::Chat, JobKind::Completion],
        }
    }
}

pub(super) fn check_served(model: &Model, kind: JobKind) -> Result<(), JobError> {
    if model.kinds().contains(&kind) {
        return Ok(());
    }
    let served = Vec::from_iter(model.kinds().iter().map(|kind| kind.as_str())).join(" and ");
    let (name, kind) = (model.name(), kind.as_str());
    let message = format!("model: {name:?} serves {served} jobs, and no {kind} job");
    Err(JobError::new(ErrorKind::Unsupported, message).with_param("model"))
}

pub(super) fn check_fields(
    job: &Job,
    kind: JobKind,
    warnings: &mut Warnings,
) -> Result<(), JobError> {
    let foreign: &[(&str, bool)] = match kind {
        JobKind::Chat => &[("prompt", job.prompt.is_some()), ("echo", job.echo == Some(true))],
        JobKind::Completion => &[
            ("messages", job.messages.is_some()),
            ("tools", job.tools.as_ref().is_some_and(|tools| !tools.is_empty())),
            (
                "tool_choice",
                job.tool_choice.as_ref().is_some_and(|it| it != "none" && it != "auto"),
            ),
            ("top_logprobs", job.top_logprobs.is_some_and(|count| count != 0)),
            ("reasoning_effort", job.reasoning_effort.is_some()),
            ("chat_template_kwargs", job.chat_template_kwargs.iter().flatten().next().is_some()),
            ("add_generation_prompt", job.add_generation_prompt == Some(true)),
            ("continue_final_message", job.continue_final_message == Some(true)),
        ],
        JobKind::Embedding => &given!(job:
            messages tools tool_choice parallel_tool_calls reasoning_effort include_reasoning
            chat_template_kwargs continue_final_message add_generation_prompt trust_special_tokens
            top_logprobs prompt echo logprobs prompt_logprobs max_tokens max_completion_tokens
            min_tokens n seed temperature top_p top_k min_p frequency_penalty presence_penalty
            repetition_penalty logit_bias allowed_token_ids bad_words stop stop_token_ids ignore_eos
            no_stop_trim include_stop_str_in_output skip_special_tokens return_token_ids
            return_tokens_as_token_ids return_hidden_states response_format json_schema regex ebnf
            structured_outputs
        ),
    };
    if let Some((field, _)) = foreign.iter().find(|(_, is_set)| *is_set) {
        let (article, kind) = (if kind == JobKind::Embedding { "an" } else { "a" }, kind.as_str());
        let problem = format!("{article} {kind} job can't have it: check the job's subject");
        return Err(invalid(field, problem));
    }
    // Callers may count on it that these do a chat or a completion no harm.
    for (field, is_set) in given!(job: input dimensions encoding_format) {
        if is_set && kind != JobKind::Embedding {
            warnings.add_unknown(field);
        }
    }
    Ok(())
}
