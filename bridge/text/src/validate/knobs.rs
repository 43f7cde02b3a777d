//! The sampling values that `generation_config.json` may give defaults for.

use std::ops::RangeInclusive;

use inferry_schemas::{Job, JobError};
use serde::Deserialize;

use super::check::invalid;

#[derive(Clone, Copy)]
pub(crate) struct Knobs {
    pub temperature: f32,
    pub top_p: f32,
    pub top_k: Option<u32>,
    pub min_p: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub repetition_penalty: f32,
}

impl Knobs {
    pub const OPENAI: Self = Self {
        temperature: 1.0,
        top_p: 1.0,
        top_k: None,
        min_p: 0.0,
        frequency_penalty: 0.0,
        presence_penalty: 0.0,
        repetition_penalty: 1.0,
    };
}

/// Unchecked values, from a job or from `generation_config.json`.
#[derive(Default, Deserialize)]
pub(crate) struct KnobsAsked {
    temperature: Option<f64>,
    top_p: Option<f64>,
    top_k: Option<i64>,
    min_p: Option<f64>,
    frequency_penalty: Option<f64>,
    presence_penalty: Option<f64>,
    repetition_penalty: Option<f64>,
}

impl From<&Job> for KnobsAsked {
    fn from(job: &Job) -> Self {
        Self {
            temperature: job.temperature,
            top_p: job.top_p,
            top_k: job.top_k,
            min_p: job.min_p,
            frequency_penalty: job.frequency_penalty,
            presence_penalty: job.presence_penalty,
            repetition_penalty: job.repetition_penalty,
        }
    }
}

impl KnobsAsked {
    /// Checks the values that are set, and takes the rest from `defaults`.
    pub fn over(self, defaults: Knobs) -> Result<Knobs, JobError> {
        let top_k = match self.top_k {
            None => defaults.top_k,
            Some(-1 | 0) => None,
            // Engines keep it in 32 signed bits, and no vocabulary is that large.
            Some(count @ 1..) => i32::try_from(count).ok().map(i32::unsigned_abs),
            Some(count) => {
                let problem = format!("must be 1 or more, or 0 or -1 for no limit, not {count}");
                return Err(invalid("top_k", problem));
            }
        };
        Ok(Knobs {
            temperature: within("temperature", self.temperature, 0.0..=2.0)?
                .unwrap_or(defaults.temperature),
            top_p: within("top_p", self.top_p, 0.0..=1.0)?.unwrap_or(defaults.top_p),
            top_k,
            min_p: within("min_p", self.min_p, 0.0..=1.0)?.unwrap_or(defaults.min_p),
            frequency_penalty: within("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?
                .unwrap_or(defaults.frequency_penalty),
            presence_penalty: within("presence_penalty", self.presence_penalty, -2.0..=2.0)?
                .unwrap_or(defaults.presence_penalty),
            // Engines divide logits by it. A tiny one overflows them, and their sampler then raises.
            repetition_penalty: within(
                "repetition_penalty",
                self.repetition_penalty,
                0.01..=100.0,
            )?
            .unwrap_or(defaults.repetition_penalty),
        })
    }
}

fn within(
    field: &str,
    value: Option<f64>,
    range: RangeInclusive<f64>,
) -> Result<Option<f32>, JobError> {
    match value {
        Some(value) if !range.contains(&value) => {
            let (least, most) = range.into_inner();
            Err(invalid(field, format!("must be from {least} to {most}, not {value:?}")))
        }
        _ => Ok(value.map(|value| value as f32)),
    }
}
