use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use tonic::{Code, Status};

/// One real call, from `tests/recordings`.
/// Its JSON view leaves out zeros. In `sglang-native`, the model's folder was renamed to one of the same length.
pub struct Recording(pub Value);

impl Recording {
    pub fn load(folder: &str, name: &str) -> Self {
        let path = format!("{}/../recordings/{folder}/{name}.json", env!("CARGO_MANIFEST_DIR"));
        let bytes = std::fs::read(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
        Self(serde_json::from_slice(&bytes).unwrap())
    }

    pub fn method(&self) -> String {
        let text = |field: &str| self.0[field].as_str().unwrap();
        format!("{}/{}", text("service"), text("rpc"))
    }

    pub fn request_bytes(&self) -> Vec<u8> {
        bytes(&self.0["request_b64"])
    }

    pub fn response_bytes(&self) -> Vec<Vec<u8>> {
        self.0["responses_b64"].as_array().unwrap().iter().map(bytes).collect()
    }

    /// The sampled ids, from the recording's JSON and so not through our `.proto`.
    pub fn token_ids(&self) -> Vec<u32> {
        let ids =
            self.in_responses(["/chunk/token_ids", "/outputs/token_ids", "/frame/output_ids/ids"]);
        ids.iter().map(|id| id.as_u64().unwrap() as u32).collect()
    }

    pub fn logprobs(&self) -> Vec<f32> {
        let values = self.in_responses([
            "/chunk/output_logprobs/token_logprobs",
            "/outputs/logprobs",
            "/frame/meta_info/output_token_logprobs/entries",
        ]);
        values
            .iter()
            .map(|value| value.get("logprob").unwrap_or(value).as_f64().unwrap() as f32)
            .collect()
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

    /// What the responses list at one of these places. A `frame` may repeat those before it.
    fn in_responses(&self, places: [&str; 3]) -> Vec<Value> {
        let mut all = Vec::new();
        for response in self.0["responses"].as_array().unwrap() {
            if response["frame"].is_object() && self.0["incremental"] != true {
                all.clear();
            }
            let lists = places.iter().filter_map(|place| response.pointer(place)?.as_array());
            all.extend(lists.flatten().cloned());
        }
        all
    }
}

fn bytes(base64: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(base64.as_str().unwrap()).unwrap()
}
