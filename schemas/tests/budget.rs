//! How many JSON values a job may have.

#![cfg(test)]

use inferry_schemas::{Job, Prompt, PromptItem, Tokenize};
use serde_json::json;

fn list(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

fn quoted(json: &str) -> String {
    json!(json).to_string()
}

#[test]
fn a_body_of_too_many_values_is_a_400_that_names_the_field() {
    let (objects, zeros) = (list(r#"{"a":0}"#, 150_000), list("0", 600_000));
    let schema = quoted(&format!(r#"{{"enum":{objects}}}"#));
    // No one call is over the bound.
    let arguments = quoted(&format!(r#"{{"a":{}}}"#, list("[]", 1000)));
    let calls = list(&format!(r#"{{"function":{{"name":"f","arguments":{arguments}}}}}"#), 150);
    for (field, value) in [
        ("metadata", objects.clone()),
        ("tools", objects),
        ("tokens", zeros.clone()),
        ("n", zeros.clone()),
        ("stop", list(r#""""#, 600_000)),
        ("prompt", list("[0]", 150_000)),
        ("metadata", format!(r#"{{"prompt":{zeros}}}"#)),
        ("metadata", format!(r#"["\\","\"",{zeros}]"#)),
        ("messages", format!(r#"[{{"role":"assistant","tool_calls":{calls}}}]"#)),
        ("json_schema", schema.clone()),
        ("structured_outputs", format!(r#"{{"json":{schema}}}"#)),
        ("response_format", format!(r#"{{"type":"x","json_schema":{{"schema":{schema}}}}}"#)),
    ] {
        let body = format!(r#"{{"resume":[],"{field}":{value}}}"#);
        let error = Job::from_json(body.as_bytes()).expect_err(field);
        assert_eq!((error.code, error.param.as_deref()), (400, Some(field)), "{error}");
        assert!(error.message.contains("too many JSON values"), "{error}");
        assert_eq!(Tokenize::from_json(body.as_bytes()).err(), Some(error));
    }
}

#[test]
fn the_largest_real_jobs_are_read() {
    let ids = list(" 7", 1_000_000);
    let property = |at| (format!("p{at}"), json!({"type": "string", "description": "A port"}));
    let properties = serde_json::Map::from_iter((0..64).map(property));
    let tool = json!({"type": "function", "function": {"name": "f", "parameters":
        {"type": "object", "properties": properties}}});
    let round = json!([
        {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function",
            "function": {"name": "f", "arguments": r#"{"port": "Brest"}"#}}]},
        {"role": "tool", "tool_call_id": "call_1", "content": "High"},
    ]);
    let biases = serde_json::Map::from_iter((0..262_144).map(|id| (id.to_string(), json!(-100))));
    for (field, value) in [
        ("prompt", ids.clone()),
        ("prompt", list(&list("7", 256), 4096)),
        ("prompt", quoted(&list(r#"{"a":0}"#, 200_000))),
        ("resume", format!(r#"[{{"index":0,"token_ids":{ids}}}]"#)),
        ("tools", list(&tool.to_string(), 1024)),
        ("messages", list(r#"{"role":"user","content":"Hi"}"#, 90_000)),
        ("messages", list(&format!("{},{}", round[0], round[1]), 15_000)),
        ("logit_bias", json!(biases).to_string()),
    ] {
        let body = format!(r#"{{"{field}":{value}}}"#);
        assert_eq!(Job::from_json(body.as_bytes()).err(), None, "{field}");
    }
}

#[test]
fn a_prompt_has_one_of_four_shapes() {
    let read = |prompt: &str| {
        Job::from_json(format!(r#"{{"prompt":{prompt}}}"#).as_bytes()).ok().and_then(|it| it.prompt)
    };
    let mixed = vec![PromptItem::Text("a".into()), PromptItem::TokenIds(vec![])];
    assert_eq!(read(r#""a""#), Some("a".into()));
    assert_eq!(read("[]"), Some(vec![].into()));
    assert_eq!(read("[1,4294967295]"), Some(vec![1, u32::MAX].into()));
    assert_eq!(read(r#"["a",[]]"#), Some(Prompt::Many(mixed)));
    for bad in ["1", "[1.0]", "[4294967296]", r#"["a",1]"#, "[[[1]]]", r#"[["a"]]"#, "[null]", "{}"]
    {
        assert_eq!(read(bad), None, "{bad}");
    }
}
