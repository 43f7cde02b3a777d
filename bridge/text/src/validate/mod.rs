//! Checks a job, once. Nothing after this has a default or a check of its own.

mod chat;
mod check;
mod constraint;
mod embedding;
mod images;
mod kinds;
mod knobs;
pub mod limits;
mod masks;
mod prompts;
mod resume;
mod sampling;
mod schema;
mod tokenize;
mod tools;
mod truncation;
mod unused;

use std::sync::Arc;

use inferry_generation::{Constraint, Sampling};
use inferry_schemas::{ErrorKind, Job, JobError, JobKind, Stop};

use crate::model::Model;
use crate::output::{CallIds, Rules, StopString};
use crate::plan::Plan;
pub(crate) use check::Warnings;
pub use check::{invalid, whole_in};
pub(crate) use knobs::{Knobs, KnobsAsked};
use limits::{MAX_SAMPLES, MAX_STOP_BYTES, MAX_STOP_TOKEN_IDS, MAX_STOPS};
pub(crate) use prompts::{prompt_name, too_long};
pub(crate) use schema::depth;
pub(crate) use tools::Tool;

/// A job whose fields are valid, as far as that shows without its prompt.
pub struct Checked {
    kind: JobKind,
    rules: Rules,
    constraint: Option<(&'static str, Constraint)>,
    sampling: Sampling,
    samples: u32,
    /// For each choice, before it is cut to the context.
    pub max_tokens: u32,
    warnings: Warnings,
}

impl Model {
    /// The quick half of validation, so that a bad job need not wait for a slot to be refused.
    pub fn check(&self, kind: JobKind, job: &Job) -> Result<Checked, JobError> {
        let mut warnings = Warnings::default();
        check_identity(self, job)?;
        kinds::check_served(self, kind)?;
        unused::check(job, kind, &mut warnings)?;
        images::check(self, job)?;
        let rules = rules(self, job, kind)?;
        let constraint = constraint::find(job)?;
        let sampling = sampling::sampling(self, job, &rules)?;
        let samples = whole_in("n", job.n, 1..=MAX_SAMPLES)?.unwrap_or(1);
        let max_tokens = prompts::max_tokens(job, kind, rules.min_tokens)?;
        Ok(Checked { kind, rules, constraint, sampling, samples, max_tokens, warnings })
    }

    /// Both halves.
    pub fn plan(self: &Arc<Self>, kind: JobKind, job: &Job) -> Result<Plan, JobError> {
        self.check(kind, job)?.plan(self, job)
    }
}

/// The checks that need no model, for a job that is not about to run.
pub fn check_values(kind: JobKind, job: &Job) -> Result<(), JobError> {
    unused::check(job, kind, &mut Warnings::default())?;
    stops(job.stop.as_ref().map_or(&[], Stop::as_slice))?;
    sampling::logprobs(job, kind, u32::MAX)?;
    constraint::find(job)?;
    if kind != JobKind::Embedding {
        KnobsAsked::from(job).over(Knobs::OPENAI)?;
    }
    if kind == JobKind::Chat {
        tools::choice(job, &tools::tools(job)?)?;
    }
    let mut biases = job.logit_bias.iter().flatten();
    biases
        .try_for_each(|(key, &bias)| sampling::bias(key, bias).map(drop))
        .map_err(|it| invalid("logit_bias", it))?;
    whole_in("n", job.n, 1..=MAX_SAMPLES)?;
    let min_tokens = whole_in("min_tokens", job.min_tokens, 0..=u32::MAX)?;
    prompts::max_tokens(job, kind, min_tokens.unwrap_or(0)).map(drop)
}

impl Checked {
    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some()
    }

    /// Renders and tokenizes the job that was checked. A long prompt makes this slow.
    ///
    /// The ids of tool calls derive from `job.job_id`.
    pub fn plan(self, model: &Arc<Model>, job: &Job) -> Result<Plan, JobError> {
        let Self { kind, rules, mut constraint, mut sampling, samples, max_tokens, mut warnings } =
            self;
        let capabilities = &model.engine.capabilities;
        let (rendered, images, syntax, strict) = match kind {
            JobKind::Completion | JobKind::Embedding => Default::default(),
            JobKind::Chat => {
                let chat = chat::chat(model, job, &mut constraint, &mut warnings)?;
                (Some(chat.prompt.text), chat.prompt.images, chat.syntax, chat.strict)
            }
        };
        let constraint_field;
        (constraint_field, sampling.constraint) = constraint.unzip();
        if let Some(field) = constraint_field {
            sampling::check_constraint(field, &rules, capabilities)?;
        }
        let seeds = sampling::seeds(job.seed, samples, capabilities, &mut warnings);
        let prompts = prompts::prompts(model, job, max_tokens, &rules, samples, rendered)?;
        sampling.images = images::read(model, job, &images, &prompts[0].ids)?;
        let mut plan = Plan {
            model: Arc::clone(model),
            prompts,
            seeds,
            sampling: Arc::new(sampling),
            rules,
            syntax,
            strict,
            call_ids: CallIds {
                job_id: job.job_id.clone().unwrap_or_default(),
                short: model.chat.has_short_ids(),
            },
            constraint_field,
            warnings: warnings.into_list(),
            earlier: Default::default(),
            has_counted_images: Default::default(),
        };
        plan.earlier = resume::earlier(&plan, job.resume.as_deref().unwrap_or_default())?;
        Ok(plan)
    }
}

fn check_name(model: &Model, asked: Option<&str>) -> Result<(), JobError> {
    let name = model.name();
    if let Some(asked) = asked.filter(|asked| model.names().all(|own| own != *asked)) {
        let problem = format!("must be {name:?}, as in the subject, or unset; not {asked:?}");
        return Err(invalid("model", problem));
    }
    Ok(())
}

fn check_identity(model: &Model, job: &Job) -> Result<(), JobError> {
    check_name(model, job.model.as_deref())?;
    let fingerprint = model.fingerprint();
    if job
        .fingerprint
        .as_deref()
        .is_some_and(|asked| asked != fingerprint && asked != model.older_fingerprint)
    {
        let message = format!(
            "fingerprint: this worker's is {fingerprint}, so its tokenizer, template or weights \
             are others"
        );
        return Err(
            JobError::new(ErrorKind::FingerprintMismatch, message).with_param("fingerprint")
        );
    }
    Ok(())
}

fn rules(model: &Model, job: &Job, kind: JobKind) -> Result<Rules, JobError> {
    let (_, keep_stop) = check::either(
        ("no_stop_trim", job.no_stop_trim),
        ("include_stop_str_in_output", job.include_stop_str_in_output),
    )?;
    let stop_token_ids = job.stop_token_ids.as_deref().unwrap_or_default();
    match stop_token_ids.len() {
        ..=MAX_STOP_TOKEN_IDS => model.vocabulary.check_given(stop_token_ids),
        count => Err(format!("a job takes at most {MAX_STOP_TOKEN_IDS} of them, not {count}")),
    }
    .map_err(|problem| invalid("stop_token_ids", problem))?;

    Ok(Rules {
        stops: stops(job.stop.as_ref().map_or(&[], Stop::as_slice))?,
        stop_token_ids: stop_token_ids.iter().copied().collect(),
        keep_stop: keep_stop == Some(true),
        ignore_eos: job.ignore_eos == Some(true),
        min_tokens: whole_in("min_tokens", job.min_tokens, 0..=u32::MAX)?.unwrap_or(0),
        skip_special_tokens: job.skip_special_tokens != Some(false),
        opens_text: kind == JobKind::Chat && job.continue_final_message != Some(true),
        logprobs: sampling::logprobs(job, kind, model.engine.capabilities.max_top_logprobs)?,
        prompt_logprobs: sampling::prompt_logprobs(model, job, kind)?,
        tokens_as_ids: job.return_tokens_as_token_ids == Some(true),
        echo: job.echo == Some(true),
        hidden_states: job.return_hidden_states == Some(true),
        include_reasoning: job.include_reasoning != Some(false),
        parallel_calls: job.parallel_tool_calls != Some(false),
        return_prompt_ids: job.return_token_ids == Some(true),
        vectors: embedding::form(model, job)?,
    })
}

fn stops(stops: &[String]) -> Result<Vec<StopString>, JobError> {
    if stops.len() > MAX_STOPS {
        let problem = format!("a job takes at most {MAX_STOPS} stop strings, not {}", stops.len());
        return Err(invalid("stop", problem));
    }
    let compile = |stop: &String| match stop.len() {
        1..=MAX_STOP_BYTES => Ok(StopString::new(stop)),
        length => {
            let problem = format!("each must have 1 to {MAX_STOP_BYTES} bytes, not {length}");
            Err(invalid("stop", problem))
        }
    };
    stops.iter().map(compile).collect()
}
