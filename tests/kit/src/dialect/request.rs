use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use inferry_engine::Protocol;
use inferry_proto::{sglang_native, sglang_smg, trtllm, vllm_native, vllm_smg};
use prost::Message;
use serde_json::{Value, json};

/// What a request tells its engine, in the job's own words. A value that is left to the engine's
/// default is null.
pub struct Seen(pub Value);

impl Seen {
    pub fn read(protocol: Protocol, bytes: &[u8]) -> Self {
        let mut seen = match protocol {
            Protocol::VllmSmg => from_vllm_smg(Message::decode(bytes).unwrap()),
            Protocol::VllmNative => from_vllm_native(Message::decode(bytes).unwrap()),
            Protocol::SglangSmg => from_sglang_smg(Message::decode(bytes).unwrap()),
            Protocol::SglangNative => from_sglang_native(Message::decode(bytes).unwrap()),
            Protocol::Trtllm => from_trtllm(Message::decode(bytes).unwrap()),
        };
        if seen["top_k"] == -1 {
            seen["top_k"] = 0.into();
        }
        Self(seen)
    }

    pub fn prompt(&self) -> Vec<u32> {
        serde_json::from_value(self.0["prompt"].clone()).unwrap()
    }
}

/// A constraint's variant and value, such as `Regex("a+")`.
fn shown(constraint: Option<impl std::fmt::Debug>) -> Option<String> {
    constraint.map(|constraint| format!("{constraint:?}"))
}

fn data_url(media_type: &str, bytes: &[u8]) -> String {
    format!("data:{media_type};base64,{}", STANDARD.encode(bytes))
}

fn from_vllm_smg(request: vllm_smg::GenerateRequest) -> Value {
    let p = request.sampling_params.unwrap();
    // The sampled token takes one place in the list.
    let alternatives = |length: Option<i32>| length.map(|length| (length - 1).max(0));
    json!({
        "id": request.request_id, "streams": request.stream, "n": p.n,
        "prompt": request.tokenized.unwrap().input_ids, "max_tokens": p.max_tokens, "min_tokens": p.min_tokens,
        "temperature": p.temperature, "top_p": p.top_p, "top_k": p.top_k, "min_p": p.min_p, "seed": p.seed,
        "frequency_penalty": p.frequency_penalty, "presence_penalty": p.presence_penalty,
        "repetition_penalty": p.repetition_penalty, "logit_bias": p.logit_bias,
        "stop_token_ids": p.stop_token_ids, "ignore_eos": p.ignore_eos, "constraint": shown(p.constraint),
        "logprobs": alternatives(p.logprobs), "prompt_logprobs": alternatives(p.prompt_logprobs),
        "rank": request.data_parallel_rank,
        "images": Vec::from_iter(request.media_refs.unwrap_or_default().items.into_iter().map(|it| it.url)),
        "handover": request.kv_transfer_params_json.map(|text| serde_json::from_str::<Value>(&text).unwrap()),
    })
}

fn from_vllm_native(request: vllm_native::GenerateRequest) -> Value {
    let (p, d) = (request.sampling.unwrap_or_default(), request.decoding.unwrap_or_default());
    let (stopping, r) = (request.stopping.unwrap(), request.response.unwrap());
    let cache_salt =
        request.kv.as_ref().map(|kv| kv.cache_salt.clone()).filter(|it| !it.is_empty());
    let handover = request.kv.and_then(|kv| kv.kv_transfer_params).map(|params| {
        let is_true = |value: inferry_proto::Value| {
            value.kind == Some(inferry_proto::value::Kind::BoolValue(true))
        };
        BTreeMap::from_iter(params.fields.into_iter().map(|(name, value)| (name, is_true(value))))
    });
    json!({
        "id": request.request_id, "streams": r.output_token_ids && r.output_text == Some(false), "n": p.num_sequences,
        "prompt": request.token_ids.unwrap().ids, "max_tokens": stopping.max_new_tokens, "min_tokens": stopping.min_new_tokens,
        "temperature": request.temperature, "top_p": p.top_p, "top_k": p.top_k, "min_p": p.min_p, "seed": p.seed,
        "frequency_penalty": d.frequency_penalty, "presence_penalty": d.presence_penalty,
        "repetition_penalty": d.repetition_penalty, "logit_bias": d.logit_bias,
        "stop_token_ids": stopping.stop_token_ids, "ignore_eos": stopping.ignore_eos, "constraint": shown(d.structured_output),
        "logprobs": r.output_logprobs.then(|| r.output_candidates.unwrap_or_default().top_n()),
        "prompt_logprobs": (r.prompt_logprobs && r.prompt_token_ids).then(|| r.prompt_candidates.unwrap_or_default().top_n()),
        "handover": handover, "cache_salt": cache_salt, "lora": request.lora_name,
        "images": Vec::from_iter(request.media.iter().map(|it| data_url(&it.mime_type, it.raw_bytes()))),
        "allowed_token_ids": d.allowed_token_ids,
        "bad_words": Vec::from_iter(d.bad_words_token_ids.iter().map(|word| &word.ids)),
    })
}

fn from_sglang_smg(request: sglang_smg::GenerateRequest) -> Value {
    let p = request.sampling_params.unwrap();
    let logprobs = request.return_logprob.then_some(request.top_logprobs_num);
    json!({
        "id": request.request_id, "streams": request.stream, "n": p.n,
        "prompt": request.tokenized.unwrap().input_ids, "max_tokens": p.max_new_tokens, "min_tokens": p.min_new_tokens,
        "temperature": p.temperature, "top_p": p.top_p, "top_k": p.top_k, "min_p": p.min_p,
        "frequency_penalty": p.frequency_penalty, "presence_penalty": p.presence_penalty,
        "repetition_penalty": p.repetition_penalty, "logit_bias": p.logit_bias,
        "stop_token_ids": p.stop_token_ids, "ignore_eos": p.ignore_eos, "constraint": shown(p.constraint),
        "logprobs": logprobs, "prompt_logprobs": logprobs.filter(|_| request.logprob_start_len != -1),
        "hidden_states": request.return_hidden_states,
        "bootstrap": request.disaggregated_params.map(|at| json!([at.bootstrap_host, at.bootstrap_port, at.bootstrap_room])),
    })
}

fn from_sglang_native(request: sglang_native::GenerateRequest) -> Value {
    let p = request.sampling_params.unwrap().one.unwrap();
    let flag = |flag: Option<sglang_native::OneBool>| flag.unwrap_or_default().one();
    let whole = |number: Option<sglang_native::OneInt>| number.unwrap_or_default().one();
    let logprobs = flag(request.return_logprob).then(|| whole(request.top_logprobs_num));
    let images = request.image_data.and_then(|it| it.many).unwrap_or_default().items;
    let bootstrap = request.bootstrap_host.map(|host| {
        let [port, room] = [request.bootstrap_port, request.bootstrap_room]
            .map(|number| whole(number.unwrap().one));
        json!([host.one.unwrap().one, port, room])
    });
    json!({
        "id": request.rid.unwrap().one, "streams": request.stream, "n": p.n,
        "prompt": request.input_ids.unwrap().one.unwrap().ids, "max_tokens": p.max_new_tokens, "min_tokens": p.min_new_tokens,
        "temperature": p.temperature, "top_p": p.top_p, "top_k": p.top_k, "min_p": p.min_p, "seed": p.sampling_seed,
        "frequency_penalty": p.frequency_penalty, "presence_penalty": p.presence_penalty,
        "repetition_penalty": p.repetition_penalty, "logit_bias": p.logit_bias,
        "stop_token_ids": p.stop_token_ids.unwrap_or_default().items, "ignore_eos": p.ignore_eos, "constraint": shown(p.constraint),
        "logprobs": logprobs, "prompt_logprobs": logprobs.filter(|_| whole(request.logprob_start_len) != -1),
        "hidden_states": flag(request.return_hidden_states), "bootstrap": bootstrap,
        "cache_salt": request.cache_salt.map(|salt| salt.one), "fills_context": p.use_remaining_context,
        "images": Vec::from_iter(images.into_iter().map(|it| it.value.unwrap().source)),
    })
}

fn from_trtllm(request: trtllm::GenerateRequest) -> Value {
    let (p, output) = (request.sampling_config.unwrap(), request.output_config.unwrap());
    assert!(matches!(request.embedding_bias.len(), 0 | 300), "any other length fails every call");
    let biases = BTreeMap::from_iter(
        request.embedding_bias.into_iter().enumerate().filter(|(_, bias)| *bias != 0.0),
    );
    // The tests' tokenizers have a token for each byte.
    let texts = request.bad.iter().map(|text| json!(text.as_bytes()));
    let bad_words = Vec::from_iter(request.bad_token_ids.iter().map(|id| json!([id])).chain(texts));
    let guide = request.guided_decoding.filter(|guide| !guide.guide.is_empty());
    json!({
        "id": request.request_id, "streams": request.streaming && request.include_stop_token_in_output, "n": p.num_return_sequences,
        "prompt": request.tokenized.unwrap().input_ids, "max_tokens": request.max_tokens, "min_tokens": p.min_tokens,
        "temperature": p.temperature, "top_p": p.top_p, "top_k": p.top_k, "min_p": p.min_p, "seed": p.seed,
        "frequency_penalty": p.frequency_penalty, "presence_penalty": p.presence_penalty,
        "repetition_penalty": p.repetition_penalty, "logit_bias": biases,
        "stop_token_ids": request.stop_token_ids, "ignore_eos": request.ignore_eos,
        "constraint": guide.map(|guide| format!("{:?}({:?})", guide.guide_type(), guide.guide)),
        "logprobs": output.logprobs, "prompt_logprobs": output.prompt_logprobs, "bad_words": bad_words,
        "images": Vec::from_iter(request.multimodal_input.unwrap_or_default().image_data.iter().map(|it| data_url("image/png", it))),
    })
}
