use inferry_testkit::Toy;
use serde_json::json;

use crate::families::*;
use crate::*;

const MARKERS: [&str; 7] = [
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|call|>",
    "<|return|>",
];
const TURN: &str = "<|channel|>analysis<|message|>plan<|end|>\
    <|start|>assistant<|channel|>commentary<|message|>One moment<|end|>\
    <|start|>assistant<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}<|call|>";

#[test]
fn each_message_goes_where_its_header_says() {
    assert_reads(
        "gptoss",
        &tool_chat(&json!({})),
        &[
            (TURN, json!(["plan", "One moment", [["ping", {}]], "tool_calls"])),
            ("<|channel|>final<|message|>42<|return|>more", json!(["", "42", [], "stop"])),
            (
                " to=functions.cat<|channel|>commentary json<|message|>{\"path\": \"<|end|>\"}<|call|>",
                json!(["", "", [["cat", {"path": "<|end|>"}]], "tool_calls"]),
            ),
            (
                "<|channel|>analysis to=python code<|message|>print([1], 2)<|call|>",
                json!(["", "", [["python", "print([1], 2)"]], "tool_calls"]),
            ),
            (
                "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|chan…",
                json!(["a", "", [], "length"]),
            ),
            (
                "<|channel|>commentary to=functions.pwd <|con…",
                json!(["", "", [["pwd", ""]], "length"]),
            ),
            ("No header at all", json!(["", "No header at all", [], "stop"])),
        ],
    );
    let none = tool_chat(&json!({"tool_choice": "none"}));
    assert_reads("gptoss", &none, &[(TURN, json!(["plan", "One moment{}", [], "stop"]))]);
}

#[test]
fn special_tokens_frame_the_turn_and_the_engine_stops_at_its_end() {
    let ids_of = (Toy::FIRST..).zip(MARKERS);
    let toy =
        ids_of.clone().fold(Toy::byte_level(&[]), |toy, (id, it)| toy.with_added(id, it, true));
    let model = load_with(&toy, source("gptoss"), ModelOptions::default());
    let as_characters = ids_of.fold(TURN.to_owned(), |turn, (id, marker)| {
        turn.replace(marker, &char::from_u32(id).unwrap().to_string())
    });
    let ids = Vec::from_iter(as_characters.chars().map(u32::from));

    let job = chat(&json!({"logprobs": true}));
    let choice = answer(&model, &job, one_by_one(&[&ids[..], &[97]].concat()));
    assert_eq!(summary(&choice), json!(["plan", "One moment", [["ping", {}]], "tool_calls"]));
    assert_eq!(
        (choice.logprobs.len(), choice.token_ids, choice.matched_stop),
        (ids.len(), ids, None)
    );
    let eos = &plan(&model, &job).generation(0).sampling.eos_token_ids;
    assert_eq!(*eos, [Toy::EOS, Toy::FIRST + 5, Toy::FIRST + 6]);
}

#[test]
fn a_header_with_no_message_marker_keeps_its_body() {
    let called = |arguments: Value| json!(["", "", [["f", arguments]], "tool_calls"]);
    let long = "a".repeat(600);
    assert_reads(
        "gptoss",
        &tool_chat(&json!({})),
        &[
            ("<|channel|>final It is 42.<|return|>", json!(["", "It is 42.", [], "stop"])),
            ("<|channel|>finalSet to=5", json!(["", "Set to=5", [], "stop"])),
            ("<|channel|>final json is fine…", json!(["", "json is fine", [], "length"])),
            ("<|channel|>analysis hm<|end|>", json!(["hm", "", [], "stop"])),
            (&format!("<|channel|>final {long}"), json!(["", long, [], "stop"])),
            (r#"<|channel|>commentary to=functions.f {"a":1}<|call|>"#, called(json!({"a": 1}))),
            (r#" to=functions.f<|channel|>commentary json{"a":1}"#, called(json!({"a": 1}))),
            ("<|channel|>commentary to=functions.f<|call|>", called(json!({}))),
            ("<|channel|>commentary to=functions.f <|constrain|>json", called(json!({}))),
            ("<|channel|>commentary to=functions.f…", json!(["", "", [], "length"])),
            ("<|channel|>commentary to=functions.f js…", json!(["", "", [["f", ""]], "length"])),
        ],
    );
}

#[test]
fn harmony_is_both_parsers_or_neither() {
    let files = with_file(Toy::byte_level(&[]).files(), "chat_template.jinja", source("gptoss"));
    let load = |tools: Option<&str>, reasoning: Option<&str>| {
        let (tool_parser, reasoning_parser) = (tools.map(Into::into), reasoning.map(Into::into));
        let options = ModelOptions { tool_parser, reasoning_parser, ..ModelOptions::default() };
        Model::load(&files, options, engine()).map(Arc::new)
    };
    for (tools, reasoning) in [(Some("none"), None), (None, Some("none")), (Some("glm"), None)] {
        let error = load(tools, reasoning).err().unwrap().to_string();
        assert!(error.contains("--tool-parser") && error.contains("--reasoning-parser"), "{error}");
    }
    let off = load(Some("none"), Some("none")).unwrap();
    assert_eq!(read(&off, &chat(&json!({})), TURN).text, TURN);
}
