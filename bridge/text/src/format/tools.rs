use super::harmony;

/// One way to write tool calls. Markers are spelled as the family's template spells them, since a
/// forced call is held to that. The scanner takes any whitespace, or none, where they have some.
/// A tab stands for whitespace that is allowed and not usual.
pub(crate) struct ToolFormat {
    /// Rows of one name are dialects: the scanner reads them all.
    pub name: &'static str,
    /// A template that holds any of these uses the format. Its sample call is to `probe`.
    pub signs: &'static [&'static str],
    /// Around all the calls of a turn.
    pub section: [&'static str; 2],
    /// Around each call.
    pub call: [&'static str; 2],
    pub separator: &'static str,
    pub body: Body,
    /// Prose can open the same way, so only the name of one of the job's tools makes a call.
    pub listed_only: bool,
    pub ids: Ids,
}

/// How a call gives its name and arguments.
pub(crate) enum Body {
    /// `{"name": "f", KEY: {"a": 1}}`
    Object { key: &'static str },
    /// The name, a marker, then `{"a": 1}`.
    Json { name_end: &'static str },
    /// `f(a=1)`
    Python,
    /// The name, then each argument between tags, where a string has no quotes.
    Tags(Tags),
}

pub(crate) struct Tags {
    pub name_end: &'static str,
    pub key_open: &'static str,
    /// Between a key and its value.
    pub value_open: &'static str,
    /// If set, it opens a value that is JSON, and `value_open` opens a string.
    pub json_open: &'static str,
    /// If it starts with a newline, each value is on lines of its own.
    pub value_close: &'static str,
    /// XGrammar's name for these tags.
    pub style: &'static str,
}

/// What the family does with the ids of calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ids {
    Unused,
    /// Its templates take only nine letters and digits. The model may write one after this marker.
    Short(&'static str),
    /// It writes `functions.NAME:POSITION` in place of the name.
    Numbered,
}

impl Tags {
    pub fn of_style(style: &str) -> Option<&'static Self> {
        FORMATS.iter().find_map(|format| match &format.body {
            Body::Tags(row) if row.style == style => Some(row),
            _ => None,
        })
    }
}

impl Ids {
    pub const NAMESPACE: &str = "functions.";
}

impl ToolFormat {
    /// For a forced call on a model whose own format is unknown.
    pub const FALLBACK: &Self = &HERMES;
    /// A call with no marker, which a JSON schema alone can force.
    pub const BARE: &Self = &LLAMA;

    /// The first of the tags that close a call, if there are two.
    pub fn inner_closer(&self) -> Option<&'static str> {
        self.call[1].trim().split_once('\n').map(|(inner, _)| inner)
    }

    pub fn dialects(&self) -> impl Iterator<Item = &'static Self> {
        FORMATS.iter().filter(|format| format.name == self.name)
    }
}

const HERMES: ToolFormat = ToolFormat {
    name: "hermes",
    signs: &["<tool_call>"],
    section: ["", ""],
    call: ["<tool_call>\n", "\n</tool_call>"],
    separator: "\n",
    body: Body::Object { key: "arguments" },
    listed_only: false,
    ids: Ids::Unused,
};

const PLAIN: ToolFormat = ToolFormat { signs: &[], call: ["", ""], separator: "", ..HERMES };

const QWEN_XML: ToolFormat = ToolFormat {
    name: "qwen_xml",
    signs: &["<parameter="],
    call: ["<tool_call>\n<function=", "\n</function>\n</tool_call>"],
    body: Body::Tags(Tags {
        name_end: ">\n",
        key_open: "<parameter=",
        value_open: ">",
        json_open: "",
        value_close: "\n</parameter>",
        style: "qwen_xml",
    }),
    ..HERMES
};

const DSML_TAGS: Tags = Tags {
    name_end: "\">\n",
    key_open: "<｜DSML｜ parameter name=\"",
    value_open: "\" string=\"true\">",
    json_open: "\" string=\"false\">",
    value_close: "</｜DSML｜ parameter>",
    style: "deepseek_v4_1_xml",
};

const DSML: ToolFormat = ToolFormat {
    name: "deepseek_xml",
    call: ["<｜DSML｜invoke name=\"", "\n</｜DSML｜invoke>"],
    separator: "\n",
    body: Body::Tags(Tags { style: "deepseek_xml", ..DSML_TAGS }),
    ..PLAIN
};

const DEEPSEEK: ToolFormat = ToolFormat {
    name: "deepseek",
    section: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
    ..PLAIN
};

const MISTRAL: ToolFormat = ToolFormat { name: "mistral", ids: Ids::Short("[CALL_ID]"), ..PLAIN };

const LLAMA: ToolFormat = ToolFormat {
    name: "llama",
    separator: "; ",
    body: Body::Object { key: "parameters" },
    ..PLAIN
};

const PYTHONIC: ToolFormat =
    ToolFormat { name: "pythonic", separator: ", ", body: Body::Python, ..PLAIN };

/// Detection takes the first row that fits.
pub(super) static FORMATS: &[ToolFormat] = &[
    ToolFormat {
        name: harmony::NAME,
        signs: harmony::SIGNS,
        // A message's header opens the call, and holds its name.
        call: ["", "<|call|>"],
        body: Body::Json { name_end: harmony::MESSAGE },
        ..PLAIN
    },
    QWEN_XML,
    // Qwen3-Coder often leaves the first tag out.
    ToolFormat {
        signs: &[],
        call: ["<function=", QWEN_XML.call[1]],
        listed_only: true,
        ..QWEN_XML
    },
    ToolFormat {
        name: "glm",
        signs: &["<arg_key>"],
        call: ["<tool_call>", "</tool_call>"],
        body: Body::Tags(Tags {
            name_end: "",
            key_open: "<arg_key>",
            value_open: "</arg_key>\n<arg_value>",
            json_open: "",
            value_close: "</arg_value>",
            style: "glm_xml",
        }),
        ..PLAIN
    },
    HERMES,
    ToolFormat {
        signs: &["<｜DSML｜ calls>"],
        section: ["<｜DSML｜ calls>\n", "\n</｜DSML｜ calls>"],
        call: ["<｜DSML｜ invoke name=\"", "\n</｜DSML｜ invoke>"],
        body: Body::Tags(DSML_TAGS),
        ..DSML
    },
    ToolFormat {
        signs: &["<｜DSML｜tool_calls>"],
        section: ["<｜DSML｜tool_calls>\n", "\n</｜DSML｜tool_calls>"],
        ..DSML
    },
    ToolFormat {
        signs: &["｜DSML｜"],
        section: ["<｜DSML｜function_calls>\n", "\n</｜DSML｜function_calls>"],
        ..DSML
    },
    ToolFormat {
        signs: &["<｜tool▁sep｜>probe"],
        call: ["<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```\t<｜tool▁call▁end｜>"],
        separator: "\n",
        body: Body::Json { name_end: "\n```json\n" },
        ..DEEPSEEK
    },
    ToolFormat {
        signs: &["<｜tool▁sep｜>"],
        call: ["<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"],
        body: Body::Json { name_end: "<｜tool▁sep｜>" },
        ..DEEPSEEK
    },
    ToolFormat {
        name: "kimi",
        signs: &["<|tool_call_argument_begin|>"],
        section: ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
        call: ["<|tool_call_begin|>", "<|tool_call_end|>"],
        body: Body::Json { name_end: "<|tool_call_argument_begin|>" },
        ids: Ids::Numbered,
        ..PLAIN
    },
    ToolFormat {
        signs: &["[ARGS]"],
        call: ["[TOOL_CALLS]", ""],
        body: Body::Json { name_end: "[ARGS]" },
        ..MISTRAL
    },
    ToolFormat {
        signs: &["[TOOL_CALLS]"],
        section: ["[TOOL_CALLS]\t[", "]"],
        separator: ", ",
        ..MISTRAL
    },
    ToolFormat {
        name: "lfm",
        signs: &["<|tool_call_start|>", "<|tool_list_start|>"],
        section: ["<|tool_call_start|>\t[", "]\t<|tool_call_end|>"],
        ..PYTHONIC
    },
    ToolFormat {
        name: "olmo",
        signs: &["<function_calls>probe("],
        section: ["<function_calls>", "</function_calls>"],
        separator: "\n",
        ..PYTHONIC
    },
    ToolFormat { signs: &["[probe("], section: ["[", "]"], listed_only: true, ..PYTHONIC },
    ToolFormat { section: ["<|python_start|>\t[", "]\t<|python_end|>"], ..PYTHONIC },
    ToolFormat { section: ["<|python_tag|>\t[", "]"], ..PYTHONIC },
    ToolFormat {
        signs: &[r#""probe", "parameters""#, "<|python_tag|>"],
        listed_only: true,
        ..LLAMA
    },
    ToolFormat { section: ["<|python_tag|>", ""], ..LLAMA },
    ToolFormat { section: ["<|python_start|>", "<|python_end|>"], ..LLAMA },
];
