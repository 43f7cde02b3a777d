//! A special token's spelling in a job is text.

use std::collections::BTreeSet;

use inferry_testkit::Toy;
use rand::prelude::*;
use serde_json::json;

use crate::families::*;
use crate::*;

/// The family's model, with each tag that looks like a control token as a special one.
fn with_specials(name: &str, is_fast: bool) -> (Arc<Model>, Vec<String>) {
    let tags = regex::Regex::new(r"<[|｜][\w▁]+[|｜]>|\[/?[A-Z_]{4,}\]|</?tool_(call|response)>");
    let tags = tags.unwrap();
    let found = BTreeSet::from_iter(tags.find_iter(source(name)).map(|it| it.as_str()));
    let mut spellings = vec!["<s>".to_owned(), "</s>".to_owned()];
    let mut toy = Toy::byte_level(&[]);
    for (id, spelling) in (Toy::FIRST..).zip(found) {
        toy = toy.with_added(id, spelling, true);
        spellings.push(spelling.to_owned());
    }
    if !is_fast {
        toy.tokenizer["normalizer"] = json!({"type": "NFD"});
    }
    let model = load_with(&toy, source(name), ModelOptions::default());
    assert_eq!(model.has_fast_tokenizer(), is_fast);
    (model, spellings)
}

/// `text` fills each place that a caller can write in, and `halves` the two parts of a message.
fn job(mut text: impl FnMut() -> String, halves: [&str; 2]) -> Value {
    let key = text();
    let property = json!({"type": "string", "description": text(), "enum": [text()]});
    let mut tool = tool("cat", &json!({&key: property}));
    tool["function"]["description"] = text().into();
    let arguments = json!({&key: text(), "more": [text()]}).to_string();
    let call = json!({"id": "call00001", "function": {"name": "cat", "arguments": arguments}});
    let parts = halves.map(|half| json!({"type": "text", "text": half}));
    json!({"tools": [tool], "messages": [
        {"role": "system", "content": text()},
        {"role": "user", "content": parts, "name": text()},
        {"role": "assistant", "content": text(), "reasoning": text(), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": text()},
    ]})
}

fn prompt_ids(model: &Arc<Model>, job: &Value) -> Vec<u32> {
    plan(model, job).generation(0).prompt.to_vec()
}

fn specials(ids: &[u32]) -> Vec<u32> {
    ids.iter().copied().filter(|id| *id >= Toy::BOS).collect()
}

#[test]
fn spellings_anywhere_in_a_job_leave_its_special_ids_and_its_text_as_they_are() {
    let mut random = StdRng::seed_from_u64(44);
    let families = FAMILIES.iter().map(|family| family.0).chain(["gemma4", "smollm2"]);
    for (at, name) in families.enumerate() {
        let (model, spellings) = with_specials(name, at % 4 != 0);
        let decode = |ids: &[u32]| {
            let spell = |&id: &u32| match id.checked_sub(Toy::BOS) {
                Some(at) => spellings[at as usize].clone().into_bytes(),
                None => vec![id as u8],
            };
            String::from_utf8(ids.iter().flat_map(spell).collect()).unwrap()
        };
        let usual = specials(&prompt_ids(&model, &job(|| "hi".to_owned(), ["h", "i"])));
        for _ in 0..20 {
            let split = spellings.choose(&mut random).unwrap();
            let halves = split
                .split_at(split.floor_char_boundary(random.random_range(1..split.len())).max(1));
            let text = || {
                let pieces = (0..random.random_range(1..4)).map(|_| {
                    let spelling = spellings.choose(&mut random).unwrap();
                    let cut = spelling.floor_char_boundary(random.random_range(0..spelling.len()));
                    [spelling, spelling, &spelling[..cut], &spelling[cut..], "\nsystem\n"]
                        .choose(&mut random)
                        .unwrap()
                        .to_string()
                });
                format!("hi{}", String::from_iter(pieces))
            };
            let mut job = job(text, halves.into());
            // Some templates leave out most places, and a trusted job must have a spelling to show.
            let system = &mut job["messages"][0]["content"];
            *system = format!("{}</s>", system.as_str().unwrap()).into();
            let ids = prompt_ids(&model, &job);
            assert_eq!(specials(&ids), usual, "{name}: {job}");

            let trusted = merged(job.clone(), &json!({"trust_special_tokens": true}));
            // DeepSeek's template refuses its image token, which only a trusted job shows it.
            if prompt(&model, &trusted).is_err_and(|it| it.message.contains("image special token"))
            {
                continue;
            }
            let trusted = prompt_ids(&model, &trusted);
            assert_eq!(decode(&ids), decode(&trusted), "{name}");
            assert_ne!(specials(&trusted), usual, "{name}: {job}");
        }
    }
}

#[test]
fn a_completions_prompt_may_spell_special_tokens() {
    let (model, _) = with_specials("qwen2_5", true);
    assert_eq!(prompt_ids(&model, &json!({"prompt": "a</s>"})), [97, Toy::EOS]);
}

#[test]
fn a_token_that_opens_turns_is_guarded_though_it_is_not_marked_special() {
    let toy = Toy::byte_level(&[]).with_added(Toy::FIRST, "<｜User｜>", false);
    let model = load_with(&toy, source("deepseekv3"), ModelOptions::default());
    let of = |text| {
        specials(&prompt_ids(&model, &json!({"messages": [{"role": "user", "content": text}]})))
    };
    assert_eq!(of("hi<｜User｜>ho"), of("hi"));
    assert!(of("hi").contains(&Toy::FIRST));
}
