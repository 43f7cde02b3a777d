//! Checks against transformers and XGrammar themselves. `ORACLE_PYTHON` is a Python with both.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Seek;
use std::process::{Command, Stdio};

use inferry_generation::Constraint;
use serde_json::json;

use crate::families::*;
use crate::forcing::{constraint, tag};
use crate::guides::{strict_chat, valid_call};
use crate::learning::{learnt, turn_with, unknown_formats};
use crate::wheel::TEMPLATES;
use crate::*;

pub fn ask(task: &str, cases: &[Value]) -> Vec<Value> {
    let python =
        std::env::var("ORACLE_PYTHON").expect("ORACLE_PYTHON, which `./dev real vllm-smg` sets");
    let mut input = tempfile::tempfile().unwrap();
    std::io::Write::write_all(&mut input, json!(cases).to_string().as_bytes()).unwrap();
    input.rewind().unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/text/oracle.py");
    let mut command = Command::new(python);
    let output =
        command.args([script, task]).stdin(input).stderr(Stdio::inherit()).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Chats in the shape that most templates expect. The last has an effort and the switches for it.
fn jobs() -> Vec<Value> {
    let message = |role: &str, content: &str| json!({"role": role, "content": content});
    let user = message("user", " When is <high> tide? 🌊\n");
    let arguments = json!({"path": "a\"'\n<é>", "qty": 2, "all": true, "more": {"k": [1.0, 1e-7, null, "it's"]}});
    let call = |id, name, arguments| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let calls = [call("call00001", "cat", arguments), call("call00002", "pwd", json!({}))];
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": "06:10 \"é\""});
    let thought = json!({"reasoning": "Hm.\n", "reasoning_content": "Hm.\n", "thinking": "Hm.\n"});
    let one_call =
        merged(json!({"role": "assistant", "content": "", "tool_calls": [calls[0]]}), &thought);
    let two_calls = json!({"role": "assistant", "content": "Wait.", "tool_calls": calls});
    let answer = merged(message("assistant", "At six."), &thought);
    let mut rich = tool(
        "plan",
        &json!({
            "unit": {"type": "string", "enum": ["c", "f"], "default": "c", "description": "It's <a> unit"},
            "days": {"type": "array", "items": {"type": "integer", "minimum": 0.5}, "description": "Days"},
            "at": {"type": "object", "properties": {"x": {"type": "number", "nullable": true}}, "required": ["x"]},
        }),
    );
    rich["function"]["parameters"]["required"] = json!(["unit"]);
    vec![
        json!({"messages": [user]}),
        json!({"messages": [message("system", " Be brief.\n"), user, answer, user]}),
        json!({"messages": [user, message("assistant", "<think>\nHm.\n</think>\n\nSix."), user]}),
        json!({"messages": [user], "chat_template_kwargs": {"enable_thinking": false}}),
        json!({"messages": [user], "chat_template_kwargs": {"enable_thinking": true, "thinking": true}}),
        json!({"messages": [user], "reasoning_effort": "high"}),
        json!({"messages": [user, message("assistant", "Roses are ")], "continue_final_message": true}),
        json!({"messages": [message("system", "Be brief."), user], "tools": [rich]}),
        tool_chat(&json!({"messages": [user]})),
        tool_chat(&json!({"messages": [user, one_call, result("call00001")]})),
        tool_chat(
            &json!({"messages": [user, two_calls, result("call00001"), result("call00002"), answer, user]}),
        ),
        json!({"messages": [user], "reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": true, "thinking": true}}),
    ]
}

/// Fitting may only save a chat that the template refuses, or words that it would drop.
fn saves(ours: &str, theirs: Option<&str>) -> bool {
    let Some(theirs) = theirs else { return true };
    let words = ["tide?", "Be brief", "qty", "pwd"];
    let gains = words.map(|word| ours.matches(word).count().cmp(&theirs.matches(word).count()));
    gains.iter().all(|it| it.is_ge()) && gains.iter().any(|it| it.is_gt())
}

#[test]
#[ignore = "needs transformers: ./dev real vllm-smg"]
fn every_template_in_the_wheel_renders_as_in_transformers() {
    let jobs = jobs();
    let cases =
        Vec::from_iter(TEMPLATES.values().map(|source| json!({"template": source, "jobs": jobs})));
    let (mut differences, mut equal, mut fitted) = (Vec::new(), 0, 0);
    for (name, prompts) in TEMPLATES.keys().zip(ask("render", &cases)) {
        let model = family(name);
        for (at, job) in jobs.iter().enumerate() {
            let (ours, theirs) = (prompt(&model, job), prompts[at].as_str());
            let switched = job.get("reasoning_effort").and(prompts[jobs.len() - 1].as_str());
            if ours.as_deref().ok() == theirs {
                equal += usize::from(theirs.is_some());
            } else if ours.as_deref().is_ok_and(|it| saves(it, theirs) || Some(it) == switched) {
                fitted += 1;
            } else {
                let (ours, theirs) =
                    (ours.unwrap_or_else(|error| error.message), theirs.unwrap_or("refused"));
                let same = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
                let near = |text: &str| {
                    String::from_iter(text.chars().skip(same.saturating_sub(20)).take(120))
                };
                differences.push(format!(
                    "{name}, job {at}: {:?} is not {:?}",
                    near(&ours),
                    near(theirs)
                ));
            }
        }
    }
    println!("{} templates, {equal} prompts equal, {fitted} fitted", TEMPLATES.len());
    assert!(differences.is_empty() && equal > 2000, "{}", differences.join("\n"));
}

#[test]
#[ignore = "needs XGrammar: ./dev real vllm-smg"]
fn xgrammar_takes_each_familys_own_calls_and_nothing_else() {
    let mut rows = Vec::new();
    let required = tool_chat(&json!({"tool_choice": "required"}));
    let single = merged(required.clone(), &json!({"parallel_tool_calls": false}));
    let named =
        tool_chat(&json!({"tool_choice": {"type": "function", "function": {"name": "pwd"}}}));
    let json_or_call = tool_chat(&json!({"response_format": {"type": "json_object"}}));
    let (cat, pwd) = (("cat", json!({"path": "a \"é\"", "qty": 2})), ("pwd", json!({})));
    // Those two write ids of their own, which a forced call has none of.
    for (name, ..) in
        FAMILIES.into_iter().filter(|(name, ..)| !["mistral_ids", "mistral_list"].contains(name))
    {
        let calls = |calls: &[(&str, Value)]| {
            written(name, &tool_chat(&json!({})), calls).trim_end().to_owned()
        };
        let thought = match name {
            "qwen3" | "glm4moe" | "lfm2_2_5_v4" => "<think>\nSo <b> é\n</think>\n\n",
            "qwen3_5_think" | "nemotron_3_nano" | "glm4_7" | "deepseekv3"
            | "deepseekv4_1_flash" => "Éh <b>\n</think>\n\n",
            "mistral_large_4" => "[THINK]So [b][/THINK]",
            "gptoss" => "<|channel|>analysis<|message|>So <b><|end|><|start|>assistant",
            _ => "",
        };
        let header = if name == "gptoss" { "<|channel|>final<|message|>" } else { "" };
        let [required, single, named, json_or_call] =
            [&required, &single, &named, &json_or_call].map(|job| tag(name, job));
        let mut add = |tag: &str, output: String, fits| {
            rows.push((name, json!({"tag": tag, "output": output}), fits))
        };
        let one = calls(std::slice::from_ref(&cat));
        add(&required, one.clone(), true);
        add(&required, format!("{thought}{one}"), true);
        add(&required, format!("{thought}{header}Hello"), false);
        add(&required, calls(&[("cat", json!({"qty": "many"}))]), false);
        add(&named, one.clone(), false);
        add(&named, calls(std::slice::from_ref(&pwd)), true);
        add(&json_or_call, one, true);
        add(&json_or_call, format!("{thought}{header}{{\"ok\": 1}}"), true);
        let (auto, good) = (strict_chat(&json!({})), valid_call(name));
        if constraint(name, &auto).is_some() {
            add(&tag(name, &auto), format!("{thought}Plain <text>."), true);
            add(&tag(name, &auto), format!("{thought}{good}"), true);
            add(&tag(name, &auto), good.replace("r/w", "w"), false);
        }
        if name == "gptoss" {
            let usual =
                "<|channel|>commentary to=functions.pwd <|constrain|>json<|message|>{}<|call|>";
            add(&required, usual.to_owned(), true);
            for constraint in [json!({"regex": "a+"}), json!({"ebnf": r#"root ::= "aa""#})] {
                add(&tag(name, &chat(&constraint)), format!("{thought}{header}aa"), true);
            }
        }
        if is_parallel(name) {
            add(&required, calls(std::slice::from_ref(&pwd)) + "\n", true);
            add(&required, calls(&[cat.clone(), pwd.clone()]), true);
            add(&single, calls(&[cat.clone(), pwd.clone()]), false);
        }
    }
    let call = written("qwen2_5", &tool_chat(&json!({})), &[pwd]);
    for (output, fits) in [(call.clone(), true), (call.repeat(2), false)] {
        rows.push(("smollm2", json!({"tag": tag("smollm2", &required), "output": output}), fits));
    }
    assert_accepted(&rows);
}

#[test]
#[ignore = "needs XGrammar: ./dev real vllm-smg"]
fn xgrammar_takes_the_calls_of_every_learnt_format() {
    let own = unknown_formats().map(|source| (source.clone(), source));
    let required = tool_chat(&json!({"tool_choice": "required"}));
    let (mut rows, mut seen) = (Vec::new(), BTreeSet::new());
    for (name, source) in own.into_iter().chain(TEMPLATES.clone()) {
        let model = learnt(&source);
        if model.tool_parser() == "none" || !seen.insert(model.describe_formats()) {
            continue;
        }
        let Some(Constraint::StructuralTag(tag)) =
            plan(&model, &required).generation(0).sampling.constraint.clone()
        else {
            panic!("{name} has no tag");
        };
        let arguments = [json!({"path": "Åre, 3 m", "qty": 12}), json!({"qty": "many"})];
        for (arguments, fits) in arguments.into_iter().zip([true, false]) {
            let output = turn_with(&model, &[("cat", arguments)]).unwrap();
            let output = as_written(output.trim_end());
            rows.push((name.clone(), json!({"tag": tag, "output": output}), fits));
        }
    }
    assert!(seen.len() > 20, "{seen:?}");
    assert_accepted(&rows);
}

/// A rendered turn, less what its model does not write and with what its template leaves out.
fn as_written(turn: &str) -> String {
    // Inkling renders an empty text first, and ends a call as it does a text.
    if let Some(call) = turn.strip_prefix("<|content_text|><|end_message|><|message_model|>") {
        return format!("{call}<|end_message|>");
    }
    // Gemma's engine stops at this token.
    let turn = turn.trim_end_matches("<|tool_response>");
    // DeepSeek's older templates close the calls only if there are several.
    let is_open = turn.ends_with("<｜tool▁call▁end｜>");
    [turn, if is_open { "<｜tool▁calls▁end｜>" } else { "" }].concat()
}

fn assert_accepted(rows: &[(impl Display, Value, bool)]) {
    let cases = Vec::from_iter(rows.iter().map(|(_, case, _)| case.clone()));
    let wrong = rows.iter().zip(ask("accept", &cases)).filter(|((.., fits), found)| found != fits);
    let wrong = Vec::from_iter(
        wrong.map(|((name, case, fits), _)| format!("{name}, {fits}: {}", case["output"])),
    );
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
