//! A model that needs no weights: its next token depends only on the ids so far and the seed, so a
//! continued answer equals the undisturbed one.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::Toy;

/// Every answer has this once, across three tokens, and several false starts of it.
pub const STOP: &str = "THE END";
/// A prompt that holds this gets reasoning first.
pub const THINK: &str = "Think.";
/// A chat with tools ends in one or two calls of this one, which takes a string `port`.
pub const TOOL: &str = "tide";

const TOOLS: &str = "<tools>";
const TEMPLATE: &str = "{% if tools %}<tools>{{ tools | tojson }} in <tool_call> tags{% endif %}\
    {% for m in messages %}<s>{{ m.role }}: {% if m.reasoning_content %}<think>\
    {{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% if m.tool_calls %}\
    {{ m.tool_calls | tojson }}{% endif %}</s>{% endfor %}\
    {% if add_generation_prompt %}<s>assistant: {% endif %}";

type Phrase = &'static [&'static [u8]];

const WORDS: &[Phrase] = &[
    &[b" the"],
    &[b" sea"],
    &[b" runs"],
    &[b" high"],
    &[b" har", b"bour"],
    &[b" TH", b"E E", b"BB"],
    &[b" caf\xc3", b"\xa9s"],
    &[b" \xf0", b"\x9f\xa6", b"\x80,"],
    &[b" \xe6\xbd", b"\xae\xe6", b"\xb1\x90"],
];
const OPENING: Phrase = &[b"Once"];
const ENDING: Phrase = &[b" TH", b"E E", b"ND"];
const REASON: Phrase = &[b"<th", b"ink>"];
const CONCLUDE: Phrase = &[b"</th", b"ink>"];
const CALL: Phrase =
    &[b"<tool", b"_call>\n{\"name\": \"ti", b"de\", \"arguments\": {\"po", b"rt\": \""];
const CALLED: Phrase = &[b"\"}}\n</tool", b"_call>"];

fn vocabulary() -> Vec<&'static [u8]> {
    let mut tokens = [WORDS, &[OPENING, ENDING, REASON, CONCLUDE, CALL, CALLED]].concat().concat();
    tokens.sort();
    tokens.dedup();
    tokens
}

/// A byte-level tokenizer, with a template for `<think>` and Hermes calls.
pub fn tokenizer() -> Toy {
    let mut toy = Toy::byte_level(&vocabulary());
    toy.config["chat_template"] = TEMPLATE.into();
    toy
}

/// The tokens that follow `ids`, for ever, each with its position in the answer. An answer has
/// some 40 to 100 tokens and an EOS, and then begins again.
pub fn after(ids: &[u32], seed: Option<i32>) -> impl Iterator<Item = (usize, u32)> + use<> {
    // Text is tokenized as bytes, so the first longer token starts the answer.
    let (prompt, said) = ids.split_at(ids.iter().take_while(|&&id| id < Toy::FIRST).count());
    let story = answer(prompt, seed);
    let goes_on = said.iter().zip(story.iter().cycle()).all(|(said, told)| said == told);
    let (story, told) = if goes_on { (story, said.len()) } else { (answer(ids, seed), 0) };
    story.into_iter().cycle().enumerate().skip(told)
}

fn answer(prompt: &[u32], seed: Option<i32>) -> Vec<u32> {
    let mut hasher = DefaultHasher::new();
    (prompt, seed).hash(&mut hasher);
    let mut below = |limit: usize| {
        hasher.write_u8(0);
        hasher.finish() as usize % limit
    };
    let mut words = |least: usize| {
        Vec::from_iter((0..least + below(least)).flat_map(|_| WORDS[below(WORDS.len())]).copied())
    };
    let text = String::from_iter(prompt.iter().filter_map(|&id| char::from_u32(id)));

    let mut tokens = Vec::new();
    if text.contains(THINK) {
        tokens.extend([REASON, &words(6), CONCLUDE].concat());
    }
    tokens.extend([OPENING, &words(12), ENDING, &words(4)].concat());
    if text.contains(TOOLS) {
        for _ in 0..words(1).len().min(2) {
            tokens.extend([CALL, &words(2), CALLED].concat());
        }
    }
    let vocabulary = vocabulary();
    let id = |token| Toy::FIRST + vocabulary.binary_search(token).unwrap() as u32;
    tokens.iter().map(id).chain([Toy::EOS]).collect()
}
