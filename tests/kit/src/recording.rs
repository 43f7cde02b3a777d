use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use inferry_proto::vllm_smg::GenerateRequest;
use prost::Message;
use serde_json::Value;
use tonic::{Code, Status};

/// One real call, from `tests/recordings`.
pub struct Recording(pub Value);

impl Recording {
    pub fn load(folder: &str, name: &str) -> Self {
        let path = format!("{}/../recordings/{folder}/{name}.json", env!("CARGO_MANIFEST_DIR"));
        let bytes = std::fs::read(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
        Self(serde_json::from_slice(&bytes).unwrap())
    }

    pub fn request(&self) -> GenerateRequest {
        GenerateRequest::decode(bytes(&self.0["request_b64"]).as_slice()).unwrap()
    }

    pub fn response_bytes(&self) -> Vec<Vec<u8>> {
        self.0["responses_b64"].as_array().unwrap().iter().map(bytes).collect()
    }

    /// The sampled ids, from the recording's JSON and so not through our `.proto`.
    pub fn token_ids(&self) -> Vec<u32> {
        let ids = self.in_chunks("/chunk/token_ids");
        ids.map(|id| id.as_u64().unwrap() as u32).collect()
    }

    pub fn logprobs(&self) -> Vec<f32> {
        let values = self.in_chunks("/chunk/output_logprobs/token_logprobs");
        values.map(|value| value.as_f64().unwrap() as f32).collect()
    }

    pub fn failure(&self) -> Option<Status> {
        let code = match self.0["status"]["code"].as_str().unwrap() {
            "OK" => return None,
            "INTERNAL" => Code::Internal,
            "INVALID_ARGUMENT" => Code::InvalidArgument,
            "UNAVAILABLE" => Code::Unavailable,
            other => panic!("no gRPC code is known for {other}"),
        };
        Some(Status::new(code, self.0["status"]["details"].as_str().unwrap()))
    }

    fn in_chunks(&self, pointer: &'static str) -> impl Iterator<Item = &Value> {
        let responses = self.0["responses"].as_array().unwrap().iter();
        responses.filter_map(move |response| response.pointer(pointer)?.as_array()).flatten()
    }
}

fn bytes(base64: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(base64.as_str().unwrap()).unwrap()
}
