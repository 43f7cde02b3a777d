//! Tokenizers that come as a list of ranked byte strings, as Kimi's `tiktoken.model` and Mistral's
//! `tekken.json` do. Each is rewritten as the `tokenizer.json` that gives the same ids.

use std::collections::{BTreeMap, HashMap};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::spelling::byte_level_alphabet;

/// The file does not hold it. Moonshot's models are the ones that ship a file of this name.
const KIMI_PATTERN: [&str; 8] = [
    r"[\p{Han}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
];
const KIMI_SPECIALS: usize = 256;
/// Those of a `tekken.json` that is too old to list them.
const TEKKEN_SPECIALS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] \
    [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] \
    [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";
const MAX_SPECIALS: usize = 1 << 16;
/// Finding a token's merges takes the square of this.
const MAX_TOKEN_BYTES: usize = 4096;

struct Ranks {
    /// By rank.
    tokens: Vec<Vec<u8>>,
    /// The id of the rank 0.
    first_id: usize,
    /// By id: the spelling, and whether decoding may skip it.
    specials: BTreeMap<usize, (String, bool)>,
    pattern: String,
    bos_id: Option<usize>,
}

/// `added` is `added_tokens_decoder` in `tokenizer_config.json`.
pub(super) fn from_tiktoken(file: &str, added: &Value) -> Result<Vec<u8>, String> {
    let mut tokens = Vec::new();
    for (at, line) in (1..).zip(file.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let token =
            line.trim().split_once(' ').filter(|(_, rank)| rank.parse() == Ok(tokens.len()));
        let token = token.and_then(|(token, _)| BASE64_STANDARD.decode(token).ok());
        let rank = tokens.len();
        tokens.push(
            token.ok_or(format!("line {at} must be a token in base64, and the rank {rank}"))?,
        );
    }
    let reserved = |id| (id, (format!("<|reserved_token_{id}|>"), true));
    let mut specials = BTreeMap::from_iter((tokens.len()..).take(KIMI_SPECIALS).map(reserved));
    for (id, token) in added.as_object().into_iter().flatten() {
        if let (Ok(id), Some(spelling)) = (id.parse(), token["content"].as_str()) {
            specials.insert(id, (spelling.to_owned(), token["special"] != false));
        }
    }
    Ranks { tokens, first_id: 0, specials, pattern: KIMI_PATTERN.join("|"), bos_id: None }
        .into_json()
}

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    vocab: Vec<TekkenToken>,
    special_tokens: Option<Vec<TekkenSpecial>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: usize,
    version: String,
}

#[derive(Deserialize)]
struct TekkenToken {
    token_bytes: String,
}

#[derive(Deserialize)]
struct TekkenSpecial {
    rank: usize,
    token_str: String,
}

/// Also returns the version of its chat format, such as `v13`.
pub(super) fn from_tekken(file: &str) -> Result<(Vec<u8>, String), String> {
    let Tekken { config, vocab, special_tokens } =
        serde_json::from_str(file).map_err(|error| error.to_string())?;
    let first_id = config.default_num_special_tokens;
    if first_id > MAX_SPECIALS {
        return Err(format!("it may have {MAX_SPECIALS} special tokens at most"));
    }
    let used = vocab.iter().take(config.default_vocab_size.saturating_sub(first_id)).enumerate();
    let decode = |(rank, token): (_, &TekkenToken)| {
        BASE64_STANDARD.decode(&token.token_bytes).map_err(|error| format!("rank {rank}: {error}"))
    };
    let named: Vec<_> = match special_tokens {
        Some(listed) => listed.into_iter().map(|it| (it.rank, it.token_str)).collect(),
        None => TEKKEN_SPECIALS.split(' ').map(str::to_owned).enumerate().collect(),
    };
    let bos_id = named.iter().find(|(_, spelling)| spelling == "<s>").map(|(id, _)| *id);
    let all = (0..first_id).map(|id| (id, format!("<SPECIAL_{id}>"))).chain(named);
    let specials = all.map(|(id, spelling)| (id, (spelling, true))).collect();
    let tokens = used.map(decode).collect::<Result<_, _>>()?;
    let ranks = Ranks { tokens, first_id, specials, pattern: config.pattern, bos_id };
    Ok((ranks.into_json()?, config.version))
}

/// A `Value` of the model would take many times the memory of its text. The fingerprint is of that
/// text, so the fields keep their order.
#[derive(Serialize)]
struct File<'a> {
    #[serde(flatten)]
    steps: Value,
    model: Bpe<'a>,
}

#[derive(Serialize)]
struct Bpe<'a> {
    r#type: &'a str,
    ignore_merges: bool,
    vocab: BTreeMap<&'a str, usize>,
    merges: Vec<(&'a str, &'a str)>,
}

impl Ranks {
    fn into_json(self) -> Result<Vec<u8>, String> {
        if self.tokens.is_empty() || self.tokens.iter().any(|it| it.len() > MAX_TOKEN_BYTES) {
            return Err(format!("it needs tokens, each of {MAX_TOKEN_BYTES} bytes at most"));
        }
        let alphabet = byte_level_alphabet();
        let spell =
            |bytes: &Vec<u8>| String::from_iter(bytes.iter().map(|&it| alphabet[usize::from(it)]));
        let spellings = Vec::from_iter(self.tokens.iter().map(spell));
        let ranks: HashMap<&str, usize> = spellings.iter().map(String::as_str).zip(0..).collect();

        // Any two tokens that make a third may merge, and the third's rank says how early.
        let mut merges = Vec::new();
        for spelling in &spellings {
            let halves = spelling.char_indices().skip(1).map(|(at, _)| spelling.split_at(at));
            merges.extend(halves.filter(|(a, b)| ranks.contains_key(a) && ranks.contains_key(b)));
        }
        let plain = ranks.iter().map(|(spelling, rank)| (*spelling, self.first_id + rank));
        let specials = self.specials.iter().map(|(id, (spelling, _))| (spelling.as_str(), *id));
        let vocab = BTreeMap::from_iter(plain.chain(specials));

        let added = self.specials.iter().map(|(id, (spelling, is_special))| {
            json!({"id": id, "content": spelling, "special": is_special, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false})
        });
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let split = json!({"type": "Split", "pattern": {"Regex": self.pattern}, "behavior": "Isolated", "invert": false});
        let with_bos = self.bos_id.map(|id| {
            let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
            json!({"type": "TemplateProcessing", "single": single, "pair": single,
                "special_tokens": {"<s>": {"id": "<s>", "ids": [id], "tokens": ["<s>"]}}})
        });
        let steps = json!({
            "version": "1.0",
            "added_tokens": Vec::from_iter(added),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
            "post_processor": with_bos,
            "decoder": bytes,
        });
        let model = Bpe { r#type: "BPE", ignore_merges: true, vocab, merges };
        serde_json::to_vec(&File { steps, model }).map_err(|error| error.to_string())
    }
}
