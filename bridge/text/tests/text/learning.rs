//! Formats that are learnt from templates, with the hand-written rows switched off.

use std::collections::BTreeMap;

use inferry_testkit::Toy;
use serde_json::json;

use crate::families::*;
use crate::wheel::TEMPLATES;
use crate::*;

/// Ways to write a call that no row has: the turn's start, one call, the joint and the end.
const UNKNOWN: [[&str; 4]; 7] = [
    ["", "<call>{{ f.name }}<with>{{ f.arguments | tojson }}</call>", "\n", ""],
    [
        "<|START_ACTION|>[\n",
        r#"{"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}"#,
        ",\n",
        "\n]<|END_ACTION|>",
    ],
    [
        "",
        "<seed:tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}\
         <parameter={{ k }}>{{ v if v is string else v | tojson }}</parameter>\n{% endfor %}\
         </function>\n</seed:tool_call>",
        "\n",
        "",
    ],
    ["", "<function={{ f.name }}>{{ f.arguments | tojson }}</function>", "", ""],
    ["<do>", r#"{"args": {{ f.arguments | tojson }}, "tool": "{{ f.name }}"}"#, "\n", "</do>"],
    [
        "<acts>\n",
        "<act id=\"{{ f.name }}\">\n{% for k, v in f.arguments | items %}\
         <in key=\"{{ k }}\">{{ v if v is string else v | tojson }}</in>\n{% endfor %}</act>\n",
        "",
        "</acts>",
    ],
    ["", "⟦run⟧{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```⟦end⟧", "", ""],
];

fn template([start, call, joint, end]: [&str; 4]) -> String {
    let calls = format!(
        "{start}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}\
         {{{{ '' if loop.last else {joint:?} }}}}{{% endfor %}}{end}"
    );
    format!(
        "{{{{ tools }}}}{{% for m in messages %}}<s>{{{{ m.role }}}}\n{{{{ m.content }}}}\
         {{% if m.tool_calls %}}{calls}{{% endif %}}</s>{{% endfor %}}\
         {{% if add_generation_prompt %}}<s>assistant\n{{% endif %}}"
    )
}

pub fn unknown_formats() -> [String; 7] {
    UNKNOWN.map(template)
}

pub fn learnt(source: &str) -> Arc<Model> {
    let flag = Some("learnt".to_owned());
    let options =
        ModelOptions { tool_parser: flag.clone(), reasoning_parser: flag, ..Default::default() };
    load_with(&Toy::byte_level(&[]), source, options)
}

/// What the template has for these calls past the prompt, without the turn's end.
pub fn turn_with(model: &Arc<Model>, calls: &[(&str, Value)]) -> Option<String> {
    let rendered = |turn: Value| {
        let messages = json!([{"role": "user", "content": "Hej"}, turn]);
        prompt(model, &tool_chat(&json!({"messages": messages, "add_generation_prompt": false})))
    };
    let call = |(at, (name, arguments)): (usize, &(&str, Value))| {
        let function = json!({"name": name, "arguments": arguments.to_string()});
        json!({"id": format!("call0000{at}"), "type": "function", "function": function})
    };
    let calls = Vec::from_iter(calls.iter().enumerate().map(call));
    let whole = rendered(json!({"role": "assistant", "tool_calls": calls})).ok()?;
    let plain = rendered(json!({"role": "assistant", "content": "§"})).ok()?;
    let asked = prompt(model, &tool_chat(&json!({}))).ok()?;
    let (turn, opened) = (whole.rsplit_once("Hej")?.1, asked.rsplit_once("Hej")?.1);

    let same = turn.chars().zip(opened.chars()).take_while(|(a, b)| a == b);
    let same = &turn[..same.map(|(it, _)| it.len_utf8()).sum()];
    let open_tag = same.rfind('<').filter(|&at| !same[at..].contains('>'));
    let turn = &turn[open_tag.unwrap_or(same.len())..];
    Some(turn.strip_suffix(plain.rsplit_once('§')?.1).unwrap_or(turn).to_owned())
}

pub fn sample_calls() -> [(&'static str, Value); 2] {
    let more = json!({"k": [1.5, "two words", false]});
    let all = json!({"path": "Åre, 3 m", "zip": "00731", "qty": 12, "all": true, "more": more});
    [("cat", all), ("cat", json!({"path": "notes.txt"}))]
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Read,
    Warned,
    Wrong,
}

/// `None` if the template renders no call.
fn outcome(name: &str, model: &Arc<Model>) -> Option<Outcome> {
    let (job, calls) = (tool_chat(&json!({})), sample_calls());
    let one = turn_with(model, &calls[..1]).filter(|turn| turn.contains("00731"))?;
    if plan(model, &job).warnings().iter().any(|it| it.contains("--tool-parser")) {
        return Some(Outcome::Warned);
    }
    // A template that takes one call a turn has the user's or the tool's turn between the two.
    let both = turn_with(model, &calls).filter(|both| {
        let ends = ["</s>", "<|eot_id|>", "<|call|>", "<|eot|>", "<|im_end|>", "<|eom_id|>"];
        ends.iter().all(|end| both.matches(end).count() == one.matches(end).count())
    });
    for (turn, calls) in [(one, &calls[..1])].into_iter().chain(both.map(|it| (it, &calls[..]))) {
        let found = summary(&read(model, &job, &turn));
        if found[2] != json!(calls) {
            println!("{name}: {turn:?} gave {found}");
            return Some(Outcome::Wrong);
        }
    }
    Some(Outcome::Read)
}

fn assert_share_read(models: impl Iterator<Item = (String, Arc<Model>)>, percent: usize) {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for (name, model) in models {
        outcome(&name, &model)
            .into_iter()
            .for_each(|it| names.entry(it).or_default().push(name.clone()));
    }
    let all: usize = names.values().map(Vec::len).sum();
    let read = names.remove(&Outcome::Read).unwrap().len();
    println!("{read} of {all} are read; {names:?}");
    assert!(!names.contains_key(&Outcome::Wrong) && read * 100 >= all * percent, "{names:?}");
}

#[test]
fn the_wheels_templates_have_their_own_calls_read() {
    assert_share_read(TEMPLATES.iter().map(|(name, source)| (name.clone(), learnt(source))), 95);
}

#[test]
#[ignore = "needs TEMPLATES, a folder of chat templates"]
fn other_templates_have_their_own_calls_read() {
    let folder = std::env::var("TEMPLATES").unwrap();
    let load = |entry: std::io::Result<std::fs::DirEntry>| {
        let path = entry.unwrap().path();
        let source = std::fs::read_to_string(&path).unwrap();
        let options = ModelOptions { chat_template: Some(source), ..Default::default() };
        let engine = EngineInfo { context_length: 1 << 24, ..engine() };
        let model = Model::load(&Toy::byte_level(&[]).files(), options, engine);
        let model = model.inspect_err(|error| println!("{}: {error}", path.display())).ok()?;
        Some((path.display().to_string(), Arc::new(model)))
    };
    assert_share_read(std::fs::read_dir(folder).unwrap().filter_map(load), 90);
}

#[test]
fn a_format_that_nobody_has_seen_is_read_and_forced() {
    for source in unknown_formats() {
        let model = load_with(&Toy::byte_level(&[]), &source, ModelOptions::default());
        assert_eq!(outcome(&source, &model), Some(Outcome::Read), "{source}");
        assert_eq!(model.tool_parser(), "learnt", "{source}");
        let turn = turn_with(&model, &sample_calls()).unwrap();
        let found = summary(&read(&model, &tool_chat(&json!({})), &format!("On it.{turn}")));
        assert_eq!(found, json!(["", "On it.", sample_calls(), "tool_calls"]), "{turn}");

        let required = plan(&model, &tool_chat(&json!({"tool_choice": "required"})));
        let tag = format!("{:?}", required.generation(0).sampling.constraint);
        let opener = turn.split_inclusive(['>', '=', '⟧']).next().unwrap();
        assert!(tag.contains(opener) && !tag.contains("<tool_call>"), "{opener}: {tag}");
    }
}

#[test]
fn a_format_that_fails_its_proof_is_warned_of_though_it_has_a_known_marker() {
    let yaml = "<tool_call>\n{{ f.name }}:\n{% for k, v in f.arguments | items %}\
        - {{ k | upper }} is {{ v }}\n{% endfor %}</tool_call>";
    let source = template(["", yaml, "", ""]);
    let model = load_with(&Toy::byte_level(&[]), &source, ModelOptions::default());
    assert_eq!((model.tool_parser(), outcome(&source, &model)), ("none", Some(Outcome::Warned)));
}

#[test]
fn text_in_markers_of_its_own_may_stand_before_a_call_in_an_object() {
    let framed = "{% if m.content %}<|say|>{{ m.content }}<|/say|>{% endif %}";
    for source in unknown_formats() {
        let source = source.replace("{{ m.content }}", framed);
        let model = load_with(&Toy::byte_level(&[]), &source, ModelOptions::default());
        assert_eq!(outcome(&source, &model), Some(Outcome::Read), "{source}");
    }
}

#[test]
fn a_template_that_only_echoes_a_call_is_read_by_the_tags_that_it_asks_for() {
    let source = "Call within <tool_call></tool_call>.".to_owned()
        + &template(["", "{{ c | tojson }}", "", ""]);
    let model = load_with(&Toy::byte_level(&[]), &source, ModelOptions::default());
    assert_eq!(model.tool_parser(), "hermes");
}

#[test]
fn python_without_quotes_is_read_with_a_warning_until_a_flag_confirms_it() {
    let call = "{{ f.name }}({% for k, v in f.arguments | items %}{{ k }}={{ v }}\
        {{ '' if loop.last else ', ' }}{% endfor %})";
    let source = template(["[", call, ", ", "]"]);
    for (tool_parser, warnings) in [(None, 1), (Some("pythonic".to_owned()), 0)] {
        let options = ModelOptions { tool_parser, ..Default::default() };
        let (model, job) =
            (load_with(&Toy::byte_level(&[]), &source, options), tool_chat(&json!({})));
        assert_eq!(plan(&model, &job).warnings().len(), warnings);
        let found = summary(&read(&model, &job, r#"[cat(path="a, b")]"#));
        assert_eq!(found[2], json!([["cat", {"path": "a, b"}]]));
    }
}

#[test]
fn reasoning_in_unknown_markers_is_learnt() {
    let source = unknown_formats()[0].replace(
        "{{ m.content }}",
        "{% if m.reasoning %}<|muse|>{{ m.reasoning }}<|/muse|>{% endif %}{{ m.content }}",
    );
    let output = "<|muse|>Hm.<|/muse|>So.<call>pwd<with>{}</call>";
    let found = summary(&read(&learnt(&source), &tool_chat(&json!({})), output));
    assert_eq!(found, json!(["Hm.", "So.", [["pwd", {}]], "tool_calls"]));
}
