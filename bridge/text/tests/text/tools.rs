use serde_json::json;

use crate::families::*;
use crate::*;

#[test]
fn a_bad_tool_or_choice_is_a_400_that_points_at_it() {
    let function = |function: Value| json!({"tools": [tool("ok", &json!({})), {"type": "function", "function": function}]});
    let schema = |parameters: Value| function(json!({"name": "f", "parameters": parameters}));
    let named = |name| json!({"type": "function", "function": {"name": name}});
    let model = family("qwen2_5");
    for (fields, param, words) in [
        (json!({"tools": [7]}), "tools", "tools[0]"),
        (json!({"tools": vec![named("f"); 1025]}), "tools", "at most 1024"),
        (function(json!({})), "tools", "tools[1].function.name"),
        (function(json!({"name": "a\"b"})), "tools", "tools[1].function.name"),
        (function(json!({"name": "ok"})), "tools", "an earlier tool"),
        (function(json!({"name": "f", "description": 1})), "tools", "description"),
        (schema(json!("{}")), "tools", "tools[1].function.parameters"),
        (schema(json!({"type": "array"})), "tools", "parameters.type"),
        (schema(json!({"properties": []})), "tools", "parameters.properties"),
        (
            schema(json!({"properties": {"a": {"anyOf": [{"type": "str"}]}}})),
            "tools",
            "a.anyOf[0].type",
        ),
        (schema(json!({"properties": {"a": {"$ref": "#/$defs/A"}}})), "tools", "a.$ref"),
        (schema(json!({"$ref": "#".repeat(1025)})), "tools", "$ref: may have 1024 bytes"),
        (schema(json!({"required": "a"})), "tools", "parameters.required"),
        (json!({"tool_choice": named("ls")}), "tool_choice", "\"ls\""),
        (json!({"tool_choice": "any"}), "tool_choice", "required"),
        (json!({"tool_choice": "required", "regex": "a"}), "tool_choice", "one constraint"),
        (json!({"tool_choice": "required", "min_tokens": 2}), "min_tokens", "tool_choice"),
        (json!({"messages": [{"role": "assistant", "tool_calls": [1]}]}), "messages", "call 0"),
        (json!({"messages": null, "prompt": "a"}), "tools", "completion"),
    ] {
        let error = try_plan(&model, &tool_chat(&fields)).err().unwrap();
        assert_eq!((error.code, error.param.as_deref()), (400, Some(param)), "{error}");
        assert!(error.message.contains(words), "{error}");
    }
}

#[test]
fn tools_that_may_not_work_are_warned_of() {
    let strict =
        json!({"tools": [{"type": "function", "function": {"name": "f", "strict": true}}]});
    for (name, fields, words) in [
        ("qwen2_5", json!({}), &[][..]),
        ("smollm2", json!({}), &["ignored by the model's chat template", "--tool-parser"]),
        ("gemma4", json!({}), &[]),
        ("olmo3_think", json!({}), &["ignored", "--tool-parser"]),
        ("qwen2_5", strict, &[]),
        ("qwen2_5", json!({"regex": "a"}), &["none can be called"]),
    ] {
        let plan = plan(&family(name), &tool_chat(&fields));
        let warnings = plan.warnings();
        assert_eq!(warnings.len(), words.len(), "{name}: {warnings:?}");
        assert!(warnings.iter().zip(words).all(|(it, words)| it.contains(words)), "{warnings:?}");
    }
}
