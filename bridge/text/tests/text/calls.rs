use inferry_testkit::Toy;
use serde_json::json;

use crate::families::*;
use crate::*;

const TWO_CALLS: &str = "<tool_call>\n{\"name\": \"pwd\"}\n</tool_call>\n<tool_call>\n\
    {\"name\": \"cat\", \"arguments\": {\"path\": \"a\"}}\n</tool_call>";

fn called(name: &str, arguments: Value) -> Value {
    json!(["", "", [[name, arguments]], "tool_calls"])
}

#[test]
fn json_calls_take_any_shape_that_a_model_gives_them() {
    let path = || called("cat", json!({"path": "a"}));
    assert_reads(
        "qwen2_5",
        &tool_chat(&json!({})),
        &[
            (r#"<tool_call>{"arguments":{"path":"a"},"name":"cat"}</tool_call>"#, path()),
            (r#"<tool_call>{"name": "cat", "arguments": "{\"path\": \"a\"}"}</tool_call>"#, path()),
            (r#"<tool_call>{"type": "function", "name": "cat", "path": "a"}</tool_call>"#, path()),
            (r#"<tool_call>{"name": "cat", "arguments": {"path": "a"}</tool_call>"#, path()),
            (r#"<tool_call>{"name": "cat", "arguments": {"path": "a"}}"#, path()),
            (
                r#"<tool_call>{"name": "ls", "arguments": null}</tool_call>"#,
                called("ls", json!({})),
            ),
            (
                r#"<tool_call>{"name": "cat", "arguments": {oops</tool_call>"#,
                called("cat", json!("{oops")),
            ),
            (
                r#"<tool_call>{"name": "cat", "arguments": {"path": "type </tool_call> last"}}</tool_call>"#,
                called("cat", json!({"path": "type </tool_call> last"})),
            ),
            (
                "Sure.\n<tool_call>{\"name\": \"pwd\"} hm</tool_call>",
                json!(["", "Sure.hm", [["pwd", {}]], "tool_calls"]),
            ),
            (
                "Sure.\n<tool_call>{\"name\": \"cat\", \"arguments\": {\"pa…",
                json!(["", "Sure.", [["cat", "{\"pa"]], "length"]),
            ),
        ],
    );
}

#[test]
fn what_is_no_call_comes_back_whole() {
    for (name, output) in [
        ("qwen2_5", "1 <tool"),
        ("qwen2_5", "a \n<tool_call>\n no JSON </tool_call> b "),
        ("qwen2_5", r#"<tool_call>{"arguments": {}}</tool_call>"#),
        ("qwen2_5", r#"<tool_call>{"name": 7}</tool_call>"#),
        ("qwen2_5", r#"<tool_call>{"name": "pw"#),
        ("qwen3_coder", "<tool_call>\n<function=a b>"),
        ("qwen3_coder", "Write <function=main> there"),
        ("glm4moe", "The <tool_call> tag is for calls"),
        ("llama3_1", r#" {"name": "Ada", "born": 1815}"#),
        ("llama3_1", r#"Send {"name": "pwd", "parameters": {}}"#),
        ("pythonic", "[1, 2] and [pwd()]"),
        ("pythonic", "[print(1)]"),
        ("mistral_large_4", "[TOOL_CALLS] is a token, [ARGS] too"),
        ("kimi", "<|tool_calls_section_begin|><|tool_calls_section_end|>"),
    ] {
        assert_reads(name, &tool_chat(&json!({})), &[(output, json!(["", output, [], "stop"]))]);
    }
    for job in [chat(&json!({})), tool_chat(&json!({"tool_choice": "none"}))] {
        assert_reads("qwen2_5", &job, &[(TWO_CALLS, json!(["", TWO_CALLS, [], "stop"]))]);
    }
}

#[test]
fn values_between_tags_take_their_type_from_the_schema() {
    let mut job = tool_chat(&json!({}));
    let parameters = &mut job["tools"][0]["function"]["parameters"];
    parameters["$defs"] = json!({"Code": {"enum": ["1", "2"]}, "Loop": {"$ref": "#/$defs/Loop"}});
    parameters["properties"]["code"] = json!({"$ref": "#/$defs/Code"});
    parameters["properties"]["loop"] = json!({"$ref": "#/$defs/Loop"});
    let (qwen, glm) = (family("qwen3_coder"), family("glm4moe"));
    for (key, text, value) in [
        ("zip", "00420", json!("00420")),
        ("zip", "true", json!("true")),
        ("zip", "\n  a\n", json!("\n  a\n")),
        ("zip", "", json!("")),
        ("qty", "3", json!(3)),
        ("qty", "None", json!(null)),
        ("qty", "many", json!("many")),
        ("note", "null", json!(null)),
        ("note", "12", json!("12")),
        ("all", "True", json!(true)),
        ("more", "{'a': (1, None,)}", json!({"a": [1, null]})),
        ("code", "1", json!("1")),
        ("loop", "1", json!(1)),
        ("unlisted", "[1]", json!([1])),
    ] {
        let tagged =
            format!("<function=cat>\n<parameter={key}>\n{text}\n</parameter>\n</function>");
        let paired =
            format!("<tool_call>cat\n<arg_key>{key}</arg_key><arg_value>{text}</arg_value>");
        for (model, output) in [(&qwen, tagged), (&glm, paired)] {
            assert_eq!(
                summary(&read(model, &job, &output)),
                called("cat", json!({key: value})),
                "{output}"
            );
        }
    }
}

#[test]
fn several_values_between_tags_join_into_one_object() {
    let output = "<tool_call>\n<function=cat>\n<parameter=zip>\n00420\n</parameter>\n\
        <parameter=qty>\n3\n</parameter>\n</function>\n</tool_call>\nDone";
    let expected = json!(["", "Done", [["cat", {"zip": "00420", "qty": 3}]], "tool_calls"]);
    assert_reads("qwen3_coder", &tool_chat(&json!({})), &[(output, expected)]);
}

#[test]
fn other_dialects_of_a_format_are_read_too() {
    let path = |path| called("cat", json!({"path": path}));
    assert_reads(
        "pythonic",
        &tool_chat(&json!({})),
        &[
            (r#"[cat(path = "\x41\u00e9\U0001f30a\d",)]"#, path("Aé🌊\\d")),
            (r#"[cat(path="""a "b", c""")]"#, path("a \"b\", c")),
            ("<|python_start|>[cat(path='it's')]<|python_end|>", path("it's")),
            (
                "[cat(qty=-1_000, more={1: .5})]",
                called("cat", json!({"qty": -1000, "more": {"1": 0.5}})),
            ),
        ],
    );
    assert_reads(
        "llama3_1",
        &tool_chat(&json!({})),
        &[(
            r#"<|python_tag|>{"type": "function", "name": "pwd", "parameters": {}}; {"name": "pwd"}"#,
            json!(["", "", [["pwd", {}], ["pwd", {}]], "tool_calls"]),
        )],
    );
    assert_reads(
        "mistral_large_4",
        &tool_chat(&json!({})),
        &[
            (r#"[TOOL_CALLS]cat{"path": "a"}"#, path("a")),
            (r#"[TOOL_CALLS][{"name": "cat", "arguments": {"path": "a"}}]"#, path("a")),
        ],
    );
}

#[test]
fn the_name_comes_first_and_arguments_follow_as_they_form() {
    let job = tool_chat(&json!({}));
    for (name, ..) in FAMILIES {
        let output = written(name, &job, &[("cat", json!({"path": "abcdefghij"}))]);
        let events = events(&plan(&family(name), &job), one_by_one(&ids(&output)), FRAME_BYTES);
        let pieces = Vec::from_iter(events.into_iter().flat_map(|event| match event {
            Event::Delta(delta) => delta.tool_calls,
            other => panic!("{other:?}"),
        }));
        assert!(
            pieces[0].id.is_some() && pieces[0].function.name.as_deref() == Some("cat"),
            "{name}"
        );
        assert!(
            pieces[1..].iter().all(|it| it.id.is_none() && it.function.name.is_none()),
            "{name}"
        );
        assert!(pieces.len() > 10, "{name}: {pieces:?}");
    }
}

#[test]
fn ids_follow_from_the_job_the_choice_and_the_position() {
    let model = family("qwen2_5");
    let calls = |job_id: &str, index| {
        let plan = plan(&model, &tool_chat(&json!({"job_id": job_id, "n": 2})));
        let mut choice = plan.choice(index, FRAME_BYTES);
        choice.accept(step(&ids(TWO_CALLS))).unwrap();
        let Some(Event::Delta(delta)) = choice.next_event().unwrap() else { panic!("no delta") };
        assert_eq!(Vec::from_iter(delta.tool_calls.iter().map(|call| call.index)), [0, 1]);
        assert_eq!(delta.tool_calls[0].function.arguments, "{}");
        Vec::from_iter(delta.tool_calls.into_iter().map(|call| call.id.unwrap()))
    };
    assert_eq!(calls("a", 0), calls("a", 0));
    let all = [calls("a", 0), calls("a", 1), calls("b", 0)].concat();
    assert_eq!(std::collections::BTreeSet::from_iter(all).len(), 6);

    let mistral =
        read(&family("mistral_large_4"), &tool_chat(&json!({})), "[TOOL_CALLS]pwd[ARGS]{}");
    let id = mistral.tool_calls[0].id.as_ref().unwrap();
    assert!(id.len() == 9 && id.chars().all(|it| it.is_ascii_alphanumeric()), "{id}");
}

#[test]
fn without_parallel_calls_a_second_one_ends_the_choice() {
    let choice =
        read(&family("qwen2_5"), &tool_chat(&json!({"parallel_tool_calls": false})), TWO_CALLS);
    assert_eq!(summary(&choice), called("pwd", json!({})));
    assert_eq!(choice.token_ids.len(), TWO_CALLS.find("cat\"").unwrap() + 4);
}

#[test]
fn a_special_token_that_marks_nothing_is_skipped() {
    let toy = Toy::byte_level(&[]).with_added(Toy::FIRST, "<tool_call>", true);
    let model = load_with(&toy, source("qwen3"), ModelOptions::default());
    let steps = one_by_one(&[97, Toy::BOS, Toy::FIRST, 98]);
    assert_eq!(answer(&model, &chat(&json!({})), steps).text, "ab");
}

#[test]
fn long_and_repetitive_output_is_read_whole() {
    let (job, long) = (tool_chat(&json!({})), "x".repeat(140_000));
    let nameless = format!("<tool_call>{{\"arguments\": \"{long}");
    let plan = plan(&family("qwen2_5"), &job);
    for output in [nameless, "<tool_call>{\"a\":[".repeat(9_000), " ".repeat(140_000)] {
        let steps = vec![step(&ids(&output)), finish(Finish::Stop)];
        assert!(fold(events(&plan, steps, FRAME_BYTES)).unwrap().text == output);
    }
    let arguments = json!({"more": {"k": long}});
    let output = written("qwen3_coder", &job, &[("cat", arguments.clone())]);
    assert!(summary(&read(&family("qwen3_coder"), &job, &output)) == called("cat", arguments));
}

#[test]
fn a_flat_call_keeps_arguments_named_id_and_type() {
    let job = tool_chat(&json!({}));
    for (members, arguments) in [
        (r#""id": 5"#, json!({"id": 5})),
        (r#""id": 5, "type": "dir""#, json!({"id": 5, "type": "dir"})),
        (r#""id": "call_1", "arguments": null"#, json!({})),
    ] {
        let output = format!(r#"<tool_call>{{"name": "cat", {members}}}</tool_call>"#);
        assert_reads("qwen2_5", &job, &[(&output, called("cat", arguments))]);
    }
    let output = r#"[TOOL_CALLS][{"name": "pwd", "id": "abcdefghi"}]"#;
    assert_reads("mistral_list", &job, &[(output, called("pwd", json!({})))]);
}

#[test]
fn a_reference_that_loops_does_not_hide_the_other_types() {
    let mut job = tool_chat(&json!({}));
    let parameters = &mut job["tools"][0]["function"]["parameters"];
    let again = json!({"$ref": "#/$defs/Zip"});
    parameters["$defs"] = json!({"Zip": {"anyOf": [{"type": "string"}, again]}});
    parameters["properties"]["zip"] = again;
    let output = "<function=cat><parameter=zip>12</parameter></function>";
    assert_reads("qwen3_coder", &job, &[(output, called("cat", json!({"zip": "12"})))]);
}

#[test]
fn a_call_between_tags_may_leave_a_closing_tag_out() {
    let open = "<tool_call>\n<function=cat>\n<parameter=path>\n/a\n</function>\n</tool_call>";
    let both = || json!(["", "", [["cat", {"path": "/a"}], ["pwd", {}]], "tool_calls"]);
    assert_reads(
        "qwen3_coder",
        &tool_chat(&json!({})),
        &[
            (open, called("cat", json!({"path": "/a"}))),
            (&format!("{open}\n<tool_call>\n<function=pwd>\n</function>\n</tool_call>"), both()),
            (
                &format!("{open} b\n</parameter>\n</function>\n</tool_call>"),
                called("cat", json!({"path": "/a\n</function>\n</tool_call> b"})),
            ),
            (
                "<function=cat><parameter=path>/a</parameter></function>\n<function=pwd></function>",
                both(),
            ),
            (
                "<function=pwd></function>\n<function=pwd></function>",
                json!(["", "", [["pwd", {}], ["pwd", {}]], "tool_calls"]),
            ),
        ],
    );
}

#[test]
fn a_stop_that_ends_in_whitespace_fires_at_its_own_token() {
    for (name, lead) in [
        ("qwen2_5", ""),
        ("qwen3", "<think>a\n</think>\n"),
        ("gptoss", "<|channel|>final<|message|>"),
    ] {
        let (model, output) = (family(name), format!("{lead}Hi\nthere"));
        let choice = read(&model, &tool_chat(&json!({"stop": "\n"})), &output);
        assert_eq!((&*choice.text, choice.token_ids.len()), ("Hi", lead.len() + 3), "{name}");
        let early = tool_chat(&json!({"stop": "\n", "min_tokens": lead.len() + 3}));
        assert_eq!(read(&model, &early, &output).text, "Hi\nthere", "{name}");
    }
    assert_reads(
        "qwen3",
        &tool_chat(&json!({"stop": "\n\n"})),
        &[
            ("\n\n<think>a\n\nb</think>c", json!(["a\n\nb", "c", [], "stop"])),
            ("a\n<tool_call>{\"name\": \"pwd\"}", json!(["", "a", [["pwd", {}]], "tool_calls"])),
        ],
    );
}
