//! What the engine is asked to do.

use inferry_generation::{Capabilities, Sampling};
use inferry_schemas::{Job, JobError, JobKind, Logprobs};

use super::check::{Warnings, invalid, unsupported, whole_in};
use super::knobs::{Knobs, KnobsAsked};
use super::limits::MAX_CACHE_SALT_BYTES;
use super::masks;
use crate::model::Model;
use crate::output::Rules;

/// `logprobs` and `top_logprobs` as one count of alternatives.
pub(super) fn logprobs(job: &Job, kind: JobKind, most: u32) -> Result<Option<u32>, JobError> {
    match (kind, job.logprobs) {
        (JobKind::Completion, None | Some(Logprobs::Enabled(false))) => Ok(None),
        (JobKind::Completion, Some(Logprobs::Top(count))) => {
            whole_in("logprobs", Some(count), 0..=most)
        }
        (JobKind::Completion, _) => {
            Err(invalid("logprobs", format!("in a completion it is a number from 0 to {most}")))
        }
        (_, Some(Logprobs::Enabled(true))) => {
            whole_in("top_logprobs", job.top_logprobs.or(Some(0)), 0..=most)
        }
        (_, None | Some(Logprobs::Enabled(false))) => {
            match whole_in("top_logprobs", job.top_logprobs, 0..=most)? {
                None | Some(0) => Ok(None),
                Some(_) => Err(invalid("top_logprobs", "it needs `logprobs` to be true")),
            }
        }
        _ => Err(invalid("logprobs", "in a chat it is a bool, and `top_logprobs` is the number")),
    }
}

/// The same for the prompt's tokens. As in vLLM, `echo` takes the answer's count unless this is set.
pub(super) fn prompt_logprobs(
    model: &Model,
    job: &Job,
    kind: JobKind,
) -> Result<Option<u32>, JobError> {
    let most = model.engine.capabilities.max_top_logprobs;
    let echoed = logprobs(job, kind, most)?.filter(|_| job.echo == Some(true));
    Ok(whole_in("prompt_logprobs", job.prompt_logprobs, 0..=most)?.or(echoed))
}

/// With no constraint, since a chat's is known only once it is rendered.
pub(super) fn sampling(model: &Model, job: &Job, rules: &Rules) -> Result<Sampling, JobError> {
    let Knobs {
        temperature,
        top_p,
        top_k,
        min_p,
        frequency_penalty,
        presence_penalty,
        repetition_penalty,
    } = match rules.vectors {
        // No default of the model's may keep such a job from giving way.
        Some(_) => Knobs::OPENAI,
        None => KnobsAsked::from(job).over(model.defaults)?,
    };
    check_engine_limits(model, rules, repetition_penalty)?;
    check_cache_salt(model, job)?;
    // Engines refuse 0 or read it as unset. It leaves only the likeliest token.
    let (top_p, top_k) = if top_p < f32::MIN_POSITIVE { (1.0, Some(1)) } else { (top_p, top_k) };
    Ok(Sampling {
        temperature,
        top_p,
        top_k,
        min_p,
        frequency_penalty,
        presence_penalty,
        repetition_penalty,
        logit_bias: logit_bias(model, job)?,
        allowed_token_ids: masks::allowed_token_ids(model, job)?,
        bad_words: masks::bad_words(model, job)?,
        vocab_size: model.logits_size,
        stop_token_ids: rules.stop_token_ids.iter().copied().collect(),
        eos_token_ids: model.eos_ids.iter().copied().collect(),
        ignore_eos: rules.ignore_eos,
        constraint: None,
        logprobs: rules.logprobs,
        prompt_logprobs: rules.prompt_logprobs,
        hidden_states: rules.hidden_states,
        cache_key: job.cache_key().map(str::to_owned),
        cache_salt: None,
        images: Vec::new(),
    })
}

pub(super) fn check_constraint(
    field: &str,
    rules: &Rules,
    capabilities: &Capabilities,
) -> Result<(), JobError> {
    // Engines take these pairs, then end early or run on past the match.
    let clash = format!("it can't be combined with {field}, which decides where the answer ends");
    if !capabilities.constraints {
        Err(unsupported(field, format!("{} takes no constraint", capabilities.engine)))
    } else if rules.min_tokens > 0 {
        Err(unsupported("min_tokens", clash))
    } else if rules.ignore_eos {
        Err(unsupported("ignore_eos", clash))
    } else {
        Ok(())
    }
}

fn logit_bias(model: &Model, job: &Job) -> Result<Vec<(u32, f32)>, JobError> {
    let Some(biases) = &job.logit_bias else { return Ok(Vec::new()) };
    let Capabilities { ref engine, max_logit_bias, biasable_ids, .. } = model.engine.capabilities;
    if !biases.is_empty() && !model.engine.capabilities.takes_bias(model.logits_size) {
        let problem = format!(
            "{engine} takes one only if the vocabulary that it reports, of {biasable_ids} ids, has \
             the `vocab_size` in the model's config.json. Any other would fail all its calls"
        );
        return Err(unsupported("logit_bias", problem));
    }
    let check = |(key, &bias): (&String, &f64)| {
        let (id, bias) = self::bias(key, bias)?;
        model.vocabulary.check_given(&[id])?;
        if id >= biasable_ids {
            return Err(format!(
                "{engine} takes a bias only for ids below {biasable_ids}, not {id}"
            ));
        }
        Ok((id, bias))
    };
    if biases.len() > max_logit_bias {
        Err(format!("{engine} takes at most {max_logit_bias} entries, not {}", biases.len()))
    } else {
        biases.iter().map(check).collect()
    }
    .map_err(|problem| invalid("logit_bias", problem))
}

/// One entry of `logit_bias`.
pub(super) fn bias(key: &str, bias: f64) -> Result<(u32, f32), String> {
    // Only one spelling of each id, or "7" and "07" would overwrite each other.
    let id = (key.parse::<u32>().ok().filter(|id| id.to_string() == *key))
        .ok_or_else(|| format!("each key must be a token id in decimal, not {key:?}"))?;
    if !(-100.0..=100.0).contains(&bias) {
        return Err(format!("each bias must be from -100 to 100, not {bias:?}"));
    }
    Ok((id, bias as f32))
}

fn check_engine_limits(
    model: &Model,
    rules: &Rules,
    repetition_penalty: f32,
) -> Result<(), JobError> {
    let capabilities = &model.engine.capabilities;
    let refuse =
        |field, limit: &str| Err(unsupported(field, format!("{} {limit}", capabilities.engine)));
    let most_penalty = capabilities.max_repetition_penalty;
    let most_masked = capabilities.max_masked_tokens.saturating_sub(model.eos_ids.len());
    if rules.hidden_states && !capabilities.hidden_states {
        refuse("return_hidden_states", "does not report hidden states")
    } else if repetition_penalty > most_penalty.into() {
        refuse("repetition_penalty", &format!("takes at most {most_penalty}"))
    } else if rules.min_tokens > 0 && !capabilities.min_tokens {
        refuse("min_tokens", "can't take it")
    } else if rules.min_tokens > 0 && rules.stop_token_ids.len() > most_masked {
        refuse("stop_token_ids", &format!("takes at most {most_masked} of them with min_tokens"))
    } else {
        Ok(())
    }
}

/// The salt that the engine gets also depends on the job's tenant, which only the worker knows.
fn check_cache_salt(model: &Model, job: &Job) -> Result<(), JobError> {
    let Capabilities { engine, cache_salt, .. } = &model.engine.capabilities;
    match job.cache_salt.as_ref().map(String::len) {
        Some(_) if !cache_salt => Err(unsupported("cache_salt", format!("{engine} can't take it"))),
        Some(bytes) if bytes > MAX_CACHE_SALT_BYTES => {
            let problem = format!("may have {MAX_CACHE_SALT_BYTES} bytes at most, not {bytes}");
            Err(invalid("cache_salt", problem))
        }
        _ => Ok(()),
    }
}

/// The seed of each sample.
pub(super) fn seeds(
    seed: Option<i64>,
    samples: u32,
    capabilities: &Capabilities,
    warnings: &mut Warnings,
) -> Vec<Option<i64>> {
    let Capabilities { engine, seeded, seeds, unset_seed, .. } = capabilities;
    let (least, most) = (*seeds.start(), *seeds.end());
    let mut change = None;
    let mut for_engine = |seed: i64| {
        if Some(seed) == *unset_seed {
            change = Some(format!("reads the seed {seed} as none, so that sample is not seeded"));
            None
        } else if seeds.contains(&seed) {
            Some(seed)
        } else {
            change = Some(format!("takes seeds from {least} to {most}, and got the low bits"));
            Some(seed & most)
        }
    };
    let chosen = (0..samples).map(|sample| for_engine(seed?.wrapping_add(sample.into()))).collect();
    let ignored =
        seed.filter(|_| !seeded).map(|_| "takes no seed, so the answer may vary".to_owned());
    if let Some(change) = ignored.or(change) {
        warnings.add(format!("`seed`: {engine} {change}"));
    }
    chosen
}
