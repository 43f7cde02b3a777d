//! The formats that the flags can name, for a model whose template does not show its own. Rows of
//! one name are dialects, which also hold what such a model writes and no template renders.

use super::{Body, Literal, Object, ReasoningFormat, Tags, ToolFormat};

/// The value of a flag that turns its parser off.
pub(crate) const NONE: &str = "none";
/// The name of a format that the template shows and no row here reads.
pub(crate) const LEARNT: &str = "learnt";

/// What `--tool-parser` takes.
pub fn tool_parser_names() -> Vec<&'static str> {
    names(CALLS.iter().map(|format| format.name))
}

/// What `--reasoning-parser` takes.
pub fn reasoning_parser_names() -> Vec<&'static str> {
    names(REASONING.iter().map(|format| format.name))
}

fn names(rows: impl Iterator<Item = &'static str>) -> Vec<&'static str> {
    let mut names: Vec<_> = rows.collect();
    names.sort_unstable();
    names.dedup();
    names.extend([LEARNT, NONE]);
    names
}

/// gpt-oss writes a turn as messages. Each has a header, which says what its body is for. The
/// template shows one order of a header's words, and the model writes others.
pub(crate) mod harmony {
    pub const NAME: &str = "harmony";

    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
    pub const TURN_ENDS: [&str; 2] = ["<|call|>", "<|return|>"];
    pub const NAMESPACE: &str = "functions.";

    pub const NEXT_MESSAGE: &str = "<|start|>assistant";
    pub const COMMENTARY: &str = "<|channel|>commentary";
    pub const FINAL: &str = "<|channel|>final<|message|>";
}

const fn between(name: &'static str, open: &'static str, close: &'static str) -> ReasoningFormat {
    ReasoningFormat { name, open, close }
}

/// Many templates render no earlier reasoning. Then the first row that one mentions is taken.
pub(crate) static REASONING: &[ReasoningFormat] = &[
    between(harmony::NAME, "<|channel|>analysis<|message|>", harmony::END),
    between("mistral", "[THINK]", "[/THINK]"),
    between("gemma", "<|channel>thought", "<channel|>"),
    between("kimi", "◁think▷", "◁/think▷"),
    between("seed", "<seed:think>", "</seed:think>"),
    between("think", "<think>", "</think>"),
];

/// A template that renders no call may still tell the model how to write one.
pub(crate) const MENTIONS: [(&str, &str); 11] = [
    ("<|channel|>final", harmony::NAME),
    ("<parameter=", "qwen_xml"),
    ("<arg_key>", "glm"),
    ("<tool_call>", "hermes"),
    ("｜DSML｜", "deepseek_xml"),
    ("<｜tool▁sep｜>", "deepseek"),
    ("<|tool_call_argument_begin|>", "kimi"),
    ("[TOOL_CALLS]", "mistral"),
    ("<|tool_call_start|>", "lfm"),
    ("<|tool_list_start|>", "lfm"),
    ("<|python_tag|>", "llama"),
];

const PLAIN: ToolFormat = ToolFormat {
    name: "",
    section: ["", ""],
    call: ["", ""],
    separator: "",
    body: Body::Object(Object {
        keys: ["\"name\"", "\"arguments\""],
        frame: ["{\"name\": \"\u{1}\", \"arguments\": ", "}"],
    }),
    listed_only: false,
    short_ids: false,
};

/// Also for a forced call on a model whose own format is unknown.
pub(crate) const HERMES: ToolFormat = ToolFormat {
    name: "hermes",
    call: ["<tool_call>\n", "\n</tool_call>"],
    separator: "\n",
    ..PLAIN
};

/// It has no marker, so a JSON schema alone can force it.
pub(crate) const LLAMA: ToolFormat = ToolFormat {
    name: "llama",
    separator: "; ",
    body: Body::Object(Object {
        keys: ["\"name\"", "\"parameters\""],
        frame: ["{\"name\": \"\u{1}\", \"parameters\": ", "}"],
    }),
    ..PLAIN
};

const TAGS: Tags = Tags {
    name_end: ">\n",
    key_open: "<parameter=",
    value_open: ">\n",
    json_open: "",
    value_close: "\n</parameter>",
    wrapper: ["", ""],
};

macro_rules! dsml {
    ($prefix:literal, $section:literal) => {
        ToolFormat {
            name: "deepseek_xml",
            section: [
                concat!("<", $prefix, $section, ">\n"),
                concat!("\n</", $prefix, $section, ">"),
            ],
            call: [concat!("<", $prefix, "invoke name=\""), concat!("\n</", $prefix, "invoke>")],
            separator: "\n",
            body: Body::Tags(Tags {
                name_end: "\">\n",
                key_open: concat!("<", $prefix, "parameter name=\""),
                value_open: "\" string=\"true\">",
                json_open: "\" string=\"false\">",
                value_close: concat!("</", $prefix, "parameter>"),
                ..TAGS
            }),
            ..PLAIN
        }
    };
}

const DEEPSEEK: ToolFormat = ToolFormat {
    name: "deepseek",
    section: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
    ..PLAIN
};

const KIMI: ToolFormat = ToolFormat {
    name: "kimi",
    section: ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
    call: ["<|tool_call_begin|>functions.", "<|tool_call_end|>"],
    body: Body::Json { name_end: ":\u{2}<|tool_call_argument_begin|>" },
    ..PLAIN
};

const MISTRAL: ToolFormat =
    ToolFormat { name: "mistral", call: ["[TOOL_CALLS]", ""], short_ids: true, ..PLAIN };

const PYTHONIC: ToolFormat = ToolFormat {
    name: "pythonic",
    separator: ", ",
    body: Body::Literal(Literal {
        brackets: ["(", ")"],
        assign: "=",
        comma: ", ",
        quote: "",
        sorts_keys: false,
    }),
    ..PLAIN
};

pub(crate) static CALLS: &[ToolFormat] = &[
    ToolFormat {
        name: harmony::NAME,
        // A message's header opens the call, and holds its name.
        call: ["", "<|call|>"],
        body: Body::Json { name_end: harmony::MESSAGE },
        ..PLAIN
    },
    HERMES,
    ToolFormat {
        name: "qwen_xml",
        call: ["<tool_call>\n<function=", "\n</function>\n</tool_call>"],
        body: Body::Tags(TAGS),
        ..HERMES
    },
    ToolFormat {
        name: "glm",
        call: ["<tool_call>", "</tool_call>"],
        body: Body::Tags(Tags {
            name_end: "",
            key_open: "<arg_key>",
            value_open: "</arg_key>\n<arg_value>",
            value_close: "</arg_value>",
            ..TAGS
        }),
        ..PLAIN
    },
    dsml!("｜DSML｜ ", "calls"),
    dsml!("｜DSML｜", "tool_calls"),
    dsml!("｜DSML｜", "function_calls"),
    ToolFormat {
        call: ["<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```<｜tool▁call▁end｜>"],
        separator: "\n",
        body: Body::Json { name_end: "\n```json\n" },
        ..DEEPSEEK
    },
    ToolFormat {
        call: ["<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"],
        body: Body::Json { name_end: "<｜tool▁sep｜>" },
        ..DEEPSEEK
    },
    KIMI,
    ToolFormat { call: ["<|tool_call_begin|>", KIMI.call[1]], ..KIMI },
    ToolFormat { body: Body::Json { name_end: "[ARGS]" }, ..MISTRAL },
    ToolFormat { body: Body::Json { name_end: "[CALL_ID]\u{2}[ARGS]" }, ..MISTRAL },
    ToolFormat { section: ["[TOOL_CALLS][", "]"], call: ["", ""], separator: ", ", ..MISTRAL },
    ToolFormat { name: "lfm", section: ["<|tool_call_start|>[", "]<|tool_call_end|>"], ..PYTHONIC },
    ToolFormat {
        name: "olmo",
        section: ["<function_calls>", "</function_calls>"],
        separator: "\n",
        ..PYTHONIC
    },
    ToolFormat { section: ["[", "]"], listed_only: true, ..PYTHONIC },
    ToolFormat { section: ["<|python_start|>[", "]<|python_end|>"], ..PYTHONIC },
    ToolFormat { section: ["<|python_tag|>[", "]"], ..PYTHONIC },
    ToolFormat { listed_only: true, ..LLAMA },
    ToolFormat { section: ["<|python_tag|>", ""], ..LLAMA },
    ToolFormat { section: ["<|python_start|>", "<|python_end|>"], ..LLAMA },
];
