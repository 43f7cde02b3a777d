//! Constraints that the worker follows itself, and `strict` calls.

use inferry_schemas::FinishReason;
use inferry_testkit::Toy;
use inferry_text::Guide;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::families::*;
use crate::*;

pub fn strict_chat(fields: &Value) -> Value {
    let properties = json!({
        "path": {"type": "string", "maxLength": 12},
        "mode": {"$ref": "#/$defs/mode"},
        "qty": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 99}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["path", "mode"],
        "additionalProperties": false, "$defs": {"mode": {"type": "string", "enum": ["r", "r/w"]}}});
    let function =
        json!({"name": "cat", "description": "A tool", "parameters": parameters, "strict": true});
    let tools = json!([{"type": "function", "function": function}]);
    merged(chat(&json!({"tools": tools})), fields)
}

pub fn valid_call(name: &str) -> String {
    let arguments = json!({"path": "é <b>", "mode": "r/w", "qty": 12});
    written(name, &strict_chat(&json!({})), &[("cat", arguments)]).replace('\'', "\"")
}

fn resumed(model: &Arc<Model>, job: &Value, ids: &[u32]) -> Result<Plan, JobError> {
    try_plan(model, &merged(job.clone(), &json!({"resume": [{"index": 0, "token_ids": ids}]})))
}

/// A model that says whatever is allowed, with a liking for what closes things.
fn babble(mut guide: Guide, random: &mut StdRng) -> Vec<u32> {
    let mut said = Vec::new();
    while said.last() != Some(&Toy::EOS) {
        let allowed = guide.allowed();
        let closers = Vec::from_iter(
            [Toy::EOS].into_iter().chain(ids("\"'}])")).filter(|it| allowed.contains(it)),
        );
        let liked = closers.first().filter(|_| random.random_bool(0.3));
        said.push(*liked.or(allowed.choose(random)).unwrap());
        assert!(guide.accept(said[said.len() - 1]) && said.len() < 5000);
    }
    said
}

/// The choice of these tokens, if its strict calls pass.
fn checked(model: &Arc<Model>, job: &Value, ids: &[u32]) -> Result<Choice, JobError> {
    let plan = plan(model, job);
    let (mut choice, mut events) = (plan.choice(0, FRAME_BYTES), Vec::new());
    choice.accept(step(ids))?;
    events.extend(std::iter::from_fn(|| choice.next_event().unwrap()));
    choice.take_strict_calls().map_or(Ok(()), |calls| calls.check())?;
    fold(events)
}

#[test]
fn an_answer_that_is_cut_at_any_token_ends_as_its_constraint_says() {
    let schema = json!({"type": "object", "required": ["a", "b"], "additionalProperties": false,
        "properties": {"a": {"type": "string", "pattern": "^[é-ü]+$"}, "b": {"type": "array", "items": {"type": "number", "minimum": -9, "maximum": 9}}}});
    let is_json = |schema: Value| {
        move |text: &str| jsonschema::is_valid(&schema, &serde_json::from_str(text).unwrap())
    };
    type Check = Box<dyn Fn(&str) -> bool>;
    let cases: [(Value, &str, Check); 4] = [
        (
            json!({"json_schema": schema}),
            "{\n \"a\": \"éü\",\"b\" : [1.5, -2]}",
            Box::new(is_json(schema)),
        ),
        (
            json!({"response_format": {"type": "json_object"}}),
            r#"{"a": [null, "\n"]}"#,
            Box::new(is_json(json!({"type": "object"}))),
        ),
        (
            json!({"regex": "[0-9]{3}/🦀+"}),
            "123/🦀",
            Box::new(|text| text[3..].trim_end_matches('🦀') == "/"),
        ),
        (
            json!({"structured_outputs": {"choice": ["no", "no \"way\"\n", "é"]}}),
            "no \"way\"\n",
            Box::new(|text| ["no", "no \"way\"\n"].contains(&text)),
        ),
    ];
    let (model, mut random) = (family("smollm2"), StdRng::seed_from_u64(1));
    for (fields, whole, is_valid) in cases {
        let (job, whole) = (chat(&fields), ids(whole));
        for cut in 1..=whole.len() {
            let plan = resumed(&model, &job, &whole[..cut]).unwrap();
            assert_eq!(plan.generation(0).sampling.constraint, None);
            let all = [&whole[..cut], &babble(plan.guide(0).unwrap(), &mut random)].concat();
            let text = checked(&model, &job, &all).unwrap().text;
            assert!(is_valid(&text), "{text}");
        }
    }
}

#[test]
fn a_forced_call_of_any_family_that_is_cut_at_any_token_ends_valid() {
    let mut random = StdRng::seed_from_u64(1);
    let job = strict_chat(&json!({"tool_choice": "required", "parallel_tool_calls": false}));
    // The templates of the last two are not of the dialect that is forced.
    for (name, ..) in FAMILIES.iter().filter(|it| !["mistral_ids", "mistral_list"].contains(&it.0))
    {
        let model = family(name);
        let opens_thought = prompt(&model, &job).unwrap().trim_end().ends_with("<think>");
        let lead = if opens_thought { "Hm, a < b.\n</think>\n\n" } else { "" };
        let whole = ids(&(lead.to_owned() + &valid_call(name)));
        let start = resumed(&model, &job, &whole[..1]).unwrap_or_else(|it| panic!("{name}: {it}"));
        let mut guide = start.guide(0).unwrap();
        for cut in 2..=whole.len() {
            let said =
                String::from_utf8_lossy(&Vec::from_iter(whole[..cut].iter().map(|&it| it as u8)))
                    .into_owned();
            assert!(guide.accept(whole[cut - 1]), "{name}: {said:?}");
            // Free text would take this model for ever to close.
            if cut >= lead.len() && (cut > 12 || name.starts_with("llama")) {
                let all = [&whole[..cut], &babble(guide.clone(), &mut random)].concat();
                let text = String::from_utf8_lossy(&Vec::from_iter(all.iter().map(|&it| it as u8)))
                    .into_owned();
                let choice = checked(&model, &job, &all)
                    .unwrap_or_else(|it| panic!("{name}: {it}: {text:?}"));
                assert_eq!(choice.finish_reason, Some(FinishReason::ToolCalls), "{name}: {text:?}");
            }
        }
        assert!(guide.is_complete(), "{name}");
    }
}

#[test]
fn what_the_worker_cannot_follow_is_refused_as_unsupported() {
    let model = family("smollm2");
    for (fields, said) in [
        (json!({"ebnf": "root ::= \"a\" \"b\""}), "a"),
        (json!({"regex": "(a)\\1"}), "a"),
        (json!({"regex": "ab"}), "b"),
        (json!({"json_schema": {"propertyNames": {"enum": ["a"]}}}), "{"),
        (json!({"json_schema": {"$ref": "https://example.com/a"}}), "{"),
    ] {
        let error = resumed(&model, &chat(&fields), &ids(said)).err().unwrap();
        assert_eq!((&*error.kind, error.param.as_deref()), ("unsupported", Some("resume")));
    }
}

#[test]
fn under_auto_a_strict_call_is_constrained_where_a_marker_opens_it_and_is_always_checked() {
    let job = strict_chat(&json!({}));
    for (name, parser, _) in FAMILIES {
        let model = family(name);
        let closing = if prompt(&model, &job).unwrap().trim_end().ends_with("<think>") {
            "</think>"
        } else {
            ""
        };
        let said = |call: &str| [ids(closing), ids(call), vec![Toy::EOS]].concat();
        let (good, bad) = (valid_call(name), valid_call(name).replace("r/w", "w"));
        assert_eq!(checked(&model, &job, &said(&good)).unwrap().tool_calls.len(), 1, "{name}");
        let error = checked(&model, &job, &said(&bad)).err().unwrap();
        assert_eq!((error.code, error.retryable), (502, false), "{name}");
        let limited =
            merged(job.clone(), &json!({"max_tokens": closing.len() + good.find("r/w").unwrap()}));
        assert_eq!(
            checked(&model, &limited, &said(&good)).unwrap().finish_reason,
            Some(FinishReason::Length)
        );

        let constraint = plan(&model, &job).generation(0).sampling.constraint.clone();
        assert_eq!(constraint.is_none(), ["llama", "pythonic"].contains(&parser), "{name}");
        if let Some(constraint) =
            constraint.filter(|_| !["mistral_ids", "mistral_list"].contains(&name))
        {
            let follows = |text: &str| {
                let mut guide = model.guide(&constraint).unwrap();
                said(text).into_iter().all(|id| guide.accept(id))
            };
            assert_eq!(
                [follows("Plain <text>."), follows(&good), follows(&bad)],
                [true, true, false],
                "{name}: {good:?}"
            );
        }
    }
}

#[test]
fn a_tool_that_is_not_strict_keeps_its_arguments_beside_one_that_is() {
    let mut job = strict_chat(&json!({}));
    job["tools"].as_array_mut().unwrap().push(tool("pwd", &json!({"path": {"type": "string"}})));
    for name in ["qwen2_5", "qwen3_coder", "lfm2_2_5_v4"] {
        let (model, call) = (family(name), written(name, &job, &[("pwd", json!({"path": "x"}))]));
        let constraint = plan(&model, &job).generation(0).sampling.constraint.clone().unwrap();
        let mut guide = model.guide(&constraint).unwrap();
        assert!(ids(&call).into_iter().all(|id| guide.accept(id)), "{name}");
    }
}

#[test]
fn a_strict_call_is_checked_in_any_draft_and_in_linear_time() {
    let link = |at: usize| json!({"$ref": format!("#/$defs/{at}")});
    let mut branches = Value::from_iter(
        (0..60).map(|at| (at.to_string(), json!({"anyOf": [link(at + 1), link(at + 1)]}))),
    );
    branches["60"] = json!({"const": 1});
    for (property, good, bad) in [
        (json!({"type": "integer", "description": null}), "1", "null"),
        (json!({"items": [{"type": "integer"}]}), "[1]", "[true]"),
        (json!({"minimum": 1, "exclusiveMinimum": true}), "2", "1"),
        (json!({"format": "date"}), r#""2026-01-31""#, r#""tomorrow""#),
        (link(0), "1", "2"),
    ] {
        let mut parameters = json!({"properties": {"a": property}});
        parameters["$defs"] = if property == link(0) { branches.clone() } else { Value::Null };
        let function = json!({"name": "f", "parameters": parameters, "strict": true});
        let job = chat(&json!({"tools": [{"type": "function", "function": function}]}));
        let passes = |value| {
            let call =
                format!(r#"<tool_call>{{"name": "f", "arguments": {{"a": {value}}}}}</tool_call>"#);
            checked(&family("qwen2_5"), &job, &[ids(&call), vec![Toy::EOS]].concat()).is_ok()
        };
        assert_eq!([good, bad].map(passes), [true, false], "{property}");
    }
}

#[test]
fn a_schema_that_is_too_large_or_deep_is_a_400_and_none_that_fits_ends_the_process() {
    let model = family("qwen2_5");
    let nested = |depth| (0..depth).fold(json!({}), |inner, _| json!({"items": inner}));
    let with_tool = |parameters: &Value| {
        let function = json!({"name": "f", "parameters": parameters, "strict": true});
        chat(&json!({"tools": [{"type": "function", "function": function}]}))
    };
    for schema in [nested(65), json!({"title": "x".repeat(1 << 20)})] {
        for job in [chat(&json!({"json_schema": schema})), with_tool(&schema)] {
            assert!(try_plan(&model, &job).err().unwrap().message.contains("at most"));
        }
    }
    assert!(try_plan(&model, &chat(&json!({"json_schema": nested(64)}))).is_ok());

    // Long chains of references, flat or nested, and a short one that doubles at each link.
    for (links, ways, depth) in [
        (2400, 1, 1),
        (4990, 1, 0),
        (9990, 1, 0),
        (22_000, 1, 1),
        (160, 1, 30),
        (2500, 1, 30),
        (60, 2, 1),
    ] {
        let link = |at: usize| json!({"$ref": format!("#/$defs/{at}")});
        let mut schema = json!({"properties": {"a": link(0)}});
        for at in 0..links {
            let wrap = |inner, _| json!({"allOf": vec![inner; ways]});
            schema["$defs"][at.to_string()] = (0..depth).fold(link(at + 1), wrap);
        }
        schema["$defs"][links.to_string()] = json!({"type": "integer"});
        let _ = resumed(&model, &chat(&json!({"json_schema": schema})), &ids("{"));
        let call = ids("<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": 1}}</tool_call>");
        match try_plan(&model, &with_tool(&schema)) {
            Ok(_) => drop(
                checked(&model, &with_tool(&schema), &[call, vec![Toy::EOS]].concat()).unwrap(),
            ),
            Err(error) => assert_eq!(error.code, 400),
        }
    }
}
