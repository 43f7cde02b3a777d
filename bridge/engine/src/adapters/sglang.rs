//! What SGLang's two protocols have in common.

use super::{Profile, Role};

/// Neither protocol has a constraint for any JSON.
pub(super) const ANY_OBJECT: &str = r#"{"type":"object"}"#;

impl Profile {
    pub(super) fn with_sglang_settings(
        mut self,
        mode: &str,
        bootstrap_port: u32,
        skips_tokenizer: bool,
    ) -> Self {
        self.role = Some(match mode {
            "prefill" => Role::Prefill,
            "decode" => Role::Decode,
            _ => Role::Whole,
        });
        self.bootstrap_port = bootstrap_port.try_into().unwrap_or(0);
        if skips_tokenizer {
            let capabilities = &mut self.info.capabilities;
            capabilities.engine.push_str(" with --skip-tokenizer-init");
            (capabilities.constraints, capabilities.min_tokens) = (false, false);
        }
        self
    }
}

/// Where in the prompt its logprobs start. Unless told that there are none, SGLang works them out
/// and passes over its cache.
pub(super) fn logprob_start(prompt_logprobs: Option<u32>) -> i32 {
    if prompt_logprobs.is_some() { 0 } else { -1 }
}
