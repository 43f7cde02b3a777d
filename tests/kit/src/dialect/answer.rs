use inferry_engine::Protocol;
use inferry_proto::value::Kind;
use inferry_proto::{Struct, sglang_native, sglang_smg, smg, trtllm, vllm_native, vllm_smg};
use prost::Message;

use super::Seen;

/// The one key of the `kv_transfer_params` that a vLLM prefill server hands over. It is true.
pub const HANDOVER: &str = "do_remote_prefill";

/// An engine's answer. Each token has the logprob -4, and its likeliest alternatives are the ids
/// 1, 2 and 3, at -1, -2 and -3. A token's hidden state is its id.
pub struct Sampled {
    pub ids: Vec<u32>,
    /// `stop`, `length` or `abort`.
    pub finish: &'static str,
    pub cached_tokens: u32,
}

/// What each image adds to the prompt.
pub const IMAGE_TOKENS: u32 = 63;

const LOGPROB: f32 = -4.0;

struct Asked {
    prompt: Vec<u32>,
    prompt_tokens: u32,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    hidden_states: bool,
    hands_over: bool,
}

fn best(count: usize) -> Vec<(u32, f32)> {
    (1..=3).map(|id| (id, -(id as f32))).take(count).collect()
}

/// vLLM's SMG list and TensorRT-LLM's have the sampled token too.
fn with_sampled(id: u32, count: usize) -> Vec<(u32, f32)> {
    [vec![(id, LOGPROB)], best(count)].concat()
}

impl Sampled {
    /// The messages with which this protocol answers that request, a token in each.
    pub fn messages(&self, protocol: Protocol, seen: &Seen) -> Vec<Vec<u8>> {
        let count = |field: &str| seen.0[field].as_u64().map(|count| count as usize);
        let images = seen.0["images"].as_array().map_or(0, Vec::len) as u32;
        let asked = Asked {
            prompt: seen.prompt(),
            prompt_tokens: seen.prompt().len() as u32 + images * IMAGE_TOKENS,
            logprobs: count("logprobs"),
            prompt_logprobs: count("prompt_logprobs"),
            hidden_states: seen.0["hidden_states"] == true,
            hands_over: seen.0["handover"]["do_remote_decode"] == true,
        };
        match protocol {
            Protocol::VllmSmg => self.vllm_smg(&asked),
            Protocol::VllmNative => self.vllm_native(&asked),
            Protocol::SglangSmg => self.sglang_smg(&asked),
            Protocol::SglangNative => self.sglang_native(&asked),
            Protocol::Trtllm => self.trtllm(&asked),
        }
    }

    fn vllm_smg(&self, asked: &Asked) -> Vec<Vec<u8>> {
        use vllm_smg::{generate_response::Response, *};
        let chunks = self.ids.iter().enumerate().map(|(at, &id)| {
            let (output_logprobs, input_logprobs) = smg_logprobs(asked, at, id, with_sampled);
            Response::Chunk(Chunk {
                token_ids: vec![id],
                prompt_tokens: asked.prompt_tokens,
                output_logprobs,
                input_logprobs,
                ..Chunk::default()
            })
        });
        let complete = Response::Complete(Complete {
            finish_reason: self.finish.to_owned(),
            cached_tokens: self.cached_tokens,
            kv_transfer_params_json: asked.hands_over.then(|| format!(r#"{{"{HANDOVER}":true}}"#)),
        });
        chunks
            .chain([complete])
            .map(|response| GenerateResponse { response: Some(response) }.encode_to_vec())
            .collect()
    }

    fn sglang_smg(&self, asked: &Asked) -> Vec<Vec<u8>> {
        use sglang_smg::{generate_response::Response, *};
        let cached_tokens = self.cached_tokens;
        let chunks = self.ids.iter().enumerate().map(|(at, &id)| {
            let (output_logprobs, input_logprobs) =
                smg_logprobs(asked, at, id, |_, count| best(count));
            Response::Chunk(Chunk {
                token_ids: vec![id],
                cached_tokens,
                output_logprobs,
                input_logprobs,
                ..Chunk::default()
            })
        });
        let states = self
            .ids
            .iter()
            .filter(|_| asked.hidden_states)
            .map(|&id| HiddenStates { values: vec![id as f32] });
        let complete = Response::Complete(Complete {
            finish_reason: self.finish.to_owned(),
            cached_tokens,
            all_hidden_states: states.collect(),
        });
        chunks
            .chain([complete])
            .map(|response| GenerateResponse { response: Some(response) }.encode_to_vec())
            .collect()
    }

    fn vllm_native(&self, asked: &Asked) -> Vec<Vec<u8>> {
        use vllm_native::{finish_info::Reason, *};
        // Its lists grow to the longest that any call in the batch asked for.
        let list = || Candidates {
            tokens: best(3).into_iter().map(|(id, logprob)| Candidate { id, logprob }).collect(),
        };
        let prompt_info = asked.prompt_logprobs.map_or_else(PromptInfo::default, |_| PromptInfo {
            token_ids: asked.prompt.clone(),
            logprobs: (0..asked.prompt.len())
                .map(|at| if at == 0 { 0.0 } else { LOGPROB })
                .collect(),
            candidate_tokens: vec![list(); asked.prompt.len()],
            ..PromptInfo::default()
        });
        let prompt_info = PromptInfo { num_prompt_tokens: asked.prompt_tokens, ..prompt_info };
        let output = |&id: &u32| Output {
            token_ids: vec![id],
            logprobs: asked.logprobs.iter().map(|_| LOGPROB).collect(),
            candidate_tokens: asked.logprobs.iter().map(|_| list()).collect(),
            ..Output::default()
        };
        let mut outputs: Vec<_> = self.ids.iter().map(output).collect();
        let reason = match self.finish {
            "stop" => Reason::Stop,
            "length" => Reason::Length,
            _ => Reason::Aborted,
        };
        if reason == Reason::Aborted || outputs.is_empty() {
            outputs.push(Output::default());
        }
        let handover =
            (HANDOVER.to_owned(), inferry_proto::Value { kind: Some(Kind::BoolValue(true)) });
        outputs.last_mut().unwrap().finish_info = Some(FinishInfo {
            finish_reason: reason.into(),
            kv_transfer_params: asked.hands_over.then(|| Struct { fields: [handover].into() }),
            num_cached_tokens: Some(self.cached_tokens),
        });
        let outputs = outputs
            .into_iter()
            .map(|output| GenerateResponse { prompt_info: None, outputs: Some(output) });
        let first = GenerateResponse { prompt_info: Some(prompt_info), outputs: None };
        std::iter::once(first).chain(outputs).map(|response| response.encode_to_vec()).collect()
    }

    fn sglang_native(&self, asked: &Asked) -> Vec<Vec<u8>> {
        use sglang_native::{finish_reason::Kind, *};
        let entry =
            |(id, value): (u32, f32)| Logprob { token_id: id.into(), logprob: Some(value.into()) };
        let entries = |ids: &[u32]| Logprobs {
            entries: ids.iter().map(|&id| entry((id, LOGPROB))).collect(),
        };
        let lists = |ids: &[u32], count: Option<usize>| {
            let row = Some(Logprobs {
                entries: best(count.unwrap_or(0)).into_iter().map(entry).collect(),
            });
            vec![TopLogprobs { row }; if count > Some(0) { ids.len() } else { 0 }]
        };
        let frame = |ids: &[u32], kind: Option<Kind>| {
            let meta_info = MetaInfo {
                prompt_tokens: asked.prompt_tokens,
                finish_reason: kind.map(|kind| FinishReason { kind: Some(kind) }),
                output_token_logprobs: asked.logprobs.map(|_| entries(ids)),
                input_token_logprobs: asked.prompt_logprobs.map(|_| entries(&asked.prompt)),
                output_top_logprobs: lists(ids, asked.logprobs),
                input_top_logprobs: lists(&asked.prompt, asked.prompt_logprobs),
                hidden_states: ids
                    .iter()
                    .filter(|_| asked.hidden_states)
                    .map(|&id| HiddenStates { values: vec![id.into()] })
                    .collect(),
                cached_tokens: self.cached_tokens,
            };
            let output_ids =
                Some(TokenIds { ids: ids.iter().map(|id| id.cast_signed()).collect() });
            StreamItem {
                item: Some(stream_item::Item::Frame(Frame {
                    meta_info: Some(meta_info),
                    output_ids,
                })),
            }
            .encode_to_vec()
        };
        let (kind, unfinished) = match self.finish {
            "stop" => (Kind::Stop(Empty {}), self.ids.len().saturating_sub(1)),
            "length" => (Kind::Length(Empty {}), self.ids.len().saturating_sub(1)),
            _ => (Kind::Abort(Abort::default()), self.ids.len()),
        };
        (1..=unfinished)
            .map(|end| frame(&self.ids[..end], None))
            .chain([frame(&self.ids, Some(kind))])
            .collect()
    }

    fn trtllm(&self, asked: &Asked) -> Vec<Vec<u8>> {
        use trtllm::{generate_response::Response, *};
        let entry = |token_id, logprob, listed: u32, count| {
            let top = with_sampled(listed, count)
                .into_iter()
                .map(|(token_id, logprob)| TopLogprob { token_id, logprob });
            TokenLogprob { token_id, logprob, top_logprobs: top.collect() }
        };
        let chunks = self.ids.iter().map(|&id| {
            let logprobs =
                asked.logprobs.iter().map(|&count| entry(id, LOGPROB, id, count)).collect();
            Response::Chunk(Chunk { token_ids: vec![id], logprobs, ..Chunk::default() })
        });
        // Off by one: an entry's list is for the next token, and its own value is no use.
        let pairs = || asked.prompt.iter().zip(asked.prompt[1..].iter().chain(&self.ids));
        let prompt_logprobs = asked
            .prompt_logprobs
            .iter()
            .flat_map(|&count| pairs().map(move |(&id, &next)| entry(id, 0.0, next, count)));
        let finish_reason = self.finish.replace("abort", "cancelled");
        let complete = Response::Complete(Complete {
            finish_reason,
            cached_tokens: self.cached_tokens,
            prompt_logprobs: prompt_logprobs.collect(),
        });
        chunks
            .chain([complete])
            .map(|response| GenerateResponse { response: Some(response) }.encode_to_vec())
            .collect()
    }
}

fn smg_logprobs(
    asked: &Asked,
    position: usize,
    id: u32,
    list: fn(u32, usize) -> Vec<(u32, f32)>,
) -> (Option<smg::OutputLogprobs>, Option<smg::InputLogprobs>) {
    let lists = |ids: &[u32], count| {
        let listed =
            ids.iter().filter(|_| count > 0).map(|&id| list(id, count).into_iter().unzip());
        listed.map(|(token_ids, values)| smg::TopLogprobs { values, token_ids }).collect()
    };
    let output = asked.logprobs.map(|count| smg::OutputLogprobs {
        token_logprobs: vec![LOGPROB],
        token_ids: vec![id],
        top_logprobs: lists(&[id], count),
    });
    let input = asked.prompt_logprobs.filter(|_| position == 0).map(|count| smg::InputLogprobs {
        token_logprobs: (0..asked.prompt.len())
            .map(|at| smg::InputLogprob { value: (at > 0).then_some(LOGPROB) })
            .collect(),
        token_ids: asked.prompt.clone(),
        top_logprobs: lists(&asked.prompt, count),
    });
    (output, input)
}
