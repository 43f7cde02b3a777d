//! Logits to a token, with vLLM's meaning for each sampling field.

use std::collections::{HashMap, HashSet};

use inferry_proto::smg::TopLogprobs;
use inferry_proto::vllm_smg::SamplingParams;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// A temperature below this is greedy.
const MIN_TEMPERATURE: f32 = 1e-5;

pub(crate) struct Sampler<'a> {
    params: &'a SamplingParams,
    eos: u32,
    random: StdRng,
    /// The prompt's tokens and the answer's.
    seen: HashSet<u32>,
    sampled_counts: HashMap<u32, u32>,
    sampled: u32,
}

impl<'a> Sampler<'a> {
    pub fn new(params: &'a SamplingParams, prompt: &[u32], eos: u32) -> Self {
        let seed = params.seed.map_or_else(rand::random, |seed| seed as u64);
        Self {
            params,
            eos,
            random: StdRng::seed_from_u64(seed),
            seen: prompt.iter().copied().collect(),
            sampled_counts: HashMap::new(),
            sampled: 0,
        }
    }

    pub fn ends_answer(&self, id: u32) -> bool {
        (id == self.eos && !self.params.ignore_eos) || self.params.stop_token_ids.contains(&id)
    }

    pub fn sample(&mut self, logits: &[f32]) -> u32 {
        let mut candidates: Vec<(u32, f32)> =
            (0..).zip(logits).map(|(id, &logit)| (id, self.adjust(id, logit))).collect();
        candidates.sort_by(|a, b| b.1.total_cmp(&a.1));
        let id = self.pick(candidates).unwrap_or(self.eos);
        self.seen.insert(id);
        *self.sampled_counts.entry(id).or_default() += 1;
        self.sampled += 1;
        id
    }

    fn adjust(&self, id: u32, mut logit: f32) -> f32 {
        let params = self.params;
        if self.sampled < params.min_tokens && self.ends_answer(id) {
            return f32::NEG_INFINITY;
        }
        logit += params.logit_bias.get(&id.cast_signed()).unwrap_or(&0.0);
        if params.repetition_penalty > 0.0 && self.seen.contains(&id) {
            logit *= params.repetition_penalty.powi(if logit > 0.0 { -1 } else { 1 });
        }
        let count = self.sampled_counts.get(&id).map(|&count| count as f32);
        logit
            - count.map_or(0.0, |count| count * params.frequency_penalty + params.presence_penalty)
    }

    /// `candidates` come best first.
    fn pick(&mut self, mut candidates: Vec<(u32, f32)>) -> Option<u32> {
        let SamplingParams { temperature, top_k, top_p, min_p, .. } = *self.params;
        let temperature = temperature.unwrap_or(1.0);
        let &(best, best_logit) = candidates.first()?;
        if temperature < MIN_TEMPERATURE {
            return Some(best);
        }
        if top_k > 0 {
            candidates.truncate(top_k as usize);
        }
        // Relative to the best, whose weight is 1.
        let weight = |&(_, logit): &(u32, f32)| f64::from((logit - best_logit) / temperature).exp();
        let weights = candidates.iter().map(weight).take_while(|&weight| weight >= min_p.into());
        let running_sums: Vec<f64> = weights
            .scan(0.0, |sum, weight| {
                *sum += weight;
                Some(*sum)
            })
            .collect();
        let Some(total) = running_sums.last() else { return Some(best) };
        let reaching = |mass: f64| running_sums.partition_point(|&sum| sum < mass);
        let top_p = if top_p > 0.0 { top_p.min(1.0) } else { 1.0 };
        let nucleus = running_sums.get(reaching(total * f64::from(top_p))).unwrap_or(total);
        candidates.get(reaching(nucleus * self.random.random::<f64>())).map(|&(id, _)| id)
    }
}

/// The logprob of `id` before any sampling field acts, and a list of `length` that starts with it.
pub(crate) fn score(logits: &[f32], id: u32, length: usize) -> (f32, TopLogprobs) {
    let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from(logit - best).exp()).sum();
    let logprob = |id: u32| logits[id as usize] - best - total.ln() as f32;

    let mut others: Vec<u32> = (0..logits.len() as u32).filter(|&other| other != id).collect();
    let best_first = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]);
    if length < others.len() {
        others.select_nth_unstable_by(length, best_first);
        others.truncate(length);
    }
    others.sort_by(best_first);
    let token_ids: Vec<u32> = std::iter::once(id).chain(others).take(length).collect();
    let values = token_ids.iter().map(|&id| logprob(id)).collect();
    (logprob(id), TopLogprobs { values, token_ids })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The ids that 300 seeds give for the probabilities 0.5, 0.3, 0.15 and 0.05, where id 0 is
    /// both the prompt and EOS.
    fn reachable(params: SamplingParams, draws: usize) -> BTreeSet<u32> {
        let logits = [0.5f32, 0.3, 0.15, 0.05].map(f32::ln);
        let last_draw = |seed| {
            let params = SamplingParams { seed: Some(seed), ..params.clone() };
            let mut sampler = Sampler::new(&params, &[0], 0);
            (0..draws).fold(0, |_, _| sampler.sample(&logits))
        };
        (0..300).map(last_draw).collect()
    }

    #[test]
    fn each_field_narrows_or_moves_the_choice() {
        let random = SamplingParams::default;
        let greedy = || SamplingParams { temperature: Some(0.0), ..random() };
        for (params, draws, ids) in [
            (random(), 1, &[0, 1, 2, 3][..]),
            (greedy(), 2, &[0]),
            (SamplingParams { top_k: 2, ..random() }, 1, &[0, 1]),
            (SamplingParams { top_p: 0.85, ..random() }, 1, &[0, 1, 2]),
            (SamplingParams { min_p: 0.5, ..random() }, 1, &[0, 1]),
            (SamplingParams { min_tokens: 1, ..random() }, 1, &[1, 2, 3]),
            (SamplingParams { logit_bias: [(3, 5.0)].into(), ..greedy() }, 1, &[3]),
            (SamplingParams { repetition_penalty: 2.0, ..greedy() }, 1, &[1]),
            (SamplingParams { presence_penalty: 1.0, ..greedy() }, 2, &[1]),
            (SamplingParams { frequency_penalty: 0.3, ..greedy() }, 3, &[1]),
        ] {
            assert_eq!(Vec::from_iter(reachable(params.clone(), draws)), ids, "{params:?}");
        }
    }
}
