//! Which constraint the engine gets. `oracles` checks what XGrammar makes of it.

use inferry_generation::Constraint;
use serde_json::json;

use crate::families::*;
use crate::*;

pub fn constraint(name: &str, job: &Value) -> Option<Constraint> {
    plan(&family(name), job).generation(0).sampling.constraint.clone()
}

pub fn tag(name: &str, job: &Value) -> String {
    match constraint(name, job) {
        Some(Constraint::StructuralTag(tag)) => tag,
        other => panic!("{name}: {other:?}"),
    }
}

#[test]
fn a_forced_call_is_a_structural_tag_over_the_allowed_tools() {
    assert_eq!(constraint("qwen3", &tool_chat(&json!({}))), None);
    let required = tool_chat(&json!({"tool_choice": "required"}));
    let named =
        tool_chat(&json!({"tool_choice": {"type": "function", "function": {"name": "pwd"}}}));
    for name in ["qwen3", "gptoss", "smollm2"] {
        let (required, named) = (tag(name, &required), tag(name, &named));
        assert!(required.contains("cat") && required.contains("pwd"), "{required}");
        assert!(!named.contains("cat") && named.contains("pwd"), "{named}");
    }
    let call = "<tool_call>\n{\"name\": \"pwd\", \"arguments\": {}}\n</tool_call>";
    assert_reads("smollm2", &required, &[(call, json!(["", "", [["pwd", {}]], "tool_calls"]))]);
}

#[test]
fn allowed_tools_narrow_the_tag_and_leave_the_prompt() {
    let allowing = |mode, name| {
        let tools = [json!({"type": "function", "function": {"name": name}})];
        let allowed = json!({"mode": mode, "tools": tools});
        tool_chat(&json!({"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}))
    };
    let model = family("qwen2_5");
    for mode in ["auto", "required"] {
        let job = allowing(mode, "pwd");
        let tag = tag("qwen2_5", &job);
        assert!(tag.contains("pwd") && !tag.contains("cat"), "{tag}");
        assert_eq!(tag.contains("triggered_tags"), mode == "auto", "{tag}");
        assert_eq!(prompt(&model, &job), prompt(&model, &tool_chat(&json!({}))));
        let error = prompt(&model, &allowing(mode, "ls")).unwrap_err();
        assert_eq!((error.code, error.param.as_deref()), (400, Some("tool_choice")));
    }
}

#[test]
fn a_json_answer_may_follow_reasoning_or_come_at_once() {
    let job = chat(&json!({"json_schema": {"type": "object"}}));
    assert!(tag("qwen3_5_think", &job).contains("</think>"));
    assert_reads(
        "qwen3_5_think",
        &job,
        &[
            (r#"{"ok":1}"#, json!(["", r#"{"ok":1}"#, [], "stop"])),
            (r#"hm</think>{"ok":"</think>"}"#, json!(["hm", r#"{"ok":"</think>"}"#, [], "stop"])),
        ],
    );
}

#[test]
fn a_constraint_that_holds_from_the_first_token_gives_only_text() {
    let off = json!({"json_schema": {"type": "object"}, "chat_template_kwargs": {"enable_thinking": false}});
    assert!(matches!(constraint("qwen3", &chat(&off)), Some(Constraint::JsonSchema(_))));
    let job = chat(&json!({"regex": ".*"}));
    assert_eq!(constraint("qwen3_5_think", &job), Some(Constraint::Regex(".*".to_owned())));
    assert_reads("qwen3_5_think", &job, &[("a</think>", json!(["", "a</think>", [], "stop"]))]);
}

#[test]
fn a_constrained_answer_holds_no_calls() {
    let output = r#"{"doc":"write <tool_call>pwd</tool_call>"}"#;
    assert_reads(
        "glm4moe",
        &tool_chat(&json!({"json_schema": {"type": "object"}})),
        &[
            (output, json!(["", output, [], "stop"])),
            ("\n<tool_call>pwd</tool_call>", json!(["", "", [["pwd", {}]], "tool_calls"])),
        ],
    );
}

#[test]
fn a_forced_call_may_follow_a_continued_message() {
    let messages =
        json!([{"role": "user", "content": "Hej"}, {"role": "assistant", "content": "Sure:"}]);
    let fields =
        json!({"messages": messages, "continue_final_message": true, "tool_choice": "required"});
    for (name, output) in
        [("llama3_1", r#"{"name": "pwd", "parameters": {}}"#), ("pythonic", "[pwd()]")]
    {
        let expected = json!(["", "", [["pwd", {}]], "tool_calls"]);
        assert_reads(name, &tool_chat(&fields), &[(output, expected)]);
    }
}

#[test]
fn without_structural_tags_a_schema_holds_from_the_first_token() {
    let mut toy = inferry_testkit::Toy::byte_level(&[]);
    toy.config["chat_template"] = "{{ tools }} <tool_call> {{ messages[0].content }}<think>".into();
    let mut engine = engine();
    (engine.capabilities.structural_tags, engine.context_length) = (false, 4096);
    let model = load_on(&toy.files(), engine);
    let cases = [
        (
            tool_chat(&json!({"tool_choice": "required"})),
            r#"{ "name":"pwd", "parameters":{} }"#,
            "",
            1,
        ),
        (chat(&json!({"json_schema": {"type": "object"}})), "{}", "{}", 0),
    ];
    for (job, output, text, calls) in cases {
        let constraint = plan(&model, &job).generation(0).sampling.constraint.clone();
        assert!(matches!(constraint, Some(Constraint::JsonSchema(_))), "{constraint:?}");
        let choice = answer(&model, &job, one_by_one(&ids(output)));
        assert_eq!((&*choice.text, &*choice.reasoning, choice.tool_calls.len()), (text, "", calls));
    }
}
