use inferry_testkit::Toy;
use serde_json::json;

use crate::*;

fn prompt_of(files: &Files, fields: &Value) -> Result<String, JobError> {
    let job = merged(json!({"messages": [{"role": "user", "content": "Hej"}]}), fields);
    let prompt = try_plan(&load(files), &job)?.generation(0).prompt;
    let spell = |&id: &u32| match id {
        Toy::BOS => b"<s>".to_vec(),
        Toy::EOS => b"</s>".to_vec(),
        byte => vec![byte as u8],
    };
    Ok(String::from_utf8(prompt.iter().flat_map(spell).collect()).unwrap())
}

fn render(template: &str, fields: &Value) -> Result<String, JobError> {
    prompt_of(&with_file(Toy::byte_level(&[]).files(), "chat_template.jinja", template), fields)
}

#[test]
fn the_template_is_found_wherever_transformers_keeps_it() {
    let mut toy = Toy::byte_level(&[]);
    assert_eq!(prompt_of(&toy.files(), &json!({})).unwrap(), "<s>user: Hej</s><s>assistant: ");
    assert_eq!(render("file wins", &json!({})).unwrap(), "file wins");

    toy.config["chat_template"] =
        json!([{"name": "rag", "template": "a"}, {"name": "default", "template": "b"}]);
    assert_eq!(prompt_of(&toy.files(), &json!({})).unwrap(), "b");

    toy.config["chat_template"] = Value::Null;
    assert!(prompt_of(&toy.files(), &json!({})).unwrap_err().message.contains("--chat-template"));
    let files = with_file(toy.files(), "chat_template.json", json!({"chat_template": "c"}));
    assert_eq!(prompt_of(&files, &json!({})).unwrap(), "c");
}

#[test]
fn a_job_with_tools_gets_the_template_named_for_them() {
    let mut toy = Toy::byte_level(&[]);
    toy.config["chat_template"] =
        json!([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]);
    let with_tools = json!({"tools": [{"type": "function", "function": {"name": "f"}}]});
    assert_eq!(prompt_of(&toy.files(), &with_tools).unwrap(), "a");
    assert_eq!(prompt_of(&toy.files(), &json!({"tools": []})).unwrap(), "b");
    let files = with_file(toy.files(), "additional_chat_templates/tool_use.jinja", "c");
    assert_eq!(prompt_of(&files, &with_tools).unwrap(), "c");
}

#[test]
fn templates_run_as_they_do_in_python() {
    let kwargs = json!({"chat_template_kwargs": {"v": {"z": "a<ß🦀", "b": [1.0, null, 1e-7, 1e16, true, {}]}}});
    for (template, prompt) in [
        ("{{ bos_token }}{{ eos_token }}{{ tools is none }}", "<s></s>True"),
        ("  {% if true %}\r\na\r\n  {% endif %}\nb\n", "a\nb"),
        ("{% generation %}a{%- endgeneration %}", "a"),
        ("{{ v | tojson }}", r#"{"z": "a<ß🦀", "b": [1.0, null, 1e-07, 1e+16, true, {}]}"#),
        ("{{ v.z | tojson(ensure_ascii=true) }}", r#""a<\u00df\ud83e\udd80""#),
        (
            "{{ {'b': [1], 'a': []} | tojson(indent=1, sort_keys=true) }}",
            "{\n \"a\": [],\n \"b\": [\n  1\n ]\n}",
        ),
        ("{{ {'a': [1, 2]} | tojson(separators=(',', ':')) }}", r#"{"a":[1,2]}"#),
        ("{{ none is iterable }} {{ 'a' is sequence }} {{ 1 is sequence }}", "False True False"),
        (
            "{{ 'a.b.c'.rsplit('.', 1)[0] }} {{ 'a.b.c'.partition('.')[2] }} {{ 'a.b.c'.rpartition('.')[2] }}",
            "a.b b.c c",
        ),
        (
            "{{ 'éab'.index('b') }} {{ [4, 5].index(5) }} {{ 'ab'.removeprefix('a').removesuffix('x').upper() }}",
            "2 1 B",
        ),
        (
            "{% set n = namespace(s='') %}{% set n.s = '%}' ~ 1 -%} {{ n.s }}{{ '{% set n.s = 1 %}' }}",
            "%}1{% set n.s = 1 %}",
        ),
        (
            "{{ v }} {{ v.b[2] | string }} {{ ['\u{a0}\\n', \"'\"] }}",
            r#"{'z': 'a<ß🦀', 'b': [1.0, None, 1e-07, 1e+16, True, {}]} 1e-07 ['\xa0\n', "'"]"#,
        ),
        ("{{ strftime_now('%Y') | length }}", "4"),
    ] {
        assert_eq!(render(template, &kwargs).unwrap(), prompt, "{template}");
    }
}

#[test]
fn messages_reach_the_template_in_the_shape_that_it_expects() {
    let call = |arguments| json!([{"function": {"name": "f", "arguments": arguments}}]);
    let rendered_call = |arguments| {
        format!(
            r#"{{"role": "assistant", "content": "", "tool_calls": [{{"function": {{"name": "f", "arguments": {arguments}}}, "type": "function"}}]}}"#
        )
    };
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    for (message, seen) in [
        (
            json!({"role": "user", "content": parts, "name": "n"}),
            r#"{"role": "user", "content": "a\nb", "name": "n"}"#.into(),
        ),
        (
            json!({"role": "developer", "content": "a"}),
            r#"{"role": "system", "content": "a"}"#.into(),
        ),
        (
            json!({"role": "assistant", "content": "a", "tool_calls": [], "audio": null}),
            r#"{"role": "assistant", "content": "a"}"#.into(),
        ),
        (
            json!({"role": "assistant", "tool_calls": call(r#"{"dry":true}"#)}),
            rendered_call(r#"{"dry": true}"#),
        ),
        (json!({"role": "assistant", "tool_calls": call("{cut")}), rendered_call("{}")),
    ] {
        assert_eq!(
            render("{{ messages[0] | tojson }}", &json!({"messages": [message]})).unwrap(),
            seen
        );
    }
}

#[test]
fn what_the_template_does_not_use_is_warned_of() {
    let call = json!([{"function": {"name": "f", "arguments": "{cut"}}]);
    let job =
        json!({"messages": [{"role": "assistant", "tool_calls": call}], "reasoning_effort": "low"});
    let plan = plan(&load(&Toy::byte_level(&[]).files()), &job);
    assert!(
        matches!(plan.warnings(), [a, b] if a.contains("arguments") && b.contains("reasoning_effort"))
    );
    assert_eq!(render("{{ reasoning_effort }}", &job).unwrap(), "low");
}

#[test]
fn a_continued_message_ends_the_prompt() {
    let job = json!({"messages": [{"role": "assistant", "content": "Roses are "}], "continue_final_message": true});
    assert_eq!(prompt_of(&Toy::byte_level(&[]).files(), &job).unwrap(), "<s>assistant: Roses are ");
    assert_eq!(render("{{ messages[0].content | trim }}</s>", &job).unwrap(), "Roses are");
    assert_eq!(render("no message", &job).unwrap_err().param.unwrap(), "continue_final_message");
}

#[test]
fn a_template_that_refuses_or_runs_away_fails_the_job() {
    for (template, words) in [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "too many steps",
        ),
        (
            "{% set n = namespace(s='ab') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "keeps growing",
        ),
        ("{% macro f(text) %}{{ f(text ~ text) }}{% endmacro %}{{ f('ab') }}", "keeps growing"),
        (
            "{% set n = namespace(s='ab') %}{% for a in range(99) %}\
             {% set n.s %}{{ n.s }}{{ n.s }}{% endset %}{% endfor %}",
            "keeps growing",
        ),
        (
            "{% macro f(n) %}{% set s = f(n - 1) if n else 'ab' %}{{ s ~ s }}{% endmacro %}{{ f(50) }}",
            "keeps growing",
        ),
        ("{% for a in range(99999) %}{{ 'a' * 999999 }}{% endfor %}", "bytes at most"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ] {
        let model = load(&with_file(Toy::byte_level(&[]).files(), "chat_template.jinja", template));
        let job = json!({"messages": [{"role": "user", "content": "Hej"}]});
        let error = try_plan(&model, &job).err().unwrap();
        assert!(error.code == 400 && error.message.contains(words), "{error}");
        assert!(model.template_warnings()[0].contains("the chat template fails"), "{template}");
    }
}
