//! The fast tokenizer against the `tokenizers` crate, on real files and on their vocabulary under
//! other families' settings.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;

use crate::*;

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const DEEPSEEK: [&str; 3] = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
];

async fn from_hub(model: &str) -> Value {
    let files = inferry_files::from_source(model, &["tokenizer.json"]).await.unwrap();
    serde_json::from_slice(&files["tokenizer.json"]).unwrap()
}

pub fn text() -> impl Strategy<Value = String> {
    let fragments = "the| the| The|THE| and|ing|tion| of| a|e|s| don't|'S|'ll|'ſ|'|>|.|...|?!|/|-| \
        |  |    |\n|\n\n|\r\n|\t|\u{a0}|\u{3000}|\u{85}|▁|1|23|2024|½|٣|é|e\u{301}|\u{301}|\u{212b}|ß|ǅ|\
        漢字|かな|\u{1100}\u{1161}|🌊|\u{200d}|<s>|</s>|<s|<left>|<right>|<normal>|<0x41>";
    let fragments = fragments.split('|').chain(["<|endoftext|>", "<|im_start|>", "<|im_end|>"]);
    let piece = prop_oneof![
        20 => prop::sample::select(Vec::from_iter(fragments.map(str::to_owned))),
        4 => " ?[a-zA-Z]{1,9}",
        1 => any::<char>().prop_map(String::from),
        1 => "[ae =\n]".prop_flat_map(|one| (9..99_usize).prop_map(move |count| one.repeat(count))),
    ];
    prop::collection::vec(piece, 1..60).prop_map(|pieces| pieces.concat())
}

fn check(name: &str, file: &Value, is_fast: bool) {
    let mut file = file.clone();
    file["post_processor"] = Value::Null;
    let library = tokenizers::Tokenizer::from_bytes(file.to_string()).unwrap();
    let engine = EngineInfo { context_length: 1 << 20, ..engine() };
    let model = load_on(&with_file(Files::new(), "tokenizer.json", file), engine);
    assert_eq!(model.has_fast_tokenizer(), is_fast, "{name}");
    let cases = if is_fast { Config::default().cases } else { 16 };
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&(text(), text()), |(first, more)| {
        // The second finds the passages of the first in the cache.
        for text in [first.clone(), first + &more] {
            let expected = library.encode_fast(text.as_str(), false).unwrap();
            match try_plan(&model, &json!({"prompt": text})) {
                Ok(plan) => prop_assert_eq!(&*plan.generation(0).prompt, expected.get_ids()),
                Err(error) => {
                    prop_assert!(expected.is_empty() || error.message.contains("no token for"))
                }
            }
        }
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{name}: {error}"));
}

/// A tokenizer of a real one's first merges, whose spellings `respell` may change or drop. A few
/// more merges cross the usual ends of words, so that a wrong split shows in the ids.
fn shrunk(real: &Value, letters: Vec<String>, respell: impl Fn(&str) -> Option<String>) -> Value {
    let crossing = "1 2,2 3,2 0,20 2,' S,> Ġ,. Ċ,Ċ Ġ,Ġ 1,e .,/ e,. /,e T,e 1";
    let real = real["model"]["merges"].as_array().unwrap().iter().filter_map(Value::as_str);
    let (mut spellings, mut merges) = (letters, Vec::new());
    for line in crossing.split(',').chain(real.take(2000)) {
        let pair = Vec::from_iter(line.split(' ').filter_map(&respell));
        if pair.len() == 2 {
            spellings.push(pair.concat());
            merges.push(pair);
        }
    }
    // No merge makes this one.
    spellings.extend(respell("THE"));
    let mut vocab = serde_json::Map::new();
    for spelling in spellings {
        let id = vocab.len();
        vocab.entry(spelling).or_insert(id.into());
    }
    let added = ["<s>", "</s>", "<left>", "<right>", "<normal>", "\n\n"].map(|content| {
        json!({"id": 0, "content": content, "special": content.contains('s'), "single_word": false,
            "lstrip": content == "<left>", "rstrip": content == "<right>",
            "normalized": content == "<normal>"})
    });
    json!({"version": "1.0", "added_tokens": added,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges}})
}

fn with_model(file: &Value, fields: &Value) -> Value {
    merged(file.clone(), &json!({"model": merged(file["model"].clone(), fields)}))
}

#[tokio::test]
async fn real_tokenizers_give_the_librarys_ids() {
    check("SmolLM2", &from_hub("HuggingFaceTB/SmolLM2-135M-Instruct").await, true);
    check("GPT-2", &from_hub("openai-community/gpt2").await, true);
}

#[tokio::test]
async fn byte_level_families_give_the_librarys_ids() {
    let letters = tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet();
    let letters = std::collections::BTreeSet::from_iter(letters).into_iter().map(String::from);
    let base =
        shrunk(&from_hub("openai-community/gpt2").await, letters.collect(), |it| Some(it.into()));
    let bytes = |pads: bool, splits: bool| json!({"type": "ByteLevel", "add_prefix_space": pads, "trim_offsets": true, "use_regex": splits});
    let split = |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let steps = |steps: &[Value]| {
        let sequence = json!({"type": "Sequence", "pretokenizers": steps});
        merged(base.clone(), &json!({"pre_tokenizer": sequence, "decoder": bytes(false, false)}))
    };
    let after = |first: &[Value]| steps(&[first, &[bytes(false, false)]].concat());
    let normalized = |file, kind: &str| merged(file, &json!({"normalizer": {"type": kind}}));
    let only_matches = merged(split(r"\p{L}+|\s"), &json!({"behavior": "Removed", "invert": true}));
    let digits = json!({"type": "Digits", "individual_digits": false});
    let mut single_word = after(&[]);
    single_word["added_tokens"][0]["single_word"] = true.into();
    for (name, file, is_fast) in [
        ("Llama 3", with_model(&after(&[split(LLAMA3)]), &json!({"ignore_merges": true})), true),
        ("Qwen", normalized(after(&[split(&LLAMA3.replace("{1,3}", ""))]), "NFC"), true),
        ("gpt-oss", after(&[split(O200K)]), true),
        ("DeepSeek", after(&DEEPSEEK.map(split)), true),
        ("a space in front", steps(&[bytes(true, true)]), true),
        ("runs of digits", after(std::slice::from_ref(&digits)), true),
        ("only matches", after(&[only_matches]), true),
        ("possessive", after(&[split(r"\p{L}++e|\s")]), false),
        ("look-ahead", after(&[split(r"\d{1,3}(?=(?:\d{3})*\b)")]), false),
        ("empty matches", after(&[split(r"\d*")]), false),
        ("a split of the spelling", steps(&[bytes(false, true), digits]), false),
        ("NFKC", normalized(after(&[]), "NFKC"), false),
        ("a single word", single_word, false),
    ] {
        check(name, &file, is_fast);
    }
}

#[tokio::test]
async fn sentence_piece_families_give_the_librarys_ids() {
    let respell = |spelling: &str| {
        let spelling = spelling.replace('Ġ', " ").replace('Ċ', "\n");
        spelling.is_ascii().then(|| spelling.replace(' ', "▁"))
    };
    let letters = ('!'..='~').chain(['▁', '\n', 'é']).map(String::from).chain(["<unk>".into()]);
    // Without the last few, an emoji is unknown.
    let letters = letters.chain((0..0xf0).map(|byte| format!("<0x{byte:02X}>")));
    let base = shrunk(&from_hub("openai-community/gpt2").await, letters.collect(), respell);
    let base =
        with_model(&base, &json!({"byte_fallback": true, "unk_token": "<unk>", "fuse_unk": true}));
    let metaspace = |scheme: &str, split: bool| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split});
    let with = |normalizers: &[&Value], pre_tokenizer: Value| {
        let normalizer = json!({"type": "Sequence", "normalizers": normalizers});
        let steps = json!({"normalizer": normalizer, "pre_tokenizer": pre_tokenizer,
            "decoder": metaspace("never", false)});
        merged(base.clone(), &steps)
    };
    let prepend = json!({"type": "Prepend", "prepend": "▁"});
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let at_spaces = json!({"type": "Split", "pattern": {"String": " "},
        "behavior": "MergedWithPrevious", "invert": false});
    let no_bytes = json!({"byte_fallback": false, "fuse_unk": false});
    for (name, file, is_fast) in [
        ("Llama 2", with(&[&prepend, &replace], Value::Null), true),
        ("Mistral", with(&[], metaspace("first", false)), true),
        ("Gemma", with(&[&replace], at_spaces.clone()), true),
        ("split words", with_model(&with(&[], metaspace("always", true)), &no_bytes), true),
        ("spaces that are there", with(&[&prepend], at_spaces), false),
        ("T5's Unigram", from_hub("google-t5/t5-small").await, false),
    ] {
        check(name, &file, is_fast);
    }
}

#[test]
#[ignore = "needs TOKENIZERS, a folder of tokenizer.json files under any names"]
fn other_files_give_the_librarys_ids() {
    for file in std::fs::read_dir(std::env::var("TOKENIZERS").unwrap()).unwrap() {
        let path = file.unwrap().path();
        let json = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        check(&path.to_string_lossy(), &json, true);
    }
}
