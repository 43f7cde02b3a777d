//! What a server must be like to take a worker's calls.

use inferry_generation::{Constraint, EngineInfo, Generation, Weights};

use crate::Protocol;
use crate::adapters::{Profile, Role};

/// What the worker's flags and its tokenizer say of the model.
#[derive(Clone, Copy, Debug)]
pub struct Expectation {
    pub tokenizer_size: u32,
    /// No flag names the model, so all servers must agree on its name.
    pub same_name: bool,
    /// No flag names the revision, so all servers must agree on their weights.
    pub same_weights: bool,
}

impl Expectation {
    /// `fleet` is what the servers that were there at the start said.
    pub(crate) fn check(self, profile: &Profile, fleet: &EngineInfo) -> Result<(), String> {
        let server = &profile.info;
        if let (Some(name), Some(other)) = (&server.model, &fleet.model)
            && self.same_name
            && name != other
        {
            return Err(format!(
                "it serves {name:?} and another {other:?}: if they are one model, set --model"
            ));
        }
        match (server.vocab_size, self.tokenizer_size) {
            // Models pad their vocabulary, and tokenizers may have a few ids that their model lacks.
            (Some(size), ours)
                if size.abs_diff(ours) > (size / 10).max(if size > ours { 4096 } else { 64 }) =>
            {
                Err(format!(
                    "its vocabulary has {size} ids and the tokenizer {ours}: set --tokenizer to the model's own"
                ))
            }
            _ => Ok(()),
        }
    }

    /// How a server's weights differ from the worker's, if they do.
    pub(crate) fn other_weights(self, profile: &Profile, fleet: &Weights) -> Option<String> {
        let Weights { checkpoint, version, adapter } = &profile.info.weights;
        let tells_version = profile.protocol.reports_weight_version();
        let difference = match (checkpoint, &fleet.checkpoint) {
            _ if adapter.is_some() != fleet.adapter.is_some() => {
                return Some("only one of it and the worker has the LoRA adapter".to_owned());
            }
            _ if !self.same_weights => return None,
            (Some(own), Some(other)) if own != other => format!("checkpoint {own:?}"),
            _ if *version != fleet.version && (tells_version || version.is_some()) => {
                format!("weight version {:?}", version.as_deref().unwrap_or("default"))
            }
            _ if *adapter != fleet.adapter => "LoRA adapter".to_owned(),
            _ => return None,
        };
        Some(format!("its {difference} is not the worker's: if they are alike, set --revision"))
    }
}

/// How a server's answers differ in kind from the worker's, if they do. No flag overrides this.
pub(crate) fn other_pooling(server: &EngineInfo, fleet: &EngineInfo) -> Option<String> {
    let difference = match (&server.capabilities.pooling, &fleet.capabilities.pooling) {
        (None, None) => return None,
        (Some(own), Some(other)) if own.is_like(other.dimensions, &other.sample) => return None,
        (Some(_), Some(_)) => "its vectors are not those of the worker's other engines",
        _ => "only one of it and the worker embeds",
    };
    Some(format!("{difference}: give it a worker of its own, with another --model"))
}

/// SGLang dies of a call that does not suit its role.
pub(crate) fn check_role(server: &Profile, role: Role) -> Result<(), String> {
    let problem = match (server.role, role) {
        (_, Role::Prefill | Role::Decode) if server.embeds() => {
            "it embeds, which has no decode to split off, so leave out --prefill"
        }
        (_, Role::Prefill | Role::Decode) if server.protocol == Protocol::Trtllm => {
            "TensorRT-LLM's protocol can't split prefill from decode, so leave out --prefill"
        }
        (Some(Role::Prefill), Role::Prefill) if server.bootstrap_port == 0 => {
            "it reports no bootstrap port"
        }
        (Some(actual), _) if actual == role => return Ok(()),
        (None, _) => return Ok(()),
        (Some(Role::Prefill), _) => "it is a prefill server, so name it with --prefill",
        (Some(Role::Decode), Role::Whole) => {
            "it is a decode server, so add its prefill server with --prefill"
        }
        (Some(Role::Decode), _) => "it is a decode server, so name it with --engine",
        (Some(Role::Whole), _) => {
            "with --prefill, SGLang must be started with --disaggregation-mode"
        }
    };
    Err(problem.to_owned())
}

/// Jobs are checked against `fleet`. A server that joined later may not be able to do all that.
pub(crate) fn can_take(server: &EngineInfo, fleet: &EngineInfo, call: &Generation) -> bool {
    let (able, sampling) = (&server.capabilities, &call.sampling);
    let fits_seed =
        |seed| able.seeded && able.seeds.contains(&seed) && able.unset_seed != Some(seed);
    let id_limit = server.vocab_size.unwrap_or(u32::MAX);
    let mut ids =
        call.prompt.iter().chain(&sampling.stop_token_ids).chain(&sampling.allowed_token_ids);
    let answer = if able.pooling.is_some() { 0 } else { call.min_tokens.max(1) };
    call.prompt.len() + answer as usize <= server.context_length as usize
        && (able.constraints || sampling.constraint.is_none())
        && (able.structural_tags || !matches!(sampling.constraint, Some(Constraint::StructuralTag(_))))
        && (able.min_tokens || call.min_tokens == 0)
        && (able.hidden_states || !sampling.hidden_states)
        && (able.allowed_token_ids || sampling.allowed_token_ids.is_empty())
        && (able.images || sampling.images.is_empty())
        && (able.bad_words || sampling.bad_words.is_empty())
        // If the fleet takes no salt, this is a tenant's, of which the operator was warned.
        && (able.cache_salt || !fleet.capabilities.cache_salt || sampling.cache_salt.is_none())
        && sampling.repetition_penalty <= able.max_repetition_penalty.into()
        && sampling.logit_bias.iter().all(|&(id, _)| id < able.biasable_ids.min(id_limit))
        && (sampling.logit_bias.is_empty() || able.takes_bias(sampling.vocab_size))
        // If the fleet takes no seed, the job was warned.
        && (!fleet.capabilities.seeded || call.seed.is_none_or(fits_seed))
        && (fleet.vocab_size.is_some_and(|size| size <= id_limit) || ids.all(|&id| id < id_limit))
}
