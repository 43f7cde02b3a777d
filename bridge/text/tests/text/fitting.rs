//! Histories in OpenAI's usual form, under templates that want another.

use inferry_testkit::Toy;
use serde_json::json;

use crate::families::*;
use crate::wheel::TEMPLATES;
use crate::*;

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Two calls in one turn, with their results the other way round.
fn calls_and_results() -> [Value; 3] {
    let id = |name| format!("call_0123456789abcdef_{name}");
    let call = |name, path| {
        let function = json!({"name": "cat", "arguments": json!({"path": path}).to_string()});
        json!({"id": id(name), "type": "function", "function": function})
    };
    let result = |name, text| json!({"role": "tool", "tool_call_id": id(name), "content": text});
    let calls = [call("x", "Path_x"), call("y", "Path_y")];
    let turn = json!({"role": "assistant", "content": null, "tool_calls": calls});
    [turn, result("y", "Result_y"), result("x", "Result_x")]
}

fn render(model: &Arc<Model>, messages: &[Value]) -> Result<String, JobError> {
    prompt(model, &tool_chat(&json!({"messages": messages})))
}

fn own(source: &str) -> Arc<Model> {
    load_with(&Toy::byte_level(&[]), source, ModelOptions::default())
}

#[test]
fn every_template_takes_system_turns_anywhere_and_parallel_calls() {
    let (user, answer) = (message("user", "Hej"), message("assistant", "Ho"));
    let [first, second] = ["Rule_one", "Rule_two"].map(|text| message("system", text));
    let mut faults = Vec::new();
    for name in TEMPLATES.keys() {
        let model = family(name);
        if !render(&model, std::slice::from_ref(&user)).is_ok_and(|it| it.contains("Hej")) {
            continue;
        }
        let mut check = |messages: &[&Value], parts: [&str; 2], may_swap: bool| {
            let found = render(&model, &Vec::from_iter(messages.iter().copied().cloned()));
            let places = parts.map(|part| found.as_ref().ok()?.find(part));
            if places.contains(&None) || !(may_swap || places.is_sorted()) {
                faults.push(format!("{name}: {parts:?} at {places:?}, {:?}", found.err()));
            }
        };
        let rules = ["Rule_one", "Rule_two"];
        check(&[&first, &second, &user], rules, false);
        check(&[&first, &message("developer", "Rule_two"), &user], rules, false);
        check(&[&first, &user, &answer, &second, &user], rules, false);

        let [calls, y, x] = calls_and_results();
        let history = [&user, &calls, &y, &x];
        let text = render(&model, &history.map(Value::clone)).unwrap_or_default();
        if model.tool_parser() != "none" && text.contains("Path_")
            || text.is_empty() && model.tool_parser() != "none"
        {
            let has_ids = text.contains("abcdef_y") || text.contains("functions.cat:1");
            check(&history, ["Path_x", "Path_y"], false);
            check(&history, ["Result_x", "Result_y"], has_ids);
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_fitted_prompt_keeps_its_start_as_the_chat_grows() {
    let strict = own("{{ tools }}{% for m in messages %}\
        {% if m.role == 'system' and not loop.first %}{{ raise_exception('system first') }}{% endif %}\
        {% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}\
        {% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('id') }}{% endif %}\
        <s>{{ m.role }}{{ m.tool_call_id }}: {{ m.content }}{% for c in m.tool_calls %}\
        <call>{{ c.id }} {{ c.function.name }} {{ '' + c.function.arguments }}</call>{% endfor %}</s>\
        {% endfor %}");
    let mut messages =
        vec![message("system", "One"), message("system", "Two"), message("user", "Hej")];
    let mut earlier = render(&strict, &messages).unwrap();
    let later = [message("assistant", "Ho"), message("system", "Three"), message("user", "More")];
    for turns in [calls_and_results(), later, calls_and_results()] {
        messages.extend(turns);
        let longer = render(&strict, &messages).unwrap();
        assert!(
            longer.starts_with(&earlier) && longer.len() > earlier.len(),
            "{earlier}\n{longer}"
        );
        assert_eq!(render(&strict, &messages).unwrap(), longer);
        earlier = longer;
    }
    let pairs = r#"<call>(\w{9}) cat \{"path":"Path_(.)"\}</call></s><s>tool(\w{9}): Result_(.)"#;
    let pairs = Vec::from_iter(regex::Regex::new(pairs).unwrap().captures_iter(&earlier));
    assert_eq!(pairs.len(), 4, "{earlier}");
    assert!(pairs.iter().all(|it| it[1] == it[3] && it[2] == it[4]), "{earlier}");
}

#[test]
fn a_history_that_cannot_be_fitted_names_its_message() {
    let model = own("{% for m in messages %}\
        {% if 'taboo' in m.content %}{{ raise_exception('not that') }}{% endif %}{{ m.content }}{% endfor %}");
    let messages = ["a", "b", "taboo", "c", "d"].map(|text| message("user", text));
    let error = render(&model, &messages).unwrap_err();
    assert_eq!(error.code, 400);
    assert!(error.message.contains("refused message 2: not that"), "{error}");
}

#[test]
fn an_effort_becomes_what_the_template_has() {
    let switch =
        own("{{ messages[0].content }}{{ ' off' if enable_thinking is false else ' on' }}");
    let levels = own("{{ messages[0].content }}{% set effort = reasoning_effort or 'medium' %}\
        {% if effort not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('no') }}{% endif %} {{ effort }}");
    for (model, effort, expected) in [
        (&switch, "none", "Hej off"),
        (&switch, "high", "Hej on"),
        (&levels, "high", "Hej xhigh"),
        (&levels, "xhigh", "Hej xhigh"),
        (&levels, "medium", "Hej medium"),
        (&levels, "minimal", "Hej low"),
    ] {
        assert_eq!(prompt(model, &chat(&json!({"reasoning_effort": effort}))).unwrap(), expected);
    }
}

#[test]
fn a_refusal_in_the_history_is_the_assistants_text() {
    let with = |turn: Value| render(&family("qwen2_5"), &[message("user", "Hej"), turn]).unwrap();
    let plain = with(message("assistant", "No."));
    let part = json!([{"type": "refusal", "refusal": "No."}]);
    assert_eq!(with(json!({"role": "assistant", "content": part})), plain);
    assert_eq!(with(json!({"role": "assistant", "content": null, "refusal": "No."})), plain);
}

#[test]
fn a_job_with_tools_gets_the_tool_use_template() {
    let mut toy = Toy::byte_level(&[]);
    let for_tools = &crate::learning::unknown_formats()[0];
    let named = |name, template: &str| json!({"name": name, "template": template});
    toy.config["chat_template"] = json!([named("default", "plain"), named("tool_use", for_tools)]);
    let in_files = with_file(Toy::byte_level(&[]).files(), "chat_template.jinja", "plain");
    let in_files = with_file(in_files, "additional_chat_templates/tool_use.jinja", for_tools);
    for files in [toy.files(), in_files] {
        let model = load_on(&files, EngineInfo { context_length: 4096, ..engine() });
        assert_eq!(prompt(&model, &chat(&json!({}))).unwrap(), "plain");
        assert!(prompt(&model, &tool_chat(&json!({}))).unwrap().ends_with("<s>assistant\n"));
        assert_eq!(model.tool_parser(), "learnt");
    }
}
