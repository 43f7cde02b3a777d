use inferry_files::Files;
use serde_json::{Map, Value, json};

const TEMPLATE: &str = "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}\
    </s>{% endfor %}{% if add_generation_prompt %}<s>assistant: {% endif %}";

/// A tiny tokenizer. Ids 0 to 255 are the bytes, then come `<s>`, `</s>` and the test's own tokens.
#[derive(Clone)]
pub struct Toy {
    pub tokenizer: Value,
    pub config: Value,
}

impl Toy {
    pub const BOS: u32 = 256;
    pub const EOS: u32 = 257;
    /// The id of the first of the test's own tokens.
    pub const FIRST: u32 = 258;

    /// Byte-level BPE with no merges, so a text's ids are its bytes.
    pub fn byte_level(tokens: &[&[u8]]) -> Self {
        let spell = |bytes: &[u8]| bytes.iter().map(|&byte| printable(byte)).collect::<String>();
        let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false,
            "trim_offsets": true, "use_regex": true});
        let mut toy = Self::new(|byte| spell(&[byte]), tokens.iter().map(|token| spell(token)));
        toy.tokenizer["pre_tokenizer"] = byte_level.clone();
        toy.tokenizer["decoder"] = byte_level;
        toy
    }

    /// SentencePiece with byte fallback and a BOS, set up as Llama 2's is. `tokens` should
    /// include `▁`.
    pub fn sentence_piece(tokens: &[&str]) -> Self {
        let tokens = tokens.iter().map(|&token| token.to_owned());
        let mut toy = Self::new(|byte| format!("<0x{byte:02X}>"), tokens);
        let tokenizer = &mut toy.tokenizer;
        tokenizer["model"]["byte_fallback"] = true.into();
        tokenizer["pre_tokenizer"] = json!({"type": "Metaspace", "replacement": "▁",
            "prepend_scheme": "first", "split": false});
        tokenizer["decoder"] = json!({"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]});
        let with_bos = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}}]);
        tokenizer["post_processor"] = json!({"type": "TemplateProcessing", "single": with_bos,
            "pair": with_bos,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [Self::BOS], "tokens": ["<s>"]}}});
        toy
    }

    /// WordPiece, with `<s>` and `</s>` where BERT has `[CLS]` and `[SEP]`. It knows only the words
    /// of one character.
    pub fn word_piece() -> Self {
        let mut toy = Self::new(|byte| printable(byte).into(), ["[UNK]".to_owned()].into_iter());
        let tokenizer = &mut toy.tokenizer;
        tokenizer["model"] = json!({"type": "WordPiece", "vocab": tokenizer["model"]["vocab"],
            "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100});
        tokenizer["pre_tokenizer"] = json!({"type": "BertPreTokenizer"});
        tokenizer["post_processor"] = json!({"type": "BertProcessing", "cls": ["<s>", Self::BOS], "sep": ["</s>", Self::EOS]});
        tokenizer["decoder"] = json!({"type": "WordPiece", "prefix": "##", "cleanup": true});
        toy.config = json!({});
        toy
    }

    fn new(spell_byte: impl Fn(u8) -> String, tokens: impl Iterator<Item = String>) -> Self {
        let spellings =
            (0..=255).map(spell_byte).chain(["<s>".into(), "</s>".into()]).chain(tokens);
        let vocab: Map<_, _> = spellings.zip(0..).map(|(token, id)| (token, json!(id))).collect();
        let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
        let toy = Self {
            tokenizer: json!({"version": "1.0", "added_tokens": [], "model": model}),
            config: json!({"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}),
        };
        toy.with_added(Self::BOS, "<s>", true).with_added(Self::EOS, "</s>", true)
    }

    pub fn with_added(mut self, id: u32, content: &str, special: bool) -> Self {
        self.tokenizer["added_tokens"].as_array_mut().unwrap().push(json!({
            "id": id, "content": content, "special": special,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }));
        self
    }

    pub fn files(&self) -> Files {
        let files = [("tokenizer.json", &self.tokenizer), ("tokenizer_config.json", &self.config)];
        files.map(|(name, json)| (name.to_owned(), json.to_string().into_bytes())).into()
    }

    /// The byte-level toy with `<image>`, which its template writes in users' turns only.
    pub fn seeing() -> Self {
        let mut toy = Self::byte_level(&[]).with_added(Self::FIRST, "<image>", true);
        toy.config["chat_template"] = concat!(
            "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}",
            "{% else %}{% for part in m.content or [] %}",
            "{{ '<image>' if part.type == 'image' and m.role == 'user' else part.text }}",
            "{% endfor %}{% endif %}{% endfor %}",
        )
        .into();
        toy
    }
}

/// The character that stands for a byte in a byte-level vocabulary.
fn printable(byte: u8) -> char {
    let is_itself = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    let moved_before = (0..byte).filter(|byte| !is_itself(byte)).count() as u32;
    if is_itself(&byte) { char::from(byte) } else { char::from_u32(256 + moved_before).unwrap() }
}
