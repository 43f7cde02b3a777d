use inferry_generation::Capabilities;
use tonic::transport::Channel;

use crate::EngineError;
use crate::adapters::{Adapter, Target, sglang_native, sglang_smg, trtllm, vllm_native, vllm_smg};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    VllmSmg,
    VllmNative,
    SglangSmg,
    SglangNative,
    Trtllm,
}

impl Protocol {
    pub const ALL: [Self; 5] =
        [Self::VllmSmg, Self::VllmNative, Self::SglangSmg, Self::SglangNative, Self::Trtllm];

    pub fn name(self) -> &'static str {
        match self {
            Self::VllmSmg => "vllm-smg",
            Self::VllmNative => "vllm-native",
            Self::SglangSmg => "sglang-smg",
            Self::SglangNative => "sglang-native",
            Self::Trtllm => "trtllm",
        }
    }

    pub fn is_sglang(self) -> bool {
        matches!(self, Self::SglangSmg | Self::SglangNative)
    }

    /// If so, no version is a version too.
    pub(crate) fn reports_weight_version(self) -> bool {
        self.is_sglang() || self == Self::VllmNative
    }

    /// What the protocol can do. One server's own settings may rule out more.
    pub fn capabilities(self) -> Capabilities {
        let named = |engine| Capabilities {
            allowed_token_ids: self == Self::VllmNative,
            bad_words: matches!(self, Self::VllmNative | Self::Trtllm),
            // That one takes only the tensors that a model's own Python code makes of an image.
            images: self != Self::SglangSmg,
            cache_salt: matches!(self, Self::VllmNative | Self::SglangNative),
            ..Capabilities::full(&format!("{engine} ({})", self.name()))
        };
        match self {
            Self::VllmSmg => Capabilities {
                hidden_states: false,
                seeds: i32::MIN.into()..=i32::MAX.into(),
                unset_seed: Some(-1),
                ..named("vLLM")
            },
            // It has the field, but always uses llguidance, which reads only an older kind of tag.
            Self::VllmNative => {
                Capabilities { structural_tags: false, hidden_states: false, ..named("vLLM") }
            }
            Self::SglangSmg => {
                Capabilities { raw_logprobs: false, seeded: false, ..named("SGLang") }
            }
            Self::SglangNative => {
                Capabilities { raw_logprobs: false, max_repetition_penalty: 2, ..named("SGLang") }
            }
            Self::Trtllm => Capabilities {
                hidden_states: false,
                seeds: 0..=i64::MAX,
                dense_bias: true,
                ..named("TensorRT-LLM")
            },
        }
    }

    /// Asks a server about its model. It is `Unimplemented` if the server speaks another protocol.
    pub(crate) async fn connect(
        self,
        channel: Channel,
        target: &Target,
    ) -> Result<Box<dyn Adapter>, EngineError> {
        Ok(match self {
            Self::VllmSmg => Box::new(vllm_smg::connect(channel).await?),
            Self::VllmNative => Box::new(vllm_native::connect(channel, target).await?),
            Self::SglangSmg => Box::new(sglang_smg::connect(channel).await?),
            Self::SglangNative => Box::new(sglang_native::connect(channel, target).await?),
            Self::Trtllm => Box::new(trtllm::connect(channel).await?),
        })
    }
}
