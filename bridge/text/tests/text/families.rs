//! A toy tokenizer under a real family's template.

use std::collections::BTreeMap;
use std::sync::Mutex;

use inferry_testkit::Toy;
use serde_json::json;

use crate::wheel::TEMPLATES;
use crate::*;

/// Families that the wheel lacks, written from their published formats.
const OWN_TEMPLATES: [(&str, &str); 4] = [
    (
        "kimi",
        "{{ tools }}{% for m in messages %}<|im_{{ m.role }}|>{{ m.tool_call_id }}{{ m.content }}\
         {% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}\
         <|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>\
         {{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}\
         <|tool_calls_section_end|>{% endif %}</s>{% endfor %}\
         {% if add_generation_prompt %}<|im_assistant|>{% endif %}",
    ),
    (
        "mistral_list",
        "{{ tools }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS] [\
         {% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}, \"id\": \"{{ c.id }}\"}\
         {{ '' if loop.last else ', ' }}{% endfor %}]</s>{% endif %}{% endfor %}",
    ),
    (
        "mistral_ids",
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]\
         {{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}\
         {% endfor %}{% endfor %}",
    ),
    (
        "pythonic",
        "{{ tools }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}[\
         {% for c in m.tool_calls %}{{ c.function.name }}(\
         {% for k, v in c.function.arguments.items() %}{{ k }}={{ ([v] | string)[1:-1] }}\
         {{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else ', ' }}\
         {% endfor %}]</s>{% endif %}{% endfor %}",
    ),
];

/// A template for each way to write calls, with the two parsers that it calls for.
pub const FAMILIES: [(&str, &str, &str); 21] = [
    ("qwen2_5", "hermes", "none"),
    ("qwen3", "hermes", "think"),
    ("qwen3_5_think", "qwen_xml", "think"),
    ("qwen3_coder", "qwen_xml", "none"),
    ("qwen3_coder_v2", "qwen_xml", "none"),
    ("nemotron_3_nano", "qwen_xml", "think"),
    ("glm4moe", "glm", "think"),
    ("glm4_7", "glm", "think"),
    ("llama3_1", "llama", "none"),
    ("llama3_2", "llama", "none"),
    ("deepseekv3", "deepseek", "think"),
    ("deepseekv3_v5", "deepseek", "think"),
    ("deepseekv4_1_flash", "deepseek_xml", "think"),
    ("mistral_large_4", "mistral", "mistral"),
    ("mistral_list", "mistral", "none"),
    ("mistral_ids", "mistral", "none"),
    ("lfm2_2_5_v4", "lfm", "think"),
    ("olmo3_instruct", "olmo", "none"),
    ("pythonic", "pythonic", "none"),
    ("kimi", "kimi", "none"),
    ("gptoss", "harmony", "harmony"),
];

pub fn source(name: &str) -> &'static str {
    let own = OWN_TEMPLATES.iter().find(|(own, _)| *own == name);
    own.map_or_else(|| TEMPLATES[name].as_str(), |(_, source)| source)
}

pub fn load_with(toy: &Toy, source: &str, options: ModelOptions) -> Arc<Model> {
    let options = ModelOptions { chat_template: Some(source.to_owned()), ..options };
    let engine = EngineInfo { context_length: 1 << 24, ..engine() };
    Arc::new(Model::load(&toy.files(), options, engine).unwrap())
}

pub fn family(name: &str) -> Arc<Model> {
    static MODELS: Mutex<BTreeMap<String, Arc<Model>>> = Mutex::new(BTreeMap::new());
    let load = || load_with(&Toy::byte_level(&[]), source(name), ModelOptions::default());
    Arc::clone(MODELS.lock().unwrap().entry(name.to_owned()).or_insert_with(load))
}

/// The job's prompt, on a byte-level toy with no tokens of its own.
pub fn prompt(model: &Arc<Model>, job: &Value) -> Result<String, JobError> {
    let spell = |&id: &u32| match id {
        Toy::BOS => b"<s>".to_vec(),
        Toy::EOS => b"</s>".to_vec(),
        byte => vec![byte as u8],
    };
    let ids = try_plan(model, job)?.generation(0).prompt;
    Ok(String::from_utf8(ids.iter().flat_map(spell).collect()).unwrap())
}

pub fn tool(name: &str, properties: &Value) -> Value {
    let parameters = json!({"type": "object", "properties": properties});
    json!({"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}})
}

pub fn chat(fields: &Value) -> Value {
    merged(json!({"messages": [{"role": "user", "content": "Hej"}]}), fields)
}

/// A chat with the tools `cat` and `pwd`.
pub fn tool_chat(fields: &Value) -> Value {
    let properties = json!({
        "path": {"type": "string"},
        "zip": {"type": "string"},
        "qty": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "note": {"type": ["string", "null"]},
        "all": {"type": "boolean"},
        "more": {"type": "object", "additionalProperties": true},
    });
    merged(chat(&json!({"tools": [tool("cat", &properties), tool("pwd", &json!({}))]})), fields)
}

/// `[reasoning, text, [[name, arguments], …], finish]`. Arguments that aren't JSON stay text.
pub fn summary(choice: &Choice) -> Value {
    let calls = choice.tool_calls.iter().map(|call| {
        let arguments = &call.function.arguments;
        json!([call.function.name, serde_json::from_str(arguments).unwrap_or(json!(arguments))])
    });
    json!([choice.reasoning, choice.text, Vec::from_iter(calls), choice.finish_reason])
}

/// Reads `output` a byte at a time, then EOS. One that ends in `…` is cut there by the limit.
pub fn read(model: &Arc<Model>, job: &Value, output: &str) -> Choice {
    match output.strip_suffix('…') {
        Some(cut) => {
            let job = merged(job.clone(), &json!({"max_tokens": cut.len()}));
            answer(model, &job, one_by_one(&ids(cut)))
        }
        None => answer(model, job, one_by_one(&[ids(output), vec![Toy::EOS]].concat())),
    }
}

pub fn assert_reads(name: &str, job: &Value, rows: &[(&str, Value)]) {
    let model = family(name);
    for (output, expected) in rows {
        assert_eq!(summary(&read(&model, job, output)), *expected, "{name}: {output}");
    }
}

/// What the model would write for these calls, as its template renders them.
pub fn written(name: &str, job: &Value, calls: &[(&str, Value)]) -> String {
    let model = family(name);
    let calls = calls.iter().map(|(name, arguments)| {
        let function = json!({"name": name, "arguments": arguments.to_string()});
        json!({"id": "call00001", "type": "function", "function": function})
    });
    let mut job = job.clone();
    let turn = json!({"role": "assistant", "tool_calls": Vec::from_iter(calls)});
    job["messages"].as_array_mut().unwrap().push(turn);
    let whole = prompt(&model, &job).unwrap();
    let turn = whole.split_once("Hej").unwrap().1;
    let starts = [
        "<tool_call>",
        "<｜tool▁calls▁begin",
        "<｜DSML｜",
        "[TOOL_CALLS]",
        "<|tool_call",
        "<function_calls>",
        " to=",
        "{\"name",
        "[cat",
        "[pwd",
    ];
    let start = starts.iter().filter_map(|start| turn.find(start)).min().unwrap();
    let ends =
        ["<|im_end|>", "<|eot_id|>", "<｜end▁of▁sentence｜>", "</s>", "<|assistant|>", "<|call|>"];
    let end = ends.iter().filter_map(|end| turn[start..].find(end)).min();
    turn[start..end.map_or(turn.len(), |end| start + end)].to_owned()
}

/// Whether the family's template takes more than one call in a turn.
pub fn is_parallel(name: &str) -> bool {
    !name.starts_with("llama") && name != "gptoss"
}
