//! Calls with a slip in them, where one reading is possible.

use serde_json::json;

use crate::families::*;
use crate::learning::{learnt, unknown_formats};

fn cat(arguments: serde_json::Value) -> serde_json::Value {
    json!(["", "", [["cat", arguments]], "tool_calls"])
}

#[test]
fn a_call_within_reasoning_is_a_draft_if_more_reasoning_follows() {
    let call =
        |name| format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{}}}}\n</tool_call>");
    let (cat, pwd) = (call("cat"), call("pwd"));
    assert_reads(
        "qwen3",
        &tool_chat(&json!({})),
        &[
            (
                &format!("<think>Try {cat} No.</think>{pwd}"),
                json!([format!("Try {cat} No."), "", [["pwd", {}]], "tool_calls"]),
            ),
            (&format!("<think>Try{cat}"), json!(["Try", "", [["cat", {}]], "tool_calls"])),
            (&format!("<think>Try{cat}</think>"), json!(["Try", "", [["cat", {}]], "tool_calls"])),
        ],
    );
}

#[test]
fn a_call_may_lack_its_outer_tags() {
    let inner = "<function=cat>\n<parameter=path>\na\n</parameter>\n</function>";
    assert_reads(
        "qwen3_coder",
        &tool_chat(&json!({})),
        &[
            (&format!("{inner}\nOK."), json!(["", "OK.", [["cat", {"path": "a"}]], "tool_calls"])),
            (&format!("{inner}\n</tool_call>"), cat(json!({"path": "a"}))),
            ("<function=ls> is no tool", json!(["", "<function=ls> is no tool", [], "stop"])),
        ],
    );
}

#[test]
fn a_number_left_empty_is_never_a_string() {
    let model = family("qwen3_coder");
    let job = chat(&json!({"tools": [tool("cat", &json!({"n": {"type": "integer"}}))]}));
    for value in ["", "\n", "\nNone\n", "null"] {
        let output = format!(
            "<tool_call>\n<function=cat>\n<parameter=n>{value}</parameter>\n</function>\n</tool_call>"
        );
        let found = summary(&read(&model, &job, &output));
        assert!([cat(json!({})), cat(json!({"n": null}))].contains(&found), "{value:?}: {found}");
    }
}

#[test]
fn any_one_tag_may_be_missing_repeated_or_misspelt() {
    let parts = "<tool_call>|cat|<arg_key>|path|</arg_key>|<arg_value>|a b|</arg_value>|\
        <arg_key>|qty|</arg_key>|<arg_value>|3|</arg_value>|</tool_call>";
    let parts = Vec::from_iter(parts.split('|'));
    let (model, job) = (family("glm4moe"), tool_chat(&json!({})));
    let mut faults = Vec::new();
    for (at, tag) in parts.iter().enumerate().filter(|(at, it)| *at > 2 && it.starts_with('<')) {
        for slip in [String::new(), tag.repeat(2), tag.replace('>', "s>")] {
            let output = [parts[..at].concat(), slip, parts[at + 1..].concat()].concat();
            let found = summary(&read(&model, &job, &output));
            if found != cat(json!({"path": "a b", "qty": 3})) {
                faults.push(format!("{output}: {found}"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn the_same_rules_hold_in_a_learnt_format() {
    let (model, job) = (learnt(&unknown_formats()[2]), tool_chat(&json!({})));
    for output in [
        "<function=cat><parameter=qty>3</parameter></function>",
        "<seed:tool_call><function=cat><parameter=qty>3</parameter></parameter></function></seed:tool_call>",
        "<seed:tool_call><function=cat><parameter=qty>3</param></function></seed:tool_call>",
        "<seed:tool_call><function=cat><parameter=qty>3</parameter></seed:tool_call>",
    ] {
        assert_eq!(summary(&read(&model, &job, output)), cat(json!({"qty": 3})), "{output}");
    }
}

#[test]
fn a_raw_line_break_in_a_json_string_is_escaped() {
    let arguments = "{\"path\": \"a\nb\tc\"}";
    for (name, output) in [
        (
            "qwen2_5",
            format!("<tool_call>{{\"name\": \"cat\", \"arguments\": {arguments}}}</tool_call>"),
        ),
        ("mistral_large_4", format!("[TOOL_CALLS]cat[ARGS]{arguments}")),
    ] {
        assert_reads(name, &tool_chat(&json!({})), &[(&output, cat(json!({"path": "a\nb\tc"})))]);
    }
}
