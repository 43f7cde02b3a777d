//! What a template does with the shapes that a message can have, found by rendering samples.

use serde_json::{Value, json};

/// The names under which templates look for earlier reasoning.
pub(super) const REASONING_KEYS: [&str; 3] = ["reasoning", "reasoning_content", "thinking"];

#[derive(Default)]
pub(super) struct Habits {
    pub knows_developer_role: bool,
    /// It renders a system turn where it stands: first, and after a user's.
    pub keeps_first_system: bool,
    pub keeps_later_system: bool,
    /// The roles whose text parts it joins by itself.
    pub roles_with_parts: Vec<&'static str>,
    /// It renders a message's calls only if the content is null.
    pub needs_null_content: bool,
    /// Those of [`REASONING_KEYS`] that it reads.
    pub reasoning_keys: Vec<&'static str>,
    /// It refuses a message that has reasoning, text and calls.
    pub refuses_full_message: bool,
    /// How it renders a call to `probe`.
    pub sample_calls: String,
}

impl Habits {
    /// `render` gives `None` for a chat that the template refuses.
    pub fn of(source: &str, render: impl Fn(&Value) -> Option<String>) -> Self {
        let user = json!({"role": "user", "content": "Hi"});
        let calling = |content: Value, arguments: Value| {
            let function = json!({"name": "probe", "arguments": arguments});
            let call = json!({"id": "call00001", "type": "function", "function": function});
            json!({"role": "assistant", "content": content, "tool_calls": [call]})
        };
        let samples = |content: Value| -> String {
            let chat = |arguments| json!([user, calling(content.clone(), arguments)]);
            [json!({"a": 1}), json!("{}")].into_iter().filter_map(|it| render(&chat(it))).collect()
        };
        let (with_empty, with_null) = (samples("".into()), samples(Value::Null));

        let takes_parts = |role: &&str| {
            let chat = |content: Value| {
                let message =
                    json!({"role": role, "content": content, "tool_call_id": "call00001"});
                render(&match *role {
                    "user" => json!([message]),
                    "assistant" => json!([user, message]),
                    "tool" => json!([user, calling("".into(), json!({})), message]),
                    _ => json!([message, user]),
                })
            };
            let parts = ["Part one", "Part two"].map(|text| json!({"type": "text", "text": text}));
            let type_count = |prompt: &str| prompt.matches("type").count();
            let usual_count = chat("Hi".into()).as_deref().map_or(0, type_count);
            chat(json!(parts)).is_some_and(|prompt| {
                prompt.contains("Part one")
                    && prompt.contains("Part two")
                    && type_count(&prompt) == usual_count
            })
        };

        let with_reasoning = |key: &str, mut message: Value| {
            message[key] = "A thought".into();
            render(&json!([user, message]))
        };
        let reads = |key: &&str| {
            let quoted = [format!(".{key}"), format!("'{key}'"), format!("\"{key}\"")];
            quoted.iter().any(|spelling| source.contains(spelling))
        };
        let reasoning_keys: Vec<_> = REASONING_KEYS.into_iter().filter(reads).collect();
        let refuses_full_message = reasoning_keys.iter().any(|key| {
            let renders =
                |text: &str| with_reasoning(key, calling(text.into(), json!({}))).is_some();
            renders("") && !renders("Hi")
        });

        let keeps_order = |roles: &[&str]| {
            let text = |at| format!("Turn {at}");
            let turn = |(at, role)| json!({"role": role, "content": text(at)});
            render(&roles.iter().enumerate().map(turn).collect()).is_some_and(|prompt| {
                let places: Option<Vec<_>> =
                    (0..roles.len()).map(|at| prompt.find(&text(at))).collect();
                places.is_some_and(|places| places.is_sorted())
            })
        };

        Self {
            keeps_first_system: keeps_order(&["system", "user"]),
            keeps_later_system: keeps_order(&[
                "system",
                "user",
                "system",
                "assistant",
                "user",
                "system",
            ]),
            knows_developer_role: ["'developer'", "\"developer\""]
                .iter()
                .any(|it| source.contains(it)),
            roles_with_parts: super::messages::ROLES.into_iter().filter(takes_parts).collect(),
            needs_null_content: with_null.contains("probe") && !with_empty.contains("probe"),
            reasoning_keys,
            refuses_full_message,
            sample_calls: with_empty + &with_null,
        }
    }
}
