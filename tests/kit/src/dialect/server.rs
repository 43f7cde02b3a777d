use std::sync::Arc;

use inferry_engine::Protocol;
use inferry_proto::health::{CheckResponse, check_response::Status};
use inferry_proto::value::Kind;
use inferry_proto::{Struct, Value, sglang_native, sglang_smg, smg, trtllm, vllm_native, vllm_smg};

use super::{Sampled, Seen};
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
    pub checkpoint: &'static str,
    pub lora: Option<&'static str>,
    pub weight_version: &'static str,
    /// SGLang's `disaggregation_mode`.
    pub mode: &'static str,
    pub skips_tokenizer: bool,
    pub is_healthy: bool,
    pub is_paused: bool,
    pub is_asleep: bool,
    pub ignores_constraints: bool,
    /// Data-parallel ranks, and for SGLang those on its machine, with their ports.
    pub ranks: u32,
    pub listeners: Vec<(u32, u16)>,
    /// Whether the test gets the calls of `Abort` and of `SubscribeKvEvents`.
    pub passes_aborts: bool,
    pub passes_events: bool,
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
            is_paused: false,
            is_asleep: false,
            ignores_constraints: false,
            ranks: 1,
            listeners: Vec::new(),
            passes_aborts: false,
            passes_events: false,
            checkpoint: MODEL,
            lora: None,
        }
    }

    pub fn script(&self) -> Script {
        let passed = [(self.passes_aborts, "/Abort"), (self.passes_events, "/SubscribeKvEvents")];
        let passed = passed.iter().filter(|it| it.0).map(|it| it.1.to_owned()).collect();
        let server = self.clone();
        Script {
            passed,
            answer: Some(Arc::new(move |it| server.answer_probe(it))),
            ..self.replies()
        }
    }

    fn answer_probe(&self, request: &[u8]) -> Option<Vec<Vec<u8>>> {
        let seen = Seen::read(self.protocol, request);
        let wants_digit = seen.0["constraint"].to_string().contains("[0-9]");
        let id = if wants_digit && !self.ignores_constraints { 48 } else { 97 };
        let sampled = Sampled { ids: vec![id], finish: "length", cached_tokens: 0 };
        (seen.prompt() == [100] && seen.0["max_tokens"] == 1)
            .then(|| sampled.messages(self.protocol, &seen))
    }

    fn replies(&self) -> Script {
        let model_path = self.checkpoint.to_owned();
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
                    model_path,
                    max_context_length: context,
                    vocab_size,
                    ..Default::default()
                };
                let server = vllm_smg::ServerInfo {
                    data_parallel_size: self.ranks.cast_signed(),
                    mm_processor: "inprocess".into(),
                };
                Script::new(info).with("vllm.grpc.engine.VllmEngine/GetServerInfo", &server).with(
                    "vllm.grpc.engine.VllmEngine/HealthCheck",
                    &smg::Health { healthy, message: String::new() },
                )
            }
            Protocol::VllmNative => {
                let lora = |name: &str| vllm_native::Lora {
                    lora_name: name.into(),
                    source_path: format!("/{name}"),
                };
                let adapters = Vec::from_iter(self.lora.map(lora));
                with_standard_health(Script::of("vllm.Inference/GenerateStream"))
                    .with(
                        "vllm.Control/GetModelInfo",
                        &vllm_native::ModelInfo {
                            served_model_name,
                            model_id: model_path,
                            supports_multimodal: true,
                        },
                    )
                    .with("vllm.Control/IsPaused", &vllm_native::Paused { paused: self.is_paused })
                    .with(
                        "vllm.Control/IsSleeping",
                        &vllm_native::Sleeping { sleeping: self.is_asleep },
                    )
                    .with("vllm.Control/ListLoras", &vllm_native::Loras { adapters })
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
                    model_path,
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
                    model_path,
                    weight_version: Some(weight_version),
                    ..Default::default()
                };
                let server = sglang_native::ServerInfo {
                    max_context_length: context,
                    disaggregation_mode: self.mode.to_owned(),
                    deployment_info: Some(sglang_native::Deployment {
                        disaggregation_bootstrap_port: Some(BOOTSTRAP_PORT),
                        dp_size: self.ranks,
                        node_listeners: (self.listeners.iter())
                            .map(|&(dp_rank, port)| sglang_native::Listener {
                                dp_rank,
                                grpc_port: port.into(),
                            })
                            .collect(),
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
                let info = trtllm::ModelInfo {
                    model_id: model_path,
                    max_input_len: 64,
                    max_seq_len: context.cast_signed(),
                    vocab_size: vocab_size.cast_signed(),
                };
                let status = if healthy { "OK" } else { "Executor is unhealthy" }.to_owned();
                Script::of("trtllm.TrtllmService/Generate")
                    .with("trtllm.TrtllmService/GetModelInfo", &info)
                    .with("trtllm.TrtllmService/HealthCheck", &trtllm::Health { status })
            }
        }
    }
}
