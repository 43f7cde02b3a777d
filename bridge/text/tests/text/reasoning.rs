use serde_json::json;

use crate::families::*;
use crate::*;

#[test]
fn a_model_may_open_its_reasoning_at_the_start() {
    assert_reads(
        "qwen3",
        &chat(&json!({})),
        &[
            ("<think>\n6x7\n\nso\n</think>\n\n42\n", json!(["6x7\n\nso", "42\n", [], "stop"])),
            ("\n<think></think>42", json!(["", "42", [], "stop"])),
            (" Use <think> and </think>", json!(["", " Use <think> and </think>", [], "stop"])),
            ("<thin", json!(["", "<thin", [], "stop"])),
            (
                "<think>a <tool_call>{\"name\": \"pwd\"}</think>b",
                json!(["a <tool_call>{\"name\": \"pwd\"}", "b", [], "stop"]),
            ),
        ],
    );
    assert_reads(
        "mistral_large_4",
        &chat(&json!({})),
        &[("[THINK]a[/THINK]b", json!(["a", "b", [], "stop"]))],
    );
    assert_reads(
        "gemma4",
        &chat(&json!({})),
        &[("<|channel>thought\na\n<channel|>b", json!(["a", "b", [], "stop"]))],
    );
}

#[test]
fn the_template_may_have_opened_or_closed_it() {
    assert_reads(
        "qwen3_5_think",
        &chat(&json!({})),
        &[
            ("6x7</think>42", json!(["6x7", "42", [], "stop"])),
            ("<think>\n6x7</think>42", json!(["6x7", "42", [], "stop"])),
            ("{a}</think>42", json!(["{a}", "42", [], "stop"])),
            ("6x7</thi…", json!(["6x7</thi", "", [], "length"])),
        ],
    );
    let off = chat(&json!({"chat_template_kwargs": {"enable_thinking": false}}));
    for name in ["qwen3", "qwen3_5_think", "glm4moe", "glm4_7"] {
        assert_reads(name, &off, &[("\n42", json!(["", "42", [], "stop"]))]);
    }
    let asked = json!({"messages": [{"role": "user", "content": "What is <think>"}]});
    assert_reads("qwen3", &asked, &[("A tag", json!(["", "A tag", [], "stop"]))]);
    assert_reads(
        "qwen3",
        &json!({"prompt": "<think>"}),
        &[("a</think>b", json!(["", "a</think>b", [], "stop"]))],
    );
}

#[test]
fn a_continued_message_goes_on_where_it_was() {
    let job = |content| {
        let messages =
            json!([{"role": "user", "content": "Hej"}, {"role": "assistant", "content": content}]);
        json!({"messages": messages, "continue_final_message": true})
    };
    for name in ["qwen3", "qwen3_5_think", "gptoss"] {
        assert_reads(name, &job("Roses are"), &[(" red", json!(["", " red", [], "stop"]))]);
    }
    assert_reads(
        "deepseekv3",
        &job("<think>Six"),
        &[(" by 7</think>42", json!([" by 7", "42", [], "stop"]))],
    );
}

#[test]
fn stops_fire_in_the_answer_alone() {
    assert_reads(
        "qwen3",
        &tool_chat(&json!({"stop": ["END", "think", "tool"]})),
        &[
            ("<think>END</think>aENDb", json!(["END", "a", [], "stop"])),
            (
                r#"E<tool_call>{"name": "cat", "arguments": {"path": "END"}}</tool_call>ND"#,
                json!(["", "END", [["cat", {"path": "END"}]], "tool_calls"]),
            ),
            (r#"aEND<tool_call>{"name": "pwd"}"#, json!(["", "a", [], "stop"])),
        ],
    );
}

#[test]
fn a_call_ends_the_reasoning_that_it_opens_in() {
    assert_reads(
        "qwen3",
        &tool_chat(&json!({})),
        &[
            (
                "<think>a\n<tool_call>{\"name\": \"pwd\"}</tool_call>\n</think>b",
                json!(["a", "b", [["pwd", {}]], "tool_calls"]),
            ),
            ("<think>a <tool_call> tag</think>b", json!(["a <tool_call> tag", "b", [], "stop"])),
        ],
    );
}

#[test]
fn reasoning_counts_its_markers_and_each_token_keeps_its_logprob() {
    for (name, thought, rest) in [
        ("qwen3", "<think>ab</think>", "42"),
        ("qwen3_5_think", "ab</think>", "\n42"),
        ("qwen3", "", "42"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>ab<|end|>",
            "<|start|>assistant<|channel|>final<|message|>4",
        ),
    ] {
        let plan = plan(&family(name), &chat(&json!({"logprobs": true})));
        let ids = ids(&format!("{thought}{rest}"));
        let mut choice = plan.choice(0, FRAME_BYTES);
        choice.accept(step(&ids)).unwrap();
        let Some(Event::Delta(delta)) = choice.next_event().unwrap() else { panic!("no delta") };
        assert_eq!(choice.usage().reasoning_tokens, thought.len() as u64, "{name}");
        assert!(delta.token_ids == ids && delta.logprobs.iter().map(|it| &it.id).eq(&ids));
    }
}

#[test]
fn a_call_counts_as_reasoning_only_if_it_comes_back_as_that() {
    for (name, thought, rest) in [
        ("qwen3_5_think", "", "<tool_call>\n<function=pwd>\n"),
        ("qwen3", "<think>x", "<tool_call>{\"name\": \"pwd\"}"),
        ("qwen3", "<think>x <tool_call>{\"na", ""),
    ] {
        let plan = plan(&family(name), &tool_chat(&json!({})));
        let mut choice = plan.choice(0, FRAME_BYTES);
        choice.accept(step(&ids(&format!("{thought}{rest}")))).unwrap();
        choice.accept(finish(Finish::Length)).unwrap();
        while choice.next_event().unwrap().is_some() {}
        assert_eq!(choice.usage().reasoning_tokens, thought.len() as u64, "{thought}{rest}");
    }
}
