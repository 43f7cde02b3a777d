//! A Llama-style decoder in float32. candle-transformers has one, but it gives logits for the last
//! position only, and scoring a prompt needs them all.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, linear_no_bias, rms_norm};
use serde::Deserialize;

/// The fields of `config.json` that shape the network.
#[derive(Clone, Deserialize)]
pub(crate) struct Config {
    pub vocab_size: usize,
    pub eos_token_id: u32,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f64,
    rope_theta: f32,
}

impl Config {
    fn head_size(&self) -> usize {
        self.hidden_size / self.num_attention_heads.max(1)
    }
}

pub(crate) struct Llama {
    pub config: Config,
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    output: Linear,
}

struct Layer {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    attention_out: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

/// One sequence's keys and values so far, for each layer.
#[derive(Default)]
pub(crate) struct Cache {
    length: usize,
    layers: Vec<Option<(Tensor, Tensor)>>,
}

/// What attention needs to know of where the new tokens stand.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Llama {
    pub fn load(config: Config, safetensors: Vec<u8>) -> Result<Self> {
        let weights = VarBuilder::from_buffered_safetensors(safetensors, DType::F32, &Device::Cpu)?;
        let weights = weights.pp("model");
        let Config { vocab_size, hidden_size, rms_norm_eps, .. } = config;
        let embedding = candle_nn::embedding(vocab_size, hidden_size, weights.pp("embed_tokens"))?;
        Ok(Self {
            layers: (0..config.num_hidden_layers)
                .map(|index| Layer::load(&config, &weights.pp("layers").pp(index)))
                .collect::<Result<_>>()?,
            norm: rms_norm(hidden_size, rms_norm_eps, weights.pp("norm"))?,
            // SmolLM2 ties its output layer to its embedding.
            output: Linear::new(embedding.embeddings().clone(), None),
            embedding,
            config,
        })
    }

    /// Reads more tokens, and returns the logits that follow each of the last `wanted`.
    pub fn read(&self, ids: &[u32], wanted: usize, cache: &mut Cache) -> Result<Vec<Vec<f32>>> {
        let positions = Positions::new(&self.config, cache.length, ids.len())?;
        cache.length += ids.len();
        cache.layers.resize(self.layers.len(), None);
        let mut hidden = self.embedding.forward(&Tensor::new(ids, &Device::Cpu)?)?;
        for (layer, past) in self.layers.iter().zip(&mut cache.layers) {
            hidden = (layer.attend(&self.config, &hidden, &positions, past)? + hidden)?;
            hidden = (layer.mlp(&hidden)? + hidden)?;
        }
        hidden
            .narrow(0, ids.len() - wanted, wanted)?
            .apply(&self.norm)?
            .apply(&self.output)?
            .to_vec2()
    }
}

impl Layer {
    fn load(config: &Config, weights: &VarBuilder) -> Result<Self> {
        let (hidden, wide) = (config.hidden_size, config.intermediate_size);
        let shared = config.num_key_value_heads * config.head_size();
        let linear = |from, to, name| linear_no_bias(from, to, weights.pp(name));
        let norm = |name| rms_norm(hidden, config.rms_norm_eps, weights.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            query: linear(hidden, hidden, "self_attn.q_proj")?,
            key: linear(hidden, shared, "self_attn.k_proj")?,
            value: linear(hidden, shared, "self_attn.v_proj")?,
            attention_out: linear(hidden, hidden, "self_attn.o_proj")?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate: linear(hidden, wide, "mlp.gate_proj")?,
            up: linear(hidden, wide, "mlp.up_proj")?,
            down: linear(wide, hidden, "mlp.down_proj")?,
        })
    }

    fn attend(
        &self,
        config: &Config,
        hidden: &Tensor,
        positions: &Positions,
        past: &mut Option<(Tensor, Tensor)>,
    ) -> Result<Tensor> {
        let (count, size) = (hidden.dim(0)?, config.head_size());
        let (heads, groups) = (config.num_attention_heads, config.num_key_value_heads);
        let hidden = hidden.apply(&self.attention_norm)?;
        let by_head = |projection: &Linear| {
            hidden.apply(projection)?.reshape((1, count, (), size))?.transpose(1, 2)?.contiguous()
        };
        let rotate = |x: Tensor| candle_nn::rotary_emb::rope(&x, &positions.cos, &positions.sin);
        let query = rotate(by_head(&self.query)?)?;
        let (mut keys, mut values) = (rotate(by_head(&self.key)?)?, by_head(&self.value)?);
        if let Some((old_keys, old_values)) = past.take() {
            keys = Tensor::cat(&[old_keys, keys], 2)?;
            values = Tensor::cat(&[old_values, values], 2)?;
        }

        // The heads that share a key are stacked as rows, so no key is copied.
        let stacked = (1, groups, heads / groups * count, ());
        let scores = (query.reshape(stacked)?.matmul(&keys.t()?)? / (size as f64).sqrt())?;
        let scores = scores.reshape((heads, count, ()))?.broadcast_add(&positions.mask)?;
        let mixed = candle_nn::ops::softmax_last_dim(&scores)?.reshape(stacked)?.matmul(&values)?;
        *past = Some((keys, values));
        mixed
            .reshape((heads, count, size))?
            .transpose(0, 1)?
            .flatten_from(D::Minus2)?
            .apply(&self.attention_out)
    }

    fn mlp(&self, hidden: &Tensor) -> Result<Tensor> {
        let hidden = hidden.apply(&self.mlp_norm)?;
        (hidden.apply(&self.gate)?.silu()? * hidden.apply(&self.up)?)?.apply(&self.down)
    }
}

impl Positions {
    fn new(config: &Config, first: usize, count: usize) -> Result<Self> {
        let (pairs, end) = (config.head_size() / 2, first + count);
        let frequency = |pair: usize| config.rope_theta.powf(-(pair as f32) / pairs as f32);
        let angles =
            (first..end).flat_map(|at| (0..pairs).map(move |pair| at as f32 * frequency(pair)));
        let angles = Tensor::from_iter(angles, &Device::Cpu)?.reshape((count, pairs))?;
        let mask = (first..end).flat_map(|at| {
            (0..end).map(move |seen| if seen > at { f32::NEG_INFINITY } else { 0.0 })
        });
        let mask = Tensor::from_iter(mask, &Device::Cpu)?.reshape((count, end))?;
        Ok(Self { cos: angles.cos()?, sin: angles.sin()?, mask })
    }
}
