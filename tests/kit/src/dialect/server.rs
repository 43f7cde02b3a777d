use inferry_engine::Protocol;
use inferry_proto::health::{CheckResponse, check_response::Status};
use inferry_proto::value::Kind;
use inferry_proto::{Struct, Value, sglang_native, sglang_smg, smg, trtllm, vllm_native, vllm_smg};

use crate::Script;

pub const MODEL: &str = "acme/Toy-2.5";
pub const BOOTSTRAP_PORT: u32 = 8998;

/// What a server says of itself.
#[derive(Clone)]
pub struct Server {
    pub protocol: Protocol,
    pub model: &'static str,
    pub context: u32,
    pub vocab_size: u32,
    pub weight_version: &'static str,
    /// SGLang's `disaggregation_mode`.
    pub mode: &'static str,
    pub skips_tokenizer: bool,
    pub is_healthy: bool,
}

impl Server {
    pub fn new(protocol: Protocol) -> Self {
        Self {
            protocol,
            model: MODEL,
            context: 500,
            vocab_size: 300,
            weight_version: "default",
            mode: "null",
            skips_tokenizer: false,
            is_healthy: true,
        }
    }

    pub fn script(&self) -> Script {
        let Self { context, vocab_size, is_healthy: healthy, skips_tokenizer, .. } = *self;
        let (served_model_name, weight_version) =
            (self.model.to_owned(), self.weight_version.to_owned());
        let status = if healthy { Status::Serving } else { Status::NotServing };
        let with_standard_health = |script: Script| {
            script.with("grpc.health.v1.Health/Check", &CheckResponse { status: status.into() })
        };
        match self.protocol {
            Protocol::VllmSmg => {
                let info = vllm_smg::ModelInfo {
                    served_model_name,
                    max_context_length: context,
                    vocab_size,
                    ..Default::default()
                };
                Script::new(info).with(
                    "vllm.grpc.engine.VllmEngine/HealthCheck",
                    &smg::Health { healthy, message: String::new() },
                )
            }
            Protocol::VllmNative => {
                with_standard_health(Script::of("vllm.Inference/GenerateStream"))
                    .with(
                        "vllm.Control/GetModelInfo",
                        &vllm_native::ModelInfo { served_model_name, model_id: String::new() },
                    )
                    .with(
                        "vllm.Control/GetServerInfo",
                        &vllm_native::ServerInfo { max_model_len: context },
                    )
                    .with(
                        "vllm.Control/GetWeightVersion",
                        &vllm_native::WeightVersion { weight_version },
                    )
            }
            Protocol::SglangSmg => {
                let info = sglang_smg::ModelInfo {
                    served_model_name,
                    weight_version,
                    max_req_input_len: context.cast_signed(),
                    ..Default::default()
                };
                let arguments = [
                    ("disaggregation_mode", Kind::StringValue(self.mode.to_owned())),
                    ("disaggregation_bootstrap_port", Kind::NumberValue(BOOTSTRAP_PORT.into())),
                    ("skip_tokenizer_init", Kind::BoolValue(skips_tokenizer)),
                ];
                let fields = arguments
                    .map(|(name, kind)| (name.to_owned(), Value { kind: Some(kind) }))
                    .into();
                with_standard_health(Script::of("sglang.grpc.scheduler.SglangScheduler/Generate"))
                    .with("sglang.grpc.scheduler.SglangScheduler/GetModelInfo", &info)
                    .with(
                        "sglang.grpc.scheduler.SglangScheduler/GetServerInfo",
                        &sglang_smg::ServerInfo { server_args: Some(Struct { fields }) },
                    )
            }
            Protocol::SglangNative => {
                let info = sglang_native::ModelInfo {
                    served_model_name,
                    weight_version: Some(weight_version),
                    ..Default::default()
                };
                let server = sglang_native::ServerInfo {
                    max_context_length: context,
                    disaggregation_mode: self.mode.to_owned(),
                    deployment_info: Some(sglang_native::Deployment {
                        disaggregation_bootstrap_port: Some(BOOTSTRAP_PORT),
                    }),
                    skip_tokenizer_init: skips_tokenizer,
                    ..Default::default()
                };
                Script::of("sglang.api.v1.SglangService/Generate")
                    .with("sglang.api.v1.SglangService/GetModelInfo", &info)
                    .with("sglang.api.v1.SglangService/GetServerInfo", &server)
                    .with(
                        "sglang.api.v1.SglangService/HealthCheck",
                        &sglang_native::Health { healthy },
                    )
            }
            Protocol::Trtllm => {
                // Its size leaves out added tokens.
                let info = trtllm::ModelInfo {
                    model_id: served_model_name,
                    max_input_len: 64,
                    max_seq_len: context.cast_signed(),
                    vocab_size: 256,
                };
                let status = if healthy { "OK" } else { "Executor is unhealthy" }.to_owned();
                Script::of("trtllm.TrtllmService/Generate")
                    .with("trtllm.TrtllmService/GetModelInfo", &info)
                    .with("trtllm.TrtllmService/HealthCheck", &trtllm::Health { status })
            }
        }
    }
}
