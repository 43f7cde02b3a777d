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
