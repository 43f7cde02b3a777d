//! A scripted engine that embeds, in either protocol that can.

use std::sync::Arc;

use inferry_engine::Protocol;
use inferry_proto::{sglang_smg, vllm_smg};
use prost::Message;

use crate::dialect::Server;
use crate::{Call, Script, Toy};

#[derive(Clone, Copy)]
pub struct Embedder {
    pub protocol: Protocol,
    pub dimensions: usize,
    /// It reads only the first token, where it would read all.
    pub pools_first: bool,
    /// The test gets the calls whose input has this token, and answers them.
    pub held: Option<u32>,
}

impl Embedder {
    pub const CONTEXT: usize = 16;

    pub fn new(protocol: Protocol) -> Self {
        Self { protocol, dimensions: 4, pools_first: false, held: None }
    }

    pub fn script(self) -> Script {
        let server = Server { context: Self::CONTEXT as u32, ..Server::new(self.protocol) };
        let script = server.script();
        let answer = move |request: &[u8]| {
            let request = sglang_smg::EmbedRequest::decode(request).unwrap();
            let ids = request.tokenized.unwrap().input_ids;
            let types = if self.protocol == Protocol::SglangSmg { ids.len() } else { 0 };
            assert_eq!(request.token_type_ids, vec![0; types], "SGLang would die");
            let is_held = self.held.is_some_and(|id| ids.contains(&id));
            (!is_held).then(|| vec![self.response(self.vector(&ids))])
        };
        Script {
            generate: script.generate.replace("/Generate", "/Embed"),
            answer: Some(Arc::new(answer)),
            tokenizer: Some(Toy::word_piece().files()),
            ..script
        }
    }

    /// Each number is the sum of the ids that it reads, plus its own position.
    pub fn vector(self, ids: &[u32]) -> Vec<f32> {
        let sum: u32 = ids.iter().take(if self.pools_first { 1 } else { ids.len() }).sum();
        (sum..).take(self.dimensions).map(|value| value as f32).collect()
    }

    pub fn answer(self, call: Call) {
        call.send_bytes(self.response(self.vector(call.prompt())));
    }

    pub fn response(self, embedding: Vec<f32>) -> Vec<u8> {
        match self.protocol {
            Protocol::SglangSmg => sglang_smg::EmbedResponse { embedding }.encode_to_vec(),
            _ => vllm_smg::EmbedResponse { embedding }.encode_to_vec(),
        }
    }
}
